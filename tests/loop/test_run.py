import asyncio
import dataclasses
import json
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

import pytest
from pydantic import BaseModel, Field

from ollama_agent import Agent, DefinitionError, IncompleteReply, LimitReached, tool
from ollama_agent.events import Request, Response, Text, Thinking, ToolCall, ToolResult
from ollama_agent.examples.shop import get_price
from tests.support.fake import Raw, Say, call, capture, text_line, until_hang_up
from tests.support.helpers import plus, returning


def test_a_direct_answer_takes_one_request(server, make, run):
    server.script(Say("Hello", thinking="Hmm", end={"eval_count": 5}))
    result = run(
        make(plus, system="Be brief.", options={"seed": 1}, think=True, keep_alive=0),
        "Hi",
        images=[b"png"],
    )
    assert (result.text, result.thinking, result.calls, result.usage.total_tokens) == (
        "Hello",
        "Hmm",
        [],
        25,
    )
    (request,) = server.requests
    assert request["messages"][1] == {"role": "user", "content": "Hi", "images": ["cG5n"]}
    wanted = {
        "stream": run.streams,
        "truncate": False,
        "shift": False,
        "think": True,
        "keep_alive": 0,
    }
    assert request | wanted | {"options": {"seed": 1}} == request


def test_results_follow_their_calls_in_order(server, make, run):
    async def slow(x: int) -> dict:
        """Wait."""
        await asyncio.sleep(0.01)
        return {"x": x, "unit": "°C"}

    server.script(
        Say("Let me see.", [("slow", {"x": 1}), ("plus", {"x": "7", "y": "5"})]),
        call("plus", x=1, y=1),
        "Done",
    )
    result = run(make(plus, slow))
    assert [(c.name, c.arguments, c.output, c.status) for c in result.calls] == [
        ("slow", {"x": 1}, {"x": 1, "unit": "°C"}, "ok"),
        ("plus", {"x": 7, "y": 5}, 12, "ok"),
        ("plus", {"x": 1, "y": 1}, 2, "ok"),
    ]
    sent = server.requests[-1]["messages"]
    assert sent[1]["tool_calls"][1] == {
        "id": "id1",
        "function": {"name": "plus", "arguments": {"x": "7", "y": "5"}},
    }
    assert sent[2:4] == [
        {
            "role": "tool",
            "content": '{"x": 1, "unit": "°C"}',
            "tool_name": "slow",
            "tool_call_id": "id0",
        },
        {"role": "tool", "content": "12", "tool_name": "plus", "tool_call_id": "id1"},
    ]
    assert result.messages == [*sent, {"role": "assistant", "content": "Done"}]


def test_calls_on_separate_lines_all_run(server, make, run):
    server.script(capture("parse_two_stream"), "Done")
    echo = tool(lambda x: x, name="get_price", description="Echo.")
    assert [c.output for c in run(make(echo)).calls] == ["1", "2"]


def test_events_come_in_order(server, make):
    server.script(call("plus", x=1, y=2), Say("3", thinking="so"))
    with make(plus).stream("go") as events:
        seen = list(events)
    assert list(map(type, seen)) == [
        Request,
        Response,
        ToolCall,
        ToolResult,
        Request,
        Thinking,
        Text,
        Response,
    ]
    assert [event.body for event in seen if isinstance(event, Request)] == server.bodies
    assert (seen[2].call.status, seen[3].call.output, events.result.text) == ("pending", 3, "3")


def test_an_unfinished_stream_has_no_result(server, make):
    server.script(Raw([text_line("Half"), until_hang_up(server)]))
    with make().stream("go") as events:
        next(event for event in events if isinstance(event, Text))
    assert server.hung_up.wait(20)
    assert events.so_far.text == "Half"
    with pytest.raises(IncompleteReply):
        _ = events.result


def test_history_continues_without_a_second_system_prompt(server, make, run):
    server.script("One", "Two")
    agent = make(system="S")
    first = run(agent, "a")
    assert [m["content"] for m in run(agent, "b", history=first.messages).messages] == [
        "S",
        "a",
        "One",
        "b",
        "Two",
    ]
    assert len(first.messages) == 3


def test_single_round_runs_no_second_round(server, make, run):
    server.script(call("plus", x=1, y=1), call("plus", x=2, y=2), "2")
    result = run(make(plus, single_round=True))
    assert [c.status for c in result.calls] == ["ok", "denied"]
    assert ["tools" in request for request in server.requests] == [True, True, False]


def test_an_agent_is_immutable():
    tools, options = [plus], {"stop": ["a"]}
    first = Agent("m", tools, options=options, host="one", headers={"authorization": "secret"})
    second = first.replace(tools=[get_price])
    tools.clear()
    options["stop"].clear()
    assert (list(first.toolbox), list(second.toolbox), first.options) == (
        ["plus"],
        ["get_price"],
        {"stop": ["a"]},
    )
    with pytest.raises(dataclasses.FrozenInstanceError):
        first.model = "other"
    assert (dict(second.headers), dict(first.replace(host="two").headers)) == (
        {"authorization": "secret"},
        {},
    )
    assert "secret" not in repr(first)


