"""Import paths of earlier releases. This table is the only place that knows them."""

import sys
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

_PACKAGE = "bayes_avu."

# Each old module, and the modules that now hold its names.
MOVED = {
    "_support.archives": "_support.tensor_files",
    "_support.loading": "_support.runtime",
    "cli.deploying": "cli.commands",
    "cli.studying": "cli.commands",
    "core.archives": "_support.tensor_files",
    "core.files": "_support.files _support.tensor_files",
    "core.progress": "_support.progress",
    "core.ranks": "_support.ranks",
    "core.seeding": "_support.seeding",
    "data.reading": "data.sources",
    "inference.base": "prediction.classifier",
    "inference.batchnorm": "prediction.batchnorm _support.torch_internals",
    "inference.copying": "networks.copies",
    "inference.draw_bank": "prediction.draw_bank",
    "inference.execution": "networks.chunks",
    "inference.folding": "networks.folding",
    "inference.label_site": "prediction.label_site",
    "inference.module_copies": "networks.copies",
    "inference.particles": "networks.replay",
    "inference.posterior_sampler": "prediction.posterior_draws",
    "inference.predictive": "prediction.predictive prediction.draws prediction.inputs",
    "inference.private": "networks.copies",
    "inference.pyro_internals": "_support.pyro_internals",
    "inference.pyro_sampler": "prediction.pyro_draws",
    "inference.reference": "prediction.batchnorm",
    "inference.running": "networks.functional",
    "inference.sequential": "prediction.sequential",
    "inference.snapshot": "prediction.snapshot",
    "inference.tail": "networks.replay",
    "models.changes": "models.architecture",
    "models.cifar": "models.resnets",
    "models.imagenet": "models.resnets",
    "models.named": "models.builders",
    "models.repository": "models.weights",
    "models.resolving": "models.pretrained",
    "posthoc.adaptive": "posthoc.temperature",
    "posthoc.calibrator": "posthoc.calibration",
    "posthoc.gaussian": "posthoc.novelty",
    "posthoc.moments": "prediction.features",
    "posthoc.threshold": "posthoc.temperature",
    "prediction.ensemble_sampler": "prediction.ensemble_draws",
    "prediction.execution": "networks.chunks",
    "prediction.folding": "networks.folding",
    "prediction.novelty": "prediction.features",
    "prediction.posterior_sampler": "prediction.posterior_draws",
    "prediction.pyro_sampler": "prediction.pyro_draws",
    "prediction.reach": "networks.functional",
    "prediction.samplers": "prediction.draws",
    "prediction.survey": "prediction.features",
    "serving.deciding": "prediction.classifier",
    "serving.decisions": "prediction.decisions",
    "serving.exporting": "serving.onnx_file",
    "serving.quantising": "serving.int8",
    "storage.fits": "storage.model_file",
    "storage.reference": "storage.posterior",
    "workflow.audit": "workflow.report.audit",
    "workflow.batching": "workflow.training.batches",
    "workflow.calibrating": "workflow.pipeline.finalize",
    "workflow.checkpoint": "workflow.store.checkpoint",
    "workflow.eight_bit": "workflow.export",
    "workflow.evaluation": "workflow.evaluation.job",
    "workflow.evaluation_sets": "workflow.evaluation.sets",
    "workflow.exporting": "workflow.export",
    "workflow.gallery": "workflow.store.gallery",
    "workflow.joined_batchnorm": "workflow.training.joined_batchnorm",
    "workflow.labelling": "workflow.decision_table",
    "workflow.lifecycle": "workflow.config.recipe_files workflow.training.settings",
    "workflow.methods": "workflow.config.methods",
    "workflow.monitoring": "workflow.monitor",
    "workflow.objectives": "workflow.training.objectives",
    "workflow.optimization": "workflow.training.optimizer",
    "workflow.outcome_store": "workflow.store.outcomes",
    "workflow.preparation": "workflow.pipeline.features workflow.training.job "
    "workflow.training.settings workflow.config.paths",
    "workflow.recipe": "workflow.config.recipe",
    "workflow.recipe_files": "workflow.config.recipe_files",
    "workflow.reuse": "workflow.training.reuse",
    "workflow.run_folder": "workflow.store.run_folder",
    "workflow.runtime": "_support.runtime",
    "workflow.scoring": "workflow.evaluation.scoring",
    "workflow.spreadsheet": "_support.spreadsheet",
    "workflow.store.fitted": "workflow.store.record",
    "workflow.summary": "workflow.evaluation.summary",
    "workflow.trainer": "workflow.training.trainer",
    "workflow.training": "workflow.training.job",
    "workflow.training.batching": "workflow.training.batches",
    "workflow.training.calibrating": "workflow.pipeline.finalize",
    "workflow.training.cross_fitting": "workflow.pipeline.held_out",
    "workflow.training.finishing": "workflow.pipeline.held_out workflow.pipeline.finalize",
    "workflow.training.frozen": "workflow.pipeline.held_out",
    "workflow.training.head": "workflow.pipeline.head",
    "workflow.training.lifecycle": "workflow.config.recipe_files",
    "workflow.training.optimization": "workflow.training.optimizer",
    "workflow.training.passes": "workflow.pipeline.features",
    "workflow.training.preparation": "workflow.training.job",
    "workflow.training.resolving": "workflow.training.settings",
    "workflow.training.spread": "workflow.training.job workflow.pipeline.finalize",
    "workflow.updating": "workflow.update",
}
_SECTIONS = "Data Model Posterior AvUC Augmentation Training Prediction Calibration Evaluation"
RENAMED = {
    "inference.predictive": {"make_sampler": "draws_of"},
    "posthoc.calibrator": {"Calibrator": "Calibration", "calibrator_from": "calibration_from"},
    "prediction.samplers": {"make_sampler": "draws_of", "Sampler": "Draws"},
    "workflow.labelling": {"label_images": "write_decisions"},
    "workflow.methods": {"METHODS": "PAPER_METHODS"},
    "workflow.recipe": {name: f"{name}Settings" for name in _SECTIONS.split()},
}


def find(module: str, name: str) -> Any:
    """What `name` meant in the old `module`."""
    old = module.removeprefix(_PACKAGE)
    new = RENAMED.get(old, {}).get(name, name)
    # A package's own submodules are asked for by name too, before they are imported.
    submodule = "__path__" in vars(sys.modules[module]) and find_spec(f"{module}.{name}")
    if not (name.startswith("__") or submodule):
        for home in map(import_module, (_PACKAGE + home for home in MOVED[old].split())):
            if hasattr(home, new):
                return getattr(home, new)
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


class _Finder:
    """Asked last, so only for a module that no longer exists."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        moved = name.startswith(_PACKAGE) and name.removeprefix(_PACKAGE) in MOVED
        return ModuleSpec(name, self) if moved else None  # type: ignore[arg-type]

    def create_module(self, _spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = partial(find, module.__name__)


def install() -> None:
    sys.meta_path.append(_Finder())
