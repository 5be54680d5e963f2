"""A run's folder, and the files in it. Each file is checked to be this run's as it is read."""

import csv
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import filelock

from bayes_avu._support import files
from bayes_avu._support.ranks import rank
from bayes_avu._support.tensor_files import read_tensors, write_tensors
from bayes_avu._support.versions import current_versions
from bayes_avu.core.prediction import Prediction
from bayes_avu.core.preprocessing import Preprocessing
from bayes_avu.prediction.classifier import Classifier
from bayes_avu.storage import load
from bayes_avu.workflow.config.paths import RECORD_FILE, check_run
from bayes_avu.workflow.config.recipe import ResolvedRecipe
from bayes_avu.workflow.config.recipe_files import as_toml, stored_recipe
from bayes_avu.workflow.store.fitted import Fitted
from bayes_avu.workflow.store.identity import Membership

RUN_FORMAT = ("run", 3)
SPLITS_FORMAT = ("splits", 2)
VALIDATION_FORMAT = ("validation logits", 2)
EVALUATION_FORMAT = ("evaluation", 2)


def write_table(path: Path, rows: Sequence[Mapping[str, Any]], columns: Sequence[str]) -> None:
    with (
        files.replacing(path) as scratch,
        scratch.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        writer = csv.DictWriter(file, columns)
        writer.writeheader()
        writer.writerows(rows)


@dataclass
class RunRecord:
    """The content of `run.json`.

    Attributes:
        data_fingerprint: Of the source as it was when the run began.
        reused: The runs whose weights this one took in place of training.
        fitted: For each method that shares this run's training. Empty until the run is finished.
        splits_digest: Of `splits.json`. `None` in a run that began in format 1.
        origin: A digest of the data and of all settings that shape the weights, but for the AvUC
            term's. A checkpoint repeats it. `None` in a run that began in format 1.
        term: Likewise for the term's settings, or `None` for a method without it.
        run_id: Of the finished model, which the run's other files repeat. `None` in format 1.
        updates: What each `update` that led to this run learned from, and what it measured.
        scale_growth: The posterior's scales over those that training began with, as a geometric
            mean. `None` without a posterior, and in a run that finished in format 1.
        mutual_information: Likewise, its mean on the held-out images before any temperature.
    """

    recipe: ResolvedRecipe
    class_names: list[str]
    preprocessing: Preprocessing
    data_fingerprint: list[int]
    split_sizes: dict[str, int]
    versions: dict[str, str] = field(default_factory=current_versions)
    trained_on: str = ""
    reused: list[str] = field(default_factory=list)
    history: list[dict[str, Any]] = field(default_factory=list)
    fitted: dict[str, Fitted] = field(default_factory=dict)
    splits_digest: str | None = None
    origin: str | None = None
    term: str | None = None
    run_id: str | None = None
    updates: list[dict[str, Any]] = field(default_factory=list)
    scale_growth: float | None = None
    mutual_information: float | None = None

    @property
    def own(self) -> Fitted:
        """What the run's own method fitted, which is what its model file holds."""
        return self.fitted[self.recipe.method]

    def describe_posterior(self) -> str:
        """A sentence, or nothing for a run without a posterior."""
        if self.mutual_information is None:
            return ""
        moved = f"Training made the posterior's scales {self.scale_growth or 1:.3g} times as wide. "
        information = f"The draws' mutual information is {self.mutual_information:.2g} nats."
        return moved * (self.scale_growth is not None) + information

    @property
    def cross_fitted(self) -> bool:
        """Whether the same images trained and calibrated, each in turn held out."""
        return self.recipe.model.frozen or bool(self.updates)


class RunFolder:
    """`docs/formats.md` describes the files."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.record_file = self.path / RECORD_FILE
        self.splits_file = self.path / "splits.json"
        self.checkpoint_file = self.path / "checkpoint.safetensors"
        self.features_file = self.path / "features.safetensors"
        self.model_file = self.path / "model.safetensors"
        self.validation_file = self.path / "validation.safetensors"
        self.evaluation_file = self.path / "evaluation.json"
        self.thumbnails_file = self.path / "thumbnails.safetensors"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The operating system frees the lock however the process ends."""
        if rank() > 0:
            yield
            return
        self.path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.path / ".lock")
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout as error:
            raise ValueError(f"another process is working in {self.path}") from error
        try:
            for stale in self.path.glob(".*.safetensors.*.partial"):  # Left by a killed process.
                stale.unlink(missing_ok=True)
            yield
        finally:
            lock.release()

    def refuse(self, file: Path, remedy: str = "put back the run's own") -> ValueError:
        return ValueError(f"{file} belongs to another run than {self.record_file}; {remedy}")

    def lacks_novelty(self) -> ValueError:
        return ValueError(
            f"{self.path} was made before runs measured novelty. Add it with: bayes-avu train "
            f"--from {self.path} --set calibration.gate=0.01 --out RUN2"
        )

    def read_record(self) -> RunRecord:
        check_run(self.path)
        content = files.read_json(self.record_file, *RUN_FORMAT)
        try:
            content["recipe"] = stored_recipe(content["recipe"])
            content["preprocessing"] = Preprocessing(**content["preprocessing"])
            content["fitted"] = {name: Fitted.from_dict(f) for name, f in content["fitted"].items()}
            return RunRecord(**content)
        except (KeyError, TypeError) as error:
            raise ValueError(f"{self.record_file} is damaged: {error!r}") from error

    def read_finished_record(self) -> RunRecord:
        record = self.read_record()
        if not record.fitted:
            raise ValueError(f"{self.path} is unfinished; run its train command again to resume")
        return record

    def write_record(self, record: RunRecord) -> None:
        content = asdict(record) | {"recipe": record.recipe.model_dump()}
        files.write_json(self.record_file, *RUN_FORMAT, content)
        toml = as_toml(record.recipe).encode(errors="backslashreplace")
        files.write_bytes(self.path / "recipe.toml", toml)

    def write_history(self, history: list[dict[str, Any]]) -> None:
        if history:
            write_table(self.path / "history.csv", history, list(history[0]))

    def load_model(self, record: RunRecord) -> Classifier:
        try:
            model = load(self.model_file)
        except FileNotFoundError as error:
            raise ValueError(
                f"{self.model_file} is gone; put it back, or train again with another --out"
            ) from error
        fitted = (record.own.calibration, record.own.deferral)
        # Format 1 has no id, but no two runs fit the very same numbers.
        same_fit = record.run_id is not None or (model.calibration, model.deferral) == fitted
        if model.run_id != record.run_id or not same_fit:
            raise self.refuse(self.model_file)
        return model

    def read_membership(self, record: RunRecord) -> Membership:
        names = files.read_json(self.splits_file, *SPLITS_FORMAT)
        contents = names.pop("contents", {})
        membership = Membership(names, contents)
        sizes = {split: len(members) for split, members in names.items()}
        if sizes != record.split_sizes or record.splits_digest not in (None, membership.digest):
            raise self.refuse(self.splits_file)
        return membership

    def read_splits(self) -> dict[str, list[str]]:
        return self.read_membership(self.read_record()).names

    def write_membership(self, membership: Membership) -> None:
        content = membership.names | {"contents": membership.contents}
        files.write_json(self.splits_file, *SPLITS_FORMAT, content)

    def read_validation(self) -> Prediction:
        """Uncalibrated: the calibration and then the deferral split, or the held-out folds."""
        record = self.read_record()
        tensors, header = read_tensors(self.validation_file, *VALIDATION_FORMAT)
        prediction = Prediction(**tensors)  # type: ignore[arg-type]
        if header.get("run") != record.run_id or not _explains(prediction, record):
            raise self.refuse(self.validation_file)
        return prediction

    def write_validation(self, prediction: Prediction, run_id: str | None = None) -> None:
        columns = {
            name: getattr(prediction, name) for name in ("logits", "labels", "layer_novelty")
        }
        tensors = {name: column for name, column in columns.items() if column is not None}
        write_tensors(self.validation_file, *VALIDATION_FORMAT, tensors, {"run": run_id})

    def read_evaluation(self) -> dict[str, Any]:
        record = self.read_finished_record()
        if not self.evaluation_file.exists():
            raise ValueError(
                f"{self.path} is not evaluated yet; run: bayes-avu evaluate {self.path}"
            )
        content = files.read_json(self.evaluation_file, *EVALUATION_FORMAT)
        fitted = {name: Fitted.from_dict(own) for name, own in content["fitted"].items()}
        if content.get("run") != record.run_id or fitted != record.fitted:
            raise self.refuse(self.evaluation_file, f"run: bayes-avu evaluate {self.path}")
        return content


def _explains(validation: Prediction, record: RunRecord) -> bool:
    """Format 1 has no id, but only a run's own logits give the coverage that its rule records."""
    if record.run_id is not None or not record.fitted:
        return True
    first, rule = record.split_sizes["calibration"], record.own.deferral
    if len(validation) != first + rule.examples:
        return False
    accepted = int(rule.accept(record.own.calibration.apply(validation[first:])).sum())
    return abs(accepted - rule.coverage * rule.examples) < 1.5  # Rounding can move a case.
