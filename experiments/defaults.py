"""The library's defaults on small tasks, beside β = 0 and beside a plain network.

All three get the same batches, learning rate and steps, and every argument of the library is left
at its default. The defaults were chosen on the validation data of the first four tasks; the others
were kept out. Run it again to resume.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import pyro
import torch
from study import tasks
from study.tasks import Task
from torch import Tensor, nn

from bayes_avu import AvUCElbo, fit_avuts, fit_temperature, metrics, predict

# The plain network's. Of 0 and 0.001, it had the lower NLL on the same validation data.
WEIGHT_DECAY = 1e-3
DRAWS = 16
ARMS = ("plain", "beta 0", "default")


def batches(task: Task, seed: int) -> Iterator[tuple[Tensor, Tensor]]:
    x, y = task.train
    generator = torch.Generator().manual_seed(seed)
    for _ in range(task.steps):
        rows = torch.randint(len(x), (task.batch_size,), generator=generator)
        yield x[rows], y[rows]


def trained(task: Task, arm: str, seed: int) -> nn.Module:
    pyro.set_rng_seed(seed)
    if arm == "plain":
        net = task.plain_network()
        optimizer = torch.optim.Adam(
            net.parameters(), task.learning_rate, weight_decay=WEIGHT_DECAY
        )
        for x, y in batches(task, seed):
            optimizer.zero_grad()
            task.plain_loss(net(x), y).backward()
            optimizer.step()
        return net.eval()
    bnn = task.bayesian(task.network(), dataset_size=len(task.train[0]), **task.options)
    elbo = AvUCElbo() if arm == "default" else AvUCElbo(beta=0)
    svi = pyro.infer.SVI(bnn.model, bnn.guide, pyro.optim.Adam({"lr": task.learning_rate}), elbo)
    for x, y in batches(task, seed):
        svi.step(x, y)
    return bnn


def scores(task: Task, arm: str, seed: int) -> dict[str, float]:
    """On test data, clean and shifted: with no temperature, with the NLL's, and with AvUTS."""
    model = trained(task, arm, seed)
    answer = task.plain_predict if arm == "plain" else partial(predict, num_samples=DRAWS)
    validation = answer(model, task.validation)
    sets = {"": answer(model, task.test), "shift_": answer(model, tasks.shifted(task.test))}
    fits: dict[str, Callable] = {
        "": lambda prediction: prediction,
        "_t": fit_temperature(validation).apply,
        "_avuts": fit_avuts(validation).apply,
    }
    row = {}
    for place, prediction in sets.items():
        if hasattr(prediction, "tolerance"):
            prediction = prediction.with_tolerance(tasks.TOLERANCE)
        for fit, apply in fits.items():
            calibrated = apply(prediction)
            if hasattr(prediction, "tolerance"):
                calibrated = calibrated.with_tolerance(tasks.TOLERANCE)
            for metric in (metrics.accuracy, metrics.nll, metrics.ece, metrics.aurc):
                row[f"{place}{metric.__name__}{fit}"] = round(100 * metric(calibrated), 3)
    return row


def summary(rows: pd.DataFrame) -> str:
    """Means over the seeds. A change is that of the means, and ± is a paired standard error."""
    by_arm = {arm: rows[rows.arm == arm].set_index(["task", "seed"]) for arm in ARMS}
    ours = by_arm["default"]

    def mean(column: pd.Series) -> pd.Series:
        return column.groupby("task", sort=False).mean()

    def points(other: pd.DataFrame) -> pd.Series:
        gaps = (ours.accuracy - other.accuracy).groupby("task", sort=False)
        return gaps.mean().map("{:+.2f}".format) + gaps.sem().map(" ± {:.2f}".format)

    def change(new: pd.Series, old: pd.Series) -> pd.Series:
        return (100 * (mean(new) - mean(old)) / mean(old).abs()).round(1)

    without, plain = by_arm["beta 0"], by_arm["plain"]
    term: dict[str, Any] = {
        "accuracy, points": points(without),
        "NLL, %": change(ours.nll, without.nll),
    }
    for column in ("ece", "shift_ece"):
        term[f"{column} at β = 0"] = mean(without[column]).round(1)
        term[f"{column}, %"] = change(ours[column], without[column])
    whole = {"plain accuracy": mean(plain.accuracy).round(1), "accuracy, points": points(plain)}
    for column in ("nll", "shift_nll", "shift_aurc"):
        whole[f"{column}, %"] = change(ours[f"{column}_t"], plain[f"{column}_t"])
    whole["shift_nll with AvUTS, %"] = change(ours.shift_nll_avuts, plain.shift_nll_t)
    return (
        f"AvUCElbo() against β = 0, with no temperature\n{pd.DataFrame(term).to_string()}\n\n"
        f"The default against the plain network, both with a temperature\n"
        f"{pd.DataFrame(whole).to_string()}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="*", choices=tasks.TASKS, default=list(tasks.TASKS)[1:])
    parser.add_argument("--cifar", default="cifar10", help="for the task cifar: any --data")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--out", type=Path, default="runs/defaults.csv")
    options = parser.parse_args()
    options.out.parent.mkdir(parents=True, exist_ok=True)
    rows = pd.read_csv(options.out).to_dict("records") if options.out.exists() else []
    for name in options.tasks:
        task = tasks.cifar(options.cifar) if name == "cifar" else tasks.TASKS[name]()
        for seed in range(options.seeds):
            if not any((row["task"], row["seed"]) == (name, seed) for row in rows):
                for arm in ARMS:
                    rows.append({"task": name, "seed": seed, "arm": arm} | scores(task, arm, seed))
                pd.DataFrame(rows).to_csv(options.out, index=False)
    print(summary(pd.DataFrame(rows)))


if __name__ == "__main__":
    main()
