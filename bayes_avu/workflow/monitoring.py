"""Watching a run's inputs for drift, from one call to the next."""

import io
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock

from bayes_avu._support.files import read_json, write_bytes, write_json
from bayes_avu._support.progress import progress_bar
from bayes_avu.analysis.drift_figure import drift_figure
from bayes_avu.core.choices import MAKER
from bayes_avu.core.outcomes import Outcomes
from bayes_avu.data.decoding import decode_many
from bayes_avu.data.folders import walk_images
from bayes_avu.data.images import Images
from bayes_avu.posthoc.bounds import anytime_interval
from bayes_avu.posthoc.deferral import stated_risk
from bayes_avu.posthoc.drift import DriftMonitor
from bayes_avu.prediction.classifier import Classifier, decide_in_batches, deciding_parts
from bayes_avu.workflow.reviewed import read_reviewed
from bayes_avu.workflow.store.run_folder import RunFolder

MONITOR_FORMAT = ("monitor state", 1)
REMEMBERED_IMAGES = 200_000
_FEW_REFERENCES = 30
_PLOTTED, _STRANGEST, _THUMBNAIL_SIDE = 2000, 8, 128


@dataclass
class _State:
    """
    Attributes:
        counted: Checksums of the images so far. Counting one twice would void the alarm's rate.
        novelty: Of the latest of them, for the plot.
        reviewed: By checksum, whether an accepted case turned out wrong.
    """

    run: str | None
    monitor: dict[str, Any] | None = None
    counted: list[str] = field(default_factory=list)
    novelty: list[float] = field(default_factory=list)
    reviewed: dict[str, bool] = field(default_factory=dict)


@dataclass(frozen=True, repr=False)
class Watch:
    """What one call of `monitor` found.

    Attributes:
        alarm: The inputs have drifted, or reviewed cases show that the promised risk is exceeded.
        sentences: The same, and more, in words.
        strangest: The paths and novelties of this call's strangest images.
        plot: A PNG file.
    """

    alarm: bool
    sentences: list[str]
    strangest: list[tuple[str, float]]
    plot: Path

    def __repr__(self) -> str:
        strangest = [f"  {novelty:6.1f}  {path}" for path, novelty in self.strangest]
        heading = ["The strangest images, by novelty (about 0 is usual):"] * bool(strangest)
        return "\n".join([*self.sentences, *heading, *strangest, f"Wrote {self.plot}"])

    def _repr_png_(self) -> bytes:
        return self.plot.read_bytes()


def _new_images(images: Path, counted: list[str]) -> tuple[dict[str, str], int]:
    """The checksums of those not yet counted, by path; and the number of all."""
    paths = np.array(list(walk_images(images)) if images.is_dir() else [images], object)
    if not len(paths):
        raise ValueError(f"{images} holds no images")
    first = dict(zip(reversed(Images(paths, paths).checksums()), reversed(paths), strict=True))
    known = set(counted)
    return {str(path): own for own, path in reversed(first.items()) if own not in known}, len(paths)


def _observe(model: Classifier, paths: list[str], skip: bool) -> tuple[list[str], list[Outcomes]]:
    read, parts = list[str](), []
    with progress_bar("Monitoring", len(paths), "image") as bar:
        for answers in decide_in_batches(model, paths, skip_unreadable=skip):
            read += answers.path.tolist()
            parts.append(answers.outcomes)
            bar.update(len(answers))
    return read, parts


def _drift_sentence(monitor: DriftMonitor, new: int, given: int) -> str:
    counts = f"{new:,} new images of {given:,}, {monitor.seen:,} in all"
    if not monitor.alarmed:
        return (
            f"No alarm: no clear sign that the inputs differ from the validation data ({counts})."
        )
    return (
        f"ALARM after {monitor.alarmed_at:,} images ({counts}): the inputs no longer look like the "
        "validation data, so the risk guarantee is void and confidence says little about accuracy. "
        "Have some of them labelled, and run update. The alarm stays on until --reset."
    )


