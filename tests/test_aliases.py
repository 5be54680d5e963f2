"""Every import that the released docs and experiments made, and the way that they used it."""

import subprocess
import sys
from importlib import import_module

import pytest
from support import CPU, TINY

from bayes_avu._aliases import MOVED

RELEASED = {
    "analysis.plots": "line_styles reliability",
    "core.archives": "read_npz",
    "core.files": "read_tensors write_tensors",
    "core.outcomes": "Outcomes",
    "core.seeding": "derive_seed",
    "data.corruptions": "LEVELS corrupt",
    "data.images": "Images",
    "data.sources": "SAMPLE_FILE open_source",
    "data.splits": "make_splits",
    "inference.predictive": "predict",
    "inference.sequential": "SequentialPrediction predict_sequential",
    "posthoc.temperature": "Calibration",
    "storage": "load save",
    "workflow.checkpoint": "CHECKPOINT_FORMAT",
    "workflow.evaluation": "evaluate read_evaluation",
    "workflow.methods": "METHODS",
    "workflow.outcome_store": "read_outcomes",
    "workflow.preparation": "pixels_of predict_images predict_pixels recorded_split",
    "workflow.recipe": "AvUC Calibration Evaluation Prediction Recipe",
    "workflow.recipe_files": "parse_overrides read_recipe",
    "workflow.reuse": "reuse",
    "workflow.run_folder": "Fitted RunFolder write_table",
    "workflow.runtime": "choose_device",
    "workflow.summary": "mean_score",
    "workflow.training": "train",
}


def test_each_released_name_imports_in_a_fresh_process():
    lines = [f"from bayes_avu.{m} import {', '.join(n.split())}" for m, n in RELEASED.items()]
    subprocess.run([sys.executable, "-c", "\n".join(reversed(lines))], check=True)


@pytest.mark.parametrize("old", MOVED)
def test_each_alias_leads_to_real_modules_and_invents_no_name(old):
    assert not hasattr(import_module(f"bayes_avu.{old}"), "no_such_name")


def test_a_released_program_still_runs(shapes, tmp_path):
    from bayes_avu.workflow.methods import METHODS
    from bayes_avu.workflow.recipe import AvUC
    from bayes_avu.workflow.recipe_files import read_recipe
    from bayes_avu.workflow.run_folder import RunFolder
    from bayes_avu.workflow.training import train

    recipe = read_recipe(None, TINY | {"data.path": str(shapes), "training.epochs": 1})
    train(recipe.model_copy(update={"avuc": AvUC(beta=2.0)}), tmp_path, CPU)
    assert RunFolder(tmp_path).read_record().recipe.avuc.beta == 2
    assert len(METHODS) == 10
