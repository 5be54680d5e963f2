import csv
import json
import os
import shutil
import signal
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import filelock
import numpy as np
import pytest
import torch
from PIL import Image
from support import TINY

from bayes_avu import runs
from bayes_avu.errors import SkippedImageWarning, UnreadableImageError
from bayes_avu.workflow.pipeline import head
from bayes_avu.workflow.pipeline.features import Backbone
from bayes_avu.workflow.store.answers import AnswerLog


def work(job, until="done", say=lambda path: path.parent.name):
    """Answers until the job is at that stage, and returns the paths that it asked for."""
    asked = []
    while (paths := job.next(20)) and job.progress().stage != until:
        job.answer({path: say(path) for path in paths})
        asked += paths
    return asked


def table(job):
    with (job.path / "labels.csv").open(encoding="utf-8-sig", newline="") as file:
        return {row["path"]: (row["label"], row["source"]) for row in csv.DictReader(file)}


def truth(job, picture):
    return job.classes.index(job.name(picture).split("/")[0])


def quietly(call):
    with warnings.catch_warnings(action="ignore"):  # So few answers certify no rule for the run.
        return call()


@pytest.fixture
def checking(review, tmp_path, _taught={}):  # noqa: B006
    """Opens a copy of one job, which is at its first spot check."""

    def resume(**options):
        if not _taught:
            with review(out=tmp_path / "taught") as job:
                work(job, "checking")
            _taught["folder"] = job.path
        shutil.copytree(_taught["folder"], tmp_path / "job")
        return review(**options)

    return resume


def test_from_no_labels_to_a_statement_a_table_and_a_run(review, colours, tmp_path):
    job, generator = review(), torch.get_rng_state()
    asked = work(job)
    assert torch.equal(torch.get_rng_state(), generator)
    statement = quietly(lambda: job.finish(copies=True))
    assert len(set(asked)) == len(asked) < 200
    assert str(statement) == (
        f"Done. You labelled {len(asked)} of 300. With 95% confidence, at most 10% of all the "
        "labels are wrong."
    )
    rows = table(job)
    assert len(rows) == 300
    assert {colours / path for path, row in rows.items() if row[1] == "person"} == set(asked)
    assert 0 < sum(not path.startswith(row[0]) for path, row in rows.items()) <= 30
    assert sum(count.by_model for count in statement.classes) == 300 - len(asked)
    assert json.loads((job.path / "statement.json").read_text())["max_wrong"] == 30
    copies = {path.relative_to(job.path / "classes") for path in job.path.rglob("*.png")}
    assert {path.as_posix() for path in copies} == {
        f"{label}/{'model-guesses/' * (source == 'model')}{path}"
        for path, (label, source) in rows.items()
    }

    model = runs.open(job.path).model
    assert model.class_names == job.classes
    assert len(model.decide(asked[:3])) == 3
    following = review(run=job.path, out=tmp_path / "next")
    assert following.classes == job.classes
    following.next()
    assert all(question.suggestion is not None for question in following.questions(20))
    assert np.mean([q.suggestion == truth(job, q.picture) for q in following.questions(20)]) > 0.6


def test_checks_are_blind_and_logged_with_their_chance(checking):
    job = checking()
    assert {label.source for label in job.labels()} <= {"person", "model"}
    checks = job.questions(300)
    assert all(question.blind and question.suggestion is None for question in checks)
    assert {q.picture for q in checks}.isdisjoint(label.picture for label in job.labels())
    job.record({question.picture: truth(job, question.picture) for question in checks})
    lines = AnswerLog(job.path / "answers.sqlite").lines()
    assert sum(line.chosen == "random" and 0 < line.chance < 1 for line in lines) == len(checks)
    assert job.statement().checks == len(checks)


def test_a_kill_loses_no_answer_and_tosses_no_coin_again(checking, review):
    with checking() as job:
        checks, answered = job.next(300), job.progress().answered
    with warnings.catch_warnings(action="ignore"):  # Of forking with threads, which have ended.
        child = os.fork()
    if not child:
        try:
            review().answer(dict.fromkeys(checks[:5], "red"))
        finally:
            os.kill(os.getpid(), signal.SIGKILL)
    os.waitpid(child, 0)
    job = review(seed=None, max_error=None, classes=None)
    assert job.progress().answered == answered + 5
    assert job.next(300) == checks[5:]
    job.close()
    (job.path / "plan.safetensors").unlink()
    with pytest.raises(ValueError, match="must not be tossed again"):
        review()


