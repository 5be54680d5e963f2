"""What a job starts from, a recipe or a run, and the run that its answers make of that."""

import copy
import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from bayes_avu._support.torch_internals import batch_norm_layers
from bayes_avu.data.images import Images, Source
from bayes_avu.data.splits import Splits
from bayes_avu.deploy.classifier import BayesianClassifier
from bayes_avu.errors import DriftWarning, warn
from bayes_avu.models import head_of
from bayes_avu.models.architecture import set_head
from bayes_avu.review.settings import JOB_FILE, Request, Settings
from bayes_avu.workflow.config.paths import RECORD_FILE, ready_to_train
from bayes_avu.workflow.config.recipe import ResolvedRecipe
from bayes_avu.workflow.config.recipe_files import changed, read_recipe, stored_recipe
from bayes_avu.workflow.pipeline.features import Backbone
from bayes_avu.workflow.pipeline.head import Head, has_bayesian_head
from bayes_avu.workflow.pipeline.refit import Draft
from bayes_avu.workflow.run import Run, locked
from bayes_avu.workflow.store.cases import Learned
from bayes_avu.workflow.training.network import new_model, preprocessing_of, resolved
from bayes_avu.workflow.update import learn

_RECIPE = "photos"
_STARTING_RUN = "starting-run"


def settings_for(request: Request) -> Settings:
    """Those of the job in `request.out`, or of a new one, with what the request gives.

    The run that it starts from is copied into the job, so that it may change or go afterwards.
    """
    is_new = not (request.out / JOB_FILE).exists()
    settings = Settings(str(request.images), []) if is_new else Settings.read(request.out)
    run = request.run or settings.run
    kept = request.out / _STARTING_RUN
    if not run or (kept.exists() and str(run) == settings.run):
        return settings.as_asked(request)
    if not Path(run).exists():
        raise ValueError(
            f"the job began from the run {run}, which is gone; say where it is with --run"
        )
    parent = Run.finished(run)
    if is_new:
        # Names that the classes of an earlier job once had must not return as new classes.
        earlier = Settings.read(Path(run)).renames if Path(run, JOB_FILE).exists() else []
        renames = [(0, number, old) for _, number, old in earlier]
        settings = replace(settings, classes=parent.class_names, renames=renames)
    elif parent.run_id != settings.run_id or not settings.run:
        # A job that has no copy yet can take its run as that is now, if the classes still fit.
        first_names = settings.classes_at(-1)[: len(parent.class_names)]
        if str(run) != settings.run or parent.class_names != first_names:
            raise ValueError(
                f"the job in {request.out} did not begin from the model in {run}; "
                "choose another --out"
            )
    settings = replace(settings.as_asked(request), run=str(run), run_id=parent.run_id)
    if not kept.exists():
        partial = request.out / f".{_STARTING_RUN}"
        partial.mkdir(exist_ok=True)
        for file in (*Path(run).glob("*.json"), *Path(run).glob("*.safetensors")):
            shutil.copyfile(file, partial / file.name)
        Run.finished(partial).load_model()  # Refuses a run that was being rewritten.
        settings.write(request.out)
        partial.rename(kept)
    return settings


def _recipe_of(settings: Settings, parent: Run | None) -> ResolvedRecipe:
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
    on_disk = Images.from_files([Path(settings.images)])
    return resolved(ready_to_train(recipe), Source({"train": on_disk}))


class StartingModel:
    """
    Attributes:
        recipe: That of a new head on the frozen backbone.
        earlier: With a run, its head's `[example, class]` logits for `[example, feature]`.
    """

    def __init__(self, job: Path, settings: Settings, device: torch.device) -> None:
        self._job = job
        self._device = device
        self._changes = settings.asked[1] if settings.asked else {}
        self._parent = Run.finished(job / _STARTING_RUN) if settings.run else None
        self.recipe = _recipe_of(settings, self._parent)
        self.earlier: Callable[[Tensor], Tensor] | None = None
        if self._parent:
            model = self._parent.load_model()
            head = copy.deepcopy(head_of(model.mean_network()))
            temperature = self._parent.own.calibration.temperature
            self.earlier = lambda features: head(features) / temperature
        else:
            model = new_model(self.recipe, ["", ""], 1, device)
            model.preprocessing = preprocessing_of(self.recipe)
        self._model = model.to(device)
        self.backbone = Backbone(self._model, stored=True)
        self.width = head_of(model.mean_network()).in_features

    def _with_new_head(self, classes: list[str]) -> Draft:
        """The network lends all but its head."""
        recipe = self.recipe
        net = copy.deepcopy(self._model.mean_network()).cpu().requires_grad_(False)
        set_head(net, Head.blank(self.width, len(classes), 1).layer)
        scales = recipe.posterior.model_dump(include={"prior_scale", "init_scale", "kl_weight"})
        model = BayesianClassifier(net, dataset_size=1, **scales)
        model.frozen_batch_norms = batch_norm_layers(model.net)
        model.class_names = classes
        model.sampling = recipe.sampling()
        model.preprocessing = self.backbone.preprocessing
        run = Run(
            self._job,
            recipe=recipe,
            class_names=classes,
            preprocessing=model.preprocessing,
            data_fingerprint=[],
            split_sizes=dict.fromkeys(Splits._fields, 0),
        )
        return Draft(run, model, learned=self._parent.read_learned() if self._parent else Learned())

    def _draft(self, classes: list[str]) -> Draft:
        """The run that the job began from, if that can be updated."""
        model = self._model
        parent = self._parent
        if not (parent and has_bayesian_head(model) and model.novelty and model.validation):
            return self._with_new_head(classes)
        renamed = dict(zip(parent.class_names, classes, strict=False))
        changes = dict(self._changes)
        bounded = parent.recipe.calibration.per_class
        if isinstance(bounded, list):
            changes.setdefault("calibration.per_class", [renamed[name] for name in bounded])
        missed = parent.recipe.calibration.max_miss
        changes.setdefault("calibration.max_miss", {renamed[name]: missed[name] for name in missed})
        recipe = changed(parent.recipe, changes)
        return Draft.read(parent, path=self._job, recipe=recipe, class_names=list(renamed.values()))

    def write_run(self, images: Images, key: str, source: str) -> None:
        """Make the job's folder a run that has learned from the answers, unless it is that already.

        Args:
            key: A digest of the answers.
        """
        with locked(self._job):
            if (self._job / RECORD_FILE).exists():
                run = Run(self._job)
                if run.fitted and run.updates[-1]["key"] == key and run.model_file.exists():
                    return
            if len(images.class_names) < 2 or not len(images):
                raise ValueError("a model needs answers, and at least two classes")
            draft = self._draft(images.class_names)
            draft.model.to(self._device)
            learn(draft, images, key, source)
            draft.begin()
            draft.write()
            facts = draft.run.updates[-1]
            if not facts["admitted"] and facts["unfamiliar"] > facts["reviewed"] / 2:
                warn(
                    "the job's run still takes images like these for drifted: its spot checks "
                    "certify no useful rule for them. Review more of them, starting from this job",
                    DriftWarning,
                )
