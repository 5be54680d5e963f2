import json
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import FIXTURES
from torch.nn.functional import cross_entropy

from bayes_avu import Prediction, avuc_loss, metrics

VARIANTS = ["paper", "stop_gradient", "soft", "area", "balanced"]
CASES = json.loads((FIXTURES / "avuc-cases.json").read_text())["cases"]


def by_the_table(logits, labels, threshold, variant, uncertainty):
    """The definitions, one example at a time, in plain Python."""
    rows = []
    for draws, label in zip(
        logits.softmax(-1).transpose(0, 1).tolist(), labels.tolist(), strict=True
    ):
        mean = [sum(column) / len(draws) for column in zip(*draws, strict=True)]
        entropies = [-sum(p * math.log(p) for p in probs) for probs in (mean, *draws)]
        u = entropies[0] - (uncertainty != "entropy") * sum(entropies[1:]) / len(draws)
        rows.append((mean.index(max(mean)) == label, max(mean), u))

    def odds(u):
        return u / (math.log(logits.shape[-1]) - u)

    def avu(cut):
        good = bad = 0
        for right, c, u in rows:
            gate, weight = u > cut, c if right else 1 - c
            if variant in ("soft", "balanced"):
                gate, weight = 1 / (1 + (odds(cut) / odds(u)) ** 2), 1
            if variant == "balanced":
                weight = 1 / sum(other == right for other, _, _ in rows)
            certain, uncertain = (1 - gate) * (1 - math.tanh(u)), gate * math.tanh(u)
            good += weight * (certain if right else uncertain)
            bad += weight * (uncertain if right else certain)
        return good / (good + bad)

    if variant != "area":
        return -math.log(avu(threshold))
    low, high = min(u for *_, u in rows), max(u for *_, u in rows)
    curve = [avu(low + (high - low) * step / 20 + 1e-12) for step in range(21)]
    return -math.log((sum(curve) - (curve[0] + curve[-1]) / 2) / 20)


@pytest.mark.parametrize("case", CASES)
def test_paper_matches_the_authors_code(case):
    logits, labels = torch.tensor(case["logits"], requires_grad=True), torch.tensor(case["labels"])
    loss = avuc_loss(logits, labels, threshold=case["threshold"])
    loss.backward()
    assert loss.item() == pytest.approx(case["loss"], abs=1e-6)
    torch.testing.assert_close(logits.grad, torch.tensor(case["grad"]), atol=1e-6, rtol=0)
    assert metrics.avu(Prediction(logits, labels), case["threshold"]) == pytest.approx(case["avu"])


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("uncertainty", ["entropy", "mutual_information"])
def test_each_variant_follows_its_definition_and_has_a_gradient(variant, uncertainty):
    logits = (2 * torch.randn(3, 40, 4, dtype=torch.float64)).requires_grad_()
    labels, threshold = torch.randint(4, (40,)), 1.0 if uncertainty == "entropy" else 0.3
    loss = avuc_loss(logits, labels, threshold=threshold, variant=variant, uncertainty=uncertainty)
    assert loss.item() == pytest.approx(
        by_the_table(logits, labels, threshold, variant, uncertainty)
    )
    assert torch.autograd.grad(loss, logits)[0].abs().max() > 1e-5


def test_stop_gradient_differs_from_paper_in_the_gradient_alone():
    logits, labels = torch.randn(30, 4, requires_grad=True), torch.randint(4, (30,))
    paper, stopped = (avuc_loss(logits, labels, threshold=1.1, variant=v) for v in VARIANTS[:2])
    assert paper == stopped
    assert not torch.allclose(*(torch.autograd.grad(loss, logits)[0] for loss in (paper, stopped)))


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("row", [[200.0, 0.0], [0.0, -math.inf], [0.0, 0.0]])
@pytest.mark.parametrize("labels", [[0, 0], [1, 1], [0, 1], [-100, -100]])
def test_saturated_and_one_sided_batches_stay_finite(variant, row, labels):
    two_draws = [[row, row]] * 2
    for values, uncertainty in (
        ([row, row], "entropy"),
        (two_draws, "entropy"),
        (two_draws, "mutual_information"),
    ):
        logits = torch.tensor(values, requires_grad=True)
        loss = avuc_loss(
            logits, torch.tensor(labels), threshold=0.3, variant=variant, uncertainty=uncertainty
        )
        loss.backward()
        assert loss.isfinite()
        assert logits.grad.isfinite().all()


