"""The page's server: its address, who may talk to it, and its start and end.

It needs the extra `review`.
"""

import json
import re
import secrets
import socket
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from threading import Thread

import uvicorn
from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from bayes_avu.web.routes import Refitter, build_app
from bayes_avu.workflow.review.job import Job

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
    try:
        listener = socket.create_server((_HOST, port))
    except OSError as error:
        raise ValueError(
            f"port {port} is in use or reserved; choose another, or leave out --port"
        ) from error
    # Otherwise a reply's body can wait 40 ms for the acknowledgement of its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return listener


class _Guard:
    """Serves `app` under `/<token>/`, to a page of its own on this machine.

    Every other request is refused before its body is read.
    """

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app, self._root = app, f"/{token}"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        answer = self._refusal(scope["path"], Headers(scope=scope)) or self._app
        await answer({**scope, "root_path": self._root}, receive, send_with_headers)

    def _refusal(self, path: str, headers: Headers) -> JSONResponse | None:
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


def _refuse(status: int, reason: str) -> JSONResponse:
    return JSONResponse({"detail": reason}, status)
