"""Recipes as TOML files, with overrides from the command line."""

import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from importlib.resources import files
from pathlib import Path
from typing import Any, TypeVar, cast

import tomli_w
from pydantic import ValidationError

from bayes_avu.core.choices import did_you_mean
from bayes_avu.models.backbones import BACKBONES, origin_of, usual_weights
from bayes_avu.upgrade import upgraded_recipe
from bayes_avu.workflow.config.methods import METHODS
from bayes_avu.workflow.config.recipe import Recipe, ResolvedRecipe

SomeRecipe = TypeVar("SomeRecipe", bound=Recipe)

# Keys that begin so change neither the weights nor the calibration.
_HARMLESS_KEYS = ("evaluation.", "prediction.max_memory_mb", "data.download_folder", "data.path")


def shipped_recipes() -> dict[str, Path]:
    folder = Path(str(files("bayes_avu.recipes")))
    return {file.stem: file for file in sorted(folder.glob("*.toml"))}


def _nearest_key(key: str) -> str:
    """Also finds a right name that stands in the wrong section."""
    known = [*Recipe().settings(), *Recipe.model_fields]
    name = key.rpartition(".")[2]
    misplaced = [other for other in known if other.rpartition(".")[2] == name]
    return (misplaced or get_close_matches(key, known, cutoff=0))[0]


def _explain(problem: Mapping[str, Any]) -> str:
    key = ".".join(part for part in problem["loc"] if isinstance(part, str))
    if problem["type"] == "extra_forbidden":
        return f"unknown key {key}; did you mean {_nearest_key(key)}?"
    if problem["type"] == "value_error":
        return f"{key}: {problem['ctx']['error']}".removeprefix(": ")
    if problem["type"] == "model_type":
        return f"{key} is a section, [{key}], and no value"
    if key == "format_version":
        return f"format_version {problem['input']} is unknown to this release; upgrade bayes-avu"
    choices = re.findall(r"'(.+?)'", problem.get("ctx", {}).get("expected", ""))
    near = did_you_mean(problem["input"], choices)
    return f"{key} = {problem['input']!r}: {problem['msg']}{near}"


def _refusal(problems: Iterable[Mapping[str, Any]]) -> ValueError:
    return ValueError("in the recipe, " + "; ".join(map(_explain, problems)))


def validated(
    kind: type[SomeRecipe], content: Mapping[str, Any], overrides: Mapping[str, Any]
) -> SomeRecipe:
    """A recipe from nested `content`, and `overrides` under dotted keys."""
    content = dict(content)
    for key, value in overrides.items():
        section, _, name = key.partition(".")
        if name and isinstance(content.setdefault(section, {}), dict):
            content[section] = content[section] | {name: value}
        else:
            content[key] = value
    content = upgraded_recipe(content)
    if content.get("avuc"):  # Whoever sets the term's keys means to train with it.
        content.setdefault("method", "svi-avuc")
    rule = content.get("calibration")
    if isinstance(rule, dict) and rule.get("max_miss") and not rule.get("per_class"):
        content["calibration"] = {"max_risk": None} | rule  # A risk applies if it is asked for too.
    try:
        return kind.model_validate(content)
    except ValidationError as error:
        raise _refusal(error.errors()) from error


def stored_recipe(content: Mapping[str, Any]) -> ResolvedRecipe:
    return validated(ResolvedRecipe, content, {})


def changed(recipe: SomeRecipe, overrides: Mapping[str, Any]) -> SomeRecipe:
    return validated(type(recipe), recipe.model_dump(exclude_unset=True), overrides)


def recipe_differences(old: Recipe, new: Recipe, ignored: tuple[str, ...] = ()) -> str:
    """In words, but for harmless keys and those that begin with one of `ignored`."""
    before = old.settings()
    after = new.settings()
    return "; ".join(
        f"{key} was {before[key]!r} and is now {value!r}"
        for key, value in after.items()
        if value != before[key] and not key.startswith(_HARMLESS_KEYS + ignored)
    )


def check_overrides(overrides: Mapping[str, Any]) -> None:
    """Refuse a key or a value that no recipe could have. How keys go together is checked later."""
    try:
        validated(Recipe, {}, overrides)
    except ValueError as error:
        problems = cast(ValidationError, error.__cause__).errors()
        of_one_key = [problem for problem in problems if problem["type"] != "value_error"]
        if of_one_key:
            raise _refusal(of_one_key) from error


def recipes_to_compare(recipe: Recipe, methods: Iterable[str]) -> list[Recipe]:
    """Methods that differ only by a temperature share one run, named for the first of them.

    An adaptive one names the run, since only its runs fit it.
    """
    recipes: dict[str, Recipe] = {}
    for name in methods:
        of_method = changed(recipe, {"method": name})
        if METHODS[name].adaptive or METHODS[name].trained_as not in recipes:
            recipes[METHODS[name].trained_as] = of_method
    return list(recipes.values())


def _read_toml(name_or_path: str) -> dict[str, Any]:
    shipped = shipped_recipes()
    path = Path(name_or_path)
    file = path if path.is_file() else shipped.get(name_or_path.removesuffix(".toml"))
    if file is None:
        raise ValueError(
            f"{name_or_path!r} is no file, and none of the shipped recipes: {', '.join(shipped)}"
            + did_you_mean(name_or_path, [*shipped, *map(str, path.parent.glob("*.toml"))])
        )
    try:
        content = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"{name_or_path} is not TOML in UTF-8: {error}") from error
    if not content:
        raise ValueError(f"{name_or_path} is empty; leave the recipe out to use the defaults")
    return content


def read_recipe(
    name_or_path: str | os.PathLike | None, overrides: Mapping[str, Any] | None = None
) -> Recipe:
    """A TOML file, a shipped recipe by name, or with `None` the defaults."""
    content = {} if name_or_path is None else _read_toml(os.fspath(name_or_path))
    overrides = overrides or {}
    section = content.get("model")
    name = overrides.get("model.name")
    # The weights that a recipe names for its own model are not taken for another's.
    if isinstance(section, dict) and isinstance(name, str) and name != section.get("name"):
        weights = section.get("pretrained")
        usual = weights and weights == usual_weights(str(section.get("name")))
        if name not in BACKBONES or (usual and usual_weights(name)):
            overrides = {"model.pretrained": usual_weights(name), **overrides}
    recipe = validated(Recipe, content, overrides)
    origin_of(recipe.model.name)
    return recipe


def parse_overrides(assignments: Iterable[str]) -> dict[str, Any]:
    """`key=value` strings. A value is TOML, `none` for the default, or else plain text."""
    overrides = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise ValueError(
                f"--set needs key=value, such as training.epochs=5; got {assignment!r}"
            )
        try:
            value = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            value = None if text == "none" else text
        overrides[key] = value
    return overrides


def as_toml(recipe: Recipe) -> str:
    return tomli_w.dumps(recipe.model_dump(exclude_none=True))
