"""The plan with its coins, which is written once, before the first check."""

from pathlib import Path

import torch

from bayes_avu._support.tensor_files import read_tensors, write_tensors
from bayes_avu.posthoc.spot_checks import CheckPlan, Count

PLAN_FILE, PLAN_FORMAT = "plan.safetensors", ("spot checks", 3)
_COLUMNS = ("rows", "labels", "doubts", "coins")


def write_plan(folder: Path, plan: CheckPlan, pictures: int, problems: dict[int, str]) -> None:
    """`problems` and any pictures beyond the first `pictures` stay outside the claim for good."""
    tensors = {name: torch.from_numpy(getattr(plan, name)) for name in _COLUMNS}
    header = {"counts": plan.counts, "pictures": pictures, "problems": list(problems.items())}
    write_tensors(folder / PLAN_FILE, *PLAN_FORMAT, tensors, header)


def read_plan(folder: Path, pictures: int) -> tuple[CheckPlan, dict[int, str]]:
    """The plan, and why each of today's `pictures` that lies outside it does."""
    tensors, header = read_tensors(folder / PLAN_FILE, *PLAN_FORMAT)
    counts = tuple(Count(*count) for count in header["counts"])
    outside = dict(header["problems"])
    outside |= dict.fromkeys(
        range(header["pictures"], pictures), "it was added after the spot checks began"
    )
    return CheckPlan(**{name: tensors[name].numpy() for name in _COLUMNS}, counts=counts), outside
