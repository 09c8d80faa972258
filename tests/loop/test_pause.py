import asyncio
import json
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from types import SimpleNamespace

import pytest

from ollama_agent import (
    Agent,
    AgentError,
    Defer,
    DefinitionError,
    Deny,
    IdempotencyKey,
    LimitReached,
    OllamaError,
    tool,
)
from ollama_agent.events import ToolResult
from ollama_agent.testing import call, error, scripted
from ollama_agent.tools.calls import CallState, identify
from ollama_agent.writes import memory
from tests.support.helpers import Bank, approve_all, defer, fail, pause, plus, statuses, yes

FIVE, SIX = call("pay", amount="5"), call("pay", amount=6)


def agent_of(*tools, **settings):
    return Agent("m", tools, **{"approve": defer} | settings)


def test_a_run_goes_on_without_repeating_a_request_or_a_tool(run):
    bank, reads = Bank(), []
    look = tool(lambda: reads.append(list(bank.paid)), name="look", description="Look.")
    with scripted([call("look"), FIVE, call("look")], "Paid.") as model:
        paused = pause(run, agent_of(look, bank.tool))
        assert [(each.name, each.arguments) for each in paused.calls] == [("pay", {"amount": 5})]
        assert (statuses(paused.result), bank.paid) == (["ok", "pending", "pending"], [])
        result = run.resume(agent_of(look, bank.tool), paused.state, approve_all(paused))
    assert (result.text, statuses(result), reads) == ("Paid.", ["ok"] * 3, [[], [5]])
    assert (len(model.requests), result.usage.requests) == (2, 2)
    if run.streams:
        assert run.shown == "Paid."
        assert [e.call.name for e in run.events if isinstance(e, ToolResult)] == ["pay", "look"]


def test_a_pause_leaves_no_mark_on_the_requests(run):
    settings = {"options": {"seed": 1}, "history": [{"role": "user", "content": "Hello"}]}
    with scripted(FIVE, "Paid.") as straight:
        expected = run(agent_of(Bank().tool, system="Be brief."), approve=yes, **settings)
    with scripted(FIVE, "Paid.") as resumed:
        agent = agent_of(Bank().tool, system="Be brief.")
        paused = pause(run, agent, **settings)
        assert run.resume(agent, paused.state, approve_all(paused)) == expected
    assert resumed.requests == straight.requests


def test_a_denial_gives_its_reason_and_the_user_may_ask_again(run):
    bank = Bank()
    agent = agent_of(bank.tool, approve=lambda call: Deny("Over the limit."))
    with scripted(FIVE, "No.", FIVE, "No.", FIVE, "Paid.") as model:
        first = run(agent)
        paused = pause(run, agent, approve=defer, history=first.messages)
        second = run.resume(agent, paused.state, {paused.calls[0].id: Deny("Not today.")})
        assert bank.paid == []
        run(agent, approve=yes, history=second.messages)
    assert "Over the limit." in model.requests[1]["messages"][-1]["content"]
    assert "Not today." in model.requests[3]["messages"][-1]["content"]
    assert bank.paid == [5]


def test_writes_are_decided_one_at_a_time_and_run_in_order(run):
    agent = agent_of((bank := Bank()).tool)
    with scripted([FIVE, SIX, call("pay", amount=7)], "Done."):
        first = pause(run, agent)
        five, six, seven = (each.id for each in first.calls)
        second = pause(run.resume, agent, first.state, {seven: True, five: Defer()})
        assert ([each.id for each in second.calls], bank.paid) == ([five, six], [])
        third = pause(run.resume, agent, second.state, {five: True})
        assert bank.paid == [5]
        result = run.resume(agent, third.state, {six: False})
    assert (statuses(result), bank.paid) == (["ok", "denied", "ok"], [5, 7])
    assert len({first.id, second.id, third.id}) == 3


def test_a_write_approved_at_once_waits_for_a_deferred_one_before_it(run):
    bank, asked = Bank(), []
    agent = agent_of(bank.tool, approve=lambda c: asked.append(c) or len(asked) > 1 or Defer())
    with scripted([FIVE, SIX], "Done."):
        paused = pause(run, agent)
        assert (len(paused.calls), bank.paid) == (1, [])
        run.resume(agent, paused.state, approve_all(paused), approve=None)
    assert (len(asked), bank.paid) == (2, [5, 6])


