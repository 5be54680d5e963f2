"""What a job starts from, a recipe or a run, and the run that its answers make of that."""

import copy
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bayes_avu._support.torch_internals import batch_norm_layers
from bayes_avu.data.images import Images, Source
from bayes_avu.data.splits import Splits
from bayes_avu.errors import DataWarning
from bayes_avu.inference.classifier import BayesianClassifier
from bayes_avu.models import head_of
from bayes_avu.prediction.classifier import Classifier
from bayes_avu.workflow.config.paths import ready_to_train
from bayes_avu.workflow.config.recipe import ResolvedRecipe
from bayes_avu.workflow.config.recipe_files import changed, read_recipe, stored_recipe
from bayes_avu.workflow.pipeline import finalize
from bayes_avu.workflow.pipeline.features import Backbone, head_name
from bayes_avu.workflow.pipeline.head import has_bayesian_head
from bayes_avu.workflow.pipeline.new_cases import NewCases, Start, learn
from bayes_avu.workflow.review.plan_file import PLAN_FILE
from bayes_avu.workflow.review.settings import JOB_FILE, Request, Settings
from bayes_avu.workflow.review.teacher import blank_head
from bayes_avu.workflow.store.cases import Learned
from bayes_avu.workflow.store.identity import Membership, digest
from bayes_avu.workflow.store.record import RunRecord
from bayes_avu.workflow.store.run_folder import RunFolder
from bayes_avu.workflow.training.network import new_model, preprocessing_of
from bayes_avu.workflow.training.settings import resolved

_RECIPE = "photos"


def settings_for(request: Request) -> Settings:
    """Those of the job in `request.out`, or of a new one, with what the request gives."""
    begun = (request.out / JOB_FILE).exists()
    settings = Settings.read(request.out) if begun else Settings(str(request.images), [])
    if run := request.run or settings.run:
        if not Path(run).exists():
            raise ValueError(
                f"the job began from the run {run}, which is gone; say where it is with --run"
            )
        parent = RunFolder(run).read_finished_record()
        if not begun:
            settings = replace(settings, classes=parent.class_names, run_id=parent.run_id)
        elif settings.run is None or parent.run_id != settings.run_id:
            raise ValueError(
                f"the job in {request.out} did not begin from the model in {run}; "
                "choose another --out"
            )
    return settings.as_asked(request, begun, checking=(request.out / PLAN_FILE).exists())


def _recipe_of(settings: Settings, parent: RunRecord | None) -> ResolvedRecipe:
    """For a new head on a frozen backbone."""
    if settings.recipe is not None:
        return stored_recipe(settings.recipe)
    name, changes = settings.asked or (None, {})
    recipe = read_recipe(name or _RECIPE, {**changes, "data.path": settings.images})
    if parent is not None:
        kept = ("model.name", "model.pretrained", "data.size", "data.channels", "data.value_range")
        lent = {key: parent.recipe.settings()[key] for key in (*kept, "data.whole_picture")}
        return stored_recipe(changed(recipe, lent | {"training.head_factor": 1.0}).model_dump())
    if not recipe.model.frozen:
        raise ValueError(
            f"review trains a head on a frozen backbone, as the recipe {_RECIPE} does, and "
            f"{name} does not. Train a run with it, and give that as --run"
        )
    on_disk = Images(np.array([Path(settings.images)], object), np.array([""], object))
    return resolved(ready_to_train(recipe), Source({"train": on_disk}))


