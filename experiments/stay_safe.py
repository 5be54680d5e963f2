"""The adaptive temperature, the gate, adapting and the alarm, on the paper's CIFAR-10 ResNet-20.

The network is not trained further. Everything is fitted on 2,000 validation images and the four
corruptions of `perturb`, and scored on other images under the other twelve.
"""

import argparse
import itertools
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from study.protocol import TUNING_CORRUPTIONS
from torch import Tensor

from bayes_avu import (
    CORRUPTIONS,
    Calibration,
    DeferralRule,
    DriftMonitor,
    Prediction,
    corrupt,
    find_drift,
    fit_deferral,
    fit_temperature,
    metrics,
    perturb,
    predict,
    runs,
)

MAX_RISK, LEVELS, STREAM_LENGTH = 0.03, range(1, 6), 1000
UNSEEN = [name for name in CORRUPTIONS if name not in TUNING_CORRUPTIONS]


def shifted_predictions(run: runs.Run, images: int) -> list[Prediction]:
    """Uncalibrated, for each level of each corruption in turn."""
    model, (pixels, labels) = run.model, run.images("test", images)
    return [
        predict(model, (model.preprocessing(corrupt(pixels, name, level)), labels))
        for name, level in itertools.product(UNSEEN, LEVELS)
    ]


def rivals(run: runs.Run) -> dict[str, tuple[Calibration, DeferralRule]]:
    """Each method with and without the gate, and the adaptive temperature without the AvUC term."""
    model, (pixels, labels) = run.model, run.images("calibration")
    clean, rest = run.validation[: len(labels)], run.validation[len(labels) :]
    copies = [(model.preprocessing(perturb(pixels, seed=copy)), labels) for copy in range(4)]
    by_nll = fit_temperature(clean, shifted=predict(model, copies))
    fits = {"adaptive by NLL": (by_nll, fit_deferral(by_nll.apply(rest), max_risk=MAX_RISK))}
    for name, fitted in run.methods.items():
        ungated = fit_deferral(fitted.calibration.apply(rest), max_risk=MAX_RISK, gate=0)
        fits[name] = (fitted.calibration, fitted.deferral)
        fits[f"{name}, no gate"] = (fitted.calibration, ungated)
    return fits


def print_methods(run: runs.Run, clean: Prediction, shifted: list[Prediction]) -> None:
    print(
        "method | clean ECE, accepted, risk | shift ECE, UCE, error AUROC within sets and pooled, "
        "risk | accepted by level"
    )
    reference = run.model.validation
    for name, (calibration, rule) in rivals(run).items():
        sets = [calibration.apply(prediction).outcomes for prediction in (clean, *shifted)]
        accepted = [rule.accept(each, find_drift(reference, each)) for each in sets]
        wrong = [~each.correct[rows] for each, rows in zip(sets, accepted, strict=True)]
        shares = [rows.double().mean().item() for rows in accepted]
        columns = (
            [metrics.ece(sets[0]), shares[0], wrong[0].double().mean()],
            [
                *(fmean(map(f, sets[1:])) for f in (metrics.ece, metrics.uce, metrics.error_auroc)),
                metrics.error_auroc(sets[0].concatenate(sets[1:])),
                torch.cat(wrong[1:]).double().mean(),
            ],
            [fmean(shares[level :: len(LEVELS)]) for level in LEVELS],
        )
        print(f"{name:28}", *(" | " + " ".join(f"{100 * v:5.1f}" for v in row) for row in columns))


def print_adapting(run: runs.Run, images: int) -> None:
    model, (pixels, labels) = run.model, run.images("test")
    shuffler = torch.Generator().manual_seed(0)

    def batches(kind: str, count: int, turn: int) -> list[Tensor]:
        order = torch.randperm(len(labels), generator=shuffler)
        if kind != "one class":
            return list(order[:count].split(100 if kind == "mixed" else 10))
        classes = [(turn + step) % len(model.class_names) for step in range(max(1, count // 100))]
        return [
            order[labels[order] == label][100 * (i // 10) :][:100]
            for i, label in enumerate(classes)
        ]

    print("\nbatches | accuracy, accepted, risk: plain | adapted")
    for kind, shifted in itertools.product(("mixed", "one class", "ten images"), (False, True)):
        found: dict[bool, list] = {False: [], True: []}
        sets = list(itertools.product(UNSEEN, LEVELS)) if shifted else [None]
        count = (images if kind == "mixed" else 100) if shifted else 8 * images
        for turn, corruption in enumerate(sets):
            for batch in filter(len, batches(kind, count, turn)):
                own = corrupt(pixels[batch], *corruption) if corruption else pixels[batch]
                for adapt, parts in found.items():
                    answers = model.decide(list(own), adapt=adapt)
                    parts.append([answers.probs.argmax(1) == labels[batch].numpy(), answers.accept])
        cells = []
        for right, accepted in (np.concatenate(parts, 1) for parts in found.values()):
            risk = (~right & accepted).sum() / max(accepted.sum(), 1)
            cells.append(f" | {right.mean():6.1%} {accepted.mean():6.1%} {risk:6.1%}")
        print(f"{kind + (', shifted' if shifted else ', clean'):28}", *cells)


def false_alarms(reference: Any, pool: Any, streams: int, sort: bool) -> float:
    """`reference` is a set of answers, or the size of a fresh one for each stream."""
    shuffler, alarms = torch.Generator().manual_seed(0), 0
    for _ in range(streams):
        order = torch.randperm(len(pool), generator=shuffler)
        stream, rest = order[:STREAM_LENGTH], order[STREAM_LENGTH:]
        stream = stream[pool.labels[stream].argsort()] if sort else stream
        monitor = DriftMonitor(pool[rest[:reference]] if isinstance(reference, int) else reference)
        alarms += any(monitor.update(pool[part]) for part in stream.split(50))
    return alarms / streams


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="CIFAR-10")
    parser.add_argument(
        "--checkpoint", required=True, help="the published ResNet-20, as safetensors"
    )
    parser.add_argument(
        "--method", choices=("vanilla-adaptive", "svi-adaptive"), default="vanilla-adaptive"
    )
    parser.add_argument("--images", type=int, default=1000, help="in each shifted set")
    parser.add_argument("--streams", type=int, default=1000)
    parser.add_argument("--work", type=Path, default="runs/stay-safe")
    options = parser.parse_args()

    given = {"data": options.data, "pretrained": options.checkpoint, "method": options.method}
    out = options.work / options.method
    run = runs.train("cifar10-pretrained", epochs=0, max_risk=MAX_RISK, out=out, **given)
    model, (pixels, labels) = run.model, run.images("test")
    clean = predict(model, (model.preprocessing(pixels), labels))
    print_methods(run, clean, shifted_predictions(run, options.images))
    print_adapting(run, options.images // 2)
    pool = clean.outcomes
    print(f"\nFalse alarms over {options.streams:,} streams of {STREAM_LENGTH:,} clean test images")
    references = {"the model's own reference": run.model.validation, "50 reference images": 50}
    for (name, reference), sort in itertools.product(references.items(), (False, True)):
        share = false_alarms(reference, pool, options.streams, sort)
        print(f"  {name}, {'sorted by class' if sort else 'shuffled'}: {share:.1%}")


if __name__ == "__main__":
    main()
