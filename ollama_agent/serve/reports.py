"""A run as the JSON that callers get: its events, and how it ended."""

from dataclasses import asdict

from .._util import jsonio
from .._util.text import call_text, printable
from ..errors import AgentError, ContextOverflow, DefinitionError, OllamaError
from ..events import Event, Request, Response, Retry, ToolCall, ToolResult
from ..results import Call, Json, Result
from ..tools.calls import as_text

FAILED = "The service failed. See its log."
_UNAVAILABLE = "The model server is not available."


def shown(call: Call) -> Json:
    """Describe a call in text for the page, since JavaScript would round a large integer."""
    return {
        "text": call_text(call.name, call.arguments, limit=None),
        "recovered": call.recovered,
        "status": call.status,
        "result": None if call.status == "pending" else as_text(call.output),
    }


def event(event: Event, with_causes: bool) -> Json:
    """Turn an event into JSON. Without causes, it says nothing of the server behind us."""
    fields = asdict(event)
    del fields["run_id"]
    if isinstance(event, Request | Response):
        is_hidden = isinstance(event, Response) and event.status != 200 and not with_causes
        fields["body"] = "" if is_hidden else event.body.decode(errors="replace")
    elif isinstance(event, ToolCall | ToolResult):
        fields["shown"] = shown(event.call)
    elif isinstance(event, Retry) and event.is_server_error and not with_causes:
        fields["reason"] = f"{_UNAVAILABLE} Trying again."
    kind = type(event).__name__.replace("Tool", "tool_").lower()
    return {"type": kind, **fields}


def approval(id: str, call: Call) -> Json:
    """Return the event that asks about a write. Nothing in it is shortened."""
    exact = printable(jsonio.encode(call.arguments).decode())
    return {"type": "approval", "id": id, "call": asdict(call), "arguments": exact}


def progress(result: Result) -> Json:
    """Describe what a run has done, whether or not it has an answer."""
    return {
        "tool_called": any(call.status in ("ok", "failed", "unknown") for call in result.calls),
        "calls": [asdict(call) for call in result.calls],
        "history": [message for message in result.messages if message["role"] != "system"],
        "usage": asdict(result.usage),
    }


def answer(result: Result) -> Json:
    """Return the last event of a run that has an answer."""
    return {"type": "done", "result": result.text, "response": result.text, **progress(result)}


def failure(status: int, message: str, so_far: Result) -> Json:
    """Return the last event of a run with no answer. It has a history only if calls were made."""
    kept = progress(so_far) if so_far.calls else {}
    return {"type": "error", "status": status, "error": message, **kept}


def explain(error: BaseException, model: str, with_causes: bool) -> tuple[int, str]:
    """Return an HTTP status and a message for an error."""
    if not isinstance(error, AgentError):
        return 500, FAILED
    status, public = 502, str(error)
    if isinstance(error, DefinitionError):
        status = 400
    elif isinstance(error, ContextOverflow):
        status, public = 413, "The conversation exceeds the context window. Send less."
    elif isinstance(error, OllamaError):
        public = f"The model {model} is not installed." if error.status == 404 else _UNAVAILABLE
    return status, str(error) if with_causes else public


def for_page(ending: Json, before: list[Json], so_far: Result) -> Json:
    """Add to a last event the history to send next, as text that the page never looks into."""
    after = ending.get("history", before)
    dropped = _dropped(before, after)
    return ending | {
        "history": jsonio.compact(after),
        "messages_dropped": dropped,
        "messages_added": len(after) - len(before) + dropped,
        "shown": [shown(call) for call in so_far.calls],
    }


def _dropped(before: list[Json], after: list[Json]) -> int:
    """Count the messages that left the start. A result that only lost its content has not left."""
    old, new = ([m["role"] == "tool" or m for m in each] for each in (before, after))
    return next(
        count
        for count in range(len(old) + 1)
        if len(old) - count <= len(new)
        and all(old[at] == new[at - count] for at in range(count, len(old)))
    )