def test_a_call_listed_twice_and_approved_twice_is_made_once(run):
    agent = agent_of((bank := Bank()).tool)
    with scripted([FIVE, FIVE], "Done."):
        paused = pause(run, agent)
        run.resume(agent, paused.state, approve_all(paused))
    assert bank.paid == [5]


@dataclass
class Receipt:
    total: int


@pytest.mark.parametrize(("output", "expected"), [(Receipt, Receipt(5)), (None, {"total": 5})])
def test_a_typed_answer_survives_a_pause(run, output, expected):
    agent = agent_of(Bank().tool)
    with scripted(FIVE, "Paid.", '{"total": "all"}', '{"total": 5}'):
        paused = pause(run, agent, output=Receipt)
        result = run.resume(agent, paused.state, approve_all(paused), output=output)
    assert result.output == expected


@pytest.mark.parametrize("limit", [{"max_steps": 2}, {"max_total_tokens": 5}])
def test_limits_count_across_a_pause(run, limit):
    agent = agent_of((bank := Bank()).tool, **limit)
    with scripted(FIVE, SIX):
        paused = pause(run, agent)
        with pytest.raises(LimitReached, match=next(iter(limit))):
            run.resume(agent, paused.state, approve_all(paused), approve=yes)
    assert bank.paid == [5]


def test_time_spent_before_a_pause_counts(run):
    agent = agent_of((bank := Bank()).tool, max_seconds=600)
    with scripted(FIVE):
        saved = json.loads((paused := pause(run, agent)).state)
        assert saved["run"]["seconds"] > 0
        saved["run"]["seconds"] = 601
        with pytest.raises(LimitReached, match="max_seconds"):
            run.resume(agent, json.dumps(saved), approve_all(paused))
    assert bank.paid == []


def test_the_time_that_an_approver_takes_does_not_count(run, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(
        "ollama_agent._util.effects.time", SimpleNamespace(monotonic=lambda: now[0])
    )

    def slowly(*call):
        now[0] += 1000
        return True

    agent = Agent("m", [(bank := Bank(trouble=[int, slowly])).tool], approve=slowly, max_seconds=60)
    with scripted(FIVE, "Done."):
        assert run(agent).text == "Done."
    with scripted(FIVE), pytest.raises(LimitReached, match="max_seconds"):
        run(agent)  # This time the write itself is slow.
    assert bank.paid == [5, 5]


class Slotted:
    __slots__ = ("balance",)

    def __init__(self, balance):
        self.balance = balance


@pytest.mark.parametrize(
    "reading",
    [
        int,
        Decimal,
        Receipt,
        Slotted,
        lambda n: {n, "a", (1, 2)},
        lambda n: {(1, 2): n}.values(),
        lambda n: [bytes([255, n]), float("nan")],
    ],
)
@pytest.mark.parametrize(("after", "paid"), [(10, [5]), (0, [])])
def test_the_state_is_compared_with_its_reading_before_the_pause(reading, after, paid):
    balances = iter([10, after])
    bank = Bank(state=lambda amount, note: reading(next(balances)))
    with scripted(FIVE, "Done."):
        paused = pause(agent_of(bank.tool).run, "go")
        result = agent_of(bank.tool).resume(paused.state, approve_all(paused))
    assert (statuses(result), bank.paid) == (["ok" if paid else "denied"], paid)


def now_text(amount: str):
    raise AssertionError


def now_needs_more(amount: int, account: str):
    raise AssertionError


@pytest.mark.parametrize(
    ("function", "name", "status"),
    [(now_text, "pay", "denied"), (now_needs_more, "pay", "invalid"), (plus, "other", "invalid")],
)
def test_arguments_are_validated_again_by_todays_tool(run, function, name, status):
    changed = tool(function, name=name, description="Pay.", writes=True)
    with scripted(FIVE, "Sorry."):
        paused = pause(run, agent_of(Bank().tool))
        result = run.resume(agent_of(changed), paused.state, approve_all(paused))
    assert statuses(result) == [status]


@pytest.fixture
def paused():
    with scripted([call("plus", x=1, y=2), FIVE]):
        return pause(agent_of(plus, Bank().tool).run, "go")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: state[:-20], "not a paused run's state"),
        (lambda state: "", "not a paused run's state"),
        (lambda state: None, "not a paused run's state"),
        (lambda state: "[]", "not a paused run's state"),
        (json.dumps, "not a paused run's state"),
        (lambda state: state.replace('"format":1', '"format":2'), "has format 2"),
        (lambda state: state.replace('"steps":1', '"steps":"x"'), "damaged at steps"),
        (lambda state: state.replace('"approvals":{"1"', '"approvals":{"0"'), "no write waits"),
        (lambda state: state.replace('"approvals":{"1"', '"approvals":{"-1"'), "no write waits"),
    ],
)
def test_a_damaged_state_is_refused(paused, damage, message):
    with scripted(), pytest.raises(DefinitionError, match=message):
        agent_of(plus, Bank().tool).resume(damage(paused.state), approve_all(paused))


