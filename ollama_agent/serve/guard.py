"""What the service accepts: who may reach it, how often, and with what bodies."""

import hmac
import math
import re
import time
from collections import OrderedDict, deque
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator
from starlette.datastructures import Headers
from starlette.requests import Request

from .._util import jsonio
from .._util.asgi import Refused, host_name, read_body
from .._util.text import first_problem, plural
from ..errors import DefinitionError
from ..results import Json
from ..statuses import Status
from ..wire.host import is_loopback
from ..wire.messages import InnerWrite

_UNITS = {"second": 1, "minute": 60, "hour": 3600, "day": 86400}

MAX_BODY = 1024 * 1024
MAX_MESSAGE = 32_000

TurnId = Annotated[str, Field(pattern=r"^[\w-]{16,64}$")]


class RateLimit:
    """Allows each client `count` requests in any period of `seconds`."""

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
            unit, size = next(each for each in reversed(_UNITS.items()) if wait >= 2 * each[1] - 1)
            message = f"Too many requests. Try again in {plural(math.ceil(wait / size), unit)}."
            raise Refused(429, message, {"Retry-After": str(wait)})
        times.append(now)
        self._recent.move_to_end(client)


class Policy(NamedTuple):
    """Who may reach a server, and how often."""

    is_local: bool = True
    token: str | None = None
    origin: str | None = None
    rate: RateLimit | None = None

    def check_place(self, headers: Headers) -> None:
        """Keep out other sites' pages, including those that point their own name at us."""
        host = headers.get("host", "").lower()
        public = (self.origin or "").rstrip("/").lower()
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


class Body(BaseModel):
    """A JSON object. Values are never converted, and unknown keys are left out."""

    model_config = ConfigDict(strict=True)

    @classmethod
    async def of(cls, request: Request, limit: int = MAX_BODY) -> Self:
        """Read and check a request's body, or refuse the request."""
        try:
            return cls.model_validate(jsonio.decode(await read_body(request, limit)))
        except ValidationError as error:
            where, problem = first_problem(error)
            if (first := error.errors()[0])["type"] == "string_too_long":
                sizes = f"{len(first['input']):,} characters, and the limit is {MAX_MESSAGE:,}"
                raise Refused(413, f"The message has {sizes}. Shorten it.") from None
            if where:
                raise Refused(400, f'Correct "{where}": {problem}.') from None
        except ValueError:
            pass
        raise Refused(400, "The request must be a JSON object.")


class PastMessage(Body):
    """A message of a caller's history. Unknown keys go: Ollama would read `Role` as `role`."""

    role: Literal["system", "user", "assistant", "tool"]
    content: str | None = None
    tool_calls: list[Json] | None = None
    thinking: str | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None
    status: str | None = None
    key: str | None = None
    unknown_writes: list[InnerWrite] | None = None
    made_writes: list[InnerWrite] | None = None


class AgentChoice(Body):
    """Names one of the served agents, by default the first."""

    agent: str | None = None


class Question(AgentChoice):
    """A message for an agent."""

    message: str = Field(max_length=MAX_MESSAGE)
    history: list[PastMessage] | None = None
    ask: bool | None = None
    turn: TurnId | None = None

    @field_validator("history", mode="before")
    @classmethod
    def _from_text(cls, given: Any) -> Any:
        return jsonio.decode(given) if isinstance(given, str) else given

    def messages(self) -> list[Json]:
        """Return the history, without system messages: a caller may not write those."""
        return [m.model_dump(exclude_unset=True) for m in self.history or () if m.role != "system"]


class SeenCall(Body):
    """What an event said of a call. `inside` has the ids of the calls around it."""

    id: str
    name: str
    arguments: Json
    status: Status
    result: str
    inside: list[str]
    is_write: bool
    is_agent: bool
    is_asked: bool


class LostTurn(Question):
    """A turn that the service does not know, with the `seen` of each of its events."""

    seen: list[SeenCall]
    is_unapproved: bool = False

    @field_validator("seen", mode="before")
    @classmethod
    def _from_texts(cls, given: Any) -> Any:
        return [jsonio.decode(str(each)) for each in given] if isinstance(given, list) else given


class RecordingChoice(Body):
    """Names a shipped recording."""

    recording: str
    turn: TurnId | None = None


class Verdict(Body):
    """A person's answer to an `approval` event."""

    id: str
    approve: bool


class TurnChoice(Body):
    """Names a turn."""

    turn: TurnId


class EditedRequest(Body):
    """The text of a request, and the recorded step that it was made from."""

    name: str
    step: int
    request: str
