"""Comparing across endpoints, calling modes and agents, and replaying where values change."""

import json
import re

import pytest

from ollama_agent import Player, Recorder, ReplayMismatch, Tool
from tests.support.endpoints import completion, write_fixture
from tests.support.fake import Say, call, line
from tests.support.helpers import plus, returning, yes

USER = {"role": "user", "content": "Add"}


def in_json(name, /, **arguments):
    return json.dumps({"function": name, "parameters": arguments})


def reply(text):
    return json.dumps({"reply": text})


# Endpoints


@pytest.fixture
def native(tmp_path):
    def recording(**fields):
        payload = {"model": "m", "messages": [USER], "stream": False} | fields
        body = line(Say("Hi").chunks(payload)[0])
        return write_fixture(tmp_path / "native", ("/api/chat", payload, body))

    return recording


@pytest.fixture
def openai(tmp_path):
    def recording(**fields):
        payload = {"model": "m", "messages": [USER]} | fields
        (body,) = completion(False, "Hi").parts
        return write_fixture(tmp_path / "openai", ("/v1/chat/completions", payload, body))

    return recording


def test_diff_says_that_v1_fills_in_a_temperature(cli, native, openai):
    said = cli("diff", native(), openai()).stdout
    assert "With no `temperature`, /v1/chat/completions uses 1.0" in said


def test_diff_is_silent_on_sampling_that_both_sides_set(cli, native, openai):
    sampling = {"temperature": 0, "top_p": 0.9}
    said = cli("diff", native(options=sampling), openai(**sampling)).stdout
    assert said == "No differences.\n"


@pytest.mark.parametrize(
    ("field", "value", "is_ignored"),
    [
        ("text", {"format": {"type": "json_object"}}, True),
        ("text", {"format": {"type": "json_schema", "schema": {"type": "object"}}}, False),
        ("truncation", "auto", True),
    ],
)
def test_diff_knows_what_responses_ignores(cli, tmp_path, field, value, is_ignored):
    plain = {"model": "m", "input": "Add"}
    (tmp_path / "a.json").write_text(json.dumps(plain))
    (tmp_path / "b.json").write_text(json.dumps(plain | {field: value}))
    said = cli("diff", tmp_path / "a.json", tmp_path / "b.json").stdout
    assert (f"Ollama ignores the field '{field}'" in said) == is_ignored


FROM_PACKAGE = [
    USER,
    {"role": "assistant", "tool_calls": [{"function": {"name": "plus", "arguments": {"x": 1}}}]},
    {"role": "tool", "content": "2", "tool_name": "plus"},
]


def from_v1(**content):
    made = {"id": "c1", "type": "function", "function": {"name": "plus", "arguments": '{"x": 1}'}}
    calling = {"role": "assistant", "tool_calls": [made], **content}
    return [USER, calling, {"role": "tool", "content": "2", "tool_call_id": "c1"}]


@pytest.mark.parametrize("content", [{}, {"content": None}, {"content": ""}])
def test_no_content_is_the_same_as_an_empty_one(cli, native, openai, content):
    first = native(messages=FROM_PACKAGE, tools=[])
    second = openai(messages=from_v1(**content))
    assert cli("diff", first, second).exit_code == 0


def test_no_content_differs_from_a_text(cli, native, openai):
    first = native(messages=FROM_PACKAGE)
    second = openai(messages=from_v1(content="Adding."))
    assert cli("diff", first, second).exit_code == 1


# Calling modes


@pytest.mark.parametrize(
    ("y", "answer", "verdict"),
    [
        (2, "Three", "The calls are the same, and the answer is the same."),
        (2, "3", "The calls are the same, and the answer differs."),
        (5, "Three", "The calls differ, and the answer is the same."),
        (5, "Six", "The calls differ, and the answer differs."),
    ],
)
def test_diff_of_two_modes_first_says_what_came_of_them(
    cli, server, make, tmp_path, y, answer, verdict
):
    server.script(call("plus", x=1, y=2), "Three", in_json("plus", y=y, x=1), reply(answer))
    make(plus).run("Add", record=tmp_path / "a")
    make(plus, calling="json").run("Add", record=tmp_path / "b")
    first, *_ = cli("diff", tmp_path / "a", tmp_path / "b").stdout.splitlines()
    assert first == f"The calling modes differ: native and json. {verdict}"


# Routers


