import json
import logging
import pprint
import shlex
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ollama_agent import Client, DefinitionError
from ollama_agent.formats import curl
from ollama_agent.formats.payloads import load_payload
from ollama_agent.testing import scripted


def request(content):
    return {"model": "m", "messages": [{"role": "user", "content": content}], "stream": False}


REQUEST = request('It\'s "5" $HOME `id` \\ {é} 100%\nnext | curl x')
TEXT = json.dumps(REQUEST, ensure_ascii=False)
QUOTED = shlex.quote(TEXT)
HI = json.dumps(request("hi"))
URL = "http://localhost:11434/api/chat"


def escaped(text, specials):
    return "".join(f"\\{each}" if each in specials else each for each in text)


def read(text, **options):
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "payload")).write_bytes(text.encode())
        return load_payload(file, **options)


IN_DOUBLE, IN_ANSI, IN_HEREDOC = (escaped(TEXT, each) for each in ('\\"$`', "\\'", "\\$`"))
FORMS = {
    "json": TEXT,
    "single quotes": f"curl {URL} -d {QUOTED}",
    "double quotes": f'curl {URL} --data "{IN_DOUBLE}"',
    "ansi quotes": f"curl '{URL}' \\\n  -H 'a: b' \\\n  --data-raw $'{IN_ANSI}'",
    "joined options": f"curl -XPOST -H -d $OLLAMA_HOST/api/chat -sd{QUOTED} | jq .",
    "prompt and output": f"I ran this, but it's slow:\n$ curl {URL} --json {QUOTED}\nit's done",
    "fence": f"```sh\ncurl {URL} --json={QUOTED}\n```\n",
    "heredoc": f"curl {URL} -d @- <<'EOF'\n{TEXT}\nEOF\n",
    "open heredoc": f"curl {URL} --data-binary @- <<-EOF\n\t{IN_HEREDOC}\n\tEOF",
    "piped heredoc": f'cat <<"END" | curl {URL} -d @-\n{TEXT}\nEND',
    "substituted heredoc": f"curl {URL} -d \"$(cat <<'EOF'\n{TEXT}\nEOF\n)\"",
    "written file": f"cat > b.json <<'EOF'\n{TEXT}\nEOF\ncurl {URL} -d @b.json",
    "echo": f"echo {QUOTED} |\n  curl {URL} -d @-",
    "here-string": f"curl {URL} -d @- <<< {QUOTED}",
    "variable": f'BODY={QUOTED}\ncurl localhost/api/tags\ncurl {URL} -d "$BODY"',
    "bash on windows": f"curl.exe {URL} \\\n -d {QUOTED}",
    "cmd": f"curl {URL} ^\n -d "
    + "".join(f"^{c}" if c in '"|%{}\\' else c for c in subprocess.list2cmdline([TEXT])),
    "powershell": "curl.exe " + URL + " `\n -d '" + TEXT.replace("'", "''") + "'",
    "here-string of powershell": f"curl.exe {URL} -d @'\n{TEXT}\n'@",
    "log": f'2027-01-01 [main] {{worker}} {{"id": 1}} POST /api/chat {TEXT} (curl/8.5) took 3 ms',
    "logfmt": f"time=now level=DEBUG body={json.dumps(TEXT)} n=1",
    "escaped in a message": f"level=DEBUG msg={json.dumps('sending ' + TEXT)}",
    "escaped twice": f"x {json.dumps(json.dumps({'body': json.dumps(REQUEST, indent=1)}))}",
    "json log": json.dumps({"level": "debug", "body": TEXT}),
    "json log with an object": json.dumps({"ts": 1, "http": {"body": REQUEST}}),
    "json string": json.dumps(TEXT),
    "bytes": f"send: {TEXT.encode()!r}",
    "str": f"body={TEXT!r}",
    "dict": repr(REQUEST),
    "pprint": pprint.pformat(REQUEST, width=30),
    "sdk log": f"Request options: {{'timeout': Timeout(5), 'json_data': {REQUEST!r}}}",
    "litellm": f"POST Request Sent from LiteLLM:\ncurl -X POST \\\n{URL} \\\n-d '{REQUEST!r}'",
    "with its response": f'> {TEXT}\n< {{"message": {{"content": "x"}}, "done": true}}',
}


@pytest.mark.parametrize("text", FORMS.values(), ids=FORMS)
def test_every_form_gives_the_request_however_it_is_saved(text):
    assert read(text).request() == REQUEST
    assert read("\ufeff" + text.replace("\n", "\r\n") + "\r\n").request() == REQUEST


