from contextlib import ExitStack

import numpy as np
import pytest
from support import FROZEN, write_folder

from bayes_avu import runs

CLASSES = ["red", "green", "blue"]


@pytest.fixture
def colours(tmp_path):
    """Makes a folder of plainly coloured images, each named `<its class>/<number>.png`."""

    def write(count):
        random = np.random.default_rng(0)
        pixels = 60 + 120 * np.eye(3)[np.arange(count) % 3, None, None]
        pixels = (pixels + random.normal(0, 10, (count, 8, 8, 3))).astype(np.uint8)
        names = [f"{CLASSES[number % 3]}/{number}.png" for number in range(count)]
        return write_folder(tmp_path / "images", dict(zip(names, pixels, strict=True)))

    return write


@pytest.fixture
def open_job(tmp_path, backbone):
    with ExitStack() as jobs:

        def open_(images, **options):
            usual = {"classes": CLASSES, "seed": 0, "pretrained": backbone, "set": FROZEN}
            return jobs.enter_context(runs.review(images, out=tmp_path / "job", **usual | options))

        yield open_
