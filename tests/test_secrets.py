"""A secret's value reaches no model through an error, no log and no fixture."""

import json
import logging
import os
import re
import shlex
import shutil
import subprocess
import sys
import tracemalloc
from urllib.parse import quote

import httpx
import pytest
import requests
from hypothesis import given
from hypothesis import strategies as st

from ollama_agent import Agent, Client, Player, Recorder, ReplayMismatch, tool
from ollama_agent._util.secrets import Secrets
from ollama_agent.evals import Case, evaluate
from ollama_agent.recording.secrets import Hider
from ollama_agent.testing import call, scripted
from tests.support import fake
from tests.support.helpers import (
    Bank,
    approve_all,
    called,
    defer,
    fail,
    files_of,
    pause,
    returning,
    statuses,
    yes,
)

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
    assert "'${PGPASSWORD}', '${DATABASE_URL.password}'" in result.calls[0].output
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
        ("CHAT_URL", "https://h.example/?to=me&api_key=xyz%2F01234&n=1", "xyz/01234"),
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
    hider = Hider(Secrets())
    hidden, listed = hider.finish("file", hider.hide(body, is_reply=True))
    pieces = [json.loads(line)["content"] for line in hidden.split(b"\n")]
    assert "".join(pieces) == before + NAME + after
    assert len(pieces) == len(chunks)
    assert [each.marker for each in listed] == [NAME]


PASSWORD = "hunter2-xyz"
CONFIG = f"host: db\npassword: {PASSWORD}\nretries: 3\n"


def editor(config, saved, **settings):
    """An agent that reads a file's text, and may write it."""

    def write(text: str) -> str:
        """Write the file."""
        saved.append(text)
        return "written"

    return Agent("m", [returning(config), tool(write, writes=True)], approve=yes, **settings)


def write_back(request):
    return call("write", text=request["messages"][-1]["content"])


@pytest.mark.parametrize("padding", [0, 50_000])
def test_a_result_reaches_the_model_with_its_secret_at_any_size(monkeypatch, padding):
    monkeypatch.setenv("DB_PASSWORD", PASSWORD)
    saved = []
    with scripted(call("get"), write_back, "ok"):
        editor(CONFIG + "#" * padding, saved).run("go")
    assert saved[0].startswith(CONFIG)


@pytest.mark.parametrize("today", [PASSWORD, "a-longer-dummy-value", "dummy", None])
@pytest.mark.parametrize("offset", [*range(60, 76, 3), *range(270, 290, 3)])
def test_no_cut_splits_a_secret_and_a_replay_cuts_alike(tmp_path, monkeypatch, offset, today):
    monkeypatch.setenv("DB_PASSWORD", PASSWORD)
    agent = Agent("m", [returning("." * offset + PASSWORD + "." * (300 - offset), max_result=100)])
    with scripted(call("get"), "ok") as model:
        agent.run("go", record=tmp_path)
    assert re.sub(r"\[.*\]|[.\n]", "", model.requests[1]["messages"][-1]["content"]) in (
        "",
        PASSWORD,
    )
    assert not re.search("hun|xyz", stored(tmp_path))
    monkeypatch.setenv("DB_PASSWORD", today or "")
    assert agent.run("go", replay=tmp_path).text == "ok"


@pytest.mark.parametrize("name", ["COOKIE_DOMAIN", "AUTH0_DOMAIN", "TOKEN_URL", "PWD", "OLDPWD"])
def test_a_variable_whose_name_only_holds_such_a_word_is_no_secret(tmp_path, monkeypatch, name):
    monkeypatch.setenv(name, "acme-shop")
    with scripted("ok"):
        Agent("m").run("Write to help@acme-shop.example", record=tmp_path)
    assert "help@acme-shop.example" in stored(tmp_path)


@pytest.mark.parametrize(
    ("value", "is_secret"),
    [("/home/ada/.ssh/id_rsa", False), ("~/keys/shop.json", False), ("/k3Jx9/Qw7LmZ0p", True)],
)
def test_the_path_of_a_key_is_no_secret(monkeypatch, value, is_secret):
    monkeypatch.setenv("SSH_KEY", value)
    assert ("${SSH_KEY}" in told(ValueError(value))) == is_secret


def test_a_token_that_a_tool_replaces_stays_out_of_the_fixture(tmp_path, monkeypatch):
    renew = tool(
        lambda: monkeypatch.setenv("SHOP_API_KEY", "new-key-0000"),
        description="Renew.",
        name="renew",
    )
    with scripted(call("renew"), "ok"):
        Agent("m", [renew]).run(f"Use {KEY}.", record=tmp_path)
    assert "4f9a" not in stored(tmp_path)


def test_an_ordinary_header_is_no_secret(tmp_path, cli):
    for user in ("ada@example.com", "bob@example.com"):
        agent = Agent("qwen2.5:7b", headers={"X-User-Email": user, "X-Model": "qwen2.5:7b"})
        with scripted("ok"):
            agent.run(f"I am {user}.", record=tmp_path / user)
    assert "${" not in stored(tmp_path)
    assert cli("diff", *tmp_path.iterdir()).exit_code == 1


