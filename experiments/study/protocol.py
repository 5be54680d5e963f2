"""What the CIFAR-10 study and its tuning share: the settings, the options and the tables."""

import argparse
import csv
import json
from pathlib import Path
from typing import Any

from filelock import FileLock

from bayes_avu import runs

Row = dict[str, Any]

SEEDS = (0, 1, 2)
MAX_RISK = 0.03
RESULTS = Path(__file__).parents[1] / "results"
# Settings were chosen on validation images with these alone. The other 12 are reported apart.
TUNING_CORRUPTIONS = ("speckle_noise", "gaussian_blur", "contrast", "spatter")

# Each track's shipped recipe, which holds what cifar10_tuning.py chose. All methods get all of it.
TRACKS = {
    "pretrained": "cifar10-pretrained",
    "scratch": "cifar10-two-cores",
    "overfit": "cifar10-paper",
}
# The paper's loss, with no KL term, on few enough images for a small network to learn by heart.
# With the paper's initial scale and learning rate, so few steps do not even fit them.
OVERFIT = {
    "posterior.init_scale": 0.01,
    "avuc.warmup_epochs": 10,
    "avuc.refit_epochs": 0,
    "training.batch_size": 64,
    "training.learning_rate": 0.005,
    "model.name": "resnet8",
    "data.train_limit": 2000,
    "data.validation": 0.02,
    "augmentation.crop": False,
    "training.epochs": 80,
    "training.milestones": [55, 70],
    "training.factors": [0.1, 0.01],
    "prediction.draws": 4,
    "prediction.antithetic": True,
    "prediction.batchnorm": "per_draw",
    "evaluation.shift_limit": 1000,
}
# With 4 draws, every method gets the same two views. With more, a plain network would get fewer.
NO_VIEWS = {"prediction.views": False}
# Antithetic draws of so narrow a posterior settle quickly, and draws are most of the study's cost.
CHANGES = {
    "pretrained": {"prediction.draws": 4},
    "scratch": NO_VIEWS,
    "overfit": OVERFIT | NO_VIEWS,
}


def seeds_of(track: str, method: str) -> tuple[int, ...]:
    """There is one ensemble, of all seeds. It and dropout cannot start from one checkpoint."""
    if track != "scratch" and method in ("dropout", "ensemble"):
        return ()
    return SEEDS[:1] if method == "ensemble" or track == "overfit" else SEEDS


def common_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", required=True, help="CIFAR-10")
    parser.add_argument("--checkpoint", help="the published ResNet-20, as safetensors")
    parser.add_argument("--work", type=Path, default="runs/cifar10-study")
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--set", action="append", default=[], help="KEY=VALUE; use other --results")
    return parser


def require_checkpoint(
    parser: argparse.ArgumentParser, options: argparse.Namespace, tracks: list[str]
) -> None:
    if "pretrained" in tracks and not options.checkpoint:
        parser.error("the pretrained track needs --checkpoint")


def track_settings(
    options: argparse.Namespace, track: str, changes: dict[str, Any], *assignments: str
) -> dict[str, Any]:
    keys = {"data.path": options.data, "evaluation.ood": []}
    keys |= CHANGES[track] | changes
    if track == "pretrained":
        keys["model.pretrained"] = options.checkpoint
    given = [f"{key}={'none' if v is None else json.dumps(v)}" for key, v in keys.items()]
    return runs.settings(TRACKS[track], set=[*given, *assignments, *options.set])


def read_rows(path: Path) -> list[Row]:
    if not path.exists():
        return []
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def add_rows(path: Path, rows: list[Row], identity: tuple[str, ...], work: Path) -> None:
    """Rows replace those with the same `identity` columns. Several processes may add at once."""
    with FileLock(work / "results.lock"):
        merged = {tuple(str(row[k]) for k in identity): row for row in read_rows(path) + rows}
        path.parent.mkdir(parents=True, exist_ok=True)
        with (scratch := path.with_suffix(".partial")).open(
            "w", encoding="utf-8", newline=""
        ) as file:
            columns = dict.fromkeys(name for row in merged.values() for name in row)
            writer = csv.DictWriter(file, list(columns))
            writer.writeheader()
            writer.writerows(merged[key] for key in sorted(merged))
        scratch.replace(path)
