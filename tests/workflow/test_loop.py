"""The loop on a frozen backbone: train, decide, alarm, review, update."""

import csv
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from support import FROZEN, cli, write_folder

from bayes_avu import DriftMonitor, metrics, runs
from bayes_avu.workflow.training import frozen

pytestmark = pytest.mark.filterwarnings("ignore::bayes_avu.errors.CalibrationWarning")


@pytest.fixture(scope="module")
def later(tmp_path_factory):
    """Two folders of the same classes, tinted and noisier, whose files have the same names."""
    random, folders = np.random.default_rng(1), []
    for _ in range(2):
        colours = [150, 90, 110] + 30 * np.eye(3)[np.arange(90) % 3] + random.normal(0, 7, (90, 3))
        pixels = (colours[:, None, None] + random.normal(0, 40, (90, 8, 8, 3))).clip(0, 255)
        pictures = {f"c{i % 3}/{i}.png": own.astype(np.uint8) for i, own in enumerate(pixels)}
        folders.append(write_folder(tmp_path_factory.mktemp("later"), pictures))
    return folders


@pytest.fixture
def run(frozen_run, tmp_path):
    return shutil.copytree(frozen_run, tmp_path / "run")


def accuracy(answers):
    return np.mean(
        [path.startswith(label) for path, label in zip(answers.path, answers.label, strict=True)]
    )


def corrected(table, rows):
    with table.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(row | {"label": row["path"][:2]} for row in rows)
    return table


def predicted(run, images, out):
    result = cli("predict", run, images, "--out", out)
    with out.open() as file:
        return list(csv.DictReader(file)), result.stderr


def test_every_photo_trains_and_calibrates_and_only_the_head_learns(frozen_run, backbone):
    model, (_, labels) = frozen_run.model, frozen_run.images("train")
    assert torch.equal(frozen_run.validation.labels, labels)
    assert model.deferral.examples == len(labels) == 81
    assert metrics.accuracy(frozen_run.validation) > 0.6
    assert model.bayesian_names == ["linear.weight", "linear.bias"]
    assert torch.equal(model.net.conv1.weight, load_file(backbone)["conv1.weight"])
    scales = model.scales()["linear.weight"].mean(0)
    assert scales[0] < 0.5 * model.prior_scale < 0.8 * model.prior_scale < scales[-1]
    assert "Cross-fitting" in repr(frozen_run)


def test_held_out_answers_never_saw_their_own_label(photos, backbone, tmp_path):
    names = np.random.default_rng(0).permutation(sorted(map(str, photos.glob("*/*"))))
    (tmp_path / "t.csv").write_text(
        "path,label\n" + "\n".join(f"{n},{i % 3}" for i, n in enumerate(names))
    )
    keys = FROZEN | {"posterior.kl_weight": 0.0, "training.learning_rate": 2.0}
    run = runs.train(
        "photos", data=tmp_path / "t.csv", pretrained=backbone, out=tmp_path / "run", set=keys
    )
    pixels, labels = run.images("train")
    assert (run.model.decide(pixels).probs.argmax(1) == labels.numpy()).mean() > 0.6
    assert metrics.accuracy(run.validation) < 0.5


def test_an_interrupted_run_keeps_its_features(frozen_run, photos, backbone, tmp_path, monkeypatch):
    options = {"data": photos, "pretrained": backbone, "out": tmp_path, "set": FROZEN}
    with monkeypatch.context() as patch:
        patch.delattr(frozen, "cross_fit")
        with pytest.raises(NameError):
            runs.train("photos", **options)
    monkeypatch.delattr(frozen, "survey_images")
    assert runs.train("photos", **options).model.run_id == frozen_run.model.run_id


def test_the_heads_posterior_is_that_of_nuts(script, frozen_run):
    from head_against_nuts import head_features, nuts

    model, (pixels, labels) = frozen_run.model, frozen_run.images("train")
    x = head_features(model, pixels)
    samples = nuts(x, labels, model, draws=100, chains=1)[0]
    mean, scale = (
        torch.column_stack(list(own.values())).detach() for own in (model.means(), model.scales())
    )
    assert ((samples.mean(0) - mean).abs() / samples.std(0)).mean() < 0.25
    assert (scale / samples.std(0)).median() == pytest.approx(1, abs=0.15)
    # A softmax leaves the sum over classes free, so only differences between classes narrow.
    narrowed = (samples[:, 0, 0] - samples[:, 1, 0]).std()
    assert narrowed < 0.7 * 2**0.5 * model.prior_scale
    assert scale[:2, 0].norm() == pytest.approx(narrowed, rel=0.5)


