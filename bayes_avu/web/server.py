"""The server's address, and its start and end."""

import json
import secrets
import socket
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from threading import Thread

import uvicorn

from bayes_avu.web.guard import Guard
from bayes_avu.web.routes import build_app
from bayes_avu.web.saver import Saver
from bayes_avu.workflow.review.job import Job

_HOST = "127.0.0.1"


@contextmanager
def serve(job: Job, port: int = 0, report: Callable[[str], object] = print) -> Iterator[str]:
    """Serve the job's page from a thread, and give its full address.

    A job keeps its token and, if `port` is 0, its last port while that is free. So a tab that is
    still open finds the server again after a restart, and sends the answers that it has kept.
    """
    stored = job.path / "page.json"
    last_port, token = _last_address(stored)
    with _listen(port, last_port) as listener, closing(Saver(job, report)) as saver:
        port = listener.getsockname()[1]
        stored.touch(mode=0o600)
        stored.write_text(json.dumps({"port": port, "token": token}))
        app = Guard(build_app(job, saver), token)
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
