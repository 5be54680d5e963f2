import numpy as np
import pytest
from support import FROZEN, write_folder

from bayes_avu import runs
from bayes_avu.review import teacher

COLOURS = ["red", "green", "blue"]


@pytest.fixture(scope="session")
def colours(tmp_path_factory):
    """300 noisy pictures. Each one's class is its folder's name, and a few look like another."""
    random = np.random.default_rng(0)
    labels = np.arange(300) % 3
    shades = 110 + 48 * np.eye(3)[labels] + random.normal(0, 14, (300, 3))
    pixels = (shades[:, None, None] + random.normal(0, 10, (300, 8, 8, 3))).clip(0, 255)
    names = [f"{COLOURS[label]}/{number:03}.png" for number, label in enumerate(labels)]
    pictures = dict(zip(names, pixels.astype(np.uint8), strict=True))
    return write_folder(tmp_path_factory.mktemp("colours"), pictures)


@pytest.fixture
def review(colours, backbone, tmp_path, monkeypatch):
    """Opens a job in `tmp_path / "job"`, or resumes it."""
    jobs = []
    monkeypatch.setattr(teacher, "_COLD_STEPS", 40)
    monkeypatch.setattr(teacher, "_WARM_STEPS", 8)

    def open_job(images=colours, **options):
        usual = {"out": tmp_path / "job", "max_error": 0.1, "seed": 0}
        if "run" not in options:
            usual |= {
                "classes": COLOURS,
                "pretrained": backbone,
                "set": FROZEN | {"training.epochs": 40},
            }
        jobs.append(runs.review(images, **usual | options))
        return jobs[-1]

    yield open_job
    for job in jobs:
        job.close()
