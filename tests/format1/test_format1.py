"""What release 0.1.0 recorded still opens, and replays with the programs that made it."""

import json
import shutil
from pathlib import Path

import pytest
from pydantic_core import to_jsonable_python

from ollama_agent import AgentError, FixtureError, ReplayMismatch
from tests.format1 import programs

HERE = Path(__file__).parent
EXPECTED = json.loads((HERE / "expected.json").read_text())
CHANGED = ("declined", "unreadable", "required")
"""Their requests have changed, as the changelog says: a retry, and a parameter with no type."""
FIXTURES = sorted(manifest.parent.name for manifest in HERE.glob("*/manifest.json"))


@pytest.mark.parametrize("name", sorted(EXPECTED.keys() - CHANGED))
def test_a_program_gets_what_it_got_when_it_recorded(name):
    try:
        result, error = getattr(programs, name)(replay=HERE / name), None
    except AgentError as raised:
        if not EXPECTED[name].get("error"):
            raise
        result, error = raised.result, type(raised).__name__
    if not isinstance(result, dict):
        calls = [[call.name, call.arguments, call.status, call.output] for call in result.calls]
        output = to_jsonable_python(result.output)
        result = {"error": error, "text": result.text, "calls": calls, "output": output}
    assert result == EXPECTED[name]


@pytest.mark.parametrize("name", CHANGED)
def test_a_request_that_an_upgrade_has_changed_names_the_upgrade(name):
    with pytest.raises(ReplayMismatch, match="the upgrade is the likely cause"):
        getattr(programs, name)(replay=HERE / name)


@pytest.mark.parametrize("name", FIXTURES)
def test_every_byte_is_shown(name, cli):
    shown = cli("show", HERE / name, "--raw").stdout_bytes
    assert all(file.read_bytes() in shown for file in (HERE / name).glob("0*"))
    steps = json.loads(cli("show", HERE / name, "--json").stdout)["steps"]
    assert len(steps) == len(list((HERE / name).glob("*.request.json")))


def test_a_killed_run_resumes_without_repeating_its_write(server, monkeypatch):
    monkeypatch.setenv("OLLAMA_HOST", server.url)
    with pytest.raises(FixtureError, match="incomplete"):
        programs.killed(replay=HERE / "killed")
    server.script("Done.")
    assert [call.status for call in programs.killed(fork=HERE / "killed").calls] == [
        "ok",
        "unknown",
    ]


def test_a_chat_replays_and_continues(server, cli, tmp_path):
    agent = ["--agent", HERE / "programs.py", "--host", server.url]
    assert cli("replay", HERE / "chat", *agent).stdout == "399 rupees.\nYou are welcome.\n"
    server.script("Bye.")
    shutil.copytree(HERE / "chat", tmp_path / "chat")
    assert cli("chat", *agent, "--continue", tmp_path / "chat", input="Bye.\n").stdout == "Bye.\n"
    sent = [message["content"] for message in server.requests[0]["messages"]]
    assert sent[2:] == ["399 rupees", "399 rupees.", "Thanks.", "You are welcome.", "Bye."]


def test_the_proxy_replays_what_it_recorded(launch, monkeypatch):
    _, url = launch("proxy", "--replay", HERE / "proxy")
    monkeypatch.setenv("OLLAMA_HOST", url)
    assert programs.ask().text == "399."


def test_a_mismatch_names_the_upgrade_only_where_it_can_be_the_cause():
    with pytest.raises(ReplayMismatch, match="upgrade is the likely cause"):
        programs.denied(replay=HERE / "denied", run_tools=True)
    with pytest.raises(ReplayMismatch) as caught:
        programs.shop(system="New.").run("Help me.", replay=HERE / "recovered")
    assert "upgrade" not in str(caught.value)


def test_a_write_that_has_become_a_read_is_a_mismatch():
    agent = programs.shop()
    agent = agent.replace(tools=[*agent.tools[:-1], programs.refund.function])
    with pytest.raises(ReplayMismatch, match="refund was a write"):
        agent.run("Refund order 7.", replay=HERE / "denied")
