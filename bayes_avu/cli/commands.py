"""The `bayes-avu` command. Each command imports what it needs, so that `--help` is instant."""

import errno
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from bayes_avu.workflow.config.methods import METHODS

_FOLDER = click.Path(file_okay=False, path_type=Path)
_NEW_FILE = click.Path(dir_okay=False, path_type=Path)
_RUN = click.Path(exists=True, file_okay=False, path_type=Path)
_INTERRUPTED = 130

# Each flag stands for one key of the recipe.
_FLAGS: dict[str, tuple[str, dict[str, Any]]] = {
    "data": ("data.path", {"help": "Class folders, an .npz file, or a name such as cifar10."}),
    "model": ("model.name", {"help": "resnet8, 20, 32, 44, 56, 110; or 18, 34, 50, 101, 152."}),
    "pretrained": ("model.pretrained", {"help": "A safetensors file, hub or torchvision name."}),
    "method": ("method", {"type": click.Choice(list(METHODS))}),
    "epochs": ("training.epochs", {"type": int}),
    "seed": ("seed", {"type": int}),
    "skip-unreadable": ("data.skip_unreadable", {"is_flag": True, "help": "Warn and go on."}),
    "ood": ("evaluation.ood", {"multiple": True, "help": "Foreign images, as --data. Repeatable."}),
    "limit": ("evaluation.limit", {"type": int, "help": "Use at most this many images a set."}),
    "shift-limit": ("evaluation.shift_limit", {"type": int, "help": "The same, for shifted sets."}),
    "corrupted-data": ("evaluation.corrupted_data", {"help": "A CIFAR-10-C or ImageNet-C folder."}),
    "draws": ("prediction.draws", {"type": int, "help": "Posterior draws for each image."}),
    "max-memory-mb": ("prediction.max_memory_mb", {"type": int, "help": "For draws and layers."}),
    "max-risk": ("calibration.max_risk", {"type": float, "help": "Error rate among accepted."}),
    "review-budget": ("calibration.review_budget", {"type": float, "help": "Or a share to defer."}),
    "confidence": ("calibration.confidence", {"type": float, "help": "Of the risk bound."}),
}

_device = click.option("--device", default="auto", help="auto, cuda, cuda:N, mps or cpu.")
_precision = click.option("--precision", type=click.Choice(["fp32", "bf16"]))
_set = click.option(
    "--set", "assignments", multiple=True, metavar="KEY=VALUE", help="Any recipe key. Repeatable."
)


def _flags(*names: str) -> Callable[[Callable], Callable]:
    def decorate(command: Callable) -> Callable:
        for name in reversed(names):
            command = click.option(f"--{name}", default=None, **_FLAGS[name][1])(command)
        return command

    return decorate


def _overrides(flags: dict[str, Any], assignments: Sequence[str] = (), **keyed: Any) -> dict:
    from bayes_avu.workflow.config.recipe_files import parse_overrides

    given = {_FLAGS[name.replace("_", "-")][0]: value for name, value in flags.items()} | keyed
    overrides = parse_overrides(assignments) | {
        key: list(value) if isinstance(value, tuple) else value
        for key, value in given.items()
        if value not in (None, ())
    }
    # A budget wins over a risk, so asking for a risk must clear the recipe's budget.
    if "calibration.max_risk" in overrides and overrides.setdefault("calibration.review_budget"):
        raise ValueError("give either a maximum risk or a review budget")
    return overrides


def _say(text: str) -> None:
    from bayes_avu._support.ranks import rank

    if rank() == 0:
        click.echo(text)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    click.echo(f"Warning: {message}", err=True)


def _print_table(runs: Sequence[Path]) -> None:
    from bayes_avu.workflow.evaluation.job import read_evaluation
    from bayes_avu.workflow.evaluation.summary import summary_table
    from bayes_avu.workflow.store.run_folder import RunFolder

    _say(summary_table(read_evaluation(RunFolder(run))["sets"] for run in runs))


def _write_page(results: list, out: Path) -> None:
    from bayes_avu.workflow.report.page import write_report

    _say("\n" + "\n".join(write_report(results, out)) + f"\n\nWrote {out}")