@pytest.mark.parametrize(
    "body",
    ['"' + HI.replace('"', quote) + '"' for quote in ('\\"', '""')]
    + [repr(escaped(HI, '"')).replace("\\\\", "\\")],
)
@pytest.mark.parametrize("program", ["curl", "curl.exe"])
def test_windows_quotes(program, body):
    assert read(f"{program} {URL} -d {body}").body == HI.encode()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "it is empty"),
        ("words", "holds no request"),
        (HI[:-12], "cut off"),
        (HI[:-1] + ",}", "trailing comma"),
        ('[{"a": 1}', "not JSON"),
        ('{"a": {"b": 1}', "not JSON"),
        (f"a {HI}\nb {TEXT}", "line 1 and line 2"),
        (f"{HI}\n{TEXT}", "record 1 and record 2"),
        (f"a {HI}\nb {HI[:-20]}", "line 2 is cut off"),
        ("body='" + json.dumps(request("a\\nb")) + "'", "backslashes"),
        ("{'messages': [Message(role='user')]}", "the code Message"),
        ("{'messages': [...]}", "plain values"),
        ("{'messages': " + "[" * 5000, "plain values"),
        (f"curl {URL}", "no body"),
        (f"curl {URL} -d \u2018{HI}\u2019", "curly quotes"),
        (f"curl {URL} -d '{HI}' -d x", "more than one data option"),
        (f"curl {URL} -d '{HI}'\ncurl {URL} -d {QUOTED}", "more than one curl"),
        (f"curl {URL} -d '{HI}'; curl {URL} -d {QUOTED}", "more than one curl"),
        (f"curl {URL} -d '" + HI.replace("hi", "it's") + "'", "apostrophe"),
        (f'curl {URL} -d "{{\\"model\\": \\"$MODEL\\"}}"', r"depends on \$MODEL"),
        (f'curl.exe {URL} -d "{{\\"model\\": \\"%MODEL%\\"}}"', "depends on %MODEL%"),
        (f"jq -n . | curl {URL} -d @-", "output of jq"),
        (f"curl {URL} -d @absent.json", "absent.json, which is not there"),
        (f"curl {URL} -d @- <<EOF\n{HI}", "no closing EOF"),
        (f"curl {URL} -d model=m", "not JSON"),
        ("curl -d " + "$(" * 5000, "nested"),
        ("echo 1" + " | cat" * 2000 + " | curl -d @-", "nested"),
    ],
)
def test_what_cannot_be_read_is_refused_with_the_cause(text, cause):
    with pytest.raises(DefinitionError, match=cause):
        read(text)


@pytest.mark.parametrize(
    "form",
    ['curl x -d "$(touch {})"', "curl x -d `touch {}`", "{{'messages': open('{}', 'w')}}"],
)
def test_nothing_is_executed(tmp_path, form):
    with pytest.raises(DefinitionError):
        read(form.format(tmp_path / "ran"))
    assert not (tmp_path / "ran").exists()


def test_other_json_stays_whole_for_a_diff():
    text = json.dumps({"request": REQUEST, "response": 1})
    assert (read(text, any_json=True).body, read(text).request()) == (text.encode(), REQUEST)


def test_the_script_of_ollamas_request_log_finds_its_body(tmp_path):
    (tmp_path / "1_api_chat_body.json").write_text(TEXT, encoding="utf-8")
    (script := tmp_path / "1_api_chat_request.sh").write_text(
        '#!/bin/sh\nSCRIPT_DIR="$(CDPATH= cd -- "$(dirname -- "$0")" && pwd)"\n'
        f'curl --request POST --url "{URL}" --data-binary @"${{SCRIPT_DIR}}/1_api_chat_body.json"\n'
    )
    payload = load_payload(script)
    assert (payload.body, payload.addresses[-1]) == (TEXT.encode(), "/api/chat")


def test_a_body_file_that_is_in_two_places_is_ambiguous(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("sub").mkdir()
    Path("sub/run.sh").write_text(f"curl {URL} -d @b.json")
    Path("sub/b.json").write_text(HI)
    assert load_payload("sub/run.sh").body == HI.encode()
    Path("b.json").write_text("{}")
    with pytest.raises(DefinitionError, match="may mean"):
        load_payload("sub/run.sh")


def test_our_own_debug_log(caplog):
    with caplog.at_level(logging.DEBUG, "ollama_agent"), scripted("ok"):
        Client().chat(REQUEST)
    assert read(caplog.text).request() == REQUEST


AWKWARD = st.lists(
    st.sampled_from([*"'\"\\$`{}^%|\n é", "curl ", "curl.exe", "-d '{'", "@'", " `"]) | st.text()
).map("".join)


@given(AWKWARD, st.sampled_from([None, 2]))
def test_a_printed_command_or_a_log_line_reads_back(content, indent):
    body = json.dumps(request(content), indent=indent, ensure_ascii=False).encode()
    assert read(curl.as_command(URL, body)).body == body
    for printed in (repr(body), json.dumps(body.decode()), repr(request(content)), body.decode()):
        assert read(f"sent {printed}").request() == request(content)


@settings(max_examples=300)
@given(st.sampled_from(list(FORMS.values())), st.integers(0, 200), st.integers(0, 9), AWKWARD)
def test_damaged_input_never_crashes(text, at, dropped, added):
    with suppress(DefinitionError):
        read(text[:at] + added + text[at + dropped :])


@pytest.mark.skipif(not shutil.which("sh"), reason="needs a POSIX shell")
@pytest.mark.parametrize("repeats", [1, 5000])
def test_a_shell_passes_a_printed_command_the_exact_bytes(repeats):
    body = json.dumps(request(REQUEST["messages"][0]["content"] * repeats), indent=1).encode()
    stand_in = 'curl() { if [ "$5" = @- ]; then cat; else printf %s "$5"; fi; }\n'
    command = curl.as_command(URL, body)
    assert subprocess.check_output(["sh"], input=(stand_in + command).encode()) == body
    assert read(command).body == body


def test_send_takes_any_form_and_only_for_the_chat_endpoint(cli, server):
    server.script("ok")
    assert cli("send", "-", "--host", server.url, input=FORMS["single quotes"]).exit_code == 0
    assert server.bodies == [TEXT.encode()]
    other = cli("send", "-", "--host", server.url, input=f"curl h/v1/chat/completions -d '{HI}'")
    assert (other.exit_code, "/v1/chat/completions" in other.stderr) == (2, True)
