"""In a checkout, two of the package's parts lie outside its folder. A wheel has them inside."""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
_FOLDERS = {"bayes_avu.models": "models", "bayes_avu.recipes": "experiments/recipes"}


class _Finder:
    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name not in _FOLDERS:
            return None
        return spec_from_file_location(name, _PACKAGE.parent / _FOLDERS[name] / "__init__.py")


def use_own_folders() -> None:
    """Make a checkout import its own parts, and never those of an installed copy."""
    if not (_PACKAGE / "models").is_dir():
        sys.meta_path.insert(0, _Finder())
