import asyncio
import functools
import threading
import uuid
from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal
from urllib.error import URLError

import httpx
import pytest
from pydantic import BaseModel, Field, SecretStr

from ollama_agent import IncompleteReply, Tool, tool
from ollama_agent.examples import health
from tests.support.fake import Raw, Say, call, line
from tests.support.helpers import PAY, Bank, fail, returning, statuses, yes


async def async_yes(call):
    return True


@pytest.mark.parametrize(
    ("approve", "paid"),
    [(None, []), (lambda call: False, []), (lambda call: "no", []), (yes, [5]), (async_yes, [5])],
)
def test_a_write_runs_only_on_yes(server, make, run, approve, paid):
    server.script(PAY, "ok")
    bank = Bank()
    assert statuses(run(make(bank.tool, approve=approve))) == ["ok" if paid else "denied"]
    assert bank.paid == paid


def test_the_approver_sees_validated_arguments_and_cannot_change_them(server, make, run):
    seen = []

    def approve(call):
        seen.append(dict(call.arguments))
        call.arguments["amount"] = 999
        return True

    server.script(call("pay", amount="lots"), PAY, "ok")
    bank = Bank()
    result = run(make(bank.tool, approve=approve))
    assert (seen, bank.paid, result.calls[1].arguments) == ([{"amount": 5}], [5], {"amount": 5})


def test_a_write_does_not_run_if_its_state_changed_after_approval(server, make, run):
    account = {"balance": 10}
    bank = Bank(state=lambda amount, note: account)
    server.script(PAY, "ok")
    result = run(make(bank.tool, approve=lambda call: account.update(balance=0) or True))
    assert (statuses(result), bank.paid) == (["denied"], [])


def test_a_write_does_not_run_if_its_state_cannot_be_read(server, make, run):
    bank = Bank(state=lambda amount, note: 1 / 0)
    server.script(PAY, "ok")
    assert (statuses(run(make(bank.tool, approve=yes))), bank.paid) == (["failed"], [])


@pytest.mark.parametrize("ending", [{"done_reason": "length"}, {"done": False}])
def test_no_call_from_a_cut_off_reply_runs(server, make, run, ending):
    server.script(Say(calls=PAY.calls, end=ending))
    bank = Bank()
    with pytest.raises(IncompleteReply):
        run(make(bank.tool, approve=yes))
    assert bank.paid == []


def test_a_retried_reply_runs_its_write_once(server, make, run, no_backoff):
    server.script(Raw([line(PAY.chunks({"model": "m"})[0])], drop=True), PAY, "ok")
    bank = Bank()
    run(make(bank.tool, approve=yes))
    assert bank.paid == [5]


@pytest.mark.parametrize(
    ("reconcile", "second", "paid"),
    [
        (None, "unknown", [5]),
        (lambda amount, note: None, "unknown", [5]),
        (lambda amount, note: 1 / 0, "unknown", [5]),
        (lambda amount, note: True, "ok", [5]),
        (lambda amount, note: False, "ok", [5, 5]),
    ],
)
def test_a_timed_out_write_is_repeated_only_if_found_unapplied(
    server, make, run, reconcile, second, paid
):
    bank = Bank([fail(httpx.ReadTimeout("slow"))], reconcile=reconcile)
    server.script(PAY, call("pay", amount=5, note=""), "ok")
    assert statuses(run(make(bank.tool, approve=yes))) == ["unknown", second]
    assert bank.paid == paid


def test_a_write_that_is_still_running_is_not_reconciled(server, make, run):
    release = threading.Event()
    bank = Bank([release.wait], timeout=0.05, reconcile=lambda amount, note: False)
    server.script(PAY, PAY, "ok")
    result = run(make(bank.tool, approve=yes))
    release.set()
    assert (statuses(result), bank.paid) == (["unknown", "unknown"], [5])


def test_an_interrupted_write_stays_unknown_for_the_agent_and_in_its_history(server, make):
    bank = Bank([fail(KeyboardInterrupt())])
    agent = make(bank.tool, approve=yes)
    server.script(Say(calls=[*PAY.calls, ("pay", {"amount": 6})]), PAY, "ok", PAY, "ok")
    with pytest.raises(KeyboardInterrupt), agent.stream("go") as events:
        list(events)
    assert statuses(events.so_far) == ["unknown", "denied"]
    assert statuses(agent.replace(system="Derived.").run("again")) == ["unknown"]
    assert statuses(make(bank.tool, approve=yes).run("again", history=events.so_far.messages)) == [
        "unknown"
    ]
    assert bank.paid == [5]


def test_a_cancelled_write_is_unknown(server, make):
    started, release = threading.Event(), threading.Event()
    bank = Bank([lambda: (started.set(), release.wait())])
    agent = make(bank.tool, approve=yes)
    server.script(PAY, PAY, "ok")

    async def cancel():
        task = asyncio.create_task(agent.arun("go"))
        await asyncio.to_thread(started.wait, 20)
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(cancel())
    assert (statuses(agent.run("again")), bank.paid) == (["unknown"], [5])
    release.set()


