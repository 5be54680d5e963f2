"""The whole loop on a sample of Fashion-MNIST: train, decide, shift, alarm, update."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from bayes_avu import runs

if TYPE_CHECKING:
    from torch import Tensor

# A new camera, with a noisy sensor. No calibration has seen this corruption.
_NEW_CAMERA = ("gaussian_noise", 5)


def _write_classes(folder: Path, pixels: "Tensor", names: Sequence[str]) -> Path:
    from torchvision.io import write_png

    for index, (image, name) in enumerate(zip(pixels, names, strict=True)):
        (folder / name).mkdir(parents=True, exist_ok=True)
        write_png(image.contiguous(), str(folder / name / f"{index:04}.png"))
    return folder


def _write_photos(run: "runs.Run", out: Path) -> list[Path]:
    """Three parts of the test images: as they are, and two from the new camera."""
    from bayes_avu.data.corruptions import corrupt

    pixels, labels = run.images("test", run.settings["evaluation.limit"])
    names, shifted = run.model.class_names or [], corrupt(pixels, *_NEW_CAMERA)
    parts = {"usual": pixels, "reviewed": shifted, "later": shifted}
    return [
        _write_classes(out / name, own[part::3], [names[label] for label in labels[part::3]])
        for part, (name, own) in enumerate(parts.items())
    ]


def _decided(run: "runs.Run", folder: Path) -> str:
    answers = run.model.decide(folder)
    wrong = answers.label != [Path(path).parent.as_posix() for path in answers.path]
    accepted = int(answers.accept.sum())
    return (
        f"Of {len(answers):,} images in {folder}, it gets {wrong.sum():,} wrong. It accepts "
        f"{accepted:,}, and {wrong[answers.accept].sum():,} of those are wrong."
    )


def run_demo(out: Path, set: Sequence[str] = (), device: str = "auto") -> Iterator[str]:
    """Yields what to tell the user, step by step. Called again, it resumes."""
    yield "1. Train a Bayesian ResNet-8 on Fashion-MNIST, and fit its rule."
    run = runs.train("demo", out=out / "run", set=set, device=device)
    yield run.describe()
    usual, reviewed, later = _write_photos(run, out / "photos")

    def watch(watched: "runs.Run", folder: Path) -> str:
        return runs.monitor(watched, folder, reset=True, device=device).sentences[0]

    yield "\n2. Decide on new images. Those that it does not accept go to a person."
    yield f"{_decided(run, usual)}\n{watch(run, usual)}"
    yield "\n3. The camera changes: its images are noisy."
    yield _decided(run, later)
    yield "\n4. Watch for drift."
    yield watch(run, reviewed)
    yield "\n5. Learn from other noisy images, with the data set's labels in place of a person's."
    updated = runs.update(run, data=reviewed, out=out / "updated", device=device)
    yield f"{_decided(updated, later)}\n{watch(updated, later)}"
    yield "\n6. Score the first model on clean, corrupted and foreign images."
    runs.evaluate(run, shifted=later, device=device)
    yield f"{runs.report(run, out=out / 'report.html')}"
