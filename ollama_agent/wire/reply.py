"""Ollama's `/api/chat` reply: bytes in, one checked message out."""

import re
from typing import Any

from .._util import jsonio
from .._util.text import one_line
from ..errors import AgentError, IncompleteReply
from ..results import Json, Usage


class Reply:
    """A reply as it arrives. A whole reply is a stream of one chunk.

    Feeding never raises, so that every byte is kept; `fault` says what went wrong.
    """

    def __init__(self, status: int = 0, streamed: bool = False) -> None:
        self.status = status
        self.streamed = streamed
        self.retry_after = 0.0
        self.is_replayed = False
        self.has_ended = False
        self._error: str | None = None
        self.calls: list[Json] = []
        self.logprobs: list[Json] = []
        self.last: Json = {}
        self.parts: list[bytes] = []
        self._undecoded: list[bytes] = []
        self._text: list[str] = []
        self._thinking: list[str] = []

    @classmethod
    def parse(cls, body: bytes, status: int = 200, streamed: bool = False) -> "Reply":
        """Read a response body that has arrived whole."""
        reply = cls(status, streamed)
        reply.feed(body)
        reply.end()
        return reply

    def feed(self, data: bytes) -> list[Json]:
        """Take more bytes, and return the chunks that they complete."""
        self.parts.append(data)
        self._undecoded.append(data)
        if not self.streamed or self.status != 200 or b"\n" not in data:
            return []
        # Only LF ends a chunk: JSON strings may hold other line separators unescaped.
        *lines, rest = b"".join(self._undecoded).split(b"\n")
        self._undecoded = [rest]
        chunks = []
        try:
            for line in lines:
                if line.strip() and self._absorb(chunk := jsonio.decode(line)):
                    chunks.append(chunk)
        except ValueError:
            self._reject(line)
        return chunks

    def end(self) -> list[Json]:
        """Take note that no more bytes will come, and return the chunks that were still held."""
        data = b"".join(self._undecoded)
        self._undecoded = []
        self.has_ended = True
        try:
            values = jsonio.decode_all(data) if data.strip() else []
            return [chunk for chunk in values if self._absorb(chunk)]
        except ValueError:
            self._reject(data)
            return []

    def _absorb(self, chunk: Any) -> bool:
        if self._error is not None:
            return False
        try:
            if "error" in chunk:
                error = chunk["error"]
                self._error = error if isinstance(error, str) else jsonio.compact(error)
                return False
            message = chunk.get("message") or {}
            if text := message.get("content"):
                self._text.append(_string(text))
            if thinking := message.get("thinking"):
                self._thinking.append(_string(thinking))
            for call in message.get("tool_calls") or ():
                _string(call["function"]["name"])
                self.calls.append(call)
            for entry in chunk.get("logprobs") or ():
                _string(entry["token"])
                self.logprobs.append(entry)
        except (AttributeError, KeyError, TypeError) as error:
            raise ValueError("not a chat reply") from error
        self.last = chunk
        return True

    def _reject(self, data: bytes) -> None:
        if self._error is None:
            seen = one_line(re.sub(r"<[^<>]*>", " ", data[:2000].decode(errors="replace")), 120)
            self._error = seen if self.status != 200 else f"this is not a chat reply: {seen}"

    @property
    def body(self) -> bytes:
        """The exact bytes received."""
        return b"".join(self.parts)

    @property
    def text(self) -> str:
        """The message's content."""
        return "".join(self._text)

    @property
    def thinking(self) -> str:
        """The reasoning, as far as the server separated it from the content."""
        return "".join(self._thinking)

    @property
    def is_cut_off(self) -> bool:
        """Whether `num_predict` or a full window ended the reply."""
        return self.last.get("done_reason") == "length"

    @property
    def is_complete(self) -> bool:
        """Whether the model finished its reply."""
        return not (self.fault() or self.is_cut_off)

    def metric(self, name: str) -> int:
        """Return a count or duration of the last chunk, such as `eval_count`, or else zero."""
        value = self.last.get(name)
        return value if isinstance(value, int) else 0

    @property
    def usage(self) -> Usage:
        """Tokens and time, as the server reports them."""
        prompt = self.metric("prompt_eval_count")
        output = self.metric("eval_count")
        return Usage(1, prompt, output, self.metric("total_duration") / 1e9)

    def merged(self) -> Json:
        """Return the reply as the server would have sent it unstreamed."""
        if self._error is not None and not self.last:
            return {"error": self._error}
        message = {"role": "assistant", **(self.last.get("message") or {}), "content": self.text}
        extras = {"thinking": self.thinking, "tool_calls": self.calls}
        merged = {**self.last, "message": message | {k: v for k, v in extras.items() if v}}
        if self.logprobs:
            merged["logprobs"] = self.logprobs
        if self._error is not None:
            merged["error"] = self._error
        return merged

    def refusal(self, model: str, has_parser: bool = False) -> AgentError | None:
        """Return the error that the server answered with, if it did."""
        if self._error is None and self.status == 200:
            return None
        from .refusals import refusal  # Its patterns are slow to compile, and seldom needed.

        return refusal(self.status, self._error or "", model, has_parser)

    def fault(self, model: str = "MODEL", has_parser: bool = False) -> AgentError | None:
        """Return why this is not a complete reply, if it is not."""
        if refusal := self.refusal(model, has_parser):
            return refusal
        if self.last.get("done") is not True and "_debug_info" not in self.last:
            return IncompleteReply(
                "The reply ended before the model was done. Ollama does this when a model keeps "
                "repeating one token: try again, or change the prompt or temperature."
            )
        return None


def _string(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError
    return value
