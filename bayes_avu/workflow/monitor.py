"""Watching a run's inputs for drift, from one call to the next."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure

from bayes_avu._support import files
from bayes_avu._support.runtime import progress_bar
from bayes_avu._support.seeding import digest
from bayes_avu.core.choices import MAKER
from bayes_avu.data.copies import copy_groups
from bayes_avu.data.decoding import decode_many
from bayes_avu.data.names import file_checksum
from bayes_avu.deploy.classifier import Classifier
from bayes_avu.deploy.decisions import Decisions
from bayes_avu.posthoc.bounds import anytime_interval
from bayes_avu.posthoc.drift import DriftMonitor
from bayes_avu.workflow.decision_table import Reviewed, decide_files, image_files, read_reviewed
from bayes_avu.workflow.pipeline.features import readable_thumbnails
from bayes_avu.workflow.pipeline.held_out import first_of_each, random_sample
from bayes_avu.workflow.run import Run

MONITOR_FORMAT = ("monitor state", 3)
REMEMBERED_IMAGES = 200_000
_FEW_REFERENCES = 30
_PLOTTED = 2000
_STRANGEST = 8
_THUMBNAIL_SIDE = 128
# This many files of one picture, or of novelties that vary so much less than usual, are one frame.
_FROZEN_FRAMES = 16
_FROZEN_SPREAD = 0.05
_MOST_STUCK_CAMERAS = 8


@dataclass
class _State:
    """
    Attributes:
        counted: Checksums of the images so far. Counting one twice would void the alarm's rate.
        files: `checksum/digest of path and time` for each file so far, which shows repeated frames.
        novelty: Of the latest images, for the plot.
        reviewed: By checksum, whether an accepted case turned out wrong.
        groups: For each group among the reviewed cases, the checksum of the one that counts.
        frozen_frames: The most files that have shown one picture, once those are too many.
        risk_exceeded: Reviewed cases have shown more errors than the rule's bound.
    """

    run: str | None
    monitor: dict[str, Any] = field(default_factory=dict)
    counted: list[str] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    novelty: list[float] = field(default_factory=list)
    reviewed: dict[str, bool] = field(default_factory=dict)
    groups: dict[str, str] = field(default_factory=dict)
    frozen_frames: int = 0
    risk_exceeded: bool = False


class ReviewedRisk(NamedTuple):
    """The errors among reviewed, accepted cases.

    Attributes:
        interval: Holds their rate, with `confidence`, if the cases were picked at random.
        left_out: This call's cases that nobody demonstrably answered, or that the model has
            learned from, or that copy another, or whose group has been counted.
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
        parts = []
        risk = self.reviewed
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
                "learned from their images, or those are copies or of a group that counts once."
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


def _new_images(paths: list[Path], state: _State) -> dict[Path, str]:
    """The checksums of those not yet counted, by path. The state notes any repeated frames."""
    marks = dict.fromkeys(state.files)
    counted = set(state.counted)
    new = {}
    in_new_files = set()
    for path, checksum in zip(paths, map(file_checksum, paths), strict=True):
        mark = (
            f"{checksum}/{digest([str(path.absolute()), path.exists() and path.stat().st_mtime])}"
        )
        if mark not in marks:
            marks[mark] = None
            in_new_files.add(checksum)
        if checksum not in counted:
            counted.add(checksum)
            new[path] = checksum
    state.files = list(marks)[-REMEMBERED_IMAGES:]
    repeats = Counter(mark.partition("/")[0] for mark in state.files)
    # A folder that is sent again and again repeats many pictures; a stuck camera repeats one.
    stuck = [repeats[frame] for frame in in_new_files if repeats[frame] >= _FROZEN_FRAMES]
    if 0 < len(stuck) <= _MOST_STUCK_CAMERAS:
        state.frozen_frames = max(state.frozen_frames, *stuck)
    return new


def _reviewed_risk(run: Run, model: Classifier, reviewed: Reviewed, state: _State) -> ReviewedRisk:
    cases = reviewed.images
    if "answer" in cases.columns:
        # Corrected labels are all errors, so they count only beside rows that were left as right.
        cases = cases[(cases.columns["answer"] != "") | (reviewed.chosen == "random")]
    else:
        cases = cases[random_sample(cases, [cases]).numpy()]
    if len(cases):
        thumbnails = readable_thumbnails(cases, run.preprocessing)[1]
        learned = run.read_learned().knows(cases.checksums(), thumbnails, cases.groups)
        cases = cases[
            (first_of_each(copy_groups(thumbnails, labels=cases.labels)) & ~learned).numpy()
        ]
    if cases.groups is not None:
        # The least checksum is a random pick. It stays its group's case in every later call.
        checksums = np.array(cases.checksums())
        for checksum, group in sorted(zip(checksums, cases.groups, strict=True)):
            state.groups.setdefault(group, checksum)
        cases = cases[np.isin(checksums, list(state.groups.values()))]
    if len(cases):
        decided = Decisions.concatenate(list(decide_files(model, list(cases.items))))
        accepted = decided.accept
        if "answer" in cases.columns:
            accepted &= np.char.lower(np.array(cases.columns.get("decision", ""), str)) != "defer"
        wrong = decided.probs.argmax(1) != cases.labels
        state.reviewed.update(
            zip(cases[accepted].checksums(), wrong[accepted].tolist(), strict=True)
        )
    errors = sum(state.reviewed.values())
    total = len(state.reviewed)
    confidence = model.policy.rule.confidence
    interval = anytime_interval(errors, total, 1 - confidence)
    return ReviewedRisk(errors, total, interval, confidence, len(reviewed.images) - len(cases))


