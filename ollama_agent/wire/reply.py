"""Ollama's `/api/chat` reply: bytes in, one checked message out."""

import re
from typing import Any

from .._util import jsonio
from .._util.text import one_line
from ..errors import AgentError, ContextOverflow, IncompleteReply, OllamaError
from ..results import Json, Usage

_OVERFLOW = re.compile(r"(exceeds|longer than) the (available )?context|exceed_context_size")
_BUSY = (429, 502, 503)
_ADVICE_BY_MESSAGE = {
    r"model .*not found": "Download it with: ollama pull {model}",
    r"does not support tools": "Choose a model that does, such as qwen2.5:7b or llama3.2.",
    r"does not support thinking": "Leave out `think`, or choose a thinking model.",
    r"must be of type": "Correct that value in `options`.",
    r"cloud is disabled": "Choose a local model.",
    r"runner|running the model": "The model's runner failed: see the server's log.",
}
_ADVICE_BY_STATUS = {
    400: "Correct the request.",
    401: "Sign in with `ollama signin`, or pass the credentials in `headers`.",
    403: "The server refuses this Host, Origin or credential: check the host and headers.",
    404: "Check that the host is an Ollama server and that its path is right.",
    429: "Wait for the rate limit to pass.",
    499: "The request was cancelled while the model loaded: try again.",
    502: "A gateway could not reach Ollama: check that it is running.",
    503: "Try again later, or raise OLLAMA_MAX_QUEUE on the server.",
    504: "A gateway stopped waiting for Ollama: raise its read timeout.",
}


class Reply:
    """A reply as it arrives. A whole reply is a stream of one chunk.

    Feeding never raises, so that every byte is kept; `fault` says what went wrong.
    """

    def __init__(self, status: int = 0, streamed: bool = False) -> None:
        self.status = status
        self.streamed = streamed
        self.retry_after = 0.0
        self.size = 0
        self.has_ended = False
        self.is_replayed = False
        self.calls: list[Json] = []
        self.logprobs: list[Json] = []
        self.last: Json = {}
        self._error: str | None = None
        self.parts: list[bytes] = []
        self._undecoded: list[bytes] = []
        self._text: list[str] = []
        self._thinking: list[str] = []

    @classmethod
    def parse(cls, body: bytes, status: int = 200, streamed: bool = False) -> "Reply":
        reply = cls(status, streamed)
        reply.feed(body)
        reply.end()
        return reply

    def feed(self, data: bytes) -> list[Json]:
        """Take more bytes, and return the chunks that they complete."""
        self.size += len(data)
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
        """No more bytes will come. Return the chunks that were still held."""
        data, self._undecoded, self.has_ended = b"".join(self._undecoded), [], True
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
        return b"".join(self.parts)

    @property
    def text(self) -> str:
        return "".join(self._text)

    @property
    def thinking(self) -> str:
        return "".join(self._thinking)

    @property
    def is_cut_off(self) -> bool:
        return self.last.get("done_reason") == "length"

    @property
    def is_complete(self) -> bool:
        return not (self.fault() or self.is_cut_off)

    def metric(self, name: str) -> int:
        value = self.last.get(name)
        return value if isinstance(value, int) else 0

    @property
    def usage(self) -> Usage:
        prompt, output = self.metric("prompt_eval_count"), self.metric("eval_count")
        return Usage(1, prompt, output, self.metric("total_duration") / 1e9)

    def merged(self) -> Json:
        """The reply as the server would have sent it unstreamed."""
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

    def fault(self, model: str = "MODEL") -> AgentError | None:
        """Why this is not a complete reply, if it is not."""
        if self._error is not None or self.status != 200:
            return _refusal(self.status, self._error or "", model)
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


def _refusal(status: int, message: str, model: str) -> AgentError:
    if _OVERFLOW.search(message):
        return ContextOverflow(f"Ollama refused the request: {one_line(message)}.")
    advice = _ADVICE_BY_STATUS.get(status, "See the server's log.")
    if 300 <= status < 400:
        advice = "Redirects are not followed: give the final address as the host."
    advice = next(
        (fix for text, fix in _ADVICE_BY_MESSAGE.items() if re.search(text, message)), advice
    )
    what = "Ollama's reply failed" if status == 200 else f"Ollama answered {status}"
    cause = one_line(message).rstrip(".") or "no reason given"
    return OllamaError(
        f"{what}: {cause}. {advice.format(model=one_line(model))}",
        status,
        transient=status in _BUSY or message.startswith("server busy"),
    )


def is_streamed(payload: Any) -> bool:
    """Ollama streams unless it is told not to."""
    return not isinstance(payload, dict) or payload.get("stream") is not False
