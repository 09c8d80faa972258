"""Build a request, send it until it gets one complete reply, and show that as it arrives."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from .._util import jsonio
from .._util.effects import Effects
from .._util.secrets import Secrets
from ..calling.json_form import AnswerStream, as_plain_chat
from ..calling.recovery import Expected
from ..calling.text_calls import may_be_calls
from ..errors import CallCutOff, ContextOverflow, LogprobsRefused, OllamaError, RunnerCrashed
from ..events import Adjusted, Request, Response, Retry, Text, Thinking
from ..quirks.model import KEEPS_CONTEXT_SINCE, ModelInfo, adapt, tool_entries
from ..quirks.reasoning import REASONING_TAGS
from ..results import Json
from ..tools.tool import Tool
from ..wire.http import HttpRequest, exchange
from ..wire.messages import Message, as_sent, rounds
from ..wire.reply import Reply
from .backend import Backend
from .config import Config
from .state import RunState
from .window import Remedy, Window

_FIRST_PAUSE = 0.25
_LONGEST_PAUSE = 30.0
_LONGEST_WRAPPING = 200
_IMAGES = "These are the images in the results above, in order. Go on with my request."


class Draft(NamedTuple):
    """A request's payload, and how it differs from the plain one."""

    payload: Json
    adjustments: list[str]


def calls_in_json(config: Config, info: ModelInfo) -> bool:
    """Whether the tools go in the system text, and not in a `tools` array."""
    if config.calling != "auto" or not config.toolbox:
        return config.calling == "json" and bool(config.toolbox)
    return not info.has_tools or (config.adapt and info.loses_calling)


def native(
    config: Config,
    info: ModelInfo,
    conversation: Sequence[Message],
    tools: Sequence[Tool[..., Any]],
) -> Draft:
    """Return the messages and the `tools` array, with the model's template worked around."""
    messages, adjustments = _images_apart(_with_examples(config, conversation)), list[str]()
    if found := info.template if config.adapt else None:
        messages, adjustments = adapt(found, messages, tools)
    return Draft({"messages": messages, "tools": tool_entries(found, tools) or None}, adjustments)


def _images_apart(conversation: list[Message]) -> list[Message]:
    """Move results' images to a user message: some renderers show none in a `tool` message."""
    if not any("images" in message and message["role"] == "tool" for message in conversation):
        return conversation
    messages: list[Message] = []
    for message, results in rounds(conversation):
        copies = [result.copy() for result in results]
        images = [image for result in copies for image in result.pop("images", None) or ()]
        shown: Message = {"role": "user", "content": _IMAGES, "images": images}
        messages += [message, *copies, *[shown] * bool(images)]
    return messages


def in_json(
    config: Config, info: ModelInfo, state: RunState, listing: str, secrets: Secrets
) -> Draft:
    """Return the messages as a plain chat, whose system text has `listing`."""
    has_system = not (config.adapt and info.template and "system text" in info.template.lost)
    asked, is_typed = state.messages[state.question_at], bool(state.output_schema)
    conversation = _with_examples(config, state.messages)
    messages = as_plain_chat(conversation, asked, listing, is_typed, has_system, secrets)
    is_chosen = listing and config.calling == "auto" and calls_in_json(config, info)
    return Draft({"messages": messages}, [why_json(info)] if is_chosen else [])


def why_json(info: ModelInfo) -> str:
    return f"Tools are called as JSON, under a grammar: {info.obstacle}."


def _with_examples(config: Config, conversation: Sequence[Message]) -> list[Message]:
    messages = list(map(as_sent, conversation))
    opening = next(at for at, message in enumerate(messages) if message["role"] != "system")
    messages[opening:opening] = config.example_messages
    return messages


def completed(
    draft: Draft,
    config: Config,
    info: ModelInfo,
    format: Json | str | None,
    streamed: bool,
    may_be_call: bool,
) -> Draft:
    """Add the fields that do not depend on how tools are called."""
    payload = {
        "model": config.model,
        **draft.payload,
        "format": format,
        "stream": streamed,
        **base_fields(config, info),
        "keep_alive": config.keep_alive,
        "logprobs": True if draft.payload.get("tools") and may_be_call and info.logprobs else None,
    }
    return Draft(_present(payload), draft.adjustments)


