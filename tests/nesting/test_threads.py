"""A call reaches only what has its context, and a run leaves the process as it was."""

import asyncio
import json
import queue
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

import pytest

from ollama_agent import Agent, Player, Recorder, ReplayMismatch, tool
from ollama_agent.evals import Case, evaluate
from ollama_agent.events import Nested
from ollama_agent.testing import call, scripted
from tests.support.helpers import Bank, plus, statuses, yes

ASK, PAY = call("ask"), call("pay", amount=5)

WITH_SENTRY = """
import asyncio, json, sentry_sdk
from ollama_agent import Agent, tool
from ollama_agent.testing import call, scripted

sentry_sdk.init(dsn="")
get = tool(lambda: "got", name="get", description="Get.")
with scripted(call("get"), "ok", call("get"), "ok"):
    in_async_run = asyncio.run(Agent("m", [get]).arun("go"))
    with_timeout = Agent("m", [get], tool_timeout=20).run("go")
print(json.dumps([in_async_run.calls[0].output, with_timeout.calls[0].output]))
"""


def asking(function, **settings):
    return Agent("m", [tool(function, name="ask", description="Ask.")], **settings)


def test_tools_run_beside_sentry():
    ran = subprocess.run([sys.executable, "-c", WITH_SENTRY], capture_output=True, timeout=60)
    assert json.loads(ran.stdout or "null") == ["got", "got"], ran.stderr


def test_a_run_leaves_the_standard_library_as_it_was(run):
    with scripted(call("plus", x=1, y=2), "ok"):
        run(Agent("m", [plus], tool_timeout=20))
    assert threading.Thread.start.__code__.co_filename == threading.__file__
    module = sys.modules[ThreadPoolExecutor.__module__]
    assert ThreadPoolExecutor.submit.__code__.co_filename == module.__file__


class Worker:
    """Starts its thread on first use, with or without the context of that moment."""

    def __init__(self, has_context):
        self._has_context = has_context
        self._jobs, self._results, self._thread = queue.Queue(), queue.Queue(), None

    def do(self, job):
        if self._thread is None:
            start = copy_context().run if self._has_context else lambda work: work()
            self._thread = threading.Thread(target=start, args=[self._work], daemon=True)
            self._thread.start()
        self._jobs.put(job)
        return self._results.get(timeout=20)

    def _work(self):
        while True:
            self._results.put(self._jobs.get()())


@pytest.mark.parametrize("has_context", [False, True])
def test_a_worker_that_an_evaluation_started_is_free_afterwards(has_context):
    bank, worker = Bank(), Worker(has_context)
    inner = Agent("m", [bank.tool], approve=yes)
    agent = asking(lambda: worker.do(lambda: inner.run("Pay.").text))
    with scripted(*[ASK, PAY, "Paid.", "Done."] * 2):
        evaluate(agent, [Case(prompt="go")])
        assert bank.paid == []
        agent.run("go")
    assert bank.paid == [5]


def test_a_worker_that_one_call_started_shows_it_nothing_of_another_users_run():
    worker = Worker(has_context=False)

    def while_alice_waits():
        worker.do(int)
        bob = threading.Thread(target=worker.do, args=[lambda: Agent("m").run("I am Bob.")])
        bob.start()
        bob.join()

    with scripted(ASK, "Bob's answer.", "Done."), asking(while_alice_waits).stream("go") as events:
        assert not [event for event in events if isinstance(event, Nested)]


def test_a_run_that_outlasts_its_call_goes_on_by_itself(tmp_path):
    bank, has_begun, outer_has_ended = Bank(), threading.Event(), threading.Event()

    def approve(call):
        has_begun.set()
        return outer_has_ended.wait(20)

    def start():
        inner = Agent("m", [bank.tool], approve=approve)
        started.append(pool.submit(copy_context().run, inner.run, "Pay."))
        has_begun.wait(20)

    started = []
    with scripted(ASK, PAY, "Queued.", "Paid."), ThreadPoolExecutor(1) as pool:
        asking(start).run("go", record=tmp_path)
        outer_has_ended.set()
        assert statuses(started[0].result()) == ["ok"]
    assert asking(start).run("go", replay=tmp_path).text == "Queued."


def test_a_tool_that_is_past_its_timeout_makes_no_write_through_an_agent():
    bank, has_timed_out, results = Bank(), threading.Event(), queue.Queue()

    def slow():
        has_timed_out.wait(20)
        results.put(Agent("m", [bank.tool], approve=yes).run("Pay."))

    with scripted(ASK, "Done.", PAY, "Not paid."):
        asyncio.run(asking(slow, tool_timeout=0.1).arun("go"))
        has_timed_out.set()
        assert statuses(results.get(timeout=20)) == ["denied"]


def test_a_replay_names_copy_context_for_a_step_that_a_bare_thread_sent(tmp_path):
    def on_bare_thread():
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(Agent("m").run, "Hi.", record=recorder).result().text

    with scripted(ASK, "Hello.", "Done."), Recorder(tmp_path) as recorder:
        asking(on_bare_thread).run("go", record=recorder)
    player = Player(tmp_path)
    asking(on_bare_thread).run("go", replay=player)
    with pytest.raises(ReplayMismatch, match="copy_context"):
        player.check_all_used()
