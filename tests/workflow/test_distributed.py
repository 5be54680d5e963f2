import json
import os
import runpy
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import FROZEN, TINY_FLAGS

from bayes_avu import runs

WORKER = Path(__file__).with_name("two_ranks.py")
worker = runpy.run_path(str(WORKER))


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory, shapes, photos, backbone):
    out = tmp_path_factory.mktemp("ranks")
    settings = [*TINY_FLAGS, "--set=augmentation.crop=false", "--set=augmentation.flip=false"]
    settings += ["--set=training.batch_size=51", "--set=training.optimizer=sgd", "--device=cpu"]
    settings += ["--method=svi-avuc"]
    frozen = [f"--set={key}={json.dumps(value)}" for key, value in FROZEN.items()]
    frozen += ["--out", str(out / "frozen"), "--device=cpu"]
    commands = [
        ["train", "--data", str(shapes), "--out", str(out / "run"), *settings],
        ["evaluate", str(out / "run"), "--device=cpu"],
        ["train", "photos", "--data", str(photos), "--pretrained", str(backbone), *frozen],
    ]
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *launch, WORKER, out, json.dumps(commands)],
        env=os.environ
        | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1", "BAYES_AVU_CACHE": str(out)},
        check=True,
        timeout=240,
    )
    return out


@pytest.mark.parametrize(("index", "case"), list(enumerate(worker["CASES"])))
def test_two_ranks_equal_one_process_on_the_joined_batch(two_ranks, index, case):
    first, second = (load_file(two_ranks / f"{index}-{rank}") for rank in range(2))
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    torch.testing.assert_close(first, worker["steps"](*case), atol=1e-7, rtol=1e-6)


def test_train_and_evaluate_under_torchrun_match_one_process(two_ranks, tmp_path):
    record = runs.open(two_ranks / "run")
    assert record.trained_on.startswith("2 × cpu")
    alone = runs.train(set=record.settings, out=tmp_path / "alone", device="cpu")
    for name in ("nll", "kl", "avuc", "threshold"):
        assert record.history[-1][name] == pytest.approx(alone.history[-1][name], rel=2e-3)

    copy = shutil.copytree(
        two_ranks / "run", tmp_path / "copy", ignore=shutil.ignore_patterns("outcomes")
    )
    runs.evaluate(copy, device="cpu")
    assert runs.open(copy).sets == runs.open(two_ranks / "run").sets


def test_the_ranks_share_the_work_of_a_frozen_backbone(two_ranks, frozen_run):
    assert [int((two_ranks / f"computed-{rank}").read_text()) for rank in range(2)] == [41, 40]
    found = runs.open(two_ranks / "frozen").validation.logits
    torch.testing.assert_close(found, frozen_run.validation.logits, atol=1e-2, rtol=1e-2)
