"""The last layer as a Pyro model of its own, trained by SVI on features computed beforehand."""

import math
import time
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from bayes_avu._support.seeding import seeded_generator
from bayes_avu.core.prediction import Prediction
from bayes_avu.inference.classifier import BayesianClassifier
from bayes_avu.inference.elbo import AvUCElbo
from bayes_avu.inference.weights import raw_from_scale, seeded_draw
from bayes_avu.models.architecture import head_of
from bayes_avu.posthoc.novelty import Novelty
from bayes_avu.prediction.features import ClassMoments
from bayes_avu.workflow.config.recipe import ResolvedRecipe
from bayes_avu.workflow.config.recipe_files import changed
from bayes_avu.workflow.pipeline.features import count_views, head_name
from bayes_avu.workflow.store.cases import Features

_HISTORY_ROWS = 20
# For a head whose prior is an earlier posterior. Its steps are measured in that prior's width, so
# that one rate suits any network.
_FROM_POSTERIOR = {
    "training.epochs": 300,
    "training.batch_size": 1024,
    "training.learning_rate": 0.1,
    "training.scale_learning_rate": 0.05,
    "avuc.warmup_epochs": None,
}


def has_bayesian_head(bnn: BayesianClassifier) -> bool:
    return f"{head_name(bnn.net)}.weight" in bnn.bayesian_names


def _places(bnn: BayesianClassifier) -> dict[str, int]:
    """Where in `raw_scales` the head's `weight`, and its `bias` if that is Bayesian, stand."""
    prefix = f"{head_name(bnn.net)}."
    names = enumerate(bnn.bayesian_names)
    return {name.removeprefix(prefix): place for place, name in names if name.startswith(prefix)}


@torch.no_grad()
def head_alone(bnn: BayesianClassifier) -> BayesianClassifier:
    """A copy of the head's posterior and prior, on the CPU."""
    layer, places = head_of(bnn.net), _places(bnn)
    plain = nn.utils.skip_init(nn.Linear, layer.in_features, layer.out_features)
    plain.load_state_dict(dict(layer.named_parameters()))
    settings: dict = {n: getattr(bnn, n) for n in ("dataset_size", "prior_scale", "kl_weight")}
    head = BayesianClassifier(plain, select=list(places), **settings)
    for index, place in enumerate(places.values()):
        head.raw_scales[index].copy_(bnn.raw_scales[place])
        for part in ("prior_means", "prior_raw_scales"):
            prior = getattr(getattr(bnn, part), str(place))
            setattr(getattr(head, part), str(index), None if prior is None else prior.cpu().clone())
    return head


@torch.no_grad()
def put_head(bnn: BayesianClassifier, head: BayesianClassifier) -> None:
    head_of(bnn.net).load_state_dict(head.net.state_dict(), strict=False)
    bnn.beta = head.beta
    for index, place in enumerate(_places(bnn).values()):
        bnn.raw_scales[place].copy_(head.raw_scales[index])


def _has_learned_prior(head: BayesianClassifier) -> bool:
    return getattr(head.prior_raw_scales, "0") is not None


@torch.no_grad()
def untrained_head(bnn: BayesianClassifier, recipe: ResolvedRecipe) -> BayesianClassifier:
    """`head_alone`, as it was before it learned from any of the cases that the run keeps."""
    head = head_alone(bnn)
    start = raw_from_scale(torch.tensor(recipe.posterior.init_scale))
    for index, (mean, raw) in enumerate(zip(head.means().values(), head.raw_scales, strict=True)):
        if _has_learned_prior(head):
            mean.copy_(getattr(head.prior_means, str(index)))
            raw.copy_(getattr(head.prior_raw_scales, str(index)))
        else:
            mean.zero_()
            raw.fill_(start)
    return head


@torch.no_grad()
def add_classes(bnn: BayesianClassifier, class_names: list[str]) -> None:
    """Grow the head to these classes. A new one starts as the mean of the old, and as wide."""
    layer, count = head_of(bnn.net), len(class_names) - head_of(bnn.net).out_features
    bnn.class_names = class_names
    if not count:
        return

    def grown(rows: Tensor, new: Tensor | None = None) -> Tensor:
        return torch.cat(
            [rows, (rows.mean(0) if new is None else new).expand(count, *rows.shape[1:])]
        )

    wide = raw_from_scale(layer.weight.std())
    for place in _places(bnn).values():
        bnn.raw_scales[place] = nn.Parameter(grown(bnn.raw_scales[place], wide))
        for part, new in ((bnn.prior_means, None), (bnn.prior_raw_scales, wide)):
            if (prior := getattr(part, str(place))) is not None:
                setattr(part, str(place), grown(prior, new))
    for name, parameter in list(layer.named_parameters()):
        setattr(layer, name, nn.Parameter(grown(parameter)))
    layer.out_features += count
    vars(bnn.net)["architecture"] = replace(
        vars(bnn.net)["architecture"], num_classes=len(class_names)
    )
    if bnn.class_moments is not None:
        layers = bnn.class_moments.layers.items()
        bnn.class_moments = ClassMoments(
            {n: torch.stack(list(map(grown, own))) for n, own in layers}
        )
    if bnn.validation is not None:
        bnn.validation = replace(bnn.validation, num_classes=len(class_names))