def each_damaged(value):
    """`value` with each of its parts in turn left out or replaced."""
    yield from (None, -1, 99, "x", [], {})
    if isinstance(value, dict):
        for key, part in value.items():
            yield {k: v for k, v in value.items() if k != key}
            yield from (value | {key: each} for each in each_damaged(part))
    elif isinstance(value, list):
        for at, part in enumerate(value):
            yield from ([*value[:at], each, *value[at + 1 :]] for each in each_damaged(part))


def test_no_damage_to_a_state_crashes_a_resume_or_changes_the_write(paused):
    agent = agent_of(plus, (bank := Bank()).tool)
    with scripted(lambda request: "Done."):
        for number, damaged in enumerate(each_damaged(json.loads(paused.state))):
            state = json.dumps(damaged).replace(json.loads(paused.state)["run"]["id"], str(number))
            with suppress(AgentError):
                agent.resume(state, approve_all(paused))
    assert set(bank.paid) == {5}


@pytest.mark.parametrize(
    "store",
    [
        str.encode,
        lambda state: "\ufeff" + json.dumps(json.loads(state), indent=2).replace("\n", "\r\n"),
        lambda state: json.dumps(json.loads(state), sort_keys=True),
    ],
)
def test_a_state_may_be_reformatted_by_its_store(paused, store):
    with scripted("Done."):
        result = agent_of(plus, Bank().tool).resume(store(paused.state), approve_all(paused))
    assert statuses(result) == ["ok", "ok"]


@pytest.mark.parametrize("decisions", [{"other": True}, {"call_1_1": "yes"}, {"call_1_1": 1}, True])
def test_unclear_decisions_are_refused(paused, decisions):
    with scripted(), pytest.raises(DefinitionError):
        agent_of(plus, Bank().tool).resume(paused.state, decisions)


def test_a_tool_whose_call_has_finished_may_be_gone_on_resume(paused):
    with scripted("Done."):
        result = agent_of(Bank().tool).resume(paused.state, approve_all(paused))
    assert statuses(result) == ["ok", "ok"]


def test_a_pause_can_be_pickled(paused):
    assert vars(pickle.loads(pickle.dumps(paused))) == vars(paused)


@pytest.mark.parametrize("options", [{}, {"repeatable": True}])
def test_a_second_resume_reports_the_write_of_the_first(run, options):
    bank = Bank(state=lambda amount, note: len(bank.paid), **options)
    with scripted(FIVE, error(400), "Done."):
        paused = pause(run, agent_of(bank.tool))
        with pytest.raises(OllamaError):
            run.resume(agent_of(bank.tool), paused.state, approve_all(paused))
        again = run.resume(agent_of(bank.tool), paused.state, approve_all(paused))
    assert ([each.output for each in again.calls], bank.paid) == (["paid"], [5])


def test_a_second_resume_does_not_repeat_an_interrupted_write():
    bank = Bank([fail(KeyboardInterrupt())])
    with scripted(FIVE, FIVE, "Done."):
        paused = pause(agent_of(bank.tool).run, "go")
        with pytest.raises(KeyboardInterrupt):
            agent_of(bank.tool).resume(paused.state, approve_all(paused))
        again = agent_of(bank.tool).resume(paused.state, approve_all(paused), approve=yes)
    assert (statuses(again), bank.paid) == (["unknown", "unknown"], [5])


