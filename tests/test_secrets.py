"""A secret's value reaches no model through an error, no log and no fixture."""

import json
import logging
import os
import shlex
import subprocess
import sys

import httpx
import pytest
import requests
from hypothesis import given
from hypothesis import strategies as st

from ollama_agent import Agent, Client, ReplayMismatch, tool
from ollama_agent._util import secrets
from ollama_agent.evals import Case, evaluate
from ollama_agent.testing import call, scripted
from tests.support import fake
from tests.support.helpers import Bank, called, fail, files_of, returning, statuses, yes

KEY = 'sk-live/4f9a"&é-77c1'
NAME = "${SHOP_API_KEY}"


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", KEY)


def told(error):
    return called([tool(fail(error), name="get", description="Get.")], "get").output


def stored(folder):
    return b"".join(file.read_bytes() for file in folder.rglob("*.*") if file.is_file()).decode()


@pytest.mark.parametrize(
    "message",
    [
        "Budget R&D=500 is exceeded",
        "Is it a/b?c or d#e=f? See /etc/hosts.",
        "ACME-12 on PLATFORM is in /tmp, says me@example.com",
    ],
)
def test_ordinary_text_is_left_whole(message, monkeypatch):
    named = {
        "JIRA_PROJECT_KEY": "ACME",
        "BOARD_KEY": "PLATFORM",
        "KEYCLOAK_ADMIN": "me@example.com",
    }
    for name, value in named.items():
        monkeypatch.setenv(name, value)
    assert told(ValueError(message)) == f"Error: ValueError: {message}"


@pytest.mark.parametrize(
    ("message", "kept"),
    [
        ("404 for 'https://hooks.example/T0/B0/xyz' now", "404 for 'https://hooks.example' now"),
        ("See https://me:pw@h.example:8443/a?b=c#d.", "See https://h.example:8443."),
        ("(redis://:p@ss@[::1]:6379/0) is down", "(redis://[::1]:6379) is down"),
        ("bad http://h/a?q=New York&appid=xyz here", "bad http://h here"),
        ("http://h/po?id=7 was refused: R&D=500 is over", "http://h was refused: R&D=500 is over"),
        (
            "url=https://h/po,status=402 请求https://h/po失败",
            "url=https://h,status=402 请求https://h失败",
        ),
        ("with url: /weather?appid=xyz (Caused by", "with url: … (Caused by"),
    ],
)
def test_a_url_keeps_only_its_scheme_and_host(message, kept):
    assert told(ValueError(message)) == f"Error: ValueError: {kept}"


def test_a_token_in_a_path_is_left_out_of_a_connection_error(caplog):
    def post():
        with requests.Session() as session:
            session.trust_env = False
            session.post(f"http://127.0.0.1:{fake.free_port()}/hooks/{'xyz' * 3}")

    made = called([tool(post, description="Post.")], "post")
    assert "ConnectionError" in made.output and "xyzxyz" not in made.output + caplog.text


def test_a_password_in_a_command_reaches_no_model_log_or_fixture(
    run, monkeypatch, tmp_path, caplog
):
    monkeypatch.setenv("PGPASSWORD", "hunter2-x")
    monkeypatch.setenv("DATABASE_URL", "postgres://me:hunter3-x@db/shop")
    caplog.set_level(logging.DEBUG, "ollama_agent")

    def dump():
        """Dump."""
        passwords = os.environ["PGPASSWORD"], httpx.URL(os.environ["DATABASE_URL"]).password
        subprocess.run([sys.executable, "-c", "exit(1)", *passwords], check=True)

    with scripted(call("dump"), "ok") as model:
        result = run(Agent("m", [dump]), record=tmp_path)
    assert "'${PGPASSWORD}', '${DATABASE_URL}'" in result.calls[0].output
    assert "hunter" not in str(model.requests) + stored(tmp_path) + caplog.text
    assert "CalledProcessError" in caplog.text


def test_an_agents_headers_are_secrets(server, make, run, tmp_path):
    get = tool(fail(ValueError("bad t0ken-of-mine")), name="get", description="Get.")
    headers = {"Authorization": "Bearer t0ken-of-mine", "Accept": "application/json"}
    server.script(fake.call("get"), "ok")
    result = run(make(get, headers=headers), "t0ken-of-mine application/json", record=tmp_path)
    assert result.calls[0].output == "Error: ValueError: bad ${authorization}"
    assert "${authorization} application/json" in stored(tmp_path)
    assert "t0ken" not in stored(tmp_path)


def look_up(key: str) -> dict:
    """Look up an account."""
    return {"key": key, "is_valid": key == os.environ["SHOP_API_KEY"]}


def ask(run, agent, **options):
    return run(agent, f"Use {os.environ['SHOP_API_KEY']}.", **options)


@pytest.mark.parametrize("today", [KEY, "another-key-0000", "dummy"])
def test_a_fixture_has_the_name_says_so_and_replays(
    server, make, run, tmp_path, monkeypatch, cli, today
):
    server.script(fake.call("look_up", key=KEY), f"I used {KEY}.")
    live = ask(run, make(look_up), record=tmp_path)
    assert live.calls[0].output == {"key": KEY, "is_valid": True}
    for body in files_of(tmp_path).values():
        assert "4f9a" not in "".join(json.dumps(body.decode()).split())
    shown = json.loads(cli("show", tmp_path, "--json").stdout)
    assert shown["steps"][-1]["text"] == f"I used {NAME}."
    assert "SHOP_API_KEY" in cli("show", tmp_path).stdout.splitlines()[1]
    hidden = json.loads((tmp_path / "manifest.json").read_text())["secrets"]
    assert {each["file"] for each in hidden} == files_of(tmp_path).keys()

    monkeypatch.setenv("SHOP_API_KEY", today)
    assert statuses(ask(run, make(look_up), replay=tmp_path)) == ["ok"]
    with pytest.raises(ReplayMismatch) as caught:
        run(make(look_up), f"Lose {today}.", replay=tmp_path)
    assert "4f9a" not in str(caught.value)
    assert ask(run, make(look_up), replay=tmp_path, run_tools=True).text == f"I used {today}."


