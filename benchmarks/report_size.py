"""Time and size of the report for the paper's grid: 10 methods × 81 sets of 10,000 examples.

The run folders are real, but made from a tiny model; their outcomes are replaced by synthetic ones.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from timing import describe_machine, seconds

from bayes_avu import Prediction, Preprocessing, runs
from bayes_avu.data.images import Images
from bayes_avu.workflow.config.methods import PAPER_METHODS
from bayes_avu.workflow.run import Run
from bayes_avu.workflow.store.outcomes import read_outcomes, write_outcomes, write_thumbnails

EXAMPLES = 10_000


def enlarge(run: Run, pictures: Images) -> None:
    labels, evaluation = torch.arange(EXAMPLES) % 10, run.read_evaluation()
    for entry in evaluation["sets"]:
        signal = (5 - 0.7 * entry["level"]) * torch.eye(10)[labels] * (entry["kind"] != "ood")
        logits = signal + 2 * torch.randn(EXAMPLES, 10)
        outcomes = {
            method: Prediction(
                logits * (0.7 + list(PAPER_METHODS).index(method) / 8), labels
            ).outcomes
            for method in evaluation["fitted"]
        }
        write_outcomes(run.path / entry["outcomes"], outcomes)
    clean = read_outcomes(run.path / evaluation["sets"][0]["outcomes"])
    shape = Preprocessing(224, (0.0,) * 3, (1.0,) * 3)
    write_thumbnails(
        run.thumbnails_file, pictures, clean.values(), shape, evaluation["sets"][0]["outcomes"]
    )


def main() -> None:
    keys = {"data.path": "digits", "model.name": "resnet8", "training.epochs": 2}
    keys |= {"prediction.draws": 2, "calibration.review_budget": 0.1, "evaluation.limit": 8}
    keys |= {"evaluation.ood": ["fashion-mnist-sample"]}
    # Noise is the worst case for the thumbnails' size.
    noise = np.random.default_rng(0).integers(0, 256, (1, 96, 96, 3), np.uint8)
    pictures = Images.from_pixels("test", np.broadcast_to(noise, (EXAMPLES, 96, 96, 3)), None)
    with tempfile.TemporaryDirectory() as scratch:
        compared = runs.compare(set=keys, out=scratch, methods=list(PAPER_METHODS), device="cpu")
        for run in compared:
            enlarge(run, pictures)
        page = Path(sys.argv[1] if len(sys.argv) > 1 else Path(scratch, "report.html"))
        command = [sys.executable, "-m", "bayes_avu", "report", *compared, "--out", page]
        taken = seconds(lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL))
        describe_machine()
        print(f"bayes-avu report: {taken:.1f} s, {page.stat().st_size / 1e6:.2f} MB")


if __name__ == "__main__":
    main()
