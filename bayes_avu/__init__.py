"""Bayesian image classifiers on Pyro that know when they are wrong."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from bayes_avu import _aliases
from bayes_avu._support import checkout

checkout.use_own_folders()
_aliases.install()

if TYPE_CHECKING:
    from bayes_avu import errors, metrics, models, plots, runs
    from bayes_avu.analysis.arviz_export import to_arviz
    from bayes_avu.core.avuc import avuc_loss
    from bayes_avu.core.prediction import Prediction
    from bayes_avu.core.preprocessing import Preprocessing
    from bayes_avu.core.sampling import Sampling
    from bayes_avu.core.uncertainty import expected_entropy, mutual_information, predictive_entropy
    from bayes_avu.data.corruptions import corrupt
    from bayes_avu.data.names import CORRUPTIONS
    from bayes_avu.data.perturbation import perturb
    from bayes_avu.data.sources import read_images
    from bayes_avu.inference.classifier import BayesianClassifier
    from bayes_avu.inference.elbo import AvUCElbo
    from bayes_avu.inference.ensemble import Ensemble
    from bayes_avu.posthoc.calibration import AdaptiveCalibration, Calibration
    from bayes_avu.posthoc.candidates import CandidateSets, fit_sets
    from bayes_avu.posthoc.deferral import DeferralRule, fit_deferral
    from bayes_avu.posthoc.drift import DriftMonitor
    from bayes_avu.posthoc.novelty import Novelty
    from bayes_avu.posthoc.policy import Policy, find_drift
    from bayes_avu.posthoc.spot_checks import SpotChecks
    from bayes_avu.posthoc.temperature import fit_avuts, fit_temperature, fit_threshold
    from bayes_avu.prediction.decisions import Decisions
    from bayes_avu.prediction.features import fit_novelty
    from bayes_avu.prediction.predictive import predict
    from bayes_avu.prediction.sequential import SequentialPrediction, predict_sequential
    from bayes_avu.serving.onnx_file import export_onnx
    from bayes_avu.storage import load, save

__version__ = "0.3.0"
__all__ = [
    "CORRUPTIONS",
    "AdaptiveCalibration",
    "AvUCElbo",
    "BayesianClassifier",
    "Calibration",
    "CandidateSets",
    "Decisions",
    "DeferralRule",
    "DriftMonitor",
    "Ensemble",
    "Novelty",
    "Policy",
    "Prediction",
    "Preprocessing",
    "Sampling",
    "SequentialPrediction",
    "SpotChecks",
    "avuc_loss",
    "corrupt",
    "errors",
    "expected_entropy",
    "export_onnx",
    "find_drift",
    "fit_avuts",
    "fit_deferral",
    "fit_novelty",
    "fit_sets",
    "fit_temperature",
    "fit_threshold",
    "load",
    "metrics",
    "models",
    "mutual_information",
    "perturb",
    "plots",
    "predict",
    "predict_sequential",
    "predictive_entropy",
    "read_images",
    "runs",
    "save",
    "to_arviz",
]

# Names load on first use, so that `bayes-avu --help` does not wait for torch.
_HOMES = {
    "AdaptiveCalibration": "posthoc.calibration",
    "AvUCElbo": "inference.elbo",
    "BayesianClassifier": "inference.classifier",
    "CORRUPTIONS": "data.names",
    "Calibration": "posthoc.calibration",
    "CandidateSets": "posthoc.candidates",
    "Decisions": "prediction.decisions",
    "DeferralRule": "posthoc.deferral",
    "DriftMonitor": "posthoc.drift",
    "Ensemble": "inference.ensemble",
    "Novelty": "posthoc.novelty",
    "Policy": "posthoc.policy",
    "Prediction": "core.prediction",
    "Preprocessing": "core.preprocessing",
    "Sampling": "core.sampling",
    "SequentialPrediction": "prediction.sequential",
    "SpotChecks": "posthoc.spot_checks",
    "avuc_loss": "core.avuc",
    "corrupt": "data.corruptions",
    "expected_entropy": "core.uncertainty",
    "export_onnx": "serving.onnx_file",
    "find_drift": "posthoc.policy",
    "fit_avuts": "posthoc.temperature",
    "fit_deferral": "posthoc.deferral",
    "fit_novelty": "prediction.features",
    "fit_sets": "posthoc.candidates",
    "fit_temperature": "posthoc.temperature",
    "fit_threshold": "posthoc.temperature",
    "load": "storage",
    "mutual_information": "core.uncertainty",
    "perturb": "data.perturbation",
    "predict": "prediction.predictive",
    "predict_sequential": "prediction.sequential",
    "predictive_entropy": "core.uncertainty",
    "read_images": "data.sources",
    "save": "storage",
    "to_arviz": "analysis.arviz_export",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
