"""A run's uncalibrated answers on the study's sets, kept on disk so that each is predicted once."""

import hashlib
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from bayes_avu import Calibration, Prediction, corrupt, perturb, predict, runs
from study import other_shifts
from study.protocol import TUNING_CORRUPTIONS

Place = tuple[str, int]
"""A corruption and its level."""

PERTURBED_IMAGES, MOST_COPIES = 4000, 8  # As in a run.
IMAGES_PER_BATCH = 250
CLEAN: Place = ("test", 0)


@dataclass
class Answers:
    """On test images, under the corruptions that no setting was chosen on."""

    run: runs.Run
    device: str

    @cached_property
    def model(self):
        usual = torch.accelerator.current_accelerator(check_available=True) or "cpu"
        return self.run.model.to(usual if self.device == "auto" else self.device)

    @cached_property
    def validation(self) -> Prediction:
        return self.run.validation

    @cached_property
    def for_temperature(self) -> tuple[Tensor, Tensor]:
        return self.run.images("calibration")

    @cached_property
    def halves(self) -> tuple[Prediction, Prediction]:
        """The validation images that fit a temperature, and those that fit a rule."""
        first = len(self.for_temperature[1])
        return self.validation[:first], self.validation[first:]

    def kept(
        self, make: Callable[[], dict[str, Tensor]], images: tuple[Tensor, Tensor], how: str = ""
    ) -> dict[str, Tensor]:
        """What `make` gives, in a file named after all that it depends on, so none goes stale.

        Args:
            images: Pixels and labels.
            how: Whatever else it depends on, beside the model's file.
        """
        key = hashlib.sha256((self.run.path / "model.safetensors").read_bytes() + how.encode())
        for tensor in images:
            key.update(tensor.numpy().tobytes())
        path = self.run.path / "study" / f"{key.hexdigest()[:24]}.safetensors"
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            tensors = {name: tensor.contiguous() for name, tensor in make().items()}
            save_file(tensors, scratch := path.with_suffix(".partial"))
            scratch.replace(path)
        return load_file(path)

    def predicted(self, pixels: Tensor, labels: Tensor) -> Prediction:
        def make() -> dict[str, Tensor]:
            found = predict(
                self.model, map(self.model.preprocessing, pixels.split(IMAGES_PER_BATCH))
            )
            return {"logits": found.logits, "layer_novelty": found.layer_novelty}

        columns = self.kept(make, (pixels, labels))
        return Prediction(labels=labels, views=self.validation.views, **columns)

    @cached_property
    def perturbed(self) -> Prediction:
        """On copies of the images that fit a temperature."""
        pixels, labels = self.for_temperature
        copies = min(MOST_COPIES, math.ceil(PERTURBED_IMAGES / len(labels)))
        each = [perturb(pixels, seed=copy) for copy in range(copies)]
        return self.predicted(torch.cat(each), labels.repeat(copies))

    @cached_property
    def originals(self) -> tuple[Tensor, Tensor]:
        return self.run.images("test", self.run.settings["evaluation.limit"])

    @cached_property
    def clean(self) -> Prediction:
        return self.predicted(*self.originals)

    def places(self) -> Iterator[Place]:
        settings = self.run.settings
        names = [n for n in settings["evaluation.corruptions"] if n not in TUNING_CORRUPTIONS]
        return itertools.product(names, settings["evaluation.levels"])

    def shift(self, pixels: Tensor, place: Place) -> Tensor:
        return corrupt(pixels, *place)

    def corrupted(self, place: Place) -> tuple[Tensor, Tensor]:
        """Each set has its own sample, so that all together cover the images. Runs share them."""
        (pixels, labels), size = self.originals, self.run.settings["evaluation.shift_limit"]
        shuffler = torch.Generator().manual_seed(list(self.places()).index(place))
        chosen = torch.randperm(len(labels), generator=shuffler)[:size]
        return self.shift(pixels[chosen], place), labels[chosen]

    @cached_property
    def shifted(self) -> dict[Place, Prediction]:
        return {place: self.predicted(*self.corrupted(place)) for place in self.places()}

    def out_of_distribution(self, source: str) -> Prediction:
        pixels = self.run.foreign_images(source, self.run.settings["evaluation.limit"])
        return self.predicted(pixels, torch.zeros(len(pixels), dtype=torch.long)).with_labels(None)

    def adapted(self, calibration: Calibration) -> dict[Place, Prediction]:
        """For the clean and the shifted sets: what `decide(adapt=True)` answers."""
        model = self.model
        model.calibration = calibration

        def decided(pixels: Tensor, labels: Tensor) -> Prediction:
            # The clean images are stored class by class, and the other sets are mixed.
            order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))

            def make() -> dict[str, Tensor]:
                return {"probs": torch.tensor(model.decide(list(pixels[order]), adapt=True).probs)}

            found = self.kept(make, (pixels, labels), f"adapted, {calibration!r}")
            return Prediction.from_probs(found["probs"], labels[order])

        shifted = {place: decided(*self.corrupted(place)) for place in self.places()}
        return {CLEAN: decided(*self.originals)} | shifted


class OtherShifts(Answers):
    """On test images, under shifts that are no corruption."""

    def places(self) -> Iterator[Place]:
        return itertools.product(other_shifts.OTHER_SHIFTS, other_shifts.LEVELS)

    def shift(self, pixels: Tensor, place: Place) -> Tensor:
        return other_shifts.shift(pixels, *place)


class ValidationAnswers(Answers):
    """On validation images alone. Those that fit no temperature are shifted."""

    LEVELS = (2, 4)

    @cached_property
    def originals(self) -> tuple[Tensor, Tensor]:
        return self.run.images("deferral")

    @cached_property
    def clean(self) -> Prediction:
        return self.validation

    def places(self) -> Iterator[Place]:
        return itertools.product(TUNING_CORRUPTIONS, self.LEVELS)