def base_fields(config: Config, info: ModelInfo) -> Json:
    """Return the fields that all requests share. A change among them could reload the model."""
    options = ({"num_ctx": info.num_ctx} if info.num_ctx else {}) | dict(config.options or {})
    fields = {"options": options or None, "think": config.think, "truncate": False}
    return _present(fields | {"shift": None if info.allows_shift else False})


def _present(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


class Requester:
    """Sends one run's requests."""

    def __init__(self, config: Config, state: RunState, backend: Backend, secrets: Secrets) -> None:
        self.reply = Reply()
        """The reply that is arriving, or the last one."""
        self.relay = TextRelay(Expected({}))
        self._config = config
        self._state = state
        self._backend = backend
        self._secrets = secrets
        self._window = Window(config, state, backend)
        self._notes: list[str] = []
        self._has_learned = False

    def request(self, draft: Callable[[ModelInfo], Draft], expected: Expected) -> Effects[Reply]:
        """Return a complete reply. `MalformedCall` says that the server rejected the model's."""
        window, retries = self._window, 0
        window.earlier_count = None
        while True:
            payload, adjustments = draft(self._state.model_info)
            yield self._announce(adjustments)
            remedy: Remedy | None = None
            try:
                reply = yield from self._exchange(payload, expected)
            except ContextOverflow as error:
                remedy = yield from window.room_for_prompt(payload, error)
            except CallCutOff as error:
                remedy = yield from window.room_for_call(payload, error)
            except OllamaError as error:
                if not (isinstance(error, LogprobsRefused) and "logprobs" in payload):
                    yield from self._wait_or_raise(error, retries)
                    retries += 1
                    continue
                reason = "The server refuses `logprobs`; asking without."
                remedy = Remedy(reason, {"logprobs": False})
            else:
                window.was_call_cut = False
                if self._has_learned:  # Only now, since a larger window may not fit in memory.
                    self._backend.remember(self._state.model_info)
                    self._has_learned = False
                if reply.is_cut_off or self._state.model_info.allows_shift:
                    remedy = yield from window.room_for_reply(payload, reply)
            if remedy is None:
                return reply
            yield from self.retry(remedy.reason, **remedy.learned)

    def retry(self, reason: str, is_server_error: bool = False, **learned: Any) -> Effects[None]:
        """Say why the next request is made. `learned` are changes to the `ModelInfo`."""
        if learned:
            self._state.model_info = replace(self._state.model_info, **learned)
            self._has_learned = True
        self._secrets.log.log(logging.WARNING if is_server_error else logging.DEBUG, "%s", reason)
        self._notes.append(reason)
        yield [Retry(reason, is_server_error)]

    def _announce(self, adjustments: list[str]) -> list[Adjusted]:
        new = [reason for reason in adjustments if reason not in self._state.adjustments]
        self._state.adjustments += new
        self._notes += new
        return list(map(Adjusted, new))

    def _exchange(self, payload: Json, expected: Expected) -> Effects[Reply]:
        state, model = self._state, self._config.model
        if cuts_silently := state.model_info.predates(KEEPS_CONTEXT_SINCE):
            self._window.check_prompt(payload)
        body, step = jsonio.encode(payload), state.usage.requests + 1
        reply, self.relay = Reply(), TextRelay(expected)
        request = HttpRequest(
            body, model, payload["stream"], relay=self.relay.events, notes=self._notes
        )
        self.reply, self._notes = reply, []
        yield [Request(step, body)]
        try:
            yield from exchange(self._backend, request, self._secrets, reply)
        finally:
            state.usage += reply.usage
        yield [Response(step, reply.status, reply.body, reply.usage)]
        if fault := reply.fault(model, state.model_info.has_parser):
            raise fault
        if cuts_silently:
            self._window.check_prompt(payload, reply.usage)
        return reply

    def _wait_or_raise(self, error: OllamaError, retries: int) -> Effects[None]:
        # Text that has arrived may have been shown, so only a silent failure is retried.
        has_spoken = self.reply.text or self.reply.thinking
        # The request itself may be what crashes a runner, so that gets one more try only.
        allowed = self._config.retries if error.transient else isinstance(error, RunnerCrashed)
        if has_spoken or retries >= min(allowed, self._config.retries):
            raise error
        yield from self.retry(f"{error} Trying again.", is_server_error=True)
        pause = max(_FIRST_PAUSE * 2**retries, self.reply.retry_after)
        yield from self._backend.sleep(min(pause, _LONGEST_PAUSE))


class TextRelay:
    """Turns one reply's chunks into events, holding back what may be a call or reasoning."""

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
