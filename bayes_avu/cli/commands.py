"""The commands. Each hands its options to `runs`, and prints the record that comes back."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

import bayes_avu
from bayes_avu.cli import flags
from bayes_avu.cli.flags import PATH
from bayes_avu.cli.group import is_first_process, main, say, show_warning
from bayes_avu.errors import DataWarning


def _compare(recipe: str | None, out: Path, **options: Any) -> None:
    made = bayes_avu.runs.compare(recipe, out=out, **options)
    if is_first_process():
        from bayes_avu.workflow.evaluation.summary import summary_table

        say(summary_table([run.sets for run in made]))
        say(f"\n{bayes_avu.runs.report(made, out=out / 'report.html')}")


@main.command()
@click.option("--out", type=PATH, default="bayes-avu-demo", show_default=True)
@flags.device
@flags.set_keys
def demo(**options: Any) -> None:
    """Train, decide, meet a shift, raise the alarm and review it. It runs offline."""
    from bayes_avu.demo import run_demo

    # The sample's few near copies are left out of the scores, and are nothing for a user to mend.
    warnings.simplefilter("ignore", DataWarning)
    for text in run_demo(**options):
        say(text)


@main.command()
@click.argument("recipe", required=False)
@click.option("--out", type=PATH, required=True, help="The run's folder.")
@flags.of("train")
@click.option(
    "--from",
    "from_",
    type=PATH,
    multiple=True,
    help="Calibrate a finished run anew, without training. Several vanilla runs make an ensemble.",
)
@click.option("--checkpoint-seconds", type=click.FloatRange(0), default=60.0, show_default=True)
@flags.precision
@flags.device
@flags.set_keys
def train(**options: Any) -> None:
    """Train and calibrate a model. Run again, it resumes.

    RECIPE is a TOML file, or one of photos, finetune, cifar10-two-cores, cifar10-pretrained,
    cifar10-augmix, cifar10-paper and imagenet-paper. For your own photos, start with photos.
    """
    run = bayes_avu.runs.train(**options)
    say(f"{run.describe()}\nNext: bayes-avu evaluate {run.path}")


@main.command()
@click.argument("run", type=PATH)
@flags.of("evaluate")
@flags.precision
@flags.device
@flags.set_keys
def evaluate(run: Path, **options: Any) -> None:
    """Score a run on clean, shifted and foreign data. Run again, it resumes."""
    sets = bayes_avu.runs.evaluate(run, **options).sets
    from bayes_avu.workflow.evaluation.summary import summary_table

    say(summary_table([sets]))
    say(f"\nWrote {run / 'evaluation.json'} and .csv\nNext: bayes-avu report {run}")


@main.command()
@click.argument("recipe", required=False)
@click.option("--out", type=PATH, required=True, help="Gets a folder for each run.")
@click.option("--methods", metavar="A,B,...", help="By default the paper's ten.")
@flags.of("compare")
@flags.device
@flags.set_keys
def compare(**options: Any) -> None:
    """Train, evaluate and report several methods on one recipe. Run again, it resumes."""
    _compare(**options)


@main.command()
@click.argument("folders", metavar="RUNS...", type=PATH, nargs=-1, required=True)
@click.option("--out", type=PATH, help="By default RUN/report.html, or report.html for several.")
def report(folders: Sequence[Path], out: Path | None) -> None:
    """Write one HTML page on one or more evaluated runs."""
    say(bayes_avu.runs.report(folders, out=out))


@main.command()
@click.argument("file", type=PATH)
@click.option("--out", type=PATH, help="By default FILE's name with .html, in this folder.")
@flags.of("audit")
@flags.set_keys
def audit(**options: Any) -> None:
    """Check and calibrate any framework's predictions.

    FILE is an .npz with `labels` and either `logits` or `probs`, shaped [example, class] or
    [draw, example, class]. Keys may start with val_, test_, shifted_ and ood_.
    """
    say(bayes_avu.runs.audit(**options))


ALARM_STATUS = 3


@main.command()
@click.argument("run", type=PATH)
@click.argument("images", type=PATH)
@click.option("--out", type=PATH, required=True, help="The CSV file.")
@click.option("--sequential", is_flag=True, help="Stop drawing once a decision is settled.")
@click.option("--adapt", is_flag=True, help="After a drift, fit BatchNorm to these images.")
@flags.skip_unreadable
@click.option("--bom", is_flag=True, help="Mark the file as UTF-8, which Excel needs.")
@flags.of("predict")
@flags.precision
@flags.device
def predict(**options: Any) -> None:
    """Label each image in a folder, and say whether a person must see it."""
    say(done := bayes_avu.runs.predict(**options))
    if done.drifted:
        show_warning(
            f"{done.drifted:,} of these images have drifted from the validation data; a cautious "
            "threshold applies to them, if the run has one. See bayes-avu monitor"
        )


@main.command()
@click.argument("run", type=PATH)
@click.argument("images", type=PATH)
@click.option("--reviewed", type=PATH, help="A CSV of random, checked cases, to bound the errors.")
@click.option("--all-reviewed", is_flag=True, help="Its rows without an answer were checked too.")
@click.option("--state", type=PATH, help="Kept between calls. By default RUN/monitor.json.")
@click.option("--out", type=PATH, help="The plot. By default beside the state, as .png.")
@click.option("--reset", is_flag=True, help="Forget earlier calls, and so clear the alarm.")
@flags.skip_unreadable
@flags.device
def monitor(**options: Any) -> None:
    """Check that new images still look like the validation data. Exits with 3 on an alarm."""
    say(found := bayes_avu.runs.monitor(**options))
    if found.alarm:
        raise SystemExit(ALARM_STATUS)


@main.command()
@click.argument("run", type=PATH)
@click.option("--data", type=PATH, required=True, help="Class folders, or a CSV with answers.")
@click.option("--out", type=PATH, required=True, help="The new run's folder.")
@click.option("--images", type=PATH, help="Where the CSV's paths start, if the run cannot tell.")
@click.option("--all-reviewed", is_flag=True, help="All of a period's images were checked.")
@flags.of("update")
@flags.device
@flags.set_keys
def update(**options: Any) -> None:
    """Learn from reviewed cases, into a new run. RUN is left as it was."""
    say(bayes_avu.runs.update(**options).describe())


@main.command()
@click.argument("run", type=PATH)
@click.option("--out", type=PATH, required=True, help="The .onnx file.")
@click.option("--images", type=PATH, help="To check the graph on. By default the run's own.")
@click.option("--int8", is_flag=True, help="Smaller and faster. Refits novelty and the rule.")
def export(**options: Any) -> None:
    """Write one ONNX graph from pixels to the decision, which runs without Python."""
    say(bayes_avu.runs.export(**options))
