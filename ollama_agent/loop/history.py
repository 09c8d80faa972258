"""Check the messages that a caller hands in: a history, and the examples shown before it."""

import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, cast

from pydantic import TypeAdapter, ValidationError

from .._util import jsonio
from .._util.text import first_problem
from ..errors import DefinitionError
from ..tools.arguments import ArgumentError
from ..tools.calls import Toolbox
from ..wire import messages as wire
from ..wire.messages import ROLES, Message

History = Iterable[Mapping[str, Any]]
Example = str | os.PathLike[str] | Sequence[Mapping[str, Any]]
"""A fixture's path, or a result's `messages`."""
ReadFixture = Callable[[str | os.PathLike[str]], list[Message]]

adapter: Callable[[type], TypeAdapter[Any]] = functools.cache(TypeAdapter)


def checked(history: History, name: str = "history") -> list[Message]:
    """Return a checked copy of `history`. Keys that we do not know are kept."""
    try:
        messages = jsonio.decode(jsonio.compact(list(history)))
    except (ValueError, TypeError) as error:
        raise DefinitionError(f"`{name}` must be a list of UTF-8 JSON values: {error}.") from None
    for at, message in enumerate(messages):
        try:
            role = adapter(Message).validate_python(_as_ollama_reads(message), strict=True)["role"]
        except ValidationError as error:
            where, problem = first_problem(error, name, at)
            raise DefinitionError(
                f"{name}[{at}] is not a message ({where}: {problem}). Pass a result's `messages`."
            ) from None
        if role.lower() not in ROLES:
            raise DefinitionError(
                f"{name}[{at}] would be lost. Most chat templates skip the role {role!r}: "
                f"use one of {', '.join(ROLES)}."
            )
    return cast(list[Message], messages)


def _as_ollama_reads(message: Any) -> Any:
    """Drop null fields, and give a message with calls the content that it may leave out."""
    if not isinstance(message, dict):
        return message
    given = {key: value for key, value in message.items() if value is not None}
    return {"content": ""} | given if "tool_calls" in given else given


def load_examples(
    examples: Sequence[Example], toolbox: Toolbox, read: ReadFixture
) -> tuple[list[Message], ...]:
    """Return the messages of each example, with its calls checked against the tools."""
    if isinstance(examples, str | os.PathLike):
        examples = [examples]
    if not isinstance(examples, Iterable):
        raise DefinitionError("`examples` must be a list of fixtures' paths or of message lists.")
    return tuple(_load(example, at, toolbox, read) for at, example in enumerate(examples))


def _load(example: Example, at: int, toolbox: Toolbox, read: ReadFixture) -> list[Message]:
    name = f"examples[{at}]"
    if isinstance(example, str | os.PathLike):
        name = f"The example {example}"
        example = read(example)
    elif isinstance(example, Mapping):
        raise DefinitionError("Each example is a list of messages: use examples=[messages].")
    given = [m for m in checked(example, f"examples[{at}]") if m["role"] != "system"]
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
    """Drop the thinking, and give the calls ids that are the same however the example was made."""
    messages: list[Message] = []
    for message, results in wire.rounds(given):
        if message["role"] != "assistant":
            messages += [message, *results]
            continue
        made = message.get("tool_calls") or []
        ids = f"{prefix}_{len(messages)}"
        calls = [
            wire.call(f"{ids}_{at}", each["name"], each.get("arguments"))
            for at, each in enumerate(wire.functions_of(message, "tool_calls"))
        ]
        messages.append(wire.assistant(message.get("content") or "", calls=calls))
        for at, result in sorted(wire.by_call(made, results).items()):
            if at < len(calls):
                result = wire.result(
                    f"{ids}_{at}", calls[at]["function"]["name"], result["content"]
                )
            messages.append(result)
    return messages
