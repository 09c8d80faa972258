"""What a rule reads, and what it gives."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from .._util import jsonio
from .._util.text import one_line
from ..formats import endpoints
from ..results import Json
from ..wire.messages import messages_of, objects
from ..wire.reply import Reply

_CONVERSATIONS = (endpoints.CHAT, "/v1/chat/completions", "/v1/responses", "/v1/messages")

_WRITING = (*_CONVERSATIONS, "/api/generate", "/v1/completions")
"""The endpoints whose replies the rules can judge: those in which a model writes text."""


class Finding(NamedTuple):
    """One mistake. Its texts quote names from the exchange, and never a value."""

    rule: str
    problem: str
    """What is wrong, and what that does."""
    fix: str
    """What to write instead."""
    subject: str = ""
    """Tells two findings of one rule apart. Its place is no part of this, so a repeat is known."""
    is_refused: bool = False
    """The server answers such a request with an error, and not in silence."""

    @property
    def key(self) -> tuple[str, str]:
        """What two findings share if they are the same mistake."""
        return self.rule, self.subject

    @property
    def text(self) -> str:
        """The problem and the fix, as one printable line."""
        if self.problem.endswith("."):
            return one_line(f"{self.problem} {self.fix}", 1000)
        return one_line(f"{self.problem}: {self.fix[0].lower()}{self.fix[1:]}", 1000)

    def as_json(self) -> Json:
        """Return the finding as `--json` prints it."""
        return {"rule": self.rule, "problem": self.problem, "fix": self.fix, "text": self.text}


class CutResult(NamedTuple):
    """A result of which an agent of ours gave the model only a part."""

    tool: str
    length: int
    limit: int


class Exchange:
    """A request to any endpoint that runs a model, with its reply if it has had one.

    `is_ours` says that an agent of ours sent it, whose loop deals with the reply by itself.
    """

    def __init__(
        self,
        path: str,
        payload: Json,
        reply: Reply | None = None,
        is_ours: bool = False,
        cut_results: Sequence[CutResult] = (),
    ) -> None:
        self.path = path
        self.payload = payload
        is_generated = path in _WRITING and not payload.get("_debug_render_only")
        self.reply = reply if is_generated else None
        self.is_ours = is_ours
        self.cut_results = cut_results

    @cached_property
    def request(self) -> Json:
        """The request in the shape of `/api/chat`."""
        return endpoints.as_chat_request(self.path, self.payload)

    @cached_property
    def messages(self) -> list[Json]:
        """The conversation, if the endpoint takes one."""
        return messages_of(self.request) if self.path in _CONVERSATIONS else []

    @cached_property
    def tools(self) -> dict[str, Json]:
        """The definition of each tool that reaches the model, by its name."""
        entries = (folded(entry) for entry in objects(self.request.get("tools")))
        functions = (folded(entry.get("function")) for entry in entries)
        return {each["name"]: each for each in functions if isinstance(each.get("name"), str)}

    @property
    def options(self) -> Json:
        """The model's options, whichever endpoint they came through."""
        return jsonio.fields(self.request.get("options"))

    @property
    def is_openai(self) -> bool:
        """Whether it went to an endpoint under `/v1`, which imitates another service."""
        return self.path.startswith("/v1/")

    @property
    def answer(self) -> Reply | None:
        """The reply, if the model has written one to its end."""
        return self.reply if self.reply and not self.reply.fault() else None


def folded(value: Any) -> Json:
    """Return an object with its keys in lower case. Ollama reads a struct's keys in any case."""
    if not isinstance(value, Mapping):
        return {}
    return {str(key).lower(): item for key, item in value.items()}


def quoted(name: object) -> str:
    """Return a name from an exchange, short and printable, in quotes."""
    return f"'{one_line(str(name), 60)}'"
