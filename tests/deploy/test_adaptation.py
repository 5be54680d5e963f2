import pytest
import torch

from bayes_avu import runs
from bayes_avu.deploy.adaptation import _imbalance


@pytest.mark.parametrize(
    ("usual", "shares", "wanted"),
    [
        ([1] * 10, [1] * 10, True),
        ([1] * 10, [5] + [1] * 9, False),  # One class, of which the network recognises a third.
        ([1] * 10, [4, 4] + [1] * 8, False),
        ([4, 1], [4, 1], True),
        ([4, 1], [1, 0], False),
    ],
)
def test_a_mix_is_judged_against_the_usual_one(usual, shares, wanted):
    probs = torch.eye(len(usual)).repeat_interleave(5 * torch.tensor(shares), 0)
    assert (_imbalance(probs, torch.tensor(usual) / sum(usual), 1000) < 1 / 6) == wanted


def test_a_batch_of_one_class_loses_nothing_under_strong_shifts(all_runs):
    run = runs.open(all_runs["vanilla"])
    pixels, labels = run.images("train")
    for label, tint in enumerate(torch.tensor([[70, 0, 0], [-50, 0, -50], [60, 60, 60]])):
        batch = (pixels[labels == label][:60] + tint[:, None, None]).clamp(0, 255).byte()
        plain, adapted = (
            (run.model.decide(batch, adapt=adapt).probs.argmax(1) == label).mean()
            for adapt in (False, True)
        )
        assert adapted >= plain - 0.03
