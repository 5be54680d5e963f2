"""What data handling costs beside the network, on a CIFAR-10 ResNet-20 run."""

import argparse
from pathlib import Path

import torch
from timing import describe_machine, race, seconds

from bayes_avu import predict, runs
from bayes_avu.data.corruptions import corrupt
from bayes_avu.data.names import CORRUPTIONS, LEVELS
from bayes_avu.workflow.training.trainer import Objective, TrainingBatches


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    run = runs.open(parser.parse_args().run)
    model, recipe, preprocessing = run.model, run.recipe, run.preprocessing
    held = []
    describe_machine()

    once = seconds(lambda: held.append(run.split("train")))
    print(f"Decoding {len(held[0]):,} files, once for a run: {once:.1f} s")
    batches = TrainingBatches(held[0], recipe, preprocessing, torch.device("cpu"))
    objective = Objective(model, 0, recipe, batches.steps_per_epoch)
    stream, (x, y) = batches.epoch(0, 0), next(batches.epoch(0, 0))
    work = {
        "loading and augmenting": lambda: next(stream),
        "forward and backward": lambda: objective(x, y).backward(),
    }
    loading, learning = race("One batch", work, rounds=30).values()
    epoch, share = (loading + learning) * batches.steps_per_epoch, loading / (loading + learning)
    print(
        f"Loading and augmenting: {share:.1%} of an epoch of {epoch:.0f} s; "
        f"{(once + share * epoch) / (once + epoch):.1%} of the first, with decoding"
    )

    pixels, _ = run.images("test", 64)
    sets = [(name, level) for name in CORRUPTIONS for level in LEVELS]
    inputs = preprocessing(pixels)
    predict(model, inputs, num_samples=4)
    work = {
        "generating them": lambda: [corrupt(pixels, *shift) for shift in sets],
        "4 draws over them": lambda: [predict(model, inputs, num_samples=4) for _ in sets],
    }
    race("80 corrupted sets of 64 images", work, rounds=3, warm_up=0)


if __name__ == "__main__":
    main()
