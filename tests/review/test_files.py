"""What a job does when its images, its output or the run that it began from are changed."""

import csv
import json
import shutil
import time

import numpy as np
import pytest
from PIL import Image
from support import FROZEN, write_folder

from bayes_avu.errors import DataWarning, SkippedImageWarning

pytestmark = pytest.mark.filterwarnings("ignore:.*certif")


@pytest.fixture
def inbox(colours, tmp_path):
    """30 images, numbered as a camera does. Number n is of class n % 3."""
    (tmp_path / "inbox").mkdir()
    for path in colours.glob("*/0[0-2]*.png"):
        shutil.copy(path, tmp_path / "inbox")
    return tmp_path / "inbox"


def answer_all(job, inbox):
    job.answer({path: job.classes[int(path.stem) % 3] for path in inbox.iterdir()})


def rows_of(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def save_rows(path, rows):
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), delimiter=";")
        writer.writeheader()
        writer.writerows(rows)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_emptying_or_refilling_the_folder_takes_no_copy_and_no_label(review, inbox, colours):
    with review(inbox) as job:
        answer_all(job, inbox)
        job.export(copies=True)
        table = (job.path / "labels.csv").read_bytes()
        shutil.rmtree(inbox)
        assert job.export().text == "Done. You labelled 30 of 30."
    inbox.mkdir()
    for number, path in enumerate(colours.glob("*/1[0-2]*.png")):
        shutil.copy(path, inbox / f"{number:03}.png")
    with pytest.raises(ValueError, match="none of the images"):
        review(inbox)
    assert table.startswith(b"\xef\xbb\xbfpath,label,source")
    assert (job.path / "labels.csv").read_bytes() == table
    assert len(list(job.path.glob("classes/*/*.png"))) == 30


def test_a_folder_that_is_away_pauses_the_job_until_it_is_back(review, inbox):
    job = review(inbox)
    asked = job.next(3)
    inbox.rename(inbox.with_name("away"))
    job.answer({asked[0]: "red"})
    with pytest.raises(FileNotFoundError, match="goes on when they are back"):
        job.next()
    assert job.questions(3) == []
    assert job.progress().stage == "paused"
    inbox.with_name("away").rename(inbox)
    wait_until(lambda: job.progress().stage == "teaching")
    assert job.next(2) == asked[1:]
    assert (job.progress().total, job.progress().answered, job.problems()) == (30, 1, [])


def test_the_files_follow_the_log_without_being_asked(review, inbox):
    job = review(inbox)
    answer_all(job, inbox)
    wait_until(lambda: job.progress().saved)
    assert (job.path / "statement.txt").read_text().startswith("Done")
    job.answer({"000.png": "blue"})
    job.undo("001.png")
    wait_until(lambda: job.progress().saved)
    assert (job.path / "statement.txt").read_text().startswith("Unfinished")
    assert [row["label"] for row in rows_of(job.path / "labels.csv")[:2]] == ["blue", "blue"]
    assert not (job.path / "classes").exists()


def test_a_table_that_was_open_for_a_while_adds_its_edits_and_undoes_no_answer(review, inbox):
    job = review(inbox)
    answer_all(job, inbox)
    job.export()
    rows = rows_of(job.path / "labels.csv")
    job.answer({"001.png": "red"})
    job.rename_class("blue", "navy")
    job.export()
    rows[0]["label"], rows[3]["label"] = "Blue ", "no such class"
    save_rows(job.path / "labels.csv", rows)
    with pytest.warns(DataWarning, match="kept as labels-edited-1.csv"):
        job.export()
    labels = [row["label"] for row in rows_of(job.path / "labels.csv")]
    assert labels[:4] == ["navy", "red", "navy", "red"]
    assert "no such class" in (job.path / "labels-edited-1.csv").read_text()


