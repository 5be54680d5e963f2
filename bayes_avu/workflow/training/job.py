"""A run from its recipe to its saved, calibrated model."""

import math
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bayes_avu._support.runtime import rank, wait_for_all_ranks, world_size
from bayes_avu._support.seeding import digest
from bayes_avu.core.prediction import Prediction
from bayes_avu.core.preprocessing import Preprocessing
from bayes_avu.data.copies import copy_groups
from bayes_avu.data.images import Images, Source
from bayes_avu.data.splits import Splits, make_splits
from bayes_avu.deploy.classifier import BayesianClassifier, Classifier
from bayes_avu.errors import DataWarning, PosteriorWarning, warn
from bayes_avu.models.architecture import head_of
from bayes_avu.networks.batchnorm import reference_size
from bayes_avu.posthoc.deferral import OUTLIER_NOVELTY
from bayes_avu.posthoc.novelty import FEWEST_EXAMPLES, Novelty
from bayes_avu.workflow.config.methods import METHODS
from bayes_avu.workflow.config.paths import RECORD_FILE
from bayes_avu.workflow.config.recipe import Recipe, ResolvedRecipe
from bayes_avu.workflow.pipeline import held_out
from bayes_avu.workflow.pipeline.features import Backbone, predict_images, readable_thumbnails
from bayes_avu.workflow.pipeline.head import answers_from, has_bayesian_head
from bayes_avu.workflow.pipeline.refit import Draft, cases_of, refit
from bayes_avu.workflow.run import Run, locked
from bayes_avu.workflow.store.cases import Cases, HeldOut, Learned, Membership
from bayes_avu.workflow.training.network import new_model, open_data, preprocessing_of
from bayes_avu.workflow.training.trainer import CHECKPOINT_SECONDS, Trainer, TrainingBatches

# Above this many training images, a run knows only their exact copies.
_MOST_THUMBNAILS = 200_000
_MOST_KEPT_BYTES = 2**29
_IMAGES_FOR_STATISTICS = 1000
# Of the predictive entropy. Scales that never left a pretrained start give about half of this.
LEAST_INFORMATION_SHARE = 0.02
# In units of novelty. A sound image may pass the gate's limit, but not by this much.
_FAR_BEYOND_GATE = 3.0


def _warn_of_copies(splits: Splits, picture: dict[str, int]) -> None:
    """Only splits that were given can part copies."""
    learned = {picture[name] for name in splits.train.names}
    if copies := [
        name for images in splits[1:] for name in images.names if picture[name] in learned
    ]:
        warn(
            f"{len(copies)} validation or test images are duplicates or near copies of training "
            f"images, such as {copies[0]}. They count in no bound and no score",
            DataWarning,
        )


def _standardised_for(images: Images, preprocessing: Preprocessing) -> Preprocessing:
    channels = preprocessing.channels
    unscaled = replace(preprocessing, mean=(0.0,) * channels, std=(1.0,) * channels)
    pixels = unscaled(images.sample(_IMAGES_FOR_STATISTICS).pixels(**unscaled.decoding))
    mean = tuple(round(value, 4) for value in pixels.mean((0, 2, 3)).tolist())
    std = tuple(round(max(value, 0.01), 4) for value in pixels.std((0, 2, 3)).tolist())
    return replace(preprocessing, mean=mean, std=std)


def _first_splits(recipe: ResolvedRecipe, source: Source) -> tuple[Splits, Preprocessing]:
    """Read every image and split those that are readable, with near copies kept together.

    A frozen backbone sees each image once, so its pixels are not kept in memory.
    """
    preprocessing = preprocessing_of(recipe, source.class_names)
    data = recipe.data
    readable = {}
    thumbnails = []
    for name, images in source.splits.items():
        if not recipe.model.frozen:
            decoding = preprocessing.decoding
            images = images.decoded(skip_unreadable=data.skip_unreadable, check=False, **decoding)
        readable[name], small = readable_thumbnails(images, preprocessing, data.skip_unreadable)
        thumbnails.append(small)
    names, labels = (
        np.concatenate([getattr(i, c) for i in readable.values()]) for c in ("names", "labels")
    )
    copies = copy_groups(torch.cat(thumbnails), labels=labels)
    splits = make_splits(
        readable,
        validation=data.validation,
        test=data.test,
        cut_from=data.cut_from,
        train_limit=data.train_limit,
        seed=data.split_seed,
        cross_fitted=recipe.model.frozen,
        copies=copies,
    )
    _warn_of_copies(splits, dict(zip(names, copies, strict=True)))
    if recipe.model.has_weights:
        return splits, preprocessing
    return splits, _standardised_for(splits.train, preprocessing)


