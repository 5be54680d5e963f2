"""What the feature store saves, and the memory of `train photos`. Linux only.

Each command runs in a process of its own, and is measured by its CPU time and its peak memory.
"""

import argparse
import csv
import os
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path


def measured(title: str, *arguments: object, checkout: Path | None = None) -> float:
    """Run one command, print its figures, and return its CPU seconds."""
    command = [sys.executable, "-m", "bayes_avu", *map(str, arguments)]
    child = subprocess.Popen(command, stdout=subprocess.DEVNULL, cwd=checkout)
    _, status, usage = os.wait4(child.pid, 0)
    if os.waitstatus_to_exitcode(status) not in (0, 3):  # 3 is an alarm.
        sys.exit(f"{title} failed")
    seconds = usage.ru_utime + usage.ru_stime
    print(f"{title}: {seconds:.0f} CPU s, {usage.ru_maxrss / 1024:,.0f} MB", flush=True)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="photos in class folders")
    parser.add_argument("--train", type=int, default=2500, help="photos to train on")
    parser.add_argument("--predict", type=int, default=500, help="other photos, to predict")
    parser.add_argument("--checkout", type=Path, help="measure this clone of another release")
    options = parser.parse_args()
    photos = sorted(options.data.resolve().glob("*/*"))
    random.Random(0).shuffle(photos)
    known, new = photos[: options.train], photos[options.train :][: options.predict]

    with tempfile.TemporaryDirectory() as name:
        work, release = Path(name), {"checkout": options.checkout}
        os.environ.setdefault("BAYES_AVU_CACHE", str(work / "store"))
        run, table, folder = work / "run", work / "photos.csv", work / "new"
        with table.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([("path", "label"), *((p, p.parent.name) for p in known)])
        folder.mkdir()
        for photo in new:
            shutil.copy(photo, folder / f"{photo.parent.name}-{photo.name}")

        measured(
            f"train photos on {len(known):,}",
            "train",
            "photos",
            "--data",
            table,
            "--out",
            run,
            **release,
        )
        first = measured(
            f"predict on {len(new):,}", "predict", run, folder, "--out", work / "a.csv", **release
        )
        second = measured("monitor on the same", "monitor", run, folder, **release)
        print(f"monitor took {second / first:.2f} times as long as predict")


if __name__ == "__main__":
    main()
