import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from support import cli

from bayes_avu import AdaptiveCalibration, corrupt, fit_deferral, load, predict, runs
from bayes_avu.deploy.adaptation import predict_adapted
from bayes_avu.errors import UnreadableImageError


@pytest.mark.parametrize("method", runs.METHODS)
def test_decide_gives_the_commands_table(all_runs, photos, tmp_path, method):
    parent = all_runs[runs.METHODS[method].trained_as]
    run = runs.train(from_=parent, method=method, candidates=0.9, out=tmp_path / "run")
    assert cli("predict", run.path, photos, "--out", tmp_path / "a.csv").exit_code == 0
    written = pd.read_csv(tmp_path / "a.csv", dtype={"label": str, "candidates": str})
    alone = shutil.copy(run.path / "model.safetensors", tmp_path / "alone.safetensors")
    answers = pd.DataFrame(load(alone).decide([photos / name for name in written.path]))
    assert [*answers, "checksum", "guess", "answer"] == list(written)
    for name in ("confidence", "entropy", "mutual_information", "novelty"):
        np.testing.assert_allclose(answers[name], written[name], atol=1e-4)
    for name in ("label", "decision", "reason", "candidates"):
        assert answers[name].tolist() == written[name].fillna("").str.removeprefix("'").tolist()
    assert {"", "unsure"} <= set(answers.reason)


def test_predict_takes_its_defaults_from_the_model_file(all_runs):
    run = runs.open(all_runs["svi"])
    model, (pixels, _) = load(run.path / "model.safetensors"), run.images("calibration")
    found = predict(model, model.preprocessing(pixels))
    torch.testing.assert_close(
        found.logits, run.validation[: len(pixels)].logits, atol=1e-4, rtol=0
    )


def test_images_may_come_in_any_form_and_size(all_runs, photos, tmp_path):
    model, large = load(all_runs["svi"]), Image.open(photos / "c0/000.png").resize((40, 23))
    large.save(tmp_path / "large.png")
    forms = [tmp_path / "large.png", str(tmp_path / "large.png"), large, np.array(large)]
    answers = model.decide([*forms, photos / "c1/001.png", np.zeros((5, 9), np.uint8)])
    np.testing.assert_allclose(answers.probs[:4], answers.probs[[0] * 4], atol=1e-6)
    assert answers.reason[-1] == "unfamiliar"
    assert len(model.decide([])) == 0
    (tmp_path / "cut.png").write_bytes((tmp_path / "large.png").read_bytes()[:60])
    with pytest.raises(UnreadableImageError, match="cut.png"):
        model.decide([large, tmp_path / "cut.png"])


@pytest.mark.parametrize("method", ["svi", "dropout"])
def test_each_thread_gets_the_single_threaded_answer(all_runs, photos, method):
    jobs = [(sorted(photos.glob("*/*"))[i : 3 * i + 1], 2 + i % 2) for i in range(12)]
    alone, shared = load(all_runs[method]), load(all_runs[method])
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda job: shared.decide(job[0], num_samples=job[1]), jobs))
    for (paths, draws), answers in zip(jobs, found, strict=True):
        np.testing.assert_allclose(
            answers.probs, alone.decide(paths, num_samples=draws).probs, atol=1e-5
        )


@pytest.mark.parametrize("method", ["vanilla", "svi"])
def test_adapting_mends_a_shift_and_leaves_clean_and_tiny_batches_alone(all_runs, method):
    run = runs.open(all_runs[method])
    model, (pixels, labels) = run.model, run.images("test")

    def accuracy(images, adapt):
        return (model.decide(images, adapt=adapt).probs.argmax(1) == labels.numpy()).mean()

    tinted = (pixels + torch.tensor([25, 0, 0])[:, None, None]).clamp(0, 255).byte()
    assert accuracy(tinted, True) > accuracy(tinted, False) + 0.1
    for batch in (pixels[labels == 1], corrupt(pixels[:3], "fog", 5)):
        np.testing.assert_array_equal(
            model.decide(batch, adapt=True).probs, model.decide(batch).probs
        )


def test_an_adapted_batch_is_tempered_by_the_novelty_left_but_accepted_by_that_of_its_inputs(
    all_runs,
):
    run = runs.open(all_runs["vanilla"])
    model, (pixels, _) = run.model, run.images("test")
    tinted = (pixels + torch.tensor([70, 50, 50])[:, None, None]).clamp(0, 255).byte()
    x = model.preprocessing(tinted)
    plain, (adapted, cautious) = (
        predict(model, x),
        predict_adapted(model, x, model.class_moments, model.validation),
    )
    assert torch.equal(adapted.novelty, plain.novelty)
    assert adapted.layer_novelty.mean() < plain.layer_novelty.mean() / 2

    layers = plain.layer_novelty.shape[1]
    steep = {"centre": (0.0,) * layers, "slopes": (0.5 / layers,) * layers}
    model.calibration = AdaptiveCalibration(1.0, 0.5, **steep)
    model.deferral = replace(model.deferral, novelty_limit=None)
    bold, careful = (model.deferral.accept(model.calibration.apply(p)) for p in (adapted, cautious))
    assert bold.sum() > careful.sum()
    assert (
        model.decide(tinted, adapt=True, drifted=False).accept.tolist() == (bold & careful).tolist()
    )


@pytest.mark.parametrize("options", [{}, {"sequential": True}])
def test_a_drifted_batch_gets_the_cautious_threshold_and_the_same_figures(all_runs, options):
    run = runs.open(all_runs["svi"])
    model, (pixels, _) = run.model, run.images("test")
    model.deferral = fit_deferral(model.validation, review_budget=0.1, gate=0, cautious=0.5)
    noisy = corrupt(pixels, "gaussian_noise", 5)
    judged, usual = model.decide(noisy, **options), model.decide(noisy, drifted=False, **options)
    assert judged.drifted.all()
    np.testing.assert_array_equal(judged.probs, usual.probs)
    cautious = usual.accept & (usual.entropy <= model.deferral.cautious.threshold)
    assert 0 < cautious.sum() < usual.accept.sum()
    assert judged.accept.tolist() == cautious.tolist()
    assert (judged.reason == "drifted").tolist() == (usual.accept & ~cautious).tolist()
    assert not model.decide(pixels, **options).drifted.any()

    one = noisy[(judged.reason == "drifted").argmax()]
    assert model.decide(one, **options).accept[0]
    assert model.decide(one, drifted=True, **options).reason[0] == "drifted"
    with pytest.raises(ValueError, match="monitor.alarmed"):
        model.decide(one, drifted="no")