def test_the_alarm_keeps_its_state_and_counts_no_image_twice(run, later, photos, tmp_path):
    pixels, _ = runs.open(run).images("test")
    usual = write_folder(
        tmp_path / "usual",
        {f"{i}.png": own.permute(1, 2, 0).numpy() for i, own in enumerate(pixels)},
    )
    assert cli("monitor", run, usual).exit_code == 0
    assert "0 new images of 9, 9 in all" in cli("monitor", run, usual).stdout
    result = cli("monitor", run, later[0])
    answers = runs.open(run).model.decide(later[0])
    assert result.exit_code == 3
    assert answers.path[answers.novelty.argmax()] in result.stdout.splitlines()[2]
    with Image.open(run / "monitor.png") as plot:
        assert plot.width > 500
    assert cli("monitor", run, usual).exit_code == 3
    assert cli("monitor", run, usual, "--reset").exit_code == 0


def test_reviewed_cases_bound_the_real_risk(run, photos, tmp_path):
    rows, warnings = predicted(run, photos, tmp_path / "a.csv")
    assert "drifted" not in warnings
    accepted = [row for row in rows if row["decision"] == "accept"]
    errors = sum(row["label"] != row["path"][:2] for row in accepted)
    found = runs.monitor(run, photos, reviewed=corrected(tmp_path / "a.csv", rows))
    assert found.sentences[1].startswith(f"{errors} of {len(accepted)} reviewed")
    assert not found.alarm
    (tmp_path / "b.csv").write_text("path,label\n" + "\n".join(f"{row['path']},c0" for row in rows))
    assert runs.monitor(run, photos, reviewed=tmp_path / "b.csv").alarm


def test_an_update_wins_back_the_new_domain_and_leaves_the_run_alone(run, later, photos, tmp_path):
    predicted(run, later[1], tmp_path / "other.csv")
    rows, warnings = predicted(run, later[0], tmp_path / "a.csv")
    assert "drifted" in warnings
    files = {path: path.read_bytes() for path in run.iterdir()}
    table, old = corrected(tmp_path / "a.csv", rows), runs.open(run).model
    result = cli("update", run, "--data", table, "--out", tmp_path / "new", "--review-budget", 0.2)
    assert "90 reviewed cases, after" in result.stdout
    assert {path: path.read_bytes() for path in run.iterdir()} == files

    new = runs.open(tmp_path / "new").model
    before, after = old.decide(later[1]), new.decide(later[1])
    assert before.accept.mean() < 0.1 < 0.6 < after.accept.mean()
    assert accuracy(after) > accuracy(before) + 0.1
    assert accuracy(new.decide(photos)) > 0.6
    assert not DriftMonitor(new.validation).update(after)
    assert not DriftMonitor(new.validation).update(new.decide(photos))
    torch.testing.assert_close(new.priors()["linear.weight"].mean, old.net.linear.weight)

    from_folders = runs.update(run, data=later[0], out=tmp_path / "folders", review_budget=0.2)
    assert from_folders.model.run_id == new.run_id
    runs.evaluate(from_folders, shifted=later[1], corruptions="none")
    assert "Updated on" in runs.report(from_folders).path.read_text(encoding="utf-8")


def test_unchecked_rows_teach_no_label(run, photos, tmp_path):
    rows, _ = predicted(run, photos, tmp_path / "a.csv")
    checked = sum(row["decision"] == "defer" or row["label"] != row["path"][:2] for row in rows)
    new = runs.update(run, data=corrected(tmp_path / "a.csv", rows), out=tmp_path / "new")
    assert new.model.deferral.examples == checked < len(rows)
    assert "--all-reviewed" in repr(new)


def test_a_fully_bayesian_network_updates_its_head_without_the_old_images(photos, later, tmp_path):
    keys = {"data.size": 8, "prediction.draws": 3, "calibration.review_budget": 0.2}
    data = shutil.copytree(photos, tmp_path / "data")
    run = runs.train(
        data=data, model="resnet8", method="svi-adaptive", out=tmp_path / "run", set=keys, epochs=8
    )
    shutil.rmtree(data)
    new = runs.update(run, data=later[0], out=tmp_path / "new").model
    assert torch.equal(new.net.conv1.weight, run.model.net.conv1.weight)
    assert not torch.equal(new.net.linear.weight, run.model.net.linear.weight)
    assert new.decide(later[1]).accept.mean() > 0.5


def test_what_cannot_be_updated_is_named(run, all_runs, later, tmp_path):
    shutil.copytree(later[0] / "c0", tmp_path / "data" / "bird")
    for parent, message in ((run, "lacks: bird"), (all_runs["vanilla"], "vanilla run has none")):
        with pytest.raises(ValueError, match=message):
            runs.update(parent, data=tmp_path / "data", out=tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_another_rule_keeps_an_adaptive_temperature_without_the_images(photos, backbone, tmp_path):
    data, keys = shutil.copytree(photos, tmp_path / "data"), FROZEN | {"training.epochs": 20}
    run = runs.train(
        "photos",
        data=data,
        pretrained=backbone,
        method="svi-adaptive",
        out=tmp_path / "a",
        set=keys,
    )
    shutil.rmtree(data)
    other = runs.train(from_=run, review_budget=0.5, out=tmp_path / "b").model
    assert other.calibration == run.model.calibration
    assert other.deferral.coverage == pytest.approx(0.5, abs=0.02)
