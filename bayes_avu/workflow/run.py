"""A run: a folder with one trained model, and the record of how it was made."""

import os
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import asdict, dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from bayes_avu._support import files
from bayes_avu._support.runtime import current_versions, rank, wait_for_all_ranks
from bayes_avu.core.choices import check_choice
from bayes_avu.core.outcomes import Outcomes
from bayes_avu.core.prediction import Prediction
from bayes_avu.core.preprocessing import Preprocessing
from bayes_avu.data.images import Images, Source
from bayes_avu.data.sources import open_foreign, open_source
from bayes_avu.deploy.classifier import Classifier
from bayes_avu.posthoc.bounds import DEFER_ALL
from bayes_avu.posthoc.deferral import DeferralRule, cases_lacking, fit_deferral, stated_risk
from bayes_avu.posthoc.policy import CandidateSets, Policy
from bayes_avu.posthoc.temperature import Calibration
from bayes_avu.storage import load
from bayes_avu.workflow.config.paths import RECORD_FILE, RUN_FORMAT, read_record
from bayes_avu.workflow.config.recipe import ResolvedRecipe
from bayes_avu.workflow.config.recipe_files import as_toml, recipe_differences
from bayes_avu.workflow.store.answers import AnswerLog
from bayes_avu.workflow.store.cases import Cases, HeldOut, Learned, Membership
from bayes_avu.workflow.store.outcomes import read_outcomes
from bayes_avu.workflow.summary import mean_score, summary_table, update_table

SPLITS_FORMAT = ("splits", 2)
EVALUATION_FORMAT = ("evaluation", 2)
_SPLITS_FILE = "splits.json"
_MISS_RATES = (0.1, 0.05, 0.02, 0.01)
_MOST_CLASSES_SHOWN = 3


@dataclass(frozen=True)
class Fitted:
    """What one method fitted on the validation data, and the warnings that this gave."""

    calibration: Calibration
    deferral: DeferralRule
    notes: list[str]
    candidates: CandidateSets | None = None

    @property
    def policy(self) -> Policy:
        return Policy(self.calibration, self.deferral, self.candidates)


def _fits_from(by_method: Mapping[str, Any]) -> dict[str, Fitted]:
    fits = {}
    for method, content in by_method.items():
        policy = Policy.from_dict(content)
        assert policy.calibration is not None
        fits[method] = Fitted(policy.calibration, policy.rule, content["notes"], policy.candidates)
    return fits


def locked(path: Path) -> AbstractContextManager:
    """Keep other commands out of a run's folder. The first rank holds the lock for all."""
    return nullcontext() if rank() > 0 else files.locked(path)


