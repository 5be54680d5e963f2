"""Print the finished CIFAR-10 study as Markdown tables, and draw its box plots."""

import argparse
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from cifar10_comparisons import Track, with_interval
from cifar10_protocol import RESULTS, TRACKS, Row, read_rows, seeds_of
from matplotlib.figure import Figure

from bayes_avu import plots, runs

METHODS = [name for name, method in runs.METHODS.items() if not method.adaptive]

COLUMNS = {
    "accuracy": "Accuracy",
    "ece": "ECE",
    "shift_accuracy": "Shift accuracy",
    "shift_ece": "Shift ECE",
    "untuned_shift_ece": "Shift ECE, other 12",
    "shift_uce": "Shift UCE",
    "untuned_shift_uce": "Shift UCE, other 12",
    "error_auroc": "Shift error AUROC",
    "ood_auroc": "OOD AUROC",
}


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def method_table(track: Track) -> str:
    """The ten methods in their usual order, and then the ablations."""
    present = dict.fromkeys(row["method"] for row in track.rows if row["track"] == track.name)
    ordered = [method for method in dict.fromkeys([*METHODS, *present]) if method in present]
    rows = [
        [f"`{method}`", *(with_interval(track.percent(method, column)) for column in COLUMNS)]
        for method in ordered
    ]
    # A value and its interval stay on one line.
    return table(["Method", *COLUMNS.values()], rows).replace(" ± ", "±")


def comparison_table(tracks: list[Track]) -> str:
    cells: dict[str, dict[str, str]] = defaultdict(dict)
    for track in tracks:
        for name, value in track.comparisons():
            cells[name][track.name] = value
    rows = [[name, *(cells[name].get(t.name, "") for t in tracks)] for name in cells]
    return table(["Comparison", *(f"`{track.name}`" for track in tracks)], rows)


def box_plots(rows: list[Row], track: str) -> Figure:
    figure = Figure((10, 9), layout="constrained")
    names = {"ece": "ECE", "uce": "UCE", "accuracy": "Accuracy"}
    for (column, name), ax in zip(names.items(), figure.subplots(3), strict=True):
        scores: dict = defaultdict(lambda: defaultdict(list))
        for method in METHODS:
            for row in rows:
                if (row["track"], row["method"]) == (track, method):
                    scores[method][int(row["level"])].append(float(row[column]))
        plots.shift_boxes(scores, name=name, ax=ax)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument("--plots", type=Path, default=Path(__file__).parents[1] / "docs")
    arguments = parser.parse_args()
    rows, ablations, sets = (
        read_rows(arguments.results / f"cifar10{part}.csv") for part in ("", "_ablations", "_sets")
    )
    wanted = {(t, m, str(s)) for t in TRACKS for m in METHODS for s in seeds_of(t, m)}
    if missing := sorted(wanted - {(row["track"], row["method"], row["seed"]) for row in rows}):
        parser.error(f"the study lacks {len(missing)} rows, such as {' '.join(missing[0])}")
    tracks = [Track(name, rows + ablations) for name in TRACKS]
    print(comparison_table(tracks), *map(method_table, tracks), sep="\n\n")
    for track in TRACKS:
        box_plots(sets, track).savefig(arguments.plots / f"cifar10-{track}.png")


if __name__ == "__main__":
    main()
