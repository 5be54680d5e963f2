import errno
import itertools
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import TINY_FLAGS, cli

from bayes_avu import load, runs
from bayes_avu._support import files
from bayes_avu._support.seeding import weights_digest
from bayes_avu.workflow.training.trainer import Trainer


def outcome(run):
    record = runs.open(run)
    history = [row | {"seconds": 0} for row in record.history]
    return weights_digest(load(run / "model.safetensors")), record.fitted, history


def failing_at(monkeypatch, owner, name, call, action):
    original, calls = getattr(owner, name), itertools.count(1)

    def replacement(*arguments):
        if next(calls) == call:
            action(*arguments)
        return original(*arguments)

    monkeypatch.setattr(owner, name, replacement)


def interrupt(*_):
    raise KeyboardInterrupt


@pytest.mark.parametrize("method", ["svi-avuc", "vanilla-avuc", "ensemble", "dropout"])
def test_ctrl_c_leaves_a_run_that_resumes_to_the_same_bits(
    all_runs, shapes, tmp_path, monkeypatch, method
):
    command = ["train", "--data", shapes, "--out", tmp_path, "--method", method, *TINY_FLAGS]
    stops = 0
    while True:
        with monkeypatch.context() as patch:
            failing_at(patch, Trainer, "_step", 5, interrupt)
            result = cli(*command, "--checkpoint-seconds=0", "--device=cpu")
        if result.exit_code == 0:
            break
        assert result.exit_code == 130
        stops += 1
        assert stops < 9
    assert stops >= 3
    assert outcome(tmp_path) == outcome(all_runs[method])


@pytest.mark.parametrize("write", range(1, 14))
def test_a_stop_at_any_write_resumes_to_the_same_bits(all_runs, tiny, tmp_path, monkeypatch, write):
    with monkeypatch.context() as patch:
        failing_at(patch, files, "replacing", write, interrupt)
        with pytest.raises(KeyboardInterrupt):
            runs.train(set=tiny(method="vanilla"), out=tmp_path, device="cpu")
    runs.train(set=tiny(method="vanilla"), out=tmp_path, device="cpu")
    assert outcome(tmp_path) == outcome(all_runs["vanilla"])


def test_kill_9_then_the_same_command(all_runs, shapes, tmp_path):
    command = ["train", "--data", str(shapes), "--out", str(tmp_path), "--device=cpu", *TINY_FLAGS]
    command += ["--method=svi-avuc"]
    process = subprocess.Popen(
        [sys.executable, "-m", "bayes_avu", *command, "--checkpoint-seconds=0"],
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        stderr=subprocess.DEVNULL,
    )
    while not (tmp_path / "history.csv").exists() and process.poll() is None:
        time.sleep(0.002)
    process.kill()
    assert process.wait() == -signal.SIGKILL
    assert not (tmp_path / "model.safetensors").exists()
    assert cli(*command).exit_code == 0
    assert outcome(tmp_path) == outcome(all_runs["svi-avuc"])


def test_a_full_disk_leaves_the_earlier_checkpoint_whole(all_runs, shapes, tmp_path, monkeypatch):
    write, earlier = Path.write_bytes, []

    def fill_up(path, content):
        if "checkpoint" in path.name and (tmp_path / "checkpoint.safetensors").exists():
            earlier.append((tmp_path / "checkpoint.safetensors").read_bytes())
            write(path, content[:100])
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, content)

    command = ["train", "--data", shapes, "--out", tmp_path, "--device=cpu", *TINY_FLAGS]
    command += ["--method=svi-avuc"]
    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", fill_up)
        result = cli(*command)
    assert result.exit_code == 1
    assert "No space left on device. Earlier files are whole" in result.output
    assert [(tmp_path / "checkpoint.safetensors").read_bytes()] == earlier
    cli(*command)
    assert outcome(tmp_path) == outcome(all_runs["svi-avuc"])


@pytest.mark.parametrize("method", ["svi-avuc", "vanilla"])
def test_divergence_stops_and_keeps_the_last_good_checkpoint(
    all_runs, tiny, tmp_path, monkeypatch, method
):
    def spoil(trainer, *_):
        next(trainer.model.parameters()).data.fill_(float("inf"))

    with monkeypatch.context() as patch:
        failing_at(patch, Trainer, "_step", 8, spoil)
        with pytest.raises(ValueError, match="diverged at step 8.*last good checkpoint is kept"):
            runs.train(set=tiny(method=method), out=tmp_path, device="cpu", checkpoint_seconds=0)
    runs.train(set=tiny(method=method), out=tmp_path, device="cpu")
    assert outcome(tmp_path) == outcome(all_runs[method])
