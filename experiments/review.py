"""How much of a folder a person must see, from no labels to a proven error rate.

True labels stand in for the person in a real review job. Beside it stands random labelling followed
by PAC labels (Candès, Ilyas and Zrnic 2025, arXiv 2506.10908), written from their description.
"""

import argparse
import csv
import math
import tempfile
from dataclasses import dataclass, field
from importlib.resources import files
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression

from bayes_avu import runs
from bayes_avu.models.architecture import StandardisedLinear

MAX_ERROR, FAILURE = 0.05, 0.05
VARIANTS: dict[str, dict[str, Any]] = {
    "default": {},
    "avuc": {"set": {"method": "svi-avuc"}},
}
# Shares of the folder to train on, and to draw for the bound, among which hindsight chooses.
TRAINED, DRAWN = (0.025, 0.05, 0.1, 0.2), (0.05, 0.1, 0.15, 0.2, 0.3)
COLUMNS = ("data", "method", "seed", "seen", "taught", "wrong", "wrong_in_class")


@dataclass(frozen=True)
class Task:
    """`truth` maps each path below `folder` to its class."""

    name: str
    folder: Path
    truth: dict[str, str]
    per_class: dict[str, float] = field(default_factory=dict)

    def job(self, out: str, seed: int, settings: list[str], **options: Any) -> Any:
        changes = [*settings, *(f"{key}={value}" for key, value in options.pop("set", {}).items())]
        bounds = {"max_error": MAX_ERROR, "per_class": self.per_class}
        classes = sorted(set(self.truth.values()))
        return runs.review(
            self.folder, out=out, classes=classes, seed=seed, set=changes, **bounds, **options
        )

    def scores(
        self, labels: np.ndarray, truth: np.ndarray, seen: int, taught: int
    ) -> dict[str, float]:
        bounded = np.isin(labels, list(self.per_class))
        return {
            "seen": seen / len(truth),
            "taught": taught / len(truth),
            "wrong": (labels != truth).mean(),
            "wrong_in_class": (labels != truth)[bounded].sum() / max(1, bounded.sum()),
        }


def task_of(data: str, good_error: float) -> Task:
    """Class folders, or the solar cells of `solar_cells.py`, with or without a bound on `good`."""
    if data in ("solar", "solar-good"):
        root = Path(str(files("elpv_dataset") / "data"))
        cells = map(str.split, (root / "labels.csv").read_text().splitlines())
        truth = {Path(name).name: "defect" if float(p) > 0.5 else "good" for name, p, _ in cells}
        return Task(
            data, root / "images", truth, {"good": good_error} if data == "solar-good" else {}
        )
    folder = Path(data).resolve()
    truth = {path.relative_to(folder).as_posix(): path.parent.name for path in folder.glob("*/*")}
    return Task(folder.name, folder, truth)


def reviewed(
    task: Task, seed: int, settings: list[str], options: dict[str, Any]
) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as out, task.job(out, seed, settings, **options) as job:
        seen = taught = 0
        # Five at a time while teaching, as the page asks.
        while paths := job.next(5 if taught == seen else 100):
            taught += len(paths) * (job.progress().stage == "teaching")
            seen += len(paths)
            job.answer(
                {path: task.truth[path.relative_to(task.folder).as_posix()] for path in paths}
            )
        given = job.labels()
        labels = np.array(job.classes)[[label.label for label in given]]
        truth = np.array([task.truth[job.name(label.picture)] for label in given])
    return task.scores(labels, truth, seen, taught)


def is_below(losses: np.ndarray, bound: float, failure: float) -> bool:
    """Whether betting (Waudby-Smith and Ramdas 2024) shows that the losses' mean is below it."""
    steps = np.arange(2, len(losses) + 2)
    means = (0.5 + losses.cumsum()) / steps
    variances = np.append(0.25, (0.25 + ((losses - means) ** 2).cumsum()) / steps)[:-1]
    bets = np.sqrt(2 * math.log(1 / failure) / (len(losses) * variances)).clip(
        max=0.9 / (1 - bound)
    )
    return bool(np.log1p(bets * (bound - losses)).cumsum().max() >= math.log(1 / failure))


def pac_threshold(doubts: np.ndarray, losses: np.ndarray, bound: float, failure: float) -> float:
    """From a random sample: the least doubt at which the losses up to it may exceed the bound."""
    for doubt in (0.0, *np.sort(doubts[losses])):
        if bound < 1 and not is_below(losses & (doubts <= doubt), bound, failure):
            return doubt
    return math.inf


