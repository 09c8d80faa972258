"""After a run's first failed call, the grammar allows only another read."""

import pytest

from ollama_agent import Tool
from ollama_agent.calling.modes import offered_tools
from tests.support.fake import call, together
from tests.support.helpers import Bank, approve_all, defer, pause, plus, statuses, yes
from tests.support.in_json import allows, answer, calling

FAILS = calling("balance", account="Ann")
FINDS = calling("find", name="Ann")


def balance(account: str) -> int:
    """Get a balance."""
    return {"a-1": 40}[account]


def find(name: str) -> str:
    """Find an account."""
    return "a-1"


@pytest.fixture
def agent(make):
    final = Tool(plus, final=True)
    return make(balance, find, final, Bank().tool, calling="json", approve=yes)


def test_only_another_read_is_allowed_once(server, agent, run):
    server.script(FAILS, FINDS, calling("balance", account="a-2"), answer("No such account."))
    run(agent)
    _, looking, after, last = server.requests
    assert list(offered_tools(looking)) == ["find"]
    assert not allows(looking, answer("Sorry."))
    assert offered_tools(after).keys() == offered_tools(last).keys() == agent.toolbox.keys()
    assert allows(last, answer("Sorry."))


def test_no_write_is_forced_where_no_other_read_exists(server, make, run):
    server.script(FAILS, answer("Sorry."))
    run(make(balance, Bank().tool, calling="json", approve=yes))
    assert allows(server.requests[1], answer("Sorry."))


@pytest.mark.parametrize("settings", [{"max_steps": 2}, {"single_round": True}])
def test_the_last_request_still_gets_the_answer(server, agent, run, settings):
    server.script(FAILS, answer("Sorry."))
    run(agent.replace(**settings))
    assert allows(server.requests[1], answer("Sorry."))
    assert not allows(server.requests[1], FINDS)


@pytest.mark.parametrize("first", [calling("balance"), calling("pay", amount=5)])
def test_an_invalid_or_denied_call_forces_nothing(server, agent, run, first):
    server.script(first, answer("Sorry."))
    run(agent.replace(approve=lambda call: False))
    assert allows(server.requests[1], answer("Sorry."))


def test_a_server_that_ignores_the_grammar_may_still_answer(server, agent, run):
    server.script(FAILS, "Sorry.")
    assert run(agent).text == "Sorry."


def test_a_pause_does_not_grant_a_second_look(server, agent, run):
    agent = agent.replace(approve=defer)
    server.script(FAILS, FINDS, calling("pay", amount=5), FAILS, answer("Paid."))
    paused = pause(run, agent)
    result = run.resume(agent, paused.state, approve_all(paused))
    assert statuses(result) == ["failed", "ok", "ok", "failed"]
    assert allows(server.requests[-1], answer("Paid."))


def test_a_native_run_stays_native(server, agent, run):
    server.script(call("balance", account="Ann"), "Sorry.")
    run(agent.replace(calling="auto"))
    assert "format" not in server.requests[1]


def test_a_write_that_succeeded_is_not_said_to_have_failed(server, agent):
    both = together(call("balance", account="Ann"), call("pay", amount=5))
    server.script(both, "", answer("Paid."))
    agent.replace(calling="native").run("go")
    assert "call failed" not in server.requests[2]["messages"][-1]["content"]
