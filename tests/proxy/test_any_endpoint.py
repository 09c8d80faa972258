import json
import signal

import httpx
import pytest

from ollama_agent.proxy.lookups import to_store
from ollama_agent.recording.store import load
from tests.support.endpoints import (
    RECORDINGS,
    as_reply,
    delta,
    events,
    recorded,
    serve_all_endpoints,
    write_fixture,
)
from tests.support.fake import Raw

COMPLETIONS = "/v1/chat/completions"
HELLO = events(delta(content="Hello"), delta("stop"))


def ask(text, **fields):
    return {"model": "m", "messages": [{"role": "user", "content": text}], "stream": True, **fields}


@pytest.fixture
def record(server, launch, tmp_path):
    serve_all_endpoints(server)
    return lambda: launch("proxy", "--record", tmp_path / "f", "--host", server.url)


def stop(process, sent=signal.SIGTERM):
    process.send_signal(sent)
    process.wait(20)
    return process.stderr.read()


def test_every_endpoint_is_recorded_and_replayed_byte_for_byte(server, record, launch, tmp_path):
    real = [each for folder in sorted(RECORDINGS.iterdir()) for each in recorded(folder.name)]
    real = list({(each.entry.path, each.request_body): each for each in real}.values())
    server.script(*map(as_reply, real))

    def answers(url, exchanges):
        with httpx.Client(base_url=url, headers={"x-api-key": "hunter2"}) as client:
            for each in exchanges:
                query = {} if each.is_chat else {"key": "hunter2"}
                got = client.post(each.entry.path, content=each.request_body, params=query)
                assert (got.status_code, got.content) == (each.entry.status, each.response_body)
                is_events = got.headers["content-type"].startswith("text/event-stream")
                assert is_events == got.content.startswith((b"data:", b"event:"))

    process, url = record()
    answers(url, real)
    said = stop(process)
    assert f"Recorded {len(real)} exchanges" in said and "2 of them got an error" in said
    assert server.bodies == [each.request_body for each in real]
    assert not any(b"hunter2" in file.read_bytes() for file in (tmp_path / "f").iterdir())
    server.stop()
    answers(launch("proxy", "--replay", tmp_path / "f")[1], real[::-1] * 2)


def test_a_form_replays_whatever_its_boundary(server, record, launch, tmp_path, cli):
    def transcribe(url, audio):
        form = {"data": {"model": "m", "response_format": "text"}, "files": {"file": audio}}
        return httpx.post(f"{url}/v1/audio/transcriptions", **form)

    server.script(Raw([b"Good morning"]))
    process, url = record()
    transcribe(url, b"\xff\r\n\r\n--\x00")
    stop(process)
    _, url = launch("proxy", "--replay", tmp_path / "f")
    assert transcribe(url, b"\xff\r\n\r\n--\x00").text == "Good morning"
    assert transcribe(url, b"\xfe\r\n\r\n--\x00").status_code == 400
    assert cli("replay", tmp_path / "f").stdout == "Good morning\n"


def test_what_is_not_recorded_is_reported(server, record, tmp_path):
    server.script(Raw([b'{"error": "bad"}'], 400))
    process, url = record()
    for _ in range(2):
        httpx.post(f"{url}/api/pull?key=hunter2", json={"model": "m"})
    assert httpx.post(url + COMPLETIONS, content=b"{").status_code == 400
    said = stop(process)
    assert said.count("not recorded: POST /api/pull\n") == 1
    assert f"2 x POST /api/pull, 1 x POST {COMPLETIONS} (its body cannot be read)." in said
    assert "Recorded no exchange" in said and "hunter2" not in said


@pytest.mark.parametrize("sent", [signal.SIGHUP, signal.SIGKILL])
def test_a_recording_over_an_earlier_one_outlives_the_next_start(server, record, tmp_path, sent):
    write_fixture(tmp_path / "f", (COMPLETIONS, ask("old"), HELLO))
    server.script(Raw([HELLO]))
    process, url = record()
    httpx.post(url + COMPLETIONS, json=ask("new"))
    stop(process, sent)
    process, url = record()
    httpx.get(f"{url}/api/version")
    assert "is untouched" in stop(process)
    kept = "f" if sent == signal.SIGHUP else "f.unfinished-1"
    assert load(tmp_path / kept).step(1).payload() == ask("new")


def test_recording_the_same_again_says_that_nothing_changed(server, record, tmp_path):
    write_fixture(tmp_path / "f", (COMPLETIONS, ask("hi"), HELLO))
    server.script(Raw([events(delta(content="Hel"), delta("stop", content="lo"))]))
    process, url = record()
    httpx.post(url + COMPLETIONS, json=ask("hi"))
    assert "its files are untouched" in stop(process)
    assert load(tmp_path / "f").step(1).response_body == HELLO


def test_a_stream_that_broke_off_breaks_off_on_replay(server, record, launch, tmp_path):
    def read(url):
        with httpx.stream("POST", url + COMPLETIONS, json=ask("hi")) as response:
            parts = response.iter_raw()
            assert next(parts) == first
            with pytest.raises(httpx.RemoteProtocolError):
                next(parts)

    server.script(Raw([first := events(delta(content="Hel"))], drop=True))
    process, url = record()
    read(url)
    stop(process)
    read(launch("proxy", "--replay", tmp_path / "f")[1])


def test_a_miss_is_explained_in_the_shape_of_the_api(launch, tmp_path):
    write_fixture(tmp_path, (COMPLETIONS, ask("one"), HELLO))
    _, url = launch("proxy", "--replay", tmp_path)
    for path, payload, cause in [
        (COMPLETIONS, ask("two"), '- "one"'),
        (COMPLETIONS, ask("one", stream=False), "stream"),
        ("/v1/messages", ask("one"), f"no request to /v1/messages, only to {COMPLETIONS}"),
    ]:
        miss = httpx.post(url + path, json=payload)
        assert miss.status_code == 400 and cause in miss.json()["error"]["message"]
    assert "no request to /api/chat" in httpx.post(f"{url}/api/chat", json=ask("one")).text


@pytest.mark.parametrize("name", ["completions", "responses", "messages"])
def test_call_ids_may_differ(launch, name):
    exchange = recorded(name)[1]
    _, url = launch("proxy", "--replay", RECORDINGS / name)
    body = exchange.request_body.replace(b'"c1"', b'"fresh"')
    assert body != exchange.request_body
    assert httpx.post(url + exchange.entry.path, content=body).content == exchange.response_body


def test_models_are_listed_as_recorded_or_else_from_the_requests(record, launch, tmp_path):
    process, url = record()
    listed = httpx.get(f"{url}/v1/models").json()
    stop(process)
    assert httpx.get(launch("proxy", "--replay", tmp_path / "f")[1] + "/v1/models").json() == listed

    write_fixture(tmp_path / "g", (COMPLETIONS, ask("hi", model="me/m"), HELLO))
    _, url = launch("proxy", "--replay", tmp_path / "g")
    assert [each["id"] for each in httpx.get(f"{url}/v1/models").json()["data"]] == ["me/m:latest"]
    assert httpx.get(f"{url}/v1/models/me/m").json()["id"] == "me/m"
    assert "not found" in httpx.get(f"{url}/v1/models/other").json()["error"]["message"]


def test_a_list_of_models_is_stored_without_paths():
    listed = {"models": [{"name": "m", "details": {"parent_model": "/home/x", "family": "llama"}}]}
    stored = to_store("/api/tags", None, json.dumps(listed).encode())
    assert stored.response == {"models": [{"name": "m", "details": {"family": "llama"}}]}