def test_a_write_that_raises_has_failed_and_may_be_tried_again(server, make, run):
    bank = Bank([fail(ValueError("no funds"))])
    server.script(PAY, PAY, "ok")
    assert statuses(run(make(bank.tool, approve=yes))) == ["failed", "ok"]


def test_a_read_after_a_write_sees_it(server, run, monkeypatch):
    monkeypatch.setitem(health.STATUS, "search", "degraded")
    check = ("get_service_status", {"service": "search"})
    server.script(Say(calls=[check, ("restart_service", {"service": "search"}), check]), "ok")
    before, _, after = run(health.operator.replace(host=server.url, approve=yes)).calls
    assert (before.output["status"], after.output["status"]) == ("degraded", "healthy")


@pytest.mark.parametrize(
    "asked",
    [
        call("restart_service", service="search"),
        call("get_service_status", service="search", force=True),
        call("get_service_status", service="billing"),
    ],
)
def test_the_read_only_health_agent_refuses(server, run, asked):
    server.script(asked, "ok")
    assert statuses(run(health.agent.replace(host=server.url, approve=yes))) == ["invalid"]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda pay: functools.partial(pay, note="fixed"),
        lambda pay: Tool(pay, timeout=5),
        lambda pay: functools.wraps(pay)(lambda **arguments: pay(**arguments)),
    ],
)
def test_a_wrapped_write_is_still_a_write(server, make, wrap):
    bank = Bank(state=lambda amount, note: 0)
    server.script(PAY, "ok", PAY, "ok")
    assert statuses(make(wrap(bank.tool)).run("go")) == ["denied"]
    assert (statuses(make(wrap(bank.tool), approve=yes).run("go")), bank.paid) == (["ok"], [5])


@pytest.mark.parametrize("error", [URLError(TimeoutError()), ExceptionGroup("", [TimeoutError()])])
def test_a_wrapped_timeout_is_unknown(server, make, error):
    server.script(PAY, "ok")
    assert statuses(make(Bank([fail(error)]).tool, approve=yes).run("go")) == ["unknown"]


def test_two_runs_that_reconcile_at_once_repeat_the_write_once(server, make):
    async def both():
        meeting = asyncio.Barrier(2)

        async def approve(call):
            await meeting.wait()
            return True

        return await asyncio.gather(*(agent.replace(approve=approve).arun("go") for _ in "ab"))

    server.respond = lambda request: PAY if len(request["messages"]) == 1 else Say("ok")
    bank = Bank([fail(TimeoutError())], reconcile=lambda amount, note: False)
    agent = make(bank.tool, approve=yes)
    agent.run("go")
    assert (sorted(map(statuses, asyncio.run(both()))), bank.paid) == (
        [["ok"], ["unknown"]],
        [5, 5],
    )


def test_a_write_found_applied_can_be_made_afresh_in_a_later_run(server, make):
    bank = Bank([fail(TimeoutError())], reconcile=lambda amount, note: True)
    agent = make(bank.tool, approve=yes)
    server.script(PAY, PAY, PAY, "ok", PAY, "ok")
    first = agent.run("go")
    assert bank.paid == [5]
    agent.run("again", history=first.messages)
    assert bank.paid == [5, 5]


@pytest.mark.parametrize(
    "replies", [[PAY, PAY, call("pay", amount=5, note="")], [Say(calls=PAY.calls * 3)]]
)
@pytest.mark.parametrize(("repeatable", "paid"), [(False, [5]), (True, [5, 5, 5])])
def test_a_write_is_made_once_in_a_run_unless_repeatable(
    server, make, run, replies, repeatable, paid
):
    bank = Bank(repeatable=repeatable)
    server.script(*replies, "ok")
    last = run(make(bank.tool, approve=yes)).calls[-1]
    assert (bank.paid, "already done" in last.output) == (paid, not repeatable)


def test_a_repeatable_read_may_be_polled(server, make, run):
    server.script(*[call("get")] * 8, "ok")
    assert statuses(run(make(returning("running", repeatable=True)))) == ["ok"] * 8
    assert all("tools" in request for request in server.requests)


def test_a_result_that_reads_like_our_marker_is_an_ordinary_result(server, make):
    agent = make(returning("Outcome unknown: ask the referee.", writes=True), approve=yes)
    server.script(call("get"), "ok", call("get"), "ok")
    assert statuses(agent.run("again", history=agent.run("go").messages)) == ["ok"]


def passing_on(function):
    @functools.wraps(function)
    def wrapper(*args, **keywords):
        return function(*args, **keywords)

    return wrapper


