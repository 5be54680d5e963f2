"""The last layer as a Bayesian model of its own, trained by SVI on features computed beforehand."""

import copy
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from bayes_avu._support.seeding import seeded_generator
from bayes_avu.core.choices import Sampling
from bayes_avu.core.prediction import Prediction
from bayes_avu.deploy.classifier import BayesianClassifier
from bayes_avu.inference.elbo import AvUCElbo
from bayes_avu.inference.guide import raw_from_scale, scale_from_raw, seeded_draw
from bayes_avu.inference.network import NARROW_SCALE
from bayes_avu.models.architecture import StandardisedLinear, head_of, set_head
from bayes_avu.workflow.config.recipe import ResolvedRecipe
from bayes_avu.workflow.config.recipe_files import changed
from bayes_avu.workflow.pipeline.features import count_views, head_name
from bayes_avu.workflow.store.cases import Features

_HISTORY_ROWS = 20
_PRIOR_PARTS = ("prior_means", "prior_raw_scales")
# For a head whose prior is an earlier posterior. Its steps are measured in that prior's width, so
# that one rate suits any network.
_FROM_POSTERIOR = {
    "training.epochs": 300,
    "training.batch_size": 1024,
    "training.learning_rate": 0.1,
    "training.scale_learning_rate": 0.05,
    "avuc.warmup_epochs": None,
}


def new_elbo(recipe: ResolvedRecipe, steps_per_epoch: int) -> AvUCElbo:
    term = recipe.avuc_term(steps_per_epoch)
    uncertainty = recipe.avuc.uncertainty if term["beta"] else "entropy"
    return AvUCElbo(**term, uncertainty=uncertainty, num_particles=recipe.posterior.particles)


def history_row(
    member: int, epoch: int, terms: list[float], avuc: Any, optimizer: torch.optim.Optimizer
) -> dict[str, Any]:
    """The first columns of `history.csv`, from the mean of the loss's three terms."""
    return {
        "member": member,
        "epoch": epoch + 1,
        **dict(zip(("nll", "kl", "avuc"), terms, strict=True)),
        "threshold": avuc.state_dict()["threshold"],
        "learning_rate": optimizer.param_groups[0]["lr"],
    }


def has_bayesian_head(model: Any) -> bool:
    return (
        isinstance(model, BayesianClassifier)
        and f"{head_name(model.net)}.weight" in model.bayesian_names
    )


def _places(model: BayesianClassifier, prefix: str) -> dict[str, int]:
    """Where a layer's `weight`, and its `bias` if that is Bayesian, stand in `raw_scales`."""
    names = enumerate(model.bayesian_names)
    return {name.removeprefix(prefix): place for place, name in names if name.startswith(prefix)}


