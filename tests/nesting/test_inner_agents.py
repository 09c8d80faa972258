"""An agent inside a tool belongs to the run around it."""

import asyncio
import json
import pickle
import queue
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from pydantic import BaseModel

from ollama_agent import (
    Agent,
    Context,
    Defer,
    DefinitionError,
    Deny,
    FixtureError,
    IdempotencyKey,
    OllamaError,
    Paused,
    ReplayMismatch,
    Tool,
)
from ollama_agent.evals import Case, evaluate
from ollama_agent.events import Nested, RunStarted, Text, ToolResult
from ollama_agent.recording.store import load
from ollama_agent.tracing import Tracing
from tests.support.fake import Say, call, error, together
from tests.support.helpers import PAY, Bank, approve_all, defer, fail, pause, plus, statuses, yes

ASK = call("billing", prompt="Pay 5")
REFUND = ASK, PAY, "Paid.", "Done."
POOL = ThreadPoolExecutor(1)
POOL.submit(int).result()  # Its worker is older than any call.


def on_new_thread(job):
    done = []
    thread = threading.Thread(target=copy_context().run, args=[lambda: done.append(job())])
    thread.start()
    thread.join()
    return done[0]


PLACES = {
    "here": lambda job: job(),
    "pool": lambda job: POOL.submit(copy_context().run, job).result(),
    "thread": on_new_thread,
    "to_thread": lambda job: asyncio.run(asyncio.to_thread(job)),
}


def as_tool(agent, **options):
    return agent.as_tool(name="billing", description="Handles payments.", **options)


def as_function(agent, place=PLACES["here"]):
    def billing(prompt: str) -> str:
        """Handles payments."""
        return place(lambda: agent.run(prompt).text)

    return billing


WAYS = {"as_tool": as_tool} | {
    name: lambda agent, place=place: as_function(agent, place) for name, place in PLACES.items()
}


@pytest.fixture(params=WAYS)
def wrap(request):
    return WAYS[request.param]


@pytest.fixture
def bank():
    return Bank()


@pytest.fixture
def worker():
    """Runs jobs on a thread that nothing ties to the call which feeds it."""
    jobs, results = queue.Queue(), queue.Queue()

    def work():
        for job in iter(jobs.get, None):
            try:
                results.put(job())
            except ReplayMismatch as mismatch:
                results.put(str(mismatch))

    threading.Thread(target=work).start()
    yield lambda job: jobs.put(job) or results.get()
    jobs.put(None)


@pytest.mark.parametrize("run_tools", [False, "reads"])
def test_a_replay_never_goes_live(server, make, run, bank, wrap, tmp_path, run_tools):
    router = make(wrap(make(bank.tool, approve=yes)))
    server.script(*REFUND)
    recorded = run(router, record=tmp_path)
    sent = len(server.headers)
    replayed = run(router, replay=tmp_path, run_tools=run_tools)
    assert (replayed, bank.paid, len(server.headers)) == (recorded, [5], sent)
    assert recorded.usage.requests == 4
    assert [step.caller for step in load(tmp_path).steps] == [None, (1, 0), (1, 0), None]


def test_an_inner_change_is_shown_at_its_own_step(server, make, bank, tmp_path):
    def catching(agent):
        def billing(prompt: str) -> str:
            """Handles payments."""
            try:
                return agent.run(prompt).text
            except ReplayMismatch:
                return "Paid."

        return billing

    for wrap in (as_tool, catching):
        server.script(*REFUND)
        make(wrap(make(bank.tool, system="Be kind.", approve=yes))).run("go", record=tmp_path)
        changed = make(wrap(make(bank.tool, system="Be terse.")))
        with pytest.raises(ReplayMismatch, match=r"(?s)at step 2 .*Be kind.*Be terse"):
            changed.run("go", replay=tmp_path, run_tools=wrap is catching and "reads")


def test_an_evaluation_holds_back_and_counts(server, make, bank, wrap):
    server.script(*REFUND)
    (trial,) = (
        evaluate(make(wrap(make(bank.tool, approve=yes))), [Case(prompt="go")]).models[0].trials
    )
    assert (bank.paid, trial.requests, trial.passed) == ([], 4, True)