def test_copies_move_with_their_label_only_when_asked(review, inbox):
    job = review(inbox, classes=["con", "AUX.x", "model-guesses"])
    answer_all(job, inbox)
    job.export(copies=True)
    classes = job.path / "classes"
    assert {path.name for path in classes.iterdir()} == {"con_", "AUX_.x", "model-guesses_"}
    job.answer({"000.png": "AUX.x", "003.png": None})
    job.export()
    assert (classes / "con_" / "000.png").exists()
    job.export(copies=True)
    assert list(job.path.rglob("000.png")) == [classes / "AUX_.x" / "000.png"]
    assert list(job.path.rglob("003.png")) == [job.path / "unlabelled" / "003.png"]


def test_an_answer_by_path_is_refused_if_another_image_has_taken_the_name(review, inbox):
    job = review(inbox)
    first, second = job.next(2)
    first.rename(inbox / "spare.png")
    second.rename(first)
    with pytest.raises(ValueError, match="another image"):
        job.answer({first: "red"})
    assert job.progress().answered == 0


def test_photos_that_are_added_meanwhile_are_named(review, inbox):
    job = review(inbox)
    Image.new("RGB", (8, 8)).save(inbox / "late.png")
    wait_until(job.problems)
    with pytest.warns(SkippedImageWarning, match="late.png .it was added after the job was opened"):
        job.next()
    assert review(inbox).progress().total == 31


def test_an_answer_that_arrives_late_or_twice_changes_nothing(review, inbox):
    job, now = review(inbox), time.time()
    (image,) = (question.image for question in job.questions(1))
    steps = [("record", 0, now), ("record", 0, now + 2), ("take_back", 0, now + 3)]
    for name, label, at in [*steps, ("record", 1, now + 1), *steps]:
        getattr(job, name)({image: label}, at=at)
    assert [one.label for one in review(inbox).labels()] == [0]


def test_a_job_keeps_the_model_that_it_began_from(review, inbox, colours, tmp_path):
    first = review(inbox, out=tmp_path / "first")
    answer_all(first, inbox)
    first.rename_class("red", "rose")
    first.finish()
    second = review(run=first.path, classes="red,green,blue")
    assert second.classes == ["rose", "green", "blue"]
    second.answer({"red/030.png": "rose"})
    first.answer({"000.png": "green"})
    first.finish()
    assert review(run=first.path).progress().answered == 1
    first.close()
    shutil.rmtree(first.path)
    resumed = review(classes=None, pretrained=None, set=None)
    resumed.next()
    assert resumed.questions(1)[0].suggestion is not None


def test_an_image_that_was_shown_with_a_suggestion_is_no_check_after_a_restart(review):
    job = review()
    for _ in range(2):
        job.answer({path: path.parent.name for path in job.next(20)})
        if job.progress().stage == "teaching":
            suggested = {q.image for q in job.questions(100) if q.suggestion is not None}
    job = review()
    while job.progress().stage == "teaching":
        job.answer({path: path.parent.name for path in job.next(5)})
    checks = {question.image for question in job.questions(300) if question.blind}
    assert len(suggested) > 50
    assert checks
    assert checks.isdisjoint(suggested)


def test_the_statement_says_how_much_of_each_class_may_be_missed(review):
    job = review(classes=["red", "green", "blue", "rare"])
    while paths := job.next(20):
        job.answer({path: path.parent.name for path in paths})
    assert '"rare" has 0 images, and up to 30 more may have been missed' in job.export().text
    assert "rare: 0 by you, 0 by the model, and at most 30 missed" in (
        (job.path / "statement.txt").read_text()
    )


def test_the_recipe_may_change_until_the_first_answer(review, tmp_path):
    deep = {f"{n}.png": np.full((8, 8), 4000 - n, np.uint16) for n in range(4)}
    scans = write_folder(tmp_path / "scans", deep)
    review(scans).close()
    job = review(scans, set=FROZEN | {"data.value_range": [0, 4095]})
    assert np.asarray(job.picture(0)).max() == 249
    assert json.loads((job.path / "job.json").read_text())["recipe"]["data"]["value_range"]
    job.record({0: 0})
    with pytest.raises(ValueError, match="another recipe"):
        review(scans)


def test_cannot_tell_is_no_class(review, inbox):
    job = review(inbox)
    for call in (job.add_class, lambda name: job.rename_class(0, name)):
        with pytest.raises(ValueError, match="no class"):
            call(" Cannot Tell")
