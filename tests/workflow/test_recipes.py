import math
import re

import pytest
from support import ROOT

from bayes_avu.workflow.config.recipe import Recipe
from bayes_avu.workflow.config.recipe_files import (
    as_toml,
    parse_overrides,
    read_recipe,
    shipped_recipes,
)
from bayes_avu.workflow.training.network import open_data
from bayes_avu.workflow.training.trainer import learning_rate


@pytest.mark.parametrize("name", shipped_recipes())
def test_shipped_recipes_are_valid_and_survive_writing(name, tmp_path):
    recipe = read_recipe(name, {"data.path": 'C:\\a "b"\\猫 😀'})
    (tmp_path / "again.toml").write_text(as_toml(recipe), encoding="utf-8")
    assert read_recipe(str(tmp_path / "again.toml")) == recipe


def test_the_papers_cifar_schedule():
    training = read_recipe("cifar10-paper").training
    factors = [
        learning_rate(training, 10 * epoch, 10) / 0.001189 for epoch in (79, 80, 120, 160, 199)
    ]
    assert factors == pytest.approx([1, 0.1, 0.01, 0.001, 0.0005])


@pytest.mark.parametrize(
    ("keys", "body", "head"),
    [
        ({}, 0.01, 0.01),
        ({"model.pretrained": "weights"}, 0.00005, 0.02),
        ({"model.pretrained": "weights", "training.learning_rate": 0.001}, 0.001, 0.001),
        ({"model.pretrained": "weights", "training.head_factor": 2}, 0.00005, 0.0001),
    ],
)
def test_the_last_layer_is_sped_up_only_beside_the_default_pretrained_rate(keys, body, head):
    training = open_data(read_recipe(None, keys | {"data.path": "digits"}))[0].training
    assert training.learning_rate == body
    assert training.learning_rate * training.head_factor == pytest.approx(head)


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    (tmp_path / "r.toml").write_bytes(b"\xef\xbb\xbf[training]\r\nepochs = 7\r\n")
    assert read_recipe(str(tmp_path / "r.toml")) == read_recipe(None, {"training.epochs": 7})


def test_an_empty_file_does_not_pass_for_the_defaults(tmp_path):
    (tmp_path / "r.toml").touch()
    with pytest.raises(ValueError, match="is empty"):
        read_recipe(str(tmp_path / "r.toml"))


def test_overrides_are_typed_and_win():
    typed = [
        "training.learning_rate=1e-3",
        "avuc.variant=soft",
        "evaluation.levels=[1,5]",
        "avuc.threshold=none",
    ]
    recipe = read_recipe("cifar10-paper", parse_overrides(typed))
    assert (recipe.training.learning_rate, recipe.training.epochs) == (0.001, 200)
    assert (recipe.avuc.variant, recipe.avuc.threshold, recipe.evaluation.levels) == (
        "soft",
        None,
        [1, 5],
    )


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("training.epocs=3", "did you mean training.epochs?"),
        ("trainng.epochs=3", "did you mean training?"),
        ("epochs=3", "did you mean training.epochs?"),
        ("training.beta=3", "did you mean avuc.beta?"),
        ("training.epochs=-1", "training.epochs = -1"),
        ("avuc.beta=nan", "finite"),
        ("method=svi-avu", "'svi-avuc'"),
        ("training.milestones=[3]", "one of factors each"),
        ("avuc.uncertainty=mutual_information", "particles"),
        ("format_version=5", "upgrade"),
        ("training=3", "is a section"),
        ("epochs", "key=value"),
    ],
)
def test_mistakes_are_named(assignment, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        read_recipe(None, parse_overrides([assignment]))


def test_every_key_is_documented():
    page = (ROOT / "docs" / "recipes.md").read_text(encoding="utf-8")
    assert [key for key in Recipe().settings() if f"`{key}`" not in page] == []


def test_the_imagenet_recipe_widens_only_the_last_layer():
    posterior = read_recipe("imagenet-paper").posterior
    assert (posterior.moped_select, posterior.moped_delta) == (["fc"], 0.5)
    assert posterior.init_scale == pytest.approx(math.log1p(math.exp(-9)), rel=1e-3)
