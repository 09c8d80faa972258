"""What `manifest.json` holds beside the numbered requests and responses."""

import re
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from .._util import jsonio
from ..formats.endpoints import CHAT, PATHS
from ..quirks.model import ModelInfo
from ..results import Call, Json
from ..run_settings import RunSettings, settings_in
from ..statuses import Status
from ..tools.calls import MAX_RESULT, Outcome, shortened
from .rules import Rule

FORMAT = 2
Ending = Literal["ok", "failed", "incomplete"]


class Record(BaseModel):
    """A part of a manifest."""

    model_config = ConfigDict(defer_build=True)

    def as_json(self) -> Json:
        """Return the fields, less the empty ones, which reading fills in."""
        return self.model_dump(exclude_defaults=True)


class Failure(Record):
    """The error that ended a request or a run."""

    type: str
    message: str
    transient: bool = False

    @property
    def is_interruption(self) -> bool:
        return self.type == "Interrupted"


class CallRecord(Record):
    """What became of one call."""

    index: int
    name: str
    arguments: Json
    status: Status
    content: str
    """The whole result as text, which no reformatting of the manifest can alter."""
    is_json: bool = False
    images: list[str] = []
    """Those in the result, in base64."""
    is_note: bool = False
    """`content` is our own words, in place of the tool's result."""
    recovered: bool = False
    refused: bool = False
    """The loop turned it down, which replay decides afresh."""
    writes: bool | None = None
    """Whether the tool was a write, if that is known."""
    approved: bool = False
    """A `pending` write has its approval, and waits only for an earlier one."""
    key: str = ""
    """A write's idempotency key, if its message has one."""
    repeat: bool = False
    """The run had made this write already, and its tool does not allow that twice."""
    limit: int = MAX_RESULT
    """How much of `content` the model got."""
    cut: str = ""
    """What the model got, if `limit` does not say: a secret's value moves the place of a cut."""

    @property
    def sent(self) -> str:
        """The result as the model got it."""
        return self.cut or shortened(self.content, self.limit)

    @property
    def output(self) -> Any:
        return jsonio.decode(self.content) if self.is_json else self.content

    @property
    def outcome(self) -> Outcome:
        return Outcome(self.status, self.output, None, tuple(self.images), self.is_note)

    def as_call(self, id: str = "") -> Call:
        return Call(self.name, self.arguments, self.status, self.output, id, self.recovered)

    @model_validator(mode="after")
    def _has_output(self) -> Self:
        self.as_call()
        return self


class RemoteTool(Record):
    """A tool whose schema came from a server, as it was listed then."""

    server: str
    name: str
    description: str
    parameters: Json
    writes: bool
    repeatable: bool = False


class RunRecord(Record):
    """One call of `run` or `resume`. A new key of `RunSettings` is kept as an extra field."""

    model_config = ConfigDict(extra="allow")

    question: Json
    history: list[Json] = []
    history_from: tuple[int, int] | None = None
    """An earlier run and a count N: the first N of that run's `messages` come before `history`."""
    in_tool: bool = False
    """A tool of another run started it."""
    tool_choice: str = "auto"
    format: str = ""
    """JSON for the form that the answer had to take."""
    options: Json = {}
    """Those given for this run only."""
    settings: Json = {}
    """The agent's settings that steer the loop. Only a run that has them has `reading`s."""
    wording: int = 1
    """The edition of the words that the loop wrote to the model. See `calling.WORDING`."""
    model_info: ModelInfo = ModelInfo()
    remote_tools: str = ""
    """JSON for the tools that came from a server, so that replay needs no connection to it."""
    outcome: Ending = "incomplete"
    error: Failure | None = None
    messages: list[tuple[int, int] | Json] = []
    """The conversation as the run left it. A pair is a slice of its last request's messages."""
    paused: str = ""
    """The id of the pause that this run ended in."""
    resumes: str = ""
    """The id of the pause that this run went on from."""
    decisions: dict[str, bool | str] = {}
    """What it was resumed with. A string is the reason for a denial."""
    calls: list[CallRecord] = []
    """The calls that it finished on resuming, before its first request."""

    @property
    def run_settings(self) -> RunSettings:
        """The settings that were given for this run alone."""
        return settings_in(dict(self))

    def remote_specs(self) -> list[Json]:
        """Return the tools that came from a server, as `RemoteTool`s in JSON."""
        specs = jsonio.decode(self.remote_tools or "[]")
        return [RemoteTool.model_validate(spec).model_dump() for spec in specs]

    @model_validator(mode="after")
    def _has_its_tools(self) -> Self:
        self.remote_specs()
        return self


