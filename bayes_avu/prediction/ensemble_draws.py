"""Logits from ordinary networks: one, a deep ensemble, or MC dropout."""

from functools import partial

import torch
from torch import Tensor, nn

from bayes_avu._support.seeding import seeded_generator
from bayes_avu.core.sampling import Sampling
from bayes_avu.networks.chunks import chunk_size, matched_to, run_in_chunks
from bayes_avu.networks.copies import private_copy
from bayes_avu.prediction.batchnorm import warn_if_batch_dependent
from bayes_avu.prediction.descriptors import Describer

CHANNEL_DROPOUTS = (nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)
DROPOUTS = (nn.Dropout, *CHANNEL_DROPOUTS)


def _fix_dropout_masks(net: nn.Module, seed: int, draw: int) -> None:
    generator = seeded_generator(seed, draw, "dropout")
    start = generator.get_state()

    def rewind(*_: object) -> None:
        generator.set_state(start)

    def drop(layer: nn.Dropout, _: object, output: Tensor) -> Tensor:
        shape = output.shape[1:]
        if isinstance(layer, CHANNEL_DROPOUTS):
            shape = torch.Size([shape[0], *[1] * (len(shape) - 1)])
        kept = torch.rand(shape, generator=generator, device="cpu") >= layer.p
        return output * (kept / max(1 - layer.p, 1e-12)).to(output)

    net.register_forward_pre_hook(rewind)
    for layer in net.modules():
        if isinstance(layer, DROPOUTS):
            layer.register_forward_hook(drop)


class EnsembleDraws:
    origin = None

    def __init__(self, members: nn.ModuleList, sampling: Sampling, dropout: bool = False) -> None:
        warn_if_batch_dependent(members)
        self.members, self.dropout = members, dropout
        self.seed, self.memory = sampling.seed, int(sampling.max_memory_mb * 2**20)
        self.num_draws = sampling.num_samples if dropout else len(members)
        self._chunks: dict[tuple[int, torch.Size], int] = {}

    def mean_network(self) -> nn.Module:
        return private_copy(self.members[0])

    def network(self, draw: int) -> nn.Module:
        net = private_copy(self.members[draw % len(self.members)])
        if self.dropout:
            _fix_dropout_masks(net, self.seed, draw)
        return net

    def logits(self, x: Tensor, draws: range, describer: Describer | None = None) -> Tensor:
        if describer is not None and (self.dropout or draws.start):
            self._run(self.mean_network(), 0, x, describer)
            describer = None
        each = [self._run(self.network(d), d, x, None if d else describer) for d in draws]
        if len(shapes := {tuple(logits.shape) for logits in each}) > 1:
            raise ValueError(f"the networks return logits of different shapes: {sorted(shapes)}")
        return torch.stack(each)

    def _run(self, net: nn.Module, draw: int, x: Tensor, describer: Describer | None) -> Tensor:
        x, key = matched_to(net, x), (draw % len(self.members), x.shape[1:])
        if key not in self._chunks:
            self._chunks[key] = chunk_size(net, x, self.memory)
        forward = net if describer is None else partial(describer, net)
        return run_in_chunks(forward, x, self._chunks[key]).cpu()
