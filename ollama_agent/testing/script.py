"""A model that says what a test tells it to, behind the real wire code."""

import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import httpx

from .. import backends
from .._util import jsonio
from .._util.text import one_line
from ..results import Json
from ..wire.messages import is_streamed, messages_of

_LOOKUPS: dict[str, Json] = {
    "version": {"version": "0.24.0"},
    "show": {"capabilities": ["completion", "tools", "vision"], "template": "</think>"},
    "ps": {"models": []},
}


class ScriptError(AssertionError):
    """A script ran out of replies, had some left over, or holds something that is no reply."""


@dataclass(frozen=True)
class ScriptedReply:
    """What `call`, `reply`, `embeddings` and `error` return."""

    text: str = ""
    calls: tuple[Json, ...] = ()
    thinking: str = ""
    cut_off: bool = False
    status: int = 200
    vectors: list[list[float]] | None = None


Line = str | ScriptedReply | Sequence[str | ScriptedReply]


def call(name: str, /, **arguments: object) -> ScriptedReply:
    """Script a reply with one call. A list of them is one reply with several."""
    return ScriptedReply(calls=({"name": name, "arguments": arguments},))


def reply(*parts: str | ScriptedReply, thinking: str = "", cut_off: bool = False) -> ScriptedReply:
    """Script a reply of text and calls. With `cut_off`, it ends as if at `num_predict`."""
    for part in parts:
        if not isinstance(part, str | ScriptedReply):
            raise ScriptError(
                f"A script cannot hold {one_line(repr(part))}. Use text, call, reply or error."
            )
    replies = [ScriptedReply(part) if isinstance(part, str) else part for part in parts]
    return ScriptedReply(
        "".join(each.text for each in replies),
        tuple(made for each in replies for made in each.calls),
        thinking + "".join(each.thinking for each in replies),
        cut_off or any(each.cut_off for each in replies),
        max((each.status for each in replies), default=200),
    )


def embeddings(*vectors: Sequence[float]) -> ScriptedReply:
    """Script the reply to `Client.embed`, with a vector for each input."""
    return ScriptedReply(vectors=[list(vector) for vector in vectors])


def error(status: int, message: str = "a scripted failure") -> ScriptedReply:
    """Script an HTTP error, in the form that Ollama gives it."""
    return ScriptedReply(message, status=status)


class ScriptedModel:
    """What `scripted` yields. `requests` has the payloads, parsed, without look-ups."""

    def __init__(self, lines: Sequence[Line | Callable[[Json], Line]]) -> None:
        self.requests: list[Json] = []
        self.transport = httpx.MockTransport(self._answer)
        self._lines = [line if callable(line) else _as_reply(line) for line in lines]
        self._lock = threading.Lock()
        self._failure: AssertionError | None = None

    def check(self) -> None:
        """Raise `ScriptError` if the script ran out, even unnoticed, or was not used up."""
        if self._failure:
            raise self._failure
        if left := self._lines[len(self.requests) :]:
            raise ScriptError(
                f"The script has {len(left)} of its {len(self._lines)} replies left over. "
                f"The next would be: {one_line(repr(left[0]))}"
            )

    def _answer(self, request: httpx.Request) -> httpx.Response:
        if (path := request.url.path.rpartition("/")[2]) in _LOOKUPS:
            return httpx.Response(200, json=_LOOKUPS[path])
        payload = jsonio.decode(request.content)
        if payload.get("_debug_render_only"):
            return httpx.Response(200, json={})  # A scripted model has no template.
        with self._lock:
            self.requests.append(payload)
            number = len(self.requests)
        try:
            said = self._reply(number, payload)
            if said.status == 200 and (said.vectors is None) == (path == "embed"):
                raise ScriptError(
                    f"Request {number} goes to /api/{path}, and its reply does not fit that. "
                    "Script `embeddings` for `Client.embed`, and for nothing else."
                )
        except AssertionError as failure:  # Ours or the test's, which its code may swallow.
            self._failure = self._failure or failure
            raise
        if said.status != 200:
            return httpx.Response(said.status, json={"error": said.text})
        if said.vectors is not None:
            body = {"model": payload.get("model"), "embeddings": said.vectors}
            return httpx.Response(200, json=body)
        return httpx.Response(200, content=jsonio.as_lines(_chunks(said, payload, number)))

    def _reply(self, number: int, payload: Json) -> ScriptedReply:
        if number > len(self._lines) and not (self._lines and callable(self._lines[-1])):
            last = jsonio.compact(messages_of(payload)[-1:])
            raise ScriptError(
                f"The script has no reply for request {number}, which ends in: {one_line(last)}"
            )
        line = self._lines[min(number, len(self._lines)) - 1]
        return _as_reply(line(payload)) if callable(line) else line


@contextmanager
def scripted(*replies: Line | Callable[[Json], Line]) -> Iterator[ScriptedModel]:
    """Answer every agent and client in the block with these replies, in order, with no server.

    A reply is text, a `call`, a list of calls, a `reply`, `embeddings`, an `error`, or a function
    that gets the request and returns one of those. If it comes last, it answers all further ones.
    Every reply, that function included, must be used at least once, or the block raises
    `ScriptError`. Tools and approvers run for real.
    """
    model = ScriptedModel(replies)
    outer = backends.active_scope
    backends.active_scope = backends.Scope(model.transport)
    try:
        yield model
    finally:
        backends.active_scope = outer
    model.check()


def _as_reply(line: Any) -> ScriptedReply:
    if isinstance(line, ScriptedReply):
        return line
    return reply(*line) if isinstance(line, list | tuple) else reply(line)


def _chunks(said: ScriptedReply, request: Json, number: int) -> list[Json]:
    def chunk(**message: object) -> Json:
        message = {"role": "assistant", "content": "", **{k: v for k, v in message.items() if v}}
        return {"model": request.get("model"), "message": message, "done": False}

    calls = [{"id": f"call_{number}_{at}", "function": each} for at, each in enumerate(said.calls)]
    thoughts, words = (re.findall(r"\s*\S+|\s+", text) for text in (said.thinking, said.text))
    ending = {
        "done": True,
        "done_reason": "length" if said.cut_off else "stop",
        "prompt_eval_count": len(messages_of(request)),
        "eval_count": len(thoughts) + len(words) + len(calls),
    }
    if not is_streamed(request):
        return [chunk(content=said.text, thinking=said.thinking, tool_calls=calls) | ending]
    return [
        *(chunk(thinking=word) for word in thoughts),
        *(chunk(content=word) for word in words),
        *(chunk(tool_calls=[each]) for each in calls),
        chunk() | ending,
    ]
