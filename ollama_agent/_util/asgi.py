"""Run an ASGI app, and stop its work when the client goes away. It needs the extra `serve`."""

import asyncio
import logging
import re
import signal
import socket
from collections.abc import Awaitable
from typing import Any, TypeVar

import uvicorn
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive

from ..errors import SetupError
from . import jsonio
from .text import printable

T = TypeVar("T")

log = logging.getLogger("uvicorn.error")


class JsonResponse(Response):
    """Unlike Starlette's, it can hold a number such as 1e999, as "Infinity"."""

    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return jsonio.compact(content).encode()


class Refused(Exception):
    """Ends a request with this status and a JSON error."""

    def __init__(self, status: int, message: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.response = JsonResponse({"error": message}, status, headers)


def bound(address: str, port: int) -> socket.socket:
    """Return a socket that listens at this address, or raise an error that says why it cannot."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        listener = socket.create_server((address, port), family=family, backlog=512)
    except OSError as error:
        cause = (error.strerror or "").partition(" (")[0]
        raise SetupError(
            f"Cannot listen on {address}:{port}: {cause}. Use --port or --bind."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url(listener: socket.socket) -> str:
    """Return the URL at which a listening socket is reached."""
    address, port = listener.getsockname()[:2]
    return f"http://{f'[{address}]' if ':' in address else address}:{port}"


def host_name(host: str) -> str:
    """Return a `Host` header without its port."""
    return re.sub(r":\d*$", "", host).strip("[]")


class _PrintableFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


def log_to_stderr() -> None:
    """Show warnings and tools' tracebacks, unless the agent's own code has set up logging."""
    handler = logging.StreamHandler()
    handler.setFormatter(_PrintableFormatter("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(handlers=[handler])


def run(app: ASGIApp, listener: socket.socket, is_proxied: bool = False) -> None:
    """Serve until Ctrl-C, SIGTERM or a hang-up. Then return, so that the caller can finish up."""
    config = uvicorn.Config(
        app,
        log_level="warning",
        lifespan="off",
        ws="none",
        server_header=False,
        proxy_headers=is_proxied,
        timeout_graceful_shutdown=2,
    )
    server = uvicorn.Server(config)
    # The handlers stay, so that a second signal cannot interrupt the caller's last writes.
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK"):
        number = getattr(signal, name, None)  # Windows has SIGBREAK in place of SIGHUP.
        if number and signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup.
            signal.signal(number, server.handle_exit)
    server.run([listener])


async def read_body(request: Request, limit: int) -> bytes:
    """Read a request's body, and refuse it as soon as it is over `limit` bytes."""
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > limit:
            raise Refused(413, f"The request is larger than {limit:,} bytes. Send less.")
    return bytes(body)


async def while_connected(receive: Receive, work: Awaitable[T]) -> T | None:
    """Await `work`, or cancel it if the client leaves. The request's body must have been read."""

    async def disconnection() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working = asyncio.ensure_future(work)
    tasks: list[asyncio.Future[Any]] = [working, asyncio.ensure_future(disconnection())]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    return None if working.cancelled() else working.result()
