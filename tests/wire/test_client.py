import asyncio
import base64
import itertools
import json

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ollama_agent import Client, ContextOverflow, DefinitionError, IncompleteReply, OllamaError
from ollama_agent.wire.host import resolve
from ollama_agent.wire.http import connect
from ollama_agent.wire.reply import Reply
from tests.support.fake import FakeOllama, Raw, Say, capture, error

PAYLOAD = {"stream": False, "model": "m", "messages": [{"role": "user", "content": "21 °C?"}]}


def test_payload_is_sent_as_it_is(httpx_mock):
    reply = {"message": {"role": "assistant", "content": "Hi"}, "done": True, "novel": 1}
    httpx_mock.add_response(url="http://127.0.0.1:11434/api/chat", json=reply)
    payload = {"zebra": [1], **PAYLOAD, "think": False, "keep_alive": "5m", "format": "json"}
    with pytest.warns(UserWarning, match="ignores the field 'zebra'"):
        assert Client("127.0.0.1").chat(payload) == reply
    body = httpx_mock.get_request().content
    assert list(json.loads(body).items()) == list(payload.items())
    assert "°".encode() in body


@pytest.mark.parametrize("stream", [True, False])
def test_sync_and_async_give_one_merged_reply(server, stream):
    server.script(*[Say("The answer", [("f", {"x": 1})], thinking="Let me see")] * 2)
    client, payload = Client(server.url), PAYLOAD | {"stream": stream}
    reply = client.chat(payload)
    assert reply == asyncio.run(client.achat(payload))
    assert (reply["message"]["content"], reply["message"]["thinking"]) == (
        "The answer",
        "Let me see",
    )
    assert reply["message"]["tool_calls"][0]["function"]["arguments"] == {"x": 1}


def test_stream_yields_chunks_and_keeps_the_bytes(server):
    sent = capture("unicode_stream")
    server.script(sent)
    with Client(server.url).stream(PAYLOAD | {"stream": True}) as chunks:
        assert list(chunks) == [json.loads(line) for line in sent.parts[0].split(b"\n") if line]
    assert chunks.result.body == sent.parts[0]


@pytest.mark.parametrize(
    ("extra", "advice"),
    [
        ({"seed": 1}, "'seed': put it inside `options`"),
        ({"options": {"max_tokens": 1}}, "'max_tokens': use the option `num_predict`"),
    ],
)
def test_ignored_settings_are_named(server, extra, advice):
    server.script("ok")
    with pytest.warns(UserWarning, match=advice):
        Client(server.url).chat(PAYLOAD | extra)


@pytest.mark.parametrize(
    ("reply", "kind", "said"),
    [
        (capture("model_404"), OllamaError, "ollama pull m"),
        (capture("no_tools"), OllamaError, "Choose a model that does"),
        (capture("no_think"), OllamaError, "Leave out `think`"),
        (capture("bad_path"), OllamaError, "404 page not found. Check that the host"),
        (capture("bad_json"), OllamaError, "Correct the request"),
        (capture("host_header"), OllamaError, "403: no reason given. The server refuses this Host"),
        (capture("cloud_disabled"), OllamaError, "Choose a local model"),
        (capture("double_slash"), OllamaError, "Redirects are not followed"),
        (capture("option_type"), OllamaError, "Correct that value in `options`"),
        (capture("format_backslash_d"), OllamaError, "runner failed"),
        (capture("parse_builtin_bad"), OllamaError, "500: invalid character"),
        (capture("parse_builtin_bad_stream"), OllamaError, "reply failed: invalid character"),
        (capture("queue_full"), OllamaError, "OLLAMA_MAX_QUEUE"),
        (capture("midstream_error"), OllamaError, "unexpected EOF"),
        (capture("overflow_truncate_false"), ContextOverflow, "exceeds the context window"),
        (capture("repeat_abort"), IncompleteReply, "ended before the model was done"),
        (capture("repeat_abort_stream"), IncompleteReply, "ended before the model was done"),
        (error(401, "unauthorized"), OllamaError, "ollama signin"),
        (error(429, "slow down"), OllamaError, "rate limit"),
        (error(499, "request canceled"), OllamaError, "cancelled while the model loaded"),
        (
            Raw([b"<html>\n<h1>502 Bad Gateway</h1>\n</html>"], 502),
            OllamaError,
            "502: 502 Bad Gateway. A gateway",
        ),
        (
            Raw([b"<html>\x1b[2JSign in\n</html>"]),
            OllamaError,
            r"not a chat reply: \u001b[2JSign in",
        ),
        (Raw([b'{"message": {"content": 5}, "done": true}']), OllamaError, "not a chat reply"),
        (Raw([b"[" * 5000]), OllamaError, "not a chat reply"),
    ],
)
@pytest.mark.parametrize("stream", [True, False])
def test_each_failure_is_one_clear_line(server, reply, kind, said, stream):
    server.script(reply)
    with pytest.raises(kind) as caught:
        Client(server.url).chat(PAYLOAD | {"stream": stream})
    assert said in str(caught.value)
    assert str(caught.value).isprintable()


