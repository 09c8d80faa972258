"""An unknown write belongs to whoever made it."""

import asyncio
import functools
import itertools
import json
import re
import threading
import time
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple

import pytest
from pydantic import BaseModel

from ollama_agent import Agent, Context, Defer, DefinitionError, IdempotencyKey, Tool
from ollama_agent.testing import call, scripted
from tests.support.helpers import Bank, approve_all, defer, fail, files_of, pause, statuses, yes

PAY = call("pay", amount=5)
REQUESTS = itertools.count()


def pay_once(agent, **options):
    with scripted(PAY, "ok"):
        return statuses(agent.run("go", **options))[0]


@dataclass
class Data:
    name: str
    connection: object = None


class Model(BaseModel):
    name: str


class Named(NamedTuple):
    name: str


class Opaque:
    def __init__(self, name):
        self.name = name


EQUAL = [str, str.encode, Data, Named, lambda name: Model(name=name), lambda name: {"name": name}]
CHANGING = [
    Opaque,
    lambda name: Data(name, connection=object()),
    lambda name: SimpleNamespace(name=name, ip=f"10.0.0.{next(REQUESTS)}"),
    lambda name: SimpleNamespace(name=name, message_id=next(REQUESTS), session=object()),
]


def by_context(pay, **options):
    agent = Agent("m", [Tool(pay, writes=True, **options)], approve=yes)
    return lambda user: pay_once(agent, context=user)


def by_partial(pay, **options):
    base, write = Agent("m", approve=yes), Tool(pay, writes=True, **options)
    return lambda user: pay_once(base.replace(tools=[functools.partial(write, user=user)]))


@pytest.fixture
def ledger():
    """Its first payment is applied, and then times out."""
    paid = []

    def pay(amount: int, user: Context[object]):
        """Pay."""
        paid.append(user)
        if len(paid) == 1:
            raise TimeoutError

    return pay, paid


def name_of(user):
    return user.name


@pytest.mark.parametrize("user", CHANGING)
def test_named_callers_do_not_affect_each_other(run, ledger, user):
    agent = Agent("m", [Tool(ledger[0], writes=True)], approve=yes, caller=name_of)
    with scripted(*[PAY, "ok"] * 3):
        results = [run(agent, context=user(name)) for name in ("alice", "bob", "alice")]
    assert list(map(statuses, results)) == [["unknown"], ["ok"], ["unknown"]]
    assert list(map(name_of, ledger[1])) == ["alice", "bob"]


@pytest.mark.parametrize("bind", [by_context, by_partial])
@pytest.mark.parametrize("user", [*EQUAL, *CHANGING])
def test_without_caller_nobody_elses_reconcile_releases_a_write(ledger, bind, user):
    pay_as = bind(ledger[0], reconcile=lambda amount, user: False)
    assert [pay_as(user(name)) for name in ("alice", "bob")] == ["unknown"] * 2
    assert pay_as(user("alice")) == ("ok" if user in EQUAL else "unknown")


@pytest.mark.parametrize("applied", [True, False])
def test_anyone_else_waits_until_the_application_settles(run, ledger, applied, caplog):
    agent = Agent("m", [Tool(ledger[0], writes=True)], approve=yes)
    with scripted(*[PAY, "ok"] * 3):
        run(agent, context={"requester": "alice"})
        held = run(agent, context={"requester": "bob"})
        assert "`caller`" in held.calls[0].output and "`caller`" in caplog.text
        (write,) = agent.unknown_writes
        write.settle(applied)
        later = run(agent, context={"requester": "bob"}, history=held.messages)
    assert (statuses(later), len(ledger[1])) == (["ok"], 2)


def test_a_write_that_was_settled_as_applied_stays_made_in_its_conversation(ledger):
    agent = Agent("m", [Tool(ledger[0], writes=True)], approve=yes)
    with scripted(PAY, "ok"):
        history = agent.run("go", context={"ip": 1}).messages
    agent.unknown_writes[0].settle(True)
    assert (pay_once(agent, context={"ip": 2}, history=history), len(ledger[1])) == ("denied", 1)


def test_a_context_that_is_changed_in_place_is_not_taken_for_one_caller(ledger):
    pay_as, user = by_context(ledger[0], reconcile=lambda amount, user: False), Opaque("alice")
    assert [pay_as(user) for user.name in ("alice", "bob")] == ["unknown"] * 2


@pytest.mark.parametrize("caller", [lambda user: user.absent, lambda user: object()])
def test_a_caller_that_gives_no_id_is_refused_before_anything_is_sent(caller):
    with scripted(), pytest.raises(DefinitionError, match="`caller` gave no id"):
        Agent("m", caller=caller).run("go", context="alice")


