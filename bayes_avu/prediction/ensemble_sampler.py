"""Logits from ordinary networks: one, a deep ensemble, or MC dropout."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from bayes_avu._support.seeding import seeded_generator
from bayes_avu.inference.ensemble import CHANNEL_DROPOUTS, DROPOUTS, Ensemble
from bayes_avu.prediction.batchnorm import warn_if_batch_dependent
from bayes_avu.prediction.execution import chunk_size, evaluating, matched_to, run_in_chunks


@contextmanager
def _fixed_dropout_masks(net: nn.Module, seed: int, draw: int) -> Iterator[None]:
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

    with ExitStack() as hooks:
        hooks.enter_context(net.register_forward_pre_hook(rewind))
        for layer in net.modules():
            if isinstance(layer, DROPOUTS):
                hooks.enter_context(layer.register_forward_hook(drop))
        yield


class EnsembleSampler:
    origin = None

    def __init__(self, ensemble: Ensemble, num_samples: int, seed: int, memory: int) -> None:
        warn_if_batch_dependent(ensemble)
        self.ensemble, self.seed, self.memory = ensemble, seed, memory
        self.num_draws = num_samples if ensemble.dropout else len(ensemble.members)
        self._chunks: dict[tuple[int, torch.Size], int] = {}

    def logits(self, x: Tensor, draws: range) -> Tensor:
        with evaluating(self.ensemble):
            each = [self._draw_logits(x, draw) for draw in draws]
        if len(shapes := {tuple(logits.shape) for logits in each}) > 1:
            raise ValueError(f"the networks return logits of different shapes: {sorted(shapes)}")
        return torch.stack(each)

    def _draw_logits(self, x: Tensor, draw: int) -> Tensor:
        index = draw % len(self.ensemble.members)
        member = self.ensemble.members[index]
        x, key = matched_to(member, x), (index, x.shape[1:])
        if key not in self._chunks:
            self._chunks[key] = chunk_size(member, x, self.memory)
        with ExitStack() as masks:
            if self.ensemble.dropout:
                masks.enter_context(_fixed_dropout_masks(member, self.seed, draw))
            return run_in_chunks(member, x, self._chunks[key]).cpu()
