"""The commands that make and score a model. Each checks its options before it imports torch."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

import bayes_avu
from bayes_avu.cli import flags
from bayes_avu.cli.flags import PATH
from bayes_avu.cli.group import is_first_process, main, say, show_warning
from bayes_avu.data.names import existing
from bayes_avu.workflow.config.options import overrides_from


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
    """Train, decide, meet a shift, raise the alarm and learn from it. It runs offline."""
    if (begun := options["out"].expanduser() / "svi" / "recipe.toml").exists():
        # An earlier release's demo compared two methods, and its folder goes on as it began.
        _compare(str(begun), methods=["svi", "svi-avuc"], **options)
        return
    from bayes_avu.demo import run_demo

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
def audit(file: Path, out: Path | None, set: Sequence[str], **options: Any) -> None:
    """Check and calibrate any framework's predictions.

    FILE is an .npz with `labels` and either `logits` or `probs`, shaped [example, class] or
    [draw, example, class]. Keys may start with val_, test_, shifted_ and ood_.
    """
    from bayes_avu.workflow.config.paths import check_output
    from bayes_avu.workflow.config.recipe_files import parse_overrides, read_recipe

    settings = read_recipe(None, overrides_from("audit", options, parse_overrides(set))).calibration
    file = existing(file)
    page = check_output(out or Path(file.name).with_suffix(".html"), [file])
    from bayes_avu.workflow.evaluation.summary import summary_table
    from bayes_avu.workflow.report.audit import audit as audit_file
    from bayes_avu.workflow.report.page import write_report

    results, scores = audit_file(file, settings)
    say(summary_table([scores]) + "\n")
    for own in results:
        temperature, rule = own.fitted.calibration.describe(4), own.fitted.deferral
        accepts = f"{rule.uncertainty} ≤ {rule.threshold:.6g}" if rule.coverage else "nothing"
        say(f"{own.label}: temperature {temperature}; accept {accepts}")
        for note in own.fitted.notes:
            show_warning(f"{own.label}: {note}")
    say(f"\n{write_report(results, page)}")
