import json
import re
import shutil

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ollama_agent import Agent, Client, FixtureError, Player, ReplayMismatch
from ollama_agent.diffing.jsondiff import Differ
from ollama_agent.formats import endpoints
from ollama_agent.recording.store import load
from ollama_agent.testing import load_fixture
from tests.support.endpoints import RECORDINGS, delta, events, recorded, write_fixture
from tests.support.fake import text_line
from tests.support.helpers import JSON

COMPLETIONS = "/v1/chat/completions"
CONVERSATIONS = [
    f"{api}{form}" for api in ("completions", "responses", "messages") for form in ("", "_stream")
]
HI = {"model": "m", "messages": [{"role": "user", "content": "hi"}]}
HELLO = b'{"choices": [{"message": {"content": "Hello"}, "finish_reason": "stop"}]}'


@pytest.mark.parametrize("name", CONVERSATIONS)
def test_a_conversation_is_the_same_through_every_api(cli, name):
    same = cli("diff", RECORDINGS / "chat", RECORDINGS / name)
    assert same.exit_code == 0, same.output
    assert cli("diff", "--exact", RECORDINGS / "chat", RECORDINGS / name).exit_code == 1
    shown = cli("show", RECORDINGS / name).stdout
    assert (
        re.search(r"call +get_price\(item=.shoes.\)\n +result +799 rupees\n", shown)
        and "error" not in shown
    )
    raw = cli("show", RECORDINGS / name, "--raw").stdout_bytes
    assert all(each.response_body in raw for each in recorded(name))


def test_a_stream_that_reports_no_usage_is_no_difference(cli, tmp_path):
    counted = json.dumps(json.loads(HELLO) | {"model": "m", "usage": {"prompt_tokens": 9}})
    write_fixture(tmp_path / "a", (COMPLETIONS, HI, counted.encode()))
    streamed = events(delta("stop", content="Hello"))
    write_fixture(tmp_path / "b", (COMPLETIONS, HI | {"stream": True}, streamed))
    for pair in (["a", "b"], ["a/001.response.json", "b/001.response.sse"]):
        assert cli("diff", *(tmp_path / name for name in pair)).exit_code == 0


def test_the_other_endpoints_show_only_real_errors(cli):
    steps = json.loads(cli("show", RECORDINGS / "others", "--json").stdout)["steps"]
    assert [bool(step["error"]) for step in steps] == [False] * 6 + [True] * 2
    assert all("model 'absent' not found" in step["error"] for step in steps[6:])
    assert [step["text"] for step in steps[:2]] == [step["text"] for step in steps[2:4]] != ["", ""]
    # One came as numbers, and the other as base64.
    assert steps[4]["text"] == steps[5]["text"]
    assert steps[4]["text"].startswith("2 embeddings of 4 dimensions")


@pytest.mark.parametrize(
    ("path", "field", "response"),
    [
        ("/api/embeddings", "prompt", '{"embedding": [0.5, %d]}'),
        ("/v1/images/generations", "prompt", '{"data": [{"b64_json": "AAA%d"}]}'),
        ("/api/generate", "prompt", '{"image": "AAA%d", "done": true}'),
    ],
)
def test_vectors_and_images_are_compared(cli, tmp_path, path, field, response):
    for number in (1, 2):
        exchange = path, {"model": "m", field: "a hat"}, (response % number).encode()
        write_fixture(tmp_path / str(number), exchange)
    assert cli("replay", tmp_path / "1").exit_code == 0
    assert cli("diff", tmp_path / "1", tmp_path / "2").exit_code == 1


@pytest.mark.parametrize("name", [*CONVERSATIONS, "chat"])
def test_bare_files_saved_on_windows_read_the_same(tmp_path, name):
    for file in (RECORDINGS / name).glob("0*"):
        (tmp_path / file.name).write_bytes(
            b"\xef\xbb\xbf" + file.read_bytes().rstrip().replace(b"\n", b"\r\n")
        )
    for copy, original in zip(load(tmp_path).steps, recorded(name), strict=True):
        assert copy.request() == original.request()
        assert copy.reply.merged()["message"] == original.reply.merged()["message"]


def test_a_response_that_was_cut_since_is_refused(tmp_path):
    shutil.copytree(RECORDINGS / "completions_stream", tmp_path / "f")
    file = tmp_path / "f/002.response.sse"
    file.write_bytes(file.read_bytes()[:400])
    with pytest.raises(FixtureError, match=r"002\.response\.sse is not a complete"):
        load(tmp_path / "f")


def test_a_request_is_converted_as_ollama_does():
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    payload = {
        "messages": [{"role": "user", "content": [{"type": "text", "text": "Look."}, picture]}],
        "response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "object"}}},
        **{"reasoning_effort": "none", "stop": "END", "seed": 0, "top_p": None, "n": 2},
        "options": {"num_ctx": 9},
    }
    assert endpoints.as_chat_request(COMPLETIONS, payload) == {
        "messages": [{"role": "user", "content": "Look.", "images": ["AAAA"]}],
        **{"format": {"type": "object"}, "think": False, "stream": False},
        "options": {"seed": 0, "stop": ["END"]},
    }
    assert endpoints.ignored_fields(COMPLETIONS, payload).keys() == {"n", "options"}


