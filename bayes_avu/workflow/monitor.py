"""Watching a run's inputs for drift, from one call to the next."""

import io
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from filelock import FileLock

from bayes_avu._support.files import read_json, write_bytes, write_json
from bayes_avu._support.progress import progress_bar
from bayes_avu.analysis.drift_figure import drift_figure
from bayes_avu.core.choices import MAKER
from bayes_avu.core.outcomes import Outcomes
from bayes_avu.data.copies import copy_groups
from bayes_avu.data.decoding import decode_many
from bayes_avu.data.images import Images
from bayes_avu.posthoc.bounds import anytime_interval
from bayes_avu.posthoc.drift import DriftMonitor
from bayes_avu.prediction.classifier import Classifier, deciding_parts
from bayes_avu.prediction.decisions import Decisions
from bayes_avu.workflow.decision_table import decide_files, image_files
from bayes_avu.workflow.pipeline.features import readable_thumbnails
from bayes_avu.workflow.pipeline.held_out import first_of_each
from bayes_avu.workflow.reviewed import Reviewed, read_reviewed
from bayes_avu.workflow.store.cases import Learned
from bayes_avu.workflow.store.identity import digest
from bayes_avu.workflow.store.run_folder import RunFolder

MONITOR_FORMAT = ("monitor state", 3)
REMEMBERED_IMAGES = 200_000
_FEW_REFERENCES = 30
_PLOTTED, _STRANGEST, _THUMBNAIL_SIDE = 2000, 8, 128
# This many files of one picture, or of novelties that vary so much less than usual, are one frame.
_FROZEN_FRAMES, _FROZEN_SPREAD = 16, 0.05
_MOST_STUCK_CAMERAS = 8


@dataclass
class _State:
    """
    Attributes:
        counted: Checksums of the images so far. Counting one twice would void the alarm's rate.
        files: `checksum/digest of path and time` for each file so far, which shows repeated frames.
        novelty: Of the latest images, for the plot.
        reviewed: By checksum, whether an accepted case turned out wrong.
        frozen_frames: The most files that have shown one picture, once those are too many.
        risk_exceeded: Reviewed cases have shown more errors than the rule's bound.
    """

    run: str | None
    monitor: dict[str, Any] | None = None
    counted: list[str] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    novelty: list[float] = field(default_factory=list)
    reviewed: dict[str, bool] = field(default_factory=dict)
    frozen_frames: int = 0
    risk_exceeded: bool = False


class ReviewedRisk(NamedTuple):
    """The errors among reviewed, accepted cases.

    Attributes:
        interval: Holds their rate, with `confidence`, if the cases were picked at random.
        left_out: This call's cases that nobody demonstrably answered, or that the model has
            learned from, or that copy another.
    """

    errors: int
    cases: int
    interval: tuple[float, float]
    confidence: float
    left_out: int


