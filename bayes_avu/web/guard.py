"""Who may talk to the server: a page of its own, on this machine, that knows the token."""

import re
import secrets

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_REQUEST_BYTES = 2**18

# Any port will do, since an SSH tunnel may change it.
_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost)(:\d+)?")
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": (
        "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class Guard:
    """Serves `app` under `/<token>/`, and refuses every other request before its body is read."""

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
