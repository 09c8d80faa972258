"""Seeded orders of faults, pauses, retries and restarts, in which no payment is made twice.

The model asks again whatever it is told, and the bank ignores idempotency keys. What the package
does not promise is left out in `Shop.is_covered`, `Shop.tell` and `Shop.restart`, and only there.
"""

import itertools
import json
import random
from collections import Counter
from dataclasses import dataclass, field
from decimal import Decimal

import httpx
import pytest

from ollama_agent import (
    Agent,
    Context,
    Defer,
    DefinitionError,
    Deny,
    IdempotencyKey,
    NotApplied,
    OutcomeUnknown,
    Paused,
    Tool,
)
from ollama_agent.testing import call, scripted
from ollama_agent.writes import memory
from tests.support.helpers import approve_all, defer, pause, statuses, yes

SEEDS, STEPS = 60, 25
APPLIED = "an earlier attempt at this write was applied"
USERS = ("ann", "bob")
PAY = call("pay", amount=5)
SPELLINGS = [
    call("pay", amount=5),
    call("pay", amount="5.00"),
    call("pay", amount=5.0, note=""),
    call("pay", note="", amount="5"),
]
UNCLEAR = [TimeoutError, ConnectionResetError, OutcomeUnknown, lambda: httpx.ReadError("")]
REFUSALS = [NotApplied, ValueError, lambda: httpx.ConnectError("")]


@dataclass(eq=False)
class Attempt:
    key: str
    status: str
    process: int
    run: int
    is_settled: bool = False


@dataclass(eq=False)
class Order:
    """A payment that a user asks for until they are told that it is made."""

    user: str
    attempts: list = field(default_factory=list)
    applied: Attempt | None = None


@dataclass(eq=False)
class Stored:
    """A conversation's messages or a paused state, and the attempts that it tells of."""

    text: str
    knows: frozenset
    order: Order
    run: int
    waiting: tuple = ()
    is_resumed: bool = False
    has_written: bool = False


