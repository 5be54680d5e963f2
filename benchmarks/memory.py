"""Peak resident memory, each case in a process of its own. Linux only."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from bayes_avu.data.folders import walk_images

RESNET50 = """
import sys, torch
from bayes_avu import predict
from bayes_avu.models import bayesian_resnet50
bnn, x = bayesian_resnet50(dataset_size=1000), torch.randn(4, 3, 224, 224)
bnn.set_reference(torch.randn(int(sys.argv[3]), 3, 224, 224))
if draws := int(sys.argv[1]):
    predict(bnn, x, num_samples=draws, max_memory_mb=int(sys.argv[2]))
"""


def peak_mb(*arguments: object) -> float:
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL
    ) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"failed: {arguments}")
    return usage.ru_maxrss / 1024


def resnet50(cap: int, draws: int, reference: int) -> None:
    idle, busy = (peak_mb("-c", RESNET50, count, cap, reference) for count in (0, draws))
    print(
        f"ResNet-50, {draws} draws, max_memory_mb={cap}: {busy - idle:.0f} MB above {idle:.0f} MB"
    )


def commands(run: Path, images: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        for name, chosen in (("1 corruption", ["--corruptions=fog"]), ("16 corruptions", [])):
            copy = shutil.copytree(
                run, Path(scratch, name), ignore=shutil.ignore_patterns("outcomes")
            )
            peak = peak_mb("-m", "bayes_avu", "evaluate", copy, "--limit=256", "--draws=2", *chosen)
            print(f"evaluate, {name}: {peak:.0f} MB", flush=True)
        paths = list(walk_images(images.resolve()))
        for count in (len(paths) // 10, len(paths)):
            (folder := Path(scratch, str(count))).mkdir()
            for index, path in enumerate(paths[:count]):
                (folder / f"{index}{path.suffix}").symlink_to(path)
            out = Path(scratch, "labels.csv")
            peak = peak_mb("-m", "bayes_avu", "predict", run, folder, "--draws=2", "--out", out)
            print(f"predict, {count:,} images: {peak:.0f} MB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    cases = parser.add_subparsers(required=True)
    large = cases.add_parser("resnet50", help="predict() under its cap")
    for name, default in (("--cap", 2048), ("--draws", 128), ("--reference", 32)):
        large.add_argument(name, type=int, default=default)
    large.set_defaults(case=resnet50)
    growth = cases.add_parser("commands", help="growth of evaluate and predict")
    growth.add_argument("run", type=Path)
    growth.add_argument("images", type=Path)
    growth.set_defaults(case=commands)
    arguments = vars(parser.parse_args())
    arguments.pop("case")(**arguments)


if __name__ == "__main__":
    main()
