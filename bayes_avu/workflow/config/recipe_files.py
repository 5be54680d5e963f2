"""Recipes as TOML files, with overrides from the command line."""

import json
import tomllib
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from importlib.resources import files
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from bayes_avu.workflow.config.recipe import Recipe


def shipped_recipes() -> dict[str, Any]:
    entries = sorted(files("bayes_avu.recipes").iterdir(), key=lambda entry: entry.name)
    return {e.name.removesuffix(".toml"): e for e in entries if e.name.endswith(".toml")}


def _nearest_key(key: str) -> str:
    """Also finds a right name that stands in the wrong section."""
    known = list(Recipe().settings())
    spellings = {k.rpartition(".")[2]: k for k in reversed(known)} | {k: k for k in known}
    spellings |= {name: name for name in Recipe.model_fields}
    name = key.rpartition(".")[2]
    if name in spellings:
        return spellings[name]
    return spellings[get_close_matches(key, spellings, 1, cutoff=0)[0]]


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
    return f"{key} = {problem['input']!r}: {problem['msg']}"


def validated(content: Mapping[str, Any], overrides: Mapping[str, Any] | None = None) -> Recipe:
    """A recipe from nested `content`, and `overrides` under dotted keys."""
    content = dict(content)
    for key, value in (overrides or {}).items():
        section, _, name = key.partition(".")
        if name and isinstance(content.setdefault(section, {}), dict):
            content[section] = content[section] | {name: value}
        else:
            content[key] = value
    try:
        return Recipe.model_validate(content)
    except ValidationError as error:
        raise ValueError("in the recipe, " + "; ".join(map(_explain, error.errors()))) from error


def changed(recipe: Recipe, overrides: Mapping[str, Any]) -> Recipe:
    return validated(recipe.model_dump(), overrides)


def read_recipe(name_or_path: str | None, overrides: Mapping[str, Any] | None = None) -> Recipe:
    """A TOML file, a shipped recipe by name, or with `None` the defaults."""
    if name_or_path is None:
        return validated({}, overrides)
    shipped, path = shipped_recipes(), Path(name_or_path)
    file = path if path.is_file() else shipped.get(name_or_path.removesuffix(".toml"))
    if file is None:
        raise ValueError(
            f"{name_or_path!r} is no file, and none of the shipped recipes: {', '.join(shipped)}"
        )
    try:
        content = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"{name_or_path} is not TOML in UTF-8: {error}") from error
    if not content:
        raise ValueError(f"{name_or_path} is empty; leave the recipe out to use the defaults")
    return validated(content, overrides)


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
    """Its values are numbers, strings and lists of them, which TOML writes as JSON does."""
    lines = []
    for name, value in recipe.model_dump(exclude_none=True).items():
        if isinstance(value, dict):
            lines += ["", f"[{name}]"]
        pairs = value.items() if isinstance(value, dict) else [(name, value)]
        lines += [f"{key} = {json.dumps(item, ensure_ascii=False)}" for key, item in pairs]
    return "\n".join(lines) + "\n"