@dataclass(init=False, repr=False, eq=False)
class Run(os.PathLike):
    """A run's folder, and what its `run.json` records. It can be passed wherever a path can.

    Its other files are read when asked for, and each is then checked to be this run's.

    Attributes:
        path: The folder.
        history: The rows of `history.csv`.
        updates: For each `update` that led to it: what it learned from, its new classes and scores.
        scale_growth: The posterior's scales over those that training began with, as a geometric
            mean. `None` if that was not measured.
    """

    path: Path
    recipe: ResolvedRecipe
    class_names: list[str]
    preprocessing: Preprocessing
    data_fingerprint: list[int]  # Of the source, as it was when the run began.
    split_sizes: dict[str, int]
    versions: dict[str, str]
    reused: list[str]  # The runs whose weights this one took in place of training.
    history: list[dict[str, Any]]
    fitted: dict[str, Fitted]  # By method that shares its training. Empty until it is finished.
    updates: list[dict[str, Any]]
    kept: list[str]  # The files that hold its cases, and the images that it has learned from.
    trained_on: str = ""
    splits_digest: str | None = None
    # Digests that a checkpoint repeats: of the data and of all settings that shape the weights,
    # but for the AvUC term's; and of the term's, if the method has one.
    origin: str | None = None
    term: str | None = None
    run_id: str | None = None  # Of the finished model. The run's other files repeat it.
    scale_growth: float | None = None
    mutual_information: float | None = None  # Its held-out mean, before any temperature.

    def __init__(self, path: str | os.PathLike, **record: Any) -> None:
        """The run that is stored in `path`; or with `record`, a new one that `begin` will write."""
        self.path = Path(path).expanduser()
        self.record_file = self.path / RECORD_FILE
        self.splits_file = self.path / _SPLITS_FILE
        self.checkpoint_file = self.path / "checkpoint.safetensors"
        self.cases_file = self.path / "cases.safetensors"
        self.learned_file = self.path / "learned.safetensors"
        self.model_file = self.path / "model.safetensors"
        self.validation_file = self.path / "validation.safetensors"
        self.evaluation_file = self.path / "evaluation.json"
        self.thumbnails_file = self.path / "thumbnails.safetensors"
        self.answers = AnswerLog(self.path / "answers.sqlite")
        self.versions = current_versions()
        self.reused = []
        self.history = []
        self.updates = []
        self.kept = []
        self.fitted = {}
        if record:
            vars(self).update(record)
            return
        record = read_record(self.path)
        try:
            record["preprocessing"] = Preprocessing(**record["preprocessing"])
            record["fitted"] = _fits_from(record["fitted"])
            names = {field.name for field in fields(self)} - {"path"}
            vars(self).update({name: record[name] for name in names & record.keys()})
            replace(self)  # It fails unless every field is there.
        except (AttributeError, KeyError, TypeError) as error:
            raise ValueError(f"{self.record_file} is damaged: {error!r}") from error

    def __fspath__(self) -> str:
        return str(self.path)

    @classmethod
    def finished(cls, path: str | os.PathLike) -> Self:
        run = cls(path)
        if not run.fitted:
            raise ValueError(f"{run.path} is unfinished; run its train command again to resume")
        return run

    @classmethod
    def begun(cls, path: Path) -> Self | None:
        """The run in `path`, or `None` if the folder is free. Other files there are refused."""
        if (path / RECORD_FILE).exists():
            return cls(path)
        visible = [entry.name for entry in path.glob("[!.]*")]
        # The splits are written first, so they alone are what a killed start leaves.
        with suppress(ValueError, OSError):
            if visible == [_SPLITS_FILE] and files.read_json(path / _SPLITS_FILE, SPLITS_FORMAT):
                return None
        if visible:
            raise ValueError(
                f"{path} holds other files, and no {RECORD_FILE}; choose a new or empty folder "
                "for --out"
            )
        return None

    @classmethod
    def resumed(cls, path: Path, recipe: ResolvedRecipe, reused: list[str]) -> Self | None:
        """As `begun`, but a run that another command or recipe began is refused."""
        run = cls.begun(path)
        if run is None:
            return None
        differences = recipe_differences(run.recipe, recipe)
        if differences or run.reused != reused or (run.updates and not reused):
            raise ValueError(
                f"{path} holds a run with another recipe: "
                f"{differences or 'another command made it'}. Choose another --out, or delete that "
                "folder"
            )
        return replace(run, recipe=recipe)

    def _record(self) -> dict[str, Any]:
        record = asdict(self) | {"recipe": self.recipe.model_dump()}
        del record["path"]
        return record

    def begin(self, membership: Membership | None) -> None:
        """Mark the folder as this run's. Every rank calls it."""
        wait_for_all_ranks()
        if rank() == 0:
            if membership is not None:
                content = membership.names | {"contents": membership.contents}
                files.write_json(self.splits_file, SPLITS_FORMAT, content)
            if not self.record_file.exists() or Run(self)._record() != self._record():
                self.write_record()
        wait_for_all_ranks()

    def write_record(self) -> None:
        files.write_json(self.record_file, RUN_FORMAT, self._record())
        toml = as_toml(self.recipe).encode(errors="backslashreplace")
        files.write_bytes(self.path / "recipe.toml", toml)

    def write_history(self, history: list[dict[str, Any]]) -> None:
        if history:
            files.write_table(self.path / "history.csv", history, list(history[0]))

    def copy_answers(self, parent: "Run") -> None:
        """Begin this run's log as its parent's, in place of what a killed call had begun."""
        self.answers.path.unlink(missing_ok=True)
        self.answers.append(parent.answers.lines())

    def refuse(self, file: Path, remedy: str = "put back the run's own") -> ValueError:
        return ValueError(f"{file} belongs to another run than {self.record_file}; {remedy}")

    def lacks_novelty(self) -> ValueError:
        return ValueError(
            f"{self.path} has no measure of novelty. Add it with: bayes-avu train "
            f"--from {self.path} --set calibration.gate=0.01 --out RUN2"
        )

    def _present(self, file: Path) -> Path:
        if not file.exists():
            raise ValueError(f"{file} is gone; put it back, or train again with another --out")
        return file

    def load_model(self) -> Classifier:
        model = load(self._present(self.model_file))
        # A run without an id knows its model too, since no two runs fit the very same numbers.
        if model.run_id != self.run_id or not (self.run_id or model.policy == self.own.policy):
            raise self.refuse(self.model_file)
        return model

    def read_membership(self) -> Membership:
        names = files.read_json(self.splits_file, SPLITS_FORMAT)
        contents = names.pop("contents", {})
        membership = Membership(names, contents)
        sizes = {split: len(members) for split, members in names.items()}
        if sizes != self.split_sizes or self.splits_digest not in (None, membership.digest):
            raise self.refuse(self.splits_file)
        return membership

    def _read(self, kind: Any, file: Path) -> Any:
        content, run_id = kind.read(self._present(file))
        if run_id != self.run_id:
            raise self.refuse(file)
        return content

    def read_held_out(self) -> HeldOut:
        held = self._read(HeldOut, self.validation_file)
        if self.run_id is None and self.fitted:
            # Without an id: only its own logits give the coverage that its rule records.
            rule = self.own.deferral
            accepted = rule.accept(self.own.calibration.apply(held.answers))[held.certifies]
            surplus = abs(accepted.sum() - rule.coverage * rule.examples)
            if len(accepted) != rule.examples or surplus >= 1.5:  # Rounding can move a case.
                raise self.refuse(self.validation_file)
        return held

    def read_cases(self) -> Cases | None:
        return self._read(Cases, self.cases_file) if self.cases_file.name in self.kept else None

    def read_learned(self) -> Learned:
        """A run that kept no such file knows at most the checksums of its training split."""
        if self.learned_file.name in self.kept:
            return self._read(Learned, self.learned_file)
        return Learned(self.read_membership().checksums("train"))

    def read_evaluation(self) -> dict[str, Any]:
        run = Run.finished(self)
        advice = f"run: bayes-avu evaluate {self.path}"
        if not self.evaluation_file.exists():
            raise ValueError(f"{self.path} is not evaluated yet; {advice}")
        content = files.read_json(self.evaluation_file, EVALUATION_FORMAT)
        if content.get("run") != run.run_id or _fits_from(content["fitted"]) != run.fitted:
            raise self.refuse(self.evaluation_file, advice)
        return content

    @cached_property
    def source(self) -> Source:
        """Where its images lie. A caller that has opened that already may assign it."""
        data = self.recipe.data
        source = open_source(data.path, data.download_folder, known=self.class_names)
        # Without checksums it knows only that something changed. A file's name holds its class.
        unverifiable = not source.splits["train"].on_disk and not self.read_membership().contents
        if unverifiable and source.fingerprint() != self.data_fingerprint:
            raise ValueError(f"the images in {data.path} are not those that the run began with")
        return source

    def split(self, name: str, limit: int | None = None, decode: bool = True) -> Images:
        """One split, checked against its record; with `decode`, as pixels if they fit in memory.

        Classes are numbered as the run numbers them, whatever the source has gained since.
        """
        membership = self.read_membership()
        selected = self.source.select(membership.names[name]).sample(limit)
        selected = selected.renumbered(self.source.class_names, self.class_names)
        images = selected
        if decode:
            skip = self.recipe.data.skip_unreadable
            images = images.decoded(skip_unreadable=skip, check=skip, **self.preprocessing.decoding)
        membership.check(name, Source({name: selected}).select(images.names.tolist()))
        return images

    @property
    def own(self) -> Fitted:
        """What the run's own method fitted, which is what its model file holds."""
        return self.fitted[self.recipe.method]

    @property
    def cross_fitted(self) -> bool:
        """Whether the same images trained and calibrated, each in turn held out."""
        return self.recipe.model.frozen or bool(self.updates)

    @property
    def model(self) -> Classifier:
        """A fresh copy of its model, ready to `decide`."""
        return Run.finished(self).load_model()

    @property
    def settings(self) -> dict[str, Any]:
        """Every recipe value, under its dotted key."""
        return self.recipe.settings()

    @property
    def methods(self) -> dict[str, Fitted]:
        """The `.calibration` and `.deferral` of each method that shares its training."""
        return self.fitted

    @property
    def validation(self) -> Prediction:
        """Its uncalibrated answers on the images that fitted the temperature and the rule."""
        held = self.read_held_out()
        fitting = held.calibrates | held.certifies
        return held.answers[fitting] if self.updates and fitting.any() else held.answers

    @property
    def risk_bound(self) -> float | None:
        """The most errors among the accepted cases, or `None` if its rule has earned no bound."""
        run = self if self.fitted else Run.finished(self)
        return stated_risk(run.own.deferral)

    @property
    def sets(self) -> list[dict[str, Any]]:
        """Each evaluated set's `kind`, `set`, `level`, `examples`, and `scores` by method."""
        return self.read_evaluation()["sets"]

    def score(self, metric: str, kind: str = "clean", method: str | None = None) -> float | None:
        """A figure's mean over the `clean`, the corrupted (`shift`) or the foreign (`ood`) sets."""
        return mean_score(self.sets, method or self.recipe.method, kind, metric)

    def outcomes(self, evaluated: dict[str, Any]) -> dict[str, Outcomes]:
        """By method, each example's figures for one of `sets`. Every metric takes them."""
        return read_outcomes(self.path / evaluated["outcomes"])

    def images(self, split: str, limit: int | None = None) -> tuple[Tensor, Tensor]:
        """uint8 `[image, channel, size, size]` and `[image]` labels.

        Args:
            split: `train`, `calibration`, `deferral` or `test`.
            limit: At most this many, chosen at random.
        """
        check_choice("split", split, [name for name, size in self.split_sizes.items() if size])
        # A copy opens the source anew, and so holds no data set in memory afterwards.
        images = replace(self).split(split, limit)
        return images.cropped(self.preprocessing), torch.tensor(images.labels)

    def foreign_images(self, source: str | os.PathLike, limit: int | None = None) -> Tensor:
        """As `images`, without labels, from any source that `--ood` takes."""
        images = open_foreign(os.fspath(source), self.recipe.data.download_folder).sample(limit)
        return images.decoded(**self.preprocessing.decoding).cropped(self.preprocessing)

    def describe_posterior(self) -> str:
        """A sentence, or nothing for a run without a posterior."""
        if self.mutual_information is None:
            return ""
        information = f"The draws' mutual information is {self.mutual_information:.2g} nats."
        if self.scale_growth is None:
            return information
        moved = f"Training made the posterior's scales {self.scale_growth:.3g} times as wide."
        return f"{moved} {information}"

    def describe_bound(self) -> str:
        rule = self.own.deferral
        if not rule.coverage:
            return "Its rule defers every case."
        bounds = [
            f"at most {rate:.1%} of the class {self.class_names[label]} is accepted as "
            "something else"
            for label, rate in rule.max_miss.items()
        ]
        if self.risk_bound is not None:
            bounds.insert(0, f"at most {self.risk_bound:.1%} of the accepted ones are wrong")
        if not bounds:
            return (
                "No bound on its errors holds: no cases that were chosen at random fitted its rule."
            )
        sentences = [
            f"On cases like the validation data, {', and '.join(bounds)}, with "
            f"{rule.confidence:.0%} confidence."
        ]
        if self.cross_fitted:
            sentences.append("Cross-fitting makes this bound approximate.")
        if any(update.get("admitted") and not update["at_random"] for update in self.updates):
            sentences.append("It does not cover the kinds of image that an update made familiar.")
        return " ".join(sentences)

    def describe_misses(self) -> list[str]:
        """What bounds on misses would cost in work, for the bounded or else the rarest classes."""
        held = self.read_held_out()
        rule = self.own.deferral
        if not held.certifies.any():
            return []
        outcomes = self.own.calibration.apply(held.answers[held.certifies]).outcomes
        rarest = outcomes.labels.bincount().argsort(stable=True)[:_MOST_CLASSES_SHOWN].tolist()
        lines = []
        for label in rule.max_miss or rarest:
            costs = []
            for rate in _MISS_RATES:
                lacking = cases_lacking(outcomes, label, rate, 1 - rule.confidence)
                if lacking > 0:
                    costs.append(f"{rate:.0%} takes {lacking:,} more labelled cases of it")
                    break
                settings: dict = {"uncertainty": rule.uncertainty, "confidence": rule.confidence}
                trial = fit_deferral(outcomes, max_miss={label: rate}, **settings)
                costs.append(f"for {rate:.0%}, a person sees {1 - trial.coverage:.0%} of all cases")
            lines.append(f"--max-miss {self.class_names[label]}=RATE: {'; '.join(costs)}.")
        return lines

    def describe(self) -> str:
        """What `train` and `update` print."""
        if not self.fitted:
            return f"{self.path} is unfinished"
        asked = self.recipe.calibration
        rule = self.own.deferral
        state = "is written, but its bound on misses is not certified"
        if asked.max_risk:
            state = f"is written, but a risk of {asked.max_risk:.1%} is not certified"
        misses_hold = not asked.max_miss or (rule.max_miss and rule.threshold != DEFER_ALL)
        risk_holds = self.risk_bound is not None and (asked.review_budget or rule.max_risk)
        if misses_hold and (risk_holds or not asked.max_risk):
            state = "is ready"
        cases = "held-out" if self.cross_fitted else "validation"
        lines = [
            f"{self.model_file} {state}: {self.recipe.method}, temperature "
            f"{self.own.calibration.describe()}, accepting {rule.coverage:.0%} of {cases} cases.",
            self.describe_bound(),
            self.describe_posterior(),
            f"\n{update_table(self.updates[-1])}" if self.updates else "",
        ]
        return "\n".join(filter(None, lines))

    def __repr__(self) -> str:
        try:
            return f"{self.describe()}\n\n{summary_table([self.sets])}"
        except ValueError:
            return self.describe()
