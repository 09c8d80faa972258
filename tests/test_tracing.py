import asyncio
import json
import subprocess
import sys

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes
from opentelemetry.trace import SpanKind, get_current_span

from ollama_agent import Agent, OllamaError, Tool
from ollama_agent.testing import call, error, reply, scripted
from ollama_agent.tracing import Tracing
from tests.support.fake import DROP
from tests.support.helpers import Bank, approve_all, defer, fail, pause, plus, yes

ADD = call("plus", x=1, y=2)


class Traces:
    def __init__(self):
        self.provider, self.exporter = (
            TracerProvider(shutdown_on_exit=False),
            InMemorySpanExporter(),
        )
        self.provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.hook, self.tracer = Tracing(self.provider), self.provider.get_tracer("test")

    @property
    def spans(self):
        return self.exporter.get_finished_spans()

    def children(self, parent):
        return [s for s in self.spans if s.parent and s.parent.span_id == parent.context.span_id]

    @property
    def errors(self):
        assert all(span.status.is_ok != ("error.type" in span.attributes) for span in self.spans)
        return [(span.name, span.attributes.get("error.type")) for span in self.spans]


@pytest.fixture
def traces(caplog):
    yield Traces()
    # The SDK warns of an attribute that it drops, and a hook that raises is only logged.
    records = caplog.get_records("call")
    assert not [r for r in records if r.name.startswith("opentelemetry") or "on_event" in r.msg]


def test_a_run_is_a_span_under_the_callers_with_one_for_each_request_and_call(run, traces):
    agent = Agent("m", [plus], options={"temperature": 0.5, "num_predict": 99, "stop": ["x"]})
    with scripted(ADD, "It is 3."), traces.tracer.start_as_current_span("request") as request:
        result = run(agent, on_event=traces.hook)
    (whole,) = traces.children(request)
    first, added, second = traces.children(whole)
    assert [(span.name, span.kind) for span in (whole, first, added, second)] == [
        ("invoke_agent", SpanKind.INTERNAL),
        ("chat m", SpanKind.CLIENT),
        ("execute_tool plus", SpanKind.INTERNAL),
        ("chat m", SpanKind.CLIENT),
    ]
    assert dict(second.attributes) == {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "ollama",
        "gen_ai.request.model": "m",
        "gen_ai.request.temperature": 0.5,
        "gen_ai.request.max_tokens": 99,
        "gen_ai.request.stop_sequences": ("x",),
        "gen_ai.request.stream": run.streams,
        "gen_ai.response.model": "m",
        "gen_ai.response.finish_reasons": ("stop",),
        "gen_ai.usage.input_tokens": 3,
        "gen_ai.usage.output_tokens": 3,
    }
    assert added.attributes["gen_ai.tool.call.id"] == result.calls[0].id
    assert whole.attributes["gen_ai.usage.input_tokens"] == result.usage.prompt_tokens


def secretive_run(run, hook):
    agent = Agent("m", [Bank([fail(ValueError("secret"))]).tool], approve=yes, system="secret")
    paying = reply("secret", call("pay", amount=5, note="secret"), thinking="secret")
    with scripted(paying, error(400, "secret")), pytest.raises(OllamaError):
        run(agent, "secret", on_event=hook)


def test_errors_are_marked_and_no_content_is_kept(run, traces):
    secretive_run(run, traces.hook)
    assert traces.errors == [
        ("chat m", None),
        ("execute_tool pay", "failed"),
        ("chat m", "400"),
        ("invoke_agent", "OllamaError"),
    ]
    assert "secret" not in "".join(span.to_json() for span in traces.spans)


def test_content_is_kept_on_request_under_the_conventions_names(run, traces):
    secretive_run(run, Tracing(traces.provider, content=True))
    first, paid, second, whole = traces.spans
    sent = json.loads(second.attributes["gen_ai.input.messages"])
    assert [(each["role"], [part["type"] for part in each["parts"]]) for each in sent] == [
        ("system", ["text"]),
        ("user", ["text"]),
        ("assistant", ["reasoning", "text", "tool_call"]),
        ("tool", ["tool_call_response"]),
    ]
    said = json.loads(first.attributes["gen_ai.output.messages"])
    assert said == [sent[2] | {"finish_reason": "stop"}]
    assert json.loads(paid.attributes["gen_ai.tool.call.arguments"])["note"] == "secret"
    assert "secret" in whole.status.description
    used = {name for span in traces.spans for name in span.attributes if name.startswith("gen_ai")}
    assert used <= set(map(str, vars(gen_ai_attributes).values()))


def test_a_request_that_gets_no_response_ends_its_span(server, make, run, traces, no_backoff):
    server.script(DROP, DROP)
    with pytest.raises(OllamaError):
        run(make(retries=1, on_event=traces.hook))
    assert traces.errors == [*[("chat m", "OllamaError")] * 2, ("invoke_agent", "OllamaError")]


def test_a_stream_that_is_left_ends_its_spans_and_never_becomes_current(traces):
    with scripted("a b c"), Agent("m", on_event=traces.hook).stream("go") as events:
        next(events), next(events)
        assert not get_current_span().is_recording()
    assert traces.errors == [("chat m", "GeneratorExit"), ("invoke_agent", "GeneratorExit")]


def test_a_pause_is_no_error_and_resumes_at_once_keep_their_own_parents(traces):
    async def pay(amount: int):
        """Pay."""
        await asyncio.sleep(0.01)

    agent = Agent("m", [Tool(pay, writes=True)], approve=defer, on_event=traces.hook)

    async def handle():
        with traces.tracer.start_as_current_span("request") as request:
            await agent.aresume(paused.state, approve_all(paused))
        return request

    async def several():
        return await asyncio.gather(*(handle() for _ in range(5)))

    with scripted(call("pay", amount=5), lambda request: "Done."):
        paused = pause(agent.run, "go")
        assert traces.errors == [("chat m", None), ("invoke_agent", None)]
        before = traces.spans[-1].attributes
        requests = asyncio.run(several())
    assert before["ollama_agent.pause.id"] == paused.id
    for request in requests:
        (whole,) = traces.children(request)
        assert [span.name for span in traces.children(whole)] == ["execute_tool pay", "chat m"]
        assert whole.attributes["ollama_agent.run.id"] == before["ollama_agent.run.id"]


def test_calls_that_run_at_once_end_when_they_ended(traces):
    async def slow():
        """Wait."""
        await asyncio.sleep(0.01)

    async def quick():
        """Return."""

    with scripted([call("slow"), call("quick")], "ok"):
        asyncio.run(Agent("m", [slow, quick], on_event=traces.hook).arun("go"))
    calls = sorted(traces.spans[1:3], key=lambda span: span.end_time)
    assert [span.name for span in calls] == ["execute_tool quick", "execute_tool slow"]


def test_a_missing_extra_is_named():
    code = "import sys; sys.modules['opentelemetry'] = None; import ollama_agent.tracing"
    stderr = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "needs the extra 'otel'" in stderr
