"""Three ideas for speed, measured: skipping log_prob, torch.compile, and antithetic draws."""

import argparse
import copy
from functools import partial
from itertools import product
from pathlib import Path

import torch
from run_images import model_and_images
from speed import stepping
from timing import describe_machine, race, seconds
from torch import Tensor
from torch.nn.functional import cross_entropy

from bayes_avu import AvUCElbo, BayesianClassifier, Prediction, predict


def log_probs(model: BayesianClassifier, x: Tensor) -> None:
    bnn, data = copy.deepcopy(model), (x[:2], torch.zeros(2, dtype=torch.long))

    def step(analytic: bool) -> object:
        elbo = AvUCElbo(threshold=1.0, analytic_kl=analytic)
        return stepping(bnn, partial(elbo.differentiable_loss, bnn.model, bnn.guide, *data))

    contenders = {"analytic KL, no log_prob": step(True), "Pyro's log_prob": step(False)}
    race("Training step at batch 2, which is mostly overhead", contenders, rounds=40)


def compiling(model: BayesianClassifier, x: Tensor) -> None:
    x, labels = x[:128], torch.zeros(128).long()
    net = copy.deepcopy(model.net)
    fused = torch.compile(net, fullgraph=True)
    steps = {
        "eager": stepping(net, lambda: cross_entropy(net(x), labels)),
        "compiled": stepping(net, lambda: cross_entropy(fused(x), labels)),
    }
    print(f"\nCompiling the network for training: {seconds(steps['compiled']):.0f} s")
    race("The network's training step, batch 128", steps, rounds=20)


@torch.no_grad()
def antithetic(model: BayesianClassifier, x: Tensor) -> None:
    print("\nSpread between estimates from 8 draws")
    for views, paired in product(((), model.sampling.views), (False, True)):
        found = predict(model, x, num_samples=64, antithetic=paired, views=views)
        estimates = [Prediction(group, views=found.views) for group in found.logits.split(8)]
        name = f"{found.views} views, {'mirrored pairs' if paired else 'independent'}"
        spreads = {
            figure: torch.stack([getattr(p, figure) for p in estimates]).var(0).mean().sqrt()
            for figure in ("probs", "entropy", "mutual_information")
        }
        print(f"  {name:26}" + "  ".join(f"{key} {value:.4f}" for key, value in spreads.items()))


def main() -> None:
    parts = {part.__name__: part for part in (log_probs, compiling, antithetic)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    arguments = parser.parse_args()
    model, x, _ = model_and_images(arguments.run, "calibration", 200)
    describe_machine()
    for name in arguments.only:
        parts[name](model, x)


if __name__ == "__main__":
    main()
