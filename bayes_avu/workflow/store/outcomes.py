"""Each evaluated set's per-example outcomes, in a file named for all that they depend on."""

from collections.abc import Mapping
from pathlib import Path

from bayes_avu._support.tensor_files import read_tensors, write_tensors
from bayes_avu.core.outcomes import Outcomes

OUTCOMES_FORMAT = ("outcomes", 2)


def write_outcomes(path: Path, by_method: Mapping[str, Outcomes]) -> None:
    tensors = {
        f"{method}/{name}": tensor
        for method, outcomes in by_method.items()
        for name, tensor in outcomes.tensors().items()
    }
    first = next(iter(by_method.values()))
    header = {"num_draws": first.num_draws, "num_classes": first.num_classes, "key": path.stem}
    write_tensors(path, *OUTCOMES_FORMAT, tensors, header)


def read_outcomes(path: Path) -> dict[str, Outcomes]:
    try:
        tensors, header = read_tensors(path, *OUTCOMES_FORMAT)
        if header.pop("key", path.stem) != path.stem:
            raise ValueError("it was made for another set or run")
    except (ValueError, FileNotFoundError) as error:
        raise ValueError(
            f"{path} is missing, damaged or another run's; evaluate makes it again"
        ) from error
    columns: dict[str, dict] = {}
    for key, tensor in tensors.items():
        method, name = key.split("/")
        columns.setdefault(method, {})[name] = tensor
    return {method: Outcomes(**header, **own) for method, own in columns.items()}


def is_whole(path: Path) -> bool:
    try:
        return bool(read_outcomes(path))
    except ValueError:
        return False