def test_no_server_names_the_fix_and_hides_the_password(server):
    server.stop()
    with pytest.raises(OllamaError, match="ollama serve") as caught:
        Client(server.url.replace("//", "//me:hunter2@")).chat(PAYLOAD)
    assert "hunter2" not in str(caught.value)


def test_silence_times_out(httpx_mock):
    httpx_mock.add_exception(httpx.ReadTimeout(""))
    with pytest.raises(OllamaError, match="sent nothing for 7 s"):
        Client(timeout=7).chat(PAYLOAD)
    assert httpx_mock.get_request().extensions["timeout"]["read"] == 7


def test_loopback_ignores_proxy_variables(server, monkeypatch):
    proxy = FakeOllama()
    for name in ("HTTP_PROXY", "http_proxy", "ALL_PROXY"):
        monkeypatch.setenv(name, proxy.url)
    server.script("direct")
    assert Client(server.url).chat(PAYLOAD)["message"]["content"] == "direct"
    proxy.stop()
    assert proxy.headers == []


def test_credentials_do_not_follow_a_redirect(server):
    other = FakeOllama()
    server.script(Raw([], 307, {"location": f"{other.url}/api/chat"}))
    with pytest.raises(OllamaError, match="307"):
        Client(server.url, headers={"Authorization": "Bearer secret"}).chat(PAYLOAD)
    other.stop()
    assert server.headers[0]["authorization"] == "Bearer secret"
    assert other.headers == []


@pytest.mark.parametrize(
    ("text", "url"),
    [
        ("", "http://127.0.0.1:11434"),
        ("0.0.0.0", "http://127.0.0.1:11434"),
        (":8080", "http://127.0.0.1:8080"),
        (' "box" ', "http://box:11434"),
        ("http://box", "http://box:80"),
        ("https://box/ollama/", "https://box:443/ollama"),
        ("box:99999", "http://box:11434"),
        ("ollama.com", "https://ollama.com:443"),
        ("::1", "http://[::1]:11434"),
        ("[::]:9", "http://[::1]:9"),
    ],
)
def test_host_variable_is_read_as_ollama_reads_it(monkeypatch, text, url):
    monkeypatch.setenv("OLLAMA_HOST", text)
    assert resolve().url == url
    assert resolve("given:1").url == "http://given:1"


def test_credentials_belong_to_one_host(monkeypatch):
    monkeypatch.setenv("OLLAMA_API_KEY", "key")
    assert resolve("ollama.com").headers == {"authorization": "Bearer key"}
    assert resolve("http://ollama.com").headers == resolve("box").headers == {}
    assert (
        resolve("a:p%40ss@box")
        .headers["authorization"]
        .endswith(base64.b64encode(b"a:p@ss").decode())
    )


@pytest.mark.parametrize(
    ("host", "headers"),
    [
        ("ftp://box", {}),
        ("box:1:2", {}),
        ("127.0.0.999", {}),
        ("a:sec/ret@box", {}),
        ("box", {"x": "sec\r\nret"}),
    ],
)
def test_bad_addresses_are_refused_without_quoting_them(host, headers):
    with pytest.raises(DefinitionError) as caught:
        resolve(host, headers)
    assert "sec" not in str(caught.value)


@given(st.lists(st.text(), max_size=8), st.lists(st.integers(0, 400), max_size=12))
def test_a_stream_reads_the_same_however_it_is_cut(texts, cuts):
    chunks = [{"message": {"content": text + "\x85\u2028"}} for text in texts] + [{"done": True}]
    body = "\n".join(json.dumps(chunk, ensure_ascii=False) for chunk in chunks).encode()
    edges, reply, seen = [0, *sorted(cuts), len(body) + 400], Reply(200, streamed=True), []
    for start, end in itertools.pairwise(edges):
        seen += reply.feed(body[start:end])
    assert seen + reply.end() == chunks
    assert (reply.fault(), reply.body) == (None, body)


@given(
    st.binary()
    | st.recursive(
        st.none() | st.integers() | st.text(),
        lambda inner: (
            st.lists(inner)
            | st.dictionaries(
                st.sampled_from(
                    ["message", "content", "tool_calls", "function", "name", "logprobs", "error"]
                ),
                inner,
            )
        ),
    ).map(lambda value: json.dumps(value).encode())
)
def test_anything_without_done_is_a_named_fault(body):
    reply = Reply.parse(body + b"\n", streamed=True)
    assert isinstance(reply.fault(), OllamaError | IncompleteReply)
    assert isinstance(reply.merged(), dict)


def test_an_unusable_proxy_variable_is_named(monkeypatch):
    monkeypatch.setenv("ALL_PROXY", "gopher://127.0.0.1:1")
    with pytest.raises(OllamaError, match="Check ALL_PROXY"):
        connect(httpx.Client, resolve("box"))
