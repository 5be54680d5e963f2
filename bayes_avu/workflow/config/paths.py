"""Checks on the paths that a command is given, made before it does any work."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from bayes_avu._support.files import read_json
from bayes_avu.core.choices import MAKER
from bayes_avu.data.names import IMAGE_SUFFIXES, existing, locate
from bayes_avu.models.backbones import check_model_name
from bayes_avu.workflow.config.recipe import Recipe
from bayes_avu.workflow.config.recipe_files import SomeRecipe, changed, stored_recipe, validated

RECORD_FILE = "run.json"
RUN_FORMAT = ("run", 4)
_RUN_FILES = (
    RECORD_FILE,
    "splits.json",
    "evaluation.json",
    "predicted.json",
    "recipe.toml",
    "history.csv",
    "evaluation.csv",
    ".lock",
    "answers.sqlite",
)
_NEVER_REPLACED = IMAGE_SUFFIXES | {".safetensors", ".npz", ".npy", ".json", ".toml", ".py"}
_OPENING_BYTES = 4096


def with_locations(recipe: SomeRecipe) -> SomeRecipe:
    """The recipe with absolute paths, so that the run can be used from any folder."""
    if recipe.data.path is None:
        raise ValueError("say where the images are, with --data or the recipe's data.path")
    located: dict[str, Any] = {
        "data.path": locate(recipe.data.path),
        "evaluation.ood": [locate(source) for source in recipe.evaluation.ood],
        "evaluation.shifted": [locate(source) for source in recipe.evaluation.shifted],
    }
    for key in ("model.pretrained", "evaluation.corrupted_data"):
        typed = recipe.settings()[key]
        if typed and (path := Path(typed).expanduser()).exists():
            located[key] = str(path.resolve())
    return changed(recipe, located)


def ready_to_train(recipe: Recipe) -> Recipe:
    """As `with_locations`, with the model's name and weights checked too."""
    recipe = with_locations(changed(recipe, {"model.name": check_model_name(recipe.model.name)}))
    weights = recipe.model.pretrained
    if weights and weights.endswith(".safetensors"):
        existing(weights)
    return recipe


def meant_for(recipe: Recipe, out: Path) -> Recipe:
    """Where `out` holds a run, what `recipe` does not give comes from that run's own."""
    if not (out / RECORD_FILE).is_file():
        return recipe
    return validated(
        Recipe, read_record(out)["recipe"].model_dump(), recipe.settings(exclude_unset=True)
    )


def read_record(run: Path) -> dict[str, Any]:
    """The content of a run's `run.json`, with its recipe checked."""
    record = read_json(check_run(run) / RECORD_FILE, RUN_FORMAT)
    return record | {"recipe": stored_recipe(record["recipe"])}


def check_run(run: str | os.PathLike) -> Path:
    path = existing(Path(run))
    if not (path / RECORD_FILE).is_file():
        inside = sorted(str(record.parent) for record in path.glob(f"*/{RECORD_FILE}"))
        hint = f"; it holds the runs {', '.join(inside)}" if inside else ""
        raise ValueError(f"{path} is no run folder: it has no {RECORD_FILE}{hint}")
    return path


def _belongs_to_run(path: Path) -> bool:
    folder = path.parent.parent if path.parent.name == "outcomes" else path.parent
    has_its_name = path.name.lower() in _RUN_FILES or path.suffix == ".safetensors"
    return has_its_name and (folder / RECORD_FILE).is_file()


def _with_contents(source: Path) -> list[Path]:
    """A run stands for its files too, and for the table that it was trained on."""
    if not (source / RECORD_FILE).is_file():
        return [source]
    files = [path for path in source.iterdir() if _belongs_to_run(path)]
    return [*files, Path(read_record(source)["recipe"].data.path)]


def check_output(
    out: str | os.PathLike, inputs: Iterable[str | Path] = (), text: bool = True
) -> Path:
    """Every command's result file passes through here. It may replace only an earlier result.

    Args:
        inputs: What the command reads, under any spelling.
        text: Whether the result is a table or a page. Other results carry `MAKER` near their start.
    """
    path = Path(out).expanduser()
    if path.is_dir():
        raise ValueError(f"{out} is a folder; name a file for the result")
    above = next(p for p in path.absolute().parents if p.exists())
    if not above.is_dir():
        raise ValueError(f"cannot write {out}: {above} is a file")
    cause = "is one of a run's own files" if _belongs_to_run(path.resolve()) else None
    if cause is None and path.is_file() and path.stat().st_size:
        with path.open("rb") as file:
            opening = file.read(_OPENING_BYTES)
        read = (file for source in inputs for file in _with_contents(Path(source)))
        foreign = path.resolve().suffix.lower() in _NEVER_REPLACED or b"\0" in opening
        if any(file.exists() and path.samefile(file) for file in read):
            cause = "is one of this command's inputs"
        elif foreign if text else MAKER.encode() not in opening:
            cause = "holds something other than an earlier result"
    if cause:
        raise ValueError(f"{out} {cause}, and would be lost; choose another --out")
    return path
