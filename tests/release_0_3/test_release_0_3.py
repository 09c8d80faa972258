"""What release 0.3.0 stored still opens, replays and resumes with the programs that made it."""

import json

import pytest
from pydantic_core import to_jsonable_python

from ollama_agent import Paused, ReplayMismatch
from ollama_agent.testing import call, scripted
from tests.release_0_3 import programs
from tests.release_0_3.programs import HERE
from tests.support.pinned import assert_contains, requests_in

EXPECTED = json.loads((HERE / "expected.json").read_bytes())
PAUSE = json.loads((HERE / "router.expected.json").read_bytes())
FIXTURES = sorted(manifest.parent.name for manifest in HERE.glob("*/manifest.json"))
WITH_SECRETS = {"secret", "former_secrets"}


@pytest.fixture(autouse=True)
def environment(server, monkeypatch):
    monkeypatch.setenv("OLLAMA_HOST", server.url)
    monkeypatch.setenv("SHOP_API_KEY", "sk-shop-4f9a77c1")
    monkeypatch.setenv("DATABASE_URL", "postgres://shop:hunter2-db@db/shop")
    monkeypatch.setenv("COOKIE_DOMAIN", "acme-shop.example")


def outcome(name, **fixture):
    """What a program returns, or the result in its pause, as JSON values."""
    try:
        result = getattr(programs, name)(**fixture)
    except Paused as paused:
        return {"error": "Paused", **to_jsonable_python(paused.result)}
    return result if isinstance(result, dict) else {"error": None, **to_jsonable_python(result)}


@pytest.mark.parametrize("name", sorted(EXPECTED.keys() - WITH_SECRETS - {"in_json"}))
def test_a_program_gets_what_it_got_when_it_recorded(name, server):
    today = outcome(name, replay=HERE / name)
    assert_contains(today, EXPECTED[name])
    assert server.headers == []


@pytest.mark.parametrize("name", ["router_resumes", "inner_unknown", "final", "image"])
def test_a_program_sends_the_bytes_that_it_sent_when_it_recorded(name, tmp_path):
    outcome(name, replay=HERE / name, record=tmp_path / name)
    assert requests_in(tmp_path / name) == requests_in(HERE / name)


@pytest.mark.parametrize("name", ["agent_in_function", "embedding_in_tool"])
def test_what_a_tool_sent_replays_when_the_tool_runs(name, server):
    assert_contains(outcome(name, replay=HERE / name, run_tools=True), EXPECTED[name])
    assert server.headers == []


def test_a_run_in_json_names_the_upgrade_that_changed_its_words():
    with pytest.raises(ReplayMismatch, match="the upgrade is the likely cause"):
        programs.in_json(replay=HERE / "in_json")


def test_a_run_in_json_still_shows_its_calls_and_its_answer(cli):
    played = json.loads(cli("replay", HERE / "in_json", "--json").stdout)
    assert played["text"] == EXPECTED["in_json"]["text"]
    assert [each["name"] for each in played["calls"]] == [
        each["name"] for each in EXPECTED["in_json"]["calls"]
    ]


@pytest.mark.parametrize("name", FIXTURES)
def test_every_byte_is_shown(name, cli):
    shown = cli("show", HERE / name, "--raw").stdout_bytes
    assert all(file.read_bytes() in shown for file in (HERE / name).glob("0*"))


def test_a_routers_state_keeps_its_id_and_its_waiting_calls():
    with pytest.raises(Paused) as caught:
        programs.stored_router_resumes({})
    assert caught.value.id == PAUSE["id"]
    assert_contains(to_jsonable_python(caught.value.calls), PAUSE["calls"])


def test_a_routers_state_resumes_with_the_same_key_and_repeats_no_write(tmp_path):
    ask_again = call("billing", prompt="Refund 6 and 7.")
    with scripted(
        "Both are refunded.", ask_again, call("refund", order=6), "It was done.", "Done."
    ):
        programs.stored_router_resumes({PAUSE["calls"][0]["id"]: True}, record=tmp_path)
    assert requests_in(tmp_path) == requests_in(HERE / "stored_router_resumes")


def test_a_history_holds_back_its_inner_unknown_write():
    history = EXPECTED["inner_unknown"]["messages"]
    replies = call("billing", prompt="Again."), call("refund", order=408), "Unsure.", "Unsure."
    with scripted(*replies) as model:
        programs.inner_unknown(history)
    assert "Not repeated" in model.requests[2]["messages"][-1]["content"]


@pytest.mark.parametrize(
    ("key", "run_tools"),
    [
        ("sk-shop-4f9a77c1", False),
        ("sk-shop-4f9a77c1", True),
        ("another-key-00000000", False),
        ("another-key-00000000", "reads"),
        ("dummy", False),
    ],
)
def test_secrets_replay_with_any_value(key, run_tools, monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", key)
    result = programs.secret(replay=HERE / "secret", run_tools=run_tools)
    assert result.text == f"I saved {key}."
    assert result.calls[0].output == programs.read_settings()
    assert result.calls[-1].arguments == {"key": key}


def test_what_is_no_longer_a_secret_replays():
    result = programs.former_secrets(replay=HERE / "former_secrets")
    assert result.text == "I wrote to ada@example.com."


def test_a_substitute_takes_todays_value():
    result = programs.substitute("/home/today", replay=HERE / "substitute")
    assert result.text == "It has /home/today/notes.txt."


def test_a_changed_program_does_not_replay():
    with pytest.raises(ReplayMismatch):
        programs.final(replay=HERE / "in_json")
