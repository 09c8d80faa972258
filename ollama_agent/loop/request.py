"""Get one complete reply from the model, whatever the server does on the way."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from .._util import jsonio
from .._util.effects import Steps
from .._util.text import plural
from ..errors import ContextOverflow, IncompleteReply, OllamaError, WindowFull
from ..events import Adjusted, Request, Response, Retry, Text, Thinking
from ..quirks import text_calls as written
from ..quirks import window as context
from ..quirks.probe import DEFAULT_WINDOW, KEEPS_CONTEXT_SINCE, Facts
from ..results import Json, Usage
from ..wire.reply import Reply
from .backend import Link, Post, Start
from .config import Settings

Compose = Callable[[Facts], tuple[Json, list[str]]]
"""Builds a payload, and says how it was adjusted."""

_FIRST_PAUSE = 0.25
_LONGEST_PAUSE = 30.0
_LONGEST_WRAPPING = 200
_SLACK = 8


class Asker:
    def __init__(self, settings: Settings) -> None:
        self.facts = Facts()
        self.usage = Usage()
        self.reply = Reply()
        self._settings = settings
        self._link: Link
        self._notes: list[str] = []
        self._adjustments: set[str] = set()
        self._held: list[str] | None = None
        self._is_holding_all = False
        self._has_grown_for_reply = False

    def begin(self, link: Link, start: Start) -> Steps[None]:
        self._link = link
        self.facts = yield from link.begin(start)

    def ask(self, compose: Compose, hold_calls: bool) -> Steps[Reply]:
        """With `hold_calls`, text that may be a call is kept back until `release`."""
        retries = 0
        while True:
            payload, adjustments = compose(self.facts)
            for reason in adjustments:
                yield from self._adjust(reason)
            try:
                yield from self._exchange(payload, hold_calls)
            except ContextOverflow as error:
                yield from self._grow(payload, (yield from self._window()), error)
            except OllamaError as error:
                if "logprobs" in payload and "logprobs" in str(error):
                    self._learn(replace(self.facts, logprobs=False))
                    yield from self.retry("The server refuses `logprobs`; asking without.")
                    continue
                # Text that has arrived may have been shown, so only a silent failure is retried.
                has_spoken = self.reply.text or self.reply.thinking
                if not error.transient or has_spoken or retries >= self._settings.retries:
                    raise
                yield from self.retry(f"{error} Trying again.")
                pause = max(_FIRST_PAUSE * 2**retries, self.reply.retry_after)
                yield from self._link.pause(min(pause, _LONGEST_PAUSE))
                retries += 1
            else:
                if not self.reply.is_cut_off:
                    return self.reply
                yield from self._make_room_for_reply(payload)

    def retry(self, reason: str) -> Steps[None]:
        self._notes.append(reason)
        yield Retry(reason)

    def release(self) -> Steps[None]:
        held, self._held = self._held, None
        if held:
            yield Text("".join(held))

    def _adjust(self, reason: str) -> Steps[None]:
        if reason not in self._adjustments:
            self._adjustments.add(reason)
            self._notes.append(reason)
            yield Adjusted(reason)

    def _exchange(self, payload: Json, hold_calls: bool) -> Steps[None]:
        cuts_silently = self.facts.predates(KEEPS_CONTEXT_SINCE)
        window = self._known_window() or DEFAULT_WINDOW
        if cuts_silently and context.cannot_fit(payload, window):
            raise ContextOverflow("The conversation has more words than the window has tokens.")

        body, step = jsonio.encode(payload), self.usage.requests + 1
        self.reply = reply = Reply(streamed=payload["stream"])
        self._held, self._is_holding_all = [] if hold_calls else None, False
        notes, self._notes = self._notes, []
        yield Request(step, body)
        try:
            yield from self._link.post(Post(body, reply, self._relay, notes))
        finally:
            self.usage += reply.usage
        yield Response(step, reply.status, reply.body, reply.usage)
        if fault := reply.fault(self._settings.model):
            raise fault
        if cuts_silently and context.may_be_cut(payload, reply.usage, window):
            raise ContextOverflow(f"Ollama {self.facts.version} may have cut the conversation.")

    def _relay(self, chunks: list[Json]) -> Iterable[object]:
        events: list[object] = []
        for chunk in chunks:
            if message := chunk.get("message"):
                if thinking := message.get("thinking"):
                    events.append(Thinking(thinking))
                text = message.get("content")
                if text and (self._held is None or (text := self._hold(self._held, text))):
                    events.append(Text(text))
        return events

    def _hold(self, held: list[str], text: str) -> str:
        held.append(text)
        if self._is_holding_all:
            return ""
        beginning = "".join(held)
        if written.may_be_calls(beginning):
            self._is_holding_all = len(beginning) > _LONGEST_WRAPPING
            return ""
        self._held = None
        return beginning

    def _make_room_for_reply(self, payload: Json) -> Steps[None]:
        """A reply is cut off by `num_predict` or by a full window, and only the window is ours."""
        usage, limit = self.reply.usage, self._settings.option("num_predict")
        cause = f"The reply was cut off after {plural(usage.output_tokens, 'token')}"
        # The window grows once only: a model that never stops would fill every larger one too.
        if not (limit and 0 < limit <= usage.output_tokens) and not self._has_grown_for_reply:
            window = yield from self._window()
            if usage.total_tokens >= window - _SLACK:
                self._has_grown_for_reply = True
                return (yield from self._grow(payload, window, WindowFull(f"{cause}.")))
        raise IncompleteReply(f"{cause}. Raise `num_predict` or `num_ctx` in `options`.")

    def _grow(self, payload: Json, window: int, error: ContextOverflow) -> Steps[None]:
        cap, trained = self._settings.max_context, self.facts.trained_length
        size = context.grown(window, min(cap, trained or cap), payload)
        if self._settings.option("num_ctx") is not None:
            obstacle = f"`num_ctx` is set to {self._settings.option('num_ctx')}: raise or remove it"
        elif size is None and trained and trained <= cap:
            obstacle = f"This model holds {trained} tokens: shorten the input or change the model"
        elif size is None:
            obstacle = f"The window grows no further than {cap} tokens: raise `max_context`"
        else:
            self._learn(replace(self.facts, num_ctx=size))
            yield from self.retry(f"{window} tokens are too few; the window grows to {size}.")
            return
        raise type(error)(f"{error} {obstacle}.") from None

    def _known_window(self) -> int | None:
        size = self._settings.option("num_ctx") or self.facts.num_ctx
        return min(size, self.facts.trained_length or size) if size else None

    def _window(self) -> Steps[int]:
        return self._known_window() or (yield from self._link.window()) or DEFAULT_WINDOW

    def _learn(self, facts: Facts) -> None:
        self.facts = facts
        self._link.keep(facts)
