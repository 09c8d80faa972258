"""Send recorded requests to a live model, and see whether it makes the same calls."""

import statistics
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, cast

from .._util.secrets import Secrets
from .._util.text import plural
from ..calling.modes import offered_tools, read_recorded
from ..calling.protocol import ParsedReply
from ..client import Client
from ..errors import AgentError, DefinitionError, LogprobsRefused
from ..recording.fixture import Fixture, Step
from ..results import Call, Json
from ..tools.tool import Tool
from ..wire.reply import Reply
from .cases import Case, ExpectedCall
from .report import ModelScore, Trial, calls_text, share_text, table
from .trial import ends_evaluation, judge


class Rerun(Trial):
    """The trial of one step. `seconds` is the wait for its reply, and `tokens` those generated."""

    step: int = 0
    invalid: int = 0
    generating_seconds: float = 0.0


def plan(fixtures: Sequence[Fixture], models: Sequence[str]) -> dict[str, list[Step]]:
    """Return each model's steps. With no `models`, each step goes to the one that it names."""
    for fixture in fixtures:
        fixture.check_has_chat()
        if others := sum(not step.is_chat for step in fixture.steps):
            message = f"Skipping {plural(others, 'step')} of {fixture.path} not sent to /api/chat."
            warnings.warn(message, stacklevel=2)
    steps = [step for each in fixtures for step in each.steps if step.is_chat and step.is_complete]
    if not steps:
        raise DefinitionError(
            "These fixtures hold no complete reply to compare with. Record them again."
        )
    if models:
        return dict.fromkeys(models, steps)
    by_model: dict[str, list[Step]] = {}
    for step in steps:
        by_model.setdefault(str(step.request().get("model")), []).append(step)
    return by_model


def attempt(client: Client, model: str, step: Step, number: int) -> Trial:
    """Send a step's request to `model`, and judge the reply against the recorded one."""
    request = step.request()
    started = time.monotonic()
    try:
        reply = _send(client, request | {"model": model, "stream": False})
    except AgentError as failure:
        if ends_evaluation(failure):
            raise
        return _judged(step, _read(step.reply, request), ParsedReply(""), str(failure))
    seconds = time.monotonic() - started
    trial = agreement(step, request, reply)
    trial.seconds = seconds
    trial.tokens = reply.usage.output_tokens
    trial.generating_seconds = reply.metric("eval_duration") / 1e9
    return trial


def agreement(step: Step, request: Json, reply: Reply) -> Rerun:
    """Judge whether the reply to `request` makes the calls that a step's own reply made."""
    recorded = _read(step.reply, step.request())
    read = _read(reply, request)
    error = None
    if fault := reply.fault(str(request.get("model"))):
        error = str(fault)
    elif reply.is_cut_off:
        error = "The reply was cut off."
    elif _is_usable(recorded) and not _is_usable(read):
        error = "The reply holds neither a readable call nor an answer."
    return _judged(step, recorded, read, error)


def _judged(step: Step, recorded: ParsedReply, read: ParsedReply, error: str | None) -> Rerun:
    expected = [
        ExpectedCall.model_construct(name=c.name, arguments=c.arguments) for c in recorded.calls
    ]
    case = Case.model_construct(
        id=f"{step.fixture.path} step {step.number}", prompt="", calls=expected
    )
    trial = judge(case, [Call(each.name, each.arguments) for each in read.calls], read.text, error)
    trial.fixture = str(step.fixture.path)
    invalid = sum(call.is_refused for call in read.calls)
    return Rerun.model_validate(dict(trial) | {"step": step.number, "invalid": invalid})


def summary(score: ModelScore) -> Json:
    """Return one model's part of `rerun --json`."""
    trials = cast(list[Rerun], score.trials)
    generating = sum(trial.generating_seconds for trial in trials)
    latencies = [trial.seconds for trial in trials if trial.seconds]
    return {
        "model": score.model,
        "requests": score.total,
        "agreed": score.passed,
        "invalid_calls": sum(trial.invalid for trial in trials),
        "tokens_per_second": score.tokens / generating if generating else None,
        "median_seconds": statistics.median(latencies) if latencies else None,
        "differences": [
            {"fixture": trial.fixture, "step": trial.step, "recorded": trial.expected}
            | {"calls": trial.calls, "error": trial.error}
            for trial in trials
            if not trial.passed
        ],
    }


def as_text(summaries: Sequence[Json]) -> str:
    """Return each model's differences from the recording, and a table of its figures."""
    lines = []
    rows = [("model", "agreement", "invalid calls", "tokens/s", "median latency")]
    for each in summaries:
        for difference in each["differences"]:
            lines += [
                f"{each['model']}: {difference['fixture']} step {difference['step']}",
                f"  - {calls_text(difference['recorded'])}",
                f"  + {difference['error'] or calls_text(difference['calls'])}\n",
            ]
        speed = each["tokens_per_second"]
        latency = each["median_seconds"]
        measured = f"{speed:.1f}" if speed else "-", f"{latency:.1f} s" if latency else "-"
        agreement = share_text((each["agreed"], each["requests"]))
        rows.append((each["model"], agreement, each["invalid_calls"], *measured))
    return "\n".join([*lines, table(rows)])


def _send(client: Client, payload: Json) -> Reply:
    with warnings.catch_warnings(action="ignore"):  # Another client's fields are not our user's.
        try:
            return client.stream(payload).finish()
        except LogprobsRefused:
            if not payload.pop("logprobs", None):
                raise
            return client.stream(payload).finish()


def _is_usable(read: ParsedReply) -> bool:
    return bool(read.calls or (read.text.strip() and not read.is_malformed))


def _read(reply: Reply, request: Json) -> ParsedReply:
    """Read a reply as an agent with the request's tools would, and validate its calls."""
    read = read_recorded(request, reply)
    toolbox = {tool.name: tool for tool in _tools(request)}
    for call in read.calls:
        call.validate(toolbox, Secrets())
    return read


def _tools(request: Json) -> Iterator[Tool[..., Any]]:
    for name, parameters in offered_tools(request).items():
        # A tool whose schema is absent or unusable accepts anything, rather than nothing.
        for schema in filter(None, (parameters, {"additionalProperties": True})):
            with suppress(DefinitionError):
                yield Tool.from_schema({"name": name, "parameters": schema}, dict, description=name)
                break
