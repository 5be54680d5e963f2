"""The loop on a frozen backbone: train, decide, alarm, review, update."""

import csv
import hashlib
import shutil
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from support import FROZEN, cli, write_folder

from bayes_avu import DriftMonitor, metrics, predict, runs
from bayes_avu.errors import DataWarning
from bayes_avu.workflow import decision_table
from bayes_avu.workflow.pipeline import head, refit
from bayes_avu.workflow.store.answers import AnswerLog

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


def corrected(table, rows, column="answer"):
    with table.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(row | {column: row["path"][:2]} for row in rows)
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


def test_a_file_that_is_overwritten_during_predict_keeps_the_checksum_that_was_judged(
    run, later, tmp_path, monkeypatch
):
    images = shutil.copytree(later[0], tmp_path / "images")
    first, second = sorted(images.glob("c0/*"))[:2]
    judged = hashlib.sha256(first.read_bytes()).hexdigest()[:16]
    decide_files = decision_table.decide_files

    def with_a_camera_at_work(*args, **kwargs):
        yield from decide_files(*args, **kwargs)
        shutil.copy(second, first)

    monkeypatch.setattr(decision_table, "decide_files", with_a_camera_at_work)
    rows, _ = predicted(run, images, tmp_path / "decisions.csv")
    assert first.read_bytes() == second.read_bytes()
    assert rows[0]["checksum"].lstrip("'") == judged


def test_the_heads_posterior_is_that_of_nuts(script, frozen_run):
    from head_against_nuts import head_features, new_head, run_nuts

    model, (pixels, labels) = frozen_run.model, frozen_run.images("train")
    train = head_features(model, pixels), labels
    exact = new_head(train, model.kl_weight, model.prior_scale)
    drawn = run_nuts(exact, train, 60, chains=1).get_samples()
    samples = torch.cat([drawn["weight"], drawn["bias"][..., None]], -1)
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


@pytest.fixture(scope="module")
def usual(tmp_path_factory):
    """New photos, like those that trained the run."""
    random = np.random.default_rng(2)
    colours = 110 + 30 * np.eye(3)[np.arange(90) % 3] + random.normal(0, 14, (90, 3))
    pixels = (colours[:, None, None] + random.normal(0, 20, (90, 8, 8, 3))).clip(0, 255)
    pictures = {f"c{i % 3}/{i}.png": own.astype(np.uint8) for i, own in enumerate(pixels)}
    return write_folder(tmp_path_factory.mktemp("usual"), pictures)


def test_reviewed_cases_bound_the_real_risk_and_their_alarm_stays(run, usual, later, tmp_path):
    rows, said = predicted(run, usual, tmp_path / "a.csv")
    assert "drifted" not in said
    accepted = [row for row in rows if row["decision"] == "accept"]
    errors = sum(row["label"] != row["path"][:2] for row in accepted)
    (elsewhere := tmp_path / "next week").mkdir()
    shutil.copy(usual / "c0" / "0.png", elsewhere)
    found = runs.monitor(run, elsewhere, reviewed=corrected(tmp_path / "a.csv", rows))
    assert found.sentences[1].startswith(f"{errors} of {len(accepted)} reviewed")
    assert not found.alarm
    (tmp_path / "b.csv").write_text("path,label\n" + "\n".join(f"{row['path']},c0" for row in rows))
    assert runs.monitor(run, usual, reviewed=tmp_path / "b.csv").risk_exceeded
    assert runs.monitor(run, usual).alarm
    assert not runs.monitor(run, usual, reset=True).alarm


def test_only_answered_and_unlearned_rows_bound_the_risk(run, usual, photos, tmp_path):
    rows, _ = predicted(run, usual, table := tmp_path / "a.csv")
    with pytest.raises(ValueError, match="shows an answer or a changed label"):
        runs.monitor(run, usual, reviewed=table)
    with pytest.warns(DataWarning, match="count in no bound"):
        assert runs.monitor(run, usual, reviewed=table, all_reviewed=True).reviewed.cases == 0
    corrected(table, rows, "label")
    assert runs.monitor(run, usual, reviewed=table).reviewed.cases == 0
    accepted = sum(row["decision"] == "accept" for row in rows)
    assert runs.monitor(run, usual, reviewed=table, all_reviewed=True).reviewed.cases == accepted
    assert runs.monitor(run, usual, reviewed=photos, reset=True).reviewed.left_out == 81