def pac_labels(
    task: Task, inputs: np.ndarray, truth: np.ndarray, seed: int, trained: int, draws: list[int]
) -> list[dict[str, float]]:
    """Train on random images; then for each number of `draws`, the scores of PAC labels."""
    random = np.random.default_rng(seed)
    known, rest = np.split(random.permutation(len(truth)), [trained])
    # The mode of the job's own posterior: its prior's variance over its KL weight.
    recipe = runs.settings("photos")
    strength = recipe["posterior.prior_scale"] ** 2 / recipe["posterior.kl_weight"]
    head = LogisticRegression(C=strength, max_iter=500).fit(inputs[known], truth[known])
    labels, doubts = head.predict(inputs), 1 - head.predict_proba(inputs).max(1)
    labels[known] = truth[known]
    groups = [(np.ones(len(truth), bool), MAX_ERROR)]
    groups += [(labels == name, error) for name, error in task.per_class.items()]
    rows = []
    for count in draws:
        sample, seen = random.choice(rest, count), np.zeros(len(truth), bool)
        for members, error in groups:
            # The labels that a person gave are right, which leaves more errors to the rest.
            bound, losses = error * members.sum() / len(rest), members & (labels != truth)
            threshold = pac_threshold(doubts[sample], losses[sample], bound, FAILURE / len(groups))
            seen |= members & (doubts >= threshold)
        seen[known] = seen[sample] = True
        rows.append(task.scores(np.where(seen, truth, labels), truth, seen.sum(), trained))
    return rows


def baselines(
    task: Task, seeds: list[int], settings: list[str]
) -> dict[str, list[dict[str, float]]]:
    """PAC labels with their paper's sample, and with the sizes that do best on these seeds."""
    with tempfile.TemporaryDirectory() as out, task.job(out, 0, settings) as job:
        features = job.features()
        truth = np.array([task.truth[job.name(picture)] for picture in range(len(job))])
    axes, size = StandardisedLinear(features.shape[1], len(set(truth))), len(truth)
    axes.fit(features)
    with torch.no_grad():
        inputs = axes.standardise(features).numpy()
    usual = [
        pac_labels(task, inputs, truth, s, size // 10 + 50, [max(500, size // 10)])[0]
        for s in seeds
    ]
    draws, trials = [round(share * size) for share in DRAWN], []
    for share in TRAINED:
        trials += zip(
            *(pac_labels(task, inputs, truth, s, round(share * size), draws) for s in seeds),
            strict=True,
        )
    return {
        "pac": usual,
        "pac-hindsight": list(min(trials, key=lambda rows: sum(r["seen"] for r in rows))),
    }


def summarise(rows: list[dict[str, Any]], tasks: list[Task]) -> None:
    print("In % of the folder; ± is the standard error over seeds.")
    for task, method in product(tasks, dict.fromkeys(row["method"] for row in rows)):
        if not (
            found := [row for row in rows if (row["data"], row["method"]) == (task.name, method)]
        ):
            continue
        seen, taught, wrong, in_class = (
            np.array([float(r[c]) for r in found]) for c in COLUMNS[3:]
        )
        broken = (wrong > MAX_ERROR) | (in_class > min(task.per_class.values(), default=1))
        error = seen.std() / math.sqrt(max(1, len(seen) - 1))
        print(
            f"{task.name:<12} {method:<19} seen {100 * seen.mean():5.1f} ± {100 * error:3.1f}, "
            f"taught {100 * taught.mean():4.1f}, wrong {100 * wrong.mean():3.1f}"
            + (f" (of good: {100 * in_class.mean():.1f})" if task.per_class else "")
            + f", bound broken in {broken.sum()} of {len(found)}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="+", help="class folders, solar or solar-good")
    parser.add_argument("--seeds", type=int, nargs="+", default=list(range(10)))
    parser.add_argument(
        "--methods", nargs="+", choices=[*VARIANTS, "pac"], default=[*VARIANTS, "pac"]
    )
    parser.add_argument("--good-error", type=float, default=0.02, help="the bound of solar-good")
    parser.add_argument("--set", action="append", default=[], help="a recipe's key=value")
    parser.add_argument(
        "--results", type=Path, default="runs/review.csv", help="it resumes from here"
    )
    options = parser.parse_args()
    tasks = [task_of(data, options.good_error) for data in options.data]
    rows: list[dict[str, Any]] = []
    if options.results.exists():
        rows = list(csv.DictReader(options.results.read_text(encoding="utf-8").splitlines()))

    def keep(task: Task, method: str, seed: int, scores: dict[str, float]) -> None:
        rounded = {name: round(float(value), 5) for name, value in scores.items()}
        rows.append({"data": task.name, "method": method, "seed": str(seed), **rounded})
        options.results.parent.mkdir(parents=True, exist_ok=True)
        with options.results.open("w", newline="", encoding="utf-8") as file:
            (writer := csv.DictWriter(file, COLUMNS, lineterminator="\n")).writeheader()
            writer.writerows(rows)

    for method, task in product(options.methods, tasks):
        done = {
            int(row["seed"]) for row in rows if (row["data"], row["method"]) == (task.name, method)
        }
        seeds = [seed for seed in options.seeds if seed not in done]
        if method != "pac":
            for seed in seeds:
                keep(task, method, seed, reviewed(task, seed, options.set, VARIANTS[method]))
        elif seeds:
            for name, found in baselines(task, seeds, options.set).items():
                for seed, scores in zip(seeds, found, strict=True):
                    keep(task, name, seed, scores)
    summarise(rows, tasks)


if __name__ == "__main__":
    main()
