"""How near do variational guides come to NUTS, with a tempered posterior and without?

The model is a linear head on fixed features: scikit-learn's digits, or those of a frozen run,
whose own posterior is then compared too. At each `kl_weight`, all methods run on one `bnn.model`,
and so aim at one posterior.
"""

import argparse
import warnings
from collections.abc import Callable
from pathlib import Path

import arviz
import pyro
import torch
from matplotlib.figure import Figure
from pyro.infer import MCMC, NUTS, SVI
from pyro.infer.autoguide import AutoLowRankMultivariateNormal, AutoMultivariateNormal
from sklearn.datasets import load_digits
from torch import Tensor, nn

from bayes_avu import (
    AvUCElbo,
    BayesianClassifier,
    Prediction,
    metrics,
    models,
    predict,
    runs,
    to_arviz,
)

DIGIT_AXES = 16
SHOWN_AXES = 200
MOST_FULL_RANK_WEIGHTS = 1000

Examples = tuple[Tensor, Tensor]


def digits() -> tuple[Examples, Examples]:
    """300 images to train on and 1,497 to test on, as their first principal components."""
    x, y = (torch.tensor(part) for part in load_digits(return_X_y=True))
    order = torch.randperm(len(y), generator=torch.Generator().manual_seed(0))
    train, test = order[:300], order[300:]
    x = x.float() - x[train].float().mean(0)
    x = x @ torch.linalg.svd(x[train], full_matrices=False).Vh[:DIGIT_AXES].T
    x = x / x[train, 0].std()
    return (x[train], y[train]), (x[test], y[test])


def head_features(bnn: BayesianClassifier, pixels: Tensor) -> Tensor:
    """`[example, feature]`: what the head's weights multiply."""
    net, seen = bnn.net.eval(), []
    head = models.head_of(net)
    with torch.no_grad(), head.register_forward_pre_hook(lambda _, given: seen.append(given[0])):
        for part in pixels.split(16):
            net(bnn.preprocessing(part))
    return head.standardise(torch.cat(seen))


def new_head(train: Examples, kl_weight: float, prior_scale: float) -> BayesianClassifier:
    layer = nn.Linear(train[0].shape[1], int(train[1].max()) + 1)
    settings = {"kl_weight": kl_weight, "prior_scale": prior_scale, "init_scale": 0.1}
    return BayesianClassifier(layer, dataset_size=len(train[1]), **settings)


def guides(bnn: BayesianClassifier) -> dict[str, Callable]:
    start = {"init_loc_fn": bnn.init_to_means}
    found = {
        "Mean-field": bnn.guide,
        "Low-rank": AutoLowRankMultivariateNormal(bnn.model, rank=10, **start),
    }
    if bnn.net.weight.numel() <= MOST_FULL_RANK_WEIGHTS:
        return found | {"Full-rank": AutoMultivariateNormal(bnn.model, **start)}
    print(f"The full-rank guide is left out above {MOST_FULL_RANK_WEIGHTS} weights.")
    return found


def fit(bnn: BayesianClassifier, guide: Callable, train: Examples, steps: int) -> None:
    pyro.clear_param_store()
    optimizer = pyro.optim.ClippedAdam({"lr": 0.05, "lrd": 0.02 ** (1 / steps), "clip_norm": 1e9})
    svi = SVI(bnn.model, guide, optimizer, AvUCElbo(beta=0))
    for _ in range(steps):
        svi.step(*train)


