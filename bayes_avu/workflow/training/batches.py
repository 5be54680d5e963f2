"""Training batches. Each is a function of the seed and the step, so a run can resume anywhere."""

from collections.abc import Iterator

import torch
from torch import Tensor

from bayes_avu._support.ranks import rank, world_size
from bayes_avu._support.runtime import in_workers
from bayes_avu._support.seeding import seeded_generator
from bayes_avu.core.preprocessing import Preprocessing
from bayes_avu.data.augmentation import Augmentation
from bayes_avu.data.images import Images
from bayes_avu.workflow.config.recipe import Recipe


class TrainingBatches:
    """This rank's part of each batch. An epoch leaves out the few images that fill no batch."""

    def __init__(
        self, images: Images, recipe: Recipe, preprocessing: Preprocessing, device: torch.device
    ) -> None:
        # A spawned worker belongs to no process group, so it could not ask for these.
        self.device, self.rank, self.ranks = device, rank(), world_size()
        self.images, self.seed, self.preprocessing = images, recipe.seed, preprocessing
        changes = recipe.augmentation.model_dump(exclude={"consistency"})
        self.augmentation = Augmentation(preprocessing.size, **changes)
        self.batch_size = min(recipe.training.batch_size, len(images))
        self.steps_per_epoch = len(images) // self.batch_size
        if self.batch_size < world_size():
            raise ValueError(f"a batch of {self.batch_size} cannot feed {world_size()} processes")

    def _inputs(self, images: Images, generator: torch.Generator) -> Tensor:
        pixels = images.pixels(**self.preprocessing.decoding)
        return self.preprocessing(self.augmentation(pixels, generator))

    def _make(self, order: Tensor, *keys: int) -> tuple[Tensor, Tensor]:
        batch = self.images[order[self.rank :: self.ranks].numpy()]
        generator = seeded_generator(self.seed, *keys, self.rank, "augment")
        labels = torch.tensor(batch.labels).repeat(self.augmentation.views)
        return self._inputs(batch, generator), labels

    def reference(self, size: int) -> Tensor:
        """`[example, channel, side, side]` inputs for BatchNorm's statistics, alike on all ranks.

        They are augmented, since the weights were fitted to the statistics of augmented batches.
        """
        generator = seeded_generator(self.seed, "reference")
        chosen = torch.randperm(len(self.images), generator=generator)[:size]
        inputs = self._inputs(self.images[chosen.numpy()], generator)
        # A large reference is run in parts, and the heavily augmented images come first.
        return inputs[torch.randperm(len(inputs), generator=generator)[:size]]

    def epoch(self, member: int, epoch: int, start: int = 0) -> Iterator[tuple[Tensor, Tensor]]:
        """`(x, y)` from the epoch's step `start` on."""
        shuffler = seeded_generator(self.seed, member, epoch, "order")
        orders = torch.randperm(len(self.images), generator=shuffler).split(self.batch_size)
        jobs = [(orders[i], member, epoch, i) for i in range(start, self.steps_per_epoch)]
        return in_workers(self._make, jobs, self.device)
