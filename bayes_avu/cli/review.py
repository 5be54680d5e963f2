"""The command that labels a folder in the browser."""

import time
import webbrowser
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

import bayes_avu
from bayes_avu.cli.group import PATH, command, say
from bayes_avu.data.names import existing
from bayes_avu.workflow.config.options import check_device


@command("images")
@click.option("--out", type=PATH, required=True, help="The job's folder. The same one resumes.")
@click.option("--run", type=PATH, help="A run whose model and classes to start from.")
@click.option("--classes", metavar="A,B,...", help="More can be added in the page.")
@click.option("--max-error", type=float, help="The share of all labels that may be wrong: 0.05.")
@click.option(
    "--per-class",
    multiple=True,
    metavar="CLASS=RATE",
    help="A further bound, on wrong labels of this class. Repeatable.",
)
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="By default a free one.")
@click.option("--no-browser", is_flag=True, help="Only print the page's address.")
@click.option("--seed", type=int, help="Of the spot checks. By default random.")
def review(images: Path, port: int = 0, no_browser: bool = False, **options: Any) -> None:
    """Label a folder in the browser, and end with a proven error rate."""
    for module in ("fastapi", "uvicorn"):
        if find_spec(module) is None:
            raise ValueError(f'the page needs {module}: pip install "bayes-avu[review]"')
    images = existing(images)
    check_device(options.get("device", "auto"))
    from bayes_avu.web.server import serve

    with bayes_avu.runs.review(images, **options) as job:
        with serve(job, port, say) as address:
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