class ReadCall(Record):
    """A call as the loop read it from a reply, before it was validated."""

    name: str
    arguments: Any
    id: str
    recovered: bool = False


class Reading(Record):
    """How the loop read a reply. A field is None where the server's own reading stood."""

    kind: Literal["calls", "text", "malformed", "declined"]
    text: str | None = None
    thinking: str | None = None
    calls: list[ReadCall] | None = None


class Entry(Record):
    """What the manifest says of one numbered pair."""

    path: str = CHAT
    """The endpoint that the request went to."""
    run: int | None = None
    status: int | None = None
    """None until the exchange has ended, and 0 if no response came."""
    seconds: float | None = None
    notes: list[str] = []
    fault: str = ""
    """Why the response, as it came, is not a complete reply."""
    error: Failure | None = None
    """What ended the exchange early."""
    window: int | None = None
    nested: bool = False
    """Sent by a tool or a test's teardown, so replay allows it and does not require it."""
    called_by: tuple[int, int, int] | None = None
    """The run, step and index of the call that sent it. Step 0 is the one where that run paused."""
    by_client: bool = False
    """Our `Client` sent it to another endpoint than `/api/chat`, so replay requires it too."""
    inherited: bool = False
    """Never sent: the response is that of the fixture which this one was forked from."""
    reading: Reading | None = None
    calls: list[CallRecord] = []

    @field_validator("path")
    @classmethod
    def _is_known(cls, path: str) -> str:
        if path not in PATHS:
            raise ValueError(f"{path!r} is not an endpoint that this release knows")
        return path

    @property
    def outcome(self) -> Ending:
        if self.status is None or (self.error and self.error.is_interruption):
            return "incomplete"
        return "failed" if self.fault or self.error else "ok"


class Lookup(Record):
    """A question about the server that a client asked through the proxy."""

    path: str
    request: Any
    response: Any


class Hidden(Record):
    """A file that has a marker in place of a secret's value."""

    name: str
    file: str
    marker: str = ""
    """Release 0.3.0 stored none: there, `${name}` stands for the value in every file."""


class Substitute(Record):
    """What a name stood for in this recording."""

    name: str
    value: str = Field(min_length=1)


class Ignored(Record):
    """A path, or else a pattern, that the recording's test lets differ."""

    path: str = ""
    pattern: str = ""
    flags: int = re.UNICODE.value

    @classmethod
    def of(cls, rule: Rule) -> Self:
        if isinstance(rule, str):
            return cls(path=rule)
        return cls(pattern=rule.pattern, flags=rule.flags)

    @property
    def rule(self) -> Rule:
        return re.compile(self.pattern, self.flags & ~re.DEBUG) if self.pattern else self.path

    @model_validator(mode="after")
    def _compiles(self) -> Self:
        try:
            _ = self.rule
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"it is not a regular expression: {error}") from None
        return self


class Manifest(Record):
    """All that a fixture holds beside the bodies of its requests and responses."""

    format: int = Field(strict=True, ge=1)
    outcome: Ending = "incomplete"
    runs: list[RunRecord] = []
    exchanges: list[Entry] = []
    lookups: list[Lookup] = []
    secrets: list[Hidden] = []
    substitutes: list[Substitute] = []
    ignore: list[Ignored] = []
    given: list[int] | None = None
    """In an evaluation, the positions of the calls whose results the case gave."""

    def as_json(self) -> Json:
        return {"format": self.format, "outcome": self.outcome} | super().as_json()


def apply(manifest: Json, kind: str, index: int, fields: Json) -> None:
    """Apply a journal's line: add or update a run, an exchange or a look-up, or set one call."""
    if kind in ("calls", "run calls"):
        owner = manifest["exchanges" if kind == "calls" else "runs"][index]
        others = [call for call in owner.get("calls", []) if call["index"] != fields["index"]]
        owner["calls"] = sorted([*others, fields], key=lambda call: call["index"])
    else:
        items = manifest.setdefault(kind, [])
        items[index : index + 1] = [(items[index] if index < len(items) else {}) | fields]
