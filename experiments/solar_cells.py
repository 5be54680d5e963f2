"""A worked example far from ImageNet: finding defective solar cells, with a bound on those passed.

The images are the ELPV data set of Buerhop-Lutz, Deitsch and others (CC BY-NC-SA 4.0), from
`pip install elpv-dataset`. It learns polycrystalline cells, and monocrystalline ones are the shift.
"""

import argparse
import csv
import random
from importlib.resources import files
from pathlib import Path

from bayes_avu import runs

MAX_RISK, REVIEWED = 0.1, 300


def write_tables(work: Path) -> dict[str, Path]:
    """A cell is a defect if the data set's own rating gives that more than an even chance."""
    root = Path(str(files("elpv_dataset") / "data"))
    cells: dict[str, list] = {"poly": [], "mono": []}
    for name, chance, wafer in map(str.split, (root / "labels.csv").read_text().splitlines()):
        cells[wafer].append((root / name, "defect" if float(chance) > 0.5 else "good"))
    random.Random(0).shuffle(cells["mono"])
    cells |= {"reviewed": cells["mono"][:REVIEWED], "mono": cells["mono"][REVIEWED:]}
    work.mkdir(parents=True, exist_ok=True)
    for name, rows in cells.items():
        with (work / f"{name}.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([("path", "label"), *rows])
    return {name: work / f"{name}.csv" for name in cells}


def print_passed(run: runs.Run) -> None:
    method, good = run.settings["method"], run.model.class_names.index("good")
    for entry in run.sets:
        own = run.outcomes(entry)[method]
        accepted = run.methods[method].deferral.accept(own)
        passed, defects = accepted & (own.predicted == good), own.labels != good
        print(
            f"{entry['set']}: {len(own)} cells, {own.correct.float().mean():.1%} right, "
            f"{accepted.float().mean():.1%} accepted. {passed.sum()} passed as good, among them "
            f"{(passed & defects).sum()} of the {defects.sum()} defects"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default="runs/solar-cells")
    work = parser.parse_args().work
    tables = write_tables(work)

    rule = {"per_class": "good", "max_risk": MAX_RISK, "set": {"data.test": 0.25}}
    run = runs.train("photos", data=tables["poly"], out=work / "run", **rule)
    updated = runs.update(run, data=tables["reviewed"], out=work / "updated")
    for own in (run, updated):
        print(runs.evaluate(own, shifted=tables["mono"], corruptions="none").describe())
        print_passed(own)
        print(f"Wrote {runs.report(own).path}\n")


if __name__ == "__main__":
    main()
