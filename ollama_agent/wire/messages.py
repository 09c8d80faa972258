"""The shape of `/api/chat` requests: how to build them, and how to read anyone's."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NotRequired, TypeVar, cast

from typing_extensions import TypedDict

ROLES = ("system", "user", "assistant", "tool")
M = TypeVar("M", bound=Mapping[str, Any])

FIELDS = {
    *("model", "messages", "tools", "stream", "format", "options", "keep_alive", "think"),
    *("truncate", "shift", "logprobs", "top_logprobs", "_debug_render_only"),
}
EMBED_FIELDS = {"model", "input", "dimensions", "truncate", "options", "keep_alive"}


class Function(TypedDict):
    """The tool that a call names, and its arguments."""

    name: str
    arguments: NotRequired[dict[str, Any]]


class WireCall(TypedDict):
    """An entry of a message's `tool_calls`."""

    id: NotRequired[str]
    function: Function


class InnerWrite(TypedDict):
    """A write that an inner agent has made, or may have made."""

    name: str
    arguments: dict[str, Any]
    key: str
    path: NotRequired[list[str]]
    """The names of the tools that led to it, and then its own."""


class Message(TypedDict):
    """One message of a conversation. It is a plain dict, whose last four keys are never sent."""

    role: str
    content: str
    thinking: NotRequired[str]
    images: NotRequired[list[str]]
    tool_calls: NotRequired[list[WireCall]]
    tool_name: NotRequired[str]
    tool_call_id: NotRequired[str]
    status: NotRequired[str]
    """A result's status, from the first write on that is `unknown` or is put to a person."""
    key: NotRequired[str]
    """The idempotency key of an `unknown` write, and of its retries."""
    unknown_writes: NotRequired[list[InnerWrite]]
    """The `unknown` writes of the agents inside the call."""
    made_writes: NotRequired[list[InnerWrite]]
    """The writes that the agents inside the call made, if the result has a `status`."""


OUR_KEYS = frozenset({"status", "key", "unknown_writes", "made_writes"})


def system(text: str) -> Message:
    """Return a system message."""
    return {"role": "system", "content": text}


def user(text: str) -> Message:
    """Return a user's message."""
    return {"role": "user", "content": text}


def assistant(text: str, thinking: str = "", calls: Iterable[WireCall] = ()) -> Message:
    """Return a reply as it goes back to the model."""
    message: Message = {"role": "assistant", "content": text}
    if listed := list(calls):
        message["tool_calls"] = listed
    if thinking:
        message["thinking"] = thinking
    return message


def call(id: str, name: str, arguments: Any) -> WireCall:
    """Return an entry of a message's `tool_calls`."""
    # The server refuses a conversation in which arguments are not an object.
    checked = arguments if isinstance(arguments, dict) else {}
    return {"id": id, "function": {"name": name, "arguments": checked}}


def result(id: str, name: str, text: str) -> Message:
    """Return the `tool` message that answers the call `id`."""
    return {"role": "tool", "content": text, "tool_name": name, "tool_call_id": id}


def with_content(message: Message, text: str) -> Message:
    """Return a copy of a message with other text."""
    return {**message, "content": text}


def as_sent(message: Message) -> Message:
    """Return a message without the keys that are ours."""
    if OUR_KEYS.isdisjoint(message):
        return message
    return cast(Message, {key: value for key, value in message.items() if key not in OUR_KEYS})


def answered_calls(messages: Iterable[Message]) -> Iterator[tuple[Function, Message]]:
    """Yield each call with its result. They are paired by position, as Ollama pairs them."""
    for message, results in rounds(messages):
        functions = (call["function"] for call in message.get("tool_calls") or ())
        yield from zip(functions, results, strict=False)


def by_call(calls: Sequence[Mapping[str, Any]], results: Sequence[M]) -> dict[int, M]:
    """Return the results by the positions of their calls: by id if all have one, else in order."""
    places = {str(call["id"]): at for at, call in enumerate(calls) if call.get("id")}
    by_id = {places.get(str(result.get("tool_call_id")), -1): result for result in results}
    if len(places) == len(calls) and len(by_id) == len(results) and -1 not in by_id:
        return by_id
    return dict(enumerate(results))


def rounds(messages: Iterable[M]) -> list[tuple[M, list[M]]]:
    """Return each message, with the results that follow it if it makes calls."""
    grouped: list[tuple[M, list[M]]] = []
    for message in messages:
        if grouped and grouped[-1][0].get("tool_calls") and message.get("role") == "tool":
            grouped[-1][1].append(message)
        else:
            grouped.append((message, []))
    return grouped


def messages_of(request: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return the messages of any client's request, which may be malformed."""
    return objects(request.get("messages"))


def functions_of(holder: Mapping[str, Any], key: str = "tools") -> list[dict[str, Any]]:
    """Return the `function` objects of a request's `tools`, or of a message's `tool_calls`."""
    return objects([entry.get("function") for entry in objects(holder.get(key))])


def tool_names(request: Mapping[str, Any]) -> list[str]:
    """Return the names in a request's `tools`."""
    return [str(function.get("name")) for function in functions_of(request)]


def is_streamed(request: Any) -> bool:
    """Whether a request asks for a stream, as it does unless it says otherwise."""
    return not isinstance(request, dict) or request.get("stream") is not False


def objects(value: Any) -> list[dict[str, Any]]:
    """Return the JSON objects in a value that should be a list of them, and may be anything."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def misplaced_schema(tool: Mapping[str, Any]) -> tuple[str, str] | None:
    """Say why the model would get a tool without its description or parameters, and the fix."""
    function = tool.get("function", tool)
    if not isinstance(function, Mapping):
        return "`function` is not an object.", "Give one, with `name` and `parameters`."
    for key in ("parameters", "description", "required"):
        if key in tool and function is not tool and key not in function:
            return f"Ollama ignores `{key}` beside `function`.", "Move it inside."
    for key in ("input_schema", "inputSchema", "properties", "arguments", "params"):
        if key in function and "parameters" not in function:
            return f"Ollama ignores a tool's `{key}`.", "Give its JSON Schema as `parameters`."
    return None
