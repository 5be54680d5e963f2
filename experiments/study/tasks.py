"""The small tasks on which `defaults.py` measures the library's defaults."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from sklearn.datasets import load_digits, make_classification, make_friedman1
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, mse_loss

from bayes_avu import (
    BayesianClassifier,
    BayesianRegressor,
    Preprocessing,
    RegressionPrediction,
    models,
    predict,
    read_images,
)

Pair = tuple[Tensor, Tensor]
# A regression's answer is accurate within this many standard deviations of the targets.
TOLERANCE = 0.5
WORDS = 300


@dataclass
class Task:
    """Data, a network for it, and a budget of Adam steps at one learning rate."""

    train: Pair
    validation: Pair
    test: Pair
    network: Callable[[], nn.Module]
    steps: int
    batch_size: int = 64
    learning_rate: float = 3e-3
    options: dict[str, Any] = field(default_factory=dict)
    bayesian = BayesianClassifier

    def plain_network(self) -> nn.Module:
        return self.network()

    def plain_loss(self, logits: Tensor, y: Tensor) -> Tensor:
        if self.options.get("multi_label"):
            return binary_cross_entropy_with_logits(logits, y.float())
        return cross_entropy(logits, y)

    def plain_predict(self, net: nn.Module, data: Pair) -> Any:
        return predict(net, data, **self.options)


class RegressionTask(Task):
    """The plain network's noise is 1, which its temperature then corrects."""

    bayesian = BayesianRegressor

    def plain_loss(self, means: Tensor, y: Tensor) -> Tensor:
        return mse_loss(means[:, 0], y)

    @torch.no_grad()
    def plain_predict(self, net: nn.Module, data: Pair) -> Any:
        means = net(data[0]).T
        return RegressionPrediction(means, torch.ones_like(means), data[1])


def shifted(data: Pair) -> Pair:
    """Three copies of standardised data: with noise, moved, and with less contrast."""
    x, y = data
    if not x.is_floating_point():  # A third of the words become others.
        coins = torch.rand(2, *x.shape, generator=torch.Generator().manual_seed(0))
        return x.where(coins[0] > 1 / 3, (WORDS * coins[1]).long()), y
    noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(0))
    moved = x.roll((1, 1), (2, 3)) if x.ndim == 4 else x + 0.5 * noise[0]
    moved_labels = y.roll((1, 1), (1, 2)) if y.ndim == 3 else y
    return torch.cat([x + 0.5 * noise, moved, 0.5 * x + 0.3]), torch.cat([y, moved_labels, y])


def two_layers(inputs: int, width: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Flatten(), nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, outputs)
    )


def cut(x: Tensor, y: Tensor, *sizes: int) -> list[Pair]:
    return [(x[rows], y[rows]) for rows in torch.arange(sum(sizes)).split(sizes)]


def images(source: str, side: int, channels: int, train: int) -> list[Pair]:
    """So many training images, 1,500 others of that split to validate, and 2,000 test images."""
    preprocessing = Preprocessing(side, (0.4,) * channels, (0.3,) * channels)
    splits = read_images(source, preprocessing)

    def shuffled(name: str) -> Pair:
        pixels, labels = splits[name][:2]
        order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
        return preprocessing(pixels[order]), labels[order]

    validation, training = cut(*shuffled("train"), 1500, train)
    return [training, validation, *cut(*shuffled("test"), 2000)]


def fashion(train: int) -> list[Pair]:
    return images("fashion-mnist-sample", 14, 1, train)


def readme() -> Task:
    """The loop of the first tutorial: a ResNet-8 that is still learning when it stops."""
    digits = load_digits()
    x = torch.tensor(digits.images).float()[:, None] / 8 - 1
    network = partial(models.resnet8, num_classes=10, in_channels=1)
    return Task(*cut(x, torch.tensor(digits.target), 900, 500, 397), network, 80, 32)


def fits() -> Task:
    return Task(*fashion(7000), partial(two_layers, 196, 128, 10), 1200, learning_rate=1e-3)


