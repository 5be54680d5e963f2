import gc
import os
import runpy
import sys
import warnings

import matplotlib
import numpy as np
import pyro
import pytest
import torch
from hypothesis import settings
from support import FROZEN, ROOT, TINY, write_folder

# The processes that tests start must run this checkout too.
os.environ["PYTHONPATH"] = str(ROOT)

matplotlib.use("Agg")
torch.set_num_threads(1)
gc.set_threshold(200_000)  # Each full collection walks all of torch and transformers.
settings.register_profile("quick", max_examples=25, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True, scope="session")
def _scratch_feature_store(tmp_path_factory):
    os.environ["BAYES_AVU_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _same_start():
    torch.manual_seed(0)
    pyro.clear_param_store()


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """Three noisy classes of 8×8 colour images, as an .npz file."""
    random = np.random.default_rng(0)
    arrays = {"class_names": np.array(["=cat()", "<b>dög</b>", "007"])}
    for split, count in (("train", 360), ("test", 90)):
        labels = np.arange(count) % 3
        colours = 110 + 30 * np.eye(3)[labels] + random.normal(0, 14, (count, 3))
        pixels = colours[:, None, None] + random.normal(0, 20, (count, 8, 8, 3))
        arrays |= {f"x_{split}": pixels.clip(0, 255).astype(np.uint8), f"y_{split}": labels}
    path = tmp_path_factory.mktemp("data") / "shapes.npz"
    np.savez(path, **arrays)
    return path


@pytest.fixture(scope="session")
def photos(tmp_path_factory, shapes):
    """The test images of `shapes`, as class folders."""
    with np.load(shapes) as arrays:
        names = [f"c{label}/{i:03}.png" for i, label in enumerate(arrays["y_test"])]
        return write_folder(
            tmp_path_factory.mktemp("photos"), dict(zip(names, arrays["x_test"], strict=True))
        )


@pytest.fixture(scope="session")
def tiny(shapes):
    """Makes settings that train in under a second."""
    usual = TINY | {"data.path": str(shapes), "method": "svi-avuc"}
    return lambda **keys: usual | {key.replace("__", "."): value for key, value in keys.items()}


@pytest.fixture(scope="session")
def all_runs(tmp_path_factory, tiny):
    """All ten methods, trained and evaluated, by run name. Tests must not change them."""
    from bayes_avu import runs

    settings = tiny(evaluation__ood=["digits"], evaluation__limit=90)
    compared = runs.compare(set=settings, out=tmp_path_factory.mktemp("runs"))
    return {run.path.name: run.path for run in compared}


@pytest.fixture(scope="session")
def backbone(tmp_path_factory):
    """Random weights, which keep enough of an image's colour."""
    from safetensors.torch import save_model

    from bayes_avu.models import Architecture, build_network

    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("backbone") / "weights.safetensors"
    net = build_network(Architecture("resnet8", 10), channels_last=False)
    net.conv1.weight.data[0] = 0  # Pretrained networks have dead channels too.
    save_model(net, path)
    return path


@pytest.fixture(scope="session")
def frozen_run(tmp_path_factory, photos, backbone):
    """The recipe `photos`. Tests must not change it."""
    from bayes_avu import runs

    with warnings.catch_warnings(action="ignore"):  # 81 photos certify no risk.
        out = tmp_path_factory.mktemp("frozen")
        return runs.train("photos", data=photos, pretrained=backbone, out=out, set=FROZEN)


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "experiments")

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "experiments" / name), run_name="__main__")

    return run
