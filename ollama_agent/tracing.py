"""Turn a run's events into OpenTelemetry spans, named as its GenAI conventions name them."""

import threading
from dataclasses import dataclass, field
from typing import Any

from ._util import extras, jsonio
from ._util.text import one_line
from .errors import Paused
from .events import HookEvent, Request, Response, Retry, RunEnded, RunStarted, ToolResult
from .results import Call, Json, Usage
from .statuses import is_error
from .tools.calls import as_text
from .wire.messages import messages_of, objects
from .wire.reply import Reply

try:
    from opentelemetry import trace
except ImportError:
    extras.require("otel")
    raise

_OPTIONS = {
    "num_predict": "max_tokens",
    "stop": "stop_sequences",
    **{name: name for name in ("temperature", "top_k", "top_p", "seed")},
    **{name: name for name in ("frequency_penalty", "presence_penalty")},
}


@dataclass
class _OpenRun:
    span: trace.Span
    model: str
    usage: Usage = field(default_factory=Usage)
    chat: trace.Span | None = None
    """The request that has no response yet."""
    calls: dict[str, trace.Span] = field(default_factory=dict)
    """The calls that an agent has started in. Other calls get their spans when they end."""


class Tracing:
    """An `on_event` hook that makes a span for each run, request and call.

    One hook serves any number of runs at once. `provider` is by default the global one. Only with
    `content` do spans hold prompts, answers, arguments, results and error messages.
    """

    def __init__(self, provider: trace.TracerProvider | None = None, *, content: bool = False):
        self._tracer = trace.get_tracer("ollama_agent", tracer_provider=provider)
        self._content = content
        self._settings = provider, content
        self._lock = threading.Lock()
        self._runs: dict[str, _OpenRun] = {}

    def __eq__(self, other: object) -> bool:
        """Equal hooks make the same spans, so an agent inside a tool uses only the outer one."""
        return isinstance(other, Tracing) and self._settings == other._settings

    def __hash__(self) -> int:
        return hash(self._settings)

    def __call__(self, event: HookEvent) -> None:
        """Start or end the span that this event belongs to."""
        if isinstance(event, RunStarted):
            attributes = _operation("invoke_agent", event.model)
            attributes["ollama_agent.run.id"] = event.run_id
            parent = None
            if event.call and (outer := self._runs.get(event.parent_id)):
                parent = trace.set_span_in_context(self._call(outer, event.call, event.called_at))
            span = self._tracer.start_span("invoke_agent", parent, attributes=attributes)
            self._runs[event.invocation_id] = _OpenRun(span, event.model)
            return
        run = self._runs[event.invocation_id]
        match event:
            case Request():
                self._start_chat(run, jsonio.decode(event.body))
            case Response():
                self._end_chat(run, event)
            case Retry():
                self._fail_chat(run, "OllamaError")
            case ToolResult():
                self._end_call(run, event)
            case RunEnded():
                self._end_run(self._runs.pop(event.invocation_id), event.error)

    def _start_chat(self, run: _OpenRun, request: Json) -> None:
        options = request.get("options", {})
        attributes = _operation("chat", run.model)
        for name in _OPTIONS.keys() & options.keys():
            attributes[f"gen_ai.request.{_OPTIONS[name]}"] = options[name]
        attributes["gen_ai.request.stream"] = request["stream"]
        if "format" in request:
            attributes["gen_ai.output.type"] = "json"
        if self._content:
            messages = list(map(_message, messages_of(request)))
            attributes["gen_ai.input.messages"] = jsonio.compact(messages)
        parent = trace.set_span_in_context(run.span)
        kind = trace.SpanKind.CLIENT
        run.chat = self._tracer.start_span(f"chat {run.model}", parent, kind, attributes)

    def _end_chat(self, run: _OpenRun, response: Response) -> None:
        reply = Reply.parse(response.body, response.status)
        run.usage += response.usage
        if fault := reply.fault(run.model):
            kind = type(fault).__name__ if response.status == 200 else str(response.status)
            return self._fail_chat(run, kind, str(fault))
        span = run.chat
        run.chat = None
        reason = reply.last.get("done_reason", "stop")
        assert span
        span.set_attributes(_tokens(response.usage))
        span.set_attribute("gen_ai.response.model", reply.last.get("model", run.model))
        span.set_attribute("gen_ai.response.finish_reasons", [reason])
        if self._content:
            said = _message(reply.merged()["message"]) | {"finish_reason": reason}
            span.set_attribute("gen_ai.output.messages", jsonio.compact([said]))
        return span.end()

    def _fail_chat(self, run: _OpenRun, kind: str, message: str = "") -> None:
        span = run.chat
        run.chat = None
        if span:
            self._set_error(span, kind, message)
            span.end()

    def _call(self, run: _OpenRun, call: Call, started_at: float) -> trace.Span:
        """Return a call's span, and start it if that has not been done."""
        name = one_line(call.name, 128)
        attributes = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": name,
            "gen_ai.tool.type": "function",
            "gen_ai.tool.call.id": call.id,
        }
        if self._content:
            attributes["gen_ai.tool.call.arguments"] = jsonio.compact(call.arguments)
        with self._lock:  # A tool may start agents on several threads.
            run.calls[call.id] = run.calls.get(call.id) or self._tracer.start_span(
                f"execute_tool {name}",
                trace.set_span_in_context(run.span),
                attributes=attributes,
                start_time=int(started_at * 1e9),
            )
            return run.calls[call.id]

    def _end_call(self, run: _OpenRun, result: ToolResult) -> None:
        call = result.call
        span = self._call(run, call, result.ended_at - result.seconds)
        span.set_attribute("ollama_agent.call.status", call.status)
        if self._content:
            span.set_attribute("gen_ai.tool.call.result", as_text(call.output))
        if is_error(call.status):
            self._set_error(span, call.status, as_text(call.output))
        run.calls.pop(call.id).end(int(result.ended_at * 1e9))

    def _end_run(self, run: _OpenRun, error: BaseException | None) -> None:
        if isinstance(error, Paused):
            run.span.set_attribute("ollama_agent.pause.id", error.id)
        elif error:
            self._fail_chat(run, type(error).__name__, str(error))
            self._set_error(run.span, type(error).__name__, str(error))
        for span in run.calls.values():
            span.end()
        run.span.set_attributes(_tokens(run.usage))
        run.span.end()

    def _set_error(self, span: trace.Span, kind: str, message: str) -> None:
        span.set_attribute("error.type", kind)
        # A message may quote what the user or the model wrote.
        span.set_status(trace.StatusCode.ERROR, message if self._content else None)


def _operation(name: str, model: str) -> dict[str, Any]:
    return {
        "gen_ai.operation.name": name,
        "gen_ai.provider.name": "ollama",
        "gen_ai.request.model": model,
    }


def _tokens(usage: Usage) -> dict[str, int]:
    return {
        "gen_ai.usage.input_tokens": usage.prompt_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
    }


def _message(message: Json) -> Json:
    """Convert a message to the conventions' role and parts. Images are left out."""
    role = message.get("role", "assistant")
    text = message.get("content")
    if role == "tool":
        parts = [
            {"type": "tool_call_response", "id": message.get("tool_call_id"), "response": text}
        ]
    else:
        said = {"reasoning": message.get("thinking"), "text": text}
        parts = [{"type": kind, "content": content} for kind, content in said.items() if content]
    for call in objects(message.get("tool_calls")):
        name = call["function"]["name"]
        arguments = call["function"].get("arguments")
        parts.append(
            {"type": "tool_call", "id": call.get("id"), "name": name, "arguments": arguments}
        )
    return {"role": role, "parts": parts}
