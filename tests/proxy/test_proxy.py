import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from ollama_agent import Agent, Client, OllamaError, examples
from ollama_agent.recording.store import load
from tests.support.fake import Raw, Say, call, capture, text_line, until_hang_up
from tests.support.helpers import plus


def chat(text, **fields):
    return {"model": "m", "messages": [{"role": "user", "content": text}], **fields}


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_recording_passes_bytes_on_as_they_come(server, launch, tmp_path, sent):
    seen, body = threading.Event(), b'{"model": "m",  "messages": []}'
    parts = [text_line("One"), text_line("Two", done=True)]
    server.script(Raw([parts[0], lambda _: seen.wait(20) or 1 / 0, parts[1]]), capture("model_404"))
    process, url = launch("proxy", "--record", tmp_path, "--host", server.url)
    with httpx.stream(
        "POST", f"{url}/api/chat", content=body, headers={"authorization": "hunter2"}
    ) as response:
        assert [(data, seen.set())[0] for data in response.iter_raw()] == parts
    assert httpx.post(f"{url}/api/chat", json=chat("x")).status_code == 404
    assert httpx.get(f"{url}/api/tags").json() == {"models": []}
    assert "/home/" in httpx.post(f"{url}/api/show", json={"model": "m"}).text
    process.send_signal(sent)
    process.wait(20)

    fixture = load(tmp_path)
    assert fixture.outcome == ("incomplete" if sent == signal.SIGKILL else "ok")
    assert (fixture.step(1).request_body, fixture.step(1).response_body) == (body, b"".join(parts))
    assert (fixture.step(2).entry.status, server.headers[0]["authorization"]) == (404, "hunter2")
    assert not any(
        secret in file.read_text()
        for file in tmp_path.iterdir()
        for secret in ("hunter2", "/home/")
    )


def test_a_client_that_leaves_ends_the_upstream_request(server, launch, tmp_path):
    server.script(Raw([text_line("One"), until_hang_up(server)]))
    _, url = launch("proxy", "--record", tmp_path, "--host", server.url)
    with Client(url).stream(chat("x")) as chunks:
        next(chunks)
    assert server.hung_up.wait(20)


def test_upstream_failures_reach_the_client(server, launch, tmp_path):
    server.script(Raw([text_line("One")], drop=True))
    _, url = launch("proxy", "--record", tmp_path, "--host", server.url)
    with pytest.raises(OllamaError, match="broke off"):
        Client(url).chat(chat("x"))
    server.stop()
    with pytest.raises(OllamaError, match="502: Cannot reach Ollama"):
        Client(url).chat(chat("x"))


def test_replay_serves_concurrent_conversations_and_the_look_ups_before_them(
    server, launch, tmp_path
):
    def converse(url, numbers):
        agent = Agent("m", [plus], host=url)
        with ThreadPoolExecutor(8) as pool:
            return sorted(result.text for result in pool.map(agent.run, numbers))

    def respond(request):
        last = request["messages"][-1]
        return (
            call("plus", x=last["content"], y=1) if last["role"] == "user" else Say(last["content"])
        )

    server.respond, server.faults = respond, {"garbled"}
    recording, url = launch("proxy", "--record", tmp_path, "--host", server.url)
    live = converse(url, "12345678")
    recording.terminate()
    recording.wait(20)
    server.stop()
    _, url = launch("proxy", "--replay", tmp_path)
    assert converse(url, "87654321") == converse(url, "12345678") == live == list("23456789")
    assert len(load(tmp_path).steps) == 16


def test_replay_is_an_offline_ollama(launch):
    exchange = load(examples.FIXTURES / "summary").step(1)
    _, url = launch("proxy", "--replay", examples.FIXTURES / "summary")
    with httpx.Client(base_url=url) as client:
        assert (client.get("/").text, client.get("/api/version").json()) == (
            "Ollama is running",
            {"version": "0.24.0"},
        )
        assert client.get("/api/tags").json()["models"][0]["name"] == "smollm2-tools:latest"
        assert [
            client.post("/api/show", json={"model": m}).status_code for m in ("smollm2-tools", "x")
        ] == [200, 404]
        assert client.post("/api/chat", json=exchange.request()).content == exchange.response_body
        whole = client.post("/api/chat", json=exchange.request() | {"stream": False}).json()
        assert whole["message"]["content"] == exchange.reply.text
        miss = client.post("/api/chat", json=exchange.request() | {"model": "other"})
        assert (miss.status_code, '  + "other"' in miss.json()["error"]) == (400, True)
        assert client.post("/api/chat", content=b"{").status_code == 400
        places = [
            {"host": "evil.example"},
            {"origin": "https://evil.example"},
            {"origin": "http://localhost.evil.example"},
        ]
        assert [client.get("/", headers=headers).status_code for headers in places] == [403] * 3
        assert client.get("/", headers={"origin": "http://localhost:3000"}).headers[
            "access-control-allow-origin"
        ]
