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
RESULTS = Path(__file__).parent / "results"
# Settings were chosen on validation images with these alone. The other 12 are reported apart.
TUNING_CORRUPTIONS = ("speckle_noise", "gaussian_blur", "contrast", "spatter")

# Each track's shipped recipe, which holds what cifar10_tuning.py chose. All methods get all of it.
TRACKS = {"pretrained": "cifar10-pretrained", "scratch": "cifar10-two-cores"}


def seeds_of(track: str, method: str) -> tuple[int, ...]:
    """There is one ensemble, of all seeds. It and dropout cannot start from one checkpoint."""
    if track == "pretrained" and method in ("dropout", "ensemble"):
        return ()
    return SEEDS[:1] if method == "ensemble" else SEEDS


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
    keys = changes | {"data.path": options.data}
    if track == "pretrained":
        keys["model.pretrained"] = options.checkpoint
    given = [f"{key}={json.dumps(value)}" for key, value in keys.items()]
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
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(merged[key] for key in sorted(merged))
        scratch.replace(path)
