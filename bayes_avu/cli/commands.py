"""The commands. Each hands its options to `runs`, and prints the record that comes back."""

import warnings
from pathlib import Path
from typing import Any

import click

import bayes_avu
from bayes_avu.cli.group import PATH, command, is_first_process, say, show_warning
from bayes_avu.errors import DataWarning
from bayes_avu.workflow.evaluation.summary import summary_table

ALARM_STATUS = 3

_recipe = click.argument("recipe", required=False)


@command()
def demo(**options: Any) -> None:
    """Train, decide, meet a shift, raise the alarm and review it. It runs offline."""
    from bayes_avu.demo import run_demo

    # The sample's few near copies are left out of the scores, and are nothing for a user to mend.
    warnings.simplefilter("ignore", DataWarning)
    for text in run_demo(**options):
        say(text)


@command()
@_recipe
def train(**options: Any) -> None:
    """Train and calibrate a model. Run again, it resumes.

    RECIPE is a TOML file, or one of photos, finetune, cifar10-two-cores, cifar10-pretrained,
    cifar10-augmix, cifar10-paper and imagenet-paper. For your own photos, start with photos.
    """
    run = bayes_avu.runs.train(**options)
    say(f"{run.describe()}\nNext: bayes-avu evaluate {run.path}")


@command("run")
def evaluate(**options: Any) -> None:
    """Score a run on clean, shifted and foreign data. Run again, it resumes."""
    run = bayes_avu.runs.evaluate(**options)
    say(summary_table([run.sets]))
    say(f"\nWrote {run.evaluation_file} and .csv\nNext: bayes-avu report {run.path}")


@command()
@_recipe
def compare(out: Path, **options: Any) -> None:
    """Train, evaluate and report several methods on one recipe. Run again, it resumes."""
    compared = bayes_avu.runs.compare(out=out, **options)
    if is_first_process():
        say(summary_table([run.sets for run in compared]))
        say(f"\n{bayes_avu.runs.report(compared, out=out / 'report.html')}")


@command()
@click.argument("runs", type=PATH, nargs=-1, required=True)
def report(**options: Any) -> None:
    """Write one HTML page on one or more evaluated runs."""
    say(bayes_avu.runs.report(**options))


@command("file")
def audit(**options: Any) -> None:
    """Check and calibrate any framework's predictions.

    FILE is an .npz with `labels` and either `logits` or `probs`, shaped [example, class] or
    [draw, example, class]. Keys may start with val_, test_, shifted_ and ood_.
    """
    say(bayes_avu.runs.audit(**options))


@command("run", "images")
def predict(**options: Any) -> None:
    """Label each image in a folder, and say whether a person must see it."""
    predicted = bayes_avu.runs.predict(**options)
    say(predicted)
    if predicted.drifted:
        show_warning(
            f"{predicted.drifted:,} of these images have drifted from the validation data; a "
            "cautious threshold applies to them, if the run has one. See bayes-avu monitor"
        )


@command("run", "images")
def monitor(**options: Any) -> None:
    """Check that new images still look like the validation data. Exits with 3 on an alarm."""
    watch = bayes_avu.runs.monitor(**options)
    say(watch)
    if watch.alarm:
        raise SystemExit(ALARM_STATUS)


@command("run")
def update(**options: Any) -> None:
    """Learn from reviewed cases, into a new run. RUN is left as it was."""
    say(bayes_avu.runs.update(**options).describe())


@command("run")
def export(**options: Any) -> None:
    """Write one ONNX graph from pixels to the decision, which runs without Python."""
    say(bayes_avu.runs.export(**options))
