"""The inputs from which each draw's BatchNorm statistics are estimated."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

_ROWS_RENEWED_PER_STEP = 8


def reference_size(elements_per_example: int) -> int:
    """256 small images, down to 32 large ones, whose many pixels give as good an estimate."""
    return max(32, min(256, 2**20 // elements_per_example))


@dataclass(frozen=True, eq=False)
class DrawStatistics:
    """The BatchNorm statistics of a model's first draws, with which it needs no reference inputs.

    Attributes:
        tensors: `[draw, channel]`, by the name of the buffer.
        network_checksum: Of the weights and scales that they fit.
        reference_checksum: Of the inputs that they were estimated from.
    """

    tensors: dict[str, Tensor]
    seed: int
    antithetic: bool
    network_checksum: int
    reference_checksum: int | None

    def __len__(self) -> int:
        return len(next(iter(self.tensors.values())))


class ReferenceInputs(nn.Module):
    """Recent training inputs, unless the user has fixed a set.

    They are extra state and no buffer, because their number changes and DDP broadcasts buffers.
    """

    def __init__(self) -> None:
        super().__init__()
        self.inputs: Tensor | None = None
        self.statistics: DrawStatistics | None = None
        self.fixed = False
        self._rows_seen = 0

    def fix(self, inputs: Tensor | None) -> None:
        self.inputs = None if inputs is None else inputs.detach().clone()
        self.fixed = inputs is not None

    def observe(self, batch: Tensor) -> None:
        if self.fixed:
            return
        batch, kept = batch.detach(), self.inputs
        capacity = reference_size(batch[0].numel())
        if kept is None or kept.shape[1:] != batch.shape[1:]:
            self.inputs = batch[:capacity].clone()
        elif len(kept) < capacity:
            self.inputs = torch.cat([kept.to(batch), batch[: capacity - len(kept)]])
        else:
            # The rows move on with each call, so several particles on one batch add different ones.
            count = min(_ROWS_RENEWED_PER_STEP, len(batch))
            rows = self._rows_seen + torch.arange(count, device=kept.device)
            self._rows_seen += len(rows)
            kept[rows % len(kept)] = batch[rows % len(batch)].to(kept)

    def get_extra_state(self) -> Tensor:
        return torch.empty(0) if self.inputs is None else self.inputs.clone()

    def set_extra_state(self, state: Tensor) -> None:
        self.inputs = state.clone() if state.numel() else None
        self.fixed = self.fixed and self.inputs is not None
