"""Run one case, live or from its recording, and judge it."""

import base64
import inspect
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from ..agent import Agent, RunOptions
from ..errors import AgentError, DefinitionError, FixtureError, OllamaError, ReplayMismatch
from ..events import Request
from ..recording.player import Player
from ..recording.recorder import Recorder
from ..results import Call, Json, Result
from ..tools.tool import Tool
from . import scoring
from .cases import Case
from .report import Trial

_WRITE_DONE = "Done."
_RAN = ("ok", "failed", "unknown")
_NO_RESULT = object()


def for_case(agent: Agent, case: Case) -> Agent:
    """The agent with stand-ins for its writes, and for the tools that the case has results for."""
    given = {*case.results, *(c.name for c in case.calls or () if "result" in c.model_fields_set)}
    if unknown := {*given, *(call.name for call in case.calls or ())} - agent.toolbox.keys():
        raise DefinitionError(
            f"The case {case.id} names {min(unknown)!r}, which is not among the agent's tools: "
            f"{', '.join(agent.toolbox) or 'it has none'}."
        )
    tools = [
        _stand_in(tool, case) if tool.writes or name in given else tool
        for name, tool in agent.toolbox.items()
    ]
    return agent.replace(tools=tools, approve=lambda call: True, format=case.format or agent.format)


def run_options(case: Case, context: Any) -> RunOptions:
    images = list(map(base64.b64decode, case.images))
    return {
        "history": case.history,
        "images": images,
        "tool_choice": case.tool_choice,
        "context": context,
    }


def run_trial(agent: Agent, case: Case, context: Any, fixture: Path | None) -> Trial:
    """A case goes live only if `fixture` does not hold the requests that it sends today."""
    options = run_options(case, context)
    if fixture is None:
        return _judged(agent, case, *_run(agent, case, options))
    with suppress(FixtureError, ReplayMismatch):
        if (player := Player(fixture)).fixture.outcome == "ok":
            result, error = _run(agent, case, options | {"replay": player})
            player.check_all_used()
            ran = (call for call in result.calls if call.status == "ok")
            if all(_result_for(case, call) in (_NO_RESULT, call.output) for call in ran):
                return _judged(agent, case, result, error).model_copy(update={"replayed": True})
    with Recorder(fixture) as recorder:
        result, error = _run(agent, case, options | {"record": recorder})
        # A run that failed is a finished trial too, unless the server was only busy.
        recorder.close("failed" if isinstance(error, OllamaError) and error.transient else "ok")
    return _judged(agent, case, result, error)


def ends_evaluation(error: AgentError) -> bool:
    """With no server, access or model, every other case would fail alike."""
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
    is_bfcl = case.match == "bfcl"
    calls_right = None
    if case.calls is not None:
        calls_right = scoring.calls_match(case.calls, calls, None if is_bfcl else defaults, is_bfcl)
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
    with agent.events(case.prompt, **options) as events:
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
    defaults = {name: _defaults(tool) for name, tool in agent.toolbox.items()}
    trial = judge(
        case, _ran(result), "" if error else result.text, str(error) if error else None, defaults
    )
    usage = result.usage
    trial.requests, trial.tokens, trial.seconds = usage.requests, usage.total_tokens, usage.seconds
    if trial.calls_right is False:
        trial.problems += [str(call.output) for call in result.calls if call.status == "invalid"][
            -1:
        ]
    return trial


def _ran(result: Result) -> list[Call]:
    return [call for call in result.calls if call.status in _RAN]


def _defaults(tool: Tool[..., Any]) -> Json:
    properties = tool.inlined["properties"].items()
    return {name: schema["default"] for name, schema in properties if "default" in schema}


def _result_for(case: Case, call: Call, defaults: scoring.Defaults | None = None) -> Any:
    for expected in case.calls or ():
        if "result" in expected.model_fields_set and scoring.call_fits(expected, call, defaults):
            return expected.result
    return case.results.get(call.name, _NO_RESULT)


def _stand_in(tool: Tool[..., Any], case: Case) -> Tool[..., Any]:
    def answer(*positional: Any, **keywords: Any) -> Any:
        given = (
            dict(zip(inspect.signature(tool.function).parameters, positional, strict=False))
            | keywords
        )
        chosen = {name: value for name, value in given.items() if name not in tool.injected}
        call = Call(tool.name, to_jsonable_python(chosen, fallback=repr))
        if (result := _result_for(case, call, {tool.name: _defaults(tool)})) is not _NO_RESULT:
            return result
        return _WRITE_DONE if tool.writes else tool.function(*positional, **keywords)

    stand_in = Tool(tool, state=None, reconcile=None)
    stand_in.function = answer
    if tool.writes or tool.name in case.results:  # It never runs, so it needs no context.
        stand_in.injected = {}
    return stand_in
