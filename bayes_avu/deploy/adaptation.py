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
# Adapting can spread one class over all, so a batch that begins as nearly one is left alone too.
_MOST_PLAIN_IMBALANCE = 3 / 4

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


def _is_mixed(
    probs: Tensor, usual_mix: Tensor, references: int, imbalance: float = _MOST_IMBALANCE
) -> bool:
    """Whether `[example, class]` probabilities have about the `[class]` shares of the reference."""
    gaps, count = probs.cpu() - usual_mix, len(probs)
    # The squared distance between the two mixes, less what chance adds to it on either side.
    distance = (gaps.sum(0).square().sum() - gaps.square().sum()) / (count * (count - 1))
    distance -= (usual_mix * (1 - usual_mix)).sum() / references
    to_one_class = usual_mix.square().sum() + 1 - 2 * usual_mix.max()
    return bool(distance < imbalance**2 * to_one_class)


def _correct(corrections: Corrections, name: str, _layer: nn.Module, args: tuple) -> Tensor:
    gain, offset = corrections[name]
    return torch.addcmul(offset, args[0], gain).to(args[0].dtype)


def _estimate(net: nn.Module, layers: list[str], moments: ClassMoments, mix: Tensor) -> Corrections:
    """Make `net` adapt to its next batch. The result is filled in as it runs, layer by layer."""
    corrections: Corrections = {}

    def estimate(name: str, layer: Any, args: tuple) -> Tensor:
        given = args[0].float()
        axes, shape = (0, *range(2, given.ndim)), (-1, *[1] * (given.ndim - 2))
        wanted_mean, wanted_variance = (t.to(given).view(shape) for t in moments.at_mix(name, mix))
        mean = given.mean(axes).view(shape)
        variance = (given - mean).square().mean(axes).view(shape)
        share = len(given) / (len(given) + STORED_IMAGES)
        mean, variance = wanted_mean.lerp(mean, share), wanted_variance.lerp(variance, share)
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
    if not _is_mixed(votes, usual_mix, len(reference), _MOST_PLAIN_IMBALANCE):
        return plain, plain
    source, layers = draws_of(model, **options), moments.order
    x = matched_to(source.mean_network(), x)
    early = layers[: max(1, round(EARLY_SHARE * len(layers)))]
    _estimate(net := source.mean_network(), early, moments, usual_mix)
    mix = net(x).float().softmax(-1).mean(0)
    corrections = _estimate(net := source.mean_network(), layers, moments, mix)
    assert model.novelty is not None
    describer = Describer(model.novelty.taps)
    if not _is_mixed(describer(net, x).float().softmax(-1), usual_mix, len(reference)):
        return plain, plain
    adapted = []
    for net in map(source.network, range(source.num_draws)):
        for name in corrections:
            net.get_submodule(name).register_forward_pre_hook(partial(_correct, corrections, name))
        adapted.append(net(x).float().cpu())
    logits = torch.cat([plain.logits, *[torch.stack(adapted)] * ADAPTED_WEIGHT])
    remaining = model.novelty.score(describer.descriptors())
    truer = Prediction(logits, novelty=plain.novelty, layer_novelty=remaining, views=plain.views)
    return truer, plain.with_logits(logits)
