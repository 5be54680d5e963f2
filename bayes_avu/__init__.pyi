# The package's public names. This file is read at run time too, by `lazy_loader`.

from . import errors as errors
from . import metrics as metrics
from . import models as models
from . import plots as plots
from . import runs as runs
from .arviz_export import to_arviz as to_arviz
from .core.avuc import avuc_loss as avuc_loss
from .core.choices import Sampling as Sampling
from .core.prediction import Prediction as Prediction
from .core.preprocessing import Preprocessing as Preprocessing
from .core.uncertainty import expected_entropy as expected_entropy
from .core.uncertainty import mutual_information as mutual_information
from .core.uncertainty import predictive_entropy as predictive_entropy
from .data.corruptions import corrupt as corrupt
from .data.corruptions import perturb as perturb
from .data.names import CORRUPTIONS as CORRUPTIONS
from .data.sources import read_images as read_images
from .deploy.classifier import BayesianClassifier as BayesianClassifier
from .deploy.classifier import Ensemble as Ensemble
from .deploy.decisions import Decisions as Decisions
from .deploy.onnx_file import export_onnx as export_onnx
from .inference.elbo import AvUCElbo as AvUCElbo
from .posthoc.deferral import DeferralRule as DeferralRule
from .posthoc.deferral import fit_deferral as fit_deferral
from .posthoc.drift import DriftMonitor as DriftMonitor
from .posthoc.novelty import Novelty as Novelty
from .posthoc.policy import CandidateSets as CandidateSets
from .posthoc.policy import Policy as Policy
from .posthoc.policy import find_drift as find_drift
from .posthoc.policy import fit_sets as fit_sets
from .posthoc.spot_checks import SpotChecks as SpotChecks
from .posthoc.temperature import AdaptiveCalibration as AdaptiveCalibration
from .posthoc.temperature import Calibration as Calibration
from .posthoc.temperature import fit_avuts as fit_avuts
from .posthoc.temperature import fit_temperature as fit_temperature
from .posthoc.temperature import fit_threshold as fit_threshold
from .prediction.features import fit_novelty as fit_novelty
from .prediction.predictive import predict as predict
from .prediction.sequential import SequentialPrediction as SequentialPrediction
from .prediction.sequential import predict_sequential as predict_sequential
from .storage import load as load
from .storage import save as save

__version__: str
