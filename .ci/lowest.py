"""Print the lowest version of each dependency that pyproject.toml allows, as pip's constraints."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement

project = tomllib.loads(Path("pyproject.toml").read_text(encoding="utf-8"))["project"]
lines = list(project["dependencies"])
for extra, requirements in project["optional-dependencies"].items():
    if extra not in ("test", "docs", "lint", "benchmark"):
        lines += requirements
for requirement in map(Requirement, lines):
    applies = requirement.marker is None or requirement.marker.evaluate()
    # Each release of torch is several gigabytes.
    if applies and requirement.name not in ("torch", "torchvision", "bayes-avu"):
        (floor,) = (bound.version for bound in requirement.specifier if bound.operator == ">=")
        print(f"{requirement.name}=={floor}")