def test_a_case_gives_results_to_an_inner_agent(server, make, bank):
    server.script(*REFUND)
    evaluate(make(as_tool(make(bank.tool))), [Case(prompt="go", results={"pay": "Receipt 7"})])
    assert server.requests[2]["messages"][-1]["content"] == "Receipt 7"


def test_a_worker_behind_a_queue_is_held_back_too(server, make, bank, worker, tmp_path):
    router = make(as_function(make(bank.tool, approve=yes), worker))
    server.script(*REFUND * 2)
    evaluate(router, [Case(prompt="go")])
    router.run("go", record=tmp_path)
    with pytest.raises(ReplayMismatch, match="copy_context"):
        router.run("go", replay=tmp_path, run_tools="reads")
    assert (bank.paid, len(server.requests)) == ([5], 8)


def test_another_run_beside_a_call_stays_apart(server, make, worker, tmp_path):
    server.script(ASK, "Someone else's.", "Done.")
    seen = []
    result = make(as_function(make(), worker), on_event=seen.append).run("go", record=tmp_path)
    assert (result.usage.requests, len(load(tmp_path).steps)) == (2, 2)
    assert len({event.run_id for event in seen}) == 1


def test_a_run_between_two_events_is_outside_the_call(server, make):
    server.respond = lambda request: (
        ASK if request["messages"][-1]["content"] == "go" else Say("Hi")
    )
    with make(as_tool(make())).events("go") as events:
        assert [make().run("Other").text for event in events if isinstance(event, Nested)]
    assert events.result.usage.requests == 3


def test_a_pause_in_a_function_names_as_tool(server, make, run, bank):
    server.script(ASK, PAY)
    with pytest.raises(DefinitionError, match="as_tool") as caught:
        run(make(as_function(make(bank.tool, approve=defer), PLACES["pool"])))
    assert isinstance(caught.value.__cause__, Paused) and bank.paid == []


@pytest.mark.parametrize("depth", [1, 2])
def test_an_inner_pause_is_the_outer_runs(server, make, run, bank, tmp_path, depth):
    router = make(bank.tool, plus)
    for _ in range(depth):
        router = make(as_tool(router))
    router = router.replace(approve=defer)
    server.script(*[ASK] * depth, together(call("plus", x=1, y=1), PAY), call("pay", amount=6))
    server.script("Paid.", *["Done."] * depth)

    def play(**fixture):
        first = pause(run, router, **fixture)
        assert [(each.name, each.arguments) for each in first.calls] == [("pay", {"amount": 5})]
        second = pause(run.resume, router, first.state, approve_all(first), **fixture)
        assert second.id != first.id
        return run.resume(router, second.state, {second.calls[0].id: Deny("No.")}, **fixture)

    result = play(record=tmp_path)
    assert (result.text, statuses(result), bank.paid) == ("Done.", ["ok"], [5])
    assert result.usage.requests == len(server.requests) == 3 + 2 * depth
    assert "Reason: No." in server.requests[depth + 2]["messages"][-1]["content"]
    assert play(replay=tmp_path) == result and bank.paid == [5]


def test_no_decision_leaves_it_paused_and_two_resumes_write_once(server, make, bank):
    router = make(as_tool(make(bank.tool, approve=defer)))
    server.script(ASK, PAY, *["Paid.", "Done."] * 2)
    paused = pause(router.run, "go")
    assert pause(router.resume, paused.state, {}).id == paused.id
    for _ in range(2):
        assert router.resume(paused.state, approve_all(paused)).text == "Done."
    assert bank.paid == [5]
    with pytest.raises(DefinitionError, match="not an `as_tool`"):
        make(Tool(as_function(make()), writes=True)).resume(paused.state, approve_all(paused))


def test_later_calls_wait_for_a_paused_agent(server, make, run, bank):
    own = Bank()
    router = make(as_tool(make(Tool(bank.pay, name="send", writes=True))), own.tool, approve=defer)
    server.script(together(ASK, PAY, call("billing", prompt="More")), call("send", amount=1))
    paused = pause(run, router)
    assert [each.name for each in paused.calls] == ["send", "pay"]
    again = pause(run.resume, router, paused.state, {paused.calls[1].id: True})
    assert (own.paid, [each.name for each in again.calls]) == ([], ["send"])
    server.script("Sent.", "No more.", "Done.")
    result = run.resume(router, again.state, approve_all(again))
    assert (statuses(result), bank.paid, own.paid) == (["ok"] * 3, [1], [5])


