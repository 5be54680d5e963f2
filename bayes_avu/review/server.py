"""The review page's server: the job's methods as HTTP calls, and who may make them.

Images go by checksum, and classes by number. No request names a file.

It needs the extra `review`.
"""

import io
import json
import mimetypes
import re
import secrets
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from threading import Event, Thread
from typing import Annotated, Any, Literal

import uvicorn
from fastapi import FastAPI, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.staticfiles import StaticFiles
from pydantic import BaseModel, Field, FiniteFloat
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from bayes_avu._support import files
from bayes_avu.review.job import Job, Label, Progress, Question
from bayes_avu.workflow.service import listener_on

_CANNOT_TELL = -1
_KEYS_FORMAT = ("keys", 3)
_MOST_QUESTIONS = 100
_MOST_LISTED = 1000
_SIDES = {"tile": 320, "screen": 1600, "full": None}
# A small picture is shown enlarged, where JPEG's blocks could pass for defects. No JPEG is longer.
_JPEG_SIDES = range(401, 65_501)
_SECONDS_BETWEEN_LOOKS = 0.5

_Name = Annotated[str, Field(max_length=200)]


class _Step(BaseModel):
    """An answer is a class's number, or the name of a class to add. Sending one twice is safe."""

    at: FiniteFloat
    undo: bool = False
    answers: dict[str, int | _Name]


class _Exchange(BaseModel):
    tab: _Name
    steps: list[_Step] = []
    keys: dict[_Name, _Name] | None = None
    count: int = Field(ge=0, le=_MOST_QUESTIONS)
    result: bool = False


class _Class(BaseModel):
    name: _Name


class Refitter:
    """Trains the job's run whenever the job is done and has changed, with or without a tab.

    `report` is given a sentence for the terminal after each time.
    """

    def __init__(self, job: Job, report: Callable[[str], object]) -> None:
        self._job = job
        self._report = report
        self._last_refit: tuple[int | None, str] = None, ""  # The job's revision, and the outcome.
        self._closed = Event()
        self._thread = Thread(target=self._follow, name="refitter", daemon=True)
        self._thread.start()

    def describe(self, progress: Progress) -> str:
        """What is on the disk, in a sentence."""
        revision, outcome = self._last_refit
        if not progress.saved:
            return progress.error or f"Writing the labels to {self._job.path}…"
        if progress.stage != "done":
            return f"Your answers are saved in {self._job.path}."
        if revision != progress.revision:
            return f"Training the model on these labels, in {self._job.path}…"
        return outcome

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _follow(self) -> None:
        while not self._closed.wait(_SECONDS_BETWEEN_LOOKS):
            progress = self._job.progress()
            if (
                progress.stage == "done"
                and progress.saved
                and progress.revision != self._last_refit[0]
            ):
                outcome = f"Everything is saved in {self._job.path}."
                try:
                    self._job.refit()
                except Exception as error:  # The page must still give the statement and the labels.
                    outcome = f"The labels are in {self._job.path}, but training failed: {error}"
                self._last_refit = progress.revision, outcome
                self._report(f"{self._job.statement().text}\n{outcome}")


def _apply(job: Job, step: _Step) -> set[str]:
    """Returns why any answers were refused. Sending those again would not help."""
    try:
        labels: dict[Any, int | None] = {}
        for image, label in step.answers.items():
            number = job.add_class(label) if isinstance(label, str) else label
            labels[image] = None if number == _CANNOT_TELL else number
        (job.take_back if step.undo else job.record)(labels, at=step.at)
    except ValueError as error:
        if len(step.answers) <= 1:
            return {_sentence(error)}
        # An image that has left the job must not take the rest of its grid along.
        singles = (step.model_copy(update={"answers": dict([one])}) for one in step.answers.items())
        return {refusal for single in singles for refusal in _apply(job, single)}
    return set()


