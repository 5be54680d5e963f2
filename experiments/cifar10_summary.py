"""Print the CIFAR-10 study's rows as a Markdown table, and draw its box plots."""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np
from cifar10_protocol import read_rows
from matplotlib.figure import Figure
from scipy.stats import sem, t

from bayes_avu import plots
from bayes_avu.workflow.methods import METHODS

COLUMNS = {
    "accuracy": "Accuracy",
    "ece": "ECE",
    "shift_accuracy": "Shift accuracy",
    "shift_ece": "Shift ECE",
    "shift_uce": "Shift UCE",
    "untuned_shift_ece": "Shift ECE, other 12",
    "error_auroc": "Shift error AUROC",
    "ood_auroc": "OOD AUROC",
}


def mean_and_interval(values: list[float]) -> str:
    """With Student's 95% interval, from three seeds on."""
    text = f"{100 * np.mean(values):.1f}"
    return (
        text
        if len(values) < 3
        else f"{text} ± {100 * t.ppf(0.975, len(values) - 1) * sem(values):.1f}"
    )


def print_table(rows: list[dict]) -> None:
    groups = defaultdict(list)
    for row in rows:
        groups[row["track"], row["method"]].append(row)
    print(f"| Track | Method | Seeds | {' | '.join(COLUMNS.values())} |")
    print("|---" * (3 + len(COLUMNS)) + "|")
    for (track, method), seeds in groups.items():
        cells = [mean_and_interval([float(row[column]) for row in seeds]) for column in COLUMNS]
        print(f"| {track} | `{method}` | {len(seeds)} | {' | '.join(cells)} |")


def box_plots(rows: list[dict], track: str) -> Figure:
    figure = Figure((9, 8), layout="constrained")
    names = {"ece": "ECE", "uce": "UCE", "accuracy": "Accuracy"}
    for (column, name), ax in zip(names.items(), figure.subplots(3), strict=True):
        scores: dict = defaultdict(lambda: defaultdict(list))
        for row in rows:
            if row["track"] == track and row["method"] in METHODS:
                scores[row["method"]][int(row["level"])].append(float(row[column]))
        plots.shift_boxes(scores, name=name, ax=ax)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=Path(__file__).parent / "results")
    parser.add_argument("--plots", type=Path, default=Path(__file__).parents[1] / "docs")
    arguments = parser.parse_args()
    rows, ablations, sets = (
        read_rows(arguments.results / f"cifar10{part}.csv") for part in ("", "_ablations", "_sets")
    )
    print_table(rows + ablations)
    for track in {row["track"] for row in rows}:
        box_plots(sets, track).savefig(arguments.plots / f"cifar10-{track}.png")


if __name__ == "__main__":
    main()
