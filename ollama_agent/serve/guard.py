"""Decide who may reach our servers, and how often."""

import fnmatch
import hmac
import ipaddress
import math
import os
import re
import socket
import time
from collections import OrderedDict, deque
from typing import NamedTuple

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Receive, Scope, Send

from ..errors import DefinitionError
from ..wire.host import is_loopback
from .listen import Refused

_UNITS = {"second": 1, "minute": 60, "hour": 3600, "day": 86400}
_LOCAL_ORIGIN = re.compile(
    r"https?://(localhost|127\.0\.0\.1|0\.0\.0\.0)(:\d+)?|(app|file|tauri|vscode-webview|vscode-file)://.*"
)


class RateLimit:
    def __init__(self, count: int, seconds: float) -> None:
        self._count = count
        self._seconds = seconds
        self._recent: OrderedDict[str, deque[float]] = OrderedDict()

    @staticmethod
    def parse(text: str) -> "RateLimit | None":
        if text == "none":
            return None
        match = re.fullmatch(rf"([1-9][0-9]*)/({'|'.join(_UNITS)})", text)
        if not match:
            raise DefinitionError(f"Write the rate limit like 30/hour, by the {', '.join(_UNITS)}.")
        return RateLimit(int(match[1]), _UNITS[match[2]])

    def spend(self, client: str) -> None:
        now = time.monotonic()
        # Clients stand in order of their last request, so the idle ones are at the front.
        while self._recent and next(iter(self._recent.values()))[-1] <= now - self._seconds:
            self._recent.popitem(last=False)
        times = self._recent.setdefault(client, deque(maxlen=self._count))
        if len(times) == self._count and (wait := math.ceil(times[0] + self._seconds - now)) > 0:
            raise Refused(
                429, f"Too many requests. Try again in {wait} s.", {"Retry-After": str(wait)}
            )
        times.append(now)
        self._recent.move_to_end(client)


class Policy(NamedTuple):
    is_local: bool = True
    token: str | None = None
    origin: str | None = None
    rate: RateLimit | None = None

    def check_place(self, headers: Headers) -> None:
        """Keep out other sites' pages, including those that point their own name at us."""
        host, public = headers.get("host", "").lower(), (self.origin or "").rstrip("/").lower()
        if (
            self.is_local
            and not is_loopback(_name(host))
            and _name(host) != _name(public.partition("://")[2] or "localhost")
        ):
            raise Refused(403, "This Host is not allowed. Behind a reverse proxy, set --origin.")
        origin = headers.get("origin")
        if origin is not None and origin.lower() not in (
            f"http://{host}",
            f"https://{host}",
            public or None,
        ):
            raise Refused(403, "This Origin is not allowed. Behind a reverse proxy, set --origin.")

    def check_token(self, headers: Headers) -> None:
        given = headers.get("authorization", "").encode("latin-1")
        if self.token and not hmac.compare_digest(given, f"Bearer {self.token}".encode()):
            message = "Send the token as `Authorization: Bearer TOKEN`."
            raise Refused(401, message, {"WWW-Authenticate": "Bearer"})

    def check_rate(self, request: Request) -> None:
        if self.rate:
            self.rate.spend(request.client.host if request.client else "")


def like_ollama(app: ASGIApp, is_local: bool) -> ASGIApp:
    """Ollama's own rules for Host and Origin, which it cannot apply from behind a proxy."""
    extra_origins = [origin.strip() for origin in os.environ.get("OLLAMA_ORIGINS", "").split(",")]

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        host, origin = headers.get("host", ""), headers.get("origin")
        try:
            if is_local and not _is_nearby(_name(host.lower())):
                raise Refused(403, "This Host is not allowed.")
            is_own = not origin or origin == f"http://{host}" or _LOCAL_ORIGIN.fullmatch(origin)
            if not (is_own or any(fnmatch.fnmatchcase(origin or "", o) for o in extra_origins)):
                raise Refused(403, "This Origin is not allowed. List it in OLLAMA_ORIGINS.")
            await app(scope, receive, send)
        except Refused as refused:
            await refused.response(scope, receive, send)
        except ClientDisconnect:
            pass

    return guarded


def _name(host: str) -> str:
    return re.sub(r":\d*$", "", host).strip("[]")


def _is_nearby(name: str) -> bool:
    try:
        return ipaddress.ip_address(name).is_private
    except ValueError:
        is_own = name in ("", "localhost", socket.gethostname().lower())
        return is_own or name.endswith((".localhost", ".local", ".internal"))
