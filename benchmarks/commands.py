"""CPU time and peak memory of whole commands, each in a process of its own. Linux only."""

import argparse
import csv
import os
import random
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

REVIEWED = 100


def measured(checkout: Path | None, title: str, *arguments: object) -> float:
    """Run one command, print its figures, and return its CPU seconds."""
    command = [sys.executable, "-m", "bayes_avu", *map(str, arguments)]
    child = subprocess.Popen(command, stdout=subprocess.DEVNULL, cwd=checkout)
    _, status, usage = os.wait4(child.pid, 0)
    if os.waitstatus_to_exitcode(status) not in (0, 3):  # 3 is an alarm.
        sys.exit(f"{title} failed")
    seconds = usage.ru_utime + usage.ru_stime
    print(f"{title}: {seconds:.0f} CPU s, {usage.ru_maxrss / 1024:,.0f} MB", flush=True)
    return seconds


def audit(work: Path, options: argparse.Namespace) -> None:
    generator = np.random.default_rng(0)
    labels = generator.integers(1000, size=50_000)
    logits = generator.standard_normal((50_000, 1000), np.float32)
    logits[np.arange(50_000), labels] += generator.normal(4.5, 2, 50_000).astype(np.float32)
    np.savez(work / "a.npz", logits=3 * logits, labels=labels)
    del logits
    title = "audit of 50,000 × 1,000 logits"
    measured(options.checkout, title, "audit", work / "a.npz", "--out", work / "a.html")


def write_table(table: Path, photos: list[Path]) -> Path:
    with table.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("path", "label"), *((p, p.parent.name) for p in photos)])
    return table


def photos(work: Path, options: argparse.Namespace) -> None:
    paths = sorted(options.data.resolve().rglob("*.jpg"))
    random.Random(0).shuffle(paths)
    known, others = paths[: options.train], paths[options.train :]
    new = sorted(options.new.iterdir()) if options.new else others
    (folder := work / "new").mkdir()
    for number, photo in enumerate(new := new[: options.predict]):
        shutil.copy(photo, folder / f"{number}{photo.suffix}")
    os.environ.setdefault("BAYES_AVU_CACHE", str(work / "store"))
    run, measure = work / "run", partial(measured, options.checkout)

    data = write_table(work / "known.csv", known)
    measure(f"train photos on {len(known):,}", "train", "photos", "--data", data, "--out", run)
    first = measure(f"predict on {len(new):,}", "predict", run, folder, "--out", work / "a.csv")
    second = measure("monitor on the same", "monitor", run, folder)
    print(f"monitor took {second / first:.2f} times as long as predict")
    data = write_table(work / "reviewed.csv", reviewed := others[:REVIEWED])
    measure(f"update on {len(reviewed)}", "update", run, "--data", data, "--out", work / "next")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("audit", "photos"))
    parser.add_argument("data", type=Path, nargs="?", help="for photos: JPEGs in class folders")
    parser.add_argument("--train", type=int, default=2500, help="how many photos to train on")
    parser.add_argument("--predict", type=int, default=500, help="how many others to predict")
    parser.add_argument("--new", type=Path, help="a folder of those, if DATA has too few")
    parser.add_argument("--checkout", type=Path, help="measure this clone of another release")
    options = parser.parse_args()
    if options.part == "photos" and options.data is None:
        parser.error("photos needs DATA")
    with tempfile.TemporaryDirectory() as work:
        {"audit": audit, "photos": photos}[options.part](Path(work), options)


if __name__ == "__main__":
    main()