def _new_run(path: Path, recipe: ResolvedRecipe, source: Source) -> tuple[Run, Splits, Membership]:
    splits, preprocessing = _first_splits(recipe, source)
    if recipe.model.frozen and len(splits.train) < held_out.FEWEST_CASES:
        raise ValueError(
            f"cross-fitting needs at least {held_out.FEWEST_CASES} training images; "
            f"there are {len(splits.train)}"
        )
    membership = Membership.of(
        source, {name: images.names.tolist() for name, images in splits._asdict().items()}
    )
    sizes = {name: len(members) for name, members in membership.names.items()}
    run = Run(
        path,
        recipe=recipe,
        class_names=source.class_names,
        preprocessing=preprocessing,
        data_fingerprint=source.fingerprint(),
        split_sizes=sizes,
    )
    method = METHODS[recipe.method]
    shaping = recipe.model_dump(include={"seed", "model", "posterior", "augmentation", "training"})
    run.splits_digest = membership.digest
    run.origin = digest([shaping, method.network, membership.digest, asdict(preprocessing)])
    run.term = digest(recipe.avuc.model_dump()) if method.avuc else None
    return run, splits, membership


def _start_model(run: Run, batches: TrainingBatches, device: torch.device) -> Classifier:
    recipe = run.recipe
    model = new_model(
        recipe,
        run.class_names,
        len(batches.images),
        device,
        (batches.images, run.preprocessing),
    )
    model.class_names = run.class_names
    model.preprocessing = run.preprocessing
    model.sampling = recipe.sampling()
    if isinstance(model, BayesianClassifier) and not recipe.model.frozen:
        size = reference_size(run.preprocessing.channels * run.preprocessing.size**2)
        model.set_reference(batches.reference(size))
    return model


@torch.no_grad()
def typical_scale(model: Classifier) -> float | None:
    """The geometric mean of the posterior's scales, if there is a posterior."""
    if not isinstance(model, BayesianClassifier):
        return None
    scales = model.scales().values()
    total = sum(scale.cpu().double().log().sum().item() for scale in scales)
    return math.exp(total / sum(scale.numel() for scale in scales))


def _warn_of_weak_data(images: Images, run: Run) -> None:
    counts = torch.tensor(images.labels).bincount(minlength=len(run.class_names))
    if lone := [name for name, count in zip(run.class_names, counts, strict=True) if count < 2]:
        message = f"these classes have too few training images to check: {', '.join(lone)}"
        warn(message, DataWarning)


def _warn_of_outliers(draft: Draft, names: np.ndarray) -> None:
    """Name the labelled images that are most likely junk, from their held-out novelty."""
    novelty = draft.held.answers.novelty
    limit = draft.run.own.deferral.novelty_limit
    if novelty is None or limit is None:
        return
    count = int((novelty > max(limit, OUTLIER_NOVELTY) + _FAR_BEYOND_GATE).sum())
    if count:
        strangest = names[novelty.topk(min(count, 5)).indices.numpy()]
        warn(
            f"some labelled images ({count}) look like none of the others, and do not set "
            f"the gate. Check that they belong: {', '.join(strangest)}",
            DataWarning,
        )


def _warn_if_one_network(answers: Prediction) -> None:
    information = answers.mutual_information.mean()
    entropy = answers.entropy.mean()
    if information < LEAST_INFORMATION_SHARE * entropy:
        warn(
            f"the draws are in effect one network: their mutual information is {information:.2g} "
            f"nats, {information / entropy:.1%} of the entropy. The answers are sound, but a "
            "plain network would do as well. A higher training.scale_learning_rate widens the "
            "posterior",
            PosteriorWarning,
        )


def learn_familiar(model: Classifier, train: Images) -> None:
    """Fit the model's novelty, and the moments that adapting needs."""
    images = train.sample(held_out.NOVELTY_IMAGES)
    if len(images) >= FEWEST_EXAMPLES:
        backbone = Backbone(model)
        num_classes = len(model.class_names or ())
        _, features, model.class_moments = backbone.features(images, num_classes=num_classes)
        model.novelty = Novelty.fit(backbone.extractor.watched, features.descriptors)


def _keeps_cases(model: Any, count: int) -> bool:
    """Only a Bayesian head can be updated, and the features of every draw must not be too many."""
    if model.novelty is None or not has_bayesian_head(model):
        return False
    floats = model.sampling.num_samples * head_of(model.net).in_features + sum(model.novelty.sizes)
    return 4 * floats * count <= _MOST_KEPT_BYTES


