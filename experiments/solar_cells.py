"""An inspection line for solar cells: a bound on missed defects, a new wafer, and a bound again.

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

Cells = list[tuple[Path, str]]
LABELLED, REVIEWED = 1000, 700
# At the usual 5%, the spot checks hold too few defects to certify a miss rate for the new wafer.
MAX_ERROR = 0.02


def read_cells(*wafers: str, seed: int) -> Cells:
    """A cell is a defect if the data set's own rating gives that more than an even chance."""
    root = Path(str(files("elpv_dataset") / "data"))
    rows = map(str.split, (root / "labels.csv").read_text().splitlines())
    cells = [(root / n, "defect" if float(p) > 0.5 else "good") for n, p, w in rows if w in wafers]
    random.Random(seed).shuffle(cells)
    return cells


def trained(cells: Cells, rate: float, work: Path) -> runs.Run:
    work.mkdir(parents=True, exist_ok=True)
    with (work / "cells.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("path", "label"), *cells])
    return runs.train(
        "photos", data=work / "cells.csv", max_miss={"defect": rate}, out=work / "run"
    )


def folder_of(cells: Cells, folder: Path) -> Path:
    folder.mkdir(exist_ok=True)
    for file, _ in cells:
        shutil.copy(file, folder)
    return folder


def score(title: str, run: runs.Run, cells: Cells, folder: Path) -> None:
    predicted = runs.predict(run, folder_of(cells, folder), out=run.path / f"{folder.name}.csv")
    truth = {file.name: label for file, label in cells}
    with predicted.path.open(encoding="utf-8") as file:
        defects = [row for row in csv.DictReader(file) if truth[row["path"]] == "defect"]
    missed = sum(row["decision"] == "accept" and row["label"] == "good" for row in defects)
    print(
        f"{title}: {missed} of {len(defects)} defects get through ({missed / len(defects):.1%}), "
        f"and a person sees {predicted.deferred / predicted.images:.0%}.\n  {predicted.statement}",
        flush=True,
    )


def change_of_wafer(rate: float, work: Path) -> None:
    poly, mono = read_cells("poly", seed=0), read_cells("mono", seed=0)
    run = trained(poly[:LABELLED], rate, work)
    print(run.describe(), *run.describe_misses(), sep="\n")
    score("More polycrystalline cells", run, poly[LABELLED:], work / "poly")
    score("Monocrystalline cells", run, mono[REVIEWED:], work / "later")
    week = folder_of(mono[:REVIEWED], work / "week")
    print(runs.monitor(run, week, reset=True).sentences[0])
    truth = {file.name: label for file, label in mono}
    with runs.review(week, run=run, out=work / "job", max_error=MAX_ERROR, seed=0) as job:
        while paths := job.next(50):
            job.answer({path: truth[path.name] for path in paths})
        print(job.finish())
    reviewed = runs.open(job.path)
    score("Monocrystalline cells, after the review", reviewed, mono[REVIEWED:], work / "later")
    score("Polycrystalline cells, after the review", reviewed, poly[LABELLED:], work / "poly")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default="runs/solar-cells")
    parser.add_argument("--max-miss", type=float, default=0.05, help="the share of the defects")
    parser.add_argument("--seeds", type=int, help="only check the bound, on so many random splits")
    options = parser.parse_args()
    work = options.work / str(options.max_miss)
    if not options.seeds:
        change_of_wafer(options.max_miss, work)
    for seed in range(options.seeds or 0):
        cells = read_cells("mono", "poly", seed=seed)
        run = trained(cells[:LABELLED], options.max_miss, work / str(seed))
        score(f"Seed {seed}", run, cells[LABELLED:], work / str(seed) / "others")


if __name__ == "__main__":
    main()
