"""A run as Python programs and notebooks see it."""

import html
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bayes_avu.core.choices import check_choice
from bayes_avu.core.outcomes import Outcomes
from bayes_avu.core.prediction import Prediction
from bayes_avu.data.sources import open_foreign
from bayes_avu.posthoc.calibration import Calibration
from bayes_avu.posthoc.deferral import DeferralRule
from bayes_avu.prediction.classifier import Classifier
from bayes_avu.workflow.config.methods import METHODS
from bayes_avu.workflow.evaluation.summary import mean_score, summary_table, update_table
from bayes_avu.workflow.pipeline.features import pixels_of
from bayes_avu.workflow.store.outcomes import read_outcomes
from bayes_avu.workflow.store.record import Fitted
from bayes_avu.workflow.store.run_folder import RunFolder
from bayes_avu.workflow.store.run_images import RunImages


class Run(os.PathLike):
    """A run's folder. It reads its files when asked, and can be passed wherever a path can."""

    def __init__(self, path: str | os.PathLike) -> None:
        self._folder = RunFolder(Path(path))
        self.path = self._folder.path

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def model(self) -> Classifier:
        """A fresh copy of its model, ready to `decide`."""
        return self._folder.load_model(self._folder.read_finished_record())

    @property
    def settings(self) -> dict[str, Any]:
        """Every recipe value, under its dotted key."""
        return self._folder.read_record().recipe.settings()

    @property
    def history(self) -> list[dict[str, Any]]:
        """The rows of `history.csv`."""
        return self._folder.read_record().history

    @property
    def methods(self) -> dict[str, Fitted]:
        """The `.calibration` and `.deferral` of each method that shares its training."""
        return self._folder.read_record().fitted

    @property
    def validation(self) -> Prediction:
        """Its uncalibrated answers on the images that fitted the temperature and the rule."""
        return self._folder.read_validation()

    @property
    def risk_bound(self) -> float | None:
        """The most errors among the accepted cases, or `None` if its rule has earned no bound."""
        return self._folder.read_finished_record().risk_bound

    @property
    def updates(self) -> list[dict[str, Any]]:
        """For each `update` that led to it: what it learned from, its new classes, its scores."""
        return self._folder.read_record().updates

    @property
    def scale_growth(self) -> float | None:
        """The posterior's scales over those that training began with, as a geometric mean."""
        return self._folder.read_record().scale_growth

    @property
    def sets(self) -> list[dict[str, Any]]:
        """Each evaluated set's `kind`, `set`, `level`, `examples`, and `scores` by method."""
        return self._folder.read_evaluation()["sets"]

    def score(self, metric: str, kind: str = "clean", method: str | None = None) -> float | None:
        """A figure's mean over the `clean`, the corrupted (`shift`) or the foreign (`ood`) sets."""
        return mean_score(self.sets, method or self.settings["method"], kind, metric)

    def outcomes(self, evaluated: dict[str, Any]) -> dict[str, Outcomes]:
        """By method, each example's figures for one of `sets`. Every metric takes them."""
        return read_outcomes(self.path / evaluated["outcomes"])

    def images(self, split: str, limit: int | None = None) -> tuple[Tensor, Tensor]:
        """uint8 `[image, channel, size, size]` and `[image]` labels.

        Args:
            split: `train`, `calibration`, `deferral` or `test`.
            limit: At most this many, chosen at random.
        """
        record = self._folder.read_record()
        check_choice("split", split, [name for name, size in record.split_sizes.items() if size])
        images = RunImages(self._folder, record).split(split, limit)
        return pixels_of(images, record.preprocessing), torch.tensor(images.labels)

    def foreign_images(self, source: str | os.PathLike, limit: int | None = None) -> Tensor:
        """As `images`, without labels, from any source that `--ood` takes."""
        record = self._folder.read_record()
        images = open_foreign(os.fspath(source), record.recipe.data.download_folder).sample(limit)
        return pixels_of(images.decoded(**record.preprocessing.decoding), record.preprocessing)

    def add_method(self, name: str, calibration: Calibration, deferral: DeferralRule) -> None:
        """Have `evaluate` and `report` also score your own calibration and rule, under `name`."""
        if name in METHODS or "/" in name:
            raise ValueError(f"{name!r} is the name of a method, or holds a slash; choose another")
        with self._folder.locked():
            record = self._folder.read_finished_record()
            record.fitted[name] = Fitted(calibration, deferral, [])
            self._folder.write_record(record)

    def describe(self) -> str:
        """What `train` and `update` print."""
        if not (record := self._folder.read_record()).fitted:
            return f"{self.path} is unfinished"
        fitted, cases = record.own, "held-out" if record.cross_fitted else "validation"
        settings = record.recipe.calibration
        as_asked = record.risk_bound is not None and (
            settings.review_budget or fitted.deferral.max_risk
        )
        state = (
            "is ready"
            if as_asked
            else f"is written, but a risk of {settings.max_risk:.1%} is not certified"
        )
        lines = [
            f"{self._folder.model_file} {state}: {record.recipe.method}, temperature "
            f"{fitted.calibration.describe()}, accepting {fitted.deferral.coverage:.0%} of "
            f"{cases} cases.",
            record.describe_bound(),
            record.describe_posterior(),
            f"\n{update_table(record.updates[-1])}" if record.updates else "",
        ]
        return "\n".join(filter(None, lines))

    def __repr__(self) -> str:
        try:
            return f"{self.describe()}\n\n{summary_table([self.sets])}"
        except ValueError:
            return self.describe()

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self))}</pre>"
