"""How often a stated risk bound fails over a model's life: training, and five weeks of updates.

Each week goes through `predict`, a review and `update`. Its folder holds files from earlier weeks,
near copies and a junk frame. In most weeks the deferred cases alone are answered, and in two all
are. The pictures are generated, so each model's real risk can be measured on thousands of new ones.
"""

import argparse
import csv
import json
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file
from scipy.stats import binom

from bayes_avu import models, predict, runs

CLASSES, SIDE, MAX_RISK, CONFIDENCE = ("red", "green"), 8, 0.1, 0.95
POOL, FRESH, TRAINING, WEEKLY = 2000, 3000, 240, 60
REPEATED, COPIED = 4, 4
FULLY_REVIEWED_WEEKS = (3, 5)
SETTINGS = {
    "data.test": 0.02,
    "data.folds": 2,
    "training.epochs": 12,
    "training.learning_rate": 0.5,
    "prediction.draws": 2,
    "calibration.candidates": None,
}


def picture(label: int, random: np.random.Generator) -> np.ndarray:
    """Smooth blobs, with a tint that tells the class about four times in five."""
    blobs = 120 + 30 * np.eye(3)[label] + random.normal(0, 45, (4, 4, 3))
    return np.asarray(Image.fromarray(blobs.clip(0, 255).astype(np.uint8)).resize((SIDE, SIDE)))


class World:
    """A pool of files, whose features are stored once, and fresh pictures that no model sees."""

    def __init__(self, root: Path, pool: int = POOL, fresh: int = FRESH) -> None:
        random, self.root, self.pool = np.random.default_rng(0), root, pool
        root.mkdir(parents=True, exist_ok=True)
        for number in range(pool):
            Image.fromarray(picture(number % 2, random)).save(root / f"{number}.png")
        self.labels = torch.arange(fresh) % 2
        pixels = np.stack([picture(int(label), random) for label in self.labels])
        self.pixels = torch.from_numpy(pixels).permute(0, 3, 1, 2)
        torch.manual_seed(0)
        weights = {name: t.contiguous() for name, t in models.resnet8().state_dict().items()}
        save_file(weights, root / "backbone.safetensors")

    def fill(
        self, folder: Path, numbers: np.ndarray, random: np.random.Generator
    ) -> dict[str, str]:
        """Write these pictures, near copies of a few, and a junk frame. Returns their classes."""
        folder.mkdir()
        truth = {}
        for place, number in enumerate(numbers):
            file, name = self.root / f"{number}.png", CLASSES[number % 2]
            shutil.copy(file, folder)
            truth[file.name] = name
            for copy in range(2 if place < COPIED else 0):
                pixels = np.asarray(Image.open(file))[:, :: (-1) ** copy] + random.normal(
                    0, 2, (SIDE, SIDE, 3)
                )
                Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(
                    folder / f"{number}-{copy}.png"
                )
                truth[f"{number}-{copy}.png"] = name
        Image.fromarray(255 * random.integers(0, 2, (SIDE, SIDE, 3), np.uint8)).save(
            folder / "junk.png"
        )
        return truth | {"junk.png": CLASSES[0]}

    def scores(self, run: runs.Run) -> dict[str, float | None]:
        model = run.model
        answers = predict(model, model.preprocessing(self.pixels))
        verdict = model.policy.decide(answers.logits, answers.layer_novelty)
        wrong = np.array(model.class_names)[verdict.label] != np.array(CLASSES)[self.labels]
        accept = verdict.accept.numpy()
        risk = float(wrong[accept].mean()) if accept.any() else 0.0
        return {"bound": run.risk_bound, "risk": risk, "accepted": float(accept.mean())}


def write_table(table: Path, rows: list[dict]) -> Path:
    with table.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return table


def one_life(world: World, seed: int, work: Path, weeks: int = 5) -> Iterator[dict]:
    """The scores of the model in use after training, and after each week."""
    random = np.random.default_rng(seed)
    order = random.permutation(world.pool)
    truth = world.fill(work / "first", order[:TRAINING], random)
    rows = [{"path": f"first/{path}", "label": label} for path, label in truth.items()]
    backbone = {"model": "resnet8", "pretrained": world.root / "backbone.safetensors", "size": SIDE}
    data = write_table(work / "first.csv", rows)
    run = runs.train(
        "photos", data=data, out=work / "0", max_risk=MAX_RISK, set=SETTINGS, **backbone
    )
    yield (scores := world.scores(run)) | {"refused": False}

    for week in range(1, weeks + 1):
        start, everything = TRAINING + (week - 1) * WEEKLY, week in FULLY_REVIEWED_WEEKS
        numbers = [*order[start : start + WEEKLY], *random.choice(order[:start], REPEATED, False)]
        truth = world.fill(folder := work / f"week-{week}", np.array(numbers), random)
        table = runs.predict(run, folder, out=work / f"{week}.csv").path
        with table.open(encoding="utf-8", newline="") as file:
            rows = list(csv.DictReader(file))
        for row in rows:
            if everything or row["decision"] == "defer":
                row["answer"] = truth[row["path"]]
        try:
            answers = write_table(table, rows)
            run = runs.update(run, data=answers, out=work / str(week), all_reviewed=everything)
        except ValueError as refusal:
            if "is worse" not in str(refusal) and "needs at least" not in str(refusal):
                raise
            yield scores | {"refused": True}
        else:
            yield (scores := world.scores(run)) | {"refused": False}


def summarise(lives: list[list[dict]]) -> None:
    print(f"{len(lives)} lives. A bound may fail in {1 - CONFIDENCE:.0%} of them.")
    print("week  stated  failed  p-value  accepted  mean risk  refused")
    for week, rows in enumerate(zip(*lives, strict=True)):
        stated = [row for row in rows if row["bound"] is not None]
        failed = sum(row["risk"] > row["bound"] for row in stated)
        chance = binom.sf(failed - 1, len(rows), 1 - CONFIDENCE)
        accepted, refused = (
            np.mean([row["accepted"] for row in rows]),
            sum(r["refused"] for r in rows),
        )
        risk = np.mean([row["risk"] for row in stated] or [np.nan])
        print(
            f"{week:4}{len(stated):8}{failed:8}{chance:9.2f}{accepted:10.1%}{risk:11.1%}{refused:9}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=200)
    parser.add_argument("--work", type=Path, default="runs/life-cycle", help="it resumes from here")
    options, lives = parser.parse_args(), []
    world = World(options.work / "pool")
    for seed in range(options.repeats):
        if not (file := options.work / f"{seed}.json").exists():
            with tempfile.TemporaryDirectory() as work, warnings.catch_warnings(action="ignore"):
                file.write_text(json.dumps(list(one_life(world, seed, Path(work)))))
        lives.append(json.loads(file.read_text()))
    summarise(lives)


if __name__ == "__main__":
    main()