@pytest.mark.parametrize(
    "options",
    [
        {"history": [{"content": "x"}]},
        {"history": "text"},
        {"tool_choice": "nope"},
        {"images": ["absent.png"]},
        {"output": sqlite3.Connection},
        {"at": 1},
        {"replay": ""},
    ],
)
def test_bad_arguments_are_named_before_anything_is_sent(server, make, options):
    with pytest.raises(DefinitionError):
        make(plus).run("go", **options)
    assert server.headers == []


@pytest.mark.parametrize(
    ("asked", "told"),
    [
        (call("find"), "there is no tool 'find'. The tools are: plus, get."),
        (call("plus", x=1), "`y` is required"),
        (call("plus", x=1, y=2, force=True), "`force` is not allowed: use only x, y"),
        (call("plus", x="seven", y=2), '`x` must be an integer, not "seven"'),
        (call("get", content="{}"), "it takes no arguments"),
        (Say(calls=[("plus", [1, 2])]), "must be an object"),
    ],
)
def test_a_bad_call_is_corrected_and_the_run_goes_on(server, make, run, asked, told):
    server.script(asked, call("plus", x=1, y=2), "3")
    result = run(make(plus, returning(1)))
    assert [c.status for c in result.calls] == ["invalid", "ok"]
    assert told in server.requests[1]["messages"][-1]["content"]


def test_a_tool_that_raises_has_failed(server, make, run):
    def divide(x: int) -> float:
        """Divide."""
        return 1 / x

    server.script(call("divide", x=0), "Sorry")
    (failed,) = run(make(divide)).calls
    assert (failed.status, failed.output) == (
        "failed",
        "Error: ZeroDivisionError: division by zero",
    )


class Weather(BaseModel):
    city: str
    degrees: Annotated[int, Field(le=60)]
    code: Annotated[str, Field(pattern=r"^(?:\d{3})$", max_length=5000)] = "000"


@pytest.mark.parametrize(
    ("value", "status", "content"),
    [
        ([{"a": None}], "ok", '[{"a": null}]'),
        (Weather(city="Oslo", degrees=1), "ok", '{"city": "Oslo", "degrees": 1, "code": "000"}'),
        (float("nan"), "ok", "NaN"),
        ("bad\udcff", "ok", "bad\\udcff"),
        (object(), "failed", "The tool ran, but its result (object) has no JSON form."),
    ],
)
def test_results_go_out_as_text_or_json(server, make, value, status, content):
    server.script(call("get"), "ok")
    assert make(returning(value)).run("go").calls[0].status == status
    assert server.requests[1]["messages"][-1]["content"] == content


def test_an_oversized_result_is_cut_for_the_model_only(server, make, run):
    server.script(call("get"), "ok")
    result = run(make(returning("a" * 900 + "z" * 100), max_result=100))
    assert len(result.calls[0].output) == 1000
    assert result.messages[2]["content"] == "a" * 75 + "\n[... 900 characters cut ...]\n" + "z" * 25


def test_a_sync_tool_runs_on_the_callers_thread(server, make):
    database = sqlite3.connect(":memory:")
    query = tool(lambda: database.execute("select 1").fetchone(), name="get", description="Query.")
    server.script(call("get"), "ok")
    assert make(query, max_seconds=60).run("go").calls[0].output == [1]
    database.close()


def test_reads_run_concurrently_in_arun(server, make):
    both = threading.Barrier(2, timeout=20)
    meet = tool(lambda name: (both.wait(), name)[1], name="meet", description="Meet.")
    server.script(Say(calls=[("meet", {"name": "a"}), ("meet", {"name": "b"})]), "ok")
    assert [c.output for c in asyncio.run(make(meet).arun("go")).calls] == ["a", "b"]


@pytest.mark.parametrize("start", ["agent.run('go')", "asyncio.run(agent.arun('go'))"])
def test_a_timed_out_tool_does_not_keep_the_process_alive(server, start):
    server.script(call("hang"), "ok")
    program = f"""
import asyncio, time
from ollama_agent import Agent, tool
hang = tool(lambda: time.sleep(3600), name="hang", description="Hang.", timeout=0.05)
agent = Agent("m", [hang], host="{server.url}")
print({start}.calls[0].output)"""
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, timeout=60
    )
    assert done.stdout == "Error: TimeoutError: the tool took too long\n"


@pytest.mark.parametrize(
    ("settings", "requests", "said"),
    [
        ({"max_steps": 3}, 3, "max_steps"),
        ({"max_total_tokens": 60}, 2, "max_total_tokens"),
        ({}, 5, "repeats one call: plus"),
    ],
)
def test_limits_end_with_the_run_so_far(server, make, run, settings, requests, said):
    server.respond = lambda request: call("plus", x=4, y=4)
    with pytest.raises(LimitReached, match=said) as caught:
        run(make(plus, **settings))
    result = caught.value.result
    assert len(server.requests) == result.usage.requests == requests
    assert [c.status for c in result.calls] == ["ok"] * (requests - 1) + ["denied"]
    assert result.messages[-1]["role"] == "tool"


