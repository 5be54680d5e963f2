"""The commands that put a model to work. Each checks its options before it imports torch."""

from pathlib import Path
from typing import Any

import click

import bayes_avu
from bayes_avu.cli import flags
from bayes_avu.cli.flags import PATH
from bayes_avu.cli.group import main, say, show_warning
from bayes_avu.data.names import existing
from bayes_avu.workflow.config.options import check_device, overrides_from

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
def predict(
    run: Path,
    images: Path,
    out: Path,
    bom: bool,
    precision: str | None,
    device: str,
    **options: Any,
) -> None:
    """Label each image in a folder, and say whether a person must see it."""
    from bayes_avu.workflow.config.paths import check_output, check_run
    from bayes_avu.workflow.config.recipe_files import check_overrides

    switches = {name: options.pop(name) for name in ("sequential", "adapt", "skip_unreadable")}
    check_overrides(overrides := overrides_from("predict", options))
    run, images = check_run(run), existing(images)
    out = check_output(out, [run, images])
    check_device(device)
    from bayes_avu._support.runtime import choose_device
    from bayes_avu.workflow.labelling import label_images

    done = label_images(
        run,
        images,
        out,
        choose_device(device),
        overrides=overrides,
        precision=precision or "fp32",
        byte_order_mark=bom,
        **switches,
    )
    say(f"Wrote {out}: {done.images:,} images, {done.deferred:,} deferred")
    if done.drifted:
        show_warning(
            "these images have drifted from the validation data, so the risk guarantee is void; "
            "see bayes-avu monitor"
        )


@main.command()
@click.argument("run", type=PATH)
@click.argument("images", type=PATH)
@click.option("--reviewed", type=PATH, help="A CSV of checked cases, to bound the real error rate.")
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
@click.option("--data", type=PATH, required=True, help="Class folders, or a corrected CSV.")
@click.option("--out", type=PATH, required=True, help="The new run's folder.")
@click.option("--images", type=PATH, help="Where the CSV's paths start, if the run cannot tell.")
@click.option("--all-reviewed", is_flag=True, help="The CSV's accepted rows were checked too.")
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
def export(run: Path, out: Path, images: Path | None, int8: bool) -> None:
    """Write one ONNX graph from pixels to the decision, which runs without Python."""
    from bayes_avu.workflow.config.paths import check_output, check_run

    if int8 and images:
        raise ValueError("--int8 is fitted and scored on the run's own images; leave out --images")
    run, images = check_run(run), images and existing(images)
    out = check_output(out, [run], text=False)
    from bayes_avu.workflow.exporting import export_run

    say(export_run(run, out, images, int8))
