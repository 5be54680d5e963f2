import shutil
from dataclasses import replace
from html.parser import HTMLParser

import pytest
import torch
from support import calibrated

from bayes_avu import Calibration, Prediction, fit_deferral, metrics, runs
from bayes_avu.workflow.config.methods import PAPER_METHODS
from bayes_avu.workflow.report import results, verdict
from bayes_avu.workflow.report.page import write_report
from bayes_avu.workflow.report.results import NO_VERDICT, Check, MethodResults, Provenance, gather
from bayes_avu.workflow.run import Fitted


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.text, self.links = [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text.append(data.strip())


def test_one_self_contained_page_for_all_methods_keeps_class_names_as_text(all_runs, tmp_path):
    results = gather(list(all_runs.values()))
    sentences = write_report(results, tmp_path / "report.html").sentences
    page = Page(tmp_path / "report.html")
    assert [method.label for method in results] == list(PAPER_METHODS)
    assert {*PAPER_METHODS, *sentences[-2:], "<b>dög</b>"} <= set(page.text)
    assert f"{100 * metrics.ece(results[4].clean):.1f}" in page.text
    assert len(page.links) > 40
    assert all(link.startswith("data:image/png") for link in page.links)
    assert "generated, which only approximates" in " ".join(page.text)


def test_runs_of_one_method_are_told_apart_and_copies_are_not_repeated(all_runs, tmp_path):
    run = all_runs["dropout"]
    other = shutil.copytree(run, tmp_path / "fewer")
    assert [method.label for method in gather([run, other])] == ["dropout"]
    runs.evaluate(other, set={"evaluation.corruptions": []}, device="cpu")
    results = gather([run, other])
    assert [method.label for method in results] == ["dropout (dropout)", "dropout (fewer)"]
    assert "different data" in write_report(results, tmp_path / "report.html").sentences[0]


def test_a_low_ece_does_not_make_up_for_lost_accuracy():
    honest = calibrated(2000)
    sources = {
        "overconfident": 3 * honest.logits,
        "slightly-off": 1.6 * honest.logits,
        "guessing": 0.01 * calibrated(2000, seed=1).logits,
    }
    rows, origin = [], Provenance("", [], {})
    for label, logits in sources.items():
        outcomes = Prediction(logits, honest.labels).outcomes
        fitted = Fitted(Calibration(1, 1), fit_deferral(outcomes, review_budget=0.25), [])
        rows.append(MethodResults(label, origin, fitted, outcomes, {("fog", 1): outcomes}))
    assert min(rows, key=lambda row: row.scores["shift"]["ece"].value).label == "guessing"
    text = " ".join(verdict.sentences(rows).values())
    assert "Use slightly-off here" in text
    assert f"at {metrics.accuracy(honest):.1%} accuracy" in text
    assert "it accepted 1,500 of 2,000" in text


def test_intervals_surround_the_metrics_and_have_the_binomial_width():
    clean, ood = calibrated(2000).outcomes, calibrated(500, spread=2).outcomes
    found = results.score_estimates([clean, clean]) | {"error_auroc": results.error_auroc(clean)}
    for name, (value, low, high) in found.items():
        assert value == pytest.approx(getattr(metrics, name)(clean), abs=1e-5)
        assert low < value < high
    value, low, high = found["accuracy"]
    assert high - low == pytest.approx(2 * 1.96 * (value * (1 - value) / 2000) ** 0.5, rel=0.15)
    expected = metrics.detection_scores(clean, ood).auroc
    assert results.detection_auroc(clean, ood).value == pytest.approx(expected, abs=1e-5)


def test_small_data_gets_exact_intervals_and_no_false_winner():
    labels = torch.arange(60) % 3
    rows = []
    for label, sharpness in (("a", 5.0), ("b", 5.1)):
        outcomes = Prediction(
            torch.eye(3)[labels] * (sharpness + torch.randn(60, 1)), labels
        ).outcomes
        fitted = Fitted(Calibration(1, 1), fit_deferral(outcomes, review_budget=0.1), [])
        wrong = replace(outcomes, labels=labels.roll(1))
        results = MethodResults(
            label, Provenance("", [], {}), fitted, outcomes, natural_shifts={"night": wrong}
        )
        rows.append(results)
    assert rows[0].scores["clean"]["accuracy"] == pytest.approx((1, 0.025 ** (1 / 60), 1))
    text = " ".join(verdict.sentences(rows).values())
    assert "accepted 54 of 60, and 54 of those were wrong (100.0%). The bound was exceeded." in text
    assert "Use " not in text


@pytest.mark.parametrize(
    ("accepted", "errors", "wanted"),
    [
        (0, 0, results.NOTHING_ACCEPTED),
        (1, 0, results.UNCLEAR),
        (71, 0, results.UNCLEAR),  # 0.95 ** 71 is still above 2.5%.
        (72, 0, results.HELD),
        (1000, 49, results.UNCLEAR),
        (1000, 70, results.EXCEEDED),
    ],
)
def test_a_verdict_needs_counts_that_support_it(accepted, errors, wanted):
    assert (
        Check("set", calibrated(1000).outcomes, accepted, errors, 0.05, accepted).verdict == wanted
    )


def test_repeated_images_earn_no_verdict_and_an_unearned_bound_is_not_stated():
    outcomes = calibrated(200, spread=8).outcomes
    fitted = Fitted(Calibration(1, 1), fit_deferral(outcomes, review_budget=0.25), [])
    levels = {("fog", level): outcomes for level in range(1, 6)}
    results = MethodResults("a", Provenance("", [], {}), fitted, outcomes, levels)
    found = verdict.checks(results)
    assert found["corrupted"][0].risk == pytest.approx(found["clean"][0].risk)
    grouped = replace(outcomes, groups=torch.arange(200))[torch.arange(200).repeat(5)]
    assert results.check("", grouped).risk == pytest.approx(found["clean"][0].risk)
    results.fitted = replace(fitted, deferral=replace(fitted.deferral, risk_bound=None))
    assert verdict.checks(results)["clean"][0].verdict == NO_VERDICT
    assert "no bound" in verdict.on_bound(results)
