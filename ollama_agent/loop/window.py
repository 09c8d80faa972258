"""Fit a conversation into the model's window without losing any of it."""

from dataclasses import dataclass
from typing import NamedTuple

from .._util.effects import Effects
from .._util.jsonio import compact
from .._util.text import plural
from ..errors import CallCutOff, ContextOverflow, CutOff, WindowFull
from ..quirks.model import DEFAULT_WINDOW
from ..results import Json, Usage
from ..wire.reply import Reply
from .backend import Backend
from .config import Config
from .state import RunState

_TOKENS_PER_MESSAGE = 48
_TOKENS_PER_TEMPLATE = 512
_TOKENS_PER_IMAGE = 768
_ROOM_FOR_REPLY = 512
_SLACK = 8
_FEW_TOKENS = 512
"""A default window is taken to be larger than this, and a call can well be this long."""
_RAISE_LIMITS = "Raise `num_predict` or `num_ctx` in `options`."


class Remedy(NamedTuple):
    """Why a request is sent again, and the fields of `ModelInfo` that change for it."""

    reason: str
    learned: Json


@dataclass(eq=False, repr=False)
class Window:
    """One run's window. A method that finds no remedy raises the error that ends the run."""

    config: Config
    state: RunState
    backend: Backend
    default_size: int | None = None
    was_call_cut: bool = False
    earlier_count: int | None = None
    """An old server's count of this prompt's tokens in a smaller window."""

    def check_prompt(self, payload: Json, usage: Usage | None = None) -> None:
        """Raise if a server that cuts silently would cut this prompt or, by `usage`, may have."""
        size = self._asked_size() or DEFAULT_WINDOW
        if usage is None and cannot_fit(payload, size):
            raise ContextOverflow("The prompt exceeds the context window.")
        if usage and may_be_cut(payload, usage, size, self.earlier_count):
            if usage.prompt_tokens < size:  # A count that fills the window may itself be cut.
                self.earlier_count = self.earlier_count or usage.prompt_tokens
            version = self.state.model_info.version
            raise ContextOverflow(f"Ollama {version} may have cut the conversation.")

    def room_for_prompt(self, payload: Json, error: ContextOverflow) -> Effects[Remedy]:
        return self._grow(payload, error.window or (yield from self._size()), error)

    def room_for_reply(self, payload: Json, reply: Reply) -> Effects[Remedy | None]:
        """Mend a reply that was cut off, or that pushed the prompt's start out of the window."""
        usage = reply.usage
        limit = self._option("num_predict")
        size = (yield from self._known_size()) if self.state.model_info.allows_shift else None
        if not (reply.is_cut_off or (size and usage.total_tokens >= size)):
            if size or usage.total_tokens < _FEW_TOKENS:
                return None
            reason = "The window is not known; asking with `shift` off."
            return Remedy(reason, {"allows_shift": False})
        what = "was cut off" if reply.is_cut_off else "overran the context window"
        cause = f"The reply {what} after {plural(usage.output_tokens, 'token')}."
        # The window grows once only: a model that never stops would fill every larger one too.
        is_limited = reply.is_cut_off and limit and 0 < limit <= usage.output_tokens
        if not (is_limited or self.state.has_grown_for_reply):
            size = yield from self._size()
            if usage.total_tokens >= size - _SLACK:
                self.state.has_grown_for_reply = True
                return self._grow(payload, size, WindowFull(cause))
        raise CutOff(f"{cause} {_RAISE_LIMITS}")

    def room_for_call(self, payload: Json, error: CallCutOff) -> Effects[Remedy]:
        """Mend a call that ended early. The server does not say whether a limit ended it.

        It counts as the model's slip, unless a limit was near or it happens twice in a row.
        """
        size = yield from self._size()
        limit = max(self._option("num_predict") or 0, 0)
        room = size - likely_tokens(payload)
        has_grown = self.state.has_grown_for_reply
        is_repeated = self.was_call_cut
        self.was_call_cut = True
        if not is_repeated and min(room, limit or room) > _FEW_TOKENS:
            raise error
        cause = "The reply was cut off inside a call."
        if limit and (has_grown or limit < room):
            raise CutOff(f"{cause} {_RAISE_LIMITS}") from error
        if has_grown:
            raise error
        self.state.has_grown_for_reply = True
        return self._grow(payload, size, WindowFull(cause))

    def _grow(self, payload: Json, size: int, error: ContextOverflow) -> Remedy:
        cap, trained = self.config.max_context, self.state.model_info.trained_length
        size = max(size, self._asked_size() or 0)
        larger = grown(size, min(cap, trained or cap), payload, error.prompt_tokens)
        if self.state.model_info.has_fixed_window:
            obstacle = "This model's window cannot grow: shorten the input or change the model"
        elif (fixed := self._option("num_ctx")) is not None:
            obstacle = f"`num_ctx` is set to {fixed}: raise or remove it"
        elif larger is None and trained and trained <= max(cap, size):
            obstacle = f"This model holds {trained} tokens: shorten the input or change the model"
        elif larger is None:
            obstacle = f"The window grows no further than {cap} tokens: raise `max_context`"
        else:
            reason = f"The context window grows from {size} to {larger} tokens."
            return Remedy(reason, {"num_ctx": larger})
        raise type(error)(f"{error} {obstacle}.", error.prompt_tokens, error.window) from None

    def _option(self, name: str) -> int | None:
        return (self.config.options or {}).get(name)

    def _asked_size(self) -> int | None:
        info = self.state.model_info
        size = self._option("num_ctx") or info.num_ctx
        return min(size, info.trained_length or size) if size else None

    def _known_size(self) -> Effects[int | None]:
        if asked := self._asked_size():
            return asked
        # Asked in each run, since the server may have restarted with another default.
        self.default_size = self.default_size or (yield from self.backend.window())
        return self.default_size

    def _size(self) -> Effects[int]:
        return (yield from self._known_size()) or DEFAULT_WINDOW


def grown(window: int, ceiling: int, payload: Json, prompt_tokens: int | None = None) -> int | None:
    """Return the next size to try. A change reloads the model, so sizes too small are skipped."""
    need = (prompt_tokens or sum(map(_most_tokens, payload["messages"])) // 5) + _ROOM_FOR_REPLY
    size = min(ceiling, 1 << (max(2 * window, need) - 1).bit_length())
    return size if size > window and size > (prompt_tokens or 0) else None


def likely_tokens(payload: Json) -> int:
    """Return a generous guess at the size of the prompt."""
    return len(compact([payload["messages"], payload.get("tools")]).encode()) // 2


def cannot_fit(payload: Json, window: int) -> bool:
    """Whether the prompt has more words than the window has tokens. A word takes at least one."""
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
    """Return the most tokens that a message can take. A byte takes at most one."""
    written = [message.get(part) or "" for part in ("content", "thinking", "tool_calls")]
    images = len(message.get("images") or ())
    return len(compact(written).encode()) + images * _TOKENS_PER_IMAGE + _TOKENS_PER_MESSAGE
