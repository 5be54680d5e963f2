"""From images to features. Those of a frozen backbone are computed once, and stored."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import bayes_avu
from bayes_avu._support.runtime import progress_bar
from bayes_avu._support.seeding import digest, weights_digest
from bayes_avu.core.outcomes import join_columns
from bayes_avu.core.prediction import Prediction
from bayes_avu.core.preprocessing import Preprocessing
from bayes_avu.data.copies import thumbnails
from bayes_avu.data.corruptions import perturb
from bayes_avu.data.images import Images
from bayes_avu.deploy.classifier import BayesianClassifier, Classifier
from bayes_avu.networks.functional import matched_to, run_in_chunks
from bayes_avu.posthoc.policy import IMAGES_PER_BATCH
from bayes_avu.prediction.draws import draws_of
from bayes_avu.prediction.features import ClassMoments, Extractor
from bayes_avu.prediction.predictive import predict
from bayes_avu.prediction.snapshot import estimated_layers
from bayes_avu.workflow.config.recipe import Recipe
from bayes_avu.workflow.store.cases import Features
from bayes_avu.workflow.store.features import PARTS, FeatureStore, Row

# Of a large backbone, this many images are seconds of work: all that a kill can lose.
_PIXELS_AT_ONCE = 2**19
_FEWEST_AT_ONCE = 16
_USUAL_PARTS = PARTS[:3]


def head_name(net: nn.Module) -> str:
    return vars(net)["architecture"].head


def readable_thumbnails(
    images: Images, preprocessing: Preprocessing, skip_unreadable: bool = False
) -> tuple[Images, Tensor]:
    """The images that can be read, as they were given, and their `[image, byte]` thumbnails."""
    readable, small = images.scan(
        thumbnails, skip_unreadable=skip_unreadable, **preprocessing.decoding
    )
    return readable, torch.from_numpy(small)


def predict_pixels(model: Classifier, pixels: Tensor, recipe: Recipe, **options: Any) -> Prediction:
    """Uncalibrated logits for uint8 images, with the recipe's draws."""
    assert model.preprocessing is not None
    return predict(model, model.preprocessing(pixels), **asdict(recipe.sampling()) | options)


def pixel_batches(
    sets: list[Images], preprocessing: Preprocessing, title: str, perturbed: bool = False
) -> Iterator[Tensor]:
    """uint8 `[image, channel, size, size]`, set after set. Each is `perturbed` in its own way."""
    with progress_bar(title, sum(map(len, sets)), "image", shown=bool(title)) as bar:
        for copy, images in enumerate(sets):
            for index, batch in enumerate(images.batches(IMAGES_PER_BATCH)):
                pixels = batch.cropped(preprocessing)
                yield perturb(pixels, seed=copy * len(images) + index) if perturbed else pixels
                bar.update(len(batch))


def predict_images(
    model: Any,
    sets: list[Images],
    recipe: Recipe,
    title: str = "",
    perturbed: bool = False,
    **options: Any,
) -> Prediction:
    """One prediction for several labelled sets in turn."""
    batches = pixel_batches(sets, model.preprocessing, title, perturbed)
    parts = [predict_pixels(model, pixels, recipe, **options) for pixels in batches]
    return Prediction.concatenate(parts).with_labels(np.concatenate([s.labels for s in sets]))


def has_frozen_backbone(model: Classifier) -> bool:
    """Whether its draws differ in the head alone."""
    if not isinstance(model, BayesianClassifier):
        return False
    head = f"{head_name(model.net)}."
    fixed_statistics = model.sampling.batchnorm == "shared" or not estimated_layers(model)
    return fixed_statistics and all(name.startswith(head) for name in model.bayesian_names)


def count_views(model: Classifier) -> int:
    return len(draws_of(model).views) if model.sampling.views else 1


