"""Files that each format version wrote. Most channels are zero, to keep them small."""

import itertools
import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from PIL import Image, PngImagePlugin
from sklearn.datasets import load_digits
from support import FIXTURES, write_folder
from torch import nn

from bayes_avu import load, predict, runs
from bayes_avu.workflow.pipeline import head
from bayes_avu.workflow.report.results import gather


def unpacked(version, folder):
    with tarfile.open(FIXTURES / f"format-{version}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


DECISIONS = json.loads((FIXTURES / "decisions.json").read_text())


@pytest.mark.parametrize("name", DECISIONS)
def test_a_stored_run_gives_the_logits_and_decisions_of_release_0_3(name, tmp_path):
    version, run = name.split("/")
    expected, model = DECISIONS[name], load(unpacked(version, tmp_path) / run)
    digits = (15 * load_digits().images[:12]).astype(np.uint8)
    images = np.concatenate([digits, 255 - digits[:2]])

    logits = predict(model, model.preprocessing(torch.tensor(images[:3, None]))).logits
    np.testing.assert_allclose(logits, expected["logits"], atol=1e-5, rtol=0)
    answers = model.decide(list(images))
    for column in ("label", "accept", "reason", "candidates"):
        assert getattr(answers, column).tolist() == expected[column]
    for column in ("confidence", "entropy", "mutual_information"):
        np.testing.assert_allclose(getattr(answers, column), expected[column], atol=1e-5, rtol=0)
    np.testing.assert_allclose(answers.novelty, expected["novelty"] or np.nan, atol=1e-3, rtol=1e-3)


@pytest.fixture
def stored(tmp_path):
    return unpacked(1, tmp_path)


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
    assert models["run"].deferral == runs.open(stored / "finished").methods["svi-avuc"].deferral


def test_a_run_is_reported_recalibrated_and_evaluated_again(stored):
    run = runs.open(stored / "finished")
    (results,) = gather([run.path])
    assert (len(results.clean), list(results.shifted)) == (20, [("fog", 3)])
    again = runs.train(from_=run, review_budget=0.5, out=stored / "again")
    assert again.methods["svi-avuc"].deferral.coverage == pytest.approx(0.5, abs=0.02)
    before = run.sets[0]["scores"]["svi-avuc"]
    after = runs.evaluate(run).sets[0]["scores"]["svi-avuc"]
    assert {name: after[name] for name in before} == pytest.approx(before, abs=1e-4)


def test_a_checkpoint_resumes_from_its_stored_recipe(stored):
    resumed = runs.train(stored / "interrupted" / "recipe.toml", out=stored / "interrupted")
    undisturbed = runs.open(stored / "finished")
    for name in ("nll", "kl", "avuc", "threshold", "val_nll"):
        assert resumed.history[-1][name] == pytest.approx(undisturbed.history[-1][name], rel=1e-3)


def test_the_old_command_resumes_its_run_with_the_old_defaults(stored):
    recipe = (stored / "interrupted" / "recipe.toml").read_text().replace("format_version = 1", "")
    (stored / "typed.toml").write_text(recipe.replace('method = "svi-avuc"', ""))
    run = runs.train(stored / "typed.toml", out=stored / "interrupted")
    assert run.settings["calibration.gate"] == 0
    assert run.model.deferral.novelty_limit is None
    assert (run.settings["method"], run.model.sampling.antithetic) == ("svi-avuc", False)


def test_a_recipe_has_the_defaults_of_the_format_that_it_names(tmp_path):
    keys = ("method", "calibration.gate", "prediction.antithetic", "prediction.views")
    expected = {
        1: ["svi-avuc", 0, False, False],
        2: ["svi-adaptive", 0.01, True, False],
        3: ["svi-adaptive", 0.01, True, None],
    }
    for version, values in expected.items():
        (tmp_path / "old.toml").write_text(f"format_version = {version}")
        assert [runs.settings(tmp_path / "old.toml")[key] for key in keys] == values


def test_a_model_takes_its_draws_from_its_run_and_can_be_given_a_gate(stored):
    old = runs.open(stored / "finished")
    assert (
        load(old.path / "model.safetensors").sampling.num_samples
        == old.settings["prediction.draws"]
    )
    new = runs.train(from_=old, set={"calibration.gate": 0.01}, out=stored / "new")
    torch.testing.assert_close(new.validation.logits, old.validation.logits, atol=1e-4, rtol=1e-4)
    assert new.model.deferral.novelty_limit is not None
    shutil.copy(new.path / "model.safetensors", old.path)
    with pytest.raises(ValueError, match="belongs to another run"):
        runs.evaluate(old)


@pytest.fixture
def second(tmp_path):
    return unpacked(2, tmp_path)


def test_format_2_models_decide_as_they_did(second):
    images = list((15 * load_digits().images[:4]).astype(np.uint8))
    for name, expected in json.loads((second / "expected.json").read_text()).items():
        answers = runs.open(second / name).model.decide(images)
        np.testing.assert_allclose(answers.probs, expected["probs"], atol=1e-4)
        np.testing.assert_allclose(answers.novelty, expected["novelty"], atol=1e-2)
        assert answers.accept.tolist() == expected["accept"]
        assert answers.candidates.tolist() == expected["candidates"]
    assert "20 reviewed cases, after" in repr(runs.open(second / "updated"))


@pytest.mark.filterwarnings("ignore::bayes_avu.errors.CalibrationWarning")
def test_format_2_runs_are_reported_monitored_and_resumed(second, photos):
    assert list(gather([second / "finished"])[0].shifted) == [("fog", 3)]
    assert "110 in all" in runs.monitor(second / "finished", photos).sentences[0]
    weights = json.dumps(str((second / "w.safetensors").resolve()))
    for file in (second / "interrupted" / name for name in ("run.json", "recipe.toml")):
        file.write_text(file.read_text().replace('"w.safetensors"', weights))
    resumed = runs.train(second / "interrupted" / "recipe.toml", out=second / "interrupted")
    undisturbed = runs.open(second / "finished").history[-1]
    assert resumed.history[-1]["nll"] == pytest.approx(undisturbed["nll"], rel=1e-3)


def test_options_that_are_not_given_come_from_the_run_and_others_may_not_differ(stored):
    before = runs.open(stored / "finished").settings
    assert runs.train(out=stored / "finished").settings == before
    assert runs.train(data="digits", epochs=3, out=stored / "finished").settings == before
    with pytest.raises(ValueError, match="epochs was 3 and is now 4"):
        runs.train(epochs=4, out=stored / "finished")


def test_a_format_1_model_opens_beside_a_record_that_was_rewritten_as_format_3(stored):
    before = load(stored / "finished").sampling
    record = json.loads((stored / "finished" / "run.json").read_text())
    record["recipe"] = runs.open(stored / "finished").recipe.model_dump() | {"format_version": 1}
    record |= {"format_version": 3, "run_id": None, "updates": [], "kept": []}
    (stored / "finished" / "run.json").write_text(json.dumps(record))
    assert runs.evaluate(stored / "finished").model.sampling == before
    assert before.num_samples == 2


def test_a_format_2_update_states_its_bound_nowhere(second):
    assert load(second / "updated").deferral.risk_bound is None
    assert runs.open(second / "updated").methods["svi-ts"].deferral.risk_bound is None
    assert load(second / "finished").deferral.risk_bound == pytest.approx(0.976, abs=1e-3)


@pytest.mark.filterwarnings("ignore::bayes_avu.errors.CalibrationWarning")
def test_a_run_without_its_cases_never_widens_its_rule_and_states_no_bound(
    second, tmp_path, monkeypatch
):
    monkeypatch.setitem(head._FROM_POSTERIOR, "training.epochs", 20)
    assert runs.open(second / "updated").risk_bound is None
    digits, old = load_digits(), runs.open(second / "finished")
    pictures = {f"{digits.target[i]}/{i}.png": digits.images[i] for i in range(60)}
    reviewed = write_folder(
        tmp_path / "reviewed", {n: (15 * p).astype(np.uint8) for n, p in pictures.items()}
    )
    new = runs.update(old, data=reviewed, out=tmp_path / "new", review_budget=0.01)
    assert new.model.calibration == old.model.calibration
    assert new.model.deferral.threshold <= old.model.deferral.threshold
    assert new.risk_bound is None


@pytest.fixture
def third(tmp_path, monkeypatch):
    monkeypatch.chdir(unpacked(3, tmp_path))
    for file in (*tmp_path.glob("*/*.json"), *tmp_path.glob("*/recipe.toml")):
        file.write_text(file.read_text().replace("ROOT", tmp_path.as_posix()))
    return json.loads((tmp_path / "expected.json").read_text())


def test_format_3_models_decide_as_they_did(third):
    for name, expected in third["runs"].items():
        answers = load(name).decide(sorted(Path("new").glob("*/*"))[:4])
        np.testing.assert_allclose(answers.probs, expected["probs"], atol=1e-4)
        np.testing.assert_allclose(answers.novelty, expected["novelty"], atol=1e-2)
        assert answers.reason.tolist() == expected["reason"]
    drawn = load("draws.safetensors", net=nn.Linear(2, 3))
    torch.testing.assert_close(predict(drawn, torch.eye(2)).logits, torch.tensor(third["draws"]))
    assert "Laplace" in repr(drawn.priors()["weight"])


@pytest.mark.filterwarnings("ignore::bayes_avu.errors.CalibrationWarning")
def test_format_3_runs_are_reported_monitored_updated_and_resumed(third):
    assert list(gather([Path("finished")])[0].shifted) == [("fog", 3)]
    assert "0 new images of 40, 40 in all" in runs.monitor("finished", "new").sentences[0]
    resumed = runs.train("interrupted/recipe.toml", out="interrupted").history[-1]
    assert resumed["nll"] == pytest.approx(runs.open("finished").history[-1]["nll"], rel=1e-3)
    assert len(runs.open("updated").answers.lines()) == 40
    with pytest.raises(ValueError, match="already learned from"):
        runs.update("updated", data="new", out="twice")
    assert runs.update("frozen", data="new", out="again").updates[-1]["reviewed"] == 40


def each_after_each(names):
    """A shortest sequence in which every name directly follows every name, itself included."""
    unused = {name: list(names) for name in names}
    stack, sequence = [names[0]], []
    while stack:  # An Euler circuit of the complete graph.
        if unused[stack[-1]]:
            stack.append(unused[stack[-1]].pop())
        else:
            sequence.append(stack.pop())
    return sequence


def one_pixel(_figure, file, **_):
    text = PngImagePlugin.PngInfo()
    text.add_text("Software", "bayes-avu")  # By this, the next call knows that it may replace it.
    Image.new("L", (1, 1)).save(file, "PNG", pnginfo=text)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("version", [1, 2, 3])
def test_every_command_works_after_every_other(version, tmp_path, monkeypatch):
    """Commands that write into the run come in every order. The others must leave it as it is."""
    monkeypatch.chdir(unpacked(version, tmp_path))
    # Pictures and a settled head would be most of the time, and no stored file depends on them.
    monkeypatch.setattr(Figure, "savefig", one_pixel)
    monkeypatch.setitem(head._FROM_POSTERIOR, "training.epochs", 5)
    run, digits = Path("finished"), load_digits()
    for file in (run / "run.json", run / "recipe.toml"):
        text = file.read_text().replace("ROOT/", "")
        file.write_text(
            text.replace('"w.safetensors"', json.dumps(str(tmp_path / "w.safetensors")))
        )
    pictures = (15 * digits.images).astype(np.uint8)
    new = write_folder(
        Path("fresh"), {f"{digits.target[i]}/{i}.png": pictures[i] for i in range(1700, 1724)}
    )
    before = load(run).decide(new)
    limits = itertools.count(100)
    writers = {
        # A harmless key changes each time, so that the record is written again.
        "train": lambda: runs.train(out=run, set={"evaluation.shift_limit": next(limits)}),
        "evaluate": lambda: runs.evaluate(run, corruptions="none"),
        "predict": lambda: runs.predict(run, new, out="decisions.csv"),
        "monitor": lambda: runs.monitor(run, new),
    }
    readers = {
        "report": lambda: runs.report(run, out="report.html"),
        "train --from": lambda: runs.train(from_=run, review_budget=0.5, out="from").model,
        "update": lambda: runs.update(run, data=new, out="next").model,
        "review": lambda: runs.review(new, run=run, out="labelling").close(),
    }

    def call(name, command):
        if version == 1 and name in ("monitor", "update"):
            with pytest.raises(ValueError, match="calibration.gate=0.01"):
                command()
        else:
            command()

    for name in each_after_each(list(writers)):
        call(name, writers[name])
    files = {path: path.read_bytes() for path in run.rglob("*.*")}
    for name, command in readers.items():
        call(name, command)
    assert {path: path.read_bytes() for path in run.rglob("*.*")} == files
    after = runs.open(run).model.decide(new)
    np.testing.assert_array_equal(after.probs, before.probs)
    assert after.reason.tolist() == before.reason.tolist()


def test_a_format_3_review_goes_on_with_its_answers_and_coins(third):
    with runs.review("new", out="job") as job:
        assert (job.progress().stage, job.progress().answered) == ("checking", third["answered"])
        assert [path.name for path in job.next(40)] == third["checks"]


@pytest.mark.parametrize("task", ["regression", "segmentation", "labels"])
def test_a_format_4_model_of_each_task_answers_as_it_did(task, tmp_path):
    expected = json.loads((unpacked(4, tmp_path) / "expected.json").read_text())[task]
    net = nn.Conv2d(1, 3, 1) if task == "segmentation" else nn.Linear(4, 2)
    model = load(tmp_path / f"{task}.safetensors", net=net)
    result = predict(model, torch.tensor(expected["x"]), calibration=model.calibration)
    np.testing.assert_allclose(getattr(result, expected["figure"]), expected["values"], atol=1e-5)
    assert model.kl().item() == pytest.approx(expected["kl"])


def test_a_format_4_recipe_keeps_its_settings(tmp_path):
    settings = runs.settings(unpacked(4, tmp_path) / "recipe.toml")
    assert settings["calibration.max_miss"] == {"defect": 0.02}
    assert (settings["avuc.variant"], settings["posterior.prior_scale"]) == ("errors", None)
