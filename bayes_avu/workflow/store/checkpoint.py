"""The state of training between two steps."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from bayes_avu._support.tensor_files import read_tensors, write_tensors
from bayes_avu.errors import NonFiniteError
from bayes_avu.models.weights import load_state

CHECKPOINT_FORMAT = ("checkpoint", 2)


@dataclass
class Progress:
    """
    Attributes:
        member: The network being trained. Only an ensemble has more than one.
        step: Its steps so far.
        sums: Of the loss's three terms over this epoch's steps.
        seconds: Spent on this epoch's steps.
        avuc_state: The threshold and the warm-up.
        origin: That of the run's record. So too `term`.
    """

    member: int = 0
    step: int = 0
    sums: list[float] = field(default_factory=lambda: [0.0] * 3)
    seconds: float = 0.0
    avuc_state: dict[str, Any] | None = None
    history: list[dict[str, Any]] = field(default_factory=list)
    origin: str | None = None
    term: str | None = None


def write_checkpoint(
    path: Path, model: nn.Module, optimizer: torch.optim.Optimizer, progress: Progress
) -> None:
    tensors = {f"model/{name}": tensor for name, tensor in model.state_dict().items()}
    for index, state in optimizer.state_dict()["state"].items():
        tensors |= {f"optimizer/{index}/{name}": tensor for name, tensor in state.items()}
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise NonFiniteError("the weights or their gradients are not finite")
    write_tensors(path, *CHECKPOINT_FORMAT, tensors, asdict(progress))


def read_checkpoint(path: Path, model: nn.Module) -> tuple[Progress, dict[int, dict[str, Tensor]]]:
    """Load the weights into `model`. Returns the progress and the optimiser's state."""
    tensors, header = read_tensors(path, *CHECKPOINT_FORMAT)
    weights, optimizer_state = {}, dict[int, dict[str, Tensor]]()
    for key, tensor in tensors.items():
        owner, *index, name = key.split("/")
        if owner == "model":
            weights[name] = tensor
        else:
            optimizer_state.setdefault(int(index[0]), {})[name] = tensor
    try:
        load_state(model, weights)
    except RuntimeError as error:
        raise ValueError(f"{path} holds another network; delete it to start again") from error
    return Progress(**header), optimizer_state


def restore_optimizer(
    optimizer: torch.optim.Optimizer, state: dict[int, dict[str, Tensor]]
) -> None:
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
    # Files hold plain layouts. In another layout than its parameter, a moment is rounded by
    # other instructions, and the run would differ in the last bit.
    for parameter, moments in optimizer.state.items():
        for name, tensor in moments.items():
            if tensor.ndim:
                moments[name] = torch.empty_like(parameter).copy_(tensor)
