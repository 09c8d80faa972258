"""Run one case, live or from its recording, and judge it."""

import base64
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..agent import Agent, RunOptions
from ..errors import AgentError, DefinitionError, FixtureError, OllamaError, ReplayMismatch
from ..events import Request
from ..recording.player import Player
from ..recording.recorder import Recorder
from ..results import Call, Result
from . import scoring
from .cases import Case
from .report import Trial
from .stand_ins import NO_RESULT, GivenResults, defaults_for, for_case

_RAN = ("ok", "failed", "unknown")


def run_options(case: Case, context: Any) -> RunOptions:
    images = list(map(base64.b64decode, case.images))
    return {
        "history": case.history,
        "images": images,
        "tool_choice": case.tool_choice,
        "context": context,
    }


def run_trial(agent: Agent, case: Case, context: Any, fixture: Path | None) -> Trial:
    """Run a case. It goes live only if `fixture` lacks the requests that it sends today."""
    options = run_options(case, context)
    if fixture is None:
        return _judged(agent, case, *_run(agent, case, options))
    with suppress(FixtureError, ReplayMismatch):
        if (player := Player(fixture)).fixture.outcome == "ok":
            result, error = _run(agent, case, options | {"replay": player})
            player.check_all_used()
            ran = (call for call in result.calls if call.status == "ok")
            given = GivenResults(agent, case)
            if all(given.take(call) in (NO_RESULT, call.output) for call in ran):
                return _judged(agent, case, result, error).model_copy(update={"replayed": True})
    with Recorder(fixture) as recorder:
        result, error = _run(agent, case, options | {"record": recorder})
        # A run that failed is a finished trial too, unless the server was only busy.
        recorder.close("failed" if isinstance(error, OllamaError) and error.transient else "ok")
    return _judged(agent, case, result, error)


def ends_evaluation(error: AgentError) -> bool:
    """Whether every other case would fail alike, as with no server, access or model."""
    is_unreachable = isinstance(error, OllamaError) and error.status in (None, 401, 403, 404)
    is_passing = isinstance(error, OllamaError) and error.transient
    is_ours = isinstance(error, DefinitionError | FixtureError | ReplayMismatch)
    return is_ours or (is_unreachable and not is_passing)


def judge(
    case: Case,
    calls: Sequence[Call],
    answer: str,
    error: str | None,
    defaults: scoring.Defaults | None = None,
) -> Trial:
    calls_right = None
    if case.calls is not None:
        calls_right = scoring.calls_match(case.calls, calls, defaults, case.match == "bfcl")
    lacking = [text for text in case.answer_contains if text.casefold() not in answer.casefold()]
    problems = [
        *["The calls are not the expected ones."] * (calls_right is False),
        *(f"The answer lacks {text!r}." for text in lacking),
    ]
    expected = [call.model_dump(exclude={"result"}) for call in case.calls or ()]
    return Trial(
        case=case.id,
        prompt=case.prompt,
        passed=not (problems or error),
        expected=None if case.calls is None else expected,
        calls=[{"name": call.name, "arguments": call.arguments} for call in calls],
        calls_right=calls_right,
        answer=answer,
        answer_right=not lacking if case.answer_contains else None,
        problems=problems,
        error=error,
    )


def _run(agent: Agent, case: Case, options: RunOptions) -> tuple[Result, AgentError | None]:
    with for_case(agent, case).events(case.prompt, **options) as events:
        try:
            for event in events:
                if case.first_round and isinstance(event, Request) and _ran(events.so_far):
                    break
        except AgentError as error:
            if ends_evaluation(error):
                raise
            return error.result, error
    return events.so_far, None


def _judged(agent: Agent, case: Case, result: Result, error: AgentError | None) -> Trial:
    answer, cause = ("", str(error)) if error else (result.text, None)
    trial = judge(case, _ran(result), answer, cause, defaults_for(agent, case))
    if isinstance(error, OllamaError) and not trial.expected and not trial.calls:
        trial.calls_right = None  # A server that fails has not chosen to make no call.
    usage = result.usage
    trial.requests, trial.tokens, trial.seconds = usage.requests, usage.total_tokens, usage.seconds
    if trial.calls_right is False:
        invalid = [str(call.output) for call in result.calls if call.status == "invalid"]
        trial.problems += invalid[-1:]
    return trial


def _ran(result: Result) -> list[Call]:
    return [call for call in result.calls if call.status in _RAN]
