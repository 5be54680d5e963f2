"""Count the reads of a tensor's value in one training step. On a GPU, each waits for the device.

A CPU reads freely and so checks more. The count is taken with those checks off, as they are there.
"""

import sys
import traceback
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from bayes_avu import runs
from bayes_avu.workflow.config.recipe_files import read_recipe
from bayes_avu.workflow.training.network import new_model
from bayes_avu.workflow.training.trainer import Objective

READS = ("_local_scalar_dense", "nonzero", "masked_select", "equal", "is_nonzero")


class Reads(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.places = Counter[str]()

    def __torch_dispatch__(self, func: Any, _: Any, args: tuple = (), kwargs: Any = None) -> Any:
        masked = "index" in func.__name__ and any(
            getattr(own, "dtype", None) == torch.bool
            for a in args
            if isinstance(a, list)
            for own in a
        )
        if masked or func.overloadpacket.__name__ in READS:
            frame = next(
                f for f in traceback.extract_stack()[-2::-1] if "/torch/" not in f.filename
            )
            self.places[f"{Path(frame.filename).name}:{frame.lineno}"] += 1
        return func(*args, **kwargs or {})


def main() -> None:
    for module in list(sys.modules.values()):
        if "can_read_freely" in vars(module):
            vars(module)["can_read_freely"] = lambda _: False
    x, y = torch.randn(32, 3, 32, 32), torch.arange(32) % 10
    for method in dict.fromkeys(own.trained_as for own in runs.METHODS.values()):
        recipe = read_recipe(None, {"method": method, "avuc.threshold": 1.0})
        objective = Objective(new_model(recipe, list("0123456789"), 1000, x.device), 0, recipe, 10)
        for _ in range(12):  # The first steps also collect the reference inputs.
            with Reads() as reads:
                objective(x, y).backward()
        print(f"{method:14}{reads.places.total()} reads a step", dict(reads.places) or "")


if __name__ == "__main__":
    main()
