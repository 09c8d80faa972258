"""An unknown write belongs to whoever made it."""

import asyncio
import functools
import itertools
import threading
import time
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple

import pytest
from pydantic import BaseModel

from ollama_agent import Agent, Context, IdempotencyKey, Tool
from ollama_agent.testing import call, scripted
from tests.support.helpers import Bank, approve_all, defer, fail, pause, statuses, yes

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


class Row:
    def __init__(self, id):
        self.id = id


class Opaque:
    def __init__(self, name):
        self.name = name


EQUAL = [str, str.encode, Data, Named, lambda name: Model(name=name), lambda name: {"name": name}]
DISTINCT = [
    Row,
    lambda name: Data(name, connection=object()),
    lambda name: SimpleNamespace(user=Data(name), attempt=next(REQUESTS)),
    lambda name: {"email": name, "request_id": next(REQUESTS)},
    lambda name: {"user": name, "id": next(REQUESTS), "db": object()},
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


@pytest.mark.parametrize("bind", [by_context, by_partial])
@pytest.mark.parametrize("user", [*EQUAL, *DISTINCT])
def test_one_users_timeout_neither_blocks_another_nor_is_forgotten(ledger, bind, user):
    pay_as = bind(ledger[0])
    assert [pay_as(user(name)) for name in ("alice", "bob", "alice")] == [
        "unknown",
        "ok",
        "unknown",
    ]
    assert len(ledger[1]) == 2


@pytest.mark.parametrize("bind", [by_context, by_partial])
@pytest.mark.parametrize("user", [*EQUAL, *DISTINCT, Opaque])
def test_with_reconcile_each_pays_once(ledger, bind, user):
    (pay, paid), users = ledger, [user(name) for name in ("alice", "bob", "alice")]
    pay_as = bind(pay, reconcile=lambda amount, user: user is not users[1])
    assert [pay_as(each) for each in users] == ["unknown", "ok", "ok"]
    assert paid == users[:2]


@pytest.mark.parametrize("user", [Opaque, lambda name: {"token": f"{name}{next(REQUESTS)}"}])
def test_callers_who_cannot_be_told_apart_do_not_repeat(ledger, user):
    pay_as = by_context(ledger[0])
    assert [pay_as(user(name)) for name in ("alice", "bob", "alice")] == ["unknown"] * 3


def test_a_context_that_is_changed_in_place_is_not_taken_for_one_caller(ledger):
    pay_as, user = by_context(ledger[0], reconcile=lambda amount, user: user.id == 1), Row(1)
    for user.id in (1, 2, 1):
        pay_as(user)
    assert len(ledger[1]) == 2


@pytest.mark.parametrize(("applied", "payments"), [(True, 1), (False, 2)])
def test_the_program_lists_and_settles_unknown_writes(ledger, applied, payments):
    agent = Agent("m", [Tool(ledger[0], writes=True)], approve=yes)
    pay_once(agent.replace(system="Derived."), context="alice")
    (write,) = agent.unknown_writes
    assert (write.name, write.arguments, write.context) == ("pay", {"amount": 5}, "alice")
    write.settle(applied)
    assert agent.unknown_writes == []
    assert (pay_once(agent, context="alice"), len(ledger[1])) == ("ok", payments)


def wait_until_settled(agent):
    give_up = time.monotonic() + 20
    while agent.unknown_writes and time.monotonic() < give_up:
        time.sleep(0.005)


@pytest.mark.parametrize(("ending", "paid"), [(bool, [5]), (fail(ValueError()), [5, 5])])
def test_a_write_that_ends_after_its_timeout_settles_itself(run, ending, paid):
    release = threading.Event()
    bank = Bank([lambda: (release.wait(20), ending())], timeout=0.2)
    agent = Agent("m", [bank.tool], approve=yes)
    with scripted(PAY, "ok", PAY, "ok"):
        first = run(agent)
        assert [write.is_running for write in agent.unknown_writes] == [True]
        release.set()
        wait_until_settled(agent)
        assert (statuses(run(agent, history=first.messages)), bank.paid) == (["ok"], paid)


def test_a_write_that_ends_after_its_caller_left_settles_itself():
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
    assert (pay_once(agent), bank.paid) == ("ok", [5])
    assert (pay_once(agent), bank.paid) == ("ok", [5, 5])


@pytest.fixture
def keyed():
    keys = []

    def pay(amount: int, key: IdempotencyKey):
        """Pay."""
        keys.append(key)
        if len(keys) == 1:
            raise TimeoutError

    return lambda reconcile: Agent(
        "m", [Tool(pay, writes=True, reconcile=reconcile)], approve=yes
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
        result = make(lambda amount, key: key in keys).run("again", history=history)
    assert (statuses(result), len(keys)) == (["unknown", "unknown"], 1)
