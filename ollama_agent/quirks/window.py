"""Fit a conversation into the model's window without losing any of it."""

from .._util.jsonio import compact
from ..results import Json, Usage

_TOKENS_PER_MESSAGE = 48
_TOKENS_PER_TEMPLATE = 512
_TOKENS_PER_IMAGE = 768
_ROOM_FOR_REPLY = 512


def grown(window: int, ceiling: int, payload: Json, prompt_tokens: int | None = None) -> int | None:
    """The next window to try. Each change reloads the model, so skip sizes that cannot do."""
    need = (prompt_tokens or sum(map(_most_tokens, payload["messages"])) // 5) + _ROOM_FOR_REPLY
    size = min(ceiling, 1 << (max(2 * window, need) - 1).bit_length())
    return size if size > window and size > (prompt_tokens or 0) else None


def likely_tokens(payload: Json) -> int:
    """A generous guess at the size of the prompt."""
    return len(compact([payload["messages"], payload.get("tools")]).encode()) // 2


def cannot_fit(payload: Json, window: int) -> bool:
    """No tokenizer makes less than one token of a word."""
    return sum(len(str(m.get("content") or "").split()) for m in payload["messages"]) >= window


def may_be_cut(payload: Json, usage: Usage, window: int, earlier: int | None = None) -> bool:
    """Whether a server that ignores `truncate` and `shift` can have dropped anything.

    It drops old messages only until the rest fits. So it can have stopped at a message only
    if that message would not fit beside the prompt it counted, and if the messages after it
    are enough to account for that count. `earlier` is its count for the same payload in a
    smaller window, which covers at least the template, the tools and the system text.
    """
    if usage.total_tokens >= window:
        return True
    messages = payload["messages"]
    sizes = [_most_tokens(message) for message in messages]
    frame = len(compact(payload.get("tools", [])).encode()) + _TOKENS_PER_TEMPLATE
    kept = sum(sizes) + min(frame, earlier or frame)
    for message, size in zip(messages[:-1], sizes, strict=False):
        if message["role"] != "system":
            kept -= size
            if window - size < usage.prompt_tokens <= kept:
                return True
    return False


def _most_tokens(message: Json) -> int:
    """No tokenizer makes more than one token of a byte."""
    written = [message.get(part) or "" for part in ("content", "thinking", "tool_calls")]
    images = len(message.get("images") or ())
    return len(compact(written).encode()) + images * _TOKENS_PER_IMAGE + _TOKENS_PER_MESSAGE