def test_cannot_tell_is_a_catch_and_undo_gives_the_model_its_share_back(checking):
    job = checking()
    checks = job.next(300)
    job.answer(dict.fromkeys(checks))
    statement = job.export()
    assert statement.catches == statement.cannot_tell == len(checks)
    assert table(job)[f"{checks[0].parent.name}/{checks[0].name}"] == ("", "person")
    assert job.progress().stage == "finishing"
    assert job.progress().left == statement.unlabelled > 100
    assert all(question.suggestion is not None for question in job.questions(5))
    assert job.undo() == checks[-1] == job.next()[0]
    for path in checks[:-1]:
        job.undo(path)
    work(job)
    assert job.statement().by_model > 100


def test_an_unfinished_job_claims_only_what_it_has_earned(checking, review, tmp_path):
    job = checking()
    job.answer({path: path.parent.name for path in job.next(12)})
    statement = job.export()
    assert not statement.done
    assert len(table(job)) == 300 - statement.unlabelled
    assert statement.max_error == min(30, statement.by_model) / len(table(job)) > 0.1
    assert f"of those {len(table(job))} labels are wrong" in statement.text

    begun = review(out=tmp_path / "begun")
    begun.answer({begun.next()[0]: "red"})
    with pytest.warns(UserWarning, match="no run yet"):
        assert "confidence" not in begun.finish().text
    assert len(table(begun)) == 1


def test_correcting_the_model_is_no_catch_and_undo_goes_back_one_answer(checking, review):
    job = checking()
    work(job)
    before, (standing,) = job.export(copies=True), job.labels(source="model", count=1)
    picture, other = standing.picture, (standing.label + 1) % 3
    job.record({picture: other})
    job.record({picture: None})
    job.record({picture: None})
    assert job.export(copies=True).catches == before.catches
    assert job.labels(label=-1)[0].picture == picture
    assert not list(job.path.glob(f"classes/**/{job.name(picture)}"))
    job.take_back({picture: None})
    job.take_back({picture: None})
    job = review()
    assert job.labels(count=1)[0].label == other
    job.take_back({picture: other})
    assert job.labels(source="model", count=1) == [standing]


def test_classes_are_added_and_renamed_midway(review):
    job = review(classes=None)
    job.record({0: job.add_class("x")})
    job.record({100: job.add_class("blue")})
    for old, new in (("blue", "green"), ("x", "blue")):
        job.rename_class(old, new)
    with pytest.raises(ValueError, match="already a class"):
        job.rename_class(0, "green")
    job = review(classes=["x"])
    assert [(label.picture, job.classes[label.label]) for label in job.labels()] == [
        (100, "green"),
        (0, "blue"),
    ]
    job.add_class("red")
    work(job)
    job.rename_class("red", "=../a")
    assert job.export(copies=True).classes[2].by_model > 20
    assert {row[0] for row in table(job).values()} == {"blue", "green", "'=../a"}
    assert {path.name for path in (job.path / "classes").iterdir()} == {"blue", "green", "=.._a"}


def test_a_class_has_its_own_bound(review):
    job = review(per_class="red=0.04")
    work(job)
    assert job.export().text.endswith('are wrong, and at most 4% of the labels "red".')
    red = [path for path, row in table(job).items() if row[0] == "red"]
    assert np.mean([not path.startswith("red") for path in red]) <= 0.04


@pytest.mark.filterwarnings("ignore:.*sqlite")
def test_bad_images_are_named_and_left_out(review, colours, tmp_path):
    images = shutil.copytree(colours, tmp_path / "images")
    (images / "red" / "cut.png").write_bytes(b"\x89PNG")
    shutil.copy(images / "red" / "000.png", images / "red" / "copy.png")
    job = review(images, out=images / "job")
    job.answer({"red/000.png": "red"})
    with pytest.warns(SkippedImageWarning, match="red/cut.png"):
        taught = work(job, "checking")
    assert images / "red" / "copy.png" not in taught
    (gone, *_), catches = job.next(), job.export(copies=True).catches
    job.close()

    gone.unlink()
    Image.new("RGB", (8, 8)).save(taught[0])
    Image.new("L", (8, 8)).save(images / "late.png")
    os.utime(taught[1], (0, 0))
    job = review(images, out=images / "job")
    with pytest.warns(SkippedImageWarning, match="left out 4"):
        job.next()
    assert job.statement().catches == catches + 1
    work(job)
    reasons = {images / problem.name: problem.reason for problem in job.problems()}
    assert "missing" in reasons[gone]
    assert "changed" in reasons[taught[0]]
    assert "added after" in reasons[images / "late.png"]
    statement = job.export()
    assert (statement.done, statement.total, statement.max_error) == (True, 299, 30 / 299)
    assert "at most 10.1% of all" in statement.text
    assert reasons.keys().isdisjoint(images / path for path in table(job))
    assert "red/cut.png" in (job.path / "statement.txt").read_text()
    (images / job.name(5)).write_bytes(b"")
    with pytest.raises(UnreadableImageError, match="changed"):
        job.picture(5)


