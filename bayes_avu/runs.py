"""The commands, for notebooks and scripts.

Each takes its command's options as keywords, with `_` for `-`. `set` changes any recipe key: it is
a dict such as `{"training.epochs": 5}`, or a list of `key=value` strings. Bad input raises
`ValueError`, before torch is imported where that can be told.
"""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import lazy_loader

from bayes_avu.core.choices import check_choice, require_extra
from bayes_avu.data.names import existing, locate
from bayes_avu.workflow.config.methods import METHODS as METHODS
from bayes_avu.workflow.config.methods import PAPER_METHODS
from bayes_avu.workflow.config.options import check_device, names_in, overrides_from
from bayes_avu.workflow.config.paths import check_output, check_run, meant_for, ready_to_train
from bayes_avu.workflow.config.recipe_files import (
    check_overrides,
    parse_overrides,
    read_recipe,
    recipes_to_compare,
)

if TYPE_CHECKING:
    from contextlib import AbstractContextManager

    import torch

    from bayes_avu.review.job import Job
    from bayes_avu.workflow.audit_file import Audit
    from bayes_avu.workflow.decision_table import Predicted
    from bayes_avu.workflow.export import Exported
    from bayes_avu.workflow.monitor import Watch
    from bayes_avu.workflow.report.page import Report
    from bayes_avu.workflow.run import Run

# `Job` and `Run` load on first use, since they need torch.
__getattr__ = lazy_loader.attach("bayes_avu", [], {"review.job": ["Job"], "workflow.run": ["Run"]})[
    0
]

Place = str | os.PathLike
Changes = Mapping[str, Any] | Iterable[str] | None


def _overrides(command: str, options: Mapping[str, Any], changes: Changes = None) -> dict[str, Any]:
    if not isinstance(changes, Mapping):
        changes = parse_overrides([changes] if isinstance(changes, str) else changes or [])
    overrides = overrides_from(command, options, changes)
    check_overrides(overrides)
    return overrides


def _runs(places: Place | Iterable[Place]) -> list[Path]:
    return [check_run(run) for run in ([places] if isinstance(places, Place) else places)]


def _existing(place: Place | None) -> Path | None:
    return existing(Path(place)) if place else None


def _folder(out: Place) -> Path:
    path = Path(out).expanduser()
    if path.is_file():
        raise ValueError(f"{out} is a file; --out names a folder")
    return path


def _running_on(name: str) -> "AbstractContextManager[torch.device]":
    """It imports torch, so it comes after every check that needs none. So does `_device`."""
    check_device(name)
    from bayes_avu._support.runtime import running_on

    return running_on(name)


def _device(name: str) -> "torch.device":
    check_device(name)
    from bayes_avu._support.runtime import choose_device

    return choose_device(name)


def open(run: Place) -> "Run":
    """A run that is already on disk."""
    check_run(run)
    from bayes_avu.workflow.run import Run

    return Run(run)


def settings(recipe: Place | None = None, *, set: Changes = None, **options: Any) -> dict[str, Any]:
    """Every value that `train` would start from, under its dotted key."""
    return read_recipe(recipe, _overrides("train", options, set)).settings()


def train(
    recipe: Place | None = None,
    *,
    out: Place,
    from_: Place | Iterable[Place] = (),
    set: Changes = None,
    device: str = "auto",
    checkpoint_seconds: float = 60.0,
    **options: Any,
) -> "Run":
    """Train and calibrate a model. Called again, it resumes.

    Args:
        recipe: A TOML file, or a shipped recipe such as `"photos"`.
        out: The run's folder. If it holds a run, what is not given comes from that run's recipe.
        from_: Finished runs to calibrate anew or to join, in place of training.
        **options: `data`, `model`, `pretrained`, `size`, `method`, `epochs`, `seed`, `max_risk`,
            `max_miss`, `review_budget`, `per_class`, `candidates`, `precision`, `skip_unreadable`.
    """
    overrides = _overrides("train", options, set)
    parents = _runs(from_)
    folder = _folder(out)
    if not checkpoint_seconds >= 0:
        raise ValueError(f"checkpoint_seconds must be at least 0; got {checkpoint_seconds}")
    if parents and recipe:
        raise ValueError("--from takes its recipe from that run; change keys with flags or --set")
    if not parents:
        chosen = ready_to_train(meant_for(read_recipe(recipe, overrides), folder))
    running = _running_on(device)
    from bayes_avu.workflow.training import job, reuse

    with running as torch_device:
        if parents:
            reuse.reuse(parents, overrides, folder, torch_device)
        else:
            job.train(chosen, folder, torch_device, checkpoint_seconds)
    return open(folder)


