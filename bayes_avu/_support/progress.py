"""Progress bars."""

import sys

from tqdm import tqdm

from bayes_avu._support.ranks import rank


def progress_bar(description: str, total: int | None, unit: str, done: int = 0) -> tqdm:
    """A bar on the first rank's standard error. In a log file it updates rarely."""
    return tqdm(
        desc=description,
        total=total,
        initial=done,
        unit=unit,
        disable=rank() > 0,
        dynamic_ncols=True,
        mininterval=0.2 if sys.stderr.isatty() else 30,
        maxinterval=60,
    )
