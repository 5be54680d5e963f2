"""Print the finished CIFAR-10 study as Markdown tables, and draw its picture."""

import argparse
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from study.comparisons import Track, with_interval
from study.picture import promise_figure
from study.protocol import RESULTS, read_rows

from bayes_avu import runs

PART_COLUMNS = {
    "accuracy": "Accuracy",
    "ece": "ECE",
    "accepted": "Accepted",
    "shift_accuracy": "Shift accuracy",
    "shift_ece": "Shift ECE",
    "shift_accepted": "Shift accepted",
    "shift_risk": "Shift risk",
}
METHOD_COLUMNS = PART_COLUMNS | {"ungated_shift_risk": "Without the gate", "ood_auroc": "OOD AUROC"}
SCRATCH_COLUMNS = {
    "accuracy": "Accuracy",
    "ece": "ECE",
    "untuned_shift_accuracy": "Shift accuracy",
    "untuned_shift_ece": "Shift ECE",
}
GAP_COLUMNS = {
    "shift_accuracy": "Accuracy",
    "shift_ece": "ECE",
    "shift_nll": "NLL",
    "error_auroc": "Error AUROC",
    "shift_avu_area": "AvU area",
    "shift_coverage": "Coverage",
}
# Each step's row, and whether its rule has the gate.
PARTS = {
    "Crops and flips, one temperature": ("no-augmix+nll", False),
    "+ AugMix": ("augmix+nll", False),
    "+ the adaptive temperature": ("augmix+adaptive", False),
    "+ the gate": ("augmix+adaptive", True),
    "+ `--adapt`": ("augmix+adaptive+adapt", True),
}
# Each comparison's track, row and rival.
POSTERIOR = {
    "No temperature": ("pretrained", "svi", "vanilla"),
    "One temperature": ("pretrained", "svi-ts", "temp-scaling"),
    "Adaptive": ("pretrained", "svi-adaptive", "vanilla-adaptive"),
}
TERM = {
    "In SVI; no temperature": ("pretrained", "svi-avuc", "svi"),
    "In SVI; one temperature": ("pretrained", "svi-avuc+nll", "svi-ts"),
    "In SVI; adaptive": ("pretrained", "svi-avuc+adaptive", "svi-adaptive"),
    "In a plain network; adaptive": ("pretrained", "vanilla-avuc+adaptive", "vanilla-adaptive"),
    "Overfitting, `paper`; adaptive": ("overfit", "svi-avuc+adaptive", "svi-adaptive"),
    "Overfitting, `balanced`; adaptive": ("overfit", "svi-avuc-balanced+adaptive", "svi-adaptive"),
    "In the adaptive temperature": ("pretrained", "svi-adaptive", "svi+adaptive-nll"),
    "Held out, `balanced`": ("pretrained", "svi+held-out-balanced", "svi+held-out"),
    "Held out, `soft`": ("pretrained", "svi+held-out-soft", "svi+held-out"),
}


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    # A value and its interval stay on one line.
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines).replace(" ± ", "±")


def method_table(track: Track, columns: dict[str, str]) -> str:
    present = {row["method"] for row in track.rows if row["track"] == track.name}
    rows = [
        [f"`{method}`", *(with_interval(track.percent(method, column)) for column in columns)]
        for method in runs.METHODS
        if method in present
    ]
    return table(["Method", *columns.values()], rows)


def parts_table(track: Track) -> str:
    def cell(method: str, gated: bool, column: str) -> str:
        ungated = not gated and column.endswith(("accepted", "risk"))
        return with_interval(track.percent(method, "ungated_" * ungated + column))

    rows = [[name, *(cell(*part, c) for c in PART_COLUMNS)] for name, part in PARTS.items()]
    return table(["Added in turn", *PART_COLUMNS.values()], rows)


def gap_table(heading: str, pairs: dict[str, tuple[str, str, str]], rows: list) -> str:
    cells = [
        [name, *(Track(track, rows).gap(method, rival, column) for column in GAP_COLUMNS)]
        for name, (track, method, rival) in pairs.items()
    ]
    return table([heading, *GAP_COLUMNS.values()], cells)


def tables(rows: list) -> Iterator[str]:
    yield parts_table(pretrained := Track("pretrained", rows))
    yield method_table(pretrained, METHOD_COLUMNS)
    yield gap_table("Both sides have", POSTERIOR, rows)
    yield gap_table("The term; both sides' calibration", TERM, rows)
    yield method_table(Track("scratch", rows), SCRATCH_COLUMNS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument("--plots", type=Path, default=Path(__file__).parents[1] / "docs")
    arguments = parser.parse_args()
    rows, ablations, sets = (
        read_rows(arguments.results / f"cifar10{part}.csv") for part in ("", "_ablations", "_sets")
    )
    try:
        print(*tables(rows + ablations), sep="\n\n")
    except LookupError as error:
        parser.error(str(error))
    promise_figure(sets).savefig(arguments.plots / "promise.png", dpi=130)


if __name__ == "__main__":
    main()