def evaluate(run: Place, *, set: Changes = None, device: str = "auto", **options: Any) -> "Run":
    """Score a run on clean, shifted and foreign data. Called again, it resumes.

    Args:
        **options: `shifted` and `ood` (one source or a list), `corruptions`, `corrupted_data`,
            `limit`, `shift_limit`, `draws`, `data`, `precision`, `skip_unreadable`.
    """
    overrides = _overrides("evaluate", options, set)
    path = check_run(run)
    for source in (*overrides.get("evaluation.ood", ()), *overrides.get("evaluation.shifted", ())):
        locate(source)
    if "data.path" in overrides:
        locate(overrides["data.path"])
    _existing(overrides.get("evaluation.corrupted_data"))
    running = _running_on(device)
    from bayes_avu.workflow import evaluation

    with running as torch_device:
        evaluation.evaluate(path, torch_device, overrides)
    return open(path)


def report(runs: Place | Iterable[Place], *more: Place, out: Place | None = None) -> "Report":
    """Write one HTML page on evaluated runs: by default `report.html`, inside a single run."""
    paths = _runs(runs) + _runs(more)
    if not paths:
        raise ValueError("a report needs at least one run")
    page = check_output(out or (paths[0] if len(paths) == 1 else Path()) / "report.html", paths)
    from bayes_avu.workflow.report.page import write_report
    from bayes_avu.workflow.report.results import gather

    return write_report(gather(paths), page)


def compare(
    recipe: Place | None = None,
    *,
    out: Place,
    methods: str | Sequence[str] | None = None,
    set: Changes = None,
    device: str = "auto",
    **options: Any,
) -> list["Run"]:
    """Train and evaluate several methods, each in a folder of `out`. Pass the result to `report`.

    Args:
        methods: By default the paper's ten, or on a frozen backbone its Bayesian ones.
    """
    asked = read_recipe(recipe, _overrides("compare", options, set))
    usual = [name for name in PAPER_METHODS if METHODS[name].bayesian or not asked.model.frozen]
    recipes = {}
    for each in recipes_to_compare(asked, names_in(methods or usual)):
        folder = _folder(out) / each.method
        recipes[folder] = ready_to_train(meant_for(each, folder))
    running = _running_on(device)
    from bayes_avu.workflow.training import job

    with running as torch_device:
        for folder, each in recipes.items():
            job.train(each, folder, torch_device)
            evaluate(folder, device=device)
    return list(map(open, recipes))


def predict(
    run: Place,
    images: Place,
    *,
    out: Place,
    sequential: bool = False,
    adapt: bool = False,
    skip_unreadable: bool = False,
    bom: bool = False,
    precision: str | None = None,
    device: str = "auto",
    **options: Any,
) -> "Predicted":
    """Write a CSV file with a label for each image in a folder, and whether a person must see it.

    Args:
        sequential: Stop drawing once a decision is settled.
        adapt: After a drift, fit BatchNorm to these images.
        bom: Mark the file as UTF-8, which Excel needs.
        **options: `draws`, `max_memory_mb`.
    """
    overrides = _overrides("predict", options)
    path = check_run(run)
    inputs = existing(Path(images))
    table = check_output(out, [path, inputs])
    precision = precision or "fp32"
    check_choice("precision", precision, ("fp32", "bf16"))
    torch_device = _device(device)
    from bayes_avu.workflow.decision_table import write_decisions

    return write_decisions(
        path,
        inputs,
        table,
        torch_device,
        overrides=overrides,
        precision=precision,
        bom=bom,
        sequential=sequential,
        adapt=adapt,
        skip_unreadable=skip_unreadable,
    )


def export(
    run: Place, *, out: Place, images: Place | None = None, int8: bool = False
) -> "Exported":
    """Write one ONNX graph from pixels to the decision, which runs without Python.

    Args:
        images: To check the graph on. By default the run's own.
        int8: Smaller and faster. Novelty and the rule are fitted again.
    """
    if int8 and images:
        raise ValueError("--int8 is fitted and scored on the run's own images; leave out --images")
    path = check_run(run)
    inputs = _existing(images)
    file = check_output(out, [path], text=False)
    from bayes_avu.workflow.export import export_run

    return export_run(path, file, inputs, int8)


def audit(file: Place, *, out: Place | None = None, set: Changes = None, **options: Any) -> "Audit":
    """Check and calibrate any framework's predictions, and write a report on them.

    Args:
        file: An `.npz` file with `labels`, and `logits` or `probs`.
        out: The report. By default the file's name with `.html`, in this folder.
        **options: `max_risk`, `review_budget`, `confidence`.
    """
    overrides = {"calibration.min_entropy": False} | _overrides("audit", options, set)
    calibration = read_recipe(None, overrides).calibration
    path = existing(Path(file))
    page = check_output(out or Path(path.name).with_suffix(".html"), [path])
    from bayes_avu.workflow.audit_file import audit_file

    return audit_file(path, calibration, page)