def test_a_resumed_run_may_retry_a_failed_write_and_a_second_resume_follows_it():
    bank = Bank([fail(ValueError())])
    with scripted(FIVE, FIVE, "Done.", FIVE, "Done."):
        paused = pause(agent_of(bank.tool).run, "go")
        for _ in range(2):
            result = agent_of(bank.tool, approve=yes).resume(paused.state, approve_all(paused))
            assert "ok" in statuses(result)
    assert bank.paid == [5, 5]


def test_resumes_at_once_write_once():
    agent = agent_of((bank := Bank()).tool)

    async def several():
        await asyncio.gather(*(agent.aresume(paused.state, approve_all(paused)) for _ in range(4)))

    with scripted(FIVE, lambda request: "Done."), ThreadPoolExecutor() as pool:
        paused = pause(agent.run, "go")
        list(pool.map(lambda _: asyncio.run(several()), range(4)))
    assert bank.paid == [5]


def test_a_model_that_insists_cannot_overtake_the_write_of_another_resume():
    started, release = threading.Event(), threading.Event()
    bank = Bank([lambda: (started.set(), release.wait(20))], reconcile=lambda amount, note: False)
    agent = agent_of(bank.tool, approve=yes)
    with scripted(FIVE, FIVE, "Unsure.", "Done."), ThreadPoolExecutor() as pool:
        paused = pause(agent.run, "go", approve=defer)
        first = pool.submit(agent.resume, paused.state, approve_all(paused))
        started.wait(20)
        second = agent.resume(paused.state, approve_all(paused))
        release.set()
        assert statuses(first.result()) == ["ok"]
    assert (statuses(second), bank.paid) == (["unknown", "unknown"], [5])


@tool(writes=True, repeatable=True, state=lambda: {"a", "b", "c", "d"})
def stamp(key: IdempotencyKey) -> str:
    """Stamp."""
    return key


RESUME = """
import sys
from tests.loop.test_pause import *
with scripted("Done."):
    result = agent_of(stamp).resume(sys.argv[1], {"call_1_0": True, "call_1_1": True})
print(json.dumps([each.output for each in result.calls]))
"""


def test_idempotency_keys_are_the_same_in_another_process_and_new_for_each_write():
    agent = agent_of(stamp)
    with scripted([call("stamp")] * 2, "Done.", call("stamp"), "Done."):
        paused = pause(agent.run, "go")
        keys = [each.output for each in agent.resume(paused.state, approve_all(paused)).calls]
        later = agent.run("go", approve=yes).calls[0].output
    assert json.loads(subprocess.check_output([sys.executable, "-c", RESUME, paused.state])) == keys
    assert len({*keys, later}) == 3


def test_a_made_up_id_never_equals_the_servers():
    made = [CallState("pay", {}, "call_1_1"), CallState("pay", {})]
    identify(made, 1)
    assert len({each.id for each in made}) == 2


@pytest.mark.parametrize("ending", [bool, fail(TimeoutError())])
def test_a_write_that_one_resume_has_made_cannot_be_denied_in_another(run, ending):
    agent = Agent("m", [Bank([ending]).tool], approve=defer)
    with scripted(call("pay", amount=5), "Not paid.", "Paid."):
        paused = pause(run, agent)
        denial = dict.fromkeys(approve_all(paused), False)
        assert statuses(run.resume(agent, paused.state, denial)) == ["denied"]
        run.resume(agent, paused.state, approve_all(paused))
        with pytest.raises(DefinitionError, match="earlier resume of this state has run pay"):
            run.resume(agent, paused.state, denial)


def test_old_resumes_lose_their_results_first_and_still_do_not_write_twice(monkeypatch):
    monkeypatch.setattr(memory, "resumed", memory.ResumedWrites())
    monkeypatch.setattr(memory, "MOST_RESULTS", 2)
    monkeypatch.setattr(memory, "MOST_RESUMED", 4)
    agent, pauses = Agent("m", [(bank := Bank()).tool], approve=defer), []
    for amount in range(6):
        with scripted(call("pay", amount=amount), "ok"):
            pauses.append(paused := pause(agent.run, "go"))
            agent.resume(paused.state, approve_all(paused))
    with scripted(*["ok"] * 4):
        again = [agent.resume(each.state, approve_all(each)).calls[0] for each in pauses[2:]]
    assert [(each.status, each.output == "paid") for each in again] == [
        *[("ok", False)] * 2,
        *[("ok", True)] * 2,
    ]
    assert (bank.paid, len(memory.resumed.attempts)) == ([*range(6)], 4)
