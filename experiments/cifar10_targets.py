"""The CIFAR-10 study's targets, judged on means over seeds."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from cifar10_protocol import Row
from scipy.stats import sem, t

# Of the SVI methods, that with the least shift ECE on validation images.
RECOMMENDED = {"pretrained": "svi-avuts", "scratch": "svi-avuc"}


def with_interval(values: np.ndarray, form: str = ".1f") -> str:
    """The mean, and from three seeds on, Student's 95% interval."""
    text = format(values.mean(), form)
    if len(values) < 3:
        return text
    return f"{text} ± {t.ppf(0.975, len(values) - 1) * sem(values):{form.lstrip('+')}}"


@dataclass
class Track:
    name: str
    rows: list[Row]

    def percent(self, method: str, column: str) -> np.ndarray:
        """`[seed]`, in the order of the seeds."""
        rows = (r for r in self.rows if (r["track"], r["method"]) == (self.name, method))
        return np.array([100 * float(r[column]) for r in sorted(rows, key=lambda r: r["seed"])])

    def ratio(self, method: str, rival: str, column: str, most: float) -> tuple[str, bool]:
        ours, theirs = self.percent(method, column), self.percent(rival, column)
        return with_interval(ours / theirs, ".2f"), ours.mean() <= most * theirs.mean()

    def gap(self, method: str, rival: str, column: str) -> tuple[str, float]:
        """In points. Runs with one seed share their start and their batches, so they are paired."""
        gaps = self.percent(method, column) - self.percent(rival, column)
        return with_interval(gaps, "+.2f"), gaps.mean()

    def verdicts(self) -> Iterator[tuple[str, str, bool]]:
        """Each target, its measured value, and whether it is met."""
        for column, name in (("shift_ece", "ECE"), ("shift_uce", "UCE")):
            yield f"Shift {name} ≤ 0.7 × SVI's", *self.ratio("svi-avuc", "svi", column, 0.7)
        accurate = "Accuracy ≥ 89%; on `scratch`, within 1 point of SVI's"
        if self.name == "pretrained":
            accuracy = self.percent("svi-avuc", "accuracy")
            yield accurate, with_interval(accuracy, ".2f"), accuracy.mean() >= 89
        else:
            text, gap = self.gap("svi-avuc", "svi", "accuracy")
            yield accurate, text, gap >= -1
        ece = self.percent("svi-avuc", "ece")
        yield "Clean ECE ≤ 4%", with_interval(ece), ece.mean() <= 4
        for column, name in (("error_auroc", "Shift error"), ("ood_auroc", "OOD")):
            text, gap = self.gap("svi-avuc", "svi", column)
            yield f"{name} AUROC no lower than SVI's", text, gap >= 0
        text, gap = self.gap("svi-avuts", "svi-ts", "shift_ece")
        yield "`svi-avuts`: shift ECE below that of `svi-ts`", text, gap < 0

        best = RECOMMENDED[self.name]
        third = self.ratio(best, "vanilla", "shift_ece", 1 / 3)
        yield "Recommended: shift ECE ≤ ⅓ × vanilla's", *third
        text, gap = self.gap(best, "vanilla", "accuracy")
        yield "Recommended: accuracy within 1 point of vanilla's", text, gap >= -1
        if self.name == "scratch":
            text, gap = self.gap(best, "ensemble", "shift_ece")
            yield "Recommended: shift ECE below the ensemble's", text, gap < 0
