"""The whole loop on a sample of Fashion-MNIST: train, decide, shift, alarm, update."""

import csv
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from bayes_avu import runs

# A new camera, with a noisy sensor. No calibration has seen this corruption.
_NEW_CAMERA = ("gaussian_noise", 5)
# Its few hundred labels are too few to certify the first rule's risk.
_REVIEW_BUDGET = 0.5


@dataclass(frozen=True)
class _Photos:
    """A folder of images, and beside it a table of their labels."""

    folder: Path
    labels: dict[Path, str]

    @property
    def table(self) -> Path:
        return self.folder.with_suffix(".csv")

    def write_table(self) -> None:
        rows = [(f"{self.folder.name}/{path.name}", own) for path, own in self.labels.items()]
        with self.table.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([("path", "label"), *rows])

    def decided_by(self, run: "runs.Run") -> str:
        answers = run.model.decide(self.labels)
        wrong = answers.label != list(self.labels.values())
        return (
            f"Of {len(answers):,} images in {self.folder}, it gets {wrong.sum():,} wrong. It "
            f"accepts {answers.accept.sum():,}, of which {wrong[answers.accept].sum():,} are wrong."
        )

    def watched_by(self, run: "runs.Run", device: str) -> str:
        return runs.monitor(run, self.folder, reset=True, device=device).sentences[0]


def _write_photos(run: "runs.Run", out: Path) -> Iterator[_Photos]:
    """Three parts of the test images: one as it is, and two from the new camera."""
    from torchvision.transforms.functional import to_pil_image

    from bayes_avu.data.corruptions import corrupt

    pixels, labels = run.images("test", run.settings["evaluation.limit"])
    names, shifted = run.model.class_names or [], corrupt(pixels, *_NEW_CAMERA)
    parts = {"usual": pixels, "reviewed": shifted, "later": shifted}
    for part, (name, images) in enumerate(parts.items()):
        photos = _Photos(out / name, {})
        photos.folder.mkdir(parents=True, exist_ok=True)
        for index in range(part, len(labels), len(parts)):
            to_pil_image(images[index]).save(path := photos.folder / f"{index:04}.png")
            photos.labels[path] = names[labels[index]]
        photos.write_table()
        yield photos


def run_demo(out: Path, set: Sequence[str] = (), device: str = "auto") -> Iterator[str]:
    """Yields what to tell the user, step by step. Called again, it resumes."""
    yield "1. Train a Bayesian ResNet-8 on Fashion-MNIST, and fit its rule."
    run = runs.train("demo", out=out / "run", set=set, device=device)
    yield run.describe()
    usual, reviewed, later = _write_photos(run, out.expanduser() / "photos")

    yield "\n2. Decide on new images. Those that it does not accept go to a person."
    yield f"{usual.decided_by(run)}\n{usual.watched_by(run, device)}"
    yield "\n3. The camera changes, and its images are noisy."
    yield later.decided_by(run)
    yield "\n4. Watch for drift."
    yield reviewed.watched_by(run, device)
    yield "\n5. Learn from other noisy images. The data set's labels stand in for a person's."
    updated = runs.update(
        run, data=reviewed.table, out=out / "updated", review_budget=_REVIEW_BUDGET, device=device
    )
    yield f"{later.decided_by(updated)}\n{later.watched_by(updated, device)}"
    yield "\n6. Score the first model on clean, corrupted and foreign images."
    runs.evaluate(run, shifted=later.table, device=device)
    yield f"{runs.report(run, out=out / 'report.html')}"
