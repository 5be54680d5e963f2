"""Several labels for each example: which digits does a picture of two hold?

A fifth of the training labels are missing. Each label gets its own temperature and rule.
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pyro
import torch
from study.tasks import Pair, cut, digit_pairs, two_layers

from bayes_avu import AvUCElbo, BayesianClassifier, fit_avuts, fit_deferral, metrics, plots, predict


def read(file: Path | None) -> list[Pair]:
    if file is None:
        (x, y), *held_out = digit_pairs(2000)
        return [(x, y.float().masked_fill(torch.rand(y.shape) < 0.2, torch.nan)), *held_out]
    with np.load(file) as arrays:
        x, y = (torch.tensor(arrays[key]).float() for key in ("x", "y"))
    order = torch.randperm(len(x))
    return cut(x[order], y[order], *[len(x) // 3] * 3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="an .npz file: standardised x, and y of 0 and 1")
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--out", type=Path, default="several-labels.png")
    options = parser.parse_args()
    pyro.set_rng_seed(0)
    (x, y), validation, test = read(options.data)
    net = two_layers(x[0].numel(), 128, y.shape[1])
    bnn = BayesianClassifier(net, dataset_size=len(x), multi_label=True)
    svi = pyro.infer.SVI(bnn.model, bnn.guide, pyro.optim.Adam({"lr": 3e-3}), AvUCElbo())
    for rows in torch.randint(len(x), (options.steps, 64)):
        svi.step(x[rows], y[rows])

    held_out, answers = predict(bnn, validation), predict(bnn, test)
    by_label = {}
    print("label  temperature  accuracy  accepted  wrong among those")
    for label in range(y.shape[1]):
        known = held_out.of_label(label)
        calibration = fit_avuts(known[::2])
        rule = fit_deferral(calibration.apply(known[1::2]), review_budget=0.2)
        answer = by_label[f"label {label}"] = calibration.apply(answers.of_label(label))
        accepted = rule.accept(answer)
        print(
            f"{label:5}{calibration.temperature:13.2f}{metrics.accuracy(answer):10.1%}"
            f"{accepted.float().mean():10.1%}{1 - metrics.accuracy(answer[accepted]):19.1%}"
        )
    plots.risk_coverage(by_label)
    plt.savefig(options.out, dpi=90)


if __name__ == "__main__":
    main()
