"""A run's folder, and the files in it."""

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
from bayes_avu.workflow.config.recipe import Recipe
from bayes_avu.workflow.config.recipe_files import as_toml, validated
from bayes_avu.workflow.store.fitted import Fitted

RUN_FORMAT = ("run", 1)
SPLITS_FORMAT = ("splits", 1)
VALIDATION_FORMAT = ("validation logits", 1)


def write_table(path: Path, rows: Sequence[Mapping[str, Any]], columns: Sequence[str]) -> None:
    with files.replacing(path) as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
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
    """

    recipe: Recipe
    class_names: list[str]
    preprocessing: Preprocessing
    data_fingerprint: list[int]
    split_sizes: dict[str, int]
    versions: dict[str, str] = field(default_factory=current_versions)
    trained_on: str = ""
    reused: list[str] = field(default_factory=list)
    history: list[dict[str, Any]] = field(default_factory=list)
    fitted: dict[str, Fitted] = field(default_factory=dict)


class RunFolder:
    """`docs/formats.md` describes the files."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.record_file = self.path / "run.json"
        self.splits_file = self.path / "splits.json"
        self.checkpoint_file = self.path / "checkpoint.safetensors"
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
            yield
        finally:
            lock.release()

    def read_record(self) -> RunRecord:
        if not self.record_file.is_file():
            inside = sorted(str(found.parent) for found in self.path.glob("*/run.json"))
            hint = f"; it holds the runs {', '.join(inside)}" if inside else ""
            raise ValueError(f"{self.path} is no run folder: it has no run.json{hint}")
        content = files.read_json(self.record_file, *RUN_FORMAT)
        content["recipe"]["training"].setdefault("head_factor", 1.0)  # Optional in format 1.
        content["recipe"] = validated(content["recipe"])
        content["preprocessing"] = Preprocessing(**content["preprocessing"])
        content["fitted"] = {name: Fitted.from_dict(f) for name, f in content["fitted"].items()}
        return RunRecord(**content)

    def read_finished_record(self) -> RunRecord:
        record = self.read_record()
        if not record.fitted:
            raise ValueError(f"{self.path} is unfinished; run its train command again to resume")
        return record

    def write_record(self, record: RunRecord) -> None:
        content = asdict(record) | {"recipe": record.recipe.model_dump()}
        files.write_json(self.record_file, *RUN_FORMAT, content)
        files.write_bytes(self.path / "recipe.toml", as_toml(record.recipe).encode())

    def write_history(self, history: list[dict[str, Any]]) -> None:
        if history:
            write_table(self.path / "history.csv", history, list(history[0]))

    def read_splits(self) -> dict[str, list[str]]:
        return files.read_json(self.splits_file, *SPLITS_FORMAT)

    def write_splits(self, names: Mapping[str, list[str]]) -> None:
        files.write_json(self.splits_file, *SPLITS_FORMAT, names)

    def read_validation(self) -> Prediction:
        """Uncalibrated logits: the calibration split, then the deferral split."""
        tensors, _ = read_tensors(self.validation_file, *VALIDATION_FORMAT)
        return Prediction(tensors["logits"], tensors["labels"])

    def write_validation(self, prediction: Prediction) -> None:
        assert prediction.labels is not None
        tensors = {"logits": prediction.logits, "labels": prediction.labels}
        write_tensors(self.validation_file, *VALIDATION_FORMAT, tensors, {})
