"""Train a Bayesian ResNet-8 on CIFAR-10 with stock pyro.infer.SVI, with and without AvUC."""

import argparse

import pyro
import torch
from torch import Tensor
from tqdm import tqdm

from bayes_avu import (
    AvUCElbo,
    BayesianClassifier,
    Preprocessing,
    fit_avuts,
    metrics,
    predict,
    read_images,
)
from bayes_avu.models import bayesian_resnet8

BATCH_SIZE = 128
LEARNING_RATE = 0.01
PREPROCESSING = Preprocessing(size=32, mean=(0.5,) * 3, std=(0.25,) * 3)


def splits(data: str) -> list[tuple[Tensor, Tensor]]:
    """Training, validation and test data. Each is `[example, 3, 32, 32]` and `[example]` labels."""
    given = read_images(data, PREPROCESSING)
    pixels, labels, *_ = given["train"]
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    tenth = max(2, len(order) // 10)
    if "test" in given:
        test, rest = given["test"][:2], order[tenth:]
    else:
        held, rest = order[tenth : 3 * tenth], order[3 * tenth :]
        test = pixels[held], labels[held]
    parts = [(pixels[rest], labels[rest]), (pixels[order[:tenth]], labels[order[:tenth]]), test]
    return [(PREPROCESSING(x), y) for x, y in parts]


def train(x: Tensor, y: Tensor, elbo: AvUCElbo, epochs: int) -> BayesianClassifier:
    bnn = bayesian_resnet8(num_classes=int(y.max()) + 1, dataset_size=len(x))
    batches = [rows for _ in range(epochs) for rows in torch.randperm(len(x)).split(BATCH_SIZE)]
    one_cycle = {"max_lr": LEARNING_RATE, "total_steps": len(batches)}
    schedule = pyro.optim.OneCycleLR({"optimizer": torch.optim.Adam, "optim_args": {}, **one_cycle})
    svi = pyro.infer.SVI(bnn.model, bnn.guide, schedule, elbo)
    for rows in tqdm(batches, unit="step"):
        mirrored = torch.rand(len(rows), 1, 1, 1) < 0.5
        svi.step(torch.where(mirrored, x[rows].flip(-1), x[rows]), y[rows])
        schedule.step()
    return bnn


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="cifar10", help="class folders, an .npz file or a name")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--draws", type=int, default=8)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()

    training, validation, test = splits(arguments.data)

    results = {}
    for name, elbo in (("SVI", AvUCElbo(beta=0)), ("SVI-AvUC", AvUCElbo())):
        pyro.set_rng_seed(arguments.seed)
        bnn = train(*training, elbo, arguments.epochs)
        calibration = fit_avuts(predict(bnn, validation, num_samples=arguments.draws))
        results[name] = predict(bnn, test, num_samples=arguments.draws)
        results[f"{name} + AvUTS, T = {calibration.temperature:.2f}"] = calibration.apply(
            results[name]
        )

    print(f"{'':28}{'accuracy':>10}{'ECE':>8}{'UCE':>8}")
    for name, result in results.items():
        accuracy, ece, uce = metrics.accuracy(result), metrics.ece(result), metrics.uce(result)
        print(f"{name:28}{accuracy:10.2%}{ece:8.2%}{uce:8.2%}")


if __name__ == "__main__":
    main()
