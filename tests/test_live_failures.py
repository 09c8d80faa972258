"""What goes wrong in daily use, against a real Ollama: `make test-live`."""

import os
import signal
import subprocess

import pytest

from ollama_agent import Agent, OllamaError, tool
from ollama_agent.events import Text
from tests.support.helpers import statuses

pytestmark = pytest.mark.live

AGENT = Agent("smollm2-tools", options={"temperature": 0})


@pytest.fixture
def kill_runners():
    """Kills only the model runners of the server that scripts/private_ollama.py started."""
    if not (server := os.environ.get("PRIVATE_OLLAMA_PID")):
        pytest.skip("kills a process, so it runs only under scripts/private_ollama.py")

    def kill():
        table = subprocess.check_output(["ps", "-A", "-o", "pid=", "-o", "ppid="], text=True)
        runners = [pid for pid, parent in map(str.split, table.splitlines()) if parent == server]
        assert runners
        for pid in runners:
            os.kill(int(pid), signal.SIGKILL)

    return kill


def test_a_killed_runner_is_a_named_error_and_the_next_run_works(kill_runners):
    with AGENT.stream("Tell me a long story.") as events:
        first = next(event for event in events if isinstance(event, Text))
        kill_runners()
        with pytest.raises(OllamaError, match="runner failed") as caught:
            events.finish()
    assert caught.value.result.text.startswith(first.text)
    assert "Paris" in AGENT.run("What is the capital of France? Answer in one word.").text


def test_a_denied_write_runs_once_when_it_is_asked_for_again():
    restarted = []

    @tool(writes=True)
    def restart_service(name: str) -> str:
        """Restart a service."""
        restarted.append(name)
        return f"{name} restarted"

    agent, request = AGENT.replace(tools=[restart_service]), "Restart the nginx service."
    denied = agent.run(request, approve=lambda call: False)
    assert (set(statuses(denied)), restarted) == ({"denied"}, [])
    again = agent.run(request, history=denied.messages, approve=lambda call: True)
    assert (statuses(again)[:1], restarted) == (["ok"], ["nginx"]), again.messages