class Backbone:
    """All of a run's model below its head, with the posterior's means.

    Args:
        stored: Use the feature store. By default, if the backbone is frozen.

    Attributes:
        batch_size: How many images it reads and computes at a time.
    """

    def __init__(self, model: Classifier, stored: bool | None = None) -> None:
        assert model.preprocessing is not None
        self.model = model
        self.preprocessing = model.preprocessing
        net = model.mean_network()
        fitting = _PIXELS_AT_ONCE // self.preprocessing.size**2
        self.batch_size = min(IMAGES_PER_BATCH, max(_FEWEST_AT_ONCE, fitting))
        head = head_name(net)
        blank = torch.zeros(1, self.preprocessing.channels, *[self.preprocessing.size] * 2)
        self.extractor = Extractor(
            net, head, blank, model.novelty.watched if model.novelty else None
        )
        stored = has_frozen_backbone(model) if stored is None else stored
        self.store = FeatureStore(self._checksum(net, head) if stored else None)

    def _checksum(self, net: nn.Module, head: str) -> str:
        built = vars(net)["architecture"]
        shaping = [
            weights_digest(net, without=head),
            [built.name, built.config, built.size],
            asdict(self.preprocessing),
            self.extractor.watched,
            "each vector ends in its CRC-32",
            [bayes_avu.__version__, torch.is_autocast_enabled(next(net.parameters()).device.type)],
        ]
        return digest(shaping)

    def compute(
        self, checksums: Sequence[str], pixels: Tensor, moments: bool = False
    ) -> dict[str, Row]:
        """Pass uint8 `[image, channel, side, side]` through, and store each image's row."""
        extracted = self.extractor(self.preprocessing(pixels), moments)
        parts = {kind: vectors.numpy() for kind, vectors in extracted.items()}
        parts["thumbnails"] = thumbnails(pixels)
        rows = {
            checksum: {kind: vectors[place] for kind, vectors in parts.items()}
            for place, checksum in enumerate(checksums)
        }
        self.store.write(rows)
        return rows

    def _rows(
        self, images: Images, parts: Sequence[str], **reading: Any
    ) -> Iterator[tuple[int, str, Row]]:
        """Each readable image's place, checksum and vectors, from the store where it has them."""
        for number, batch in enumerate(images.batches(self.batch_size)):
            checksums = batch.checksums()
            rows = self.store.read(checksums, parts)
            missing = {key: place for place, key in enumerate(checksums) if key not in rows}
            places = list(missing.values())
            pixels, readable = batch[places].read(**reading, **self.preprocessing.decoding)
            if readable:
                keys = [checksums[places[index]] for index in readable]
                rows |= self.compute(keys, pixels, "moments" in parts)
            for place, checksum in enumerate(checksums, number * self.batch_size):
                if checksum in rows:
                    yield place, checksum, rows[checksum]

    def head_inputs(
        self, files: Mapping[str, Path]
    ) -> tuple[dict[str, np.ndarray], dict[str, str]]:
        """For files by their checksums. One whose features are stored is not opened.

        Returns:
            By checksum: the `[feature]` vectors, and why each other file has none.
        """
        rows = self.store.read(list(files), PARTS[:1])
        lacking = Images.from_files([path for key, path in files.items() if key not in rows])
        causes = dict[Path, str]()
        rows |= {key: row for _, key, row in self._rows(lacking, PARTS[:1], causes=causes)}
        return (
            {key: rows[key]["head_inputs"] for key in files if key in rows},
            {key: causes.get(files[key], "it has changed") for key in files if key not in rows},
        )

    def _wanted(self, num_classes: int) -> tuple[str, ...]:
        return PARTS if self.extractor.has_moments(num_classes) else _USUAL_PARTS

    def fill(self, images: Images, num_classes: int = 0) -> None:
        """Store what `features` will ask for, and keep none of it in memory."""
        with progress_bar("Computing features", len(images), "image") as bar:
            for _ in self._rows(images, self._wanted(num_classes)):
                bar.update()

    def features(
        self, images: Images, skip_unreadable: bool = False, num_classes: int = 0, bar: bool = True
    ) -> tuple[Images, Features, ClassMoments | None]:
        """The readable images, their features and, given `num_classes`, each class's moments."""
        parts = self._wanted(num_classes)
        places = list[int]()
        checksums = list[str]()
        # Made whole at the start: many small arrays would pin down the backbone's freed memory.
        tables = dict[str, np.ndarray]()
        sums = dict[int, np.ndarray]()
        with progress_bar("Computing features", len(images), "image", shown=bar) as progress:
            for place, checksum, row in self._rows(images, parts, skip_unreadable=skip_unreadable):
                for kind in _USUAL_PARTS:
                    if kind not in tables:
                        tables[kind] = np.empty((len(images), len(row[kind])), np.float32)
                    tables[kind][len(places)] = row[kind]
                if "moments" in parts and images.labels is not None:
                    label = int(images.labels[place])
                    sums[label] = sums.get(label, 0) + row["moments"].astype(float)
                places.append(place)
                checksums.append(checksum)
                progress.update()
        images = images.readable(places)
        vectors = {kind: torch.from_numpy(table[: len(places)]) for kind, table in tables.items()}
        features = Features(
            np.array(checksums),
            vectors["head_inputs"][None],
            self.extractor.by_layer(vectors["descriptors"]),
            vectors["thumbnails"].byte(),
        )
        moments = None
        if sums:
            totals = torch.zeros(num_classes, len(next(iter(sums.values()))))
            totals[list(sums)] = torch.from_numpy(np.stack(list(sums.values()))).float()
            counts = torch.tensor(images.labels).bincount(minlength=num_classes)
            moments = self.extractor.class_moments(totals, counts)
        return images, features, moments

    def perturbed(self, images: Images, features: Features) -> Features:
        """`features`, of these images, once each is perturbed."""
        batches = pixel_batches([images], self.preprocessing, "Perturbing", perturbed=True)
        vectors = join_columns([self.extractor(self.preprocessing(pixels)) for pixels in batches])
        descriptors = self.extractor.by_layer(vectors["descriptors"])
        return replace(features, head_inputs=vectors["head_inputs"][None], descriptors=descriptors)

    @torch.no_grad()
    def in_each_draw(self, images: Images, features: Features) -> Features:
        """`features`, of these images, with the head inputs of each draw if those differ."""
        frozen = has_frozen_backbone(self.model)
        if frozen and count_views(self.model) == 1:
            return features
        source = draws_of(self.model)
        distinct = count_views(self.model) if frozen else source.num_draws
        inputs = torch.empty(distinct, *features.head_inputs.shape[1:])
        for draw in range(distinct):
            net = source.network(draw)
            net.set_submodule(self.extractor.head, nn.Identity())
            title = f"Features of draw {draw + 1} of {distinct}"
            batches = map(self.preprocessing, pixel_batches([images], self.preprocessing, title))
            parts = [run_in_chunks(net, matched_to(net, x), self.extractor.chunk) for x in batches]
            inputs[draw] = torch.cat(parts)
        return replace(features, head_inputs=inputs)
