"""Events as JSON."""

import json

import pytest

from ollama_agent import Image, OllamaError
from ollama_agent.events import as_json
from tests.support.fake import call, error
from tests.support.helpers import returning


@pytest.fixture
def events(server, make, no_backoff):
    inner = make(returning(Image(b"picture")), system="Inner secret")
    router = make(inner.as_tool(name="ask", description="Ask."), system="Outer secret")
    server.script(call("ask", prompt="Hi"), call("get"), error(503, "busy at 10.0.0.7"), "A cat.")
    server.script(error(400, "bad at 10.0.0.7"))
    seen = []
    with pytest.raises(OllamaError), router.stream("go", on_event=seen.append) as stream:
        seen.extend(stream)
    return seen


def test_payloads_and_causes_are_left_out_unless_asked_for(events):
    def dumped(**options):
        return json.dumps([as_json(event, **options) for event in events])

    private = "Outer secret", "Inner secret", "cGljdHVyZQ==", "10.0.0.7"
    assert [each in dumped() for each in private] == [False] * 4
    assert [each in dumped(payloads=True) for each in private] == [True, True, True, False]
    assert [each in dumped(causes=True) for each in private] == [False, False, False, True]


def test_each_has_a_type(events):
    kinds = "run_started request response tool_call tool_result retry text nested run_ended"
    assert {as_json(event)["type"] for event in events} == set(kinds.split())
