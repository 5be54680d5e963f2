"""The optimiser and its learning rate."""

import math
from bisect import bisect_right

import torch
from torch import nn

from bayes_avu.models.architecture import head_of
from bayes_avu.workflow.config.recipe import ResolvedTraining
from bayes_avu.workflow.training.objectives import Objective

_RISING_SHARE = 0.3
_STARTING_FACTOR = 1 / 25
_SGD_MOMENTUM = 0.9


def new_optimizer(module: Objective, training: ResolvedTraining) -> torch.optim.Optimizer:
    """Weight decay spares the posterior scales: it would pull them towards softplus(0) = 0.69."""
    body, head, scales = list[nn.Parameter](), list[nn.Parameter](), list[nn.Parameter]()
    last = set(head_of(module.network).parameters())
    for name, parameter in module.named_parameters():
        (scales if ".raw_scales." in name else head if parameter in last else body).append(
            parameter
        )
    scale_rate = training.scale_learning_rate or training.learning_rate
    groups: list[dict] = [
        {"params": body, "weight_decay": training.weight_decay, "factor": 1.0},
        {"params": head, "weight_decay": training.weight_decay, "factor": training.head_factor},
        {"params": scales, "factor": scale_rate / training.learning_rate},
    ]
    if training.optimizer == "adam":
        return torch.optim.Adam(groups, foreach=True)
    return torch.optim.SGD(groups, momentum=_SGD_MOMENTUM, foreach=True)


def learning_rate(training: ResolvedTraining, step: int, steps_per_epoch: int) -> float:
    """A function of the step alone, so that a resumed run needs no scheduler state."""
    if training.schedule == "steps":
        passed = bisect_right(training.milestones, step // steps_per_epoch)
        return training.learning_rate * [1.0, *training.factors][passed]
    done = step / (training.epochs * steps_per_epoch)
    if done < _RISING_SHARE:
        rise = (1 - math.cos(math.pi * done / _RISING_SHARE)) / 2
        return training.learning_rate * (_STARTING_FACTOR + (1 - _STARTING_FACTOR) * rise)
    fall = (done - _RISING_SHARE) / (1 - _RISING_SHARE)
    return training.learning_rate * (1 + math.cos(math.pi * fall)) / 2