class Shop:
    def __init__(self, seed, monkeypatch, seen, has_caller, ip_changes, shares_history):
        self.dice, self.monkeypatch, self.seen = random.Random(seed), monkeypatch, seen
        self.has_caller, self.ip_changes = has_caller, ip_changes
        self.shares_history, self.knows_users = shares_history, has_caller or not ip_changes
        self.reconcile = [None, self.find_by_key, self.find_by_order][seed % 3]
        self.orders = {user: Order(user) for user in USERS}
        self.histories, self.pauses, self.attempts, self.paid_keys = [], [], [], set()
        self.owners, self.faults, self.log = {}, [], [f"seed {seed}"]
        self.numbers = itertools.count()
        self.restart()

    def pay(self, amount: Decimal, user: Context[dict], key: IdempotencyKey, note: str = ""):
        """Pay."""
        status, is_applied = self.dice.choice(
            [("ok", True), ("failed", False), *[("unknown", True), ("unknown", False)] * 2]
        )
        self.log.append(f"  pay with {key[:4]}: {status}, applied: {is_applied}")
        order, attempt = self.order, Attempt(key, status, self.process, self.run)
        self.check_owner(key, user)
        if order.applied:
            self.faults.append("a payment that was applied is made again")
        for last in order.attempts[-1:]:
            is_known = last.process == self.process or last in self.knows
            if last.status == "unknown" and is_known and self.knows_users:
                self.seen["key kept" if last.process == self.process else "key restored"] += 1
                self.faults += ["a retry has another key"] * (key != last.key)
        order.attempts.append(attempt)
        self.attempts.append(attempt)
        self.knows |= {attempt}
        if is_applied:
            order.applied = attempt
            self.paid_keys.add(key)
        if status != "ok":
            raise self.dice.choice(UNCLEAR if status == "unknown" else REFUSALS)()

    def check_owner(self, key, user):
        if self.owners.setdefault(key, user["name"]) != user["name"]:
            self.faults.append("one user's key is used for another")

    def find_by_key(self, amount, user, key, note=""):
        self.check_owner(key, user)
        return self.dice.choice([None, *[key in self.paid_keys] * 3])

    def find_by_order(self, amount, user, note=""):
        return self.dice.choice([None, *[bool(self.order.applied)] * 3])

    def approve(self, call):
        return self.dice.choice([True, True, True, True, Defer(), Defer(), Deny()])

    def reply(self, request):
        if self.before_reply is None:
            self.before_reply = len(self.attempts)
        self.rounds -= 1
        count = self.dice.choice([1, 1, 1, 2])
        return self.dice.choices(SPELLINGS, k=count) if self.rounds >= 0 else "Done."

    def is_covered(self, order, knows):
        """Whether a run that knows of these attempts is promised not to repeat the order."""
        current = self.orders[order.user]
        if order is not current and any(each.status == "unknown" for each in current.attempts):
            return False  # An old pause's repeat is taken for a retry of the newer write.
        if not (attempt := order.applied) or attempt in knows:
            return True
        return attempt.process == self.process and (self.knows_users or not attempt.is_settled)

    def tell(self, order):
        """A user who has been told asks for a new payment, as does a pause that has not paid."""
        if self.orders[order.user] is order:
            self.orders[order.user] = Order(order.user)
        paid_by = order.applied and order.applied.run
        self.pauses = [p for p in self.pauses if p.order is not order or p.run == paid_by]

    def restart(self):
        """Across processes, the application sees to it that a pause is resumed only once."""
        self.log.append("restart")
        self.monkeypatch.setattr(memory, "resumed", memory.ResumedWrites())
        self.pauses = [
            p for p in self.pauses if not p.is_resumed and p.order in self.orders.values()
        ]
        tools = [Tool(self.pay, writes=True, reconcile=self.reconcile)]
        caller = (lambda user: user["name"]) if self.has_caller else None
        self.agent = Agent("m", tools, approve=self.approve, caller=caller, max_repeats=20)
        self.process = next(self.numbers)

    def settle(self):
        for write in self.agent.unknown_writes:
            if self.dice.random() < 0.7:
                self.log.append(f"settle {write.key[:4]}")
                write.settle(write.key in self.paid_keys)
                for attempt in self.attempts:
                    attempt.is_settled |= attempt.key == write.key

    def ask(self):
        order = self.orders[self.dice.choice(USERS)]
        histories = [h for h in self.histories if self.shares_history or h.order.user == order.user]
        options = [Stored("[]", frozenset(), order, -1), *histories]
        options = [each for each in options if self.is_covered(order, each.knows)]
        if not options:  # Its only record is in a pause.
            return
        stored = self.dice.choice([options[0], options[-1], self.dice.choice(options)])
        self.log.append(f"{order.user} asks, with the history of run {stored.run}")
        self.run, self.rounds = next(self.numbers), self.dice.choice([1, 1, 2])
        if order.applied:
            self.seen["retried" if order.applied.process == self.process else "restored"] += 1
        self.converse(order, stored, self.agent.run, "Pay.", history=json.loads(stored.text))

    def resume(self):
        if not (options := [p for p in self.pauses if self.is_covered(p.order, p.knows)]):
            return self.ask()
        pause, decision = self.dice.choice(options[-3:]), self.dice.choice([True] * 3 + [False])
        self.log.append(f"{pause.order.user} resumes {self.pauses.index(pause)}: {decision}")
        self.run, self.rounds, start = pause.run, self.dice.choice([0, 1]), len(self.attempts)
        self.seen["resumed twice"] += pause.has_written
        decisions = dict.fromkeys(pause.waiting, decision)
        try:
            self.converse(pause.order, pause, self.agent.resume, pause.text, decisions)
        except DefinitionError:
            self.seen["denied too late"] += 1
            assert not decision
            assert any(a.run == pause.run and a.status != "failed" for a in self.attempts)
            return None
        if pause.has_written and not decision:
            self.faults.append("a write that has run is denied")
        pause.is_resumed = True
        if made := self.attempts[start : self.before_reply]:
            pause.has_written |= made[-1].status == "ok" or made[-1] is pause.order.applied
        return None

    def converse(self, order, stored, start, *args, **options):
        self.order, self.knows, self.before_reply = order, stored.knows, None
        context = {"name": order.user, "ip": next(self.numbers) if self.ip_changes else 0}
        try:
            result = start(*args, context=context, **options)
            self.histories.append(Stored(json.dumps(result.messages), self.knows, order, self.run))
        except Paused as paused:
            result, waiting = paused.result, [each.id for each in paused.calls]
            self.pauses.append(Stored(paused.state, self.knows, order, self.run, waiting))
        self.log.append(f"  run {self.run}: {statuses(result)}")
        if any(each.status == "ok" or APPLIED in str(each.output) for each in result.calls):
            self.seen["told"] += 1
            self.tell(order)

    def play(self):
        with scripted(self.reply):
            self.ask()
            steps = [self.ask, self.resume, self.settle, self.restart]
            for step in self.dice.choices(steps, [5, 4, 2, 1], k=STEPS):
                step()
                assert not self.faults, "\n".join(self.log)


