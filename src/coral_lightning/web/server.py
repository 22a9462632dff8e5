"""What both pages share: the socket, the static files, and the guard that keeps other websites and users out."""

import ipaddress
import secrets
import signal
import socket
import threading
from pathlib import Path
from urllib.parse import quote

import uvicorn
from fastapi import FastAPI, HTTPException, Request
from fastapi.responses import FileResponse, JSONResponse, RedirectResponse, Response
from fastapi.staticfiles import StaticFiles
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from coral_lightning.errors import UserError

_STATIC = Path(__file__).with_name("static")
_HEADERS = [
    (
        b"content-security-policy",
        b"default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; form-action 'none'",
    ),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"same-origin"),
]
_SECONDS_TO_FINISH = 60


def create_app(page: str, title: str) -> FastAPI:
    """An application that shows one of the static pages.

    FastAPI's own documentation pages would load from the internet.
    """
    app = FastAPI(title=title, docs_url=None, redoc_url=None)
    app.mount("/static", StaticFiles(directory=_STATIC))

    @app.get("/", include_in_schema=False)
    async def show_page() -> FileResponse:
        return FileResponse(_STATIC / page)

    @app.get("/health")
    async def health() -> dict[str, str]:
        """Answers as soon as the server is ready. It needs no token."""
        return {"status": "ok"}

    @app.exception_handler(UserError)
    async def refuse(_: Request, error: UserError) -> JSONResponse:
        return JSONResponse({"detail": printable(str(error))}, 400)

    return app


def printable(text: str) -> str:
    """A file's name may not be valid Unicode, which JSON needs."""
    return text.encode(errors="backslashreplace").decode()


class Guard:
    """Refuses a request before the application sees it."""

    def __init__(self, app: ASGIApp, token: str | None, is_local: bool, port: int, most_bytes: int) -> None:
        self.app, self.token, self.is_local, self.most_bytes = app, token, is_local, most_bytes
        self.cookie = f"coral_token_{port}"
        self.too_large = f"The request is larger than the limit of {most_bytes / 1e6:g} MB. Send less at a time."

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        received = 0

        async def receive_within_limit() -> Message:
            nonlocal received
            message = await receive()
            if (received := received + len(message.get("body", b""))) > self.most_bytes:  # it did not state its length
                raise HTTPException(413, self.too_large)
            return message

        async def send_with_headers(message: Message) -> None:
            await send(message | ({"headers": [*message["headers"], *_HEADERS]} if "headers" in message else {}))  # type: ignore[operator]

        await (self._answer(Request(scope)) or self.app)(scope, receive_within_limit, send_with_headers)

    def _answer(self, request: Request) -> Response | None:
        host, origin = request.headers.get("host", ""), request.headers.get("origin")
        # A website can point its own name at this machine, but it cannot make the browser send another Host.
        if self.is_local and not _is_loopback(host.rpartition(":")[0] if host.rpartition(":")[2].isdigit() else host):
            return JSONResponse({"detail": "Open this page as localhost or 127.0.0.1."}, 403)
        if origin is not None and origin.partition("://")[2] != host:
            return JSONResponse({"detail": "Requests from other websites are refused."}, 403)
        if self.token and request.scope["path"] != "/health":
            in_address, bearer = request.query_params.get("token"), request.headers.get("authorization", "")
            offered = [in_address or "", bearer.removeprefix("Bearer "), request.cookies.get(self.cookie, "")]
            if not any(secrets.compare_digest(printable(text).encode(), self.token.encode()) for text in offered):
                return JSONResponse({"detail": "This needs the token. Open the address that the command printed."}, 401)
            if in_address and request.scope["path"] == "/":  # takes the token out of the address bar
                response = RedirectResponse("./", 303)
                response.set_cookie(self.cookie, self.token, httponly=True, samesite="lax")
                return response
        if int(request.headers.get("content-length", 0)) > self.most_bytes:
            return JSONResponse({"detail": self.too_large}, 413)
        return None


def listen(host: str, port: int) -> socket.socket:
    """Take the port before any slow work, so that a port in use is reported at once."""
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=1024
        )
    except (OSError, OverflowError) as error:
        raise UserError(
            f"Cannot listen on {host}, port {port}: {str(getattr(error, 'strerror', error)).partition(' (')[0]}. "
            "Stop the program that uses it, or choose another port=... or host=..."
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each answer would wait 40 ms
    return listener


def run(app: FastAPI, listener: socket.socket, token: str | None, most_bytes: int) -> None:
    """Serve until Ctrl-C or SIGTERM, and then finish the requests in hand."""
    host, port = listener.getsockname()[:2]
    is_local = _is_loopback(host)
    token = token or (None if is_local else secrets.token_urlsafe(18))
    shown = socket.gethostname() if ipaddress.ip_address(host).is_unspecified else f"[{host}]" if ":" in host else host
    print(f"Open http://{shown}:{port}/{f'?token={quote(token)}' if token else ''} and stop with Ctrl-C.", flush=True)
    if token:
        print(f"A program sends the header: Authorization: Bearer {token}", flush=True)
    guarded = Guard(app, token, is_local, port, most_bytes)
    config = uvicorn.Config(
        guarded, log_level="warning", lifespan="off", ws="none", timeout_graceful_shutdown=_SECONDS_TO_FINISH
    )
    # Having finished, uvicorn raises the signal again, which would turn a clean stop into a failure.
    stops = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    handlers = {number: signal.signal(number, signal.SIG_IGN) for number in stops}
    try:
        uvicorn.Server(config).run([listener])
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False