def update(
    run: Place,
    *,
    data: Place,
    out: Place,
    images: Place | None = None,
    all_reviewed: bool = False,
    set: Changes = None,
    device: str = "auto",
    **options: Any,
) -> "Run":
    """Learn from reviewed cases, into a new run. The old one is left as it was.

    Args:
        data: Class folders, a table, or `predict`'s CSV with a person's answers.
        images: The folder where a table's paths start, if the run cannot tell.
        all_reviewed: A person checked all the images of some period, or a random choice of them,
            and not only the deferred ones. Only then do they count in the risk bound.
        **options: `max_risk`, `max_miss`, `review_budget`, `per_class`, `candidates`,
            `skip_unreadable`.
    """
    overrides = _overrides("update", options, set)
    path = check_run(run)
    folder = _folder(out)
    reviewed = existing(Path(data))
    root = _existing(images)
    if folder.resolve().is_relative_to(path.resolve()):
        raise ValueError(f"update leaves {run} as it was, so --out must lie outside it")
    torch_device = _device(device)
    from bayes_avu.workflow import update as job

    job.update(
        path, reviewed, folder, torch_device, overrides, root=root, all_reviewed=all_reviewed
    )
    return open(folder)


def monitor(
    run: Place,
    images: Place,
    *,
    reviewed: Place | None = None,
    all_reviewed: bool = False,
    state: Place | None = None,
    out: Place | None = None,
    reset: bool = False,
    skip_unreadable: bool = False,
    device: str = "auto",
) -> "Watch":
    """Count the images not seen before towards the drift alarm. The result's `.alarm` tells.

    Args:
        reviewed: Labels for a random choice of cases, which bound the real error rate of the
            accepted ones.
        all_reviewed: In `predict`'s CSV, a person also checked the rows that have no answer.
        state: What it keeps between calls. By default `monitor.json` in the run.
        out: The plot. By default beside `state`.
        reset: Forget earlier calls, and so clear the alarm.
    """
    path = check_run(run)
    inputs = existing(Path(images))
    labels = _existing(reviewed)
    state_file = Path(state).expanduser() if state else path / "monitor.json"
    read = [path, inputs, *([labels] if labels else [])]
    if state:
        check_output(state_file, read, text=False)
    plot = check_output(out or state_file.with_suffix(".png"), [*read, state_file], text=False)
    torch_device = _device(device)

    from bayes_avu.workflow import monitor as job

    return job.monitor(
        path, inputs, state_file, plot, torch_device, labels, all_reviewed, reset, skip_unreadable
    )


def review(
    images: Place,
    *,
    out: Place,
    classes: str | Iterable[str] | None = None,
    run: Place | None = None,
    max_error: float | None = None,
    per_class: Mapping[str, float] | str | Iterable[str] | None = None,
    seed: int | None = None,
    recipe: Place | None = None,
    set: Changes = None,
    device: str = "auto",
    **options: Any,
) -> "Job":
    """Label a folder with a person, to a known error rate. Called again, it resumes.

    Args:
        classes: Their names. With `run`, any beyond its own. More can be added later.
        run: A finished run, or a finished job, to start from. It is left as it was.
        max_error: The share of all labels that may be wrong. By default 0.05.
        per_class: Such as `{"good": 0.01}`: the share of that class's labels that may be wrong.
        seed: By default random.
        recipe: One with a frozen backbone. By default `photos`.
        **options: `model`, `pretrained`, `size`.
    """
    from bayes_avu.review.settings import Request

    overrides = _overrides("review", options, set)
    name = os.fspath(recipe) if recipe else None
    asked = (name, overrides) if name or overrides else None
    parent = check_run(run).resolve() if run else None
    places = existing(Path(images)).resolve(), _folder(out).resolve()
    request = Request(*places, classes, parent, asked, max_error, per_class, seed)
    torch_device = _device(device)
    from bayes_avu.review.job import Job

    return Job(request, torch_device)


def serve(
    run: Place,
    *,
    port: int = 8000,
    host: str = "127.0.0.1",
    token: str | None = None,
    keep: Place | None = None,
    state: Place | None = None,
    reset: bool = False,
    device: str = "auto",
    announce: Callable[[str], object] = print,
) -> None:
    """Answer `POST /decide` and `GET /status` over HTTP, until it is interrupted.

    Args:
        port: 0 takes a free one.
        host: Any address but loopback needs a `token`.
        token: Clients send it as `Authorization: Bearer TOKEN`. By default `BAYES_AVU_TOKEN`.
        keep: A folder for the deferred images, and for a random sample of all.
        state: The drift alarm's, kept across restarts. By default `serve.json` in the run.
        reset: Forget that state, and so clear the alarm.
        announce: Is given the address, once the service listens.
    """
    path = check_run(run)
    token = token or os.environ.get("BAYES_AVU_TOKEN")
    if host not in ("127.0.0.1", "localhost", "::1") and not token:
        raise ValueError(
            f"other machines may reach {host}, so give --token, or set BAYES_AVU_TOKEN"
        )
    state_file = check_output(state or path / "serve.json", [path], text=False)
    folder = _folder(keep) if keep else None
    require_extra("serve", "fastapi", "uvicorn")
    torch_device = _device(device)
    from bayes_avu.workflow import service

    with service.opened(path, state_file, folder, reset, torch_device) as stream:
        service.listen(service.build_app(stream, token), host, port, announce)