@given(st.text(), st.dictionaries(st.text(), st.text(), max_size=2), st.integers(1, 9))
def test_a_stream_may_divide_text_and_arguments_anywhere(text, arguments, size):
    def pieces(whole):
        return [whole[at : at + size] for at in range(0, len(whole), size)]

    chunks = [delta(content=piece) for piece in pieces(text)]
    for name in "ab":  # Both at index 0, as older servers send them.
        parts = [{"name": name}, *({"arguments": p} for p in pieces(json.dumps(arguments)))]
        chunks += [delta(tool_calls=[{"index": 0, "function": part}]) for part in parts]
    body = b": keep-alive\n\n" + events(*chunks, delta("tool_calls")) + b"data: [DONE]\n\n"
    reply = endpoints.read_reply(COMPLETIONS, body, streamed=True)
    assert (reply.text, reply.is_complete, reply.body) == (text, True, body)
    assert [(c["function"]["name"], c["function"]["arguments"]) for c in reply.calls] == [
        ("a", arguments),
        ("b", arguments),
    ]


@pytest.mark.parametrize("name", [name for name in CONVERSATIONS if "stream" in name])
def test_a_stream_that_ends_early_is_never_complete(name):
    exchange = recorded(name)[1]
    body, path = exchange.response_body, exchange.entry.path
    end = re.search(rb'"finish_reason":"|response\.completed|"stop_reason"', body).start()
    for cut in range(0, end, 61):
        reply = endpoints.read_reply(path, body[:cut])
        assert reply.fault() and exchange.reply.text.startswith(reply.text)
    failed = body[: body.rindex(b"\n\n", 0, end) + 2] + events({"error": {"message": "No memory"}})
    assert "No memory" in str(endpoints.read_reply(path, failed).fault())


KEYS = st.sampled_from(
    re.findall(r"\w+", "messages input prompt tools choices content output data response error")
)


@given(st.sampled_from(endpoints.PATHS), st.dictionaries(KEYS, JSON, max_size=3), st.binary())
def test_no_body_makes_reading_raise(path, value, noise):
    assert isinstance(endpoints.as_chat_request(path, value), dict)
    for body in (json.dumps(value).encode(), events(value, value), noise):
        assert endpoints.read_reply(path, body).body == body
        assert endpoints.guess_path(value, body) in endpoints.PATHS


def test_a_request_that_only_replay_tells_apart_is_recorded_again(tmp_path):
    write_fixture(tmp_path, (COMPLETIONS, HI, HELLO))
    write_fixture(tmp_path, (COMPLETIONS, HI | {"tool_choice": "auto"}, HELLO))
    assert "tool_choice" in load(tmp_path).step(1).payload()


def test_our_clients_get_only_chats(tmp_path):
    payload = HI | {"stream": False}
    write_fixture(tmp_path / "v1", (COMPLETIONS, payload, HELLO))
    with pytest.raises(ReplayMismatch, match="no request to /api/chat"):
        Client().chat(payload, replay=tmp_path / "v1")
    with pytest.raises(ReplayMismatch, match="no request to /api/chat"):
        Agent("m").run("hi", replay=tmp_path / "v1")

    chat = "/api/chat", payload, text_line("Ours", done=True)
    write_fixture(tmp_path / "both", (COMPLETIONS, payload, HELLO), chat)
    assert Client().chat(payload, replay=tmp_path / "both")["message"]["content"] == "Ours"


@pytest.mark.parametrize(
    "command",
    [["fork", "--at", "1"], ["rerun"], ["chat", "--continue"], ["replay", "--agent", "shop"]],
)
def test_commands_that_need_a_chat_say_so(cli, server, tmp_path, monkeypatch, command):
    monkeypatch.setenv("OLLAMA_HOST", server.url)
    shutil.copytree(RECORDINGS / "completions", tmp_path / "f")
    result = cli(*command, tmp_path / "f", input="")
    assert result.exit_code == 2 and f"holds only requests to {COMPLETIONS}" in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["f"]


def test_commands_pass_over_the_embeddings_around_a_chat(cli, server, tmp_path):
    embed = "/api/embed", {"model": "e", "input": "hi"}, b'{"embeddings": [[1]]}'
    chat = "/api/chat", HI, text_line("Hello", done=True)
    folder = write_fixture(tmp_path / "f", embed, chat, embed)
    assert Agent("m", host=server.url).run("hi", fork=folder).text == "Hello"
    server.script("Hello", "Again")
    assert "Skipping 2 steps" in cli("rerun", folder, "--host", server.url).stderr
    cli("chat", "--continue", folder, "--host", server.url, input="more\n")
    last = server.requests[-1]
    assert (last["model"], [m["content"] for m in last["messages"]]) == (
        "m",
        ["hi", "Hello", "more"],
    )
    assert [each.is_chat for each in load(folder).steps] == [False, True, False, True]


def test_load_fixture_answers_every_endpoint(httpx_mock):
    load_fixture(httpx_mock, RECORDINGS / "others")
    for each in recorded("others")[::-1]:
        got = httpx.post(f"http://ollama.test{each.entry.path}?beta=1", content=each.request_body)
        assert (got.status_code, got.content) == (each.entry.status, each.response_body)


def test_replay_compares_few_requests_in_any_order(tmp_path, monkeypatch):
    def request(number, user):
        return HI | {"seed": number, "user": user}

    write_fixture(tmp_path, *((COMPLETIONS, request(n, "then"), HELLO) for n in range(50)))
    player, compared, changes = Player(tmp_path, ignore="user"), [], Differ.changes

    def counting(self, old, new, *rest):
        compared.extend([old] if isinstance(old, dict) else [])
        return changes(self, old, new, *rest)

    monkeypatch.setattr(Differ, "changes", counting)
    for number in [*reversed(range(50)), *range(50)]:
        body = json.dumps(request(number, "now")).encode()
        assert player.take(body, "proxy", COMPLETIONS, reuse=True).number == number + 1
    assert len(compared) == 100
