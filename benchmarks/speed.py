"""ResNet-20 on 32×32 images, beside bayesian-torch, plain Pyro and the deterministic network."""

import argparse
import copy
from collections.abc import Callable
from functools import partial

import pyro
import torch
from bayesian_torch.models.dnn_to_bnn import get_kl_loss
from bayesian_torch.utils.avuc_loss import AvULoss
from peers import DATASET_SIZE, PlainPyro, bayesian_torch_resnet20, mean_of_draws, their_resnet20
from timing import describe_machine, race, seconds, stepping
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from bayes_avu import AvUCElbo, BayesianClassifier, avuc_loss, predict
from bayes_avu._support.runtime import autocast, choose_device
from bayes_avu.models import bayesian_resnet20, resnet20

THRESHOLD = 1.0
# The fastest of 32 to 500 for the peers, on the machine in the docs.
PEER_BATCH = 64


def ours(device: torch.device) -> BayesianClassifier:
    bnn = bayesian_resnet20(dataset_size=DATASET_SIZE).to(device)
    bnn.set_reference(torch.randn(256, 3, 32, 32))
    return bnn


def training(device: torch.device) -> None:
    x, y = torch.randn(128, 3, 32, 32, device=device), torch.randint(10, (128,), device=device)
    # Both libraries are given the same network, as a user would pass it in, and then channels-last.
    turned = {"memory_format": torch.channels_last}
    bnn, other, both = (
        BayesianClassifier(net, dataset_size=DATASET_SIZE).to(device)
        for net in (their_resnet20(), their_resnet20(), their_resnet20().to(**turned))
    )
    net, plain = their_resnet20().to(device, **turned), PlainPyro(device)
    theirs, theirs_turned = (
        bayesian_torch_resnet20().to(device),
        bayesian_torch_resnet20().to(device, **turned),
    )
    elbo, adam = AvUCElbo(threshold=THRESHOLD), pyro.optim.Adam({"lr": 1e-4})

    def their_loss(theirs: nn.Module, with_avuc: bool = True) -> Tensor:
        logits = theirs(x)
        loss = cross_entropy(logits, y) + get_kl_loss(theirs) / DATASET_SIZE
        return loss + AvULoss()(logits, y, THRESHOLD) if with_avuc else loss

    stock = pyro.infer.SVI(other.model, other.guide, adam, AvUCElbo(threshold=THRESHOLD))
    auto = pyro.infer.SVI(plain.model, plain.guide, adam, pyro.infer.Trace_ELBO())
    contenders = {
        "bayes-avu": stepping(bnn, partial(elbo.differentiable_loss, bnn.model, bnn.guide, x, y)),
        "bayes-avu through pyro.infer.SVI": partial(stock.step, x, y),
        "deterministic, channels-last": stepping(net, lambda: cross_entropy(net(x), y)),
        "bayesian-torch": stepping(theirs, partial(their_loss, theirs)),
        "bayes-avu, given channels-last": stepping(
            both, partial(elbo.differentiable_loss, both.model, both.guide, x, y)
        ),
        "bayesian-torch, given channels-last": stepping(
            theirs_turned, partial(their_loss, theirs_turned)
        ),
        "bayesian-torch without AvUC": stepping(theirs, partial(their_loss, theirs, False)),
        "Pyro AutoNormal, without AvUC": partial(auto.step, x, y),
    }
    race("Training step with AvUC, batch 128", contenders, rounds=24, warm_up=2)


def loss(device: torch.device) -> None:
    logits = (3 * torch.randn(128, 10, device=device)).requires_grad_()
    labels = logits.detach().softmax(-1).multinomial(1)[:, 0]

    def ten_times(function: Callable[..., Tensor]) -> Callable[[], object]:
        return lambda: [function(logits, labels).backward() for _ in range(10)]

    contenders = {
        "bayes-avu": ten_times(partial(avuc_loss, threshold=THRESHOLD)),
        "bayesian-torch": ten_times(partial(AvULoss(), optimal_uncertainty_threshold=THRESHOLD)),
    }
    race("avuc_loss forward and backward, 128 × 10, ten calls", contenders, rounds=30)


def _peers(x: Tensor) -> dict[str, Callable[[], object]]:
    plain = PlainPyro(x.device)
    plain.guide(x[:2], torch.zeros_like(x[:2, 0, 0, 0], dtype=torch.long))
    forwards = {
        "bayesian-torch": bayesian_torch_resnet20().to(x.device).eval(),
        "bayesian-torch, channels-last": bayesian_torch_resnet20()
        .to(x.device, memory_format=torch.channels_last)
        .eval(),
        "Pyro AutoNormal": plain.draw_logits,
        "deterministic, channels-last, 32 passes": resnet20().to(x.device).eval(),
    }
    return {name: partial(mean_of_draws, f, x, 32, PEER_BATCH) for name, f in forwards.items()}


def many_images(device: torch.device) -> None:
    x, bnn = torch.randn(512, 3, 32, 32, device=device), ours(device)
    setup = seconds(lambda: predict(bnn, x[:1]))
    print(f"\nMaking 32 draws and their BatchNorm statistics, once: {setup:.2f} s")
    contenders = {
        "bayes-avu": lambda: predict(bnn, x).probs,
        **{name: peer for name, peer in _peers(x).items() if name.startswith("bayesian-torch")},
    }
    race("predict, 32 draws, 512 images", contenders, rounds=3, warm_up=0)


def one_image(device: torch.device) -> None:
    x, bnn = torch.randn(1, 3, 32, 32, device=device), ours(device)
    plain = copy.deepcopy(bnn)
    contenders = {
        "bayes-avu": lambda: predict(bnn, x).probs,
        "bayes-avu, fast=False": lambda: predict(plain, x, fast=False).probs,
    }
    race("predict, 32 draws, one image, repeated calls", contenders | _peers(x), rounds=30)


def scaling(device: torch.device) -> None:
    x = torch.randn(5000, 3, 32, 32, device=device)
    few, many = ours(device), ours(device)
    for bnn, draws in ((few, 32), (many, 320)):
        bnn.set_reference(x[:16])
        predict(bnn, x[:3], num_samples=draws)
    by_draws = {
        f"{n} draws": partial(predict, b, x[:32], num_samples=n)
        for b, n in ((few, 32), (many, 320))
    }
    race("Ten times the draws, 32 images", by_draws, rounds=3, warm_up=0)
    by_images = {f"{n:,} images": partial(predict, few, x[:n], num_samples=1) for n in (500, 5000)}
    race("Ten times the images, one draw", by_images, rounds=3, warm_up=0)


def main() -> None:
    parts = {part.__name__: part for part in (training, loss, many_images, one_image, scaling)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", choices=("fp32", "bf16"), default="fp32")
    arguments = parser.parse_args()
    device = choose_device(arguments.device)
    describe_machine()
    for name in arguments.only:
        torch.manual_seed(0)
        with autocast(device, arguments.precision):
            parts[name](device)


if __name__ == "__main__":
    main()