def with_posterior_as_prior(bnn: BayesianClassifier) -> BayesianClassifier:
    """The same model, whose head can learn from new cases without the old ones."""
    new = bnn.posterior_as_prior(dataset_size=bnn.dataset_size)
    new.class_moments, new.validation, new.policy = bnn.class_moments, bnn.validation, bnn.policy
    return new


def fit_standardisation(bnn: BayesianClassifier, head_inputs: Tensor) -> None:
    """From `[example, feature]`, unless the head's prior rests on the one that it has."""
    layer: Any = head_of(bnn.net)
    if hasattr(layer, "standardise") and not _has_learned_prior(head_alone(bnn)):
        layer.fit(head_inputs)


def standardised(bnn: BayesianClassifier, head_inputs: Tensor) -> Tensor:
    """What `head_alone` takes, from the backbone's `[..., feature]`."""
    layer: Any = head_of(bnn.net)
    if not hasattr(layer, "standardise"):
        return head_inputs
    return layer.standardise(head_inputs.to(layer.centre.device)).cpu()


@torch.enable_grad()
def fit_head(
    head: BayesianClassifier, inputs: Tensor, labels: Tensor, recipe: ResolvedRecipe
) -> list[dict[str, Any]]:
    """Train in place, by Adam on the recipe's ELBO, with a rate that falls to 0 along a cosine.

    It has a random generator of its own, so it can run beside other threads. Returns its history.

    Args:
        inputs: `standardised` `[draw, example, feature]`. Each step takes one draw.
    """
    widths = None
    if _has_learned_prior(head):
        recipe = changed(recipe, _FROM_POSTERIOR)
        widths = head.priors()["weight"].stddev.mean(1)
    training, head.dataset_size = recipe.training, len(labels)
    head.generator = generator = seeded_generator(recipe.seed, "head")
    per_epoch = math.ceil(len(labels) / training.batch_size)
    term = recipe.avuc_term(per_epoch)
    uncertainty = recipe.avuc.uncertainty if term["beta"] else "entropy"
    elbo = AvUCElbo(**term, uncertainty=uncertainty, num_particles=recipe.posterior.particles)
    rates = (training.learning_rate, training.scale_learning_rate or training.learning_rate)
    means = list(head.net.parameters())
    groups = [{"params": means}, {"params": list(head.raw_scales)}]
    optimizer = torch.optim.Adam(groups, fused=True)

    history, terms, clock = list[dict[str, Any]](), [], time.monotonic()
    for epoch in range(training.epochs):
        order = torch.randperm(len(labels), generator=generator)
        for step, batch in enumerate(order.tensor_split(per_epoch), epoch * per_epoch):
            factor = (1 + math.cos(math.pi * step / (training.epochs * per_epoch))) / 2
            for group, rate in zip(optimizer.param_groups, rates, strict=True):
                group["lr"] = rate * factor
            optimizer.zero_grad()
            x, y = inputs[step % len(inputs), batch], labels[batch]
            (elbo.differentiable_loss(head.model, head.guide, x, y) / len(labels)).backward()
            _step(optimizer, means, widths)
            terms.append(elbo.term_tensor)
        if (training.epochs - epoch - 1) % math.ceil(training.epochs / _HISTORY_ROWS) == 0:
            nll, kl, avuc = (torch.stack(terms).mean(0) / len(labels)).tolist()  # type: ignore[arg-type]
            row = {"member": 0, "epoch": epoch + 1, "nll": nll, "kl": kl, "avuc": avuc}
            timing = {
                "learning_rate": rates[0] * factor,
                "seconds": round(time.monotonic() - clock, 2),
            }
            history.append(row | {"threshold": elbo.threshold} | timing)
            terms, clock = [], time.monotonic()
    return history


@torch.no_grad()
def _step(
    optimizer: torch.optim.Optimizer, means: list[nn.Parameter], widths: Tensor | None
) -> None:
    """With `[class]` widths, each class's means move that many times as far."""
    before = [] if widths is None else [mean.clone() for mean in means]
    optimizer.step()
    for mean, old in zip(means, before, strict=False):
        assert widths is not None
        mean.copy_(old.lerp(mean, widths.view(-1, *[1] * (mean.ndim - 1))))


@torch.no_grad()
def head_logits(bnn: BayesianClassifier, head: BayesianClassifier, inputs: Tensor) -> Tensor:
    """`[draw, example, class]`, with the noise that `bnn`'s own draws have in its head.

    Args:
        inputs: `standardised` `[1 or draw, example, feature]`.
    """
    sampling, prefix, scales = bnn.sampling, head_name(bnn.net), head.scales()
    logits = inputs.new_empty(sampling.num_samples, inputs.shape[1], head_of(bnn.net).out_features)
    for draw in range(sampling.num_samples):
        weights: dict[str, Any] = dict(head.net.named_parameters())
        for name, scale in scales.items():
            noise = (sampling.seed, draw, sampling.antithetic)
            weights[name] = seeded_draw(f"{prefix}.{name}", weights[name], scale, *noise)
        logits[draw] = nn.functional.linear(inputs[draw % len(inputs)], **weights)
    return logits


def answers_from(bnn: BayesianClassifier, features: Features, labels: Any = None) -> Prediction:
    """What `predict` would give for the images."""
    logits = head_logits(bnn, head_alone(bnn), standardised(bnn, features.head_inputs))
    novelty: Novelty | None = bnn.novelty
    layers = novelty and novelty.score(features.descriptors)
    return Prediction(logits, labels, layer_novelty=layers, views=count_views(bnn))
