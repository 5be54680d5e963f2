"""The CIFAR-10 study's comparisons between methods, paired by seed."""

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

    def ratio(self, method: str, rival: str, column: str) -> str:
        return with_interval(self.percent(method, column) / self.percent(rival, column), ".2f")

    def gap(self, method: str, rival: str, column: str) -> str:
        """In points. Runs with one seed share their start and their batches, so they are paired."""
        return with_interval(self.percent(method, column) - self.percent(rival, column), "+.2f")

    def comparisons(self) -> Iterator[tuple[str, str]]:
        for column, name in (("shift_ece", "Shift ECE"), ("shift_uce", "Shift UCE")):
            yield f"{name}, over SVI's", self.ratio("svi-avuc", "svi", column)
        names = {"accuracy": "Accuracy", "ece": "Clean ECE"}
        names |= {"error_auroc": "Shift error AUROC", "ood_auroc": "OOD AUROC"}
        for column, name in names.items():
            yield f"{name}, minus SVI's", self.gap("svi-avuc", "svi", column)
        yield (
            "`svi-avuts`: shift ECE, minus that of `svi-ts`",
            self.gap("svi-avuts", "svi-ts", "shift_ece"),
        )
        best = RECOMMENDED[self.name]
        yield "Recommended: shift ECE, over vanilla's", self.ratio(best, "vanilla", "shift_ece")
        yield "Recommended: accuracy, minus vanilla's", self.gap(best, "vanilla", "accuracy")
        if self.name == "scratch":
            yield (
                "Recommended: shift ECE, minus the ensemble's",
                self.gap(best, "ensemble", "shift_ece"),
            )
