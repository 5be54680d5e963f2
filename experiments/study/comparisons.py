"""The CIFAR-10 study's figures over seeds, and its comparisons, paired by seed."""

from dataclasses import dataclass

import numpy as np
from scipy.stats import sem, t

from study.protocol import Row


def half_width(values: np.ndarray) -> float:
    """Of Student's 95% interval. Under three seeds there is none."""
    return t.ppf(0.975, len(values) - 1) * sem(values) if len(values) > 2 else np.nan


def with_interval(values: np.ndarray, form: str = ".1f") -> str:
    if np.isnan(values).any():
        return ""
    text, half = format(values.mean(), form), half_width(values)
    return text if np.isnan(half) else f"{text} ± {half:{form.lstrip('+')}}"


@dataclass
class Track:
    """The rows whose column `key` holds `name`."""

    name: str
    rows: list[Row]
    key: str = "track"

    def percent(self, method: str, column: str) -> np.ndarray:
        """`[seed]`, in the order of the seeds. NaN where the figure is undefined."""
        rows = [r for r in self.rows if (r[self.key], r["method"]) == (self.name, method)]
        if not rows:
            raise LookupError(f"the study lacks rows for {method} with the {self.key} {self.name}")
        rows.sort(key=lambda row: row["seed"])
        return np.array([100 * float(row[column] or "nan") for row in rows])

    def ratio(self, method: str, rival: str, column: str) -> str:
        return with_interval(self.percent(method, column) / self.percent(rival, column), ".2f")

    def gap(self, method: str, rival: str, column: str) -> str:
        """In points, and bold if the interval excludes zero.

        Runs with one seed share their start and their batches, so they are paired.
        """
        gaps = self.percent(method, column) - self.percent(rival, column)
        text = with_interval(gaps, "+.2f")
        return f"**{text}**" if abs(gaps.mean()) > half_width(gaps) else text
