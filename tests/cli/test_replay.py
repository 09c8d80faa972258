import json
import runpy
from pathlib import Path

import pytest

from ollama_agent import Deny, Paused
from ollama_agent.testing import call, scripted

BANK = """
from pathlib import Path
from ollama_agent import Agent, Defer, tool

def balance() -> str:
    "Balance."
    return Path("balance").read_text()

@tool(writes=True)
def pay(amount: int) -> str:
    "Pay."
    Path(f"paid {amount}").touch()
    return "paid"

agent = Agent("m", [balance, pay], approve=lambda call: Defer())
"""


@pytest.fixture
def record(tmp_path, monkeypatch):
    """Records a run with two writes, and resumes it once for each decision."""
    monkeypatch.chdir(tmp_path)
    Path("bank.py").write_text(BANK)
    Path("balance").write_text("10")

    def recording(*decisions, resume_in="f"):
        agent = runpy.run_path("bank.py")["agent"]
        calls = [call("balance"), call("pay", amount=1), call("pay", amount=2)]
        with scripted(lambda request: calls if len(request["messages"]) == 1 else "Done"):
            with pytest.raises(Paused) as first:
                agent.run("go", record="f")
            paused = first.value
            for decision in decisions:
                try:
                    agent.resume(paused.state, {paused.calls[0].id: decision}, record=resume_in)
                except Paused as again:
                    paused = again
        for file in tmp_path.glob("paid *"):
            file.unlink()

    return recording


def paid():
    return sorted(file.name for file in Path().glob("paid *"))


@pytest.mark.parametrize("flags", [[], ["--run-reads"]])
def test_pauses_replay_with_their_recorded_decisions(record, cli, flags):
    record(True, Deny("Too much."))
    done = cli("replay", "f", "--agent", "bank.py", *flags)
    assert (done.exit_code, done.stdout, done.stderr.count("Paused")) == (0, "Done\n", 2)
    assert ("Too much." in done.stderr, paid()) == (True, [])
    result = json.loads(cli("replay", "f", "--agent", "bank.py", "--json").stdout)
    assert [each["status"] for each in result["calls"]] == ["ok", "ok", "denied"]


def test_run_reads_notices_a_changed_read(record, cli):
    record(True, True)
    Path("balance").write_text("99")
    assert cli("replay", "f", "--agent", "bank.py").exit_code == 0
    done = cli("replay", "f", "--agent", "bank.py", "--run-reads")
    assert (done.exit_code, '+ "99"' in done.stderr, paid()) == (1, True, [])


def test_a_recorded_approval_does_not_let_a_real_write_run(record, cli):
    record(True, True)
    assert (cli("replay", "f", "--agent", "bank.py", "--run-tools").exit_code, paid()) == (1, [])
    allowed = cli("replay", "f", "--agent", "bank.py", "--run-tools", "--allow", "pay")
    assert (allowed.stdout, paid()) == ("Done\n", ["paid 1", "paid 2"])


def test_a_fixture_that_ends_in_a_pause(record, cli):
    record(True)
    done = cli("replay", "f", "--agent", "bank.py")
    assert (done.exit_code, done.stdout) == (0, "")
    shown = json.loads(cli("show", "f", "--json").stdout)
    calls = [(each["status"], each["paused"]) for each in shown["steps"][0]["calls"]]
    assert (shown["paused"], calls) == (True, [("ok", False), ("ok", True), ("pending", True)])
    text = cli("show", "f").stdout
    assert ("resumed later" in text, "The run is paused" in text) == (True, True)


def test_a_fixture_that_begins_at_a_pause(record, cli):
    record(True, Deny("Too much."), resume_in="later")
    assert "begins at a pause" in cli("replay", "later", "--agent", "bank.py").stderr
    assert "Too much." in cli("show", "later").stdout


def test_a_tool_that_does_not_run_needs_no_context(record, cli):
    record(True, True)
    with_user = BANK.replace("amount: int", "amount: int, user: Context[str]")
    Path("bank.py").write_text(f"from ollama_agent import Context\n{with_user}")
    assert cli("replay", "f", "--agent", "bank.py").stdout == "Done\n"
    assert "needs a context" in cli("replay", "f", "--agent", "bank.py", "--run-tools").stderr
