import csv
import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from bayes_avu import Prediction, load, runs
from bayes_avu._support import runtime
from bayes_avu._support.seeding import weights_digest
from bayes_avu.data import images as images_module
from bayes_avu.errors import CalibrationWarning
from bayes_avu.models import resnet8
from bayes_avu.workflow.config.methods import PAPER_METHODS
from bayes_avu.workflow.pipeline.finalize import fit_method
from bayes_avu.workflow.run import locked
from bayes_avu.workflow.store.cases import HeldOut
from bayes_avu.workflow.training import job


def weights(run):
    return weights_digest(load(run / "model.safetensors"))


def test_all_ten_methods_learn_from_six_runs(all_runs):
    records = [runs.open(run) for run in all_runs.values()]
    assert len({weights(run) for run in all_runs.values()}) == 6
    assert sorted(name for record in records for name in record.fitted) == sorted(PAPER_METHODS)
    for record in records:
        last, method = record.history[-1], PAPER_METHODS[record.recipe.method]
        assert last["val_accuracy"] > 0.6
        assert (last["kl"] > 0, last["avuc"] > 0) == (method.bayesian, method.avuc)
        for name, fitted in record.fitted.items():
            assert (fitted.calibration.temperature != 1) == bool(PAPER_METHODS[name].posthoc)


def test_a_run_records_how_it_was_made(all_runs):
    run = all_runs["svi-avuc"]
    record, splits = (
        json.loads((run / "run.json").read_text()),
        runs.open(run).read_membership().names,
    )
    assert record["versions"]["pyro-ppl"]
    assert (record["recipe"]["data"]["size"], record["recipe"]["seed"]) == (8, 0)
    assert [len(names) for names in splits.values()] == [252, 54, 54, 90]
    with (run / "history.csv").open() as file:
        history = list(csv.DictReader(file))
    assert [row["epoch"] for row in history] == ["1", "2", "3"]
    assert float(history[0]["avuc"]) == 0 < float(history[2]["threshold"])


@pytest.mark.filterwarnings("ignore:.*duplicates or near copies")
def test_test_data_changes_nothing_that_is_fitted(tiny, tmp_path, photos):
    fitted = []
    for test_class in ("c0", "c1"):
        data = tmp_path / test_class
        shutil.copytree(photos, data / "train")
        shutil.copytree(photos / test_class, data / "test" / "c2")
        recipe = tiny(
            method="svi-avuts", data__path=str(data), data__size=8, training__batch_size=8
        )
        fitted.append(
            (runs.train(set=recipe, out=data / "run", device="cpu").methods, weights(data / "run"))
        )
    assert fitted[0] == fitted[1]


def test_the_reference_inputs_are_augmented_like_the_training_batches(tiny, tmp_path):
    black_corners = {}
    for crop in (True, False):
        recipe = tiny(method="svi", augmentation__crop=crop, training__epochs=0)
        runs.train(set=recipe, out=tmp_path / str(crop), device="cpu")
        model = load(tmp_path / str(crop) / "model.safetensors")
        black = model.preprocessing(torch.zeros(1, 3, 8, 8, dtype=torch.uint8))
        is_black = torch.isclose(model.reference.inputs, black).all(1)
        black_corners[crop] = is_black[:, 0, 0].float().mean().item()
    # The corner is padding unless both shifts, each one of three, leave it in the image.
    assert black_corners == pytest.approx({True: 5 / 9, False: 0}, abs=0.1)


def test_a_warm_up_as_long_as_the_run_warns(tiny, tmp_path):
    with pytest.warns(UserWarning, match="AvUC term never applies"):
        runs.train(
            set=tiny(training__epochs=1, avuc__warmup_epochs=1), out=tmp_path / "run", device="cpu"
        )


def test_a_streamed_folder_gives_the_same_model(tiny, tmp_path, photos, monkeypatch):
    recipe = tiny(data__path=str(photos), data__size=8, training__batch_size=16, training__epochs=1)
    runs.train(set=recipe, out=tmp_path / "held", device="cpu")
    monkeypatch.setattr(images_module, "IN_MEMORY_BYTES", 0)
    runs.train(set=recipe, out=tmp_path / "streamed", device="cpu")
    assert weights(tmp_path / "held") == weights(tmp_path / "streamed")


def test_the_head_factor_scales_the_last_layers_step_alone(tiny, tmp_path):
    nets = []
    for epochs, factor in ((0, 1), (1, 1), (1, 5)):
        keys = {
            "training__epochs": epochs,
            "training__head_factor": factor,
            "training__batch_size": 999,
        }
        runs.train(set=tiny(**keys), out=tmp_path / str(len(nets)), device="cpu")
        nets.append(load(tmp_path / str(len(nets)) / "model.safetensors").net)
    start, plain, faster = nets
    assert torch.equal(plain.conv1.weight, faster.conv1.weight)
    moves = [net.linear.weight - start.linear.weight for net in (plain, faster)]
    torch.testing.assert_close(5 * moves[0], moves[1])


