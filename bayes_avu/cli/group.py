"""What all commands share: how they take options, print, warn and fail."""

import errno
import io
import os
import sys
import traceback
import warnings
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from bayes_avu import __version__
from bayes_avu.core.choices import did_you_mean
from bayes_avu.workflow.config.options import Option, options_of

PATH = click.Path(path_type=Path, readable=False)
_CLICK_TYPES: dict[type, Any] = {Path: PATH, list: str}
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
            if isinstance(error, MemoryError) or any(own in str(error) for own in words):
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
        type=_CLICK_TYPES.get(option.kind, option.kind),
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
