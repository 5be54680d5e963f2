"""The memory that segmentation maps take, and the time of AvUTS on a million pixels."""

import argparse
import resource

import torch
from timing import describe_machine, seconds

from bayes_avu import BayesianClassifier, Prediction, fit_avuts, predict


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=100)
    parser.add_argument("--draws", type=int, default=32)
    options = parser.parse_args()
    describe_machine()
    x = torch.randn(options.images, 3, 512, 512)
    y = torch.randint(20, (options.images, 512, 512), dtype=torch.uint8)
    bnn = BayesianClassifier(torch.nn.Conv2d(3, 20, 1), dataset_size=len(x), class_axis=1)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    maps = predict(bnn, (x, y), num_samples=options.draws)
    shapes = [each.shape for each in (maps.predicted, maps.entropy, maps.mutual_information)]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"Maps of {tuple(shapes[0])}: {peak - before:,.0f} MB above {before:,.0f} MB")
    del maps
    for draws, classes in ((8, 2), (8, 20)):
        logits = 4 * torch.randn(1, 16, 250, 250, classes)
        labels = torch.distributions.Categorical(logits=logits[0]).sample()
        pixels = Prediction(logits + 0.3 * torch.randn(draws, *logits.shape[1:]), labels)
        taken = seconds(lambda pixels=pixels: fit_avuts(pixels))
        print(f"fit_avuts on a million pixels, {draws} draws, {classes} classes: {taken:.1f} s")


if __name__ == "__main__":
    main()
