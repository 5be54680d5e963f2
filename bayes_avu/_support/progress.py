"""Progress bars."""

import sys

from tqdm import tqdm

from bayes_avu._support.ranks import rank


def progress_bar(
    description: str, total: int | None, unit: str, done: int = 0, shown: bool = True
) -> tqdm:
    """A bar on the first rank's standard error, if that is a terminal. It vanishes when done."""
    return tqdm(
        desc=description,
        total=total,
        initial=done,
        unit=unit,
        disable=not (shown and rank() == 0 and (sys.stderr.isatty() or "ipykernel" in sys.modules)),
        leave=False,
        dynamic_ncols=True,
        mininterval=0.2,
    )
