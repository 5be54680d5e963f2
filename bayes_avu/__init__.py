"""Bayesian image classifiers on Pyro that know when they are wrong."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from bayes_avu._support import checkout

checkout.use_own_folders()

if TYPE_CHECKING:
    from bayes_avu import metrics
    from bayes_avu.analysis import plots
    from bayes_avu.analysis.arviz_export import to_arviz
    from bayes_avu.core.avuc import avuc_loss
    from bayes_avu.core.prediction import Prediction
    from bayes_avu.core.uncertainty import expected_entropy, mutual_information, predictive_entropy
    from bayes_avu.inference.classifier import BayesianClassifier
    from bayes_avu.inference.elbo import AvUCElbo
    from bayes_avu.inference.ensemble import Ensemble
    from bayes_avu.posthoc.deferral import DeferralRule, fit_deferral
    from bayes_avu.posthoc.temperature import Calibration, fit_avuts, fit_temperature
    from bayes_avu.posthoc.threshold import fit_threshold
    from bayes_avu.prediction.predictive import predict
    from bayes_avu.prediction.sequential import SequentialPrediction, predict_sequential
    from bayes_avu.storage import load, save

__all__ = [
    "AvUCElbo",
    "BayesianClassifier",
    "Calibration",
    "DeferralRule",
    "Ensemble",
    "Prediction",
    "SequentialPrediction",
    "avuc_loss",
    "expected_entropy",
    "fit_avuts",
    "fit_deferral",
    "fit_temperature",
    "fit_threshold",
    "load",
    "metrics",
    "mutual_information",
    "plots",
    "predict",
    "predict_sequential",
    "predictive_entropy",
    "save",
    "to_arviz",
]

# Names load on first use, so that `bayes-avu --help` does not wait for torch.
_MODULES = {"metrics": "metrics", "plots": "analysis.plots"}
_HOMES = {
    "AvUCElbo": "inference.elbo",
    "BayesianClassifier": "inference.classifier",
    "Calibration": "posthoc.temperature",
    "DeferralRule": "posthoc.deferral",
    "DriftMonitor": "posthoc.drift",
    "Ensemble": "inference.ensemble",
    "Preprocessing": "core.preprocessing",
    "corrupt": "data.corruptions",
    "fit_novelty": "prediction.novelty",
    "fit_sets": "posthoc.candidates",
    "perturb": "data.perturbation",
    "Prediction": "core.prediction",
    "SequentialPrediction": "prediction.sequential",
    "avuc_loss": "core.avuc",
    "expected_entropy": "core.uncertainty",
    "fit_avuts": "posthoc.temperature",
    "fit_deferral": "posthoc.deferral",
    "fit_temperature": "posthoc.temperature",
    "fit_threshold": "posthoc.threshold",
    "load": "storage",
    "mutual_information": "core.uncertainty",
    "predict": "prediction.predictive",
    "predict_sequential": "prediction.sequential",
    "predictive_entropy": "core.uncertainty",
    "save": "storage",
    "to_arviz": "analysis.arviz_export",
}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"{__name__}.{_MODULES[name]}")
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
