"""The log, and `on_event`."""

import re
import subprocess
import sys

import pytest

from ollama_agent import Agent, Client, DefinitionError, OllamaError
from ollama_agent.events import Text
from ollama_agent.testing import call, error, scripted
from tests.support.helpers import Bank, approve_all, defer, fail, pause, statuses, yes

PAY = call("pay", amount=5, note="private-note")


@pytest.mark.parametrize(("level", "has_content"), [("INFO", False), ("DEBUG", True)])
def test_requests_and_calls_are_logged_with_content_only_at_debug(run, caplog, level, has_content):
    caplog.set_level(level, "ollama_agent")
    with scripted([PAY, call("pay", amount="private-amount")], "private-answer"):
        run(Agent("m", [Bank().tool], approve=yes), "private-prompt")
    timed = [m.split(",")[0] for m in caplog.messages if re.search(r"\d\.\d{3} s$", m)]
    request = "request to 'm': status 200"
    assert timed == [request, "call to 'pay': ok", "call to 'pay': invalid", request]
    for word in ("prompt", "note", "amount", "answer"):
        assert (f"private-{word}" in caplog.text) == has_content


def test_a_clients_failed_request_is_logged(caplog):
    caplog.set_level("INFO", "ollama_agent")
    with scripted(error(400)), pytest.raises(OllamaError):
        Client().chat({"model": "m", "messages": []})
    assert "request to 'm': status 400" in caplog.text


@pytest.mark.parametrize(
    "bank",
    [
        lambda crash: Bank([crash]),
        lambda crash: Bank([crash], timeout=20),
        lambda crash: Bank(state=lambda amount, note: crash()),
        lambda crash: Bank([fail(TimeoutError())], reconcile=lambda amount, note: crash()),
    ],
)
def test_a_crash_is_logged_with_its_traceback(run, caplog, bank):
    caplog.set_level("WARNING", "ollama_agent")
    with scripted(PAY, PAY, "ok"):
        run(Agent("m", [bank(fail(KeyError("crash"))).tool], approve=yes))
    assert {(each.name, each.levelname) for each in caplog.records} == {("ollama_agent", "ERROR")}
    assert "in raising" in caplog.text and "KeyError: 'crash'" in caplog.text


def test_nothing_is_printed_unless_logging_is_set_up():
    code = "from ollama_agent._util import log; log.error('crash')"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).stderr == b""


def test_on_event_follows_a_run_across_a_pause(run):
    events = []
    agent = Agent("m", [Bank().tool], approve=defer, on_event=events.append)
    with scripted(PAY, "Paid."):
        paused = pause(run, agent)
        result = run.resume(agent, paused.state, approve_all(paused))
    assert [type(each).__name__ for each in events if not isinstance(each, Text)] == [
        *("RunStarted", "Request", "Response", "ToolCall", "RunEnded"),
        *("RunStarted", "ToolResult", "Request", "Response", "RunEnded"),
    ]
    assert (events[4].error, events[-1].result) == (paused, result)
    assert len({each.run_id for each in events}) == 1
    assert len({each.invocation_id for each in events}) == 2


def test_a_broken_hook_is_logged_and_the_run_goes_on(run, caplog):
    with scripted(PAY, "ok"):
        result = run(Agent("m", [Bank().tool], approve=yes), on_event=lambda event: 1 / 0)
    assert (statuses(result), "ZeroDivisionError" in caplog.text) == (["ok"], True)


def test_an_async_hook_is_refused():
    async def hook(event):
        pass

    with pytest.raises(DefinitionError, match="on_event"):
        Agent("m").run("go", on_event=hook)
