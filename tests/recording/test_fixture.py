"""A fixture is read as what happened, whoever recorded it."""

import json
import random
import runpy
from pathlib import Path

import pytest
from pydantic import BaseModel

from ollama_agent import Agent, Client, DefinitionError, Recorder
from ollama_agent.evals import load_cases
from ollama_agent.events import Response, Thinking
from ollama_agent.recording.store import load
from ollama_agent.testing import call, error, reply, scripted
from ollama_agent.wire import messages as wire
from tests.support.helpers import Bank, approve_all, defer, fail, pause

PRICES = {"hat": "399", "bag": "1420", "cap": "99"}
QUESTION = wire.user("How much?")


def search() -> str:
    """Search."""
    return "Found."


class Choice(BaseModel):
    name: str


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def printed(cli, *command):
    return json.loads(cli(*command, "--json").stdout)


def results(cli, fixture):
    steps = printed(cli, "show", fixture)["steps"]
    return [[(each["arguments"]["item"], each["result"]) for each in s["calls"]] for s in steps]


def ask(recorder, messages, line):
    """Send one request as another client would, and return the reply's message."""
    with scripted(line):
        return Client().chat({"model": "m", "messages": messages}, record=recorder)["message"]


def answers(message, order=list):
    return [
        wire.result(each["id"], "price", PRICES[each["function"]["arguments"]["item"]])
        for each in order(message["tool_calls"])
    ]


def record_parallel(folder, change):
    with Recorder(folder) as recorder:
        made = ask(recorder, [QUESTION], [call("price", item="hat"), call("price", item="bag")])
        ask(recorder, [QUESTION, made, *change(made)], "Done.")


def test_results_in_reverse_order_stand_under_their_own_calls(cli):
    record_parallel("f", lambda made: answers(made, reversed))
    assert results(cli, "f") == [[("hat", "399"), ("bag", "1420")], []]
    assert [each.result for each in load_cases("f")[0].calls] == ["399", "1420"]


def test_swapped_ids_are_a_difference(cli):
    def swapped(made):
        hat, bag = answers(made)
        return [
            hat | {"tool_call_id": bag["tool_call_id"]},
            bag | {"tool_call_id": hat["tool_call_id"]},
        ]

    record_parallel("right", answers)
    record_parallel("swapped", swapped)
    assert results(cli, "swapped")[0] == [("hat", "1420"), ("bag", "399")]
    assert cli("diff", "right", "swapped").exit_code == 1
    assert cli("diff", "right/002.request.json", "swapped/002.request.json").exit_code == 1


@pytest.mark.parametrize("seed", range(20))
def test_interleaved_conversations_with_one_question_keep_their_own_results(cli, seed):
    chance, expected = random.Random(seed), []
    conversations = [([QUESTION], chance.randint(1, 3)) for _ in range(chance.randint(2, 4))]
    Path("f").mkdir()
    while conversations:
        messages, rounds = conversations.pop(chance.randrange(len(conversations)))
        number = len(expected) + 1
        items = chance.choices(list(PRICES), k=chance.randint(1, 3)) if rounds else []
        calls = [wire.call(f"{number}.{at}", "price", {"item": x}) for at, x in enumerate(items)]
        made = wire.assistant("" if calls else "Done.", calls=calls)
        Path(f"f/{number:03}.request.json").write_text(json.dumps({"messages": messages}))
        Path(f"f/{number:03}.response.json").write_text(json.dumps({"message": made, "done": True}))
        expected.append([(item, each["id"]) for item, each in zip(items, calls, strict=True)])
        if calls:
            told = [wire.result(each["id"], "price", each["id"]) for each in calls]
            chance.shuffle(told)
            conversations.append(([*messages, made, *told], rounds - 1))
    assert results(cli, "f") == expected


@pytest.mark.parametrize("has_readings", [True, False], ids=["today", "0.2.0"])
def test_a_typed_answer_that_looks_like_a_call_is_the_answer(cli, run, has_readings):
    with scripted("I would search.", answer := '{"name": "search"}'):
        assert run(Agent("m", [search]), output=Choice, record="f").output.name == "search"
    if not has_readings:
        manifest = json.loads(Path("f/manifest.json").read_text())
        del manifest["runs"][0]["settings"]
        for exchange in manifest["exchanges"]:
            del exchange["reading"]
        Path("f/manifest.json").write_text(json.dumps(manifest))
    played = printed(cli, "replay", "f")
    assert (played["text"], played["calls"]) == (answer, [])
    assert "recovered" not in cli("show", "f").stdout


