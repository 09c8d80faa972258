import json

import pytest

from ollama_agent import Agent, ContextOverflow, tool
from ollama_agent.events import Retry
from ollama_agent.testing import call, error, scripted
from tests.support.helpers import returning

INSTRUCTIONS = [
    {"role": "user", "content": "Always answer in French."},
    {"role": "assistant", "content": "Oui."},
]


@tool(max_result=25_000)
def read(number: int) -> str:
    """Read a file."""
    return f"file {number} ".ljust(24_000, "x")


def reading_twelve_files(request):
    if len(json.dumps(request)) > 100_000:
        return error(400, "the input length exceeds the context length")
    done = sum(message["role"] == "tool" for message in request["messages"])
    return call("read", number=done) if done < 12 else "Fini."


def reader(**settings):
    return Agent("m", [read], options={"num_ctx": 32_768}, max_steps=13, **settings)


def test_old_results_are_dropped_before_any_instruction(run):
    events = []
    with scripted(reading_twelve_files) as model:
        result = run(reader(drop_old_turns=True), history=INSTRUCTIONS, on_event=events.append)
    sent = model.requests[-1]["messages"]
    assert sent[:3] == [*INSTRUCTIONS, {"role": "user", "content": "go"}]
    assert "dropped" in sent[4]["content"] and sent[-1]["content"] == read(11)
    assert [each.output for each in result.calls] == list(map(read, range(12)))
    assert "old tool result" in next(each.reason for each in events if isinstance(each, Retry))


def test_the_model_is_not_told_to_repeat_a_write_whose_result_was_dropped():
    agent = reader(drop_old_turns=True, approve=lambda call: True)
    with scripted(reading_twelve_files) as model:
        agent.replace(tools=[tool(read, writes=True)]).run("go")
    assert "Do not call the tool again" in model.requests[-1]["messages"][2]["content"]


def test_nothing_is_dropped_without_the_setting(run):
    with scripted(reading_twelve_files), pytest.raises(ContextOverflow):
        run(reader())


def test_a_tools_own_max_result_goes_before_the_agents():
    with scripted([call("read", number=1), call("get")], "ok") as model:
        Agent("m", [read, returning("y" * 500)], max_result=100).run("go")
    whole, cut = (message["content"] for message in model.requests[1]["messages"][-2:])
    assert (whole, cut.count("y")) == (read(1), 100)
