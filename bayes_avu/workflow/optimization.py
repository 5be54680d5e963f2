"""The optimiser and its learning rate."""

import math
from bisect import bisect_right

import torch
from torch import nn

from bayes_avu.workflow.recipe import Training

_RISING_SHARE = 0.3
_STARTING_FACTOR = 1 / 25
_SGD_MOMENTUM = 0.9


def new_optimizer(module: nn.Module, training: Training) -> torch.optim.Optimizer:
    """Weight decay spares the posterior scales: it would pull them towards softplus(0) = 0.69."""
    scales = [p for name, p in module.named_parameters() if "raw_scales." in name]
    others = [p for name, p in module.named_parameters() if "raw_scales." not in name]
    groups: list[dict] = [
        {"params": others, "weight_decay": training.weight_decay},
        {"params": scales},
    ]
    if training.optimizer == "adam":
        return torch.optim.Adam(groups, foreach=True)
    return torch.optim.SGD(groups, momentum=_SGD_MOMENTUM, foreach=True)


def learning_rate(training: Training, step: int, steps_per_epoch: int) -> float:
    """A function of the step alone, so that a resumed run needs no scheduler state."""
    assert training.learning_rate is not None
    if training.schedule == "steps":
        passed = bisect_right(training.milestones, step // steps_per_epoch)
        return training.learning_rate * [1.0, *training.factors][passed]
    done = step / (training.epochs * steps_per_epoch)
    if done < _RISING_SHARE:
        rise = (1 - math.cos(math.pi * done / _RISING_SHARE)) / 2
        return training.learning_rate * (_STARTING_FACTOR + (1 - _STARTING_FACTOR) * rise)
    fall = (done - _RISING_SHARE) / (1 - _RISING_SHARE)
    return training.learning_rate * (1 + math.cos(math.pi * fall)) / 2
