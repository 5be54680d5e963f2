"""A run's uncalibrated answers on the study's sets, kept on disk so that each is predicted once."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from bayes_avu import Calibration, DeferralRule, Prediction, corrupt, perturb, predict, runs
from study.protocol import TUNING_CORRUPTIONS

Place = tuple[str, int]
"""A corruption and its level."""

PERTURBED_COPIES = 4
IMAGES_PER_BATCH = 250
CLEAN: Place = ("test", 0)


def stored(path: Path, make: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        tensors = {name: tensor.contiguous() for name, tensor in make().items()}
        save_file(tensors, scratch := path.with_suffix(".partial"))
        scratch.replace(path)
    return load_file(path)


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
    def halves(self) -> tuple[Prediction, Prediction]:
        """The validation images that fit a temperature, and those that fit a rule."""
        whole, first = self.run.validation, len(self.run.images("calibration")[1])
        return whole[:first], whole[first:]

    def kept(self, name: str, make: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        return stored(self.run.path / "study" / f"{name}.safetensors", make)

    def predicted(self, name: str, images: Callable[[], tuple[Tensor, Tensor]]) -> Prediction:
        def make() -> dict[str, Tensor]:
            parts = zip(*(part.split(IMAGES_PER_BATCH) for part in images()), strict=True)
            found = predict(self.model, ((self.model.preprocessing(x), y) for x, y in parts))
            return {own: getattr(found, own) for own in ("logits", "labels", "layer_novelty")}

        return Prediction(**self.kept(name, make))

    @cached_property
    def perturbed(self) -> Prediction:
        """On copies of the images that fit a temperature."""

        def copies() -> tuple[Tensor, Tensor]:
            pixels, labels = self.run.images("calibration")
            each = [perturb(pixels, seed=copy) for copy in range(PERTURBED_COPIES)]
            return torch.cat(each), labels.repeat(PERTURBED_COPIES)

        return self.predicted("perturbed", copies)

    @cached_property
    def originals(self) -> tuple[Tensor, Tensor]:
        return self.run.images("test", self.run.settings["evaluation.limit"])

    @cached_property
    def clean(self) -> Prediction:
        return self.predicted("clean", lambda: self.originals)

    def places(self) -> Iterator[Place]:
        settings = self.run.settings
        names = [n for n in settings["evaluation.corruptions"] if n not in TUNING_CORRUPTIONS]
        return itertools.product(names, settings["evaluation.levels"])

    def corrupted(self, place: Place) -> tuple[Tensor, Tensor]:
        """Each set has its own sample, so that all together cover the images. Runs share them."""
        (pixels, labels), size = self.originals, self.run.settings["evaluation.shift_limit"]
        shuffler = torch.Generator().manual_seed(list(self.places()).index(place))
        chosen = torch.randperm(len(labels), generator=shuffler)[:size]
        return corrupt(pixels[chosen], *place), labels[chosen]

    def name_of(self, place: Place) -> str:
        return "{}-{}".format(*place)

    @cached_property
    def shifted(self) -> dict[Place, Prediction]:
        return {
            place: self.predicted(self.name_of(place), partial(self.corrupted, place))
            for place in self.places()
        }

    def foreign(self, source: str) -> Prediction:
        def images() -> tuple[Tensor, Tensor]:
            pixels = self.run.foreign_images(source, self.run.settings["evaluation.limit"])
            return pixels, torch.zeros(len(pixels), dtype=torch.long)

        return self.predicted("foreign", images).with_labels(None)

    def adapted(
        self, calibration: Calibration, rule: DeferralRule
    ) -> tuple[dict[Place, Prediction], dict[Place, Tensor]]:
        """For the clean and the shifted sets: what `decide(adapt=True)` answers, and accepts."""
        model = self.model
        model.calibration, model.deferral = calibration, rule

        def decided(place: Place) -> dict[str, Tensor]:
            pixels, labels = self.originals if place == CLEAN else self.corrupted(place)
            # The clean images are stored class by class, and the other sets are mixed.
            order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
            found = model.decide(list(pixels[order]), adapt=True)
            columns = {name: torch.tensor(getattr(found, name)) for name in ("probs", "accept")}
            return columns | {"labels": labels[order]}

        sets = {
            place: self.kept(f"adapted-{self.name_of(place)}", partial(decided, place))
            for place in (CLEAN, *self.places())
        }
        answers = {
            at: Prediction.from_probs(own["probs"], own["labels"]) for at, own in sets.items()
        }
        return answers, {at: own["accept"] for at, own in sets.items()}


class ValidationAnswers(Answers):
    """On validation images alone. Those that fit no temperature are shifted."""

    LEVELS = (2, 4)

    @cached_property
    def originals(self) -> tuple[Tensor, Tensor]:
        return self.run.images("deferral")

    @cached_property
    def clean(self) -> Prediction:
        return self.run.validation

    def places(self) -> Iterator[Place]:
        return itertools.product(TUNING_CORRUPTIONS, self.LEVELS)

    def name_of(self, place: Place) -> str:
        return f"validation-{super().name_of(place)}"
