"""A bound on misses through the commands, and a review that earns a bound for a new kind."""

import json
import tomllib

import numpy as np
import pytest
from support import FROZEN, cli, write_folder

from bayes_avu import runs

pytestmark = pytest.mark.filterwarnings("ignore::bayes_avu.errors.CalibrationWarning")
NAMES = ["good", "defect"]


def cells(folder, count, seed, tint=0):
    random = np.random.default_rng(seed)
    labels = np.arange(count) % 2
    colours = 110 + 40 * np.eye(3)[labels] + random.normal(0, 12, (count, 3)) + tint
    pixels = (colours[:, None, None] + random.normal(0, 15, (count, 8, 8, 3))).clip(0, 255)
    names = [f"{NAMES[label]}/{number}.png" for number, label in enumerate(labels)]
    return write_folder(folder, dict(zip(names, pixels.astype(np.uint8), strict=True)))


@pytest.fixture(scope="module")
def line(tmp_path_factory, backbone):
    root = tmp_path_factory.mktemp("line")
    flags = [f"--set={key}={json.dumps(value)}" for key, value in FROZEN.items()]
    places = [f"--data={cells(root / 'cells', 220, 0)}", f"--out={root / 'run'}"]
    result = cli(
        "train", "photos", *places, "--pretrained", backbone, "--max-miss=defect=0.1", *flags
    )
    return runs.open(root / "run"), result.output


def test_train_states_the_bound_and_what_other_rates_would_cost(line):
    run, output = line
    assert "is ready" in output
    assert "at most 10.0% of the class defect is accepted as something else" in output
    assert "for 5%, a person sees" in output
    assert "2% takes 50 more labelled cases" in output
    assert (run.risk_bound, run.model.max_miss) == (None, {"defect": 0.1})
    written = tomllib.loads((run.path / "recipe.toml").read_text())
    assert written["calibration"]["max_miss"] == {"defect": 0.1}
    assert runs.settings(run.path / "recipe.toml") == run.settings


def test_an_update_keeps_the_bound_and_a_risk_can_join_it(line, tmp_path):
    run, _ = line
    more = cells(tmp_path / "more", 40, 1)
    assert runs.update(run, data=more, out=tmp_path / "a").model.max_miss == {"defect": 0.1}
    both = runs.train(from_=run, max_risk=0.1, out=tmp_path / "b")
    assert (both.risk_bound, both.model.max_miss) == (0.1, {"defect": 0.1})
    with pytest.raises(ValueError, match="Did you mean defect"):
        runs.train(from_=run, max_miss="defekt=0.1", out=tmp_path / "c")


def test_after_a_review_the_new_kind_is_familiar_and_its_bound_holds(line, tmp_path):
    run, _ = line
    tint = np.array([0, 0, 45])
    later = cells(tmp_path / "later", 300, 2, tint)
    assert runs.predict(run, later, out=tmp_path / "before.csv").drifted
    with runs.review(
        cells(tmp_path / "week", 400, 3, tint), run=run, out=tmp_path / "job", seed=0
    ) as job:
        while paths := job.next(50):
            job.answer({path: path.parent.name for path in paths})
        job.finish()
    predicted = runs.predict(job.path, later, out=tmp_path / "after.csv")
    assert not predicted.drifted
    assert "at most 10.0% of the class defect" in predicted.statement
    answers = runs.open(job.path).model.decide(later / "defect")
    assert (answers.accept & (answers.label == "good")).mean() <= 0.1
    assert answers.accept.mean() > 0.6