def test_the_time_limit_interrupts_a_silent_server(server, make, run):
    server.respond = lambda request: Raw([until_hang_up(server)])
    with pytest.raises(LimitReached, match="max_seconds"):
        run(make(max_seconds=0.2))


@pytest.mark.parametrize("rolls", [[4, 4, 4], [1, 2, 1, 2, 1, 2, 1]])
def test_rolling_a_die_is_not_a_loop(server, make, run, rolls):
    server.script(*[call("roll")] * len(rolls), "Done")
    die = iter(rolls)
    assert [
        c.output for c in run(make(tool(lambda: next(die), name="roll", description="Roll."))).calls
    ] == rolls


def test_one_agent_serves_many_threads_and_tasks(server, make):
    def respond(request):
        last = request["messages"][-1]
        return (
            call("plus", x=int(last["content"]), y=1)
            if last["role"] == "user"
            else Say(last["content"])
        )

    async def gather():
        return await asyncio.gather(*(agent.arun(str(n)) for n in range(20)))

    server.respond, agent = respond, make(plus)
    with ThreadPoolExecutor(10) as pool:
        tasks = pool.submit(asyncio.run, gather())
        results = [*pool.map(agent.run, map(str, range(20))), *tasks.result()]
    assert [result.text for result in results] == [str(n + 1) for n in range(20)] * 2
    assert server.lookups.count("/api/version") == 1


def test_cancelling_closes_the_request(server, make):
    async def cancel():
        started = threading.Event()
        server.script(Raw([lambda _: started.set(), until_hang_up(server)]))
        task = asyncio.create_task(make().arun("go"))
        await asyncio.to_thread(started.wait, 20)
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled(), await asyncio.to_thread(server.hung_up.wait, 20)

    assert asyncio.run(cancel()) == (True, True)


def test_a_typed_answer_is_formatted_only_at_the_end(server, make, run):
    answers = ['{"city": "Oslo", "degrees": 99}', '{"city": "Oslo", "degrees": 9}']
    server.script(call("plus", x=4, y=5), "It is 9 degrees.", *answers)
    assert run(make(plus), output=Weather).output == Weather(city="Oslo", degrees=9)
    assert [("tools" in r, "format" in r) for r in server.requests] == [(True, False)] * 2 + [
        (True, True)
    ] * 2
    assert server.requests[2]["format"]["properties"]["code"] == {"type": "string"}
    assert (
        "`degrees`: Input should be less than or equal to 60"
        in server.requests[3]["messages"][-1]["content"]
    )


def test_a_typed_answer_is_asked_for_a_bounded_number_of_times(server, make, run):
    server.respond = lambda request: Say("{}")
    with pytest.raises(IncompleteReply, match="does not fit its schema"):
        run(make(), output=Weather)
    assert len(server.requests) == 3


def test_format_is_enforced_and_its_json_is_not_taken_for_a_call(server, make, run):
    answer = {"name": "plus", "arguments": {}}
    server.script("Draft", "{}", json.dumps(answer))
    result = run(make(plus, format={"type": "object", "required": ["name"]}))
    assert (result.output, result.calls) == (answer, [])


def test_a_repeated_call_between_productive_ones_is_not_a_loop(server, make):
    server.script(
        *(each for n in range(6) for each in (call("get"), call("plus", x=n, y=n))), "Done"
    )
    assert make(plus, returning(1), max_steps=20).run("go").text == "Done"


def test_async_tools_keep_their_event_loop_between_calls(server, make):
    async def loop_id() -> int:
        """Tell."""
        loops.append(asyncio.get_running_loop())

    loops = []
    server.script(call("loop_id"), call("loop_id"), "ok")
    make(loop_id).run("go")
    assert loops[0] is loops[1]


def test_a_quick_result_is_not_held_up_by_a_slow_one(server, make):
    async def slow() -> str:
        """Wait until the other result has been seen."""
        await asyncio.wait_for(seen.wait(), 20)
        return "late"

    async def outputs():
        async with make(slow, plus).astream("go") as events:
            return [
                (seen.set(), event.call.output)[1]
                async for event in events
                if isinstance(event, ToolResult)
            ]

    seen = asyncio.Event()
    server.script(Say(calls=[("slow", {}), ("plus", {"x": 1, "y": 1})]), "ok")
    assert asyncio.run(outputs()) == [2, "late"]


def test_aevents_gives_the_events_of_unstreamed_requests(server, make):
    async def collect():
        async with make(plus).aevents("go") as events:
            return [type(event).__name__ async for event in events], events.result.text

    server.script(call("plus", x=1, y=2), Say("Three."))
    kinds, text = asyncio.run(collect())
    assert (text, {"ToolCall", "ToolResult", "Text"} <= set(kinds)) == ("Three.", True)
    assert [request["stream"] for request in server.requests] == [False, False]
