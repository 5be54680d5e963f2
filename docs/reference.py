"""A MkDocs hook: on the site, the two reference pages get the details that the code holds."""

import re
from typing import Any

_ROW = re.compile(r"^\| (`.*?) \|.*\|(.*)\|$", re.MULTILINE)
# These are loaded lazily, or lie outside the package in a checkout, so the source cannot tell.
_PLACES = {
    "runs.Run": "bayes_avu.workflow.run.Run",
    "runs.Job": "bayes_avu.review.job.Job",
    "models": "models",
}
_UNLISTED = """
::: bayes_avu.inference.network.BayesianNetwork
    options: {members: [__init__]}

::: models.builders.ResNetBuilder.__call__

::: models.builders.BayesianResNetBuilder.__call__
"""
_COMMANDS = """
::: mkdocs-click
    :module: bayes_avu.cli
    :command: main
    :prog_name: bayes-avu
    :depth: 1
    :style: table
"""


def listed(page: str) -> dict[str, list[str]]:
    """Each name in the page's tables, with the members or options of its row."""
    return {
        name: re.findall("`(.+?)`", members)
        for names, members in _ROW.findall(page)
        for name in re.findall("`(.+?)`", names)
    }


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    if page.file.src_uri == "commands.md":
        return markdown + _COMMANDS
    if page.file.src_uri != "api.md":
        return markdown
    blocks = [markdown, "## In detail\n"]
    for name, members in listed(markdown).items():
        shown = "true" if name == "errors" else members
        blocks.append(f"::: {_PLACES.get(name, f'bayes_avu.{name}')}")
        blocks.append(f"    options: {{members: {shown}, inherited_members: true}}\n")
    return "\n".join(blocks) + _UNLISTED
