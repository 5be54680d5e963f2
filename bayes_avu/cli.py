"""The `bayes-avu` command: options and printing only."""

import errno
import io
import os
import sys
import time
import traceback
import warnings
import webbrowser
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

import bayes_avu
from bayes_avu import __version__
from bayes_avu.core.choices import did_you_mean, require_extra
from bayes_avu.errors import DataWarning
from bayes_avu.workflow.config.options import Option, options_of
from bayes_avu.workflow.summary import summary_table

PATH = click.Path(path_type=Path, readable=False)
_PORT = click.IntRange(0, 65535)
# Click 8.2.0 ignores a switch that is given a type.
_CLICK_TYPES: dict[type, Any] = {Path: PATH, list: str, bool: None}
_INTERRUPTED = 130
_OUT_OF_MEMORY = (
    "out of memory. Try a lower training.batch_size, prediction.draws, prediction.max_memory_mb "
    "or --size"
)


def is_first_process() -> bool:
    """Under `torchrun`, only one process prints and writes the report."""
    return os.environ.get("RANK", "0") == "0" or "WORLD_SIZE" not in os.environ


def say(text: object) -> None:
    if is_first_process():
        click.echo(str(text))


def show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    click.echo(f"Warning: {message}", err=True)


def _is_ours(error: Exception) -> bool:
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    modules = (frame.f_globals["__name__"], type(error).__module__)
    return any(module.startswith("bayes_avu") for module in modules)


class _Commands(click.Group):
    """A user's mistake ends in one message, and no traceback."""

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        if args[0] not in self.commands and not args[0].startswith("-"):
            ctx.fail(f"No such command {args[0]!r}{did_you_mean(args[0], self.commands) or '.'}")
        return super().resolve_command(ctx, args)

    def main(self, *args: Any, **kwargs: Any) -> Any:
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):  # A Windows pipe cannot hold every character.
                stream.reconfigure(errors="backslashreplace")
        return super().main(*args, **kwargs)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with warnings.catch_warnings():
                warnings.showwarning = show_warning
                warnings.simplefilter("default", UserWarning)
                return super().invoke(ctx)
        except (ValueError, OSError) as error:
            if not (isinstance(error, OSError) or _is_ours(error)):
                raise  # A library's complaint is a fault of ours, and its traceback shows where.
            advice = ""
            if getattr(error, "errno", None) in (errno.ENOSPC, errno.EFBIG):
                advice = ". Earlier files are whole; make room and run the command again"
            raise click.ClickException(f"{error}{advice}") from error
        except (MemoryError, RuntimeError) as error:
            # On a CPU and on MPS, torch tells of it only in a RuntimeError's words.
            words = ("out of memory", "allocate memory", "not enough memory", "bad_alloc")
            if isinstance(error, MemoryError) or any(word in str(error) for word in words):
                raise click.ClickException(_OUT_OF_MEMORY) from error
            raise
        except KeyboardInterrupt:
            click.echo("\nInterrupted. Run the same command again to go on.", err=True)
            ctx.exit(_INTERRUPTED)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def main() -> None:
    """Train image classifiers that know when they are wrong."""


def _flag(option: Option) -> click.Option:
    spelling = "--" + option.name.strip("_").replace("_", "-")
    return click.Option(
        [spelling, option.name],
        type=_PORT if option.name == "port" else _CLICK_TYPES.get(option.kind, option.kind),
        is_flag=option.kind is bool,
        multiple=option.kind is list,
        required=option.required,
        help=option.help,
    )


def command(*paths: str) -> Callable[[Callable], click.Command]:
    """Make a function a command, with these paths as arguments, and its options from `OPTIONS`.

    The function gets only the options that were given, so each default is that of `runs`.
    """

    def register(function: Callable) -> click.Command:
        @wraps(function)
        def call(**values: Any) -> None:
            source = click.get_current_context().get_parameter_source
            function(**{n: v for n, v in values.items() if source(n) != ParameterSource.DEFAULT})

        arguments = [click.Argument([name], type=PATH) for name in paths]
        flags = map(_flag, options_of(function.__name__).values())
        return main.command(params=[*arguments, *flags])(call)

    return register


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
    say("\n".join([run.describe(), *run.describe_misses(), f"Next: bayes-avu evaluate {run.path}"]))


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


@command("run")
def serve(**options: Any) -> None:
    """Answer POST /decide over HTTP, and watch the stream for drift."""
    bayes_avu.runs.serve(announce=say, **options)


@command("images")
def review(images: Path, port: int = 0, no_browser: bool = False, **options: Any) -> None:
    """Label a folder in the browser, and end with a proven error rate."""
    require_extra("review", "fastapi", "uvicorn")
    with bayes_avu.runs.review(images, **options) as job:
        from bayes_avu.review.server import serve as serve_page

        with serve_page(job, port, say) as address:
            try:
                say(f"Open this address to label {len(job):,} images. Ctrl+C stops.\n{address}")
                if not no_browser:
                    webbrowser.open(address)
                while True:
                    time.sleep(60)
            except KeyboardInterrupt:
                say("\nSaving.")
        statement = job.finish() if job.progress().stage == "done" else job.export()
        say(f"{statement.text}\nWrote {job.path / 'labels.csv'}.")
        if not statement.done:
            say("Run the same command again to go on.")