def test_a_reply_is_shown_as_the_run_read_it_whatever_todays_parser_says(monkeypatch):
    with scripted('<think>Hm.</think>{"name": "search", "arguments": {}}', "Done."):
        Agent("m", [search]).run("go", record="f")
    monkeypatch.delattr("ollama_agent.calling.recovery.parse")
    reading = load("f").steps[0].reading
    assert (reading.text, reading.thinking) == ("", "Hm.")
    assert [(each.name, each.recovered) for each in reading.calls] == [("search", True)]


def test_the_answer_of_an_agent_inside_a_tool_is_not_the_fixtures(cli):
    with Recorder("f") as recorder, scripted(call("delegate"), "Inner.", "Outer."):

        def delegate() -> str:
            """Delegate."""
            return Agent("m").run("go", record=recorder).text

        Agent("m", [delegate]).run("go", record=recorder)
    assert cli("replay", "f").stdout == "Outer.\n"


READER = """
from ollama_agent import Agent

def read(page: int) -> str:
    "Read."
    return "words " * 200

agent = Agent("m", [read], options={"num_ctx": 512, "seed": 1})
"""


def test_a_chat_of_one_turn_that_dropped_a_result_replays(cli):
    Path("reader.py").write_text(READER)
    full = error(400, "the input length exceeds the context length")
    with scripted(call("read", page=1), call("read", page=2), full, "Done."):
        chat = cli("chat", "--agent", "reader.py", "--record", "f", input="go\n")
    assert "dropped 1 old tool result" in chat.stderr
    played = cli("replay", "f", "--agent", "reader.py")
    assert (played.exit_code, played.stdout) == (0, "Done.\n")


def test_a_run_with_its_own_options_replays_and_the_agents_are_still_checked(cli):
    Path("reader.py").write_text(READER)
    with scripted("Done."):
        runpy.run_path("reader.py")["agent"].run("go", options={"temperature": 0.5}, record="f")
    assert cli("replay", "f", "--agent", "reader.py").stdout == "Done.\n"
    assert cli("replay", "f", "--agent", "reader.py", "--option", "temperature=1").exit_code == 1
    Path("reader.py").write_text(READER.replace('"seed": 1', '"seed": 22'))
    assert "options.seed" in cli("replay", "f", "--agent", "reader.py").stderr


@pytest.mark.parametrize("last_event", [Thinking, Response])
def test_a_whole_reply_is_stored_before_it_is_shown_and_read_even_if_the_run_ends(last_event):
    said = reply('<think>Hm.</think>{"name": "search", "arguments": {}}', thinking="So.")
    with scripted(said), Agent("m", [search]).events("go", record="f") as events:
        next(event for event in events if isinstance(event, last_event))
        reading = load("f").steps[0].reading  # As a kill at this point would leave it.
    assert (reading.thinking, [each.name for each in reading.calls]) == ("So.\nHm.", ["search"])


@pytest.mark.parametrize("mistyped", ["read", ""])
def test_a_mistyped_run_tools_is_refused_while_recording_too(mistyped):
    with scripted(), pytest.raises(DefinitionError, match="run_tools"):
        Agent("m").run("go", record="f", run_tools=mistyped)


@pytest.mark.parametrize("was_killed", [False, True])
def test_a_conversation_keeps_the_write_that_a_resume_was_interrupted_in(was_killed):
    agent = Agent("m", [Bank([fail(KeyboardInterrupt())]).tool], approve=defer)
    with scripted(call("pay", amount=5)):
        paused = pause(agent.run, "Pay.", record="f")
        with pytest.raises(KeyboardInterrupt), Recorder("g", after=load("f")) as recorder:
            agent.resume(paused.state, approve_all(paused), record=recorder)
    manifest = json.loads(Path("g/manifest.json").read_text())
    if was_killed:
        del manifest["runs"][1]["messages"]
        Path("g/manifest.json").write_text(json.dumps(manifest))
    question, _, result = load("g").conversation()
    assert (question["content"], result["status"]) == ("Pay.", "unknown")
