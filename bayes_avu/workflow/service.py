"""`serve`: a run's decisions over HTTP, one image at a time. It needs the extra `serve`."""

import asyncio
import csv
import hashlib
import io
import math
import os
import secrets
import socket
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any

import torch
import uvicorn
from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.security import HTTPBearer
from PIL import Image

import bayes_avu
from bayes_avu._support import files
from bayes_avu._support.seeding import derive_seed
from bayes_avu.data.names import CHECKSUM_DIGITS, opens_with
from bayes_avu.deploy.decisions import judge_drift
from bayes_avu.errors import UnreadableImageError
from bayes_avu.posthoc.drift import WINDOWS, DriftMonitor
from bayes_avu.workflow.decision_table import table_row
from bayes_avu.workflow.run import Run

STATE_FORMAT = ("service state", 4)
MAX_BYTES = 2**25
MAX_WAITING = 32
SAMPLED_SHARE = 0.05
_SECONDS_FOR_A_BODY = 60
_REMEMBERED_IMAGES = 4096
_BODY = {
    "content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
}


class Stream:
    """The images of one camera, in turn. Only one thread may call `decide`."""

    def __init__(self, run: Run, state_file: Path, keep: Path | None, device: torch.device) -> None:
        self.run = run
        self.model = run.load_model().to(device)
        if self.model.validation is None:
            raise run.lacks_novelty()
        self.monitor = DriftMonitor(self.model.validation)
        self.counts = Counter(accept=0, defer=0)
        self._state_file = state_file
        self._keep = keep
        self._recent: dict[str, None] = {}

    def resume(self) -> None:
        state = files.read_json(self._state_file, STATE_FORMAT)
        if state["run"] != self.run.run_id:
            raise ValueError(
                f"{self._state_file} belongs to another run; start afresh with --reset"
            )
        self.monitor.load_state_dict(state["monitor"])
        self.counts.update(state["counts"])

    def save(self) -> None:
        state = {
            "run": self.run.run_id,
            "monitor": self.monitor.state_dict(),
            "counts": self.counts,
        }
        files.write_json(self._state_file, STATE_FORMAT, state)

    def decide(self, content: bytes) -> dict[str, Any]:
        checksum = hashlib.sha256(content).hexdigest()[:CHECKSUM_DIGITS]
        decisions = self.model.decide(content, drifted=False)
        # Counting an image again, as when a client retries, would void the rate of false alarms.
        is_new = checksum not in self._recent
        if is_new:
            self.monitor.update(decisions)
            self._recent[checksum] = None
        if len(self._recent) > _REMEMBERED_IMAGES:
            del self._recent[next(iter(self._recent))]
        row = judge_drift(self.model, decisions, self.monitor.alarmed)[0]
        if self._keep is not None:
            row["path"] = self._kept(self._keep, content, checksum, row)
        self.counts[row["decision"]] += 1
        if is_new and self.monitor.seen % WINDOWS[0] == 0:  # Only then can the alarm go off.
            self.save()
        unknown = {
            name: None for name in ("mutual_information", "novelty") if math.isnan(row[name])
        }
        return row | unknown | {"checksum": checksum}

    def _kept(self, folder: Path, content: bytes, checksum: str, row: dict[str, Any]) -> str:
        """Put it on the disk if it is sampled or deferred. Gives its path there, or nothing."""
        sampled = derive_seed("kept", checksum) < SAMPLED_SHARE * 2**56
        if not sampled and row["decision"] == "accept":
            return ""
        suffix = "image"
        with suppress(OSError):  # Pillow does not know every format that we read.
            suffix = str(Image.open(io.BytesIO(content)).format).lower()
        path = f"{'sample' if sampled else 'deferred'}/{checksum}.{suffix}"
        files.write_bytes(folder / path, content)
        cells = table_row(row, path, checksum) | {"sampled": str(int(sampled))}
        with (folder / "decisions.csv").open("a", encoding="utf-8", newline="") as table:
            csv.writer(table).writerows(
                [cells.values()] if table.tell() else [cells, cells.values()]
            )
            table.flush()
            os.fsync(table.fileno())
        return path

    def status(self) -> dict[str, Any]:
        alarm = self.monitor.alarmed
        voided = "No bound on the errors applies, since the images have drifted."
        return {
            "alarm": alarm,
            "alarmed_at": self.monitor.alarmed_at,
            "risk_bound": None if alarm else self.run.risk_bound,
            "max_miss": {} if alarm else self.model.max_miss,
            "statement": voided if alarm else self.run.describe_bound(),
            "images": self.counts.total(),
            "accepted": self.counts["accept"],
            "deferred": self.counts["defer"],
        }