def test_only_a_program_that_replays_gets_the_value(tmp_path, cli, monkeypatch):
    with scripted(f"It is {KEY}."):
        Agent("m").run("go", record=tmp_path)
    assert cli("replay", tmp_path).stdout == f"It is {NAME}.\n"
    assert Agent("m").run("go", replay=tmp_path).text == f"It is {KEY}."
    monkeypatch.delenv("SHOP_API_KEY")
    assert Agent("m").run("go", replay=tmp_path).text == f"It is {NAME}."


def test_a_fork_gives_tools_the_value_and_knows_an_unknown_write_that_held_it(tmp_path):
    bank = Bank([fail(KeyboardInterrupt())])
    agent, pay = Agent("m", [look_up, bank.tool], approve=yes), call("pay", amount=5, note=KEY)
    with scripted(call("look_up", key=KEY), pay), pytest.raises(KeyboardInterrupt):
        agent.run(KEY, record=tmp_path)
    with scripted(pay, "ok"):
        result = Agent("m", agent.tools, approve=yes).run(KEY, fork=tmp_path, run_tools=True)
    assert (statuses(result), bank.paid) == (["ok", "unknown", "unknown"], [5])
    assert result.calls[0].output["is_valid"]


@pytest.mark.parametrize(
    ("name", "value", "said"),
    [
        ("DATABASE_URL", "postgres://app:p%40ss-xyz-9@db/app", "p@ss-xyz-9"),
        ("CHAT_WEBHOOK_URL", "https://h.example/T0/xyz0123456789abcd", "/T0/xyz0123456789abcd"),
        ("DB_PASSWORD", "it's-a-xyz-1", shlex.quote("it's-a-xyz-1")),
        ("DB_PASSWORD", "ab'cd\"éxyz-1", repr("ab'cd\"éxyz-1")),
    ],
)
def test_a_secret_is_found_in_its_other_spellings(monkeypatch, name, value, said):
    monkeypatch.setenv(name, value)
    assert "xyz" not in told(ValueError(said))


def test_a_long_result_is_cut_after_its_secret_is_hidden(tmp_path, monkeypatch):
    agent = Agent("m", [returning("x" * 65 + KEY + "y" * 200, max_result=100)])
    with scripted(call("get"), "ok"):
        agent.run("go", record=tmp_path)
    monkeypatch.delenv("SHOP_API_KEY")
    assert "sk-live" not in stored(tmp_path)
    assert agent.run("go", replay=tmp_path).text == "ok"


def test_a_result_that_is_itself_the_secret_is_recorded(tmp_path, monkeypatch):
    monkeypatch.setenv("GCP_CREDENTIALS", json.dumps(value := {"private": "hunter2-x"}))
    agent = Agent("m", [returning(value)])
    with scripted(call("get"), "ok"):
        agent.run("go", record=tmp_path)
    assert "hunter" not in stored(tmp_path)
    assert agent.run("go", replay=tmp_path).calls[0].output == json.dumps(value)


def test_logprobs_do_not_spell_a_secret(server, tmp_path):
    def entry(token):
        return {"token": token, "logprob": 0, "bytes": list(token.encode())}

    logprobs = [entry(each) | {"top_logprobs": [entry(each), entry("]")]} for each in KEY]
    reply = {"message": {"role": "assistant", "content": KEY}, "logprobs": logprobs, "done": True}
    server.script(fake.Raw([fake.line(reply)]))
    payload = {"model": "m", "messages": [], "stream": False}
    Client(server.url).chat(payload, record=tmp_path)
    kept = json.loads((tmp_path / "001.response.json").read_text())["logprobs"]
    assert "".join(each["token"] for each in kept) == NAME
    assert not any(each["bytes"] or each["top_logprobs"] for each in kept)


def test_an_evaluation_holds_no_secret(tmp_path):
    with scripted(KEY):
        evaluate(Agent("m"), [Case(prompt=KEY, answer_contains=["sk"])], record=tmp_path)
    assert NAME in (tmp_path / "evaluation.json").read_text() and "4f9a" not in stored(tmp_path)


@given(st.text(), st.text(), st.lists(st.integers(0, 60)), st.booleans())
def test_a_secret_is_found_wherever_a_stream_cuts_it(before, after, cuts, is_ascii):
    text = f"{before}{KEY}{after}"
    ends = [0, *sorted(cuts), None]
    chunks = [{"n": 1, "content": text[ends[at] : ends[at + 1]]} for at in range(len(ends) - 1)]
    body = "\n".join(json.dumps(each, ensure_ascii=is_ascii) for each in chunks).encode()
    hidden, found = secrets.hide_in_body(body)
    pieces = [json.loads(line)["content"] for line in hidden.split(b"\n")]
    assert ("".join(pieces), len(pieces)) == (before + NAME + after, len(chunks))
    assert (found, secrets.hide_in_body(hidden)) == ({"SHOP_API_KEY"}, (hidden, set()))
