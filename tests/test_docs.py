import re

import click
import matplotlib.pyplot as plt
import pytest
from support import ROOT

import bayes_avu
from bayes_avu.cli import main
from bayes_avu.workflow.config.recipe_files import read_recipe

PAGES = {
    path.stem: path.read_text(encoding="utf-8")
    for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page], re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", sorted(page for page in PAGES if blocks(page, "python")))
def test_the_examples_run_and_their_assertions_hold(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(blocks(page, "python")), page, "exec"), {})
    plt.close("all")


def test_the_commands_use_flags_that_exist():
    text = "".join(block for page in PAGES for block in blocks(page, "sh"))
    commands = re.findall(r"bayes[-_]avu (\w+)(.*)", text)
    assert len(commands) > 10
    for name, rest in commands:
        options = [p for p in main.commands[name].params if isinstance(p, click.Option)]
        assert set(re.findall(r"--[\w-]+", rest)) <= {flag for p in options for flag in p.opts}


def test_the_example_recipe_is_valid(tmp_path):
    (tmp_path / "mine.toml").write_text(blocks("recipes", "toml")[0])
    assert read_recipe(str(tmp_path / "mine.toml")).training.epochs == 20


def test_every_export_exists_and_is_in_the_reference():
    for name in bayes_avu.__all__:
        assert getattr(bayes_avu, name)
        assert re.search(rf"bayes_avu\.{name}\b", PAGES["api"])
