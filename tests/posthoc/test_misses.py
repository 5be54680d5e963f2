import json
from dataclasses import asdict, replace

import pytest
import torch

from bayes_avu import Policy, Prediction, fit_deferral
from bayes_avu.errors import DeferralWarning


def line(count, seed=0, copies=1):
    """A fifth are defects, class 1. Each comes in a group of so many equal copies."""
    generator = torch.Generator().manual_seed(seed)
    labels = (torch.rand(count, generator=generator) < 0.2).long()
    score = 3 * labels - 2.5 + 1.5 * torch.randn(count, generator=generator)
    rows = torch.arange(count).repeat(copies)
    return Prediction(torch.stack([0 * score, score], 1)[rows], labels[rows], groups=rows)


def missed_and_risk(rule, data):
    accepted = rule.accept(data)
    wrong = accepted & (data.predicted != data.labels)
    return wrong[data.labels == 1].float().mean(), wrong.sum() / accepted.sum().clamp_min(1)


@pytest.mark.filterwarnings("ignore::bayes_avu.errors.DeferralWarning")
@pytest.mark.parametrize(("max_risk", "copies"), [(None, 1), (0.04, 1), (None, 4)])
def test_the_bound_holds_by_simulation_and_is_not_idle(max_risk, copies):
    world = line(100_000, seed=999).outcomes
    failures, shares = 0, []
    for seed in range(150):
        rule = fit_deferral(line(1200, seed, copies), max_miss={1: 0.05}, max_risk=max_risk)
        missed, risk = missed_and_risk(rule, world)
        failures += bool(missed > 0.05 or risk > (max_risk or 1))
        shares.append(missed)
    assert failures <= 14  # 7.5 at most are expected, with a deviation of 2.7.
    assert torch.stack(shares).mean() > 0.02


def test_with_too_few_defects_it_says_how_many_more_and_that_many_do():
    data = line(2000)
    defects = (data.labels == 1).cumsum(0)
    with pytest.warns(DeferralWarning, match="49 more") as caught:
        rule = fit_deferral(data[defects <= 100], max_miss={1: 0.02})
    assert caught[0].message.more_labels == 49  # 0.98¹⁴⁹ is the first power below 0.05.
    assert rule.accept(data).equal(data.predicted == 1)
    enough = fit_deferral(data[defects <= 149], max_miss={1: 0.02})
    assert enough.accept(data)[data.predicted == 0].any()
    stored = json.loads(json.dumps(asdict(Policy(deferral=enough))))
    assert Policy.from_dict(stored).deferral == enough
    assert enough.cautious.max_miss == {}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_miss": {2: 0.1}}, "class indices"),
        ({"max_miss": {1: 2}}, "share between 0 and 1"),
        ({"max_miss": {1: 0.1}, "review_budget": 0.1}, "alone or with max_risk"),
    ],
)
def test_bad_bounds_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        fit_deferral(line(100), **options)


def test_only_very_sure_and_not_utterly_strange_cases_pass_the_gate():
    usual = replace(line(1000).outcomes, novelty=torch.randn(1000))
    rule = fit_deferral(usual, review_budget=0.1)
    strange, junk = (replace(usual, novelty=usual.novelty * 0 + level) for level in (4, 6))
    lenient = replace(rule, sure_passes=True)
    assert not rule.accept(strange).any()
    assert not lenient.accept(junk).any()
    assert lenient.accept(strange).equal(usual.entropy <= rule.cautious_thresholds[0])