@dataclass(eq=False)
class Head:
    """A linear layer with a mean-field Normal posterior, on the CPU.

    It never uses the global random generator, so it can work beside other threads. Its *inputs*
    are the backbone's features after `standardise`.

    Attributes:
        layer: Its parameters are the posterior's means.
        raw_scales: The posterior's, for `weight` and perhaps `bias`.
        prior_means: Likewise. Empty for a prior that is centred on 0.
        prior_raw_scales: Empty unless the prior is an earlier posterior.
        prefix: Of its tensors' names in the network, which seed their draws.
        beta: The weight of the AvUC term in its last fit.
    """

    layer: nn.Linear
    raw_scales: dict[str, Tensor]
    prior_means: dict[str, Tensor] = field(default_factory=dict)
    prior_raw_scales: dict[str, Tensor] = field(default_factory=dict)
    prefix: str = ""
    beta: float | None = None

    @classmethod
    def blank(cls, width: int, num_classes: int, init_scale: float | None) -> Self:
        """Untrained. Call `fit_axes` before any other method."""
        with torch.device("meta"):
            layer = StandardisedLinear(width, num_classes)
        for tensor in layer.to_empty(device="cpu").state_dict().values():
            tensor.zero_()
        head = cls(layer, {name: mean.detach() for name, mean in layer.named_parameters()})
        head.reset(init_scale)
        return head

    @classmethod
    def of(cls, model: BayesianClassifier) -> Self:
        """A copy of the model's last layer, with its posterior and its prior."""
        prefix = f"{head_name(model.net)}."
        head = cls(copy.deepcopy(head_of(model.net)).cpu(), {}, prefix=prefix)
        for name, place in _places(model, prefix).items():
            for part in ("raw_scales", *_PRIOR_PARTS):
                tensor = getattr(getattr(model, part), str(place))
                if tensor is not None:
                    getattr(head, part)[name] = tensor.detach().cpu().clone()
        return head

    def _lend_distributions(self, model: BayesianClassifier, prefix: str) -> None:
        """On the CPU the model shares these tensors, so training it moves this head's scales."""
        for name, place in _places(model, prefix).items():
            device = model.raw_scales[place].device
            model.raw_scales[place] = nn.Parameter(self.raw_scales[name].to(device))
            for part in _PRIOR_PARTS:
                if name in getattr(self, part):
                    setattr(getattr(model, part), str(place), getattr(self, part)[name].to(device))

    def put_into(self, model: BayesianClassifier) -> None:
        """Make it the model's last layer. The two then share their tensors."""
        set_head(model.net, self.layer.to(head_of(model.net).weight.device))
        self._lend_distributions(model, self.prefix)
        model.beta = self.beta

    def _means(self) -> dict[str, Tensor]:
        """Views of the Bayesian parameters."""
        return {name: getattr(self.layer, name).detach() for name in self.raw_scales}

    def fit_axes(self, features: Tensor) -> None:
        """Fit `standardise` to `[example, feature]`, unless the prior rests on the present axes."""
        if isinstance(self.layer, StandardisedLinear) and not self.prior_raw_scales:
            self.layer.fit(features)

    def standardise(self, features: Tensor) -> Tensor:
        """`[..., feature]` inputs."""
        if isinstance(self.layer, StandardisedLinear):
            return self.layer.standardise(features)
        return features

    def reset(self, init_scale: float | None) -> None:
        """Forget all that it has learned since it took its prior."""
        for name, mean in self._means().items():
            mean[:] = self.prior_means.get(name, 0)
            start = self.prior_raw_scales.get(
                name, raw_from_scale(torch.tensor(init_scale or NARROW_SCALE))
            )
            self.raw_scales[name] = start.expand_as(mean).clone()

    def take_posterior_as_prior(self) -> None:
        """It can then learn from new examples without the old ones."""
        self.prior_means = copy.deepcopy(self._means())
        self.prior_raw_scales = copy.deepcopy(self.raw_scales)

    @torch.no_grad()
    def centre_on(self, earlier: Callable[[Tensor], Tensor]) -> None:
        """Centre a blank head, and its prior, on an earlier linear head with no more classes.

        Args:
            earlier: From `[example, feature]` features to `[example, class]` logits.
        """
        layer: Any = self.layer
        # Its logits at the centre, and one step along each axis, fix a linear head.
        steps = torch.linalg.inv(layer.projection.double()).float()
        logits = earlier(torch.cat([layer.centre[None], layer.centre + steps]))
        logits = logits - logits.mean(1, keepdim=True)
        layer.bias[: logits.shape[1]] = logits[0]
        layer.weight[: logits.shape[1]] = (logits[1:] - logits[0]).T
        self.prior_means = copy.deepcopy(self._means())

    @torch.no_grad()
    def grow(self, num_classes: int) -> None:
        """Each new class starts as the mean of the old ones, and is as uncertain as they differ."""
        wide = raw_from_scale(self.layer.weight.std())
        new_rows = (
            (self.raw_scales, wide),
            (self.prior_raw_scales, wide),
            (self.prior_means, None),
        )
        for tensors, new_row in new_rows:
            for name in tensors:
                tensors[name] = with_rows(tensors[name], num_classes, new_row)
        for name, mean in list(self.layer.named_parameters()):
            setattr(self.layer, name, nn.Parameter(with_rows(mean, num_classes)))
        self.layer.out_features = num_classes

    @torch.enable_grad()
    def fit(self, inputs: Tensor, labels: Tensor, recipe: ResolvedRecipe) -> list[dict[str, Any]]:
        """Train on from where it is, by Adam on the recipe's ELBO. Returns the history's rows.

        The learning rate falls to 0 along a cosine.

        Args:
            inputs: `[draw, example, feature]`. Each step takes one of the backbone's draws.
            labels: `[example]`.
        """
        if self.prior_raw_scales:
            recipe = changed(recipe, _FROM_POSTERIOR)
        plain = nn.utils.skip_init(nn.Linear, self.layer.in_features, self.layer.out_features)
        plain.load_state_dict(dict(self.layer.named_parameters()))
        prior = recipe.posterior.model_dump(include={"prior_scale", "kl_weight"})
        bnn = BayesianClassifier(
            plain, dataset_size=len(labels), select=list(self.raw_scales), **prior
        )
        self._lend_distributions(bnn, "")
        bnn.generator = seeded_generator(recipe.seed, "head")

        training = recipe.training
        per_epoch = math.ceil(len(labels) / training.batch_size)
        elbo = new_elbo(recipe, per_epoch)
        rates = (training.learning_rate, training.scale_learning_rate or training.learning_rate)
        groups: list[dict] = [{"params": bnn.net.parameters()}, {"params": bnn.raw_scales}]
        optimizer = torch.optim.Adam(groups, fused=True)
        history: list[dict[str, Any]] = []
        terms: list[Any] = []
        clock = time.monotonic()
        for epoch in range(training.epochs):
            order = torch.randperm(len(labels), generator=bnn.generator)
            for step, batch in enumerate(order.tensor_split(per_epoch), epoch * per_epoch):
                factor = (1 + math.cos(math.pi * step / (training.epochs * per_epoch))) / 2
                for group, rate in zip(optimizer.param_groups, rates, strict=True):
                    group["lr"] = rate * factor
                optimizer.zero_grad()
                x = inputs[step % len(inputs), batch]
                loss = elbo.differentiable_loss(bnn.model, bnn.guide, x, labels[batch])
                (loss / len(labels)).backward()
                optimizer.step()
                if self.prior_raw_scales:
                    self._rescale_step(bnn.net)
                terms.append(elbo.term_tensor)
            if (training.epochs - epoch - 1) % math.ceil(training.epochs / _HISTORY_ROWS) == 0:
                means = (torch.stack(terms).mean(0) / len(labels)).tolist()
                row = history_row(0, epoch, means, elbo, optimizer)
                history.append(row | {"seconds": round(time.monotonic() - clock, 2)})
                terms.clear()
                clock = time.monotonic()
        self.layer.load_state_dict(bnn.net.state_dict(), strict=False)
        self.beta = elbo.beta
        return history

    @torch.no_grad()
    def _rescale_step(self, stepped: nn.Module) -> None:
        """Scale each class's last step by its prior's width. `layer` holds the means before it."""
        widths = scale_from_raw(self.prior_raw_scales["weight"]).mean(1)
        for mean, new in zip(self.layer.parameters(), stepped.parameters(), strict=True):
            mean.t().lerp_(new.t(), widths)
            new.copy_(mean)

    @torch.no_grad()
    def logits(self, inputs: Tensor, sampling: Sampling) -> Tensor:
        """`[draw, example, class]`, with the noise that the whole model's draws have in the head.

        Args:
            inputs: `[1 or draw, example, feature]`.
        """
        logits = inputs.new_empty(sampling.num_samples, inputs.shape[1], self.layer.out_features)
        scales = {name: scale_from_raw(raw) for name, raw in self.raw_scales.items()}
        for draw in range(sampling.num_samples):
            weights: dict[str, Any] = dict(self.layer.named_parameters())
            noise = (sampling.seed, draw, sampling.antithetic)
            for name, scale in scales.items():
                weights[name] = seeded_draw(self.prefix + name, weights[name], scale, *noise)
            logits[draw] = linear(inputs[draw % len(inputs)], **weights)
        return logits

    @torch.no_grad()
    def probit_logits(self, inputs: Tensor) -> Tensor:
        """`[example, class]` without any draw: the means' logits, shrunk by their variance."""
        variances = {name: scale_from_raw(raw) ** 2 for name, raw in self.raw_scales.items()}
        variance = linear(inputs.square(), **variances).mean(1, keepdim=True)
        return linear(inputs, *self.layer.parameters()) / (1 + math.pi / 8 * variance).sqrt()


def with_rows(rows: Tensor, count: int, new_row: Tensor | None = None) -> Tensor:
    """`[row, ...]`, filled up to `count` rows. By default the new ones are the mean of the old."""
    new_row = rows.mean(0) if new_row is None else new_row
    return torch.cat([rows, new_row.expand(count - len(rows), *rows.shape[1:])])


def answers_from(model: BayesianClassifier, features: Features, labels: Any = None) -> Prediction:
    """What `predict` would give for the images."""
    head = Head.of(model)
    logits = head.logits(head.standardise(features.head_inputs), model.sampling)
    layers = model.novelty and model.novelty.score(features.descriptors)
    return Prediction(logits, labels, layer_novelty=layers, views=count_views(model))
