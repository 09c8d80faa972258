"""Pass a reply's text on as it arrives, holding back what may be a call or reasoning."""

from collections.abc import Iterator

from ..events import Retry, Text, Thinking
from ..results import Json
from . import reasoning, text_calls
from .call_syntax import ToolNames

_LONGEST_WRAPPING = 200


class TextRelay:
    """Turns the chunks of one reply into events."""

    def __init__(self, tools: ToolNames) -> None:
        self._tools = tools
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
                if text and (self._held is None or (text := self._hold(self._held, text))):
                    self._shown.append(text)
                    events.append(Text(text))
        return events

    def release(self, text: str, thinking: str) -> Iterator[object]:
        """Yield what was held back, now that the reply's text and thinking are known."""
        shown = "".join(self._shown)
        if not text.startswith(shown):
            yield Retry("The text so far was the model's reasoning.")
            shown = ""
        if leaked := thinking[self._thought :]:
            yield Thinking(leaked)
        if rest := text[len(shown) :]:
            yield Text(rest)

    def _hold(self, held: str, text: str) -> str:
        if len(held) > _LONGEST_WRAPPING:  # It is held to the end.
            return ""
        self._held = beginning = held + text
        may_be_calls = self._tools and text_calls.may_be_calls(beginning, self._tools)
        if may_be_calls or reasoning.may_be_reasoning(beginning):
            return ""
        self._held = None
        return beginning
