"""A job under all that a person and their disks may do, against a plain record of the truth."""

import csv
import io
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)
from PIL import Image

CLASSES = ["red", "green", "blue"]
ANY = st.integers(0, 10**6)


def rows_of(path):
    if not path.exists():
        return []
    return list(csv.DictReader(io.StringIO(path.read_text(encoding="utf-8-sig"))))


def contents(folder):
    return {path: path.read_bytes() for path in sorted(folder.rglob("*.png"))}


class Person(RuleBasedStateMachine):
    def __init__(self, review, originals, starts):
        super().__init__()
        self.review, self.originals, self.starts = review, originals, starts
        self.home = Path(tempfile.mkdtemp())
        self.images, self.out = self.home / "images", self.home / "job"
        self.job = None
        self.made = 0

    @initialize(start=st.sampled_from(["new", "checking", "done"]))
    def begin(self, start):
        shutil.copytree(self.originals, self.images)
        if start != "new":
            shutil.copytree(self.starts[start], self.out)
        self.job = self.review(self.images, out=self.out)
        self.photos = contents(self.images)
        self.checksums = {}
        # Each content's acknowledged answers, oldest first.
        self.answers = {
            self.photos[self.images / self.job.name(one.picture)]: [CLASSES[one.label]]
            for one in self.job.labels(source="person")
        }
        self.copies, self.notes = set(), []
        self.check()

    def teardown(self):
        if self.job is not None:
            self.job.close()
        shutil.rmtree(self.home)

    def pick(self, number):
        return sorted(self.photos)[number % len(self.photos)]

    def acknowledge(self, content, label):
        history = self.answers.setdefault(content, [])
        if history[-1:] != [label]:
            history.append(label)

    def check(self):
        statement = self.job.export()
        assert contents(self.images) == self.photos
        assert self.copies <= set(contents(self.out).values())
        kept = "".join(path.read_text(encoding="utf-8-sig") for path in self.out.glob("*edited*"))
        assert all(note in kept for note in self.notes)

        rows, written = rows_of(self.out / "labels.csv"), {}
        for row in rows:
            content = self.photos[self.images / row["path"]]
            assert self.checksums.setdefault(row["checksum"], content) == content
            if row["source"] == "person":
                written[content] = row["label"]
        for row in rows_of(self.out / "labels-missing.csv"):
            assert self.checksums[row["checksum"]] not in self.photos.values()
            if row["source"] == "person":
                written[self.checksums[row["checksum"]]] = row["label"]
        assert written == {content: said[-1] for content, said in self.answers.items() if said}

        assert statement.total + statement.left_out - statement.missing == len(self.photos)
        assert statement.total == statement.by_person + statement.by_model + statement.unlabelled
        assert statement.by_person + statement.by_model == len(rows)
        assert statement.by_model == sum(row["source"] == "model" for row in rows)

    @rule(label=st.sampled_from([0, 1, 2, None]), count=st.integers(1, 4), swap=st.booleans())
    def answer(self, label, count, swap):
        shown = {
            question.image: self.photos[self.images / self.job.name(question.image)]
            for question in self.job.questions(count)
        }
        if swap:  # Between the showing and the answer.
            self.reverse_all_names()
        self.job.record(dict.fromkeys(shown, label))
        for content in shown.values():
            self.acknowledge(content, "" if label is None else CLASSES[label])
        self.check()

    @rule(number=ANY, label=st.sampled_from(CLASSES))
    def correct(self, number, label):
        self.job.answer({self.pick(number): label})
        self.acknowledge(self.photos[self.pick(number)], label)
        self.check()

    @rule(number=ANY)
    def undo(self, number):
        if paths := [path for path, content in self.photos.items() if self.answers.get(content)]:
            path = paths[number % len(paths)]
            self.job.undo(path)
            self.answers[self.photos[path]].pop()
            self.check()

    def reverse_all_names(self):
        paths = sorted(self.photos)
        for number, path in enumerate(paths):
            path.rename(self.home / str(number))
        for number, path in enumerate(reversed(paths)):
            (self.home / str(number)).rename(path)
        self.photos = contents(self.images)

    @rule(number=ANY, how=st.sampled_from(["rename", "delete", "replace", "add", "duplicate"]))
    def change_a_file(self, number, how):
        answered = [path for path, content in self.photos.items() if self.answers.get(content)]
        path = answered[number % len(answered)] if answered and number % 2 else self.pick(number)
        self.made += 1
        other = self.images / f"new-{self.made}.png"
        if how == "rename":
            path.rename(other)
        elif how == "delete":
            path.unlink()
        elif how == "duplicate":
            shutil.copy(path, other)
        else:
            Image.new("RGB", (8, 8), (self.made, 0, 0)).save(other if how == "add" else path)
        self.photos = contents(self.images)
        self.check()

    @rule()
    def lose_the_disk_for_a_while(self):
        before = (self.out / "labels.csv").read_bytes()
        self.images.rename(self.home / "away")
        self.job.questions(2)
        self.job.export()
        assert self.job.progress().stage == "paused"
        assert (self.out / "labels.csv").read_bytes() == before
        (self.home / "away").rename(self.images)
        self.check()
        assert self.job.progress().stage != "paused"

    @rule(number=ANY, label=st.sampled_from(CLASSES))
    def type_into_the_table(self, number, label):
        if rows := rows_of(self.out / "labels.csv"):
            row = rows[number % len(rows)]
            if row["label"] != label:
                self.answers.setdefault(self.photos[self.images / row["path"]], []).append(label)
            self.notes.append(f"note {len(self.notes)}.")
            row |= {"label": label, "note": self.notes[-1]}
            with (self.home / "typed").open("w", newline="", encoding="utf-8") as file:
                writer = csv.DictWriter(file, list(row))
                writer.writeheader()
                writer.writerows(rows)
            (self.home / "typed").replace(self.out / "labels.csv")
            self.check()

    @rule()
    def copy(self):
        self.job.export(copies=True)
        self.copies |= set(contents(self.out).values())
        self.check()

    @precondition(lambda self: self.copies)
    @rule(number=ANY, retouch=st.booleans())
    def change_a_copy(self, number, retouch):
        paths = list(contents(self.out))
        path = paths[number % len(paths)]
        self.made += 1
        if retouch:
            self.copies.discard(path.read_bytes())
            Image.new("RGB", (8, 8), (0, self.made, 0)).save(path)
            self.copies.add(path.read_bytes())
        else:
            path = path.rename(self.out / "classes" / f"moved-{self.made}.png")
        content = path.read_bytes()
        self.copy()
        assert path.read_bytes() == content

    @rule(renumber=st.booleans(), lose=st.sampled_from([None, "pictures.json", "answers.sqlite"]))
    def restart(self, renumber, lose):
        self.job.close()
        if renumber:
            self.reverse_all_names()
        if lose:
            (self.out / lose).unlink(missing_ok=True)
        if lose == "answers.sqlite":  # The tables know only the answers that stand.
            self.answers = {content: said[-1:] for content, said in self.answers.items()}
        self.job = self.review(self.images, out=self.out)
        self.check()


@pytest.mark.filterwarnings("ignore:your changes in", "ignore:left out")
def test_nothing_is_lost_and_no_label_lands_on_other_content(review, colours, tmp_path):
    originals = tmp_path / "originals"
    for path in sorted(colours.glob("*/*"))[::5]:
        (originals / path.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, originals / path.parent.name)
    starts = {}

    def open_job(*images, **options):
        return review(*images, max_error=0.3, **options)

    for stage in ("checking", "done"):
        with open_job(originals) as job:
            while (paths := job.next(5)) and job.progress().stage != stage:
                job.answer({path: path.parent.name for path in paths})
            assert job.progress().stage == stage
        starts[stage] = shutil.copytree(job.path, tmp_path / stage)
    assert job.statement().by_model > 0
    run_state_machine_as_test(
        lambda: Person(open_job, originals, starts),
        settings=settings(max_examples=20, stateful_step_count=20),
    )