def build_app(job: Job, refitter: Refitter) -> FastAPI:
    app = FastAPI(openapi_url=None)
    for kind in (RequestValidationError, ValueError, OSError):
        app.add_exception_handler(kind, _explain)
    keys_file = job.path / "keys.json"
    keys = files.read_json(keys_file, _KEYS_FORMAT).get("keys", {}) if keys_file.exists() else {}

    def named(record: Question | Label) -> dict[str, Any]:
        return asdict(record) | {"name": job.name(record.image)}

    def result(progress: Progress) -> dict[str, Any]:
        statement = job.statement()
        counts = [
            {
                "label": label,
                "person": one.by_person,
                "model": one.by_model,
                "missed": one.max_missed,
            }
            for label, one in enumerate(statement.classes)
        ]
        counts.append({"label": _CANNOT_TELL, "person": statement.cannot_tell, "model": 0})
        return {
            "text": statement.text,
            "counts": counts,
            "unlabelled": statement.unlabelled,
            "saved": refitter.describe(progress),
        }

    @app.post("/api/exchange")
    def exchange(request: _Exchange) -> Response:
        nonlocal keys
        refusals = [refusal for step in request.steps for refusal in _apply(job, step)]
        if request.keys is not None:
            files.write_json(keys_file, _KEYS_FORMAT, {"keys": request.keys})
            keys = request.keys
        questions = job.questions(request.count, request.tab)
        progress = job.progress()
        return _json(
            {
                "progress": asdict(progress) | {"title": job.path.resolve().name},
                "questions": [named(question) for question in questions],
                "refusals": refusals,
                "keys": keys,
                "result": result(progress) if request.result or progress.stage == "done" else None,
                "now": time.time(),
            }
        )

    @app.post("/api/classes")
    def add_class(new: _Class) -> None:
        job.add_class(new.name)

    @app.post("/api/classes/{label:int}")
    def rename_class(label: int, renamed: _Class) -> None:
        job.rename_class(label, renamed.name)

    @app.get("/api/labels")
    def labels(
        label: int,
        source: Literal["all", "person", "model"] = "all",
        start: Annotated[int, Query(ge=0)] = 0,
        count: Annotated[int, Query(ge=0, le=_MOST_LISTED)] = _MOST_LISTED,
    ) -> Response:
        page = job.labels(
            label=label, source=None if source == "all" else source, start=start, count=count
        )
        return _json([named(one) for one in page])

    @app.get("/api/problems")
    def problems() -> Response:
        return _json([asdict(problem) for problem in job.problems()[:_MOST_LISTED]])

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

    @app.get("/pictures/{checksum}")
    def picture(checksum: str, size: Literal["tile", "screen", "full"] = "screen") -> Response:
        image = job.picture(checksum, _SIDES[size])
        encoded = io.BytesIO()
        if max(image.size) in _JPEG_SIDES:
            image.save(encoded, "JPEG", quality=92, subsampling=0)
            return Response(encoded.getvalue(), media_type="image/jpeg")
        # The model sees no colour profile, so neither should the browser.
        image.save(encoded, "PNG", compress_level=1, icc_profile=None)
        return Response(encoded.getvalue(), media_type="image/png")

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
        return _refuse(422, f"{first['msg']}: {first['loc'][-1]}.")
    return _refuse(503 if isinstance(error, OSError) else 400, _sentence(error))


def _sentence(error: Exception) -> str:
    text = str(error).rstrip(".")
    return f"{text[:1].upper()}{text[1:]}."


_HOST = "127.0.0.1"
MAX_REQUEST_BYTES = 2**18

# Any port will do, since an SSH tunnel may change it.
_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?")
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": (
        "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


@contextmanager
def serve(job: Job, port: int = 0, report: Callable[[str], object] = print) -> Iterator[str]:
    """Serve the job's page from a thread, and give its full address.

    A job keeps its token and, if `port` is 0, its last port while that is free. So a tab that is
    still open finds the server again after a restart, and sends the answers that it has kept.
    """
    stored = job.path / "page.json"
    last_port, token = _last_address(stored)
    with _listen(port, last_port) as listener, closing(Refitter(job, report)) as refitter:
        port = listener.getsockname()[1]
        stored.touch(mode=0o600)
        stored.write_text(json.dumps({"port": port, "token": token}))
        app = _Guard(build_app(job, refitter), token)
        server = uvicorn.Server(
            uvicorn.Config(
                app, ws="none", lifespan="off", log_config=None, timeout_graceful_shutdown=5
            )
        )
        thread = Thread(target=server.run, args=([listener],), name="page", daemon=True)
        thread.start()
        try:
            yield f"http://{_HOST}:{port}/{token}/"
        finally:
            server.should_exit = True
            thread.join()


def _last_address(stored: Path) -> tuple[int, str]:
    try:
        address = json.loads(stored.read_text())
        return address["port"], address["token"]
    except (FileNotFoundError, ValueError, KeyError):
        return 0, secrets.token_urlsafe(24)


def _listen(port: int, last_port: int) -> socket.socket:
    if not port and last_port:
        with suppress(ValueError):
            return _listen(last_port, 0)
    return listener_on(_HOST, port)


class _Guard:
    """Serves `app` under `/<token>/`, to a page of its own on this machine.

    Every other request is refused before its body is read.
    """

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app = app
        self._root = f"/{token}"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        answer = self._refusal(scope["path"], Headers(scope=scope)) or self._app
        await answer({**scope, "root_path": self._root}, receive, send_with_headers)

    def _refusal(self, path: str, headers: Headers) -> Response | None:
        host = headers.get("host", "")
        # A web site can point a name of its own at 127.0.0.1, but cannot hide that name.
        if not _LOOPBACK.fullmatch(host):
            return _refuse(403, "This page answers only as 127.0.0.1 or localhost.")
        if headers.get("origin", f"http://{host}") != f"http://{host}":
            return _refuse(403, "Requests from other sites are refused.")
        root = "/".join(path.split("/")[:2])
        if not secrets.compare_digest(root.encode(), self._root.encode()):
            return _refuse(403, "Open the full address that the command printed.")
        # The HTTP parser holds a body to its declared length, so that length is all to check.
        if "transfer-encoding" in headers:
            return _refuse(411, "A request must declare its length.")
        if int(headers.get("content-length", 0)) > MAX_REQUEST_BYTES:
            return _refuse(413, f"A request may have at most {MAX_REQUEST_BYTES:,} bytes.")
        return None


def _refuse(status: int, reason: str) -> Response:
    return _json({"detail": reason}, status)