@pytest.mark.parametrize(
    ("has_caller", "ip_changes", "shares_history"),
    [(True, True, False), (True, True, True), (False, False, False), (False, True, False)],
    ids=["caller", "caller in a group chat", "equal contexts", "changing contexts"],
)
def test_no_order_of_events_pays_twice_or_shares_a_key(
    monkeypatch, has_caller, ip_changes, shares_history
):
    seen = Counter()
    for seed in range(SEEDS):
        Shop(seed, monkeypatch, seen, has_caller, ip_changes, shares_history).play()
    expected = {"told", "retried", "restored", "resumed twice", "denied too late"}
    if has_caller or not ip_changes:
        expected |= {"key kept", "key restored"}
    assert set(+seen) == expected


def keyed_agent(endings, keys, **options):
    def pay(amount: int, key: IdempotencyKey):
        """Pay."""
        keys.append(key)
        if endings and (ending := endings.pop(0)):
            raise ending

    return Agent("m", [Tool(pay, writes=True, **options)], approve=yes, caller=str)


def test_anothers_success_in_the_history_does_not_hide_an_unknown_write():
    agent = keyed_agent([TimeoutError], keys := [])
    with scripted(*[PAY, "ok"] * 3):
        history = agent.run("go", context="ann").messages
        history = agent.run("go", context="bob", history=history).messages
        result = keyed_agent([], keys).run("go", context="ann", history=history)
    assert (statuses(result), len(keys)) == (["unknown"], 2)


def test_a_second_resume_does_not_take_over_a_later_unknown_write():
    keys = []
    agent = keyed_agent([TimeoutError] * 2, keys, reconcile=lambda amount, key: key == keys[0])
    with scripted(PAY, PAY, "ok", PAY, "ok", PAY, "ok"):
        paused = pause(agent.run, "go", context="ann", approve=defer)
        first = agent.resume(paused.state, approve_all(paused), context="ann")
        assert statuses(first) == ["unknown", "ok"]
        assert statuses(agent.run("Pay another 5.", context="ann")) == ["unknown"]
        agent.resume(paused.state, approve_all(paused), context="ann")
    assert len(keys) == 2


def test_a_write_that_was_settled_as_not_applied_may_run_after_its_retry_has_failed():
    agent = keyed_agent([TimeoutError, NotApplied], [])
    with scripted(PAY, "ok", PAY, PAY, "ok"):
        history = agent.run("go", context="ann").messages
        agent.unknown_writes[0].settle(False)
        assert statuses(agent.run("go", context="ann", history=history)) == ["failed", "ok"]


def test_a_second_resume_knows_the_key_that_the_first_took_over():
    keys = []
    agent = keyed_agent([TimeoutError] * 2, keys, reconcile=lambda amount, key: key in keys[1:])
    with scripted(PAY, PAY, "ok", "ok", PAY, "ok", PAY, "ok"):
        paused = pause(agent.run, "go", context="ann", approve=defer)
        agent.run("go", context="ann")
        agent.resume(paused.state, approve_all(paused), context="ann")
        assert statuses(agent.run("go", context="ann")) == ["ok"]
        agent.resume(paused.state, approve_all(paused), context="ann")
    assert keys == [keys[0]] * 2
