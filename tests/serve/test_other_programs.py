"""Real clients before our proxy, and our client behind a real nginx."""

import json
import re
import subprocess
import threading
from pathlib import Path

import pytest

from ollama_agent import Agent, OllamaError
from ollama_agent.events import Text
from tests.support.endpoints import completion, serve_all_endpoints
from tests.support.fake import FakeOllama, Raw, Say, free_port, text_line
from tests.support.network import nginx

pytestmark = pytest.mark.system

ROOT = Path(__file__).parents[2]
THROUGH_V1 = ["openai", "openai-stream", "pydantic-ai", "pydantic-ai-stream"]


def ask(client, url, prompt):
    if client == "curl":
        payload = {"model": "m", "messages": [{"role": "user", "content": prompt}], "stream": False}
        command = [
            "curl",
            "-sS",
            "--noproxy",
            "*",
            "--fail-with-body",
            "-d",
            json.dumps(payload),
            f"{url}/api/chat",
        ]
    else:
        peers = "openai" if client in THROUGH_V1 else "langchain"
        python = ROOT / ".cache/peers" / peers / "bin/python"
        command = [python, "-m", "tests.support.peer_clients", client, url, "m", prompt]
    return subprocess.run(command, capture_output=True, text=True, cwd=ROOT)


@pytest.mark.parametrize("client", ["ollama", "langchain", "curl", *THROUGH_V1])
def test_a_real_client_records_and_replays_through_the_proxy(server, launch, tmp_path, cli, client):
    if client in THROUGH_V1:
        stream = client.endswith("stream")
        calls = completion(stream, search_books={"query": "goblet"}, roll_dice={})
        serve_all_endpoints(server).script(calls, completion(stream, "The Last Goblet"))
    else:
        calls = Say(calls=[("search_books", {"query": "goblet"}), ("roll_dice", {})])
        server.script(*[calls] * (client != "curl"), "The Last Goblet")
    recording, url = launch("proxy", "--record", tmp_path, "--host", server.url)
    live = ask(client, url, "Pick one.")
    assert "The Last Goblet" in live.stdout, live.stderr
    recording.terminate()
    recording.wait(20)
    server.stop()

    _, url = launch("proxy", "--replay", tmp_path)
    assert ask(client, url, "Pick one.").stdout == live.stdout
    miss = ask(client, url, "Pick two.")
    assert (miss.returncode != 0, "Pick one." in miss.stdout + miss.stderr) == (True, True)
    assert cli("replay", tmp_path).stdout == "The Last Goblet\n"


@pytest.fixture
def balancer(server, tmp_path):
    """nginx with the configuration from the docs, before two servers."""
    second, port = FakeOllama(), free_port()
    site = re.search(r"```nginx\n(upstream.*?)```", (ROOT / "docs/service.md").read_text(), re.S)[1]
    for documented, real in [("gpu1:11434", server), ("gpu2:11434", second)]:
        site = site.replace(documented, real.url.removeprefix("http://"))
    site = site.replace("listen 8080", f"listen 127.0.0.1:{port}")
    with nginx(tmp_path, site, port):
        yield f"http://127.0.0.1:{port}/ollama", [server, second]
    second.stop()


def test_behind_nginx_with_two_upstreams(balancer):
    url, servers = balancer
    seen = threading.Semaphore(0)
    parts = [
        text_line("One"),
        lambda _: seen.acquire(timeout=20) or 1 / 0,
        text_line("Two", done=True),
    ]
    for upstream in servers:
        upstream.respond = lambda request: Raw(parts)
    agent = Agent("m", host=url, headers={"Authorization": "Bearer change-me"})
    for _ in range(4):
        with agent.stream("go") as events:
            for event in events:
                if event == Text("One"):
                    seen.release()
        assert events.result.text == "OneTwo"
    assert [len(upstream.requests) for upstream in servers] == [2, 2]
    assert not any(
        "authorization" in headers for upstream in servers for headers in upstream.headers
    )
    with pytest.raises(OllamaError, match="401"):
        Agent("m", host=url).run("go")
