"""The whole loop on a sample of Fashion-MNIST: train, decide, shift, alarm, review."""

import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from bayes_avu import runs

# A new camera, with a noisy sensor. No calibration has seen this corruption.
_NEW_CAMERA = ("gaussian_noise", 4)
_MAX_ERROR = 0.1

Truth = dict[Path, str]


def _write_photos(run: "runs.Run", out: Path) -> dict[str, Truth]:
    """The test images in three folders: one as they are, and two from the new camera."""
    from torchvision.transforms.functional import to_pil_image

    from bayes_avu.data.corruptions import corrupt

    pixels, labels = run.images("test", run.settings["evaluation.limit"])
    names = run.class_names
    shifted = corrupt(pixels, *_NEW_CAMERA)
    folders = {"usual": pixels, "shifted": shifted, "fresh": shifted}
    truths = {}
    for part, (name, images) in enumerate(folders.items()):
        (out / name).mkdir(parents=True, exist_ok=True)
        truth = truths[name] = Truth()
        for index in range(part, len(labels), len(folders)):
            path = out.resolve() / name / f"{index:04}.png"
            if not path.exists():
                to_pil_image(images[index]).save(path)
            truth[path] = names[labels[index]]
    return truths


def _decided(run: "runs.Run", truth: Truth) -> str:
    decisions = run.model.decide(truth)
    wrong = decisions.label != list(truth.values())
    accept = decisions.accept
    return (
        f"   Of {len(decisions):,} images it gets {wrong.sum():,} wrong. It accepts "
        f"{accept.sum():,}, and gets {wrong[accept].sum():,} of those wrong."
    )


def _watched(run: "runs.Run", folder: Path, device: str) -> str:
    watch = runs.monitor(run, folder, reset=True, device=device)
    if not watch.alarm:
        return "   The drift alarm stays quiet."
    return f"   ALARM: these images are unlike the validation data. See {watch.plot}"


def _reviewed(run: "runs.Run", folder: Path, truth: Truth, out: Path, device: str) -> str:
    with runs.review(folder, run=run, out=out, max_error=_MAX_ERROR, seed=0, device=device) as job:
        while paths := job.next(50):
            job.answer({path: truth[path.resolve()] for path in paths})
        return f"   {job.finish()}"


def run_demo(
    out: Path = Path("bayes-avu-demo"), set: Sequence[str] = (), device: str = "auto"
) -> Iterator[str]:
    """Yields what to tell the user, step by step. Called again, it resumes."""
    photos = (out := out.expanduser()) / "photos"
    yield "1. Train a Bayesian ResNet-8 on Fashion-MNIST with AvUCElbo, and fit its rule."
    run = runs.train("demo", out=out / "run", set=set, device=device)
    yield "\n".join(f"   {line}" for line in run.describe().splitlines()[:2])
    truths = _write_photos(run, photos)

    yield "\n2. Decide on new images. Those that it does not accept go to a person."
    yield f"{_decided(run, truths['usual'])}\n{_watched(run, photos / 'usual', device)}"
    yield "\n3. The camera changes, and its images are noisy."
    yield f"{_decided(run, truths['shifted'])}\n{_watched(run, photos / 'shifted', device)}"
    yield "\n4. Label the noisy images in a review. The data set's labels stand in for a person's."
    yield _reviewed(run, photos / "shifted", truths["shifted"], out / "job", device)
    yield "\n5. Score the first model on clean, corrupted and out-of-distribution images."
    runs.evaluate(run, device=device)
    yield f"   Wrote {runs.report(run, out=out / 'report.html').path}"
    command = ["bayes-avu", "review", photos / "fresh", "--run", out / "job", "--out", out / "mine"]
    yield f"\nNow label a fresh folder yourself, in the browser:\n{shlex.join(map(str, command))}"