@pytest.mark.parametrize("noise", [0, 1])
def test_a_stuck_camera_is_an_alarm_and_a_folder_sent_again_is_none(run, usual, tmp_path, noise):
    for _ in range(2):
        assert not runs.monitor(
            run, shutil.copytree(usual, tmp_path / "again", dirs_exist_ok=True)
        ).alarm
    frames = np.stack([np.asarray(Image.open(usual / "c0" / "0.png"))] * 20)
    for number, frame in enumerate(frames):
        frame.flat[number] ^= noise
    found = runs.monitor(
        run, write_folder(tmp_path / "stuck", {f"{i}.png": f for i, f in enumerate(frames)})
    )
    assert (found.alarm, "identical" in found.sentences[0]) == (True, True)


def test_predict_keeps_a_file_that_may_hold_corrections(run, usual, later, tmp_path):
    runs.predict(run, later[0], out=(table := tmp_path / "a.csv"))
    done = runs.predict(run, usual, out=table)
    assert (done.backup, done.risk_bound) == (None, runs.open(run).risk_bound)
    assert f"at most {done.risk_bound:.1%}" in repr(done)
    edited = corrected(table, predicted(run, usual, table)[0]).read_bytes()
    assert runs.predict(run, usual, out=table).backup.read_bytes() == edited


def test_an_update_wins_back_the_new_domain_and_leaves_the_run_alone(run, later, photos, tmp_path):
    predicted(run, later[1], tmp_path / "other.csv")
    rows, said = predicted(run, later[0], tmp_path / "a.csv")
    assert "drifted" in said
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
    assert "does not cover" in result.stdout
    assert new.deferral.examples > old.deferral.examples

    from_folders = runs.update(run, data=later[0], out=tmp_path / "folders", review_budget=0.2)
    assert from_folders.model.run_id == new.run_id
    runs.evaluate(from_folders, shifted=later[1], corruptions="none")
    assert "Updated on" in runs.report(from_folders).path.read_text(encoding="utf-8")


def test_only_what_a_person_answered_is_learned_and_logged(run, usual, tmp_path):
    rows, _ = predicted(run, usual, table := tmp_path / "a.csv")
    for row in rows[::4]:
        row["answer"] = f" {row['path'][:2].upper()} "
    with table.open("w", newline="") as file:
        csv.writer(file, delimiter=";").writerows([rows[0], *(row.values() for row in rows)])
    new = runs.update(run, data=table, out=tmp_path / "new")
    assert (new.updates[-1]["reviewed"], new.updates[-1]["at_random"]) == (23, 0)
    assert new.model.deferral.examples == runs.open(run).model.deferral.examples
    assert "--all-reviewed" in repr(new)
    logged = {line.image: line for line in AnswerLog(new.path / "answers.sqlite").lines()}
    assert {image: (line.label, line.chosen) for image, line in logged.items()} == {
        row["checksum"].lstrip("'"): (
            row["path"][:2],
            "hand" if row["decision"] == "accept" else "deferred",
        )
        for row in rows[::4]
    }
    with pytest.raises(ValueError, match="23 that the run has already learned from"):
        runs.update(new, data=table, out=tmp_path / "twice")


def test_corrected_labels_still_teach_and_a_whole_period_counts_in_the_bound(run, usual, tmp_path):
    rows, _ = predicted(run, usual, tmp_path / "a.csv")
    checked = sum(row["label"] != row["path"][:2] for row in rows)
    table = corrected(tmp_path / "a.csv", rows, "label")
    assert runs.update(run, data=table, out=tmp_path / "a").updates[-1]["reviewed"] == checked < 90
    whole = runs.update(run, data=table, out=tmp_path / "b", all_reviewed=True)
    assert whole.model.deferral.examples == 81 + 90
    with pytest.raises(ValueError, match="already learned from every image"):
        runs.evaluate(whole, shifted=usual, corruptions="none")


@pytest.mark.parametrize("without", [[], ["checksum", "guess"]], ids=["whole", "no checksums"])
def test_labels_never_go_on_another_days_photos(run, later, tmp_path, tmp_path_factory, without):
    monday = shutil.copytree(later[0], tmp_path / "monday")
    predicted(run, later[1], tmp_path / "tuesday.csv")
    rows, _ = predicted(run, monday, tmp_path / "a.csv")
    rows = [{name: cell for name, cell in row.items() if name not in without} for row in rows]
    table, options = corrected(tmp_path / "a.csv", rows), {"out": tmp_path / "new"}
    archive = monday.rename(tmp_path_factory.mktemp("elsewhere") / "archive")
    with pytest.raises(ValueError, match="lacks: .* --images"):
        runs.update(run, data=table, **options)
    assert runs.update(run, data=table, images=archive, **options).updates[-1]["reviewed"] == 90


def test_a_model_that_is_worse_on_the_held_out_cases_is_refused(run, usual, tmp_path):
    for label in range(3):
        shutil.copytree(usual / f"c{label}", tmp_path / "wrong" / f"c{(label + 1) % 3}")
    with pytest.raises(ValueError, match="is worse on the run's held-out cases"):
        runs.update(run, data=tmp_path / "wrong", out=tmp_path / "new")
    assert not (tmp_path / "new" / "run.json").exists()