def test_pictures_come_before_any_features_and_answers_outlive_unsaved_checksums(
    review, monkeypatch
):
    def broken(*_):
        raise MemoryError("no room")

    monkeypatch.setattr(Backbone, "head_inputs", broken)
    job = review()
    unread = (job.path / "pictures.json").read_bytes()
    first = job.questions(3)
    assert job.picture(first[0].picture).size == (8, 8)
    job.record({question.picture: 0 for question in first})
    with pytest.raises(MemoryError):
        job.next()
    assert (job.progress().prepared, job.progress().error) == (0, "MemoryError: no room")
    job.close()
    (job.path / "pictures.json").write_bytes(unread)
    assert review().progress().answered == 3


def test_two_askers_share_the_work_while_the_model_learns_in_the_background(review):
    job = review()
    assert set(job.questions(4, "a")).isdisjoint(job.questions(4, "b"))

    def tab(asker):
        suggested, blind, deadline = set(), set(), time.monotonic() + 120
        while job.progress().stage != "done" and time.monotonic() < deadline:
            questions = job.questions(4, asker)
            suggested |= {q.picture for q in questions if q.suggestion is not None}
            blind |= {q.picture for q in questions if q.blind}
            job.record({q.picture: truth(job, q.picture) for q in questions[:1]})
            time.sleep(0.02)
        return suggested, blind

    with ThreadPoolExecutor(2) as pool:
        (suggested, blind), (also_suggested, also_blind) = pool.map(tab, "ab")
    assert job.statement().done
    assert (suggested | also_suggested).isdisjoint(blind | also_blind)


def test_the_same_seed_asks_for_the_same_pictures(checking, review, tmp_path):
    job = review(out=tmp_path / "again")
    work(job, "checking")
    assert job.next(300) == checking().next(300)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_error": 5}, "such as 0.05"),
        ({"max_error": 0.2}, "another max_error"),
        ({"seed": 1}, "another seed"),
        ({"classes": "a,a"}, "twice"),
        ({"classes": "a,,b"}, "one line"),
        ({"per_class": "red"}, "red=0.01"),
        ({"per_class": {"rad": 0.01}}, "Did you mean red"),
    ],
)
def test_bad_options_are_named(checking, options, message):
    with pytest.raises(ValueError, match=message):
        checking(**options)


def test_bad_folders_and_answers_are_named_and_lose_nothing(review, colours, photos, tmp_path):
    for options, message in (
        ({"out": colours}, "folder of its own"),
        ({"out": photos}, "other files"),
        ({"images": tmp_path / "empty"}, "no images"),
    ):
        (tmp_path / "empty").mkdir(exist_ok=True)
        with pytest.raises(ValueError, match=message):
            review(**options)
    job = review()
    for call, message in (
        (lambda: job.answer({"red/000.png": "red", "red/003.png": "rad"}), "Did you mean red"),
        (lambda: job.answer({"x.png": "red"}), "none of the job's images"),
        (lambda: job.record({0: 0, -1: 0}), "0 to 299"),
        (lambda: job.record({0: 3}), "3 classes"),
        (job.undo, "no answer"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
    assert job.progress().answered == 0
    with pytest.raises(ValueError, match="none of the images"):
        review(photos)
    with (
        filelock.FileLock(job.path / ".review.lock"),
        pytest.raises(ValueError, match="another process"),
    ):
        review()
    with pytest.raises(ValueError, match="closed"):
        job.record({0: 0})


@pytest.mark.parametrize("name", ["vanilla", "svi"])
def test_any_run_can_start_a_job_that_ends_as_a_run(
    review, shapes, photos, tmp_path, monkeypatch, name
):
    monkeypatch.setitem(head._FROM_POSTERIOR, "training.epochs", 5)
    recipe = {"data": shapes, "method": name, "set": TINY | {"training.epochs": 1}}
    parent = quietly(lambda: runs.train(out=tmp_path / "run", **recipe))
    classes, before = parent.model.class_names, (tmp_path / "run" / "run.json").read_bytes()
    job = review(photos, run=parent, classes=["new"], set={"training.epochs": 5})
    assert job.classes == [*classes, "new"]
    job.rename_class(0, "renamed")
    paths = job.next(20)
    job.answer({path: job.classes[int(path.parent.name[1])] for path in paths})
    others = sorted(set(photos.glob("*/*")) - set(paths))[:10]
    job.answer(dict.fromkeys(others, "new"))
    quietly(job.finish)
    assert runs.open(job.path).model.class_names == ["renamed", *classes[1:], "new"]
    assert (tmp_path / "run" / "run.json").read_bytes() == before
    written = (job.path / "model.safetensors").stat().st_mtime_ns
    job.finish()
    assert (job.path / "model.safetensors").stat().st_mtime_ns == written
    job.answer({others[0]: "renamed"})
    quietly(job.finish)
    assert (job.path / "model.safetensors").stat().st_mtime_ns > written
