"""BatchNorm for one draw of the weights: its own statistics, and merging it into convolutions."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from bayes_avu._support.torch_internals import (
    batch_norm_layers,
    forward_hook_ids,
    reads_values,
    record_operations,
    tensors_in,
)
from bayes_avu.errors import warn
from bayes_avu.networks.copies import State, private_copy
from bayes_avu.networks.functional import Inputs, call

# Fixed, so that a draw's statistics do not depend on the memory allowed.
_ELEMENTS_PER_PASS = 2**20
_LEAST_PER_PASS = 16
_MOST_ELEMENTS_PER_PASS = 2_500_000  # Those 16 at 224 pixels. Larger images go in fewer.
_ROWS_RENEWED_PER_STEP = 8


def warn_if_batch_dependent(net: nn.Module) -> None:
    if any(layer.running_mean is None for layer in batch_norm_layers(net).values()):
        warn(
            "the network has BatchNorm layers with track_running_stats=False, so each answer "
            "depends on the other examples in its batch"
        )


def prepare_for_estimation(net: nn.Module, names: Collection[str]) -> None:
    """Make these layers of a private copy record the plain average of the batches they see."""
    like = next(net.parameters())
    layers = batch_norm_layers(net)
    for layer in (layers[name] for name in names):
        layer.momentum = None
        layer.track_running_stats = True
        if layer.running_mean is None:
            layer.running_mean = like.new_zeros(layer.num_features)
            layer.running_var = like.new_ones(layer.num_features)
            layer.num_batches_tracked = like.new_zeros((), dtype=torch.long)


def examples_per_pass(reference: Tensor) -> int:
    each = reference[0].numel()
    count = max(_LEAST_PER_PASS, _ELEMENTS_PER_PASS // each)
    return min(len(reference), count, max(3, _MOST_ELEMENTS_PER_PASS // each))


def estimate_statistics(net: nn.Module, names: Collection[str], reference: Tensor) -> dict:
    """Running means and variances, by buffer name, of these layers of a prepared private `net`."""
    layers: dict[str, Any] = {name: net.get_submodule(name) for name in names}
    passes = defaultdict(list)
    for part in reference.tensor_split(math.ceil(len(reference) / examples_per_pass(reference))):
        for layer in layers.values():
            layer.reset_running_stats()
            layer.training = True
        net(part)
        for name, layer in layers.items():
            passes[name].append(torch.stack([layer.running_mean, layer.running_var]))

    statistics = {}
    for name, moments in passes.items():
        means, variances = torch.stack(moments).unbind(1)
        statistics[f"{name}.running_mean"] = means.mean(0)
        statistics[f"{name}.running_var"] = variances.mean(0) + means.var(0, correction=0)
    return statistics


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
        frozen: The layers that were frozen then.
    """

    tensors: dict[str, Tensor]
    seed: int
    antithetic: bool
    network_checksum: int
    reference_checksum: int | None
    frozen: tuple[str, ...]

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
        self.register_state_dict_post_hook(_save_progress)
        self.register_load_state_dict_pre_hook(_load_progress)

    def fix(self, inputs: Tensor | None) -> None:
        self.inputs = None if inputs is None else inputs.detach().clone()
        self.fixed = inputs is not None

    def observe(self, batch: Tensor) -> None:
        if self.fixed:
            return
        batch = batch.detach()
        kept = self.inputs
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


def _save_progress(reference: Any, state: dict, prefix: str, *_: object) -> None:
    """With it, resumed training collects the very inputs that it would have."""
    if reference.inputs is not None:
        state[f"{prefix}progress"] = torch.tensor([reference.fixed, reference._rows_seen])


def _load_progress(reference: Any, state: dict, prefix: str, *_: object) -> None:
    fixed, rows_seen = state.pop(f"{prefix}progress", (reference.fixed, 0))
    reference.fixed = bool(fixed)
    reference._rows_seen = int(rows_seen)


_FOLDABLE: dict[type, type] = {
    nn.Conv1d: nn.BatchNorm1d,
    nn.Conv2d: nn.BatchNorm2d,
    nn.Conv3d: nn.BatchNorm3d,
}
_CONVOLUTIONS = (torch.conv1d, torch.conv2d, torch.conv3d)


def foldable_pairs(net: nn.Module, x: Inputs) -> dict[str, str]:
    """Convolutions, by name, whose output on `x` goes to one BatchNorm and nowhere else."""
    net = private_copy(net)
    layers = dict(net.named_modules())
    # A layer is known by a tensor of its own.
    owners = {id(m.weight): name for name, m in layers.items() if type(m) in _FOLDABLE}
    owners |= {id(m.running_mean): name for name, m in batch_norm_layers(net).items()}
    steps, reads = record_operations(lambda: call(net, x))
    made_by = {}
    pairs = {}
    for operation, args, kwargs, result in steps:
        if reads_values(operation):  # Other inputs may take another way.
            return {}
        ids = list(map(id, tensors_in((args, kwargs))))
        owner = owners.get(ids[1], "") if len(ids) > 1 else ""
        if owner and operation in _CONVOLUTIONS:
            made_by[id(result)] = owner
        is_norm = owner and operation is nn.functional.batch_norm
        if is_norm and ids[0] in made_by and reads[ids[0]] == reads[ids[1]] == 1:
            pairs[made_by[ids[0]]] = owner
    names_of = Counter(id(tensor) for _, tensor in net.named_parameters(remove_duplicate=False))

    def is_used_once(layer: nn.Module) -> bool:
        is_stock = not forward_hook_ids(layer) and "forward" not in vars(layer)
        return is_stock and all(reads[id(p)] == names_of[id(p)] == 1 for p in layer.parameters())

    return {
        conv: norm
        for conv, norm in pairs.items()
        if type(layers[norm]) is _FOLDABLE[type(layers[conv])]
        and is_used_once(layers[conv])
        and is_used_once(layers[norm])
    }


def without_batch_norms(net: nn.Module, pairs: dict[str, str]) -> nn.Module:
    """A private copy, which needs the state that `folded_state` gives."""
    net = private_copy(net)
    for conv, norm in pairs.items():
        net.get_submodule(conv).bias = nn.Parameter(torch.empty(0))
        net.set_submodule(norm, nn.Identity())
    return net


def folded_state(net: nn.Module, pairs: dict[str, str], state: State) -> dict[str, Tensor]:
    """From tensors to put into `net`, to those to put into `without_batch_norms(net, pairs)`."""
    state = dict(state)

    def take(layer: str, name: str, absent: float = 0) -> Any:
        value = state.pop(f"{layer}.{name}", getattr(net.get_submodule(layer), name))
        return absent if value is None else value

    for conv, norm in pairs.items():
        gain = take(norm, "weight", 1) * (take(norm, "running_var") + take(norm, "eps")).rsqrt()
        centred_bias = take(conv, "bias") - take(norm, "running_mean")
        weight = take(conv, "weight")
        state[f"{conv}.weight"] = weight * gain.reshape(-1, *[1] * (weight.ndim - 1))
        state[f"{conv}.bias"] = centred_bias * gain + take(norm, "bias")
    return state