@contextmanager
def opened(
    run: Path, state_file: Path, keep: Path | None, reset: bool, device: torch.device
) -> Iterator[Stream]:
    """Two services may share neither a state nor a folder."""
    with ExitStack() as locks:
        locks.enter_context(files.locked(state_file.parent, f".{state_file.name}.lock"))
        if keep is not None:
            locks.enter_context(files.locked(keep, ".keep.lock"))
            table = keep / "decisions.csv"
            if table.exists() and table.stat().st_size and not opens_with(table, b"answer,sampled"):
                raise ValueError(
                    f"{table} is not as serve writes it; move it, or choose another --keep"
                )
        stream = Stream(Run.finished(run), state_file, keep, device)
        if state_file.exists() and not reset:
            stream.resume()
        stream.save()
        yield stream


async def _body(request: Request) -> bytes:
    too_large = HTTPException(413, f"An image may have at most {MAX_BYTES:,} bytes.")
    if int(request.headers.get("content-length", 0)) > MAX_BYTES:
        raise too_large
    content = bytearray()
    async for chunk in request.stream():
        content += chunk
        if len(content) > MAX_BYTES:
            raise too_large
    return bytes(content)


def build_app(stream: Stream, token: str | None) -> FastAPI:
    def check_caller(
        request: Request, bearer: Annotated[Any, Depends(HTTPBearer(auto_error=False))]
    ) -> None:
        if token:
            if not (bearer and secrets.compare_digest(bearer.credentials.encode(), token.encode())):
                raise HTTPException(401, "Send the token, as Authorization: Bearer TOKEN.")
            return
        # Any web page that is open on this machine can send to loopback, but must name itself.
        here = f"http://{request.url.netloc}"
        is_local = request.url.hostname in ("127.0.0.1", "localhost", "::1")
        if not is_local or request.headers.get("origin", here) != here:
            raise HTTPException(403, "Without a token, only programs on this machine may call.")

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        worker.shutdown()
        stream.save()  # After SIGTERM, uvicorn ends the process right after this.

    app = FastAPI(
        title="bayes-avu",
        version=bayes_avu.__version__,
        dependencies=[Depends(check_caller)],
        lifespan=lifespan,
    )
    worker = ThreadPoolExecutor(1)
    places = asyncio.Semaphore(MAX_WAITING)

    @app.post("/decide", openapi_extra={"requestBody": _BODY})
    async def decide(request: Request) -> dict[str, Any]:
        """The body is one image file's bytes. The answer is its row, as `predict` writes it."""
        if places.locked():
            raise HTTPException(503, "The queue is full; try again.", {"Retry-After": "1"})
        async with places:
            try:
                content = await asyncio.wait_for(_body(request), _SECONDS_FOR_A_BODY)
                return await asyncio.wrap_future(worker.submit(stream.decide, content))
            except UnreadableImageError as error:
                cause = str(error).partition(": ")[2].partition(". Remove it")[0]
                raise HTTPException(
                    415, f"The body is no image that can be read: {cause}."
                ) from error
            except TimeoutError as error:
                raise HTTPException(408, "The body took too long to arrive.") from error
            except OSError as error:
                raise HTTPException(507, f"The disk refused what must be kept: {error}") from error

    @app.get("/status")
    async def status() -> dict[str, Any]:
        """The bounds that apply now, the counts, and the drift alarm."""
        return stream.status()

    return app


def listener_on(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise ValueError(
            f"port {port} is in use or reserved on {host}; choose another with --port"
        ) from error
    # Otherwise a reply's body can wait 40 ms for the acknowledgement of its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return listener


def listen(app: FastAPI, host: str, port: int, announce: Callable[[str], object]) -> None:
    with listener_on(host, port) as listener, suppress(KeyboardInterrupt):
        name = f"[{host}]" if ":" in host else host
        announce(f"http://{name}:{listener.getsockname()[1]}")
        uvicorn.Server(uvicorn.Config(app, ws="none", log_config=None)).run([listener])
