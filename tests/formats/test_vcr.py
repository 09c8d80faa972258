import base64
import gzip
import json

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from ollama_agent.formats.cassettes import _load_yaml
from ollama_agent.recording.store import load
from tests.support.endpoints import recorded
from tests.support.fake import line

REQUEST = '{"model":"m","stream":false,"messages":[{"role":"user","content":"Hot? 🥵"}]}'
RESPONSE = line({"message": {"content": "21 °C 😎"}, "done": True})


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def interaction(sent=REQUEST, received=RESPONSE, path="/api/chat", status=200):
    headers = {"authorization": ["hunter2"]}
    return {
        "request": {"method": "post", "uri": f"http://h{path}", "headers": headers, "body": sent},
        "response": {"status": {"code": status}, "body": {"string": received}, "headers": headers},
    }


def assert_imports(cli, tmp_path, text):
    (tmp_path / "c").write_bytes(text.encode())
    result = cli("import", "c", "out")
    assert result.exit_code == 0, result.stderr
    assert (tmp_path / "out/001.request.json").read_bytes() == REQUEST.encode()
    assert (tmp_path / "out/001.response.json").read_bytes() == RESPONSE
    assert not any(b"hunter2" in file.read_bytes() for file in (tmp_path / "out").iterdir())
    return result.stderr


@pytest.mark.parametrize(
    "body", [RESPONSE.decode(), RESPONSE, gzip.compress(RESPONSE)], ids=["text", "binary", "gzip"]
)
@pytest.mark.parametrize("is_ruby", [False, True])
def test_cassettes_import_without_headers(cli, tmp_path, body, is_ruby):
    chat = interaction({"string": REQUEST} if is_ruby else REQUEST, body)
    other = {"request": {"method": "GET", "uri": "http://h/api/tags?key=hunter2"}}
    text = yaml.safe_dump({"http_interactions" if is_ruby else "interactions": [other, chat]})
    said = assert_imports(cli, tmp_path, text.replace("!!binary", "!binary") if is_ruby else text)
    assert "1 exchange into out, leaving out 1 request" in said
    assert "Left out: 1 x GET /api/tags." in said


@pytest.mark.parametrize("style", [{}, {"ensure_ascii": False}, {"indent": "\t"}])
@pytest.mark.parametrize("is_base64", [False, True])
def test_json_cassettes_keep_their_emoji(cli, tmp_path, style, is_base64):
    chat = interaction(received=RESPONSE.decode())
    if is_base64:
        chat["response"]["body"] = {"base64_string": base64.b64encode(RESPONSE).decode()}
    text = json.dumps({"interactions": [chat]}, **style)
    assert_imports(cli, tmp_path, "\ufeff" + text.replace("\n", "\r\n"))


@pytest.mark.parametrize(
    "dropped",
    [
        "!!python/object/apply:os.mkdir [ran]",
        "{? !!python/object/new:multidict.istr [Date] : x}",
        "!ruby/object:Gem::Version {version: !ruby/symbol a}",
        "[!!python/tuple [1], !!python/name:os.system '', =, 2027-13-45]",
        "&loop [*loop]",
    ],
)
def test_dropped_parts_may_hold_anything_and_run_nothing(cli, tmp_path, dropped):
    text = yaml.safe_dump({"interactions": [interaction() | {"extra": "HERE"}]})
    assert_imports(cli, tmp_path, text.replace("HERE", dropped))
    assert not (tmp_path / "ran").exists()


def test_every_endpoint_imports(cli, tmp_path):
    def stored(each):
        return each.entry.path, each.entry.status, each.request_body, each.response_body

    names = ("completions_stream", "responses_stream", "messages", "others")
    real = [stored(each) for name in names for each in recorded(name)]
    listed = [interaction(sent, got, f"/llm{path}?a=1", status) for path, status, sent, got in real]
    (tmp_path / "c").write_text(yaml.safe_dump({"interactions": [*listed, interaction("{")]}))
    said = cli("import", "c", "out").stderr
    assert "2 of them got an error" in said and "/api/chat (its body cannot be read)" in said
    assert list(map(stored, load("out").steps)) == real
    assert (tmp_path / "out/001.response.sse").exists()


@pytest.mark.parametrize(
    "text",
    [
        *("!!python/object/apply:os.getcwd []", "[" * 5000, '{"a":' * 50000, "", "words", "\0"),
        *("interactions: 3", "interactions: [3]", "interactions: [{request: {}}]", "a: b: c"),
        *('{"log": {"entries": []}}', '{"done": false}\n{"done": true}'),
    ],
    ids=lambda text: repr(text[:20]),
)
def test_another_format_is_refused_with_those_that_are_read(cli, tmp_path, text):
    (tmp_path / "c").write_text(text)
    result = cli("import", "c", "out")
    assert (result.exit_code, (tmp_path / "out").exists()) == (2, False)
    assert "reads vcrpy and Ruby VCR cassettes, in YAML or JSON" in result.stderr


def test_aliases_cannot_pass_the_size_limit(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("ollama_agent._util.jsonio.MAX_BYTES", 5000)
    (tmp_path / "c").write_text(yaml.safe_dump({"interactions": [interaction()] * 100}))
    assert "Split it" in cli("import", "c", "out").stderr


@given(
    st.recursive(
        st.none() | st.text() | st.binary(),
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    )
)
def test_plain_yaml_reads_what_pyyaml_writes(value):
    assert _load_yaml(yaml.safe_dump([value, value]).encode()) == [value, value]


@pytest.mark.parametrize("uri", ["<BASE>/chat/completions", "<URL>", "https://example.com/llm"])
def test_placeholders_and_parsed_bodies_import(cli, tmp_path, uri):
    sent = {
        "model": "m",
        "messages": [{"role": "user", "content": "5"}],
        "seed": 5,
        "stream": False,
    }
    reply = {"choices": [{"message": {"content": "true"}, "finish_reason": "stop"}]}
    response = {"parsed_body": reply, "status": {"code": 200}}
    interactions = [
        {"request": {"method": "POST", "uri": to, "parsed_body": body}, "response": response}
        for to, body in ((uri, sent), ("https://example.com/messages", {"text": "Hi"}))
    ]
    (tmp_path / "c.yaml").write_text(yaml.safe_dump({"interactions": interactions}))
    assert cli("import", tmp_path / "c.yaml", tmp_path / "f").exit_code == 0
    (step,) = load(tmp_path / "f").steps
    assert (step.entry.path, step.payload(), step.reply.text) == (
        "/v1/chat/completions",
        sent,
        "true",
    )


def test_a_parsed_body_of_aliases_is_refused(cli, tmp_path):
    levels = [f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]" for n in range(1, 12)]
    request = "{method: POST, uri: /api/chat, parsed_body: *a11}"
    text = "\n".join(["a0: &a0 " + "x" * 999, *levels, f"interactions: [{{request: {request}}}]"])
    (tmp_path / "c.yaml").write_text(text)
    assert "too large" in cli("import", tmp_path / "c.yaml", tmp_path / "f").stderr
