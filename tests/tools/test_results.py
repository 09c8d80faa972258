"""Results that are the answer, and results that hold images."""

import base64
import json
from datetime import date

import pytest
from pydantic import BaseModel

from ollama_agent import DefinitionError, Image, LimitReached, NotApplied, Tool, tool
from ollama_agent.events import Adjusted
from tests.support.fake import Say, call, together
from tests.support.helpers import (
    PAY,
    Bank,
    approve_all,
    defer,
    fail,
    pause,
    plus,
    returning,
    statuses,
    yes,
)

PNG = b"\x89PNG" + bytes(300)
ENCODED, LABEL = base64.b64encode(PNG).decode(), repr(Image(PNG))
GET, TRACK = call("get"), call("track", parcel="7")


class Parcel(BaseModel):
    id: str
    due: date


@tool(final=True)
def track(parcel: str) -> Parcel:
    """Track a parcel."""
    if parcel != "7":
        raise NotApplied("no such parcel")
    return Parcel(id=parcel, due=date(2030, 1, 2))


def test_a_final_result_is_the_answer(server, make, run, cli, tmp_path):
    server.script(call("track", parcel="8"), TRACK, "You are welcome.")
    result = run(make(track), record=tmp_path)
    assert (result.output, len(server.requests)) == (track("7"), 2)
    assert result.text == '{"id": "7", "due": "2030-01-02"}' == (run.shown or result.text)
    assert run(make(track), replay=tmp_path) == result
    assert cli("replay", tmp_path).stdout == f"{result.text}\n"
    assert f"answer    {result.text}" in cli("show", tmp_path).stdout
    make(track).run("Thanks", history=result.messages)
    assert [each["role"] for each in server.requests[2]["messages"][-3:]] == [
        "tool",
        "assistant",
        "user",
    ]


@pytest.mark.parametrize("beside", [TRACK, call("plus", x=1, y=1)])
def test_beside_other_calls_the_model_answers(server, make, beside):
    server.script(together(TRACK, beside), "Both.")
    result = make(track, plus).run("go")
    assert (result.text, result.output, statuses(result)) == ("Both.", None, ["ok", "ok"])


def test_with_output_a_result_must_fit(server, make):
    server.script(TRACK, TRACK, "Due soon.", "[1]")
    assert make(track).run("go", output=dict[str, str]).output == {"id": "7", "due": "2030-01-02"}
    assert make(track).run("go", output=list[int]).output == [1]


@pytest.mark.parametrize("calling", ["native", "json"])
def test_it_may_run_on_the_last_step(server, make, calling):
    def said(parcel):
        made = json.dumps({"function": "track", "parameters": {"parcel": parcel}})
        return call("track", parcel=parcel) if calling == "native" else Say(made)

    server.script(said("8"), said("7"), said("8"))
    assert make(track, max_steps=2, calling=calling).run("go").output.id == "7"
    assert "track" in json.dumps(server.requests[1].get("format", "track"))
    with pytest.raises(LimitReached):
        make(track, max_steps=1, calling=calling).run("go")


def test_a_final_write_answers_after_its_pause(server, make, run, tmp_path):
    agent = make(Bank(final=True).tool, approve=defer)
    server.script(PAY)
    for fixture in ({"record": tmp_path}, {"replay": tmp_path}):
        paused = pause(run, agent, **fixture)
        assert run.resume(agent, paused.state, approve_all(paused), **fixture).output == "paid"


def test_our_own_note_on_a_write_is_no_answer(server, make, tmp_path):
    bank = Bank([fail(TimeoutError())], final=True, reconcile=lambda **arguments: True)
    server.script(PAY, PAY, "It went through.")
    for fixture in ({"record": tmp_path}, {"replay": tmp_path}):
        assert make(bank.tool, approve=yes).run("go", **fixture).text == "It went through."


@pytest.mark.parametrize(
    ("value", "output"),
    [
        (Image(PNG), LABEL),
        (["Now:", Image(PNG)], ["Now:", LABEL]),
        ({"a": Image(PNG)}, {"a": LABEL}),
    ],
)
def test_a_model_with_vision_gets_an_image_as_the_users(server, make, run, tmp_path, value, output):
    server.script(together(GET, GET), "A cat.")
    result = run(make(returning(value)), record=tmp_path)
    *_, first, second, shown = server.requests[1]["messages"]
    assert (shown["role"], shown["images"]) == ("user", [ENCODED] * 2)
    assert "images" not in first | second and result.calls[0].output == output
    assert run(make(returning(value)), replay=tmp_path) == result


def test_in_json_an_image_comes_with_its_result(server, make):
    server.script('{"function": "get", "parameters": {}}', '{"reply": "A cat."}')
    make(returning(Image(PNG)), calling="json").run("go")
    assert server.requests[1]["messages"][-1]["images"] == [ENCODED]


def test_any_other_model_and_the_caller_are_told(server, make, caplog):
    server.shown["capabilities"].remove("vision")
    server.script(GET, "I cannot see it.", "Hi")
    seen, agent = [], make(returning(Image(PNG)))
    result = agent.run("go", on_event=seen.append)
    assert ENCODED not in json.dumps(server.requests)
    assert "was left out" in server.requests[1]["messages"][-1]["content"]
    assert "was left out" in result.calls[0].output and "lacks `vision`" in caplog.text
    assert any(isinstance(each, Adjusted) and "left out" in each.reason for each in seen)
    assert agent.run("Hi", history=result.messages).text == "Hi"


def test_an_image_outlasts_a_pause(server, make):
    agent = make(returning(Image(PNG)), Bank().tool, approve=defer)
    server.script(together(GET, PAY), "Done.")
    paused = pause(agent.run, "go")
    agent.resume(paused.state, approve_all(paused))
    assert server.requests[1]["messages"][-1]["images"] == [ENCODED]


def test_show_and_diff_print_a_size_and_a_digest(server, make, cli, tmp_path):
    for name, data in (("a", PNG), ("b", PNG + b"!")):
        server.script(GET, "A cat.")
        (file := tmp_path / f"{name}.png").write_bytes(data)
        make(returning(Image(file))).run("go", images=[Image(data)], record=tmp_path / name)
    assert LABEL.startswith("[image, 304 bytes, sha256 ")
    commands = ["show", "a"], ["diff", "a", "b"], ["textconv", "a/002.request.json"]
    for command, *paths in commands:
        printed = cli(command, *(tmp_path / path for path in paths)).stdout
        assert LABEL in printed and ENCODED[:20] not in printed


def test_a_final_image_replays_as_one(server, make, tmp_path):
    agent = make(Tool(returning(Image(PNG)), final=True))
    server.script(GET)
    assert agent.run("go", record=tmp_path).output == Image(PNG)
    assert agent.run("go", replay=tmp_path).output == Image(PNG)


@pytest.mark.parametrize("source", ["absent.png", 7, None])
def test_an_unreadable_image_says_what_to_give(source):
    with pytest.raises(DefinitionError, match="Pass a path or bytes"):
        Image(source)
