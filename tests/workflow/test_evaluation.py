import csv
import shutil
import warnings

import numpy as np
import pytest
import torch

from bayes_avu import load, metrics, predict, runs
from bayes_avu.workflow import evaluation as evaluation


@pytest.fixture
def run(all_runs, tmp_path):
    return shutil.copytree(all_runs["svi"], tmp_path / "run")


@pytest.fixture
def predicted_sizes(monkeypatch):
    sizes, original = [], evaluation.predict_pixels

    def counting(model, pixels, recipe):
        sizes.append(len(pixels))
        return original(model, pixels, recipe)

    monkeypatch.setattr(evaluation, "predict_pixels", counting)
    return sizes


def test_the_files_hold_what_the_library_computes(run, shapes):
    model, arrays = load(run / "model.safetensors"), dict(np.load(shapes))
    x = model.preprocessing(torch.tensor(arrays["x_test"]).permute(0, 3, 1, 2))
    calibration = runs.open(run).methods["svi-ts"].calibration
    prediction = calibration.apply(predict(model, (x, arrays["y_test"]), num_samples=3))
    clean, foreign, *shifted = runs.open(run).sets
    assert clean["scores"]["svi-ts"]["ece"] == pytest.approx(metrics.ece(prediction))
    assert clean["scores"]["svi-ts"]["avu"] == metrics.avu(prediction, calibration.threshold)
    assert [(s["set"], s["level"]) for s in shifted][1:3] == [("gaussian_noise", 5), ("fog", 1)]
    for entry in (foreign, *shifted):
        assert {"entropy_auroc", "mutual_information_aupr_out"} <= entry["scores"]["svi"].keys()
    with (run / "evaluation.csv").open() as file:
        tidy = {
            (r["method"], r["set"], r["level"], r["metric"]): r["value"]
            for r in csv.DictReader(file)
        }
    assert float(tidy["svi-ts", "fog", "5", "nll"]) == shifted[3]["scores"]["svi-ts"]["nll"]


def test_it_continues_where_it_stopped(run, predicted_sizes):
    before = runs.open(run).read_evaluation()
    (run / before["sets"][3]["outcomes"]).unlink()
    runs.evaluate(run, device="cpu")
    assert predicted_sizes == [90]
    assert runs.open(run).read_evaluation() == before


@pytest.mark.parametrize(
    ("overrides", "sizes"),
    [
        ({"evaluation.shift_limit": 20}, [20] * 4),
        ({"evaluation.limit": 30}, [30] * 6),
        ({"prediction.antithetic": False}, [90] * 6),
        ({"prediction.draws": 2}, [90] * 6),
        ({"evaluation.precision": "bf16"}, [90] * 6),
    ],
)
def test_other_settings_never_get_stale_results(run, predicted_sizes, overrides, sizes):
    runs.evaluate(run, set=overrides, device="cpu")
    assert predicted_sizes == sizes


def test_a_posthoc_run_reuses_its_parents_evaluation(run, tmp_path, predicted_sizes):
    runs.train(from_=[run], set={"method": "svi-ts"}, out=tmp_path / "child", device="cpu")
    runs.evaluate(tmp_path / "child", device="cpu")
    assert predicted_sizes == []
    assert runs.open(tmp_path / "child").sets == runs.open(run).sets


def test_reused_outcomes_are_judged_for_drift_by_their_new_run(run, tmp_path, predicted_sizes):
    def flags(path):
        evaluated = runs.evaluate(path)
        return [evaluated.outcomes(entry)["svi"].drifted for entry in evaluated.sets]

    runs.train(
        from_=[run], set={"calibration.cautious": 1}, out=tmp_path / "careless", device="cpu"
    )
    assert flags(tmp_path / "careless") == [None] * 6
    cautious = {"calibration.cautious": runs.open(run).recipe.calibration.cautious}
    runs.train(from_=[tmp_path / "careless"], set=cautious, out=tmp_path / "cautious", device="cpu")
    restored = flags(tmp_path / "cautious")
    assert predicted_sizes == []
    assert any(drifted.any() for drifted in restored)
    assert all(map(torch.equal, restored, flags(run)))


def test_published_corruptions_are_used_and_named(run, tmp_path, shapes):
    arrays = dict(np.load(shapes))
    np.save(tmp_path / "fog.npy", np.concatenate([arrays["x_test"]] * 5))
    np.save(tmp_path / "labels.npy", np.concatenate([arrays["y_test"]] * 5))
    runs.evaluate(run, set={"evaluation.corrupted_data": str(tmp_path)}, device="cpu")
    results = runs.open(run).read_evaluation()
    assert results["corruptions"] == "published"
    assert (
        len({entry["scores"]["svi"]["nll"] for entry in results["sets"] if entry["kind"] != "ood"})
        == 1
    )


def test_published_arrays_are_framed_as_the_clean_images_and_need_the_runs_classes(
    tiny, shapes, tmp_path
):
    keys = {
        "data__size": 72,
        "data__train_limit": 8,
        "data__validation": 0.02,
        "training__epochs": 0,
    }
    with warnings.catch_warnings(action="ignore"):  # So few images calibrate nothing.
        runs.train(
            set=tiny(method="vanilla", evaluation__limit=10, **keys),
            out=tmp_path / "run",
            device="cpu",
        )
    with np.load(shapes) as arrays:
        np.save(tmp_path / "fog.npy", np.tile(arrays["x_test"], (5, 1, 1, 1)))
        np.save(tmp_path / "labels.npy", labels := np.tile(arrays["y_test"], 5))
    run = runs.evaluate(tmp_path / "run", corrupted_data=tmp_path)
    assert torch.equal(*(run.outcomes(entry)["vanilla"].entropy for entry in run.sets[:2]))
    np.save(tmp_path / "labels.npy", labels // 2)
    with pytest.raises(ValueError, match="labels for 2 classes, and the run has 3"):
        runs.evaluate(run, corrupted_data=tmp_path)
