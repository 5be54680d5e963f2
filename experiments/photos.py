"""The recipe `photos` on 300 catalogue photos, beside a scikit-learn probe on the same features.

It measures accuracy under natural shift, the gate, the alarm, and an update on 100 reviewed photos.
It needs MAPIE, and Office-Caltech's amazon/, webcam/ and caltech/ as class folders.
"""

import argparse
import csv
import json
from pathlib import Path
from statistics import fmean, median
from typing import Any

import numpy as np
import torch
from mapie.classification import CrossConformalClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor

from bayes_avu import DriftMonitor, Prediction, fit_temperature, metrics, read_images, runs

DOMAINS = ("amazon", "webcam", "caltech")
TRAINING_PHOTOS, REVIEWED_PHOTOS, REVIEW_BUDGET, STREAMS = 300, 100, 0.2, 200

Row = dict[str, float]


@torch.no_grad()
def features_of(model: Any, pixels: Tensor, cache: Path) -> np.ndarray:
    """`[image, feature]`, from the backbone that every seed shares."""
    if not cache.exists():
        body = model.net.body.eval()
        np.save(cache, torch.cat([body(model.preprocessing(part)) for part in pixels.split(16)]))
    return np.load(cache)


def scores(probs: np.ndarray, labels: Tensor, candidates: np.ndarray) -> Row:
    prediction = Prediction.from_probs(probs, labels)
    row = {m.__name__: m(prediction) for m in (metrics.accuracy, metrics.nll, metrics.error_auroc)}
    covered = candidates[np.arange(len(labels)), labels].mean()
    return row | {"set_coverage": float(covered), "set_size": float(candidates.sum(1).mean())}


def rule_scores(answers: Any, labels: Tensor) -> Row:
    wrong = answers.probs.argmax(1) != labels.numpy()
    risk = wrong[answers.accept].mean() if answers.accept.any() else 0
    return {"accuracy": 1 - wrong.mean(), "accepted": answers.accept.mean(), "risk": float(risk)}


def alarm_scores(model: Any, answers: Any) -> Row:
    """Over streams of these images in random order, fed eight at a time."""
    random, outcomes, waits = np.random.default_rng(0), answers.outcomes, []
    for _ in range(STREAMS):
        monitor = DriftMonitor(model.validation)
        order = torch.tensor(random.permutation(len(outcomes)))
        any(monitor.update(outcomes[part]) for part in order.split(8))
        waits.append(monitor.alarmed_at or np.inf)
    return {"alarmed": float(np.isfinite(waits).mean()), "images_to_alarm": median(waits)}


def probe_scores(train: tuple[np.ndarray, Tensor], tests: dict[str, tuple]) -> dict[str, Row]:
    x, y = train[0], train[1].numpy()
    probe = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
    held_out = cross_val_predict(probe, x, y, cv=5, method="decision_function")
    calibration = fit_temperature(Prediction(held_out, y))
    sets = CrossConformalClassifier(probe, confidence_level=0.95, cv=5, random_state=0)
    sets.fit_conformalize(x, y)
    probe.fit(x, y)
    return {
        name: scores(
            calibration.apply(Prediction(probe.decision_function(features))).probs.numpy(),
            labels,
            sets.predict_set(features)[1][..., 0],
        )
        for name, (features, labels) in tests.items()
    }


def one_seed(options: argparse.Namespace, seed: int) -> dict[str, Row]:
    data, work = options.data.resolve(), options.work
    keys = {"data.train_limit": TRAINING_PHOTOS, "data.test": 0.68, "data.split_seed": seed}
    run = runs.train("photos", data=data / "amazon", out=work / f"run-{seed}", seed=seed, set=keys)
    model, splits = run.model, json.loads((run.path / "splits.json").read_text())
    sets, rows = {}, {}
    for name in DOMAINS:
        pixels, labels, _, names = read_images(data / name, model.preprocessing)["train"]
        features = features_of(model, pixels, work / f"{name}.npy")
        if name == "amazon":
            trained, tested = (np.isin(names, splits[split]) for split in ("train", "test"))
            train = features[trained], labels[trained]
            features, labels, names = features[tested], labels[tested], np.array(names)[tested]
        sets[name] = features, labels, np.array([data / name / own for own in names])
    for name, row in probe_scores(train, {name: own[:2] for name, own in sets.items()}).items():
        rows[f"{name}, probe"] = row

    answers = {name: model.decide(paths) for name, (_, _, paths) in sets.items()}
    for name, own in answers.items():
        labels, members = sets[name][1], model.candidates.members(torch.tensor(own.probs)).numpy()
        rows[f"{name}, photos"] = (
            scores(own.probs, labels, members) | rule_scores(own, labels) | alarm_scores(model, own)
        )
    rows["foreign, photos"] = {"accepted": model.decide(options.foreign).accept.mean()}

    _, labels, paths = sets["caltech"]
    reviewed, others = np.split(
        np.random.default_rng(seed).permutation(len(paths)), [REVIEWED_PHOTOS]
    )
    with (table := work / f"reviewed-{seed}.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(
            [("path", "label"), *((p, p.parent.name) for p in paths[reviewed])]
        )
    out = work / f"updated-{seed}"
    updated = runs.update(run, data=table, out=out, review_budget=REVIEW_BUDGET).model
    rows["other caltech, before"] = rule_scores(answers["caltech"][others], labels[others])
    after = {"other caltech": (paths[others], labels[others]), "amazon": sets["amazon"][:0:-1]}
    for name, (paths, labels) in after.items():
        own = updated.decide(paths)
        rows[f"{name}, updated"] = rule_scores(own, labels) | alarm_scores(updated, own)
    rows["other caltech, updated"]["bound"] = updated.deferral.risk_bound
    rows["foreign, updated"] = {"accepted": updated.decide(options.foreign).accept.mean()}
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="Office-Caltech")
    parser.add_argument("--foreign", type=Path, required=True, help="photos of none of its classes")
    parser.add_argument("--work", type=Path, default="runs/photos")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options, each = parser.parse_args(), []
    for seed in options.seeds:
        if not (file := options.work / f"scores-{seed}.json").exists():
            file.write_text(json.dumps(one_seed(options, seed)))
        each.append(json.loads(file.read_text()))
    for name in sorted(each[0]):
        print(name)
        for figure in each[0][name]:
            values = [rows[name][figure] for rows in each]
            print(f"  {figure:16}{fmean(values):8.3f}   seeds:", *(f"{v:.3f}" for v in values))


if __name__ == "__main__":
    main()
