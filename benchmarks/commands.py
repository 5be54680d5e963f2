"""Time and peak memory of `train photos`, `update` and a large `audit`. Linux only."""

import argparse
import csv
import random
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from memory import peak_mb
from timing import describe_machine, seconds

from bayes_avu import load
from bayes_avu.data.folders import walk_images


def timed(title: str, *arguments: object) -> float:
    start = time.perf_counter()
    peak = peak_mb("-m", "bayes_avu", *arguments)
    taken = time.perf_counter() - start
    print(f"{title}: {taken:.0f} s, {peak:,.0f} MB", flush=True)
    return taken


def audit(scratch: Path, _: Path | None) -> None:
    generator = np.random.default_rng(0)
    labels, logits = (
        generator.integers(1000, size=50_000),
        generator.standard_normal((50_000, 1000), np.float32),
    )
    logits[np.arange(50_000), labels] += generator.normal(4.5, 2, 50_000).astype(np.float32)
    np.savez(scratch / "a.npz", logits=3 * logits, labels=labels)
    del logits
    timed("audit of 50,000 × 1,000 logits", "audit", scratch / "a.npz", "--out", scratch / "a.html")


def photos(scratch: Path, data: Path) -> None:
    paths = list(walk_images(data.resolve()))
    random.Random(0).shuffle(paths)

    def table(chosen: list[Path]) -> Path:
        with (path := scratch / f"{len(chosen)}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([("path", "label"), *((p, p.parent.name) for p in chosen)])
        return path

    def train(count: int) -> float:
        options = ("--data", table(paths[:count]), "--out", scratch / str(count))
        return timed(f"train photos on {count:,}", "train", "photos", *options)

    taken, net = train(333), load(scratch / "333").net.eval()
    with torch.no_grad():
        one_pass = seconds(lambda: [net(x) for x in torch.randn(333, 3, 224, 224).split(8)])
    print(f"One backbone pass over them: {one_pass:.0f} s. Training took {taken / one_pass:.2f}.")
    timed(
        "update on 100",
        "update",
        scratch / "333",
        "--data",
        table(paths[-100:]),
        "--out",
        scratch / "new",
    )
    few, many = train(len(paths) // 10), train(len(paths))
    print(f"Ten times the photos took {many / few:.1f} times as long")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("audit", "photos"))
    parser.add_argument("data", type=Path, nargs="?", help="for photos: images in class folders")
    options = parser.parse_args()
    describe_machine()
    with tempfile.TemporaryDirectory() as scratch:
        {"audit": audit, "photos": photos}[options.part](Path(scratch), options.data)


if __name__ == "__main__":
    main()