class Till:
    @tool(writes=True)
    def __call__(self, amount: int):
        """Pay."""
        return amount

    @classmethod
    @tool(writes=True)
    def under_classmethod(cls, amount: int):
        """Pay."""
        return cls is Till and amount

    @tool(writes=True)
    @classmethod
    def over_classmethod(cls, amount: int):
        """Pay."""
        return cls is Till and amount

    @staticmethod
    @tool(writes=True)
    def under_staticmethod(amount: int):
        """Pay."""
        return amount

    @tool(writes=True)
    @staticmethod
    def over_staticmethod(amount: int):
        """Pay."""
        return amount

    @passing_on
    @tool(writes=True)
    def decorated(self, amount: int):
        """Pay."""
        return amount

    @tool(writes=True)
    def with_note(self, note: str, amount: int):
        """Pay."""
        return amount

    partly = functools.partialmethod(with_note, "note")


@pytest.mark.parametrize("wrap", [lambda f: f, functools.partial, passing_on, functools.cache])
@pytest.mark.parametrize(
    "name",
    [
        *("", "__call__", "decorated", "partly"),
        *("under_classmethod", "over_classmethod", "under_staticmethod", "over_staticmethod"),
    ],
)
def test_a_write_in_a_class_is_still_a_write(server, make, name, wrap):
    agent = make(wrap(getattr(Till(), name) if name else Till()))
    server.script(*[call(agent.tools[0].name, amount=5), "ok"] * 2)
    assert statuses(agent.run("go")) == ["denied"]
    assert agent.run("go", approve=yes).calls[0].output == 5


@pytest.mark.parametrize("wrap", [passing_on, functools.cache, lambda f: passing_on(passing_on(f))])
def test_what_a_wrapped_partial_has_fixed_stays_hidden(server, make, wrap):
    def search(query: str, api_key: str):
        """Search."""
        return len(api_key)

    agent = make(wrap(functools.partial(search, api_key="SECRET")))
    server.script(call(agent.tools[0].name, query="q"), "ok")
    assert agent.run("go").calls[0].output == 6
    assert b"SECRET" not in server.bodies[0] and b"api_key" not in server.bodies[0]


class Address(BaseModel):
    city: str
    floor: int = 0
    request: uuid.UUID = Field(default_factory=uuid.uuid4)


def spend(
    amount: Decimal,
    tip: float = 0,
    tags: frozenset[str] = frozenset(),
    to: Address | None = None,
    at: datetime | None = None,
    pin: SecretStr | None = None,
):
    """Spend."""


@pytest.mark.parametrize(
    ("first", "second", "is_same"),
    [
        ({}, {"tip": 0}, True),
        ({}, {"amount": "5.00", "tip": "0.0", "to": None, "tags": []}, True),
        ({"tags": ["a", "b"]}, {"tags": ["b", "a", "a"]}, True),
        ({"to": {"city": "Pune"}}, {"to": {"floor": "0", "city": "Pune"}}, True),
        ({"at": "2027-01-01T12:00:00Z"}, {"at": "2027-01-01T13:00:00+01:00"}, True),
        ({}, {"amount": "5.000000000000000000001"}, False),
        ({"pin": "1234"}, {"pin": "4321"}, False),
    ],
)
@pytest.mark.parametrize("ending", [bool, fail(TimeoutError())])
def test_writes_are_compared_by_validated_value(server, make, run, first, second, is_same, ending):
    made = []
    write = functools.wraps(spend)(lambda **values: made.append(values) or ending())
    server.script(*(call("spend", **{"amount": 5} | each) for each in (first, second)), "ok")
    run(make(Tool(write, writes=True), approve=yes))
    assert len(made) == (1 if is_same else 2)


def test_writes_under_a_hand_written_schema_are_compared_by_value(server, make):
    inner = {"type": "object", "properties": {"fast": {"type": "boolean", "default": False}}}
    parameters = {"type": "object", "properties": {"amount": {"type": "number"}, "how": inner}}
    pay = Tool.from_schema(
        {"name": "pay", "description": "Pay.", "parameters": parameters}, dict, writes=True
    )
    server.script(call("pay", amount=5, how={}), call("pay", amount=5.0, how={"fast": False}), "ok")
    assert statuses(make(pay, approve=yes).run("go")) == ["ok", "denied"]


@pytest.mark.parametrize("fix", [bool, fail(ValueError()), fail(TimeoutError())])
def test_a_repeat_after_another_write_gets_no_old_result(server, make, run, caplog, fix):
    shell = returning("1 failed", writes=True)
    server.script(call("get"), PAY, call("get"), "ok")
    repeat = run(make(shell, Bank([fix]).tool, approve=yes)).calls[-1]
    assert (repeat.status, repeat.output[:8]) == ("denied", "Not run:")
    assert "1 failed" not in repeat.output and "repeatable=True" in caplog.text


@dataclass
class Order:
    item: str
    id: uuid.UUID = field(default_factory=uuid.uuid4)


def place(order: Order):
    """Place an order."""
    raise TimeoutError


def test_one_spelling_is_one_write_even_if_validation_adds_a_new_id(server, make):
    server.script(*[call("place", order={"item": "hat"}), "ok"] * 2)
    agent = make(Tool(place, writes=True), approve=yes)
    assert "Not repeated" in [agent.run("go") for _ in "ab"][1].calls[0].output
