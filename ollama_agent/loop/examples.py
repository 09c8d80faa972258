"""Known-right runs, which the model is shown as earlier turns."""

import os
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any

from ..errors import DefinitionError
from ..tools.calls import Toolbox
from ..tools.coerce import ArgumentError
from ..wire import messages as wire
from ..wire.messages import Message
from . import history

Example = str | os.PathLike[str] | Sequence[Mapping[str, Any]]
"""A fixture's path, or a result's `messages`."""


def load_examples(examples: Sequence[Example], toolbox: Toolbox) -> tuple[list[Message], ...]:
    if isinstance(examples, str | os.PathLike):
        examples = [examples]
    if not isinstance(examples, Iterable):
        raise DefinitionError("`examples` must be a list of fixtures' paths or of message lists.")
    return tuple(_load(example, at, toolbox) for at, example in enumerate(examples))


def _load(example: Example, at: int, toolbox: Toolbox) -> list[Message]:
    name = f"examples[{at}]"
    if isinstance(example, str | os.PathLike):
        from ..recording.conversation import conversation
        from ..recording.store import load

        fixture, name = load(example), f"The example {example}"
        if fixture.outcome != "ok":
            raise DefinitionError(f"{name} is {fixture.outcome}. Use a run that went right.")
        example = conversation(fixture)
    elif isinstance(example, Mapping):
        raise DefinitionError("Each example is a list of messages: use examples=[messages].")
    given = [m for m in history.checked(example, f"examples[{at}]") if m["role"] != "system"]
    calls = [each for message in given for each in wire.functions_of(message, "tool_calls")]
    if not given or given[0]["role"] != "user" or given[-1]["role"] == "user":
        raise DefinitionError(f"{name} must begin with a question and end with its reply.")
    for function in calls:
        if (tool := toolbox.get(function["name"])) is None:
            raise DefinitionError(
                f"{name} calls {function['name']}, which is not among the agent's tools. "
                "Add the tool, or leave the example out."
            )
        try:
            tool.validate(function.get("arguments", {}))
        except ArgumentError as error:
            raise DefinitionError(
                f"{name} has a call that {tool.name} does not accept: {error}. Correct it."
            ) from None
    if len(list(wire.answered_calls(given))) < len(calls):
        raise DefinitionError(f"{name} has a call with no result. Add a `tool` message for it.")
    return _renumbered(given, f"example_{at}")


def _renumbered(given: list[Message], prefix: str) -> list[Message]:
    """Without thinking, and with ids that are the same however the example was made."""
    messages: list[Message] = []
    waiting: list[wire.WireCall] = []
    for message in _in_call_order(given):
        if message["role"] == "assistant":
            functions = wire.functions_of(message, "tool_calls")
            waiting = [
                wire.call(f"{prefix}_{len(messages)}_{at}", each["name"], each.get("arguments"))
                for at, each in enumerate(functions)
            ]
            message = wire.assistant(message.get("content") or "", calls=waiting)
        elif message["role"] == "tool" and waiting:
            call = waiting.pop(0)
            message = wire.result(call["id"], call["function"]["name"], message["content"])
        messages.append(message)
    return messages


def _in_call_order(given: list[Message]) -> list[Message]:
    """Results are paired with calls by position, so those that have ids are sorted by them."""
    ordered: list[Message] = []
    for is_result, group in groupby(given, lambda message: message["role"] == "tool"):
        calls = ordered[-1].get("tool_calls") if is_result else None
        places = {call.get("id"): at for at, call in enumerate(calls or ())}
        run = list(group)
        if len(places) == len(run) and all(each.get("tool_call_id") in places for each in run):
            run.sort(key=lambda each: places[each.get("tool_call_id")])
        ordered += run
    return ordered