def _review(model: Classifier, cases: Images, state: _State) -> tuple[bool, str]:
    """Whether the promised risk is surely exceeded, and a sentence on it."""
    rule, answers = deciding_parts(model)[1], model.decide(list(cases.items))
    wrong = answers.probs.argmax(1) != cases.labels
    found = zip(cases.checksums(), wrong.tolist(), answers.accept, strict=True)
    state.reviewed |= {checksum: error for checksum, error, accepted in found if accepted}
    if not (total := len(state.reviewed)):
        return False, "None of the reviewed cases was accepted, so they cannot bound the risk."
    errors, promised = sum(state.reviewed.values()), stated_risk(rule) or 1.0
    low, high = anytime_interval(errors, total, 1 - rule.confidence)
    return low > promised, (
        "ALARM: "
        * (low > promised)
        + f"{errors:,} of {total:,} reviewed, accepted cases were wrong. If they were picked at "
        f"random, the error rate of accepted cases is between {low:.1%} and {high:.1%}, with "
        f"{rule.confidence:.0%} confidence however often you ask. The rule promised {promised:.1%}."
    )


def _plot(
    out: Path, model: Classifier, watcher: DriftMonitor, state: _State, strangest: list
) -> None:
    shape, rule = deciding_parts(model)
    assert model.validation is not None
    decoding: dict[str, Any] = shape.decoding | {"side": _THUMBNAIL_SIDE}
    pixels, _ = decode_many([path for path, _ in strangest], **decoding)
    pictures = [(own, novelty) for own, (_, novelty) in zip(pixels, strangest, strict=True)]
    usual, recent = np.asarray(model.validation.novelty), np.array(state.novelty)
    figure = drift_figure(
        usual, recent, watcher.seen, watcher.alarmed_at, rule.novelty_limit, pictures
    )
    figure.savefig(content := io.BytesIO(), format="png", metadata={"Software": MAKER})
    write_bytes(out, content.getvalue(), share=True)


def _read_state(path: Path, run_id: str | None, reset: bool) -> _State:
    if reset or not path.exists():
        return _State(run_id)
    try:
        if (state := _State(**read_json(path, *MONITOR_FORMAT))).run != run_id:
            raise ValueError(f"{path} belongs to another run")
    except ValueError as error:
        raise ValueError(f"{error}; start afresh with --reset, or another --state") from error
    return state


def monitor(
    run: Path,
    images: Path,
    state_file: Path,
    out: Path,
    device: torch.device,
    *,
    reviewed: Path | None = None,
    reset: bool = False,
    skip_unreadable: bool = False,
) -> Watch:
    folder = RunFolder(run)
    model = folder.load_model(folder.read_finished_record()).to(device)
    if model.validation is None:
        raise folder.lacks_novelty()
    root = images if images.is_dir() else images.parent
    cases = read_reviewed(reviewed, folder, model, root) if reviewed else None
    state_file.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(state_file.with_name(f".{state_file.name}.lock")):
        state, watcher = (
            _read_state(state_file, model.run_id, reset),
            DriftMonitor(model.validation),
        )
        if state.monitor is not None:
            watcher.load_state_dict(state.monitor)
        new, given = _new_images(images, state.counted)
        (paths, parts), strangest = _observe(model, list(new), skip_unreadable), []
        if parts:
            watcher.update(outcomes := Outcomes.concatenate(parts))
            novelty = np.asarray(outcomes.novelty)
            strangest = [(paths[i], float(novelty[i])) for i in np.argsort(-novelty)[:_STRANGEST]]
            state.novelty = [*state.novelty, *novelty.round(3).tolist()][-_PLOTTED:]
            state.counted = [*state.counted, *map(new.__getitem__, paths)][-REMEMBERED_IMAGES:]
        alarm, sentences = watcher.alarmed, [_drift_sentence(watcher, len(paths), given)]
        if len(model.validation) < _FEW_REFERENCES and not alarm:
            sentences[0] += (
                f" With only {len(model.validation)} validation images, it may miss a drift."
            )
        if cases is not None:
            exceeded, sentence = _review(model, cases, state)
            alarm, sentences = alarm or exceeded, [*sentences, sentence]
        _plot(out, model, watcher, state, strangest)
        state.monitor = watcher.state_dict()
        write_json(state_file, *MONITOR_FORMAT, vars(state))
    return Watch(alarm, sentences, strangest, out)