def test_a_run_with_no_context_needs_no_caller():
    assert pay_once(Agent("m", [Bank().tool], approve=yes, caller=name_of)) == "ok"


@pytest.mark.parametrize(("applied", "status"), [(True, "denied"), (False, "ok")])
def test_the_program_lists_and_settles_unknown_writes(ledger, applied, status):
    agent = Agent("m", [Tool(ledger[0], writes=True)], approve=yes)
    pay_once(agent.replace(system="Derived."), context="alice")
    (write,) = agent.unknown_writes
    assert (write.name, write.arguments, write.context) == ("pay", {"amount": 5}, "alice")
    write.settle(applied)
    assert agent.unknown_writes == []
    assert pay_once(agent, context="alice") == status
    assert len(ledger[1]) == (1 if applied else 2)
    assert pay_once(agent, context="alice") == "ok"


def wait_until_settled(agent):
    give_up = time.monotonic() + 20
    while agent.unknown_writes and time.monotonic() < give_up:
        time.sleep(0.005)


@pytest.mark.parametrize(
    ("ending", "status", "paid"), [(bool, "denied", [5]), (fail(ValueError()), "ok", [5, 5])]
)
def test_a_write_that_ends_after_its_timeout_shows_its_outcome(run, ending, status, paid):
    release = threading.Event()
    bank = Bank([lambda: (release.wait(20), ending())], timeout=0.2)
    agent = Agent("m", [bank.tool], approve=yes)
    with scripted(PAY, "ok", PAY, "ok"):
        first = run(agent)
        assert [write.is_running for write in agent.unknown_writes] == [True]
        release.set()
        wait_until_settled(agent)
        assert statuses(run(agent, history=first.messages)) == [status]
    assert bank.paid == paid


def test_a_write_that_ends_after_its_caller_left_is_not_repeated():
    started, release = threading.Event(), threading.Event()
    bank = Bank([lambda: (started.set(), release.wait(20))])
    agent = Agent("m", [bank.tool], approve=yes)

    async def leave():
        task = asyncio.create_task(agent.arun("go"))
        await asyncio.to_thread(started.wait, 20)
        task.cancel()

    with scripted(PAY):
        asyncio.run(leave())
    release.set()
    wait_until_settled(agent)
    assert pay_once(agent) == "denied"
    assert bank.paid == [5]


@pytest.fixture
def keyed():
    keys = []

    def pay(amount: int, key: IdempotencyKey):
        """Pay."""
        keys.append(key)
        if len(keys) == 1:
            raise TimeoutError

    return lambda reconcile, **settings: Agent(
        "m", [Tool(pay, writes=True, reconcile=reconcile)], approve=yes, **settings
    ), keys


def test_reconcile_in_a_later_run_gets_the_key_of_the_unknown_attempt(keyed):
    make, keys = keyed
    agent = make(lambda amount, key: key in keys)
    assert ([pay_once(agent), pay_once(agent)], len(keys)) == (["unknown", "ok"], 1)


def test_a_retry_keeps_its_key_across_runs_and_a_pause(keyed):
    make, keys = keyed
    pay_once(agent := make(lambda amount, key: False))
    with scripted(PAY, "ok"):
        paused = pause(agent.run, "again", approve=defer)
        make(None).resume(paused.state, approve_all(paused))
    assert keys == [keys[0]] * 2


def test_reconcile_is_not_asked_about_a_key_that_is_lost(keyed):
    make, keys = keyed
    with scripted(PAY, "ok", PAY, PAY, "ok"):
        history = make(None).run("go").messages
        del history[2]["key"]
        result = make(lambda amount, key: key in keys).run("again", history=history)
    assert (statuses(result), len(keys)) == (["unknown", "unknown"], 1)


def not_applied(amount, key):
    return False


@pytest.mark.parametrize("settings", [{}, {"caller": name_of}])
def test_a_retry_keeps_its_key_after_a_restart(run, keyed, settings):
    make, keys = keyed
    with scripted(PAY, "ok", PAY, "ok") as model:
        history = run(make(None, **settings), context=Opaque("alice")).messages
        stored = json.loads(json.dumps(history))
        run(make(not_applied, **settings), context=Opaque("alice"), history=stored)
    assert keys == [keys[0]] * 2
    assert keys[0] not in str(model.requests)


def test_a_retry_keeps_its_key_with_a_reloaded_row(keyed):
    make, keys = keyed
    agent = make(not_applied, caller=name_of)
    assert [pay_once(agent, context=Opaque("alice")) for _ in "ab"] == ["unknown", "ok"]
    assert keys == [keys[0]] * 2


