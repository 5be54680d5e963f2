"""What data handling costs beside the network, on a CIFAR-10 ResNet-20 run."""

import argparse
from pathlib import Path

import torch
from timing import describe_machine, race, seconds

from bayes_avu import load, predict
from bayes_avu.data.corruptions import CORRUPTIONS, LEVELS, corrupt
from bayes_avu.data.sources import open_source
from bayes_avu.workflow.pipeline.features import pixels_of, recorded_split
from bayes_avu.workflow.store.run_folder import RunFolder
from bayes_avu.workflow.training.batches import TrainingBatches
from bayes_avu.workflow.training.objectives import new_objective


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    folder = RunFolder(parser.parse_args().run)
    record, model, names = folder.read_record(), load(folder.model_file), folder.read_splits()
    recipe, preprocessing = record.recipe, record.preprocessing
    source, held = open_source(recipe.data.path), []
    describe_machine()

    once = seconds(lambda: held.append(recorded_split(source, names["train"], preprocessing)))
    print(f"Decoding {len(held[0]):,} files, once for a run: {once:.1f} s")
    batches = TrainingBatches(held[0], recipe, preprocessing, torch.device("cpu"))
    objective = new_objective(model, 0, recipe, batches.steps_per_epoch)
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

    pixels = pixels_of(source.select(names["test"]).sample(64), preprocessing)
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
