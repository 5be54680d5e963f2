"""A worked example far from ImageNet: finding defective solar cells, and learning from reviews.

The images are the ELPV data set of Buerhop-Lutz, Deitsch and others (CC BY-NC-SA 4.0), from
`pip install elpv-dataset`. Its ratings stand in for the person who reviews.
"""

import argparse
import csv
import random
import shutil
from importlib.resources import files
from pathlib import Path

from bayes_avu import runs

MAX_RISK, LABELLED, WEEK = 0.1, 300, 600


def read_cells(*wafers: str, seed: int) -> list[tuple[Path, str]]:
    """A cell is a defect if the data set's own rating gives that more than an even chance."""
    root = Path(str(files("elpv_dataset") / "data"))
    rows = map(str.split, (root / "labels.csv").read_text().splitlines())
    cells = [(root / n, "defect" if float(p) > 0.5 else "good") for n, p, w in rows if w in wafers]
    random.Random(seed).shuffle(cells)
    return cells


def write_table(table: Path, rows: list) -> Path:
    table.parent.mkdir(parents=True, exist_ok=True)
    with table.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return table


def decisions(run: runs.Run, cells: list[tuple[Path, str]], folder: Path) -> list[dict]:
    """`predict`'s rows for these cells, each with the true class as its `answer`."""
    if not folder.exists():
        folder.mkdir()
        for file, _ in cells:
            shutil.copy(file, folder)
    truth = {file.name: label for file, label in cells}
    with runs.predict(run, folder, out=run.path / f"{folder.name}.csv").path.open() as file:
        return [row | {"answer": truth[row["path"]]} for row in csv.DictReader(file)]


def score(title: str, run: runs.Run, cells: list[tuple[Path, str]], folder: Path) -> None:
    rows = decisions(run, cells, folder)
    accepted = [row for row in rows if row["decision"] == "accept"]
    wrong = [row for row in accepted if row["label"] != row["answer"]]
    passed, missed = (sum(row["label"] == "good" for row in own) for own in (accepted, wrong))
    print(
        f"{title}: bound {run.risk_bound}. Of {len(rows):,} cells it accepts "
        f"{len(accepted) / len(rows):.1%}, with {len(wrong) / max(len(accepted), 1):.1%} wrong. "
        f"It passes {passed} as good, {missed} of them defects.",
        flush=True,
    )


def updated(run: runs.Run, rows: list[dict], all_reviewed: bool = False) -> runs.Run:
    answered = [row for row in rows if all_reviewed or row["decision"] == "defer"]
    table = write_table(run.path.parent / "answers.csv", [rows[0], *map(dict.values, answered)])
    try:
        return runs.update(
            run, data=table, out=table.with_name("updated"), all_reviewed=all_reviewed
        )
    except ValueError as refusal:
        print(f"The update is refused: {refusal}")
        return run


def deferred_cases(work: Path, seed: int, labelled: int) -> None:
    """Train on cells of both kinds, and update on those of the next 600 that were deferred."""
    cells = read_cells("mono", "poly", seed=seed)
    first, week, rest = cells[:labelled], cells[labelled:][:WEEK], cells[labelled + WEEK :]
    table = write_table(work / "first.csv", [("path", "label"), *first])
    run = runs.train("photos", data=table, max_risk=MAX_RISK, out=work / "run")
    score(f"Seed {seed}, {labelled} labels", run, rest, work / "rest")
    score("  updated", updated(run, decisions(run, week, work / "week")), rest, work / "rest")


def other_wafers(work: Path) -> None:
    """Train on one kind of wafer with a bound for `good`, and update on 300 of the other kind."""
    poly, mono = read_cells("poly", seed=0), read_cells("mono", seed=0)
    first, rest = poly[len(poly) // 4 :], poly[: len(poly) // 4]
    table = write_table(work / "first.csv", [("path", "label"), *first])
    run = runs.train("photos", data=table, per_class="good", max_risk=MAX_RISK, out=work / "run")
    new = updated(run, decisions(run, mono[:LABELLED], work / "week"), all_reviewed=True)
    for title, own in (("Trained on poly", run), ("Updated on mono", new)):
        score(f"{title}, poly", own, rest, work / "poly")
        score(f"{title}, mono", own, mono[LABELLED:], work / "mono")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default="runs/solar-cells")
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1, 2])
    parser.add_argument("--labels", type=int, default=LABELLED, help="cells to train on")
    parser.add_argument("--wafers", action="store_true", help="also shift from poly to mono")
    options = parser.parse_args()
    for seed in options.seeds:
        deferred_cases(options.work / f"{options.labels}-{seed}", seed, options.labels)
    if options.wafers:
        other_wafers(options.work / "wafers")


if __name__ == "__main__":
    main()
