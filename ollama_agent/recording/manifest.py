"""What `manifest.json` holds beside the numbered requests and responses."""

from dataclasses import dataclass, field
from typing import Any, Literal

from .._util import jsonio
from ..quirks.probe import Facts
from ..results import Call, Json, Status

FORMAT = 1
Outcome = Literal["ok", "failed", "incomplete"]


@dataclass
class Failure:
    type: str
    message: str
    transient: bool = False


INTERRUPTED = Failure("Interrupted", "The caller stopped reading this reply.")


@dataclass
class CallRecord:
    index: int
    name: str
    arguments: Json
    status: Status
    content: str
    """The whole result as text, which no reformatting of the manifest can alter."""
    is_json: bool = False
    recovered: bool = False
    refused: bool = False
    """The loop turned it down, which replay decides afresh."""

    @property
    def output(self) -> Any:
        return jsonio.decode(self.content) if self.is_json else self.content

    def as_call(self, id: str = "") -> Call:
        return Call(self.name, self.arguments, self.status, self.output, id, self.recovered)


@dataclass
class RunRecord:
    question: Json
    history: list[Json] = field(default_factory=list)
    tool_choice: str = "auto"
    format: str = ""
    """JSON for the form that the answer had to take."""
    facts: Facts = field(default_factory=Facts)
    remote_tools: str = ""
    """JSON for the tools that came from a server, so that replay needs no connection to it."""
    outcome: Outcome = "incomplete"
    error: Failure | None = None

    def remote_specs(self) -> list[Json]:
        keys = ("server", "name", "description", "parameters", "writes")
        return [
            {key: spec[key] for key in keys} for spec in jsonio.decode(self.remote_tools or "[]")
        ]


@dataclass
class Entry:
    """About one numbered pair."""

    run: int | None = None
    status: int | None = None
    """None until the exchange has ended, and 0 if no response came."""
    seconds: float | None = None
    notes: list[str] = field(default_factory=list)
    fault: str = ""
    """Why the response, as it came, is not a complete reply."""
    broke: Failure | None = None
    """What ended the exchange early."""
    window: int | None = None
    aside: bool = False
    """Sent by a tool or a test's teardown, so replay allows it and does not require it."""
    inherited: bool = False
    """Never sent: the response is that of the fixture which this one was forked from."""
    calls: list[CallRecord] = field(default_factory=list)

    @property
    def outcome(self) -> Outcome:
        if self.status is None or self.broke == INTERRUPTED:
            return "incomplete"
        return "failed" if self.fault or self.broke else "ok"


@dataclass
class Lookup:
    """A question about the server that a client asked through the proxy."""

    path: str
    request: Any
    response: Any


@dataclass
class Manifest:
    format: int = FORMAT
    outcome: Outcome = "incomplete"
    runs: list[RunRecord] = field(default_factory=list)
    exchanges: list[Entry] = field(default_factory=list)
    lookups: list[Lookup] = field(default_factory=list)
