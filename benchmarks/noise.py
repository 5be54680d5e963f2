"""Gradient variance against CPU time for a step: each `noise=`, and bayesian-torch's Flipout.

Steps on k batches divide the variance by k and take k times as long. So the kind with the least
variance × time wins at equal time. Bias² estimates the squared distance of the mean gradient from
that of a shared draw; it scatters about 0 where there is none.
"""

import argparse
import copy
import time
from collections.abc import Callable

import torch
from bayesian_torch.models.dnn_to_bnn import dnn_to_bnn, get_kl_loss
from sklearn.datasets import load_digits
from timing import describe_machine
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, interpolate

from bayes_avu import AvUCElbo, BayesianClassifier, Preprocessing, read_images
from bayes_avu.inference.guide import raw_from_scale
from bayes_avu.models import bayesian_resnet8

BATCH = 64
PAIRS = 16
TRAINING_STEPS = 200
# The default at the start of training, and about what the study's runs end with.
SCALES = (0.01, 0.07)

# A module to optimise, its loss on a batch, and its posterior means.
Contender = tuple[nn.Module, Callable[[Tensor, Tensor], Tensor], list[Tensor]]


def images(data: str | None) -> tuple[Tensor, Tensor]:
    if data is None:
        digits = load_digits()
        x = interpolate(torch.tensor(digits.images).float()[:, None], 32, mode="bilinear")
        return ((x - x.mean()) / x.std()).expand(-1, 3, -1, -1), torch.tensor(digits.target)
    preprocessing = Preprocessing(32, (0.5,) * 3, (0.25,) * 3)
    train = read_images(data, preprocessing)["train"]
    return preprocessing(train.pixels), train.labels


def ours(trained: BayesianClassifier, noise: str) -> Contender:
    bnn = copy.deepcopy(trained)
    bnn.noise, loss_of = noise, AvUCElbo(beta=0)(bnn.model, bnn.guide)
    return bnn, lambda x, y: loss_of(x, y) / bnn.dataset_size, list(bnn.means().values())


def without_pyro(trained: BayesianClassifier) -> Contender:
    """The loop that bayesian-torch's users write."""
    bnn, _, means = ours(trained, "flipout")
    weight = trained.kl_weight / trained.dataset_size
    return bnn, lambda x, y: cross_entropy(bnn(x), y) + weight * bnn.kl(), means


def theirs(trained: BayesianClassifier, scale: float) -> Contender:
    """The same network, means and scales, in the same memory layout."""
    net, rho = copy.deepcopy(trained.net), raw_from_scale(torch.tensor(scale)).item()
    settings = {"prior_mu": 0.0, "prior_sigma": 1.0, "moped_enable": False, "type": "Flipout"}
    dnn_to_bnn(net, settings | {"posterior_mu_init": 0.0, "posterior_rho_init": rho})
    means = []
    for name, mean in trained.means().items():
        path, _, kind = name.rpartition(".")
        layer = net.get_submodule(path)
        means.append(getattr(layer, "mu_kernel" if mean.ndim == 4 else f"mu_{kind}"))
        means[-1].data.copy_(mean)
    for name, parameter in net.named_parameters():
        if "rho_" in name:
            parameter.data.fill_(rho)
    net.to(memory_format=torch.channels_last)

    def loss(x: Tensor, y: Tensor) -> Tensor:
        return cross_entropy(net(x), y) + get_kl_loss(net) / trained.dataset_size

    return net, loss, means


def compare(contenders: dict[str, Contender], x: Tensor, y: Tensor) -> None:
    """Two steps on each batch, at a learning rate of 0. They differ by the weights' noise alone."""
    optimizers = {n: torch.optim.Adam(c[0].parameters(), 0) for n, c in contenders.items()}
    gradients: dict[str, list[Tensor]] = {name: [] for name in contenders}
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(PAIRS):
        rows = torch.randperm(len(x))[:BATCH]
        batch = x[rows].contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x[rows]
        for name, (_, loss, means) in [*contenders.items()] * 2:
            start = time.process_time()
            optimizers[name].zero_grad()
            loss(batch, y[rows]).backward()
            optimizers[name].step()
            times[name].append(time.process_time() - start)
            gradients[name].append(torch.cat([mean.grad.flatten() for mean in means]))
    print(f"  {'':24}{'CPU ms':>8}{'From noise':>12}{'Variance':>10}{'× time':>8}{'Bias²':>10}")
    pairs = {name: torch.stack(each).unflatten(0, (PAIRS, 2)) for name, each in gradients.items()}
    costs = []
    for name, pair in pairs.items():
        from_noise, variance = pair.var(1).sum(1).mean(), pair.var(0).sum(1).mean()
        offsets = (pair - pairs["shared"]).mean(1)
        bias = offsets.mean(0).square().sum() - offsets.var(0).sum() / PAIRS
        step = torch.tensor(times[name]).median()
        costs.append(variance * step)
        figures = f"{1000 * step:8.1f}{from_noise:12.4f}{variance:10.4f}{costs[-1] / costs[0]:8.2f}"
        print(f"  {name:24}{figures}{bias:10.4f}", flush=True)


def train(bnn: BayesianClassifier, x: Tensor, y: Tensor) -> None:
    loss_of = AvUCElbo(beta=0)(bnn.model, bnn.guide)
    optimizer = torch.optim.Adam(bnn.net.parameters(), 0.01)
    for _ in range(TRAINING_STEPS):
        rows = torch.randperm(len(x))[:BATCH]
        optimizer.zero_grad()
        loss_of(x[rows], y[rows]).backward()
        optimizer.step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="class folders; by default scikit-learn's digits")
    x, y = images(parser.parse_args().data)
    describe_machine()
    torch.manual_seed(0)
    classes, settings = int(y.max()) + 1, {"dataset_size": len(x), "init_scale": SCALES[-1]}
    small = interpolate(x, 8, mode="area").flatten(1)
    layers = nn.Linear(small.shape[1], 512), nn.ReLU(), nn.Linear(512, classes)
    cases = {
        "ResNet-8": (bayesian_resnet8(classes, **settings), x),
        "Two linear layers": (BayesianClassifier(nn.Sequential(*layers), **settings), small),
    }
    for title, (bnn, inputs) in cases.items():
        train(bnn, inputs, y)
        for scale in SCALES:
            for raw in bnn.raw_scales:
                raw.data.fill_(raw_from_scale(torch.tensor(scale)))
            print(f"\n{title}, posterior scale {scale}, batches of {BATCH}")
            contenders = {noise: ours(bnn, noise) for noise in ("shared", "flipout", "local")}
            if inputs.ndim == 2:  # Where a step is short, Pyro's own work shows.
                contenders["flipout, without Pyro"] = without_pyro(bnn)
            compare(contenders | {"bayesian-torch, Flipout": theirs(bnn, scale)}, inputs, y)


if __name__ == "__main__":
    main()
