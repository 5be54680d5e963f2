"""Evaluating a run on clean, shifted and foreign data, one stored set at a time."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
import torch
from torch import Tensor

from bayes_avu import metrics
from bayes_avu._support import files
from bayes_avu._support.files import as_text
from bayes_avu._support.runtime import (
    autocast,
    current_versions,
    in_workers,
    progress_bar,
    rank,
    wait_for_all_ranks,
    world_size,
)
from bayes_avu._support.seeding import derive_seed, weights_digest
from bayes_avu.core.choices import Uncertainty
from bayes_avu.core.outcomes import Outcomes
from bayes_avu.data.corruptions import corrupt
from bayes_avu.data.images import Images, Source
from bayes_avu.data.sources import PublishedCorruptions, open_foreign, open_labelled
from bayes_avu.deploy.classifier import Classifier
from bayes_avu.errors import DataWarning, warn
from bayes_avu.posthoc.policy import IMAGES_PER_BATCH, find_drift
from bayes_avu.workflow.config.paths import with_locations
from bayes_avu.workflow.config.recipe_files import changed
from bayes_avu.workflow.pipeline.features import predict_pixels, readable_thumbnails
from bayes_avu.workflow.run import EVALUATION_FORMAT, Fitted, Run, locked
from bayes_avu.workflow.store.outcomes import read_outcomes, write_outcomes, write_thumbnails


def _mean(values: Tensor) -> float:
    return values.double().mean().item()


def _labelled_scores(outcomes: Outcomes, fitted: Fitted) -> dict[str, float]:
    threshold = fitted.calibration.threshold
    uncertainty = fitted.calibration.uncertainty
    plain = (metrics.accuracy, metrics.nll, metrics.brier, metrics.ece, metrics.uce)
    at_threshold = (
        metrics.avu,
        metrics.p_accurate_given_certain,
        metrics.p_uncertain_given_inaccurate,
    )
    ranking = (metrics.avu_area, metrics.error_auroc, metrics.aurc)
    return {
        **{metric.__name__: metric(outcomes) for metric in plain},
        "ece_equal_mass": metrics.ece(outcomes, binning="equal_mass"),
        **{m.__name__: m(outcomes, threshold, uncertainty=uncertainty) for m in at_threshold},
        **{metric.__name__: metric(outcomes, uncertainty=uncertainty) for metric in ranking},
    }


def scores_of(outcomes: Outcomes, fitted: Fitted, clean: Outcomes | None) -> dict[str, float]:
    """With `clean`, also how well the set is told from it. Undefined figures are left out."""
    scores = {} if outcomes.labels is None else _labelled_scores(outcomes, fitted)
    accepted = fitted.deferral.accept(outcomes)
    if outcomes.labels is not None:
        scores["accepted_risk"] = _mean(~outcomes.correct[accepted])
    scores["deferred"] = 1 - _mean(accepted)
    scores["accepted"] = 1 - scores["deferred"]
    if outcomes.novelty is not None:
        scores["mean_novelty"] = _mean(outcomes.novelty)
        scores["unfamiliar"] = _mean(fitted.deferral.unfamiliar(outcomes))
    scores["mean_confidence"] = _mean(outcomes.confidence)
    for uncertainty in get_args(Uncertainty)[: outcomes.num_draws]:
        scores[f"mean_{uncertainty}"] = _mean(outcomes.uncertainty(uncertainty))
        if clean is not None:
            detection = metrics.detection_scores(clean, outcomes, uncertainty=uncertainty)
            scores |= {f"{uncertainty}_{n}": value for n, value in detection._asdict().items()}
    return {name: value for name, value in scores.items() if math.isfinite(value)}


_TIDY_COLUMNS = ("method", "seed", "kind", "set", "level", "examples", "metric", "value")
_ADJUSTABLE = ("evaluation.", "prediction.", "data.path", "data.skip_", "data.download_")


@dataclass(frozen=True)
class _EvaluationSet:
    """One set. Its images are made or read only when their turn comes.

    Attributes:
        fingerprint: Of the images that it is made from.
        images: Gives those images.
        read: From some of them to uint8 `[image, channel, size, size]`.
        level: 1 to 5 for a corruption, and otherwise 0.
        generated: Whether the corruption `name` is still to be applied.
    """

    kind: Literal["clean", "shift", "ood"]
    name: str
    size: int
    fingerprint: int
    images: Callable[[], Images]
    read: Callable[[Images], Tensor]
    level: int = 0
    generated: bool = False


def _published_sets(
    run: Run, root: Path, corruptions: list[tuple[str, int]], limit: int
) -> Iterator[_EvaluationSet]:
    splits = run.read_membership().names
    # The published sets are made from the held-out split, and so may be the validation data.
    held_out = splits["test"][0].partition("/")[0]
    fitted_on = [n for n in splits["calibration"] + splits["deferral"] if n.startswith(held_out)]
    published = PublishedCorruptions(root, run.class_names, fitted_on)
    read: Callable = partial(Images.cropped, preprocessing=run.preprocessing)
    if published.cropped:
        read = partial(Images.pixels, **replace(run.preprocessing, crop_fraction=1.0).decoding)

    def sample(name: str, level: int) -> Images:
        return published.read(name, level).sample(limit)

    for name, level in corruptions:
        if name in published.names:
            again = partial(sample, name, level)
            images = again()
            yield _EvaluationSet(
                "shift", name, len(images), images.fingerprint(), again, read, level
            )


def _short_names(sources: list[str]) -> dict[str, str]:
    names = [Path(source).name for source in sources]
    return {
        s: name if names.count(name) == 1 else s for s, name in zip(sources, names, strict=True)
    }


def _evaluation_sets(run: Run) -> list[_EvaluationSet]:
    """The clean test images come first."""
    if not run.split_sizes["test"]:
        raise ValueError(
            f"{run.path} keeps no test images; check its answers with monitor --reviewed"
        )
    settings = run.recipe.evaluation
    data = run.recipe.data
    learned = run.read_learned()
    read = partial(Images.cropped, preprocessing=run.preprocessing)

    def plain(kind: Any, name: str, images: Images) -> _EvaluationSet:
        # A fingerprint knows files only by their sizes.
        fingerprint = derive_seed(
            images.fingerprint(), *images.checksums() if images.on_disk else ()
        )
        return _EvaluationSet(kind, name, len(images), fingerprint, lambda: images, read)

    def decoded(images: Images) -> Images:
        return images.sample(settings.limit).decoded(
            skip_unreadable=data.skip_unreadable, **run.preprocessing.decoding
        )

    def unlearned(images: Images, source: Source, name: str) -> Images:
        """Without what the model has learned from, and near copies. `source` has their files."""
        checksums = source.select(images.names.tolist()).checksums()
        known = learned.knows(checksums, readable_thumbnails(images, run.preprocessing)[1]).numpy()
        if not known.any():
            return images
        if known.all():
            raise ValueError(
                f"the model has already learned from every image of {name}; score it on others"
            )
        warn(
            f"the model has already learned from {known.sum():,} images of {name}, or from near "
            f"copies, such as {images.names[known][0]}. They are left out",
            DataWarning,
        )
        return images[~known]

    test = unlearned(run.split("test", settings.limit), run.source, "the test split")
    sets = [plain("clean", "test", test)]
    for source, name in _short_names(settings.shifted).items():
        labelled = open_labelled(source, run.class_names, "test", data.download_folder)
        images = unlearned(decoded(labelled), Source({name: labelled}), source)
        sets.append(plain("shift", name, images))
    for source, name in _short_names(settings.ood).items():
        sets.append(plain("ood", name, decoded(open_foreign(source, data.download_folder))))

    corruptions = list(product(dict.fromkeys(settings.corruptions), sorted(set(settings.levels))))
    limit = min(settings.shift_limit, settings.limit or settings.shift_limit)
    if settings.corrupted_data is not None:
        return [*sets, *_published_sets(run, Path(settings.corrupted_data), corruptions, limit)]
    originals = plain("shift", "", test.sample(limit))
    return sets + [
        replace(originals, name=name, level=level, generated=True) for name, level in corruptions
    ]


def _batch(
    images: Images, read: Callable, corruption: tuple[str, int] | None, index: int
) -> tuple[Tensor, Tensor | None]:
    batch = images[index * IMAGES_PER_BATCH : (index + 1) * IMAGES_PER_BATCH]
    pixels = read(batch) if corruption is None else corrupt(read(batch), *corruption, seed=index)
    return pixels, None if batch.labels is None else torch.tensor(batch.labels)


def _predict(
    run: Run, model: Classifier, data: _EvaluationSet, device: torch.device, on_batch: Callable
) -> dict[str, Outcomes]:
    images = data.images()
    make = partial(_batch, images, data.read, (data.name, data.level) if data.generated else None)
    numbers = range(math.ceil(data.size / IMAGES_PER_BATCH))
    parts: dict[str, list[Outcomes]] = {method: [] for method in run.fitted}
    for pixels, labels in in_workers(make, numbers, device):
        with autocast(device, run.recipe.evaluation.precision):
            raw = predict_pixels(model, pixels, run.recipe).with_labels(labels)
        for method, fit in run.fitted.items():
            parts[method].append(fit.calibration.apply(raw).outcomes)
        on_batch(len(pixels))
    groups = None
    if images.groups is not None and data.kind != "ood":
        groups = torch.tensor(np.unique(images.groups, return_inverse=True)[1])
    return {
        method: replace(Outcomes.concatenate(batches), groups=groups)
        for method, batches in parts.items()
    }


def _stored(run: Run, file: str) -> dict[str, Outcomes] | None:
    """From this run, or from one whose weights it took."""
    for folder in [str(run.path), *run.reused]:
        with suppress(ValueError):
            return read_outcomes(Path(folder, file))
    return None


def _write_results(run: Run, weights: str, sets: list[dict[str, Any]]) -> None:
    recipe = run.recipe
    clean = run.outcomes(sets[0])
    rows = []
    for entry in sets:
        by_method = run.outcomes(entry)
        entry["scores"] = {
            method: scores_of(by_method[method], fit, None if entry is sets[0] else clean[method])
            for method, fit in run.fitted.items()
        }
        place = recipe.seed, entry["kind"], as_text(entry["set"]), entry["level"], entry["examples"]
        rows += [
            dict(zip(_TIDY_COLUMNS, (method, *place, metric, value), strict=True))
            for method, scores in entry["scores"].items()
            for metric, value in scores.items()
        ]
    files.write_table(run.path / "evaluation.csv", rows, _TIDY_COLUMNS)
    content = {
        "method": recipe.method,
        "run": run.run_id,
        "weights": weights,
        "corruptions": "published" if recipe.evaluation.corrupted_data else "generated",
        "prediction": recipe.prediction.model_dump(),
        "evaluation": recipe.evaluation.model_dump(),
        "versions": current_versions(),
        "fitted": {method: asdict(fit) for method, fit in run.fitted.items()},
        "sets": sets,
    }
    files.write_json(run.evaluation_file, EVALUATION_FORMAT, content)


def evaluate(
    path: str | Path, device: torch.device, overrides: Mapping[str, Any] | None = None
) -> None:
    """Write `evaluation.json` and `evaluation.csv`, for every method that shares the run's weights.

    Sets that are already stored are not predicted again. Ranks take turns with the others.
    """
    run = Run.finished(path)
    recipe = run.recipe = with_locations(changed(run.recipe, overrides or {}))
    for key in overrides or {}:
        if not key.startswith(_ADJUSTABLE):
            raise ValueError(f"{key} was settled in training; change it with train --from")
    with locked(run.path):
        model = run.load_model().to(device)
        sets = _evaluation_sets(run)
        weights = weights_digest(model)
        # All that the outcomes depend on, besides their images.
        temperatures = {name: fit.calibration.fingerprint for name, fit in run.fitted.items()}
        settings = (
            weights,
            temperatures,
            recipe.sampling(),
            recipe.evaluation.precision,
            model.novelty is None,
        )
        names = []
        for data in sets:
            digest = derive_seed(str(settings), data.fingerprint, data.generated)
            title = f"{data.name}-{data.level}" if data.level else data.kind
            names.append(f"outcomes/{title}-{digest:014x}.safetensors")
        # Two foreign sources may hold the same images, and so share a file.
        share = list(dict(zip(names, sets, strict=True)).items())[rank() :: world_size()]

        total = sum(data.size for _, data in share)
        with progress_bar(f"Evaluating {recipe.method}", total, "image") as bar:
            for name, data in share:
                by_method = _stored(run, name)
                if by_method is None:
                    by_method = _predict(run, model, data, device, bar.update)
                else:
                    bar.update(data.size)
                # Drift is judged anew, as `predict` would, since stored outcomes may come from
                # another rule or other validation data. All methods share the novelty.
                drifted = None
                if model.validation is not None and recipe.calibration.cautious != 1:
                    drifted = find_drift(model.validation, by_method[recipe.method])
                judged = {
                    method: replace(each, drifted=drifted) for method, each in by_method.items()
                }
                write_outcomes(run.path / name, judged)

        wait_for_all_ranks()
        if rank() == 0:
            entries = [
                {"kind": s.kind, "set": s.name, "level": s.level, "examples": s.size, "outcomes": n}
                for s, n in zip(sets, names, strict=True)
            ]
            clean = run.outcomes(entries[0]).values()
            write_thumbnails(
                run.thumbnails_file, sets[0].images(), clean, run.preprocessing, names[0]
            )
            _write_results(run, weights, entries)
        wait_for_all_ranks()