def test_frozen_batchnorm_keeps_the_pretrained_statistics(tiny, tmp_path):
    state = {name: tensor.contiguous() for name, tensor in resnet8(3).state_dict().items()}
    save_file(state, tmp_path / "weights.safetensors")
    keys = {
        "model__pretrained": str(tmp_path / "weights.safetensors"),
        "training__freeze_batchnorm": True,
    }
    with pytest.raises(ValueError, match="shared"):
        runs.settings(set=tiny(**keys))
    runs.train(set=tiny(**keys, prediction__batchnorm="shared"), out=tmp_path / "run", device="cpu")
    net = load(tmp_path / "run" / "model.safetensors").net
    assert torch.equal(net.bn1.running_var, state["bn1.running_var"])
    assert not torch.equal(net.bn1.weight, state["bn1.weight"])


def test_bf16_trains(tiny, tmp_path, all_runs):
    record = runs.train(set=tiny(training__precision="bf16"), out=tmp_path, device="cpu")
    assert record.history[-1]["val_accuracy"] > 0.6
    assert weights(tmp_path) != weights(all_runs["svi-avuc"])


def test_posthoc_methods_reuse_the_weights_and_the_stored_logits(all_runs, tmp_path, monkeypatch):
    monkeypatch.delattr(job, "Backbone")
    runs.train(from_=[all_runs["svi"]], set={"method": "svi-avuts"}, out=tmp_path, device="cpu")
    expected = runs.open(all_runs["svi"]).methods["svi-avuts"]
    model = load(tmp_path / "model.safetensors")
    assert (model.calibration, model.deferral) == (expected.calibration, expected.deferral)
    assert weights(tmp_path) == weights(all_runs["svi"])


def test_vanilla_runs_join_into_an_ensemble(all_runs, tiny, tmp_path):
    runs.train(set=tiny(method="vanilla", seed=1), out=tmp_path / "second", device="cpu")
    runs.train(
        from_=[all_runs["vanilla"], tmp_path / "second"], out=tmp_path / "both", device="cpu"
    )
    assert len(load(tmp_path / "both" / "model.safetensors").members) == 2
    assert runs.open(tmp_path / "both").validation.mutual_information.max() > 0


@pytest.mark.parametrize(
    ("overrides", "message"),
    [({"method": "svi-avuc"}, "cannot reuse a svi run"), ({"training.epochs": 9}, "epochs was 3")],
)
def test_reuse_refuses_what_needs_training(all_runs, tmp_path, overrides, message):
    with pytest.raises(ValueError, match=message):
        runs.train(from_=[all_runs["svi"]], set=overrides, out=tmp_path, device="cpu")


def test_nothing_is_overwritten_silently(all_runs, tiny, tmp_path, photos):
    run = shutil.copytree(all_runs["svi-avuc"], tmp_path / "run")
    model = (run / "model.safetensors").stat()
    runs.train(set=tiny(), out=run, device="cpu")
    with pytest.raises(ValueError, match="avuc.beta was 1.0 and is now 2"):
        runs.train(set=tiny(avuc__beta=2), out=run, device="cpu")
    with pytest.raises(ValueError, match="holds other files"):
        runs.train(set=tiny(), out=tmp_path, device="cpu")
    with locked(run), pytest.raises(ValueError, match="another process"):
        runs.train(set=tiny(), out=run, device="cpu")
    assert (run / "model.safetensors").stat().st_mtime_ns == model.st_mtime_ns

    data = shutil.copytree(photos, tmp_path / "data")
    recipe = tiny(data__path=str(data), data__size=8, training__epochs=0)
    runs.train(set=recipe, out=tmp_path / "other", device="cpu")
    (data / "c0" / "000.png").unlink()
    with pytest.raises(ValueError, match="are not those"):
        runs.train(set=recipe, out=tmp_path / "other", device="cpu")


def halves(answers):
    return HeldOut.split(answers[:54], answers[54:])


def test_validation_data_without_errors_still_gives_a_model(tiny, tmp_path, monkeypatch):
    def flawless(draft, *_):
        labels = torch.arange(108) % 3
        logits = torch.eye(3)[labels] * (1 + torch.rand(108, 1))
        answers = Prediction(logits, labels, novelty=torch.randn(108))
        draft.held = halves(answers)

    monkeypatch.setattr(job, "answer_validation", flawless)
    with pytest.warns(CalibrationWarning, match="contain no errors"):
        runs.train(set=tiny(method="temp-scaling", training__epochs=0), out=tmp_path, device="cpu")
    assert load(tmp_path / "model.safetensors").calibration.temperature == 1


def test_the_deferral_rule_comes_from_the_half_that_fitted_no_temperature(all_runs):
    record = runs.open(all_runs["svi"])
    logits = record.validation
    other = fit_method(halves(logits[:100]), "nll", record.recipe.calibration, [])
    assert other.calibration == record.fitted["svi-ts"].calibration
    assert (other.deferral.examples, record.fitted["svi-ts"].deferral.examples) == (46, 54)


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_workers_make_the_very_same_batches(tiny, all_runs, tmp_path, monkeypatch):
    monkeypatch.setattr(runtime, "workers_for", lambda _: 2)
    runs.train(set=tiny(), out=tmp_path, device="cpu")
    assert weights(tmp_path) == weights(all_runs["svi-avuc"])
