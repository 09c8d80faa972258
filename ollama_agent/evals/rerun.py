"""Send recorded requests to a live model, and see whether it makes the same calls."""

import statistics
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from .._util.text import plural
from ..client import Client
from ..errors import AgentError, DefinitionError, LogprobsRefused
from ..quirks import recovery
from ..quirks.template import offered_tools, unpacked
from ..recording.store import Exchange, Fixture
from ..results import Call, Json
from ..tools.calls import PendingCall, validate
from ..tools.tool import Tool
from ..wire.messages import tool_names
from ..wire.reply import Reply
from . import scoring, tables
from .cases import ExpectedCall
from .trial import ends_evaluation


class Rerun(NamedTuple):
    fixture: str
    step: int
    model: str
    agrees: bool
    recorded: list[Json]
    calls: list[Json]
    invalid: int = 0
    error: str | None = None
    seconds: float = 0.0
    tokens: int = 0
    generating_seconds: float = 0.0


def comparable(fixtures: Sequence[Fixture]) -> list[tuple[Fixture, Exchange]]:
    """The `/api/chat` steps that hold a complete reply."""
    for fixture in fixtures:
        fixture.check_has_chat()
        if others := sum(not exchange.is_chat for exchange in fixture.exchanges):
            warnings.warn(
                f"Skipping {plural(others, 'step')} of {fixture.path} not sent to /api/chat.",
                stacklevel=2,
            )
    return [
        (fixture, exchange)
        for fixture in fixtures
        for exchange in fixture.exchanges
        if exchange.is_chat and exchange.is_complete
    ]


def trial(client: Client, fixture: Fixture, exchange: Exchange, model: str) -> Rerun:
    request = exchange.request()
    recorded, _ = _calls(exchange.reply(), request)
    failed = Rerun(str(fixture.path), exchange.number, model, False, recorded, [])
    started = time.monotonic()
    try:
        reply = _send(client, request | {"model": model, "stream": False})
    except AgentError as error:
        if ends_evaluation(error):
            raise
        return failed._replace(error=str(error))
    calls, invalid = _calls(reply, request)
    error_text = None
    if reply.is_cut_off:
        error_text = "The reply was cut off."
    elif not _is_usable(reply, request) and _is_usable(exchange.reply(), request):
        error_text = "The reply holds neither a readable call nor an answer."
    expected = [ExpectedCall.model_construct(**call) for call in recorded]
    is_same = scoring.calls_match(expected, [Call(**call) for call in calls])
    return failed._replace(
        agrees=is_same and not error_text,
        calls=calls,
        invalid=invalid,
        error=error_text,
        seconds=time.monotonic() - started,
        tokens=reply.usage.output_tokens,
        generating_seconds=reply.metric("eval_duration") / 1e9,
    )


def summary(model: str, trials: Sequence[Rerun]) -> Json:
    generating = sum(each.generating_seconds for each in trials)
    latencies = [each.seconds for each in trials if each.seconds]
    keys = ("fixture", "step", "recorded", "calls", "error")
    return {
        "model": model,
        "requests": len(trials),
        "agreed": sum(each.agrees for each in trials),
        "invalid_calls": sum(each.invalid for each in trials),
        "tokens_per_second": sum(each.tokens for each in trials) / generating
        if generating
        else None,
        "median_seconds": statistics.median(latencies) if latencies else None,
        "differences": [{key: getattr(t, key) for key in keys} for t in trials if not t.agrees],
    }


def as_text(summaries: Sequence[Json]) -> str:
    lines = []
    rows = [("model", "agreement", "invalid calls", "tokens/s", "median latency")]
    for each in summaries:
        for difference in each["differences"]:
            lines += [
                f"{each['model']}: {difference['fixture']} step {difference['step']}",
                f"  - {tables.calls_text(difference['recorded'])}",
                f"  + {difference['error'] or tables.calls_text(difference['calls'])}\n",
            ]
        speed, latency = each["tokens_per_second"], each["median_seconds"]
        measured = f"{speed:.1f}" if speed else "-", f"{latency:.1f} s" if latency else "-"
        agreement = tables.share((each["agreed"], each["requests"]))
        rows.append((each["model"], agreement, each["invalid_calls"], *measured))
    return "\n".join([*lines, tables.table(rows)])


def _send(client: Client, payload: Json) -> Reply:
    with warnings.catch_warnings(action="ignore"):  # Another client's fields are not our user's.
        try:
            return client.stream(payload).finish()
        except LogprobsRefused:
            if not payload.pop("logprobs", None):
                raise
            return client.stream(payload).finish()


def _is_usable(reply: Reply, request: Json) -> bool:
    parsed = recovery.parse(reply, offered_tools(request))
    return bool(parsed.proposals or (parsed.text.strip() and not parsed.is_malformed))


def _calls(reply: Reply, request: Json) -> tuple[list[Json], int]:
    """The calls as they would run, and how many would not."""
    toolbox = {tool.name: tool for tool in _tools(request)}
    proposals = recovery.parse(reply, offered_tools(request)).proposals
    checked = [validate(0, call, toolbox, flaw) for call, flaw in proposals]
    made = [
        c.call if isinstance(c, PendingCall) else p.call
        for c, p in zip(checked, proposals, strict=True)
    ]
    calls = [{"name": call.name, "arguments": call.arguments} for call in made]
    return calls, sum(not isinstance(each, PendingCall) for each in checked)


def _tools(request: Json) -> Iterator[Tool[..., Any]]:
    for definition in request["tools"] if tool_names(request) else ():
        for name in tool_names({"tools": [definition]}):
            # A tool whose schema is absent or unusable accepts anything, rather than nothing.
            parameters = unpacked(definition["function"]).get("parameters")
            for schema in filter(None, (parameters, {"additionalProperties": True})):
                with suppress(DefinitionError):
                    yield Tool.from_schema(
                        {"name": name, "parameters": schema}, dict, description=name
                    )
                    break
