"""The job's methods as HTTP calls. `static/api.js` is the other end, and gives the data's shapes.

Pictures and classes go by number. No request names a file.
"""

import io
import json
import mimetypes
from dataclasses import asdict
from pathlib import Path
from threading import Lock
from typing import Annotated, Any, Literal

from fastapi import FastAPI, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.staticfiles import StaticFiles
from pydantic import BaseModel, Field

from bayes_avu.web.saver import Saver
from bayes_avu.workflow.review.job import Job

_CANNOT_TELL = -1
_MOST_QUESTIONS = 100
_MOST_LISTED = 1000
_SIDES = {"tile": 320, "screen": 1600, "full": 6000}
# A small picture is shown enlarged, where JPEG's blocks could pass for defects.
_LOSSLESS_SIDE = 400


class _Step(BaseModel):
    id: str = Field(max_length=100)
    undo: bool = False
    answers: dict[int, int]


class _Exchange(BaseModel):
    tab: str = Field(max_length=100)
    steps: list[_Step] = []
    count: int = Field(ge=0, le=_MOST_QUESTIONS)


class _Class(BaseModel):
    name: str = Field(max_length=200)


class _Inbox:
    """Applies each of the tabs' steps once. A step comes again if its acknowledgement was lost."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._applied: set[str] = set()
        self._lock = Lock()

    def apply(self, steps: list[_Step]) -> list[str]:
        """Returns why any were refused. Sending those again would not help."""
        refusals = []
        with self._lock:
            for step in steps:
                if step.id in self._applied:
                    continue
                labels = {
                    picture: None if label == _CANNOT_TELL else label
                    for picture, label in step.answers.items()
                }
                try:
                    (self._job.take_back if step.undo else self._job.record)(labels)
                except ValueError as error:
                    refusals.append(_sentence(error))
                self._applied.add(step.id)
        return refusals


def build_app(job: Job, saver: Saver) -> FastAPI:
    app = FastAPI(openapi_url=None)
    for kind in (RequestValidationError, ValueError, OSError):
        app.add_exception_handler(kind, _explain)
    inbox = _Inbox(job)

    def named(record: Any) -> dict[str, Any]:
        return asdict(record) | {"name": job.name(record.picture)}

    @app.post("/api/exchange")
    def exchange(request: _Exchange) -> Response:
        refusals = inbox.apply(request.steps)
        if request.steps:
            saver.mark_stale()
        questions = job.questions(request.count, request.tab)
        progress = job.progress()
        if progress.stage == "done":
            saver.save_if_stale()
        return _json(
            {
                "progress": asdict(progress) | {"title": job.path.resolve().name},
                "questions": [named(question) for question in questions],
                "refusals": refusals,
            }
        )

    @app.post("/api/classes")
    def add_class(new: _Class) -> Response:
        label = job.add_class(new.name)
        saver.mark_stale()
        return _json({"label": label})

    @app.post("/api/classes/{label:int}")
    def rename_class(label: int, renamed: _Class) -> Response:
        job.rename_class(label, renamed.name)
        saver.mark_stale()
        return _json({"label": label})

    @app.get("/api/labels")
    def labels(
        label: int,
        source: Literal["all", "person", "model"] = "all",
        start: Annotated[int, Query(ge=0)] = 0,
        count: Annotated[int, Query(ge=0, le=_MOST_LISTED)] = _MOST_LISTED,
    ) -> Response:
        found = job.labels(
            label=label, source=None if source == "all" else source, start=start, count=count
        )
        return _json([named(one) for one in found])

    @app.get("/api/problems")
    def problems() -> Response:
        return _json([asdict(problem) for problem in job.problems()[:_MOST_LISTED]])

    @app.get("/api/result")
    def result() -> Response:
        statement = job.statement()
        counts = [
            {"label": label, "person": count.by_person, "model": count.by_model}
            for label, count in enumerate(statement.classes)
        ]
        counts.append({"label": _CANNOT_TELL, "person": statement.cannot_tell, "model": 0})
        saved = saver.describe() if statement.done else f"Your answers are saved in {job.path}."
        return _json(
            {
                "text": statement.text,
                "counts": counts,
                "unlabelled": statement.unlabelled,
                "saved": saved,
            }
        )

    @app.post("/api/copies")
    def copy_to_folders() -> Response:
        job.export(copies=True)
        return _json({"folder": str(job.path / "classes")})

    @app.get("/downloads/{name}")
    def download(name: Literal["labels.csv", "statement.txt"]) -> Response:
        job.export()
        return Response(
            (job.path / name).read_bytes(),
            media_type="text/csv" if name == "labels.csv" else "text/plain",
            headers={"Content-Disposition": f'attachment; filename="{name}"'},
        )

    @app.get("/pictures/{number:int}")
    def picture(number: int, size: Literal["tile", "screen", "full"] = "screen") -> Response:
        image, encoded = job.picture(number, _SIDES[size]), io.BytesIO()
        if max(image.size) <= _LOSSLESS_SIDE:
            # The model sees no colour profile, so neither should the browser.
            image.save(encoded, "PNG", compress_level=1, icc_profile=None)
            return Response(encoded.getvalue(), media_type="image/png")
        image.save(encoded, "JPEG", quality=92, subsampling=0)
        return Response(encoded.getvalue(), media_type="image/jpeg")

    # Windows's registry may call it plain text, which a browser will not run.
    mimetypes.add_type("text/javascript", ".js")
    app.mount("/", StaticFiles(directory=Path(__file__).parent / "static", html=True))
    return app


def _json(content: object, status: int = 200) -> Response:
    """In ASCII, since a file's name need not be valid Unicode."""
    return Response(json.dumps(content), status, media_type="application/json")


def _explain(_request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        return _json({"detail": f"{first['msg']}: {first['loc'][-1]}."}, 422)
    return _json({"detail": _sentence(error)}, 503 if isinstance(error, OSError) else 400)


def _sentence(error: Exception) -> str:
    text = str(error).rstrip(".")
    return f"{text[:1].upper()}{text[1:]}."
