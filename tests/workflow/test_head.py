"""The Bayesian last layer on its own, as a review uses it."""

import pytest
import torch
from torch import nn

from bayes_avu import Sampling
from bayes_avu.workflow.config.recipe_files import changed
from bayes_avu.workflow.pipeline.head import Head


@pytest.fixture
def features():
    return torch.randn(90, 5) + 3 * torch.eye(5)[torch.arange(90) % 3]


def blank(features, num_classes=3):
    head = Head.blank(5, num_classes, init_scale=0.01)
    head.fit_axes(features)
    return head


def test_it_learns_on_from_where_it_is_and_leaves_the_global_generator(frozen_run, features):
    state, labels = torch.get_rng_state(), torch.arange(90) % 3
    head, recipe = blank(features), changed(frozen_run.recipe, {"training.epochs": 5})
    inputs, losses = head.standardise(features), []
    for _ in range(3):
        head.fit(inputs[None], labels, recipe)
        losses.append(nn.functional.cross_entropy(head.probit_logits(inputs), labels))
    assert losses[2] < losses[1] < losses[0] < 1
    assert torch.equal(torch.get_rng_state(), state)


@torch.no_grad()
def test_it_can_start_as_an_earlier_head_and_gain_a_class(features):
    head, earlier = blank(features), nn.Linear(5, 3)
    head.centre_on(earlier)
    head.reset(init_scale=0.01)
    head.grow(4)
    # Draws come in opposite pairs, so their mean is the means' own answer.
    sampling = Sampling(num_samples=2, antithetic=True)
    logits = head.logits(head.standardise(features)[None], sampling).mean(0)
    expected = earlier(features) - earlier(features).mean(1, keepdim=True)
    torch.testing.assert_close(logits, nn.functional.pad(expected, (0, 1)), atol=1e-4, rtol=0)
