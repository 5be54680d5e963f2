"""A run's folder, and the files in it. Each file is checked to be this run's as it is read."""

from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from bayes_avu._support import files
from bayes_avu._support.files import write_table
from bayes_avu._support.ranks import rank
from bayes_avu._support.runtime import wait_for_all_ranks
from bayes_avu.core.prediction import Prediction
from bayes_avu.core.preprocessing import Preprocessing
from bayes_avu.prediction.classifier import Classifier
from bayes_avu.storage import load
from bayes_avu.workflow.config.paths import RECORD_FILE, check_run
from bayes_avu.workflow.config.recipe import ResolvedRecipe
from bayes_avu.workflow.config.recipe_files import as_toml, recipe_differences, stored_recipe
from bayes_avu.workflow.store.answers import AnswerLog
from bayes_avu.workflow.store.cases import Cases, Learned
from bayes_avu.workflow.store.held_out import HeldOut
from bayes_avu.workflow.store.identity import Membership
from bayes_avu.workflow.store.record import Fitted, RunRecord

RUN_FORMAT = ("run", 3)
SPLITS_FORMAT = ("splits", 2)
EVALUATION_FORMAT = ("evaluation", 2)


class RunFolder:
    """`docs/formats.md` describes the files."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.record_file = self.path / RECORD_FILE
        self.splits_file = self.path / "splits.json"
        self.checkpoint_file = self.path / "checkpoint.safetensors"
        self.cases_file = self.path / "cases.safetensors"
        self.learned_file = self.path / "learned.safetensors"
        self.answers = AnswerLog(self.path / "answers.sqlite")
        self.model_file = self.path / "model.safetensors"
        self.validation_file = self.path / "validation.safetensors"
        self.evaluation_file = self.path / "evaluation.json"
        self.thumbnails_file = self.path / "thumbnails.safetensors"

    def locked(self) -> AbstractContextManager:
        return nullcontext() if rank() > 0 else files.locked(self.path)

    def check_free(self) -> None:
        entries = self.path.iterdir() if self.path.exists() else []
        visible = [entry for entry in entries if not entry.name.startswith(".")]
        # The splits are written first, so they alone are what a killed start leaves.
        with suppress(ValueError, OSError):
            if visible == [self.splits_file] and files.read_json(self.splits_file, *SPLITS_FORMAT):
                return
        if visible:
            raise ValueError(
                f"{self.path} holds other files, and no {self.record_file.name}; choose a new or "
                "empty folder for --out"
            )

    def resumed_record(self, recipe: ResolvedRecipe, reused: list[str]) -> RunRecord | None:
        """The record of the run that this recipe began here, or `None` if the folder is free."""
        if not self.record_file.exists():
            self.check_free()
            return None
        record = self.read_record()
        differences = recipe_differences(record.recipe, recipe)
        if differences or record.reused != reused or (record.updates and not reused):
            raise ValueError(
                f"{self.path} holds a run with another recipe: "
                f"{differences or 'another command made it'}. Choose another --out, or delete that "
                "folder"
            )
        return replace(record, recipe=recipe)

    def begin(self, record: RunRecord, membership: Membership | None) -> None:
        """Mark the folder as this run's. Every rank calls it."""
        wait_for_all_ranks()
        if rank() == 0:
            if membership is not None:
                self.write_membership(membership)
            if not self.record_file.exists() or self.read_record() != record:
                self.write_record(record)
        wait_for_all_ranks()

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

    def read_held_out(self) -> HeldOut:
        record = self.read_record()
        held, run_id = HeldOut.read(self.validation_file, _unstated_roles(record))
        if run_id != record.run_id or not _explains(held.answers, record):
            raise self.refuse(self.validation_file)
        return held

    def read_validation(self) -> Prediction:
        """Uncalibrated: the calibration and then the deferral split, or the held-out folds."""
        held = self.read_held_out()
        fitting = held.calibrates | held.certifies
        return (
            held.answers[fitting] if self.read_record().updates and fitting.any() else held.answers
        )

    def _read_kept(self, kind: Any, file: Path, record: RunRecord) -> Any:
        if file.name not in record.kept:
            return None
        if not file.exists():
            raise ValueError(f"{file} is gone; put it back, or train again with another --out")
        content, run_id = kind.read(file)
        if run_id != record.run_id:
            raise self.refuse(file)
        return content

    def read_cases(self, record: RunRecord) -> Cases | None:
        return self._read_kept(Cases, self.cases_file, record)

    def read_learned(self, record: RunRecord) -> Learned:
        """Formats 1 and 2 know at most the checksums of their first training images."""
        learned = self._read_kept(Learned, self.learned_file, record)
        return learned or Learned(self.read_membership(record).checksums("train"))

    def copy_answers(self, parent: "RunFolder") -> None:
        """Begin this run's log as its parent's, in place of what a killed call had begun."""
        self.answers.path.unlink(missing_ok=True)
        self.answers.append(parent.answers.lines())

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


def _unstated_roles(record: RunRecord) -> dict[str, Any]:
    """What each held-out answer is for, in formats 1 and 2."""
    every, first = slice(None), record.split_sizes["calibration"]
    if record.updates and record.fitted:
        limit = record.own.deferral.novelty_limit
        return {"calibrates": every, "certifies": slice(0), "vetoes": every, "novelty_limit": limit}
    if record.cross_fitted:
        return {"calibrates": every, "certifies": every}
    return {"calibrates": slice(first), "certifies": slice(first, None)}


def _explains(validation: Prediction, record: RunRecord) -> bool:
    """Format 1 has no id, but only a run's own logits give the coverage that its rule records."""
    if record.run_id is not None or not record.fitted:
        return True
    first, rule = record.split_sizes["calibration"], record.own.deferral
    if len(validation) != first + rule.examples:
        return False
    accepted = int(rule.accept(record.own.calibration.apply(validation[first:])).sum())
    return abs(accepted - rule.coverage * rule.examples) < 1.5  # Rounding can move a case.
