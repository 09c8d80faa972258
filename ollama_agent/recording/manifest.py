"""What `manifest.json` holds beside the numbered requests and responses."""

from typing import Any, Literal, Self

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, model_validator

from .._util import jsonio
from ..quirks.model_info import ModelInfo
from ..results import Call, Json, Status
from .endpoints import CHAT, PATHS

FORMAT = 2
Outcome = Literal["ok", "failed", "incomplete"]


def _renamed(name: str, in_format_1: str) -> AliasChoices:
    return AliasChoices(name, in_format_1)


class Record(BaseModel):
    model_config = ConfigDict(defer_build=True)

    def as_json(self, *only: str) -> Json:
        """Without the empty fields, which reading fills in. Those named in `only` are all kept."""
        return self.model_dump(include=set(only) or None, exclude_defaults=not only)


class Failure(Record):
    type: str
    message: str
    transient: bool = False

    @property
    def is_interruption(self) -> bool:
        return self.type == "Interrupted"


class CallRecord(Record):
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
    writes: bool | None = None
    """Whether the tool was a write. Format 1 does not say."""
    approved: bool = False
    """A `pending` write has its approval, and waits only for an earlier one."""

    @property
    def output(self) -> Any:
        return jsonio.decode(self.content) if self.is_json else self.content

    def as_call(self, id: str = "") -> Call:
        return Call(self.name, self.arguments, self.status, self.output, id, self.recovered)

    @model_validator(mode="after")
    def _has_output(self) -> Self:
        self.as_call()
        return self


class RemoteTool(Record):
    server: str
    name: str
    description: str
    parameters: Json
    writes: bool


class RunRecord(Record):
    question: Json
    history: list[Json] = []
    history_from: tuple[int, int] | None = None
    """An earlier run and a count: so many of its last `messages` come before `history`."""
    tool_choice: str = "auto"
    format: str = ""
    """JSON for the form that the answer had to take."""
    model_info: ModelInfo = Field(
        default=ModelInfo(), validation_alias=_renamed("model_info", "facts")
    )
    remote_tools: str = ""
    """JSON for the tools that came from a server, so that replay needs no connection to it."""
    outcome: Outcome = "incomplete"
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

    def remote_specs(self) -> list[Json]:
        specs = jsonio.decode(self.remote_tools or "[]")
        return [RemoteTool.model_validate(spec).model_dump() for spec in specs]


class Entry(Record):
    """About one numbered pair."""

    path: str = CHAT
    """The endpoint that the request went to."""
    run: int | None = None
    status: int | None = None
    """None until the exchange has ended, and 0 if no response came."""
    seconds: float | None = None
    notes: list[str] = []
    fault: str = ""
    """Why the response, as it came, is not a complete reply."""
    error: Failure | None = Field(default=None, validation_alias=_renamed("error", "broke"))
    """What ended the exchange early."""
    window: int | None = None
    nested: bool = Field(default=False, validation_alias=_renamed("nested", "aside"))
    """Sent by a tool or a test's teardown, so replay allows it and does not require it."""
    inherited: bool = False
    """Never sent: the response is that of the fixture which this one was forked from."""
    calls: list[CallRecord] = []

    @property
    def outcome(self) -> Outcome:
        if self.status is None or (self.error and self.error.is_interruption):
            return "incomplete"
        return "failed" if self.fault or self.error else "ok"


class Lookup(Record):
    """A question about the server that a client asked through the proxy."""

    path: str
    request: Any
    response: Any


class Manifest(Record):
    format: int = Field(strict=True, ge=1)
    outcome: Outcome = "incomplete"
    runs: list[RunRecord] = []
    exchanges: list[Entry] = []
    lookups: list[Lookup] = []

    @property
    def calls(self) -> list[CallRecord]:
        owners: list[RunRecord | Entry] = [*self.runs, *self.exchanges]
        return [call for owner in owners for call in owner.calls]

    @property
    def unfinished_writes(self) -> list[CallRecord]:
        """The writes that may have been applied by a run that never reached its end."""
        return [call for call in self.calls if call.status == "unknown" and self.outcome != "ok"]

    def as_json(self, *only: str) -> Json:
        return {"format": self.format, "outcome": self.outcome} | super().as_json(*only)

    @model_validator(mode="after")
    def _has_its_runs(self) -> Self:
        for entry in self.exchanges:
            if entry.path not in PATHS:
                raise ValueError(f"{entry.path!r} is not an endpoint that this release knows")
            if entry.run is not None and not 0 <= entry.run < len(self.runs):
                raise ValueError(f"there is no run {entry.run}")
        for at, run in enumerate(self.runs):
            if run.history_from and not 0 <= run.history_from[0] < at:
                raise ValueError(f"no run {run.history_from[0]} comes before run {at}")
            run.remote_specs()
        return self
