"""Train a warm-up once, for all the runs that begin with it.

Until the AvUC term applies, a method with it and its rival without it take the very same steps. So
both go on from one checkpoint, and end with the weights that they would have reached alone.
"""

import hashlib
import json
import shutil
from pathlib import Path
from typing import Any

from filelock import FileLock

from bayes_avu import runs

WITHOUT_TERM = {"svi": "svi", "svi-avuc": "svi", "vanilla": "vanilla", "vanilla-avuc": "vanilla"}
UNUSED_IN_WARMUP = ("avuc.", "prediction.", "calibration.", "evaluation.")
CHECKPOINT = "checkpoint.safetensors"

Settings = dict[str, Any]


def _shared_epochs(settings: Settings) -> int:
    # A threshold that is learned or refitted depends on the warm-up's batches.
    fixed = settings["avuc.threshold"] is not None and not settings["avuc.refit_epochs"]
    epochs = min(int(settings["avuc.warmup_epochs"] or 0), settings["training.epochs"])
    return epochs if fixed and settings["method"] in WITHOUT_TERM else 0


def _warmup(settings: Settings, epochs: int, store: Path, device: str) -> Path:
    plain = {key: value for key, value in settings.items() if not key.startswith(UNUSED_IN_WARMUP)}
    plain["method"] = WITHOUT_TERM[settings["method"]]
    name = (
        f"{plain['method']}-{hashlib.sha256(json.dumps([plain, epochs]).encode()).hexdigest()[:14]}"
    )
    with FileLock(store / f"{name}.lock"):
        return runs.train(set=plain, out=store / name, device=device, pause_after=epochs).path


def train_sharing_warmup(settings: Settings, out: Path, device: str, store: Path) -> "runs.Run":
    """`settings` are as `runs.settings` gives them."""
    begun = (out / CHECKPOINT).exists() or (out / "model.safetensors").exists()
    if (epochs := _shared_epochs(settings)) and not begun:
        shared = _warmup(settings, epochs, store, device)
        runs.train(set=settings, out=out, device=device, pause_after=0)
        Path(shutil.copy(shared / CHECKPOINT, out / ".copy")).replace(out / CHECKPOINT)
    return runs.train(set=settings, out=out, device=device)