def test_a_risk_that_was_asked_for_is_never_traded_away(frozen_run, later, tmp_path):
    assert "is not certified" in frozen_run.describe()
    strict = runs.train(from_=frozen_run, max_risk=0.01, out=tmp_path / "strict")
    assert (strict.model.deferral.coverage, strict.risk_bound) == (0, None)
    updated = runs.update(strict, data=later[0], out=tmp_path / "new")
    assert not updated.model.decide(later[1]).accept.any()
    assert "are still deferred" in updated.describe()


@pytest.fixture(scope="module")
def dark(tmp_path_factory):
    """Two folders of a fourth class."""
    random = np.random.default_rng(3)
    pixels = random.normal(60, 20, (2, 20, 8, 8, 3)).clip(0, 255).astype(np.uint8)
    pictures = ({f"dark/{i}.png": own for i, own in enumerate(half)} for half in pixels)
    return [write_folder(tmp_path_factory.mktemp("dark"), own) for own in pictures]


@pytest.mark.parametrize(("coverage", "admitted"), [(0.2, False), (0.4, True)])
def test_a_new_domain_stays_deferred_if_its_rule_would_accept_far_less(
    run, later, tmp_path, monkeypatch, coverage, admitted
):
    def trial(draft, held, method=None):
        if method is not None:
            return fit(draft, held, method)
        share = coverage if held.must_suit.any() else 0.6
        return SimpleNamespace(deferral=SimpleNamespace(coverage=share))

    fit = refit.Draft.fit
    monkeypatch.setattr(refit.Draft, "fit", trial)
    updated = runs.update(run, data=later[0], review_budget=0.2, out=tmp_path / "updated")
    assert ("still deferred" not in updated.describe()) == admitted
    assert (updated.model.decide(later[1]).accept.mean() > 0.5) == admitted


def test_an_update_adds_a_class_and_says_so(run, dark, usual, tmp_path):
    new = runs.update(run, data=dark[0], out=tmp_path / "new")
    assert "Added the class dark." in new.describe()
    assert new.model.class_names == ["c0", "c1", "c2", "dark"]
    assert accuracy(new.model.decide(dark[1])) > 0.9
    assert accuracy(new.model.decide(usual)) > accuracy(runs.open(run).model.decide(usual)) - 0.1


def test_no_bound_fails_in_a_short_life(script, tmp_path):
    from life_cycle import MAX_RISK, World, one_life

    with warnings.catch_warnings(action="ignore"):  # Of junk, and of files that were learned.
        life = list(one_life(World(tmp_path / "pool", 600, 1000), 1, tmp_path, weeks=3))
    assert sum(week["bound"] == MAX_RISK for week in life) >= 3
    # The real risk is itself measured, on about 700 accepted pictures.
    assert max(week["risk"] for week in life) < MAX_RISK + 0.025


def test_a_fully_bayesian_network_updates_its_head_without_the_old_images(
    photos, later, dark, tmp_path, monkeypatch
):
    monkeypatch.setitem(head._FROM_POSTERIOR, "training.epochs", 80)
    keys = {
        "data.size": 8,
        "data.folds": 2,
        "prediction.draws": 3,
        "calibration.review_budget": 0.2,
    }
    data = shutil.copytree(photos, tmp_path / "data")
    run = runs.train(
        data=data, model="resnet8", method="svi-adaptive", out=tmp_path / "run", set=keys, epochs=8
    )
    pixels = torch.cat([run.images(split)[0] for split in ("calibration", "deferral")])
    drawn = predict(model := run.model, model.preprocessing(pixels))
    torch.testing.assert_close(run.validation.logits, drawn.logits, atol=1e-3, rtol=1e-3)
    shutil.rmtree(data)
    grown = runs.update(run, data=dark[0], out=tmp_path / "grown").model
    assert accuracy(grown.decide(dark[1])) > 0.5
    new = runs.update(run, data=later[0], out=tmp_path / "new").model
    torch.testing.assert_close(new.priors()["linear.weight"].mean, model.net.linear.weight)
    assert torch.equal(new.net.conv1.weight, run.model.net.conv1.weight)
    assert not torch.equal(new.net.linear.weight, run.model.net.linear.weight)
    assert new.decide(later[1]).accept.mean() > 0.5


def test_what_cannot_be_updated_is_named(run, all_runs, later, tmp_path):
    (tmp_path / "data" / "c11").mkdir(parents=True)
    shutil.copy(later[0] / "c1" / "1.png", tmp_path / "data" / "c11")
    for parent, message in (
        (run, "Did you mean c1"),
        (all_runs["vanilla"], "vanilla run has none"),
    ):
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