def overfits() -> Task:
    return Task(*fashion(1500), partial(two_layers, 196, 128, 10), 2400)


def cifar(source: str) -> Task:
    return Task(*images(source, 16, 3, 5000), partial(models.resnet8, num_classes=10), 1500)


def table() -> Task:
    """20 columns, and one row in twelve is positive."""
    x, y = make_classification(
        8000, n_informative=8, weights=[0.93], flip_y=0.02, class_sep=0.8, random_state=0
    )
    x = torch.tensor((x - x.mean(0)) / x.std(0)).float()
    return Task(*cut(x, torch.tensor(y), 2000, 2000, 4000), partial(two_layers, 20, 64, 2), 1500)


def convnet() -> Task:
    """Convolutions without BatchNorm."""

    def network() -> nn.Module:
        first, second = nn.Conv2d(1, 16, 3), nn.Conv2d(16, 32, 3, stride=2)
        return nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), nn.Flatten(), nn.Linear(800, 10))

    return Task(*fashion(2000), network, 1500)


def garments(count: int, seed: int = 0) -> Pair:
    """`[image, 1, 28, 28]` noisy Fashion-MNIST images. Masks have 1 for clothes, 2 for others."""
    pixels, kinds = read_images("fashion-mnist-sample", Preprocessing(28, (0,), (1,)))["train"][:2]
    rows = torch.randperm(len(kinds), generator=torch.Generator().manual_seed(seed))[:count]
    is_accessory = torch.isin(kinds[rows], torch.tensor([5, 7, 8, 9]))
    masks = (pixels[rows, 0] > 30) * (1 + is_accessory[:, None, None])
    noise = torch.randn(count, 1, 28, 28, generator=torch.Generator().manual_seed(seed))
    return pixels[rows] / 80 - 1 + 0.5 * noise, masks


def segmentation() -> Task:
    network = partial(models.UNet, 3, in_channels=1)
    return Task(*cut(*garments(500), 300, 100, 100), network, 300, 8, options={"class_axis": 1})


def digit_pairs(count: int) -> list[Pair]:
    """Two handwritten digits side by side, and which of the ten occur. Splits share no digit."""
    digits = load_digits()
    x = torch.tensor(digits.data).float() / 8 - 1
    generator = torch.Generator().manual_seed(0)
    splits = []
    for pixels, labels in cut(x, torch.tensor(digits.target), 900, 450, 447):
        pairs = torch.randint(len(labels), (count, 2), generator=generator)
        splits.append((pixels[pairs].flatten(1), nn.functional.one_hot(labels[pairs], 10).amax(1)))
    return splits


def several_labels() -> Task:
    network = partial(two_layers, 128, 128, 10)
    return Task(*digit_pairs(1000), network, 800, options={"multi_label": True})


def regression() -> Task:
    """Friedman's first function, of five of ten columns."""
    x, y = map(torch.tensor, make_friedman1(3500, noise=1.5, random_state=0))
    x, y = (((each - each.mean(0)) / each.std(0)).float() for each in (x, y))
    return RegressionTask(*cut(x, y, 500, 1000, 2000), partial(two_layers, 10, 50, 1), 1200)


def topics(count: int) -> Pair:
    """Generated texts of 16 word numbers. Each of four topics has its own frequencies of words."""
    generator = torch.Generator().manual_seed(0)
    frequencies = (0.5 * torch.randn(4, WORDS, generator=generator)).softmax(1)
    labels = torch.randint(4, (count,), generator=generator)
    return frequencies[labels].multinomial(16, replacement=True, generator=generator), labels


def text() -> Task:
    def network() -> nn.Module:
        return nn.Sequential(nn.EmbeddingBag(WORDS, 32), nn.Linear(32, 4))

    return Task(*cut(*topics(5000), 2000, 1000, 2000), network, 1000)


TASKS: dict[str, Callable[..., Task]] = {
    task.__name__: task
    for task in (
        cifar,
        readme,
        fits,
        overfits,
        table,
        convnet,
        segmentation,
        several_labels,
        regression,
        text,
    )
}
