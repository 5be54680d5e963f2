"""Starting or resuming a run without overwriting another."""

from dataclasses import replace

from bayes_avu._support.files import read_json
from bayes_avu._support.ranks import rank
from bayes_avu._support.runtime import wait_for_all_ranks
from bayes_avu.workflow.config.recipe import Recipe, ResolvedRecipe
from bayes_avu.workflow.store.identity import Membership
from bayes_avu.workflow.store.run_folder import SPLITS_FORMAT, RunFolder, RunRecord

# Keys that begin so change neither the weights nor the calibration.
HARMLESS_KEYS = ("evaluation.", "prediction.max_memory_mb", "data.download_folder", "data.path")


def recipe_differences(old: Recipe, new: Recipe, ignored: tuple[str, ...]) -> str:
    before, after = old.settings(), new.settings()
    return "; ".join(
        f"{key} was {before[key]!r} and is now {value!r}"
        for key, value in after.items()
        if value != before[key] and not key.startswith(ignored)
    )


def _is_ours(folder: RunFolder) -> bool:
    try:
        return bool(read_json(folder.splits_file, *SPLITS_FORMAT))
    except (ValueError, OSError):
        return False


def check_free(folder: RunFolder) -> None:
    # The splits are written first, so they alone are what a killed start leaves.
    entries = folder.path.iterdir() if folder.path.exists() else []
    visible = [entry for entry in entries if not entry.name.startswith(".")]
    if visible and not (visible == [folder.splits_file] and _is_ours(folder)):
        raise ValueError(
            f"{folder.path} holds other files, and no {folder.record_file.name}; choose a new or "
            "empty folder for --out"
        )


def existing_record(
    folder: RunFolder, recipe: ResolvedRecipe, reused: list[str]
) -> RunRecord | None:
    if not folder.record_file.exists():
        check_free(folder)
        return None
    record = folder.read_record()
    differences = recipe_differences(record.recipe, recipe, HARMLESS_KEYS)
    if differences or record.reused != reused or bool(record.updates) > bool(reused):
        raise ValueError(
            f"{folder.path} holds a run with another recipe: "
            f"{differences or 'another command made it'}. Choose another --out, or delete that "
            "folder"
        )
    return replace(record, recipe=recipe)


def record_start(folder: RunFolder, record: RunRecord, membership: Membership | None) -> None:
    wait_for_all_ranks()
    if rank() == 0:
        if membership is not None:
            folder.write_membership(membership)
        if not folder.record_file.exists() or folder.read_record() != record:
            folder.write_record(record)
    wait_for_all_ranks()
