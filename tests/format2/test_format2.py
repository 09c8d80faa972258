"""What release 0.2.0 stored still opens, replays and resumes with the programs that made it."""

import json
import shutil
from pathlib import Path

import httpx
import pytest
from pydantic_core import to_jsonable_python

from ollama_agent import AgentError, FixtureError, Paused, ReplayMismatch
from ollama_agent.evals import load_evaluation
from tests.format2 import programs
from tests.support.fake import call
from tests.support.pinned import assert_contains, requests_in

HERE = Path(__file__).parent


def read(name):
    return json.loads((HERE / name).read_bytes())


EXPECTED = read("expected.json")
PAUSES = read("states/expected.json")
COMMANDS = read("commands/show.json") | read("commands/replay.json") | read("commands/diff.json")
RETRIED = ("declined", "unreadable")
"""Their failed replies are now asked for again under a grammar, as the changelog says."""
FIXTURES = sorted(manifest.parent.name for manifest in HERE.glob("*/manifest.json"))
PRICE = '{"item": "hat", "rupees": 399}'


@pytest.fixture(autouse=True)
def scripted_host(server, monkeypatch):
    monkeypatch.setenv("OLLAMA_HOST", server.url)


def outcome(name, **fixture):
    """What a program returns or raises, as JSON values."""
    try:
        result, error = getattr(programs, name)(**fixture), None
    except AgentError as raised:
        if type(raised).__name__ != EXPECTED[name].get("error"):
            raise
        result, error = raised.result, type(raised).__name__
    return result if isinstance(result, dict) else {"error": error, **to_jsonable_python(result)}


def assert_as_recorded(today, name):
    pinned = EXPECTED[name]
    assert_contains(today, pinned)
    # These are the program's own values, so a new key in one is a change.
    assert today.get("output") == pinned.get("output")
    for now, then in zip(today.get("calls", ()), pinned.get("calls", ()), strict=True):
        assert (now["arguments"], now["output"]) == (then["arguments"], then["output"])


@pytest.mark.parametrize("name", sorted(EXPECTED.keys() - RETRIED))
def test_a_program_gets_what_it_got_when_it_recorded(name, server):
    assert_as_recorded(outcome(name, replay=HERE / name), name)
    assert server.bodies == server.lookups == []


@pytest.mark.parametrize("name", sorted(EXPECTED.keys() - RETRIED))
def test_a_program_sends_the_bytes_that_it_sent_when_it_recorded(name, tmp_path):
    # The inner agent sends its requests only if the tool runs.
    tools = {"run_tools": True} if name == "nested" else {}
    outcome(name, replay=HERE / name, record=tmp_path / name, **tools)
    assert requests_in(tmp_path / name) == requests_in(HERE / name) != []


@pytest.mark.parametrize(
    "command", sorted(COMMANDS.keys() - {f"replay {name} with an agent" for name in RETRIED})
)
def test_a_command_prints_all_that_it_printed(command, cli, monkeypatch):
    monkeypatch.chdir(HERE)
    ran, pinned = cli(*COMMANDS[command]["args"]), COMMANDS[command]
    assert ran.exit_code == pinned["exit_code"], ran.stderr
    if pinned["json"] is not None:
        assert_contains(json.loads(ran.stdout), pinned["json"])


@pytest.mark.parametrize("name", RETRIED)
def test_a_request_that_an_upgrade_has_changed_names_the_upgrade(name):
    with pytest.raises(ReplayMismatch, match="the upgrade is the likely cause"):
        getattr(programs, name)(replay=HERE / name)


@pytest.mark.parametrize("name", FIXTURES)
def test_every_byte_is_shown(name, cli):
    shown = cli("show", HERE / name, "--raw").stdout_bytes
    assert all(file.read_bytes() in shown for file in (HERE / name).glob("0*"))


@pytest.mark.parametrize("name", ["simple", "rich"])
def test_a_stored_state_keeps_its_id_and_its_waiting_calls(name, server):
    with pytest.raises(Paused) as caught:
        getattr(programs, f"resumed_{name}")(decisions={})
    assert caught.value.id == PAUSES[name]["id"]
    assert_contains(to_jsonable_python(caught.value.calls), PAUSES[name]["calls"])
    assert server.bodies == []


def test_a_simple_state_resumes(server):
    server.script("Refunded.")
    assert_as_recorded(outcome("resumed_simple"), "resumed_simple")
    assert server.bodies == requests_in(HERE / "resumed_simple")