@pytest.mark.parametrize("header", ["Authorization", "Cookie", "X-Api-Key", "X-Auth-Token"])
def test_a_header_that_holds_a_credential_is_a_secret_of_its_agent_alone(tmp_path, header):
    with scripted("ok", "ok"):
        Agent("m", headers={header: PASSWORD}).run(PASSWORD, record=tmp_path / "own")
        Agent("m").run(PASSWORD, record=tmp_path / "other")
    assert PASSWORD not in stored(tmp_path / "own")
    assert PASSWORD in stored(tmp_path / "other")


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_headers_secret_replays_with_another_value(tmp_path, is_shared):
    def ask(token, **fixture):
        return Agent("m", headers={"X-Api-Key": token}).run(f"Use {token}.", **fixture)

    with scripted("ok"):
        ask(PASSWORD, record=tmp_path)
    assert ask("another-token", replay=Player(tmp_path) if is_shared else tmp_path).text == "ok"


@pytest.mark.parametrize(
    "text",
    [
        "password: ${DB_PASSWORD}",
        f"was ${{DB_PASSWORD}}, is {PASSWORD}",
        f"was ${{DB_PASSWORD}} or ${{DB_PASSWORD#2}}, is ${PASSWORD}",
        "p@ss-in-dsn",
        "p%40ss-in-dsn",
        "postgres://app:p%40ss-in-dsn@db/app",
        quote(KEY, safe=""),
    ],
)
@pytest.mark.parametrize("is_killed", [False, True])
def test_a_replayed_write_gets_what_it_got_live(run, tmp_path, monkeypatch, text, is_killed):
    monkeypatch.setenv("DB_PASSWORD", PASSWORD)
    monkeypatch.setenv("DB_DSN", "postgres://app:p%40ss-in-dsn@db/app")
    saved, folder = [], tmp_path / "whole"
    with scripted(call("get"), call("write", text=text), "ok"), Recorder(folder) as recorder:
        run(editor(CONFIG, saved), record=recorder)
        if is_killed:
            folder = shutil.copytree(folder, tmp_path / "killed")
    assert not re.search("hunter|in-dsn|4f9a", stored(folder))
    run(editor(CONFIG, saved), replay=folder, run_tools=True)
    assert saved == [text, text]


def test_a_recording_that_is_continued_keeps_its_markers(tmp_path, monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", PASSWORD)
    saved, text = [], "password: ${DB_PASSWORD}"
    agent = editor(CONFIG, saved).replace(approve=defer)

    def play(**fixture):
        paused = pause(agent.run, "go", **fixture)
        return agent.resume(paused.state, approve_all(paused), **fixture)

    with scripted(call("get"), call("write", text=text), "ok"):
        play(record=tmp_path)
    assert "hunter" not in stored(tmp_path)
    assert play(replay=tmp_path, run_tools=True).calls[0].output == CONFIG
    assert saved == [text, text]


@pytest.mark.parametrize("other", ["${DB_PASSWORD}", KEY])
def test_replay_and_diff_tell_a_secret_from_its_name_and_from_another(
    tmp_path, monkeypatch, cli, other
):
    monkeypatch.setenv("DB_PASSWORD", PASSWORD)
    with scripted("ok", "ok"):
        Agent("m").run(f"Use {PASSWORD}.", record=tmp_path / "a")
        Agent("m").run(f"Use {other}.", record=tmp_path / "b")
    assert cli("diff", tmp_path / "a", tmp_path / "b").exit_code == 1
    with pytest.raises(ReplayMismatch) as caught:
        Agent("m").run(f"Use {other}.", replay=tmp_path / "a")
    assert not re.search("hunter|4f9a", str(caught.value))


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        ("Server=db;Password=hunter2 x&y;Timeout=5", "Server=db;Password=${DB.Password};Timeout=5"),
        ("host=db password=ab;hunter2 port=1", "host=db password=${DB.password} port=1"),
        ("db:6379,password=hunter2-x,ssl=True", "db:6379,password=${DB.password},ssl=True"),
        ("app:hunter2-x@tcp(db)/app", "app:${DB.password}@tcp(db)/app"),
        (
            '{"Authorization": "Bearer hunter2-x"}',
            '{"Authorization": "Bearer ${DB.Authorization}"}',
        ),
        ("Driver={x};Pwd={a}};hunter2}", "Driver={x};Pwd={${DB.Pwd}}"),
        ("host=db password='hunter2 xy' port=1", "host=db password='${DB.password}' port=1"),
        ("-Ddb.password=hunter2-x -Xmx1g", "-Ddb.password=${DB.-Ddb.password} -Xmx1g"),
    ],
)
def test_a_part_of_a_variable_is_a_secret_with_its_own_name(
    tmp_path, monkeypatch, caplog, value, shown
):
    monkeypatch.setenv("DB", value)
    get = tool(fail(ValueError(value)), name="get", description="Get.")
    with scripted(call("get"), "ok"):
        result = Agent("m", [get]).run("go", record=tmp_path)
    assert result.calls[0].output == f"Error: ValueError: {shown}"
    assert "hunter" not in stored(tmp_path) + caplog.text


def test_a_secret_in_a_large_result_takes_little_more_memory(tmp_path, monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", PASSWORD)

    def peak(text):
        agent = Agent("m", [returning(text)])
        with scripted(call("get"), "ok"):
            tracemalloc.start()
            try:
                agent.run("go", record=tmp_path / str(len(text)))
                return tracemalloc.get_traced_memory()[1]
            finally:
                tracemalloc.stop()

    assert peak("x" * 5_000_000 + PASSWORD) < 1.35 * peak("x" * 5_000_000)
