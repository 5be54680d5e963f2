"""A run's bound counts independent cases that a person answered, and nothing else."""

import csv
from itertools import chain

import numpy as np
import pytest
import torch
from PIL import Image
from support import FROZEN, TINY, write_folder

from bayes_avu import Prediction, fit_deferral, runs
from bayes_avu.data.images import Images
from bayes_avu.workflow.config.recipe import CalibrationSettings
from bayes_avu.workflow.pipeline import head
from bayes_avu.workflow.pipeline.finalize import fit_method
from bayes_avu.workflow.pipeline.held_out import random_sample
from bayes_avu.workflow.store.cases import HeldOut

pytestmark = pytest.mark.filterwarnings("ignore::bayes_avu.errors.CalibrationWarning")

PATIENTS, PICTURES, MISLEADING = 100, 8, 5
QUICK = FROZEN | {"data.folds": 2, "data.test": 0.05, "training.epochs": 8, "prediction.draws": 2}
QUICK |= {"training.learning_rate": 0.5, "calibration.candidates": None}
UNFROZEN = TINY | {"data.size": 8, "data.folds": 2, "training.epochs": 1}


def write_patients(root):
    """Rows for each patient. One patient in `MISLEADING` looks like the other class throughout."""
    random, pictures, patients = np.random.default_rng(0), {}, []
    for number in range(PATIENTS):
        label = number % 2
        looks = (label + (number % MISLEADING == 0)) % 2
        names = [f"{number}-{index}.png" for index in range(PICTURES)]
        for name in names:
            pixels = 100 + 60 * np.eye(3)[looks] + random.normal(0, 20, (8, 8, 3))
            pictures[name] = pixels.clip(0, 255).astype(np.uint8)
        patients.append([{"path": root / name, "label": label, "group": number} for name in names])
    write_folder(root, pictures)
    return patients


@pytest.fixture(scope="module")
def patients(tmp_path_factory):
    return write_patients(tmp_path_factory.mktemp("patients"))