@dataclass(frozen=True, repr=False)
class Watch:
    """What one call of `monitor` found. Each kind of alarm stays on until `reset`.

    Attributes:
        given: This call's images, of which `new` had not been counted. `seen` have been, in all.
        drifted_at: How many had been counted when the inputs were found to have drifted.
        frozen_frames: How many files show one and the same picture, if that is too many.
        risk_exceeded: Reviewed cases have shown more errors than `risk_bound`.
        reviewed: What they show, if any were given.
        references: The validation images that the inputs are compared with.
        strangest: The paths and novelties of this call's strangest images.
        plot: A PNG file.
    """

    given: int
    new: int
    seen: int
    drifted_at: int | None
    frozen_frames: int
    risk_exceeded: bool
    risk_bound: float | None
    reviewed: ReviewedRisk | None
    references: int
    strangest: list[tuple[str, float]]
    plot: Path

    @property
    def alarm(self) -> bool:
        return bool(self.drifted_at or self.frozen_frames or self.risk_exceeded)

    @property
    def sentences(self) -> list[str]:
        """The same in words: first on the inputs, and then on reviewed cases."""
        sentences = [self._on_inputs()]
        if self.reviewed is not None or self.risk_exceeded:
            sentences.append(self._on_risk())
        return sentences

    def _on_inputs(self) -> str:
        counts = f"{self.new:,} new images of {self.given:,}, {self.seen:,} in all"
        if self.frozen_frames:
            return (
                f"ALARM: {self.frozen_frames:,} frames are identical, or nearly ({counts}). Check "
                "whether the camera is stuck or dead. The alarm stays on until --reset."
            )
        if self.drifted_at:
            return (
                f"ALARM after {self.drifted_at:,} images ({counts}): the inputs no longer look "
                "like the validation data, so the risk guarantee is void. Label them with review, "
                "or teach the model with update. The alarm stays on until --reset."
            )
        quiet = f"no clear sign that the inputs differ from the validation data ({counts})."
        quiet = f"There is {quiet}" if self.risk_exceeded else f"No alarm: {quiet}"
        if self.references < _FEW_REFERENCES:
            return f"{quiet} With only {self.references} validation images, it may miss a drift."
        return quiet

    def _on_risk(self) -> str:
        parts, risk = [], self.reviewed
        if self.risk_exceeded:
            parts.append("ALARM: reviewed cases exceed the bound. It stays until --reset.")
        if risk is not None and not risk.cases:
            parts.append("No accepted case was answered, so these cannot bound the risk.")
        elif risk is not None:
            parts.append(
                f"{risk.errors:,} of {risk.cases:,} reviewed, accepted cases were wrong. If they "
                "were picked at random, the error rate of accepted cases is between "
                f"{risk.interval[0]:.1%} and {risk.interval[1]:.1%}, with {risk.confidence:.0%} "
                "confidence however often you ask."
            )
            if self.risk_bound is not None:
                parts.append(f"The rule's bound is {self.risk_bound:.1%}.")
        if risk is not None and risk.left_out:
            parts.append(
                f"{risk.left_out:,} rows are left out: they have no answer, or the model has "
                "learned from their images, or those are copies."
            )
        return " ".join(parts)

    def __repr__(self) -> str:
        lines = self.sentences
        if self.strangest:
            lines.append("The strangest images, by novelty (about 0 is usual):")
        lines += [f"  {novelty:6.1f}  {path}" for path, novelty in self.strangest]
        return "\n".join([*lines, f"Wrote {self.plot}"])

    def _repr_png_(self) -> bytes:
        return self.plot.read_bytes()


def _new_images(files: list[Path], state: _State) -> dict[Path, str]:
    """The checksums of those not yet counted, by path. The state notes any repeated frames."""
    paths = np.array(files, object)
    checksums = Images(paths, paths).checksums()
    stamps = (
        digest([str(file.absolute()), file.exists() and file.stat().st_mtime]) for file in files
    )
    marks = [f"{checksum}/{stamp}" for checksum, stamp in zip(checksums, stamps, strict=True)]
    fresh = Counter(mark.partition("/")[0] for mark in set(marks) - set(state.files))
    state.files = list(dict.fromkeys([*state.files, *marks]))[-REMEMBERED_IMAGES:]
    repeats = Counter(mark.partition("/")[0] for mark in state.files)
    # A folder that is sent again and again repeats many pictures; a stuck camera repeats one.
    stuck = [
        count for frame, count in repeats.items() if count >= _FROZEN_FRAMES and frame in fresh
    ]
    if 0 < len(stuck) <= _MOST_STUCK_CAMERAS:
        state.frozen_frames = max(state.frozen_frames, *stuck)
    first, known = dict(zip(reversed(checksums), reversed(files), strict=True)), set(state.counted)
    return {file: checksum for checksum, file in reversed(first.items()) if checksum not in known}


def _observe(model: Classifier, files: list[Path], skip: bool) -> tuple[list[str], list[Outcomes]]:
    read, parts = list[str](), []
    with progress_bar("Monitoring", len(files), "image") as bar:
        for decisions in decide_files(model, files, skip, drifted=False) if files else ():
            read += decisions.path.tolist()
            parts.append(decisions.outcomes)
            bar.update(len(decisions))
    return read, parts


