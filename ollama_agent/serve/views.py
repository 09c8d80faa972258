"""A live run as the JSON that callers and the page get: its calls, and how it ended."""

from collections.abc import Iterable
from dataclasses import asdict

from .._util import jsonio
from .._util.text import argument_lines, call_text, printable
from ..errors import AgentError, ContextOverflow, DefinitionError, OllamaError
from ..events import UNAVAILABLE
from ..results import Call, Json, Result
from ..statuses import has_run
from ..tools.calls import as_text
from ..wire.messages import Message, with_content
from . import markdown

FAILED = "The service failed. See its log."


def shown(call: Call, images: Iterable[str] = ()) -> Json:
    """Describe a call in text for the page, since JavaScript would round a large integer."""
    return {
        "text": call_text(call.name, call.arguments, limit=None),
        "recovered": call.recovered,
        "status": call.status,
        "result": None if call.status == "pending" else as_text(call.output),
        "pictures": list(map(picture, images)),
    }


def picture(encoded: object) -> str:
    """Return an image as a `data:` URL. A browser tells its type from its first bytes."""
    return f"data:image/png;base64,{encoded}"


def approval(id: str, call: Call) -> Json:
    """Return the event that asks about a write. Nothing in it is shortened."""
    exact = printable(jsonio.encode(call.arguments).decode())
    lines = list(argument_lines(call.arguments, jsonio.MAX_BYTES, indent=""))
    return {"type": "approval", "id": id, "call": asdict(call), "arguments": exact, "lines": lines}


def progress(result: Result) -> Json:
    """Describe what a run has done, whether or not it has an answer."""
    return {
        "tool_called": any(has_run(call.status) for call in result.calls),
        "calls": [asdict(call) for call in result.calls],
        "history": [
            _to_keep(message) for message in result.messages if message["role"] != "system"
        ],
        "usage": asdict(result.usage),
    }


def _to_keep(message: Message) -> Message:
    """Leave out a result's images, which would take the caller's next request past its limit."""
    if message["role"] != "tool" or "images" not in message:
        return message
    kept = with_content(message, f"{message['content']}\n[The images are no longer shown.]")
    del kept["images"]
    return kept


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
    status = 502
    public = str(error)
    if isinstance(error, DefinitionError):
        status = 400
    elif isinstance(error, ContextOverflow):
        status, public = 413, "The conversation exceeds the context window. Send less."
    elif isinstance(error, OllamaError):
        public = f"The model {model} is not installed." if error.status == 404 else UNAVAILABLE
    return status, str(error) if with_causes else public


def for_page(ending: Json, before: list[Json], so_far: Result) -> Json:
    """Add to a last event the history to send next, as text that the page never looks into."""
    after = ending.get("history", before)
    dropped = _dropped(before, after)
    is_prose = ending["type"] == "done" and isinstance(so_far.output, str | None)
    return ending | {
        "history": jsonio.compact(after),
        "messages_dropped": dropped,
        "messages_added": len(after) - len(before) + dropped,
        "shown": [shown(call) for call in so_far.calls],
        "html": markdown.rendered(so_far.text) if is_prose else None,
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