def run_nuts(bnn: BayesianClassifier, train: Examples, draws: int, chains: int = 2) -> MCMC:
    kernel = NUTS(bnn.model, max_tree_depth=5, init_strategy=bnn.init_to_means)
    with warnings.catch_warnings(action="ignore"):  # On two cores, the chains take turns.
        mcmc = MCMC(kernel, draws, draws // 2, num_chains=chains, disable_progbar=True)
    mcmc.run(*train)
    return mcmc


def print_rows(kl_weight: float, predictions: dict[str, Prediction]) -> None:
    for name, prediction in predictions.items():
        information = prediction.mutual_information
        pair = torch.stack([information, predictions["NUTS"].mutual_information])
        print(
            f"| {kl_weight:g} | {name} | {100 * metrics.accuracy(prediction):.1f} "
            f"| {metrics.nll(prediction):.3f} | {information.mean():.3f} "
            f"| {pair.corrcoef()[0, 1]:.2f} |",
            flush=True,
        )


def as_matrix(by_name: dict[str, Tensor]) -> Tensor:
    """`[class, feature + 1]`, with the bias last."""
    return torch.column_stack(list(by_name.values())).detach()


def comparison_figure(svi: BayesianClassifier, nuts: BayesianClassifier) -> Figure:
    figure = Figure((9, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2)
    means = (as_matrix(bnn.means()).flatten() for bnn in (nuts, svi))
    left.plot(*means, ".", markersize=2, color="#332288")
    left.axline((0, 0), slope=1, color="0.7", linewidth=1, zorder=0)
    left.set(xlabel="Posterior mean by NUTS", ylabel="Posterior mean by SVI")
    for name, bnn, colour in (("NUTS", nuts, "#CC6677"), ("SVI", svi, "#332288")):
        scales = as_matrix(bnn.scales())[:, :-1].mean(0)[:SHOWN_AXES]
        right.plot(range(1, len(scales) + 1), scales, label=name, color=colour)
    right.axhline(svi.prior_scale, color="0.7", linestyle="dashed", label="prior")
    right.set(xscale="log", ylim=0, xlabel="Principal axis", ylabel="Standard deviation")
    right.legend(frameon=False)
    return figure


def compare(
    bnn: BayesianClassifier,
    train: Examples,
    test: Examples,
    options: argparse.Namespace,
    stored: BayesianClassifier | None,
) -> dict[str, Prediction]:
    """Each method's prediction. `stored` is a run's model, if it aims at `bnn`'s posterior."""
    predictions, draws = {}, 2 * options.draws
    for name, guide in guides(bnn).items():
        fit(bnn, guide, train, options.steps)
        predictions[name] = predict(bnn, test, guide=guide, num_samples=draws)
    predictions["NUTS"] = predict(bnn, test, samples=run_nuts(bnn, train, options.draws))
    if stored is not None:
        with torch.no_grad():
            tensors = (*stored.means().values(), *stored.raw_scales)
            for target, tensor in zip(bnn.parameters(), tensors, strict=True):
                target.copy_(tensor)
        predictions["The run's"] = predict(bnn, test, num_samples=draws)
    return predictions


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, nargs="?", help="made with the recipe photos")
    parser.add_argument("--steps", type=int, default=1500, help="for each guide")
    parser.add_argument("--draws", type=int, default=150, help="for each of two chains")
    parser.add_argument("--images", type=int, default=300, help="of a run's test images")
    parser.add_argument("--out", type=Path, help="for the tempered posteriors; by default RUN/nuts")
    options = parser.parse_args()
    stored, out, tempered, prior_scale = None, options.out, 0.1, 1.0
    if options.run is None:
        train, test = digits()
    else:
        run = runs.open(options.run)
        if not run.settings["model.frozen"]:
            parser.error("this needs a run with a frozen backbone")
        stored, out = run.model, out or run.path / "nuts"
        tempered, prior_scale = stored.kl_weight, stored.prior_scale
        splits = run.images("train"), run.images("test", options.images)
        train, test = ((head_features(stored, pixels), labels) for pixels, labels in splits)

    print("| `kl_weight` | Method | Accuracy | NLL | Mutual information | Its correlation |")
    for kl_weight in dict.fromkeys((1.0, tempered)):
        pyro.set_rng_seed(0)
        bnn = new_head(train, kl_weight, prior_scale)
        predictions = compare(bnn, train, test, options, stored if kl_weight == tempered else None)
        print_rows(kl_weight, predictions)
        nuts = to_arviz(predictions["NUTS"][:32], bnn=bnn)
        worst = max(float(values.max()) for values in arviz.rhat(nuts).data_vars.values())
        divergences = int(nuts.sample_stats["diverging"].sum())
        print(f"NUTS: R-hat up to {worst:.2f}, and {divergences} divergences", flush=True)
    if out is not None:
        out.mkdir(parents=True, exist_ok=True)
        nuts.to_netcdf(str(out / "nuts.nc"))
        svi = predict(bnn, test, num_samples=2 * options.draws)[:32]
        to_arviz(svi, bnn=bnn).to_netcdf(str(out / "svi.nc"))
        sampled = bnn.with_draws(samples=predictions["NUTS"].origin.samples.tensors)
        comparison_figure(bnn, sampled).savefig(out / "comparison.png")
        print(f"Wrote nuts.nc, svi.nc and comparison.png to {out}")


if __name__ == "__main__":
    main()