def test_a_retry_keeps_its_key_when_the_unknown_write_is_in_the_paused_round(keyed):
    make, keys = keyed
    decisions = iter([True, Defer()])
    with scripted([PAY, call("pay", amount=6)], PAY, "ok"):
        paused = pause(make(None).run, "go", approve=lambda call: next(decisions))
        make(not_applied).resume(paused.state, approve_all(paused))
    assert keys[0] == keys[2] != keys[1]


def test_a_retry_keeps_its_key_after_its_recorded_run_was_interrupted(tmp_path):
    keys = []

    def pay(amount: int, key: IdempotencyKey):
        """Pay."""
        keys.append(key)
        if len(keys) == 1:
            raise KeyboardInterrupt

    tools = [Tool(pay, writes=True, reconcile=not_applied)]
    with scripted(PAY), pytest.raises(KeyboardInterrupt):
        Agent("m", tools, approve=yes).run("go", record=tmp_path)
    with scripted(PAY, "ok"):
        Agent("m", tools, approve=yes).run("go", fork=tmp_path)
    assert keys == [keys[0]] * 2


@pytest.mark.parametrize("is_restarted", [False, True])
def test_one_callers_key_is_not_used_for_another_who_has_the_history(keyed, is_restarted):
    make, keys = keyed
    agent = make(lambda amount, key: key in keys, caller=str)
    with scripted(PAY, "ok"):
        history = agent.run("go", context="alice").messages
    later = make(None, caller=str) if is_restarted else agent
    assert (pay_once(later, context="bob", history=history), len(set(keys))) == ("ok", 2)
    assert pay_once(make(None, caller=str), context="alice", history=history) == "unknown"


def test_a_forged_key_reaches_no_tool(keyed):
    make, keys = keyed
    with scripted(PAY, "ok"):
        history = make(None).run("go").messages
    history[2]["key"] = "x\r\nAuthorization: mine"
    assert pay_once(make(lambda amount: False), history=history) == "ok"
    assert re.fullmatch("[0-9a-f]{32}", keys[1])


def test_an_unknown_write_replays_with_the_same_messages_and_is_not_recorded_anew(tmp_path):
    def run(**options):
        return Agent("m", [Bank([fail(TimeoutError())]).tool], approve=yes).run("go", **options)

    with scripted(PAY, "ok", PAY, "ok"):
        first, files = run(record=tmp_path / "f"), files_of(tmp_path / "f")
        run(record=tmp_path / "f")
    assert files_of(tmp_path / "f") == files
    assert run(replay=tmp_path / "f").messages == first.messages


def test_a_late_success_still_holds_back_whoever_may_be_its_user():
    release = threading.Event()
    bank = Bank([lambda: release.wait(20)], timeout=0.2)
    agent = Agent("m", [bank.tool], approve=yes)
    pay_once(agent, context={"ip": 1})
    release.set()
    wait_until_settled(agent)
    assert (pay_once(agent, context={"ip": 2}), bank.paid) == ("unknown", [5])


def test_unsettled_writes_are_limited(monkeypatch):
    monkeypatch.setattr("ollama_agent.writes.memory.MOST_UNSETTLED", 2)
    agent = Agent("m", [Bank([fail(TimeoutError())] * 2).tool], approve=yes, caller=str)
    assert [pay_once(agent, context=name) for name in "abc"] == ["unknown", "unknown", "denied"]
    agent.unknown_writes[0].settle(True)
    assert pay_once(agent, context="c") == "ok"


def test_only_settled_writes_are_forgotten_and_the_oldest_first(monkeypatch):
    monkeypatch.setattr("ollama_agent.writes.memory.MOST_REMEMBERED", 1)
    agent = Agent("m", [Bank([fail(TimeoutError())] * 4).tool], approve=yes, caller=str)
    for name in "abc":
        pay_once(agent, context=name)
    for write in agent.unknown_writes[1:]:
        write.settle(True)
    pay_once(agent, context="d")
    assert [pay_once(agent, context=name) for name in "abc"] == ["unknown", "ok", "denied"]


def test_a_write_known_only_from_a_history_can_be_settled_and_binds_nobody_else(keyed):
    make, keys = keyed
    with scripted(PAY, "ok"):
        history = make(None).run("go").messages
    restarted = make(None)
    assert [pay_once(restarted, history=history), pay_once(restarted)] == ["unknown", "ok"]
    (write,) = restarted.unknown_writes
    write.settle(applied=False)
    assert (pay_once(restarted, history=history), keys[2]) == ("ok", keys[0])
