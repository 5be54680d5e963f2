"""Print the finished CIFAR-10 study as Markdown tables, and draw its picture."""

import argparse
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from study.comparisons import Track, with_interval
from study.picture import risk_figure
from study.protocol import RESULTS, read_rows

RULE_COLUMNS = {
    "accepted": "Accepted",
    "risk": "Risk",
    "shift_accepted": "Shift accepted",
    "shift_risk": "Shift risk",
    "other_accepted": "Other accepted",
    "other_risk": "Other risk",
}
STEP_COLUMNS = {
    "accuracy": "Accuracy",
    "accepted": "Accepted",
    "shift_ece": "Shift ECE",
    "shift_accepted": "Shift accepted",
    "shift_risk": "Shift risk",
}
PART_COLUMNS = {
    "accuracy": "Accuracy",
    "ece": "ECE",
    "shift_accuracy": "Shift accuracy",
    "shift_ece": "Shift ECE",
}
METHOD_COLUMNS = PART_COLUMNS | {"ood_auroc": "OOD AUROC"}
METHODS = ("vanilla", "temp-scaling", "svi", "svi-ts", "svi-adaptive", "vanilla-adaptive")
STEPS = {
    "sequence": "A fixed sequence, on entropy",
    "views": "+ views",
    "min-entropy": "+ min-entropy",
    "default": "+ the cautious threshold",
    "cautious-entropy": "The same, on entropy",
}
PARTS = {
    "Crops and flips, one temperature": "no-augmix+nll",
    "+ AugMix": "augmix+nll",
    "+ the adaptive temperature": "augmix+adaptive",
    "+ `--adapt`": "augmix+adaptive+adapt",
}


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    # A value and its interval stay on one line.
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines).replace(" ± ", "±")


def cells(track: Track, method: str, columns: Iterable[str]) -> list[str]:
    return [with_interval(track.percent(method, column)) for column in columns]


def method_table(track: Track, columns: dict[str, str]) -> str:
    present = {row["method"] for row in track.rows if row[track.key] == track.name}
    rows = [[f"`{name}`", *cells(track, name, columns)] for name in METHODS if name in present]
    return table(["Method", *columns.values()], rows)


def variants_table(key: str, names: dict[str, str], rows: list, columns: dict[str, str]) -> str:
    """Each cell has the Bayesian network's mean over seeds, and then the plain one's."""

    def cell(name: str, column: str) -> str:
        methods = ("svi-adaptive", "vanilla-adaptive")
        return ", ".join(f"{Track(name, rows, key).percent(m, column).mean():.1f}" for m in methods)

    lines = [[label, *(cell(name, c) for c in columns)] for name, label in names.items()]
    return table([key.capitalize(), *columns.values()], lines)


def parts_table(track: Track) -> str:
    rows = [[name, *cells(track, method, PART_COLUMNS)] for name, method in PARTS.items()]
    return table(["Added in turn", *PART_COLUMNS.values()], rows)


def tables(rows: list, rules: list) -> Iterator[str]:
    yield method_table(Track("default", rules, "rule"), RULE_COLUMNS)
    yield variants_table("rule", STEPS, rules, STEP_COLUMNS)
    yield parts_table(pretrained := Track("pretrained", rows))
    yield method_table(pretrained, METHOD_COLUMNS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument("--plots", type=Path, default=Path(__file__).parents[1] / "docs")
    arguments = parser.parse_args()
    parts = ("", "_ablations", "_deferral", "_sets")
    rows, ablations, rules, sets = (
        read_rows(arguments.results / f"cifar10{part}.csv") for part in parts
    )
    try:
        print(*tables(rows + ablations, rules), sep="\n\n")
    except LookupError as error:
        parser.error(str(error))
    risk_figure(sets).savefig(arguments.plots / "promise.png", dpi=130)


if __name__ == "__main__":
    main()
