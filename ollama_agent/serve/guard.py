"""Decide who may reach our servers, and how often."""

import hmac
import math
import re
import time
from collections import OrderedDict, deque
from typing import NamedTuple

from starlette.datastructures import Headers
from starlette.requests import Request

from ..errors import DefinitionError
from ..wire.host import is_loopback
from .listen import Refused, host_name

_UNITS = {"second": 1, "minute": 60, "hour": 3600, "day": 86400}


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
            and not is_loopback(host_name(host))
            and host_name(host) != host_name(public.partition("://")[2] or "localhost")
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

    def is_from_this_machine(self, request: Request) -> bool:
        """Whether the caller may know of, and talk to, the Ollama behind us."""
        is_relayed = any(name in request.headers for name in ("forwarded", "x-forwarded-for"))
        return self.is_local and not (self.origin or is_relayed)

    def check_rate(self, request: Request) -> None:
        if self.rate:
            self.rate.spend(request.client.host if request.client else "")
