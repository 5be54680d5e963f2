"""Lists every public name, member, parameter and flag. Run in a release, it prints that listing.

PYTHONPATH=RELEASE python tests/public_surface.py > tests/fixtures/surface-RELEASE.json
"""

import inspect
import json
from importlib import import_module
from importlib.util import find_spec

from bayes_avu.cli import main

MODULES = ("", ".errors", ".metrics", ".models", ".plots", ".runs")


def _parameters(function):
    """Each as `name`, with `*` before it if it is keyword-only and `=` after it if optional."""
    marks = {"VAR_POSITIONAL": "...", "KEYWORD_ONLY": "*", "VAR_KEYWORD": "**"}
    try:
        found = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    return [marks.get(p.kind.name, "") + p.name + "=" * (p.default is not p.empty) for p in found]


def _members(kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("bayes_avu")]
    names = {n for base in ours for n in (*vars(base), *vars(base).get("__annotations__", ()))}
    return sorted(name for name in names if not name.startswith("_"))


def surface():
    listing = {}
    for module in (import_module(f"bayes_avu{m}") for m in MODULES if find_spec(f"bayes_avu{m}")):
        for name in getattr(module, "__all__", [n for n in vars(module) if n[0] != "_"]):
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            listing[path] = _parameters(value)
            for member in _members(value) if inspect.isclass(value) else ():
                listing[f"{path}.{member}"] = _parameters(getattr(value, member, None))
    for name, command in main.commands.items():
        for flag in (flag for parameter in command.params for flag in parameter.opts):
            listing[f"bayes-avu {name} {flag if flag[0] == '-' else ''}".strip()] = []
    return listing


if __name__ == "__main__":
    rows = (f"{json.dumps(name)}: {json.dumps(own)}" for name, own in sorted(surface().items()))
    print("{", ",\n".join(rows), "}", sep="\n")