def _reviewed_risk(
    model: Classifier, reviewed: Reviewed, learned: Learned, state: _State
) -> ReviewedRisk:
    preprocessing, rule = deciding_parts(model)
    # Corrected labels are all errors, so they count only beside the rows that were left as right.
    answered = reviewed.images.columns.get("answer", np.full(len(reviewed.images), ""))
    is_ours = "decision" in reviewed.images.columns
    cases = reviewed.images[(answered != "") | (reviewed.chosen == "random") | (not is_ours)]
    if len(cases):
        thumbnails = readable_thumbnails(cases, preprocessing)[1]
        counts = first_of_each(copy_groups(thumbnails, labels=cases.labels))
        cases = cases[(counts & ~learned.knows(cases.checksums(), thumbnails)).numpy()]
    if len(cases):
        decided = Decisions.concatenate(list(decide_files(model, list(cases.items), drifted=False)))
        accepted, wrong = decided.accept, decided.probs.argmax(1) != cases.labels
        if is_ours:
            accepted = accepted & (np.char.lower(cases.columns["decision"].astype(str)) == "accept")
        found = zip(cases.checksums(), wrong.tolist(), accepted, strict=True)
        state.reviewed |= {checksum: error for checksum, error, accept in found if accept}
    errors, total = sum(state.reviewed.values()), len(state.reviewed)
    interval = anytime_interval(errors, total, 1 - rule.confidence)
    return ReviewedRisk(errors, total, interval, rule.confidence, len(reviewed.images) - len(cases))


def _plot(
    out: Path, model: Classifier, watcher: DriftMonitor, state: _State, strangest: list
) -> None:
    preprocessing, rule = deciding_parts(model)
    assert model.validation is not None
    decoding: dict[str, Any] = preprocessing.decoding | {"side": _THUMBNAIL_SIDE}
    pixels, _ = decode_many([path for path, _ in strangest], **decoding)
    pictures = [(picture, novelty) for picture, (_, novelty) in zip(pixels, strangest, strict=True)]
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
    all_reviewed: bool = False,
    reset: bool = False,
    skip_unreadable: bool = False,
) -> Watch:
    folder = RunFolder(run)
    model = folder.load_model(record := folder.read_finished_record()).to(device)
    if (reference := model.validation) is None:
        raise folder.lacks_novelty()
    files, root, cases = image_files(images), images if images.is_dir() else images.parent, None
    if reviewed is not None:
        advice = "Put the table in the folder where its paths start"
        cases = read_reviewed(reviewed, folder, model, root, all_reviewed, advice)
    state_file.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(state_file.with_name(f".{state_file.name}.lock")):
        state, watcher = _read_state(state_file, model.run_id, reset), DriftMonitor(reference)
        if state.monitor is not None:
            watcher.load_state_dict(state.monitor)
        new, strangest, risk = _new_images(files, state), [], None
        paths, parts = _observe(model, list(new), skip_unreadable)
        if parts:
            watcher.update(outcomes := Outcomes.concatenate(parts))
            novelty = np.asarray(outcomes.novelty)
            strangest = [(paths[i], float(novelty[i])) for i in np.argsort(-novelty)[:_STRANGEST]]
            state.novelty = [*state.novelty, *novelty.round(3).tolist()][-_PLOTTED:]
            state.counted = [*state.counted, *(new[Path(p)] for p in paths)][-REMEMBERED_IMAGES:]
            latest, usual = state.novelty[-_FROZEN_FRAMES:], np.asarray(reference.novelty)
            spread = np.subtract(*np.quantile(usual, (0.84, 0.16))) / 2
            if len(latest) == _FROZEN_FRAMES and np.std(latest) < _FROZEN_SPREAD * spread:
                state.frozen_frames = max(state.frozen_frames, _FROZEN_FRAMES)
        if cases is not None:
            risk = _reviewed_risk(model, cases, folder.read_learned(record), state)
            state.risk_exceeded |= risk.interval[0] > (record.risk_bound or 1)
        _plot(out, model, watcher, state, strangest)
        state.monitor = watcher.state_dict()
        write_json(state_file, *MONITOR_FORMAT, vars(state))
    return Watch(
        given=len(files),
        new=len(paths),
        seen=watcher.seen,
        drifted_at=watcher.alarmed_at,
        frozen_frames=state.frozen_frames,
        risk_exceeded=state.risk_exceeded,
        risk_bound=record.risk_bound,
        reviewed=risk,
        references=len(reference),
        strangest=strangest,
        plot=out,
    )
