"""From trained weights to a saved model that can decide."""

import math
import warnings
from dataclasses import asdict

from bayes_avu._support.progress import progress_bar
from bayes_avu.core.outcomes import Outcomes
from bayes_avu.data.images import Images
from bayes_avu.errors import CalibrationWarning
from bayes_avu.inference.classifier import BayesianClassifier
from bayes_avu.posthoc.drift import MOST_REFERENCES
from bayes_avu.posthoc.novelty import FEWEST_EXAMPLES, Novelty
from bayes_avu.prediction.classifier import Classifier
from bayes_avu.prediction.draws import mean_network
from bayes_avu.storage import save
from bayes_avu.storage.posterior import write_reference_beside
from bayes_avu.workflow.config.methods import METHODS, sharing_training_with
from bayes_avu.workflow.store.identity import digest, weights_digest
from bayes_avu.workflow.store.run_folder import RunFolder, RunRecord
from bayes_avu.workflow.training.calibrating import HeldOut, fit_method
from bayes_avu.workflow.training.passes import predict_images, survey_images
from bayes_avu.workflow.training.spread import warn_if_one_network

NOVELTY_IMAGES = 3000
_PERTURBED_IMAGES, _MOST_COPIES = 4000, 8


def learn_familiar(model: Classifier, train: Images, record: RunRecord) -> None:
    """Fit the model's novelty, and the moments that adapting needs."""
    if len(images := train.sample(NOVELTY_IMAGES)) < FEWEST_EXAMPLES:
        return
    with progress_bar("Learning what is familiar", len(images), "image") as bar:
        bar.leave = False
        net, classes = mean_network(model), len(record.class_names)
        found = survey_images(net, images, record.preprocessing, bar.update, num_classes=classes)
    model.novelty, model.class_moments = Novelty.fit(found.taps, found.descriptors), found.moments


def perturbed_copies(calibration: Images) -> list[Images]:
    """The images for an adaptive temperature to perturb, each time in another way."""
    return [calibration] * min(_MOST_COPIES, math.ceil(_PERTURBED_IMAGES / len(calibration)))


def answer_held_out(
    model: Classifier, calibration: Images, deferral: Images, record: RunRecord
) -> HeldOut:
    recipe, first = record.recipe, len(calibration)
    sets = [calibration, deferral]
    copies = perturbed_copies(calibration) if METHODS[recipe.method].adaptive else []
    with progress_bar(f"Calibrating {recipe.method}", sum(map(len, sets + copies)), "image") as bar:
        clean = predict_images(model, sets, recipe, bar.update)
        shaken = predict_images(model, copies, recipe, bar.update, True) if copies else None
    return HeldOut(clean[:first], clean[first:], shaken)


def as_reference(outcomes: Outcomes) -> Outcomes:
    return outcomes[:: math.ceil(len(outcomes) / MOST_REFERENCES)]


def calibrate(record: RunRecord, model: Classifier, held: HeldOut) -> None:
    """Fit each method that shares the run's training, and give the model the run's own."""
    settings, names = record.recipe.calibration, record.class_names
    record.fitted = {
        name: fit_method(held, METHODS[name].posthoc, settings, names)
        for name in sharing_training_with(record.recipe.method)
    }
    own = record.own
    model.calibration, model.deferral, model.candidates = (
        own.calibration,
        own.deferral,
        own.candidates,
    )
    if model.novelty is not None:
        model.validation = as_reference(
            own.calibration.apply(held.whole.with_labels(None)).outcomes
        )


def store(folder: RunFolder, record: RunRecord, model: Classifier, held: HeldOut) -> None:
    """The record is written last: it is what marks a run as finished."""
    made_of = [
        weights_digest(model),
        asdict(record.own),
        asdict(model.sampling),
        record.class_names,
    ]
    record.run_id = model.run_id = digest(made_of)
    if isinstance(model, BayesianClassifier):
        record.mutual_information = held.whole.mutual_information.mean().item()
    folder.write_validation(held.whole, record.run_id)
    folder.write_history(record.history)
    save(folder.model_file, model, include_reference=False)
    if isinstance(model, BayesianClassifier):
        write_reference_beside(folder.model_file, model)
    folder.write_record(record)
    folder.checkpoint_file.unlink(missing_ok=True)
    for note in record.own.notes:
        warnings.warn(f"{record.recipe.method}: {note}", CalibrationWarning, stacklevel=3)
    if isinstance(model, BayesianClassifier):
        warn_if_one_network(held.whole)
