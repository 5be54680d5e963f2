"""The figures that `svi_avuc.py` draws."""

from collections.abc import Callable
from pathlib import Path

import torch
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from torch import Tensor

from bayes_avu import CORRUPTIONS, Prediction, Preprocessing, corrupt, metrics, plots

LEVELS = range(1, 6)
SHOWN = ("plain", "plain + temperature", "SVI-AvUC + AvUTS")
COLOURS = ("#999999", "#0077BB", "#CC3311")

Answers = dict[str, list[Prediction]]
"""By method: on clean images, at each level of shift, and on foreign images."""


def shifted_sets(pixels: Tensor, labels: Tensor, preprocessing: Preprocessing) -> list[tuple]:
    """For each level, the images in turn under each corruption."""
    parts = pixels[:2000].tensor_split(min(len(pixels), len(CORRUPTIONS)))
    pairs = list(zip(parts, CORRUPTIONS, strict=False))
    return [
        (preprocessing(torch.cat([corrupt(*pair, level) for pair in pairs])), labels[:2000])
        for level in LEVELS
    ]


def panels(*titles: str) -> tuple[Figure, list]:
    figure = Figure((4.4 * len(titles), 3.5), layout="constrained")
    axes = figure.subplots(1, len(titles), squeeze=False)[0]
    for ax, title in zip(axes, titles, strict=True):
        ax.set_title(title)
        ax.spines[["top", "right"]].set_visible(False)
    return figure, list(axes)


def clean_and_shifted(answers: Answers, plot: Callable) -> Figure:
    figure, axes = panels("Clean images", "Corrupted images")
    for ax, sets in zip(axes, (slice(1), slice(1, -1)), strict=True):
        plot({name: Prediction.concatenate(each[sets]) for name, each in answers.items()}, ax=ax)
        lines = [line for line in ax.lines if line.get_label() in answers]
        for line, colour in zip(lines, COLOURS, strict=False):
            line.set(color=colour, linestyle="solid")
        ax.legend(frameon=False)
    return figure


def by_level(answers: Answers) -> Figure:
    scores = {"Accuracy": metrics.accuracy, "Calibration error (ECE)": metrics.ece}
    figure, axes = panels(*scores)
    for ax, score in zip(axes, scores.values(), strict=True):
        for (name, sets), colour in zip(answers.items(), COLOURS, strict=False):
            ax.plot(list(map(score, sets[:-1])), "o-", color=colour, label=name)
        ax.set_xticks([0, *LEVELS], ["clean", *map(str, LEVELS)])
        ax.set_xlabel("Level of corruption")
        ax.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes[1].set_ylim(0)
    axes[1].legend(frameon=False)
    return figure


def entropies(answers: Answers) -> Figure:
    figure, axes = panels(*answers)
    for ax, (clean, *_, foreign) in zip(axes, answers.values(), strict=True):
        plots.uncertainty_histogram(clean, foreign=foreign, ax=ax)
        auroc = metrics.detection_scores(clean, foreign).auroc
        ax.legend(ax.patches, ["familiar", "foreign"], frameon=False, title=f"AUROC {auroc:.0%}")
    return figure


def write(answers: Answers, folder: Path) -> None:
    shown = {name: answers[name] for name in SHOWN if name in answers}
    figures = {
        "reliability": clean_and_shifted(shown, plots.reliability),
        "avu": clean_and_shifted(shown, plots.avu_vs_threshold),
        "shift": by_level(shown),
        "entropy": entropies(shown),
    }
    for name, figure in figures.items():
        for suffix in ("png", "pdf"):
            figure.savefig(folder / f"{name}.{suffix}", dpi=110)
