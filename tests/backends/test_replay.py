"""Replay across a pause, and with tools that run for real."""

import re

import pytest

from ollama_agent import (
    Agent,
    Deny,
    Player,
    Recorder,
    ReplayMismatch,
    tool,
)
from ollama_agent.testing import call, scripted
from tests.support.helpers import Bank, approve_all, defer, fail, pause, returning, yes

FIVE, SIX, GET = call("pay", amount=5), call("pay", amount=6), call("get")


def in_three_parts(run, bank, *fixtures, last=True):
    agent = Agent("m", [returning("got"), bank.tool], approve=defer)
    first = pause(run, agent, **fixtures[0])
    second = pause(run.resume, agent, first.state, {first.calls[0].id: True}, **fixtures[1])
    return run.resume(agent, second.state, {second.calls[0].id: last}, **fixtures[2])


@pytest.mark.parametrize("folders", ["aaa", "abc"])
@pytest.mark.parametrize(("run_tools", "paid"), [(False, []), ("reads", []), (True, [5, 6])])
def test_pauses_replay_from_one_folder_or_several(run, tmp_path, folders, run_tools, paid):
    with scripted([GET, FIVE, SIX, GET], "Done."):
        recorded = in_three_parts(run, Bank(), *({"record": tmp_path / name} for name in folders))
    replays = ({"replay": tmp_path / name, "run_tools": run_tools} for name in folders)
    with scripted():
        assert in_three_parts(run, bank := Bank(), *replays) == recorded
    assert bank.paid == paid
    assert sorted(path.name for path in tmp_path.glob("[!.]*")) == sorted(set(folders))


def test_pauses_replay_through_a_recorder_and_a_player(run, tmp_path):
    with scripted([FIVE, SIX], "Done."), Recorder(tmp_path / "f") as recorder:
        recorded = in_three_parts(run, Bank(), *[{"record": recorder}] * 3, last=Deny("No."))
    player = Player(tmp_path / "f")
    with scripted():
        assert in_three_parts(run, Bank(), *[{"replay": player}] * 3, last=Deny("No.")) == recorded
    player.check_all_used()


@pytest.mark.parametrize(("then", "now"), [(True, False), (False, True), (Deny("a"), Deny("b"))])
def test_another_decision_is_a_mismatch(tmp_path, run, then, now):
    with scripted([FIVE, SIX], "Done."):
        in_three_parts(run, Bank(), *[{"record": tmp_path / "f"}] * 3, last=then)
    with scripted(), pytest.raises(ReplayMismatch):
        in_three_parts(run, Bank(), *[{"replay": tmp_path / "f"}] * 3, last=now)


def test_recording_a_paused_run_again_replaces_all_its_parts(tmp_path, run):
    for answer in ("First.", "Second."):
        with scripted([FIVE, SIX], answer):
            in_three_parts(run, Bank(), *[{"record": tmp_path / "f"}] * 3)
    with scripted():
        assert in_three_parts(run, Bank(), *[{"replay": tmp_path / "f"}] * 3).text == "Second."


def test_two_users_may_resume_in_either_order(tmp_path):
    agent = Agent("m", [Bank().tool], approve=defer)

    def both(order, **fixtures):
        pauses = {name: pause(agent.replace(system=name).run, "go", **fixtures) for name in "ab"}
        resumed = ((name, pauses[name]) for name in order)
        return {n: agent.resume(p.state, approve_all(p), **fixtures).text for n, p in resumed}

    with scripted(FIVE, SIX, "For a.", "For b."), Recorder(tmp_path / "f") as recorder:
        recorded = both("ab", record=recorder)
    with scripted():
        assert both("ba", replay=Player(tmp_path / "f")) == recorded


LONG = "a" * 200 + " day 1 " + "z" * 200
BROKEN = tool(lambda: 1 / 0, name="get", description="Get.")


@pytest.fixture(params=["whole", "cut", "last"])
def replay_with(request, tmp_path):
    """Records `get`'s result as the next request has it: whole, cut, or not at all."""

    def go(get, **options):
        agent = Agent("m", [get, Bank().tool], approve=defer, max_result=1000)
        if request.param == "last":
            return pause(agent.run, "go", **options)
        return agent.replace(max_result=50 if request.param == "cut" else 1000).run("go", **options)

    with scripted(*([[GET, FIVE]] if request.param == "last" else [GET, "ok"])):
        go(returning(LONG), record=tmp_path / "f")
    return lambda get, **options: go(get, replay=Player(tmp_path / "f", **options))


@pytest.mark.parametrize("run_tools", [True, "reads"])
def test_a_tool_that_runs_must_give_its_recorded_result(replay_with, run_tools):
    replay_with(returning(LONG), run_tools=run_tools)
    with pytest.raises(ReplayMismatch, match="day 2"):
        replay_with(returning(LONG.replace("day 1", "day 2")), run_tools=run_tools)
    with pytest.raises(ReplayMismatch, match=r"get was `ok`, and is `failed` now.*ZeroDivision"):
        replay_with(BROKEN, run_tools=run_tools)


@pytest.mark.parametrize(
    "rule", [re.compile(r"day \d"), "messages[*].content", "messages[2].content", "messages"]
)
def test_what_is_ignored_may_change_but_the_tool_may_not_break(replay_with, rule):
    replay_with(returning(LONG.replace("day 1", "day 2")), run_tools=True, ignore=[rule])
    with pytest.raises(ReplayMismatch):
        replay_with(BROKEN, run_tools=True, ignore=[rule])


@pytest.mark.parametrize("run_tools", [False, "reads", True])
def test_a_write_that_lost_its_mark_is_a_mismatch_and_does_not_run(tmp_path, run_tools):
    with scripted(FIVE, "ok"):
        Agent("m", [Bank().tool], approve=yes).run("go", record=tmp_path / "f")
    with pytest.raises(ReplayMismatch, match="pay was a write"):
        Agent("m", [(bank := Bank()).pay]).run("go", replay=tmp_path / "f", run_tools=run_tools)
    assert bank.paid == []


def test_the_advice_about_an_approver_that_raised_is_right(tmp_path, run):
    agent = Agent("m", [Bank().tool], approve=lambda call: fail(PermissionError())())
    with scripted(FIVE), pytest.raises(PermissionError):
        run(agent, record=tmp_path / "f")
    with pytest.raises(ReplayMismatch, match=r"raised PermissionError.*run_tools=True"):
        run(agent, replay=tmp_path / "f")
    with pytest.raises(PermissionError):
        run(agent, replay=tmp_path / "f", run_tools=True)


def test_a_pause_that_was_recorded_twice_still_gets_its_resume(tmp_path, run):
    agent = Agent("m", [Bank().tool], approve=defer)
    with scripted([FIVE, SIX]):
        pause(run, agent, record=tmp_path / "f")
    with scripted([FIVE, SIX], "Done."):
        recorded = in_three_parts(run, Bank(), *[{"record": tmp_path / "f"}] * 3)
    with scripted():
        assert in_three_parts(run, Bank(), *[{"replay": tmp_path / "f"}] * 3) == recorded


def test_a_recorder_leaves_the_same_pauses_untouched(tmp_path, run):
    def record():
        with scripted([FIVE, SIX], "Done."), Recorder(tmp_path / "f") as recorder:
            in_three_parts(run, Bank(), *[{"record": recorder}] * 3)
        return {file.name: file.read_bytes() for file in (tmp_path / "f").iterdir()}

    assert record() == record()
