"""Examples, `warm`, and keeping the start of the prompt the same from one request to the next."""

import asyncio
import itertools
import json

import pytest

from ollama_agent import Context, DefinitionError, LimitReached, OllamaError, examples, tool
from ollama_agent.examples.shop import get_price
from ollama_agent.testing import scripted
from tests.support.fake import Say, call, capture, render
from tests.support.helpers import plus

SHOES = examples.FIXTURES / "shoes"


def example(name="plus", arguments=None, *ending):
    made = {"function": {"name": name, "arguments": arguments or {"x": 1, "y": 2}}}
    asked = [{"role": "user", "content": "1+2?"}, {"role": "assistant", "tool_calls": [made]}]
    return [
        *asked,
        *(ending or [{"role": "tool", "content": "3"}, {"role": "assistant", "content": "3."}]),
    ]


def test_examples_follow_the_system_prompt_and_stay_out_of_the_result(server, make, run):
    server.script("One", "Two")
    agent = make(plus, get_price, system="S", examples=[SHOES, example()])
    first = run(agent, "a")
    second = run(agent, "b", history=first.messages)
    assert ([m["content"] for m in second.messages], second.calls) == (
        ["S", "a", "One", "b", "Two"],
        [],
    )
    one, two = (request["messages"] for request in server.requests)
    assert [m["role"][0] for m in one] == list("s" + "uata" * 2 + "u")
    assert (one[1]["content"], two[: len(one)]) == ("How much are the shoes?", one)


def test_a_result_and_its_fixture_are_the_same_example(server, make, tmp_path):
    server.script(Say(calls=[("plus", {"x": 1, "y": 2})], thinking="Add."), "3", "a", "b", "c")
    result = make(plus).run("1+2?", record=tmp_path / "first")
    for each in (result.messages, tmp_path / "first"):
        make(plus, examples=[each]).run("go", record=tmp_path / "second")
    # A run that was shown examples is an example without them.
    make(plus, examples=[tmp_path / "second"]).run("go")
    assert (server.bodies[2], len(server.requests[4]["messages"])) == (server.bodies[3], 3)


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ([SHOES], "calls get_price, which is not among"),
        ([example("plus", {"x": "many", "y": 1})], "`x` must be an integer"),
        ([example("plus", None, {"role": "assistant", "content": "3"})], "no result"),
        ([example()[:1]], "end with its reply"),
        (example(), "list of messages"),
    ],
)
def test_an_example_is_checked_when_the_agent_is_defined(make, given, said):
    with pytest.raises(DefinitionError, match=said):
        make(plus, examples=given)


@pytest.mark.parametrize("faults", [set(), {"garbled"}, {"forgetful"}])
@pytest.mark.parametrize("is_async", [False, True])
def test_warming_evaluates_what_a_run_begins_with(server, make, faults, is_async):
    def system(name: Context[str]) -> str:
        return f"Serve {name}."

    server.faults = faults
    server.script(call("plus", x=1, y=1), "Hello")
    agent = make(plus, system=system, examples=[example()], options={"num_ctx": 999}, keep_alive=9)
    asyncio.run(agent.awarm(context="A")) if is_async else agent.warm(context="A")
    assert agent.run("Hi", context="A").calls == []
    warm, real = server.requests
    assert render(real, faults).startswith(render(warm, faults).rpartition("<user>")[0])
    assert (warm["options"], warm["keep_alive"]) == ({"num_ctx": 999, "num_predict": 1}, 9)


def test_warming_reports_a_missing_model_and_is_idle_in_a_test(server, make):
    server.script(capture("model_404"))
    with pytest.raises(OllamaError, match="ollama pull"):
        make().warm()
    with scripted() as model:
        make().warm()
    assert (model.requests, len(server.requests)) == ([], 1)


@pytest.mark.parametrize("faults", [set(), {"garbled"}, {"forgetful"}])
@pytest.mark.parametrize(
    ("settings", "options"),
    [({}, {"output": int}), ({"single_round": True}, {}), ({}, {"tool_choice": "plus"})],
)
def test_each_prompt_goes_on_from_the_one_before(server, make, faults, settings, options):
    server.faults = faults
    server.script(call("plus", x=1, y=1), "2", "2")
    make(plus, **settings).run("go", **options)
    prompts = [render(request, faults) for request in server.requests]
    assert all(later.startswith(earlier) for earlier, later in itertools.pairwise(prompts))


def test_a_typed_answer_that_the_server_takes_for_a_call_is_asked_for_without_tools(
    server, make, run
):
    answer = {"advice": "use plus"}
    server.script("Draft", call("plus", **answer), json.dumps(answer), "Draft", json.dumps(answer))
    agent = make(plus)
    results = [run(agent, output=dict[str, str]) for _ in "ab"]
    assert [(result.output, result.calls) for result in results] == [(answer, [])] * 2
    assert ["tools" in request for request in server.requests] == [True, True, False, True, False]


@pytest.mark.parametrize(
    "text", ["```json\n[1]\n```", "\n```\n[1]```\n", "<think>\nOne.\n</think>\n[1]"]
)
def test_a_typed_answer_may_be_fenced(server, make, run, text):
    server.script(text)
    assert run(make(), output=list[int]).output == [1]


@pytest.mark.parametrize(
    ("settings", "requests"), [({}, 4), ({"max_steps": 3}, 3), ({"max_repeats": 7}, 7)]
)
@pytest.mark.parametrize("faults", [set(), {"garbled"}, {"forgetful"}])
def test_a_model_that_repeats_itself_is_asked_without_tools(
    server, make, run, faults, settings, requests
):
    server.faults = faults
    server.respond = lambda r: call("plus", x=1, y=2) if "Tools:" in render(r, faults) else Say("3")
    result = run(make(plus, **settings))
    assert (result.text, len(server.requests)) == ("3", requests)
    assert server.requests[-1]["messages"][-1]["content"].startswith("Answer in plain words")
    assert [message["role"] for message in result.messages[-2:]] == ["tool", "assistant"]


def test_a_repeatable_tool_may_be_polled_up_to_the_step_limit(server, make):
    server.respond = lambda request: call("status") if "tools" in request else Say("Gave up.")
    status = tool(lambda: "running", name="status", description="Poll.", repeatable=True)
    with pytest.raises(LimitReached, match="max_steps"):
        make(status).run("go")


def test_an_examples_results_stay_with_their_calls(server, make):
    calls = [{"id": x, "function": {"name": "plus", "arguments": {"x": x, "y": 0}}} for x in "12"]
    results = [{"role": "tool", "tool_call_id": x, "content": x} for x in "21"]
    asked = [{"role": "user", "content": "Add."}, {"role": "assistant", "tool_calls": calls}]
    server.script("ok")
    make(plus, examples=[[*asked, *results, {"role": "assistant", "content": "Done."}]]).run("go")
    assert [message["content"] for message in server.requests[0]["messages"][2:4]] == ["1", "2"]


def test_examples_must_be_a_list(make):
    with pytest.raises(DefinitionError, match="must be a list"):
        make(plus, examples=4)
