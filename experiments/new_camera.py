"""Does the gate tell a new camera from a new thing? `photos` learns seven of ten classes.

It trains on 300 of Office-Caltech's catalogue photos, and each seed leaves out other classes.
"""

import argparse
import csv
import random
import shutil
from pathlib import Path

import pandas as pd

from bayes_avu import runs

TRAINING_PHOTOS = 333  # A tenth is kept for testing.


def scores(run: runs.Run, photos: list[Path], folder: Path) -> dict[str, float]:
    for photo in photos:
        (folder / photo.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(photo, folder / photo.parent.name)
    predicted = runs.predict(run, folder, out=folder.with_suffix(".csv"))
    rows = pd.read_csv(predicted.path)
    right = rows.path.str.partition("/")[0] == rows.label
    accepted = rows.decision == "accept"
    return {
        "accuracy": right.mean(),
        "accepted": accepted.mean(),
        "wrong among those": 1 - right[accepted].mean(),
        "alarm": predicted.drifted > 0,
        "bound stated": predicted.risk_bound is not None,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="with amazon/, webcam/, caltech/")
    parser.add_argument("--foreign", type=Path, required=True, help="photos of none of its classes")
    parser.add_argument("--work", type=Path, default="runs/new-camera")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()

    def photos(domain: str, classes: list[str]) -> list[Path]:
        return [p for name in classes for p in sorted((options.data / domain / name).glob("*.jpg"))]

    rows = []
    for seed in range(options.seeds):
        shuffler = random.Random(seed)
        classes = sorted(folder.name for folder in (options.data / "amazon").glob("[!.]*/"))
        shuffler.shuffle(classes)
        known = photos("amazon", classes[:7])
        shuffler.shuffle(known)
        work = options.work / str(seed)
        work.mkdir(parents=True, exist_ok=True)
        with (work / "known.csv").open("w", newline="", encoding="utf-8") as file:
            listed = [(photo.resolve(), photo.parent.name) for photo in known[:TRAINING_PHOTOS]]
            csv.writer(file).writerows([("path", "label"), *listed])
        run = runs.train("photos", data=work / "known.csv", out=work / "run")
        sets = {
            "amazon": known[TRAINING_PHOTOS:],
            "webcam": photos("webcam", classes[:7]),
            "caltech": photos("caltech", classes[:7]),
            "other classes": photos("amazon", classes[7:]),
            "foreign": sorted(options.foreign.rglob("*.jpg")),
        }
        for name, files in sets.items():
            rows.append({"photos": name, "seed": seed} | scores(run, files, work / name))
    table = 100 * pd.DataFrame(rows).set_index(["photos", "seed"]).astype(float)
    print(table.round(1).to_string(), table.groupby("photos").mean().round(1).to_string(), sep="\n")


if __name__ == "__main__":
    main()