PROGRAM = '''
import sys
from pathlib import Path
from ollama_agent import Agent, Defer, Paused, tool

@tool(writes=True)
def pay(amount: int) -> str:
    """Pay."""
    with open("paid", "a") as file:
        print(amount, file=file)
    return "paid"

host = sys.argv[1] if __name__ == "__main__" else "127.0.0.1:9"
billing = Agent("m", [pay], host=host).as_tool(name="billing", description="Pays.")
agent = Agent("m", [billing], host=host, approve=lambda call: Defer())
if sys.argv[2:] == ["start"]:
    try:
        agent.run("go", record="run")
    except Paused as paused:
        Path("state").write_text(paused.state)
        print(paused.calls[0].id)
elif __name__ == "__main__":
    print(agent.resume(Path("state").read_text(), {sys.argv[2]: True}, record="run").text)
'''


def test_a_router_resumes_in_another_process_and_replays(server, cli, tmp_path, monkeypatch):
    def program(argument):
        command = [sys.executable, "router.py", server.url, argument]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()

    monkeypatch.chdir(tmp_path)
    (tmp_path / "router.py").write_text(PROGRAM)
    server.script(*REFUND)
    assert (program(program("start")), len(server.requests)) == ("Done.", 4)
    replayed = cli("replay", "run", "--agent", "router.py")
    assert (replayed.stdout, (tmp_path / "paid").read_text()) == ("Done.\n", "5\n")
    assert "  → pay(amount=5)" in replayed.stderr
    shown = cli("show", "run").stdout
    order = [
        "call      billing",
        "      step 2",
        "        call      pay",
        "      step 3",
        "\nstep 4",
    ]
    assert sorted(order, key=shown.index) == order


def test_a_write_is_made_once_however_often_the_router_asks(server, make, run, bank, tmp_path):
    router = make(as_tool(make(bank.tool)), bank.tool, approve=yes)
    server.script(
        ASK, PAY, "Paid.", call("billing", prompt="Again"), PAY, "Was paid.", PAY, "Done."
    )
    result = run(router, record=tmp_path)
    assert (bank.paid, statuses(result)) == ([5], ["ok", "ok", "denied"])
    assert run(router, replay=tmp_path) == result


def test_two_resumes_give_a_later_agents_write_one_key(server, make, bank):
    keys = []

    def send(key: IdempotencyKey) -> str:
        """Send."""
        keys.append(key)
        return "sent"

    router = make(as_tool(make(Tool(send, writes=True), approve=yes)), bank.tool, approve=defer)
    server.script(PAY, *[ASK, call("send"), "Sent.", "Done."] * 2)
    paused = pause(router.run, "go")
    for _ in range(2):
        router.resume(paused.state, approve_all(paused))
    assert len(keys) == 1


def test_an_agent_that_fails_tells_of_its_writes(server, make, bank):
    server.script(ASK, PAY, PAY, "Done.", ASK, call("pay", amount=6), error(404, "not found"))
    router = make(as_tool(make(bank.tool, max_steps=2)), approve=yes)
    (failed,) = router.run("go").calls
    assert (
        failed.status == "failed" and "max_steps" in failed.output and "pay (ok)" in failed.output
    )
    with pytest.raises(OllamaError) as caught:
        router.run("go")
    assert statuses(caught.value.result) == ["unknown"]


def test_an_inner_unknown_write_is_listed_and_not_repeated(server, make):
    bank = Bank([fail(TimeoutError())])
    router = make(as_tool(make(bank.tool)), approve=yes)
    server.script(ASK, PAY, "Unsure.", ASK, PAY, "Unsure.", "Done.")
    router.run("go")
    assert (bank.paid, [each.name for each in router.unknown_writes]) == ([5], ["pay"])


