"""Files that format version 1 wrote. Most channels are zero, to keep them small."""

import json
import tarfile

import pytest
import torch
from support import CPU, FIXTURES
from torch import nn

from bayes_avu import load, predict
from bayes_avu.workflow.config.recipe_files import read_recipe
from bayes_avu.workflow.evaluation.job import evaluate, read_evaluation
from bayes_avu.workflow.report.results import gather
from bayes_avu.workflow.store.run_folder import RunFolder
from bayes_avu.workflow.training.job import train
from bayes_avu.workflow.training.reuse import reuse


@pytest.fixture
def stored(tmp_path):
    with tarfile.open(FIXTURES / "format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def test_models_give_the_answers_that_they_gave(stored):
    expected = json.loads((stored / "expected.json").read_text())
    models = {
        name: load(stored / f"{name}.safetensors", net=nn.Linear(2, 3))
        for name in ("moped", "ensemble")
    }
    models["run"] = load(stored / "finished" / "model.safetensors")
    for name, model in models.items():
        x = torch.linspace(-1, 1, 128).view(2, 1, 8, 8) if name == "run" else torch.eye(2)
        logits = predict(model, x, num_samples=2).logits
        torch.testing.assert_close(logits, torch.tensor(expected[name]), atol=1e-4, rtol=1e-4)
    assert models["moped"].kl().item() == pytest.approx(expected["kl"], rel=1e-5)
    assert (
        models["run"].deferral
        == RunFolder(stored / "finished").read_record().fitted["svi-avuc"].deferral
    )


def test_a_run_is_reported_recalibrated_and_evaluated_again(stored):
    folder = RunFolder(stored / "finished")
    (results,) = gather([folder.path])
    assert (len(results.clean), list(results.shifted)) == (20, [("fog", 3)])
    again = reuse([folder.path], {"calibration.review_budget": 0.5}, stored / "again", CPU)
    assert again.fitted["svi-avuc"].deferral.coverage == pytest.approx(0.5, abs=0.02)
    before = read_evaluation(folder)["sets"][0]["scores"]["svi-avuc"]
    evaluate(folder.path, CPU)
    after = read_evaluation(folder)["sets"][0]["scores"]["svi-avuc"]
    assert {name: after[name] for name in before} == pytest.approx(before, abs=1e-4)


def test_a_checkpoint_resumes_from_its_stored_recipe(stored):
    record = train(
        read_recipe(str(stored / "interrupted" / "recipe.toml")), stored / "interrupted", CPU
    )
    undisturbed = RunFolder(stored / "finished").read_record()
    for name in ("nll", "kl", "avuc", "threshold", "val_nll"):
        assert record.history[-1][name] == pytest.approx(undisturbed.history[-1][name], rel=1e-3)
