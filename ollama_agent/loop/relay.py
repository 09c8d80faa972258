"""Turn a reply's chunks into events as they arrive, holding back what may not be the answer."""

from collections.abc import Iterator

from ..events import Retry, Text, Thinking
from ..quirks.recovery import REASONING_TAGS, Expected
from ..quirks.text_calls import may_be_calls
from ..results import Json
from ..tools.json_calling import AnswerStream

_LONGEST_WRAPPING = 200


class TextRelay:
    """Shows one reply. What may be a call or reasoning waits until the reply has been read."""

    def __init__(self, expected: Expected) -> None:
        self._tools = expected.tools
        self._answer = AnswerStream(expected.is_typed) if expected.in_json else None
        self._held: str | None = ""
        self._shown: list[str] = []
        self._thought = 0

    def events(self, chunks: list[Json]) -> list[object]:
        events: list[object] = []
        for chunk in chunks:
            if message := chunk.get("message"):
                if thinking := message.get("thinking"):
                    self._thought += len(thinking)
                    events.append(Thinking(thinking))
                text = message.get("content")
                if text and (self._held is not None or "<" in text):
                    text = self._answer.take(text) if self._answer else self._hold(text)
                if text:
                    self._shown.append(text)
                    events.append(Text(text))
        return events

    def release(self, text: str, thinking: str) -> Iterator[object]:
        """Yield what was held back, now that the reply's text and thinking are known."""
        shown = "".join(self._shown)
        if not text.startswith(shown.rstrip()):
            yield Retry("The text so far held reasoning or a call.")
            shown = ""
        if leaked := thinking[self._thought :]:
            yield Thinking(leaked)
        if rest := text[len(shown) :]:
            yield Text(rest)

    def _hold(self, text: str) -> str:
        """Return what may be shown. Past the start, only a tag can begin something to hold."""
        free = ""
        if self._held is None:
            free, tag, rest = text.partition("<")
            self._held, text = "", tag + rest
        if len(self._held) > _LONGEST_WRAPPING:  # It is held to the end.
            return ""
        self._held = held = self._held + text
        start, is_first = held.lstrip(), not (self._shown or free)
        if is_first and any(start.startswith(t) or t.startswith(start) for t in REASONING_TAGS):
            return ""
        if self._tools and may_be_calls(held, self._tools):
            return free
        self._held = None
        return held.lstrip("\r\n") if is_first else free + held
