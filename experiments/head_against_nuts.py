"""How near do variational guides come to NUTS, with a tempered posterior and without?

The model is a linear head on fixed features: scikit-learn's digits, or those of a frozen run.
At each `kl_weight`, all four methods run on one `bnn.model`, and so aim at one posterior.
"""

import argparse
import warnings
from collections.abc import Callable
from pathlib import Path

import arviz
import pyro
import torch
from pyro.infer import MCMC, NUTS, SVI
from pyro.infer.autoguide import AutoLowRankMultivariateNormal, AutoMultivariateNormal
from sklearn.datasets import load_digits
from torch import Tensor, nn

from bayes_avu import AvUCElbo, BayesianClassifier, metrics, models, predict, runs, to_arviz

KL_WEIGHTS = (1.0, 0.1)
Examples = tuple[Tensor, Tensor]


def digits() -> tuple[Examples, Examples]:
    """300 images to train on, and the other 1,497 to test on."""
    x, y = (torch.tensor(part) for part in load_digits(return_X_y=True))
    order = torch.randperm(len(y), generator=torch.Generator().manual_seed(0))
    return tuple((x[rows].float() / 16, y[rows]) for rows in (order[:300], order[300:]))


@torch.no_grad()
def run_features(path: Path) -> tuple[Examples, Examples]:
    """What a run's last layer is given, for its training and test images."""
    run = runs.open(path)
    net = run.model.net.eval()

    def features(pixels: Tensor, labels: Tensor) -> Examples:
        seen = []
        with models.head_of(net).register_forward_pre_hook(lambda _, given: seen.append(given[0])):
            for part in pixels.split(16):
                net(run.model.preprocessing(part))
        return torch.cat(seen), labels

    return features(*run.images("train")), features(*run.images("test"))


def principal_axes(train: Examples, test: Examples, count: int) -> tuple[Examples, Examples]:
    """The first axes of the training features, scaled together so that the first has variance 1."""
    centre = train[0].mean(0)
    axes = torch.linalg.svd(train[0] - centre, full_matrices=False).Vh[:count].T
    axes = axes / ((train[0] - centre) @ axes[:, 0]).std()
    return ((train[0] - centre) @ axes, train[1]), ((test[0] - centre) @ axes, test[1])


def fitted(bnn: BayesianClassifier, guide: Callable, train: Examples, steps: int) -> Callable:
    pyro.clear_param_store()
    optimizer = pyro.optim.ClippedAdam({"lr": 0.05, "lrd": 0.02 ** (1 / steps), "clip_norm": 1e9})
    svi = SVI(bnn.model, guide, optimizer, AvUCElbo(beta=0))
    for _ in range(steps):
        svi.step(*train)
    return guide


def compare(train: Examples, test: Examples, kl_weight: float, options: argparse.Namespace) -> None:
    pyro.set_rng_seed(0)
    head = nn.Linear(train[0].shape[1], int(train[1].max()) + 1)
    bnn = BayesianClassifier(head, dataset_size=len(train[1]), kl_weight=kl_weight, init_scale=0.1)
    start = {"init_loc_fn": bnn.init_to_means}
    predictions = {}
    for name, guide in (
        ("Mean-field", bnn.guide),
        ("Low-rank", AutoLowRankMultivariateNormal(bnn.model, rank=10, **start)),
        ("Full-rank", AutoMultivariateNormal(bnn.model, **start)),
    ):
        guide = fitted(bnn, guide, train, options.steps)
        predictions[name] = predict(bnn, test, guide=guide, num_samples=2 * options.draws)

    with warnings.catch_warnings(action="ignore"):  # On two cores, the chains take turns.
        kernel = NUTS(bnn.model, max_tree_depth=5, init_strategy=bnn.init_to_means)
        mcmc = MCMC(kernel, options.draws, options.draws // 2, num_chains=2, disable_progbar=True)
    mcmc.run(*train)
    predictions["NUTS"] = nuts = predict(bnn, test, samples=mcmc)

    for name, prediction in predictions.items():
        information = prediction.mutual_information
        agreement = torch.stack([information, nuts.mutual_information]).corrcoef()[0, 1]
        print(
            f"| {kl_weight:g} | {name} | {100 * metrics.accuracy(prediction):.1f} "
            f"| {metrics.nll(prediction):.3f} | {information.mean():.3f} | {agreement:.2f} |",
            flush=True,
        )
    data = to_arviz(nuts[:100], bnn=bnn, prior_predictive=False)
    worst = max(float(values.max()) for values in arviz.rhat(data).data_vars.values())
    divergences = int(data.sample_stats["diverging"].sum())
    print(f"NUTS: R-hat up to {worst:.2f}, and {divergences} divergences", flush=True)
    if options.out:
        options.out.mkdir(parents=True, exist_ok=True)
        data.to_netcdf(str(options.out / f"nuts-{kl_weight:g}.nc"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, nargs="?", help="a run folder; by default the digits")
    parser.add_argument("--axes", type=int, default=16, help="principal axes of the features")
    parser.add_argument("--steps", type=int, default=1500, help="for each guide")
    parser.add_argument("--draws", type=int, default=150, help="for each of two chains")
    parser.add_argument("--images", type=int, help="test images to predict; by default all")
    parser.add_argument("--out", type=Path, help="a folder for NUTS's netCDF files")
    options = parser.parse_args()
    train, test = principal_axes(
        *(run_features(options.run) if options.run else digits()), options.axes
    )
    test = test[0][: options.images], test[1][: options.images]
    print("| `kl_weight` | Method | Accuracy | NLL | Mutual information | Its correlation |")
    for kl_weight in KL_WEIGHTS:
        compare(train, test, kl_weight, options)


if __name__ == "__main__":
    main()