class Origin:
    """
    Attributes:
        recipe: That of a new head on the frozen backbone.
        earlier: With a run, its head's `[example, class]` logits for `[example, feature]`.
    """

    def __init__(self, settings: Settings, device: torch.device) -> None:
        self._folder = RunFolder(settings.run) if settings.run else None
        self._parent = parent = self._folder.read_finished_record() if self._folder else None
        self._device, self._changes = device, settings.asked[1] if settings.asked else {}
        self.recipe = _recipe_of(settings, parent)
        self.earlier: Callable[[Tensor], Tensor] | None = None
        if self._folder and parent:
            model = self._folder.load_model(parent)
            head = copy.deepcopy(head_of(model.mean_network()))
            self.earlier = lambda features: head(features) / parent.own.calibration.temperature
        else:
            model = new_model(self.recipe, ["", ""], 1, device)
            model.preprocessing = preprocessing_of(self.recipe)
            if not self.recipe.model.has_weights:
                message = (
                    f"{self.recipe.model.name} is frozen with random weights; give --pretrained"
                )
                warnings.warn(message, DataWarning, stacklevel=2)
        self._model: Classifier = model.to(device)
        self.backbone = Backbone(self._model, stored=True)
        self.width = head_of(model.mean_network()).in_features

    def _with_new_head(self, classes: list[str]) -> Start:
        """The network lends all but its head."""
        net, recipe = self._model.mean_network(), self.recipe
        net = copy.deepcopy(net).cpu().requires_grad_(False)
        net.set_submodule(head_name(net), blank_head(self.width, len(classes)))
        changes: dict[str, Any] = {"num_classes": len(classes), "standardised": True}
        vars(net)["architecture"] = replace(vars(net)["architecture"], **changes)
        scales = recipe.posterior.model_dump(include={"prior_scale", "init_scale", "kl_weight"})
        model = BayesianClassifier(net, dataset_size=1, **scales)
        model.frozen_batch_norms = batch_norm_layers(model.net)
        model.class_names, model.sampling = classes, recipe.sampling()
        model.preprocessing = self.backbone.preprocessing
        record = RunRecord(
            recipe, classes, model.preprocessing, [], dict.fromkeys(Splits._fields, 0)
        )
        learned = (
            self._folder.read_learned(self._parent) if self._folder and self._parent else Learned()
        )
        return Start(model.to(self._device), record, learned=learned)

    def _start(self, classes: list[str]) -> tuple[Start, Membership]:
        model, folder, parent = self._model, self._folder, self._parent
        updatable = (
            isinstance(model, BayesianClassifier) and has_bayesian_head(model) and model.novelty
        )
        if not (folder and parent and updatable and model.validation is not None):
            empty: dict[str, list[str]] = {split: [] for split in Splits._fields}
            return self._with_new_head(classes), Membership(empty, empty)
        start = Start.of_run(folder, self._device)
        renamed = dict(zip(parent.class_names, classes, strict=False))
        changes = dict(self._changes)
        if isinstance(bounded := parent.recipe.calibration.per_class, list):
            changes.setdefault("calibration.per_class", [renamed[name] for name in bounded])
        start.record.class_names = list(renamed.values())
        start.record.recipe = changed(parent.recipe, changes)
        return start, folder.read_membership(parent)

    def write_run(self, path: Path, images: str, new: NewCases) -> None:
        """Make `path` a run that has learned from these answers, unless it is that already."""
        folder = RunFolder(path)
        labels = np.asarray(new.images.labels).tolist()
        key = digest([new.images.names.tolist(), labels, new.class_names, new.chances.tolist()])
        with folder.locked():
            record = folder.read_record() if folder.record_file.exists() else None
            if (
                record
                and record.fitted
                and record.updates[-1]["key"] == key
                and folder.model_file.exists()
            ):
                return
            try:
                if len(new.class_names) < 2 or not labels:
                    raise ValueError("a model needs answers, and at least two classes")
                start, membership = self._start(new.class_names)
                record, model, evidence = learn(start, new, start.record.recipe, refuse_worse=False)
            except ValueError as error:
                message = f"the labels are written, but they make no run yet: {error}"
                warnings.warn(message, DataWarning, stacklevel=3)
                return
            record.updates[-1] |= {"key": key, "data": images}
            folder.begin(replace(record, fitted={}), membership)
            finalize.write_run(folder, record, model, evidence)