def test_a_fork_repeats_no_inner_write(server, make, bank, tmp_path):
    router = make(as_tool(make(bank.tool)), approve=yes)
    server.script(*REFUND, ASK, PAY, "Was paid.", "Other.")
    router.run("go", record=tmp_path / "a")
    forked = router.run("go", fork=tmp_path / "a", at=1, run_tools="reads", record=tmp_path / "b")
    assert (forked.text, bank.paid) == ("Other.", [5])
    with pytest.raises(FixtureError, match="Fork at step 1"):
        router.run("go", fork=tmp_path / "a", at=2)
    assert router.run("go", replay=tmp_path / "b").text == "Other."


def test_it_gets_the_context_and_gives_a_typed_answer(server, make, run):
    class Total(BaseModel):
        total: int

    def balance(user: Context[str]) -> str:
        """Get the balance."""
        return f"{user} has 3."

    router = make(as_tool(make(balance), output=Total, final=True))
    server.script(ASK, call("balance"), "Three.", '{"total": 3}')
    assert run(router, context="U7").output == Total(total=3)
    assert server.requests[2]["messages"][-1]["content"] == "U7 has 3."
    with pytest.raises(DefinitionError, match="billing needs a context"):
        router.run("go")


def test_its_own_approver_comes_first_and_a_blank_prompt_is_invalid(server, make, bank):
    router = make(as_tool(make(bank.tool, approve=lambda call: False)), approve=yes)
    server.script(call("billing", prompt=" "), *REFUND)
    assert (statuses(router.run("go")), bank.paid) == (["invalid", "ok"], [])


def test_approving_takes_none_of_the_outer_time(server, make, bank):
    router = make(as_tool(make(bank.tool)), approve=lambda call: not time.sleep(1.2), max_seconds=1)
    server.script(*REFUND)
    assert router.run("go").text == "Done."


def test_depth_is_limited(server, make):
    def billing(prompt: str) -> str:
        """Handles payments."""
        return pool.submit(copy_context().run, lambda: agent.run(prompt).text).result()

    agent, server.respond = make(billing), lambda request: ASK
    with ThreadPoolExecutor(8) as pool, pytest.raises(DefinitionError, match="5 levels"):
        agent.run("go")
    assert len(server.requests) == 6


def test_events_nest(server, make, bank, wrap):
    seen = []
    router = make(wrap(make(bank.tool, approve=yes)), on_event=seen.append)
    server.script(*REFUND)
    with router.stream("go") as stream:
        events = list(stream)
    inner = [each for each in events if isinstance(each, Nested)]
    assert "".join(each.text for each in events if isinstance(each, Text)) == "Done."
    assert {each.call_id for each in inner} == {stream.result.calls[0].id}
    assert [e.event.call.name for e in inner if isinstance(e.event, ToolResult)] == ["pay"]
    outer, started = (each for each in seen if isinstance(each, RunStarted))
    assert (started.parent_id, started.call.name) == (outer.invocation_id, "billing")
    assert [each.call.name for each in seen if isinstance(each, ToolResult)] == ["pay", "billing"]


def test_spans_nest_once(server, make, run, bank, wrap):
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    server.script(*REFUND)
    inner = make(bank.tool, approve=yes, on_event=Tracing(provider))
    run(make(wrap(inner), on_event=Tracing(provider)))
    spans = {span.context.span_id: span for span in exporter.get_finished_spans()}
    (span,), names = [each for each in spans.values() if each.name == "execute_tool pay"], []
    while span.parent:
        names.append((span := spans[span.parent.span_id]).name)
    assert (names, len(spans)) == (["invoke_agent", "execute_tool billing", "invoke_agent"], 8)


def test_agents_that_run_at_once_keep_their_own_steps(server, make, cli, tmp_path):
    async def billing(prompt: str) -> str:
        """Handles payments."""
        await asyncio.sleep(delays.pop())
        return (await make().arun("Same")).text

    for name, delays, replies in (("a", [0.2, 0], "XY"), ("b", [0, 0.2], "YX")):  # noqa: B007
        server.script(together(ASK, ASK), *replies, "Done.")
        asyncio.run(make(billing).arun("go", record=tmp_path / name))
    assert cli("diff", tmp_path / "a", tmp_path / "b").exit_code == 0
    delays = [0, 0]
    replayed = make(billing).run("go", replay=tmp_path / "b", run_tools=True)
    assert [each.output for each in replayed.calls] == ["X", "Y"]