def test_a_rich_state_resumes_with_the_same_idempotency_keys(server):
    server.script("You have bought the hat.", PRICE)
    result = outcome("resumed_rich")
    assert [made["output"]["key"] for made in result["calls"][1:]] == PAUSES["rich"]["keys"]
    assert_as_recorded(result, "resumed_rich")
    assert server.bodies == requests_in(HERE / "resumed_rich")


def test_a_stored_reading_stops_a_write_whose_state_has_changed(server, monkeypatch):
    monkeypatch.setitem(programs.BALANCES, "ada", 0)
    server.script("I could not pay.", PRICE)
    # A process remembers the writes that it has resumed, so this test has a state of its own.
    calls = programs.resumed_rich(state="stale").calls
    assert [made.status for made in calls] == ["ok", "denied", "ok"]


def test_a_resume_is_added_to_the_fixture_that_paused(server, tmp_path):
    folder = shutil.copytree(HERE / "ends_in_pause", tmp_path / "paused")
    server.script("Refunded.")
    programs.resumed_simple(record=folder)
    assert requests_in(folder) == requests_in(HERE / "resumed")
    assert_as_recorded(outcome("resumed", replay=folder), "resumed")


def test_a_killed_run_resumes_without_repeating_its_write(server):
    with pytest.raises(FixtureError, match="incomplete"):
        programs.killed(replay=HERE / "killed")
    server.script("Done.")
    calls = programs.killed(fork=HERE / "killed").calls
    assert [made.status for made in calls] == ["ok", "unknown"]
    assert server.bodies == requests_in(HERE / "killed_forked")[2:]


def test_a_fork_sends_what_it_sent(server):
    server.script("399 and 799.")
    assert_as_recorded(outcome("forked", fork=HERE / "parallel", at=1), "forked")
    assert server.bodies == requests_in(HERE / "forked")[1:]


def test_a_chat_replays_and_continues(server, cli, tmp_path):
    agent = ["--agent", HERE / "programs.py"]
    answers = "399 rupees.\n799 rupees.\nYou are welcome.\n"
    assert cli("replay", HERE / "chat", *agent).stdout == answers
    server.script("Bye.")
    folder = shutil.copytree(HERE / "chat", tmp_path / "chat")
    assert cli("chat", *agent, "--continue", folder, input="Bye.\n").stdout == "Bye.\n"
    assert requests_in(folder) == requests_in(HERE / "chat_continued")
    assert cli("replay", folder, *agent).stdout == f"{answers}Bye.\n"


def test_the_proxy_replays_what_it_recorded(launch):
    _, url = launch("proxy", "--replay", HERE / "proxy")
    responses = [file.read_bytes() for file in sorted(HERE.glob("proxy/*.response.*"))]
    with httpx.Client(base_url=url, trust_env=False) as client:
        assert client.get("/api/version").json() == {"version": "0.24.0"}
        served = [
            client.post("/v1/chat/completions", content=request)
            for request in requests_in(HERE / "proxy")
        ]
    assert [response.status_code for response in served] == [200, 200]
    assert [response.content for response in served] == responses


def test_an_evaluation_opens_whole():
    opened = to_jsonable_python(load_evaluation(HERE / "evaluation"))
    assert_contains(opened, read("evaluation/evaluation.json"))
    assert_contains(opened, read("expected_evaluation.json"))


def test_an_evaluation_serves_as_a_baseline(server):
    server.script(call("get_price", item="hat"), "399 rupees.")
    server.script(call("get_price", item="hat"), "Good morning!")
    server.script(call("refund", order=7), "Refunded.", call("convert", amount=90))
    server.script(call("get_price", item="shoes"), "799 rupees.")
    comparison = programs.evaluation(baseline=HERE / "evaluation").models[0].comparison
    assert (comparison.cases, comparison.fixed, comparison.broken) == (5, ["shoes"], ["greeting"])


def test_an_evaluation_replays_every_case(server, tmp_path):
    folder = shutil.copytree(HERE / "evaluation", tmp_path / "evaluation")
    today = to_jsonable_python(programs.evaluation(record=folder))
    pinned = read("expected_evaluation.json")
    for trial in pinned["models"][0]["trials"]:
        trial["replayed"] = True
    assert_contains(today, pinned)
    assert server.bodies == []
