"""A posterior for the published ResNet-20 with no training, beside a last-layer Laplace.

2,000 test images validate, since the network saw all the training images. Every row has a
temperature that was fitted on those. The shifted set is some of the others, under each corruption
at levels 3 and 5. The last row needs `pip install laplace-torch`.
"""

import argparse
import copy
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from itertools import product

import pandas as pd
import torch
from study.tasks import Pair, cut
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from bayes_avu import (
    CORRUPTIONS,
    Prediction,
    Preprocessing,
    corrupt,
    fit_posterior,
    fit_temperature,
    metrics,
    models,
    predict,
    read_images,
)

PREPROCESSING = Preprocessing(32, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


def shifted(pixels: torch.Tensor, labels: torch.Tensor) -> Pair:
    """Each corruption and level has images of its own."""
    kinds = list(product(CORRUPTIONS, (3, 5)))
    parts = zip(pixels.tensor_split(len(kinds)), kinds, strict=True)
    return torch.cat([corrupt(part, *kind) for part, kind in parts]), labels


def last_layer_laplace(net: nn.Module, train: Pair) -> Callable[[Pair], Prediction]:
    """With that library's defaults: Kronecker factors, a probit, and its marginal likelihood."""
    from laplace import Laplace

    laplace = Laplace(
        copy.deepcopy(net).to(memory_format=torch.contiguous_format), "classification"
    )
    laplace.fit(DataLoader(TensorDataset(*train), 250))
    laplace.optimize_prior_precision(pred_type="glm")
    return lambda data: Prediction.from_probs(
        torch.cat(list(map(laplace, data[0].split(250)))), data[1]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="cifar10")
    parser.add_argument("--checkpoint", required=True, help="the published ResNet-20")
    parser.add_argument("--draws", type=int, default=8)
    parser.add_argument("--shifted", type=int, default=3200, help="how many images")
    options = parser.parse_args()
    splits = read_images(options.data, PREPROCESSING)
    order = torch.randperm(10_000, generator=torch.Generator().manual_seed(0))
    held_out, clean = cut(splits["test"].pixels[order], splits["test"].labels[order], 2000, 8000)
    corrupted = shifted(*(each[: options.shifted] for each in clean))
    train, validation, test, shift = (
        (PREPROCESSING(pixels), labels)
        for pixels, labels in (splits["train"][:2], held_out, clean, corrupted)
    )
    net = models.resnet20(pretrained=options.checkpoint).eval()
    methods: dict[str, Callable] = {
        "plain": lambda: partial(predict, net),
        "fit_posterior": lambda: partial(
            predict, fit_posterior(net, train, validation=validation), num_samples=options.draws
        ),
    }
    if find_spec("laplace"):
        methods["laplace-torch"] = partial(last_layer_laplace, net, train)
    for name, fit in methods.items():
        start = time.process_time()
        answer = fit()
        row = {"CPU seconds to fit": time.process_time() - start}
        calibration = fit_temperature(answer(validation))
        for place, data in (("", test), ("shift ", shift)):
            result = calibration.apply(answer(data))
            for metric in (metrics.accuracy, metrics.nll, metrics.ece, metrics.aurc):
                row[place + metric.__name__] = 100 * metric(result)
            if result.num_draws > 1:
                share = result.mutual_information.mean() / result.entropy.mean()
                row[f"{place}mutual information / entropy"] = 100 * share.item()
        print(f"{name}\n{pd.Series(row).round(2).to_string()}\n", flush=True)


if __name__ == "__main__":
    main()
