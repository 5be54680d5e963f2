"""Until its callers have moved."""

from typing import Any


def view_names(source: Any) -> tuple[str, ...]:
    return source.views