@given(st.integers(0, 2**31), st.sampled_from(VARIANTS))
def test_ignored_labels_order_and_example_axes_change_nothing(seed, variant):
    torch.manual_seed(seed)
    logits, labels = 2 * torch.randn(2, 3, 4, 5, 3).double(), torch.randint(-1, 3, (3, 4, 5))
    kept = (labels.flatten() >= 0).nonzero()[:, 0]
    kept = kept[torch.randperm(len(kept))]
    options = {"threshold": 0.8, "variant": variant}
    expected = avuc_loss(logits.flatten(1, 3)[:, kept], labels.flatten()[kept], **options)
    assert expected >= 0
    torch.testing.assert_close(avuc_loss(logits, labels, ignore_index=-1, **options), expected)


@given(st.integers(0, 2**31), st.sampled_from(VARIANTS[:2]), st.floats(0, 1.5), st.floats(0.1, 40))
def test_the_fused_path_equals_the_definition_to_second_order(seed, variant, threshold, deviation):
    torch.manual_seed(seed)
    logits = (deviation * torch.randn(20, 4).double()).requires_grad_()
    labels, results = torch.randint(-1, 4, (20,)), []

    def loss_of(given):
        return 3 * avuc_loss(given, labels, threshold=threshold, variant=variant, ignore_index=-1)

    for given_logits in (logits, logits[None]):  # A draw axis takes the plain path.
        loss = loss_of(given_logits)
        (first,) = torch.autograd.grad(loss, logits, retain_graph=True)
        (traced,) = torch.autograd.grad(loss, logits, create_graph=True)
        results.append((loss, first, torch.autograd.grad(traced.square().sum(), logits)))
    torch.testing.assert_close(*results)
    torch.testing.assert_close(torch.func.grad(loss_of)(logits), first)


def test_half_precision_logits_are_scored_in_float32():
    logits, labels = torch.randn(64, 10).bfloat16(), torch.randint(10, (64,))
    with torch.autocast("cpu", torch.bfloat16):
        loss = avuc_loss(logits, labels, threshold=2.0)
    assert loss == avuc_loss(logits.float(), labels, threshold=2.0)


@pytest.mark.parametrize("variant", VARIANTS)
def test_no_value_is_read_back_from_an_accelerator(variant):
    # Meta tensors have no values, so any synchronisation raises.
    logits = torch.empty(128, 10, device="meta", requires_grad=True)
    labels = torch.empty(128, dtype=torch.long, device="meta")
    avuc_loss(logits, labels, threshold=1.0, variant=variant).backward()
    assert logits.grad.shape == logits.shape


def test_added_to_cross_entropy_it_lowers_itself():
    x = torch.randn(300, 4)
    y = (x[:, 0] + 0.7 * torch.randn(300) > 0).long()
    final = []
    for beta in (0, 3):
        weight = torch.zeros(4, 2, requires_grad=True)
        optimizer = torch.optim.Adam([weight], 0.05)
        for _ in range(80):
            term = avuc_loss(x @ weight, y, threshold=0.4, variant="soft")
            optimizer.zero_grad()
            (cross_entropy(x @ weight, y) + beta * term).backward()
            optimizer.step()
        final.append(term.item())
    assert final[1] < 0.9 * final[0]


@pytest.mark.parametrize(
    ("logits", "labels", "options", "message"),
    [
        (torch.zeros(4, 3), torch.zeros(4, 1).long(), {}, r"\(4, 3\).*\(4, 1\)"),
        (torch.zeros(4, 3), torch.tensor([0, 1, 2, 3]), {}, r"0\.\.2.*found 3"),
        (torch.zeros(4, 3), torch.full((4,), 0.5), {}, "whole|integer"),
        (torch.full((1, 3), math.nan), torch.tensor([0]), {}, "NaN"),
        (torch.zeros(0, 3), torch.zeros(0).long(), {}, "empty"),
        (torch.zeros(1, 1), torch.tensor([0]), {}, "two classes"),
        (torch.zeros(1, 3), torch.tensor([0]), {"uncertainty": "mutual_information"}, "2 draws"),
        (torch.zeros(1, 3), torch.tensor([0]), {"variant": "hard"}, "one of paper"),
        (torch.zeros(1, 3), torch.tensor([0]), {"threshold": None}, "needs a threshold"),
    ],
)
def test_bad_input_names_its_cause(logits, labels, options, message):
    with pytest.raises(ValueError, match=message):
        avuc_loss(logits, labels, **{"threshold": 0.5} | options)


def test_errors_is_balanced_times_the_error_rate_and_moves_only_wrong_answers():
    logits, labels = (2 * torch.randn(60, 4)).requires_grad_(), torch.randint(4, (60,))
    wrong = logits.argmax(1) != labels
    losses = [avuc_loss(logits, labels, threshold=0.7, variant=v) for v in ("errors", "balanced")]
    ours, balanced = (torch.autograd.grad(loss, logits)[0] for loss in losses)
    torch.testing.assert_close(losses[0], wrong.float().mean() * losses[1])
    torch.testing.assert_close(ours, wrong.float().mean() * balanced * wrong[:, None])
