"""Is a `photos` run's posterior learned? Compare it with Pyro's NUTS on the same features.

NUTS samples the distribution that the run's ELBO aims at: with a `kl_weight` below 1, that is the
posterior with its likelihood raised to 1 / `kl_weight`.
"""

import argparse
from pathlib import Path

import arviz
import pyro
import pyro.distributions as dist
import torch
from matplotlib.figure import Figure
from torch import Tensor

from bayes_avu import BayesianClassifier, Prediction, metrics, models, predict, runs, to_arviz

SHOWN_AXES = 200


def nuts(x: Tensor, y: Tensor, bnn: BayesianClassifier, draws: int, chains: int = 2) -> Tensor:
    """`[chain, draw, class, feature + 1]`, with the bias last, from `[example, feature]`."""
    x = torch.cat([x, torch.ones(len(x), 1)], 1)
    prior = dist.Normal(torch.zeros(int(y.max()) + 1, x.shape[1]), bnn.prior_scale).to_event(2)

    def model() -> None:
        logits = x @ pyro.sample("weight", prior).T
        with pyro.plate("data", len(x)), pyro.poutine.scale(scale=1 / bnn.kl_weight):
            pyro.sample("label", dist.Categorical(logits=logits), obs=y)

    each = []
    for chain in range(chains):
        pyro.set_rng_seed(chain)
        sampler = pyro.infer.MCMC(
            pyro.infer.NUTS(model, max_tree_depth=7), draws, disable_progbar=True
        )
        sampler.run()
        each.append(sampler.get_samples()["weight"])
    return torch.stack(each)


def head_features(bnn: BayesianClassifier, pixels: Tensor) -> Tensor:
    """`[example, feature]`: what the head's weights multiply."""
    net, seen = bnn.net.eval(), []
    head = models.head_of(net)
    with torch.no_grad(), head.register_forward_pre_hook(lambda _, given: seen.append(given[0])):
        for part in pixels.split(16):
            net(bnn.preprocessing(part))
    return head.standardise(torch.cat(seen))


def comparison_figure(mean: Tensor, scale: Tensor, samples: Tensor, prior_scale: float) -> Figure:
    figure = Figure((9, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2)
    left.plot(samples.mean(0).flatten(), mean.flatten(), ".", markersize=2, color="#332288")
    left.axline((0, 0), slope=1, color="0.7", linewidth=1, zorder=0)
    left.set(xlabel="Posterior mean by NUTS", ylabel="Posterior mean by SVI")
    axes = torch.arange(1, min(SHOWN_AXES, scale.shape[1]) + 1)
    for name, own, colour in (("NUTS", samples.std(0), "#CC6677"), ("SVI", scale, "#332288")):
        right.plot(axes, own.mean(0)[: len(axes)], label=name, color=colour)
    right.axhline(prior_scale, color="0.7", linestyle="dashed", label="prior")
    right.set(xscale="log", ylim=0, xlabel="Principal axis", ylabel="Standard deviation")
    right.legend(frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="made with the recipe photos")
    parser.add_argument("--draws", type=int, default=500, help="for each of two chains")
    parser.add_argument("--images", type=int, default=300, help="test images to predict")
    options = parser.parse_args()
    run = runs.open(options.run)
    if not run.settings["model.frozen"]:
        parser.error("this needs a run with a frozen backbone")
    bnn, out = run.model, run.path / "nuts"
    (train, labels), (test, truth) = run.images("train"), run.images("test", options.images)
    chains = nuts(head_features(bnn, train), labels, bnn, options.draws)
    samples, x = chains.flatten(0, 1), head_features(bnn, test)
    mean, scale = (
        torch.column_stack(list(own.values())).detach() for own in (bnn.means(), bnn.scales())
    )

    predictions = {}
    for name, weights in (("SVI", mean + scale * torch.randn_like(samples)), ("NUTS", samples)):
        logits = x @ weights[..., :-1].mT + weights[:, None, :, -1]
        predictions[name] = own = Prediction(logits, truth)
        print(
            f"{name:5} accuracy {metrics.accuracy(own):.1%}, NLL {metrics.nll(own):.3f}, "
            f"mutual information {own.mutual_information.mean():.4f} nats"
        )
    pairs = {
        "posterior means": (mean.flatten(), samples.mean(0).flatten()),
        "mutual information": tuple(own.mutual_information for own in predictions.values()),
    }
    for name, pair in pairs.items():
        print(f"Correlation of {name}: {torch.stack(pair).corrcoef()[0, 1]:.3f}")
    first = {"SVI": scale[:, :10].mean(), "NUTS": samples.std(0)[:, :10].mean()}
    print(
        "Deviation on the first ten axes:",
        *(f"{n} {v:.2f}," for n, v in first.items()),
        "prior",
        bnn.prior_scale,
    )

    posterior = arviz.convert_to_dataset({"weight": chains.numpy()})
    print(f"NUTS: R-hat up to {float(arviz.rhat(posterior)['weight'].max()):.3f}")
    out.mkdir(exist_ok=True)
    posterior.to_netcdf(out / "nuts.nc")
    drawn = predict(bnn, (bnn.preprocessing(test[:32]), truth[:32]))
    to_arviz(drawn, bnn=bnn).to_netcdf(str(out / "svi.nc"))
    comparison_figure(mean, scale, samples, bnn.prior_scale).savefig(out / "comparison.png")
    print(f"Wrote nuts.nc, svi.nc and comparison.png to {out}")


if __name__ == "__main__":
    main()