def _compare(
    recipe: str | None, overrides: dict, methods: Sequence, out: Path, device: str
) -> None:
    from bayes_avu._support.ranks import rank
    from bayes_avu._support.runtime import running_on
    from bayes_avu.workflow.comparison import compare
    from bayes_avu.workflow.config.recipe_files import read_recipe
    from bayes_avu.workflow.report.results import gather

    with running_on(device) as chosen:
        runs = compare(read_recipe(recipe, overrides), methods, out, chosen)
        reporting = rank() == 0
    if reporting:
        _print_table(runs)
        _write_page(gather(runs), out / "report.html")


class _Commands(click.Group):
    """A user's mistake ends in one message, and no traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with warnings.catch_warnings():
                warnings.showwarning = _show_warning
                return super().invoke(ctx)
        except (ValueError, OSError) as error:
            full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EFBIG)
            advice = ". Earlier files are whole; make room and run the command again" * full
            raise click.ClickException(f"{error}{advice}") from error
        except KeyboardInterrupt:
            click.echo("\nInterrupted. Run the same command again to go on.", err=True)
            ctx.exit(_INTERRUPTED)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="bayes-avu")
def main() -> None:
    """Train image classifiers that know when they are wrong."""


@main.command()
@click.option("--out", type=_FOLDER, default="bayes-avu-demo", show_default=True)
@_device
@_set
def demo(out: Path, device: str, assignments: Sequence[str]) -> None:
    """Do the whole job on a Fashion-MNIST sample, offline."""
    _compare("demo", _overrides({}, assignments), ["svi", "svi-avuc"], out, device)


@main.command()
@click.argument("recipe", required=False)
@click.option("--out", type=_FOLDER, required=True, help="The run's folder.")
@_flags("data", "model", "pretrained", "method", "epochs", "seed", "skip-unreadable")
@_flags("max-risk", "review-budget")
@click.option(
    "--from",
    "reused",
    type=_RUN,
    multiple=True,
    help="Calibrate a finished run anew, without training. Several vanilla runs make an ensemble.",
)
@click.option("--checkpoint-seconds", type=click.FloatRange(0), default=60.0, show_default=True)
@_precision
@_device
@_set
def train(
    recipe: str | None,
    out: Path,
    reused: Sequence[Path],
    checkpoint_seconds: float,
    precision: str | None,
    device: str,
    assignments: Sequence[str],
    **flags: Any,
) -> None:
    """Train and calibrate a model. Run again, it resumes.

    RECIPE is a TOML file, or one of finetune, cifar10-two-cores, cifar10-pretrained, cifar10-paper
    and imagenet-paper.
    """
    from bayes_avu._support.runtime import running_on
    from bayes_avu.workflow.config.recipe_files import read_recipe
    from bayes_avu.workflow.training import job as training
    from bayes_avu.workflow.training import reuse

    overrides = _overrides(flags, assignments, **{"training.precision": precision})
    if reused and recipe:
        raise ValueError("--from takes its recipe from that run; change keys with flags or --set")
    with running_on(device) as chosen:
        if reused:
            record = reuse.reuse(reused, overrides, out, chosen)
        else:
            record = training.train(read_recipe(recipe, overrides), out, chosen, checkpoint_seconds)
        fitted = record.fitted[record.recipe.method]
        _say(
            f"{out / 'model.safetensors'} is ready: {record.recipe.method}, temperature "
            f"{fitted.calibration.temperature:.2f}, accepting {fitted.deferral.coverage:.0%} of "
            f"validation cases.\nNext: bayes-avu evaluate {out}"
        )


@main.command()
@click.argument("run", type=_RUN)
@_flags("ood", "limit", "shift-limit", "corrupted-data", "draws", "data", "skip-unreadable")
@click.option("--corruptions", metavar="A,B,...", help="Some of the 16, or none.")
@_precision
@_device
@_set
def evaluate(
    run: Path,
    corruptions: str | None,
    precision: str | None,
    device: str,
    assignments: Sequence[str],
    **flags: Any,
) -> None:
    """Score a run on clean, shifted and foreign data. Run again, it resumes."""
    from bayes_avu._support.runtime import running_on
    from bayes_avu.workflow.evaluation import job as evaluation

    keyed: dict[str, Any] = {"evaluation.precision": precision}
    if corruptions is not None:
        names = corruptions.replace(",", " ").split()
        keyed["evaluation.corruptions"] = [] if names == ["none"] else names
    with running_on(device) as chosen:
        evaluation.evaluate(run, chosen, _overrides(flags, assignments, **keyed))
        _print_table([run])
        _say(f"\nWrote {run / 'evaluation.json'} and .csv\nNext: bayes-avu report {run}")


@main.command()
@click.argument("recipe", required=False)
@click.option("--out", type=_FOLDER, required=True, help="Gets a folder for each run.")
@click.option("--methods", metavar="A,B,...", default=",".join(METHODS), help="By default all ten.")
@_flags("data", "model", "pretrained", "epochs", "seed", "ood", "corrupted-data", "skip-unreadable")
@_device
@_set
def compare(
    recipe: str | None, out: Path, methods: str, device: str, assignments: Sequence, **flags: Any
) -> None:
    """Train, evaluate and report several methods on one recipe. Run again, it resumes."""
    names = [name.strip() for name in methods.split(",")]
    _compare(recipe, _overrides(flags, assignments), names, out, device)


@main.command()
@click.argument("runs", type=_RUN, nargs=-1, required=True)
@click.option(
    "--out", type=_NEW_FILE, help="By default RUN/report.html, or report.html for several."
)
def report(runs: Sequence[Path], out: Path | None) -> None:
    """Write one HTML page on one or more evaluated runs."""
    from bayes_avu.workflow.report.results import gather

    _write_page(gather(runs), out or (runs[0] if len(runs) == 1 else Path()) / "report.html")


@main.command()
@click.argument("run", type=_RUN)
@click.argument("images", type=click.Path(exists=True, path_type=Path))
@click.option("--out", type=_NEW_FILE, required=True, help="The CSV file.")
@click.option("--sequential", is_flag=True, help="Stop drawing once a decision is settled.")
@click.option("--skip-unreadable", is_flag=True, help="Warn and go on.")
@click.option("--bom", is_flag=True, help="Mark the file as UTF-8, which Excel needs.")
@_flags("draws", "max-memory-mb")
@_precision
@_device
def predict(
    run: Path,
    images: Path,
    out: Path,
    sequential: bool,
    skip_unreadable: bool,
    bom: bool,
    precision: str | None,
    device: str,
    **flags: Any,
) -> None:
    """Label each image in a folder, and say whether a person must see it."""
    from bayes_avu._support.runtime import choose_device
    from bayes_avu.workflow.labelling import label_images

    written, deferred = label_images(
        run,
        images,
        out,
        choose_device(device),
        overrides=_overrides(flags),
        sequential=sequential,
        skip_unreadable=skip_unreadable,
        precision=precision or "fp32",
        byte_order_mark=bom,
    )
    _say(f"Wrote {out}: {written:,} images, {deferred:,} deferred")


@main.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--out", type=_NEW_FILE, help="By default FILE's name with .html, in this folder.")
@_flags("max-risk", "review-budget", "confidence")
@_set
def audit(file: Path, out: Path | None, assignments: Sequence[str], **flags: Any) -> None:
    """Check and calibrate any framework's predictions.

    FILE is an .npz with `labels` and either `logits` or `probs`, shaped [example, class] or
    [draw, example, class]. Keys may start with val_, test_, shifted_ and ood_.
    """
    from bayes_avu.workflow.config.recipe_files import read_recipe
    from bayes_avu.workflow.evaluation.summary import summary_table
    from bayes_avu.workflow.report.audit import audit as audit_file

    settings = read_recipe(None, _overrides(flags, assignments)).calibration
    results, scores = audit_file(file, settings)
    _say(summary_table([scores]) + "\n")
    for own in results:
        temperature, rule = own.fitted.calibration.temperature, own.fitted.deferral
        accepts = f"{rule.uncertainty} ≤ {rule.threshold:.6g}" if rule.coverage else "nothing"
        _say(f"{own.label}: temperature {temperature:.4f}; accept {accepts}")
        for note in own.fitted.notes:
            _show_warning(f"{own.label}: {note}")
    _write_page(results, out or Path(file.name).with_suffix(".html"))