@pytest.fixture
def routers(server, make, tmp_path):
    """Two runs of a router. In the first, its agent takes one more step."""

    def clerk(task: str) -> str:
        """Ask the clerk."""
        return make(plus).run(task).text

    server.script(
        call("clerk", task="Add"), call("plus", x=1, y=3), call("plus", x=4, y=1), "5", "Five"
    )
    make(clerk).run("Go", record=tmp_path / "long")
    server.script(call("clerk", task="Add"), call("plus", x=1, y=2), "3", "Three")
    make(clerk).run("Go", record=tmp_path / "short")
    return tmp_path / "long", tmp_path / "short"


def test_diff_of_routers_begins_inside_the_agent(cli, routers):
    said = cli("diff", *routers).stdout
    headings = re.findall(r"^step .*", said, re.M)
    assert said.startswith("First difference at step 2, inside clerk of step 1")
    assert headings[0] == "step 2 response, inside clerk of step 1"
    assert headings[-2:] == ["step 1 results", "step 4 response"]


def test_diff_of_routers_says_whose_step_only_one_has(cli, routers):
    assert ", only in the first (-)" in cli("diff", *routers).stdout


# A result that differs on every run


@pytest.fixture(params=["native", "json"])
def timed(request, server, make, tmp_path):
    """Records a run of some tests, and replays it with another time in the tool's result."""

    def agent(seconds):
        return make(returning(f"3 passed in {seconds}s"), calling=request.param)

    replies = {"native": [call("get"), "Fine"], "json": [in_json("get"), reply("Fine")]}
    server.script(*replies[request.param])
    agent(0.07).run("Test", record=tmp_path)

    def replay(prompt="Test", **rules):
        return agent(0.09).run(prompt, replay=Player(tmp_path, run_tools=True, **rules))

    return replay


def test_a_mismatch_in_a_result_names_ignore(timed):
    with pytest.raises(ReplayMismatch, match="give `ignore` a pattern"):
        timed()


def test_that_advice_helps(timed):
    assert timed(ignore=re.compile(r"in [\d.]+s")).text == "Fine"


def test_a_mismatch_in_the_prompt_does_not_name_ignore(timed):
    with pytest.raises(ReplayMismatch) as caught:
        timed("Test again")
    assert "`ignore`" not in str(caught.value)


# Substitution


@pytest.mark.parametrize("calling", ["native", "json"])
@pytest.mark.parametrize(
    ("recorded", "replayed"),
    [
        (12, 47),
        ("12", "47"),
        ("Order #12.", "Order #47."),
        (12.5, 12.5),
        (120, 120),
        ("12.50", "12.50"),
        ("3.12", "3.12"),
        ("AB12C", "AB12C"),
        ("12:30", "12:30"),
        ("12,50 EUR", "12,50 EUR"),
        ("12/05/2027", "12/05/2027"),
        ([12, 345], [47, 345]),
        ("2027-12-01", "2027-12-01"),
    ],
)
def test_a_write_gets_only_the_whole_value_mapped(
    server, make, tmp_path, calling, recorded, replayed
):
    written = []

    def refund(order: int, detail: int | float | str | list[int]) -> str:
        """Refund an order."""
        written.append((order, detail))
        return "Refunded."

    agent = make(Tool(refund, writes=True), approve=yes, calling=calling)
    if calling == "json":
        server.script(in_json("refund", order=12, detail=recorded), reply("Done"))
    else:
        server.script(call("refund", order=12, detail=recorded), "Done")
    with Recorder(tmp_path, substitute={"ORDER": 12}) as recorder:
        agent.run("Refund 12", record=recorder)
    agent.run("Refund 47", replay=Player(tmp_path, substitute={"ORDER": 47}, run_tools=True))
    assert written == [(12, recorded), (47, replayed)]


@pytest.mark.parametrize(("place", "length"), [(0, 600), (300, 600), (600, 600), (0, 480)])
@pytest.mark.parametrize(("then", "now"), [("a", "b" * 40), ("a" * 40, "b")])
def test_a_long_prompt_in_json_replays_with_a_path_of_another_length(
    server, make, tmp_path, place, length, then, now
):
    def prompt(folder):
        words = "w" * (length - len(str(tmp_path)))
        return f"{words[:place]} {folder} {words[place:]}"

    agent = make(plus, calling="json")
    server.script(in_json("plus", x=1, y=2), reply("Three"))
    with Recorder(tmp_path / "f", substitute={"FOLDER": tmp_path / then}) as recorder:
        agent.run(prompt(tmp_path / then), record=recorder)
    player = Player(tmp_path / "f", substitute={"FOLDER": tmp_path / now})
    assert agent.run(prompt(tmp_path / now), replay=player).text == "Three"