def answer_validation(draft: Draft, calibration: Images, deferral: Images, source: Source) -> None:
    """Give the draft its trained model's answers on the validation images, and perhaps cases."""
    model = draft.model
    recipe = draft.run.recipe
    images = Images.concatenate([calibration, deferral])
    features = None
    if _keeps_cases(model, len(images)):
        backbone = Backbone(model)
        features = backbone.in_each_draw(images, backbone.features(images)[1])
        answers = answers_from(model, features, images.labels)
        thumbnails = features.thumbnails
    else:
        answers = predict_images(model, [images], recipe, "Calibrating")
        _, thumbnails = readable_thumbnails(images, model.preprocessing)
    copies = copy_groups(thumbnails, labels=images.labels)
    if images.groups is not None:
        groups = held_out.group_numbers(images.groups.astype(str), copies.astype(str), copies)
        answers = answers.with_groups(groups)
    calibrates = torch.arange(len(images)) < len(calibration)
    certifies = ~calibrates & held_out.first_of_each(copies)
    certifies &= held_out.random_sample(images, source.splits.values())
    certifies &= ~draft.learned.knows([""] * len(images), thumbnails, images.groups)
    perturbed = None
    if METHODS[recipe.method].adaptive:
        sets = held_out.perturbed_copies(calibration)
        perturbed = predict_images(model, sets, recipe, "Perturbing", perturbed=True)
    draft.held = HeldOut(answers, calibrates, certifies, torch.zeros_like(certifies), perturbed)
    draft.cases = None
    if features is not None:
        cases = Cases.of(features, images, learns=False, calibrates=calibrates, certifies=certifies)
        draft.cases = replace(cases, fixed_domains=1)


def _calibrate(draft: Draft, splits: Splits, source: Source) -> None:
    """A frozen backbone gets its head here, by folds. Another network has its validation images."""
    run = draft.run
    train = splits.train
    if run.recipe.model.frozen:
        _warn_of_weak_data(train, run)
        refit(draft, cases_of(draft, train, held_out.random_sample(train, source.splits.values())))
        _warn_of_outliers(draft, train.names)
        return
    thumbnails = None
    if len(train) <= _MOST_THUMBNAILS:
        _, thumbnails = readable_thumbnails(train, run.preprocessing)
    draft.learned = Learned.of(draft.membership.checksums("train"), thumbnails, train.groups)
    learn_familiar(draft.model, train)
    answer_validation(draft, splits.calibration, splits.deferral, source)
    refit(draft)
    _warn_of_outliers(draft, np.concatenate([splits.calibration.names, splits.deferral.names]))
    # A head alone trains until it has settled, so there a narrow posterior is the right one.
    if isinstance(draft.model, BayesianClassifier):
        _warn_if_one_network(draft.held.answers)


def _has_same_images(run: Run, membership: Membership, source: Source) -> bool:
    """The fingerprint is quick, but of a file it knows only the size."""
    if run.data_fingerprint != source.fingerprint():
        return False
    return not membership.contents or Membership.of(source, membership.names) == membership


def train(
    recipe: Recipe,
    out: str | Path,
    device: torch.device,
    checkpoint_seconds: float = CHECKPOINT_SECONDS,
) -> Run:
    """Train and calibrate in `out`, from where an earlier call with this recipe stopped."""
    out = Path(out)
    recipe, source = open_data(recipe, Run(out) if (out / RECORD_FILE).exists() else None)
    frozen = recipe.model.frozen
    with locked(out):
        run = Run.resumed(out, recipe, reused=[])
        is_new = run is None
        if run is None:
            run, splits, membership = _new_run(out, recipe, source)
        else:
            membership = run.read_membership()
            if not _has_same_images(run, membership, source):
                raise ValueError(
                    f"the images in {recipe.data.path} are not those that the run in {out} began "
                    "with. Choose another --out, or delete that folder"
                )
            if run.fitted:
                Draft.read(run)
                run.begin(None)
                return run
            run.source = source
            splits = Splits(*(run.split(name, decode=not frozen) for name in Splits._fields))
        batches = TrainingBatches(splits.train, recipe, run.preprocessing, device)
        # Before anything is written: a wrong `pretrained` must not leave a run to delete.
        model = _start_model(run, batches, device)
        first_scale = typical_scale(model)
        run.trained_on = f"{world_size()} × {device.type}, {torch.get_num_threads()} threads"
        run.begin(membership if is_new else None)
        if not frozen:
            trainer = Trainer(model, run, batches, splits.calibration, device, checkpoint_seconds)
            run.history = trainer.train()
        elif world_size() > 1:
            share = splits.train[rank() :: world_size()]
            Backbone(model.to(device)).fill(share, len(run.class_names))
            wait_for_all_ranks()
        if rank() == 0:
            draft = Draft(run, model.to(device), membership)
            _calibrate(draft, splits, source)
            if first_scale is not None:
                run.scale_growth = (typical_scale(model) or 0) / first_scale
            draft.write()
        wait_for_all_ranks()
    return Run(out)
