"""BatchNorm statistics from the images at hand, allowing for their mix of classes.

A batch of one class has unusual statistics with no shift at all, and removing those removes the
class. So each layer's input is mapped to the statistics of training images *of the same mix*.
Under a strong shift that mix is misjudged, so a batch whose classes look uneven is left alone.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bayes_avu.core.outcomes import Outcomes
from bayes_avu.core.prediction import Prediction
from bayes_avu.networks.functional import matched_to
from bayes_avu.prediction.descriptors import Describer
from bayes_avu.prediction.draws import draws_of
from bayes_avu.prediction.features import ClassMoments
from bayes_avu.prediction.predictive import predict

# Fewer cannot show whether their classes are mixed.
FEWEST_IMAGES = 32
# The early layers say little about the class, so they can adapt before the mix is known.
EARLY_SHARE = 0.37
# The batch's statistics are blended with the stored ones, which count as this many images.
STORED_IMAGES = 1
# The adapted draws count this many times beside the plain ones.
ADAPTED_WEIGHT = 2
_STANDARD_ERRORS = 3.0
# How far the adapted mix may lie from the usual one, as a share of the way to a single class.
_MOST_IMBALANCE = 1 / 6
# A strong shift makes a network answer a mixed batch with mostly one class, and adapting undoes
# part of that. So between these imbalances of the plain answers, the adapted ones may be less even.
# Above them, the batch may well be of that one class, and adapting would spread it over all.
_COLLAPSED = (0.75, 0.93)
_MOST_IMBALANCE_IF_COLLAPSED = 0.36
Corrections = dict[str, tuple[Tensor, Tensor]]
"""By layer, the gain and the offset for its input."""


def _has_drifted(batch: Outcomes, reference: Outcomes) -> bool:
    """Whether the novelty is clearly above that of validation images of the same classes."""
    assert batch.novelty is not None
    assert reference.novelty is not None
    counts = torch.bincount(reference.predicted, minlength=reference.num_classes) + 1
    sums = torch.bincount(reference.predicted, reference.novelty, reference.num_classes)
    usual = (sums + reference.novelty.mean()) / counts
    mix = torch.bincount(batch.predicted, minlength=batch.num_classes) / len(batch)
    error = reference.novelty.std() * (1 / len(batch) + (mix.square() / counts).sum()).sqrt()
    return bool((batch.novelty - usual[batch.predicted]).mean() > _STANDARD_ERRORS * error)


def _imbalance(probs: Tensor, usual_mix: Tensor, references: int) -> float:
    """How far `[example, class]` probabilities lie from the usual mix: 1 for a single class."""
    gaps = probs.cpu() - usual_mix
    count = len(probs)
    # The squared distance between the two mixes, less what chance adds to it on either side.
    distance = (gaps.sum(0).square().sum() - gaps.square().sum()) / (count * (count - 1))
    distance -= (usual_mix * (1 - usual_mix)).sum() / references
    to_one_class = usual_mix.square().sum() + 1 - 2 * usual_mix.max()
    return (distance / to_one_class).clamp_min(0).sqrt().nan_to_num(1).item()


def _correct(corrections: Corrections, name: str, _layer: nn.Module, args: tuple) -> Tensor:
    gain, offset = corrections[name]
    return torch.addcmul(offset, args[0], gain).to(args[0].dtype)


def _estimate(net: nn.Module, layers: list[str], moments: ClassMoments, mix: Tensor) -> Corrections:
    """Make `net` adapt to its next batch. The result is filled in as it runs, layer by layer."""
    corrections: Corrections = {}

    def estimate(name: str, layer: Any, args: tuple) -> Tensor:
        inputs = args[0].float()
        axes = (0, *range(2, inputs.ndim))
        shape = (-1, *[1] * (inputs.ndim - 2))
        wanted_mean, wanted_variance = (t.to(inputs).view(shape) for t in moments.at_mix(name, mix))
        mean = inputs.mean(axes).view(shape)
        variance = (inputs - mean).square().mean(axes).view(shape)
        share = len(inputs) / (len(inputs) + STORED_IMAGES)
        mean = wanted_mean.lerp(mean, share)
        variance = wanted_variance.lerp(variance, share)
        gain = ((wanted_variance + layer.eps) / (variance + layer.eps)).sqrt()
        corrections[name] = gain, wanted_mean - gain * mean
        return _correct(corrections, name, layer, args)

    for name in layers:
        net.get_submodule(name).register_forward_pre_hook(partial(estimate, name))
    return corrections


@torch.no_grad()
def predict_adapted(
    model: Any, x: Tensor, moments: ClassMoments, reference: Outcomes, **options: Any
) -> tuple[Prediction, Prediction]:
    """`predict`'s draws for one `[example, ...]` batch and, if mixed and drifted, adapted ones.

    Returns:
        The same draws twice. The first has the `layer_novelty` that adapting leaves, whose adaptive
        temperature gives the truer confidence. The second has that of the inputs, and so is more
        cautious. Both have the inputs' `novelty`, which the gate reads.
    """
    plain = predict(model, x, **options)
    if len(x) < FEWEST_IMAGES or not _has_drifted(plain.outcomes, reference):
        return plain, plain
    usual_mix = torch.bincount(reference.predicted, minlength=plain.num_classes) / len(reference)
    votes = nn.functional.one_hot(plain.predicted, plain.num_classes)
    plain_imbalance = _imbalance(votes, usual_mix, len(reference))
    # With few classes, a batch of one of them spreads no less evenly than a mixed one.
    has_many_classes = usual_mix.max() < _MOST_IMBALANCE
    if plain_imbalance > _COLLAPSED[1 if has_many_classes else 0]:
        return plain, plain
    source = draws_of(model, **options)
    x = matched_to(source.mean_network(), x)

    def adapt(layers: list[str], mix: Tensor) -> tuple[Tensor, Corrections, Describer]:
        net = source.mean_network()
        corrections = _estimate(net, layers, moments, mix)
        describer = Describer(model.novelty.watched)
        return describer(net, x).float().softmax(-1), corrections, describer

    layers = list(moments.layers)
    probs, *_ = adapt(layers[: max(1, round(EARLY_SHARE * len(layers)))], usual_mix)
    probs, corrections, describer = adapt(layers, probs.mean(0))
    collapsed = plain_imbalance > _COLLAPSED[0]
    allowed = _MOST_IMBALANCE_IF_COLLAPSED if collapsed else _MOST_IMBALANCE
    if _imbalance(probs, usual_mix, len(reference)) > allowed:
        return plain, plain
    if collapsed:  # The estimate of the mix still has some of the collapse in it.
        _, corrections, describer = adapt(layers, usual_mix)
    adapted = []
    for net in map(source.network, range(source.num_draws)):
        for name in corrections:
            net.get_submodule(name).register_forward_pre_hook(partial(_correct, corrections, name))
        adapted.append(net(x).float().cpu())
    logits = torch.cat([plain.logits, *[torch.stack(adapted)] * ADAPTED_WEIGHT])
    remaining = model.novelty.score(describer.descriptors())
    truer = Prediction(logits, novelty=plain.novelty, layer_novelty=remaining, views=plain.views)
    return truer, plain.with_logits(logits)
