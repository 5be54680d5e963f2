import re
import runpy
from operator import attrgetter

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


listed = runpy.run_path(str(ROOT / "docs" / "reference.py"))["listed"]


def test_the_reference_lists_every_export_and_only_members_that_exist():
    names = listed(PAGES["api"])
    assert set(bayes_avu.__all__) <= set(names)
    for name, members in names.items():
        owner = attrgetter(name)(bayes_avu)
        known = {*dir(owner), *getattr(owner, "__dataclass_fields__", ())}
        known |= {*getattr(owner, "__annotations__", ())}
        assert set(members) <= known, name


def test_the_page_of_commands_lists_each_ones_options():
    rows = {usage.split()[0]: set(flags) for usage, flags in listed(PAGES["commands"]).items()}
    shared = {"--device", "--set", "--skip-unreadable"}
    assert rows == {
        name: {p.opts[0] for p in command.params if isinstance(p, click.Option)} - shared
        for name, command in main.commands.items()
    }