def table(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def train(folder, rows, backbone, **options):
    data = table(folder.with_suffix(".csv"), rows)
    return runs.train("photos", data=data, pretrained=backbone, out=folder, set=QUICK, **options)


def false_bounds(patients, backbone, work, trials):
    """In how many trials the risk on all patients exceeds the bound that 16 of them gave."""
    everyone = list(chain(*patients))
    pixels = [np.asarray(Image.open(row["path"])) for row in everyone[::PICTURES]]
    truth = np.array([str(row["label"]) for row in everyone[::PICTURES]])
    failures = 0
    for seed in range(trials):
        chosen = np.random.default_rng(seed).choice(PATIENTS, 16, replace=False)
        rows = [row for number in chosen for row in patients[number]]
        run = train(work / str(seed), rows, backbone, review_budget=0.1)
        answers = run.model.decide(pixels, drifted=False)
        failures += (answers.label != truth)[answers.accept].mean() > run.risk_bound
    return failures


def test_the_bound_holds_where_a_patients_images_err_together(patients, backbone, tmp_path):
    assert false_bounds(patients, backbone, tmp_path, 8) == 0


def test_groups_count_once_after_from_and_after_an_update(patients, backbone, tmp_path):
    clear = [rows for number, rows in enumerate(patients) if number % MISLEADING]
    run = train(tmp_path / "run", list(chain(*clear[:14])), backbone, max_risk=0.1)
    assert (run.risk_bound, run.model.deferral.coverage) == (None, 0)
    assert "groups" in " ".join(run.methods[run.settings["method"]].notes)

    def least_bound(run):
        return 1 - 0.05 ** (1 / len(run.validation.groups.unique()))

    refitted = runs.train(from_=run, review_budget=0.1, out=tmp_path / "refitted")
    assert refitted.risk_bound >= least_bound(refitted) > 0.2
    more = table(tmp_path / "more.csv", list(chain(*clear[14:20])))
    updated = runs.update(refitted, data=more, all_reviewed=True, out=tmp_path / "updated")
    assert refitted.risk_bound > updated.risk_bound >= least_bound(updated) > 0.14


def test_validation_images_count_by_group_and_not_if_theirs_was_learned(
    patients, tmp_path, monkeypatch
):
    monkeypatch.setitem(head._FROM_POSTERIOR, "training.epochs", 5)
    data = table(tmp_path / "all.csv", [row for rows in patients[:40] for row in rows[:4]])
    run = runs.train(data=data, method="svi", out=tmp_path / "run", set=UNFROZEN)
    assert run.risk_bound >= 1 - 0.05 ** (4 / run.model.deferral.examples)

    learned = {
        name.rpartition("/")[2].split("-")[0] for name in run.read_membership().names["train"]
    }
    later = table(tmp_path / "later.csv", [rows[4] for rows in patients[:40]])
    updated = runs.update(run, data=later, all_reviewed=True, out=tmp_path / "updated")
    assert updated.updates[-1]["at_random"] == 40 - len(learned) < 25


def picked(patients, chances):
    """A review's table, with one image of each patient."""
    return [
        {"path": rows[0]["path"], "label": rows[0]["label"], "answered": "yes", "chance": chance}
        for rows, chance in zip(patients, chances, strict=False)
    ]


def test_hard_cases_teach_and_count_in_no_bound(patients, backbone, tmp_path):
    run = train(tmp_path / "hard", picked(patients, [0] * 60), backbone)
    assert run.risk_bound is None
    assert "No bound" in run.describe()
    assert run.validation.outcomes.correct.float().mean() > 0.7
    assert runs.train(from_=run, review_budget=0.2, out=tmp_path / "again").risk_bound is None

    new = table(tmp_path / "new.csv", picked(patients[60:], [0] * 15 + [1] * 25))
    updated = runs.update(run, data=new, review_budget=0.2, out=tmp_path / "updated")
    assert (updated.updates[-1]["reviewed"], updated.updates[-1]["at_random"]) == (40, 25)
    assert updated.risk_bound >= 1 - 0.05 ** (1 / 25)

    data = tmp_path / "hard.csv"
    split = runs.train(data=data, method="vanilla", out=tmp_path / "split", set=UNFROZEN)
    assert split.risk_bound is None


def test_thinning_gives_every_image_the_least_chance_of_the_whole_draw():
    pixels = np.random.default_rng(0).integers(0, 256, (3000, 2, 2, 1), np.uint8)
    images = Images(pixels, np.arange(3000), chances=np.repeat([0, 0.2, 1], 1000))
    kept = random_sample(images, [images])
    assert kept.view(3, -1).float().mean(1).tolist() == pytest.approx([0, 1, 0.2], abs=0.04)
    assert torch.equal(random_sample(images[2000:], [images]), kept[2000:])


@pytest.mark.filterwarnings("ignore::bayes_avu.errors.DeferralWarning")
def test_a_tie_halves_the_chance_of_failure_in_a_runs_bound_too():
    logits = torch.tensor([[4.0, 0]] * 60 + [[1.0, 0]] * 40)
    answers = Prediction(logits, torch.tensor([0] * 80 + [1] * 20))
    everything = torch.ones(100, dtype=torch.bool)
    settings = CalibrationSettings(review_budget=0.3)
    rule = fit_method(
        HeldOut(answers, everything, everything, ~everything), None, settings, []
    ).deferral
    assert rule.coverage == pytest.approx(0.6)
    assert rule.risk_bound == pytest.approx(1 - 0.025 ** (1 / 60))
    assert rule.risk_bound == fit_deferral(answers, review_budget=0.3).risk_bound


def test_files_replaced_by_others_of_the_same_size_are_noticed(patients, backbone, tmp_path):
    for number, rows in enumerate(patients[:20]):
        (tmp_path / "data" / str(number % 2)).mkdir(parents=True, exist_ok=True)
        Image.open(rows[0]["path"]).save(tmp_path / "data" / str(number % 2) / f"{number}.bmp")
    options = {"data": tmp_path / "data", "pretrained": backbone, "out": tmp_path / "run"}
    first = runs.train("photos", set=QUICK, **options)
    assert runs.train("photos", set=QUICK, **options).model.run_id == first.model.run_id
    Image.open(patients[20][0]["path"]).save(tmp_path / "data/0/0.bmp")
    with pytest.raises(ValueError, match="are not those that the run"):
        runs.train("photos", set=QUICK, **options)