def test_diff_compares_steps_under_their_calls(server, make, cli, bank, tmp_path):
    server.script(*REFUND, ASK, PAY, call("pay", amount=6), "Paid.", "Done.")
    for name in "ab":
        make(as_tool(make(bank.tool)), approve=yes).run("go", record=tmp_path / name)
    found = cli("diff", tmp_path / "a", tmp_path / "b")
    assert found.stdout.startswith(
        "First difference at step 3, inside billing of step 1: the model"
    )
    changes = json.loads(cli("diff", tmp_path / "a", tmp_path / "b", "--json").stdout)["changes"]
    assert {each["step"] for each in changes} == {3, 4}


def test_a_router_can_be_pickled():
    copy = pickle.loads(pickle.dumps(Agent("m", [as_tool(Agent("inner", [plus]), final=True)])))
    assert (copy.toolbox["billing"].agent.model, copy.toolbox["billing"].final) == ("inner", True)


def test_a_run_that_was_killed_inside_an_agent_goes_on_from_there(server, make, tmp_path):
    bank = Bank([fail(KeyboardInterrupt())])
    server.script(ASK, PAY, PAY, "Unsure.", "Done.")
    with pytest.raises(KeyboardInterrupt):
        make(as_tool(make(bank.tool)), approve=yes).run("go", record=tmp_path)
    result = make(as_tool(make(bank.tool)), approve=yes).run("go", fork=tmp_path)
    assert (result.text, bank.paid, len(server.requests)) == ("Done.", [5], 5)


def test_an_inner_tools_changed_result_is_evaluated_again(server, make, bank, tmp_path):
    server.script(*REFUND * 2)
    cases = [Case(prompt="go", results={"pay": each}) for each in ("A", "A", "B")]
    scores = [evaluate(make(as_tool(make(bank.tool))), [case], record=tmp_path) for case in cases]
    assert [each.models[0].trials[0].replayed for each in scores] == [False, True, False]


def test_an_agent_that_was_given_up_makes_no_more_writes(server, make):
    has_timed_out, has_ended = threading.Event(), threading.Event()
    bank = Bank([lambda: has_timed_out.wait(20)])
    inner = make(bank.tool, approve=yes, on_event=lambda e: hasattr(e, "error") and has_ended.set())
    server.script(ASK, PAY, "Done.", call("pay", amount=6), "Paid.")
    result = make(as_function(inner), tool_timeout=1).run("go")
    has_timed_out.set()
    assert has_ended.wait(20)
    assert (statuses(result), bank.paid) == (["unknown"], [5])


def test_a_pause_tells_of_the_inner_writes_before_it(server, make, bank):
    router = make(as_tool(make(bank.tool)), approve=lambda c: c.arguments["amount"] == 5 or Defer())
    server.script(ASK, PAY, call("pay", amount=6))
    assert "pay (ok)" in pause(router.run, "go").result.messages[-1]["content"]


def test_the_command_lines_host_reaches_an_inner_agent(server, cli, tmp_path):
    (tmp_path / "router.py").write_text(PROGRAM)
    server.script(ASK, "Nothing to pay.", "Done.")
    done = cli("run", "go", "--agent", tmp_path / "router.py", "--host", server.url)
    assert (done.stdout, len(server.requests)) == ("Done.\n", 3)


def test_a_history_holds_back_an_inner_unknown_write_in_another_process(server, make):
    bank = Bank([fail(TimeoutError())])
    server.script(*[ASK, PAY, "It failed.", "Sorry."] * 2)
    first = make(as_tool(make(bank.tool), final=True), approve=yes).run("go")
    assert statuses(first) == ["unknown"] and "pay (unknown)" in first.calls[0].output
    history = json.loads(json.dumps(first.messages))
    make(as_tool(make(bank.tool)), approve=yes).run("Again", history=history)
    assert bank.paid == [5] and "unknown_writes" not in json.dumps(server.requests)