def _figure(run: Run, usual: np.ndarray, recent: list[float], watch: Watch) -> Figure:
    """The stream's latest novelties against the validation images', above its strangest images."""
    heights = [2.6, 1] if watch.strangest else [1]
    figure = Figure((10, 2 + 1.6 * len(heights)), 110, layout="constrained")
    grid = figure.add_gridspec(len(heights), _STRANGEST, height_ratios=heights)
    ax = figure.add_subplot(grid[0, :], xlabel="Images so far", ylabel="Novelty")
    band = np.quantile(usual, [0.05, 0.95])
    ax.axhspan(*band, color="#88CCEE", alpha=0.4, linewidth=0, label="90% of validation images")
    places = np.arange(watch.seen - len(recent), watch.seen) + 1
    ax.plot(places, recent, ".", color="#332288", markersize=4, label="inputs")
    gate = run.own.deferral.novelty_limit
    if gate is not None:
        ax.axhline(gate, color="black", linestyle="dashed", linewidth=1, label="gate")
    ax.locator_params("x", integer=True)
    title = f"Alarm after {watch.drifted_at:,} images" if watch.drifted_at else "No drift"
    ax.set_title(title, loc="left")
    ax.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=3, frameon=False)
    decoding: dict[str, Any] = run.preprocessing.decoding | {"side": _THUMBNAIL_SIDE}
    for column, (path, novelty) in enumerate(watch.strangest):
        cell = figure.add_subplot(grid[1, column], xticks=[], yticks=[], xlabel=f"{novelty:.1f}")
        cell.imshow(decode_many([path], **decoding)[0].squeeze(), cmap="gray", vmin=0, vmax=255)
        cell.set_ylabel("" if column else "Strangest")
    return figure


def _read_state(path: Path, run_id: str | None) -> _State:
    try:
        state = _State(**files.read_json(path, MONITOR_FORMAT))
        if state.run != run_id:
            raise ValueError(f"{path} belongs to another run")
    except ValueError as error:
        raise ValueError(f"{error}; start afresh with --reset, or another --state") from error
    return state


def monitor(
    run_path: Path,
    images: Path,
    state_file: Path,
    out: Path,
    device: torch.device,
    reviewed: Path | None,
    all_reviewed: bool,
    reset: bool,
    skip_unreadable: bool,
) -> Watch:
    run = Run.finished(run_path)
    model = run.load_model().to(device)
    if model.validation is None:
        raise run.lacks_novelty()
    watcher = DriftMonitor(model.validation)
    usual = np.asarray(model.validation.novelty)
    paths = image_files(images)
    cases = None
    if reviewed is not None:
        root = images if images.is_dir() else images.parent
        advice = "Put the table in the folder where its paths start"
        cases = read_reviewed(reviewed, run, model, root, all_reviewed, advice)
    with files.locked(state_file.parent, f".{state_file.name}.lock", wait=True):
        state = _State(run.run_id)
        if state_file.exists() and not reset:
            state = _read_state(state_file, run.run_id)
            watcher.load_state_dict(state.monitor)
        new = _new_images(paths, state)
        parts = []
        strangest = []
        with progress_bar("Monitoring", len(new), "image") as bar:
            for part in decide_files(model, list(new), skip_unreadable):
                parts.append(part)
                bar.update(len(part))
        if parts:
            decided = Decisions.concatenate(parts)
            watcher.update(decided)
            worst = decided[np.argsort(-decided.novelty)[:_STRANGEST]]
            strangest = [(row["path"], row["novelty"]) for row in worst]
            state.novelty = (state.novelty + decided.novelty.round(3).tolist())[-_PLOTTED:]
            state.counted += [new[Path(path)] for path in decided.path]
            del state.counted[:-REMEMBERED_IMAGES]
            latest = state.novelty[-_FROZEN_FRAMES:]
            spread = np.subtract(*np.quantile(usual, (0.84, 0.16))) / 2
            if len(latest) == _FROZEN_FRAMES and np.std(latest) < _FROZEN_SPREAD * spread:
                state.frozen_frames = max(state.frozen_frames, _FROZEN_FRAMES)
        risk = None
        if cases is not None:
            risk = _reviewed_risk(run, model, cases, state)
            state.risk_exceeded |= risk.interval[0] > (run.risk_bound or 1)
        watch = Watch(
            given=len(paths),
            new=sum(map(len, parts)),
            seen=watcher.seen,
            drifted_at=watcher.alarmed_at,
            frozen_frames=state.frozen_frames,
            risk_exceeded=state.risk_exceeded,
            risk_bound=run.risk_bound,
            reviewed=risk,
            references=len(usual),
            strangest=strangest,
            plot=out,
        )
        with files.replacing(out) as scratch:
            figure = _figure(run, usual, state.novelty, watch)
            figure.savefig(scratch, format="png", metadata={"Software": MAKER})
        state.monitor = watcher.state_dict()
        files.write_json(state_file, MONITOR_FORMAT, vars(state))
    return watch
