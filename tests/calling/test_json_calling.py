"""Calls under a grammar, with no `tools` array."""

import json
import re
from decimal import Decimal
from typing import Annotated, Any, Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, Field

from ollama_agent import Agent, DefinitionError, IncompleteReply, Tool, testing, tool
from ollama_agent.calling import in_json
from ollama_agent.calling.modes import offered_tools
from ollama_agent.evals import Case, evaluate
from ollama_agent.events import Adjusted, Text, Thinking
from tests.support.fake import Say, call
from tests.support.helpers import Bank, approve_all, defer, pause, plus, returning, statuses, yes
from tests.support.in_json import allows, answer, calling

ADD = calling("plus", x=1, y=2)


@pytest.fixture
def make(make):
    return lambda *tools, **settings: make(*tools, **{"calling": "json"} | settings)


def without_ids(messages):
    return json.loads(json.dumps(messages).replace("call_2_0", "id0"))


def test_a_run_looks_the_same_in_both_modes(server, make, run, engine):
    server.script(ADD, answer('It is "3".\n'), call("plus", x=1, y=2), 'It is "3".\n')
    result, shown = run(make(plus, system="Be brief.")), run.shown
    native = run(make(plus, system="Be brief.", calling="native"))
    assert without_ids(result.messages) == native.messages
    assert (result.calls[0].recovered, shown) == (False, result.text * run.streams)
    first, second = server.requests[:2]
    assert not {"tools", "logprobs"} & first.keys()
    assert first["messages"][0]["content"].startswith("Be brief.")
    assert "plus(x: integer, y: integer): Add." in first["messages"][0]["content"]
    *before, made, told = second["messages"]
    assert before == first["messages"]
    assert made == {"role": "assistant", "content": ADD}
    assert told["role"] == "user"
    assert allows(first, ADD) and allows(first, answer("3")) and not allows(first, calling("other"))


def test_the_answer_streams_and_thinking_works(server, make):
    server.script(Say(answer("One two three four"), thinking="Hmm, so."))
    with make(plus).stream("go") as events:
        seen = [event for event in events if isinstance(event, Text | Thinking)]
    assert [type(each) for each in seen].count(Text) > 3
    assert (events.result.thinking, events.result.text) == ("Hmm, so.", "One two three four")


def test_a_reply_that_escaped_the_grammar_by_not_thinking_is_asked_for_again(server, make):
    server.shown["capabilities"].append("thinking")
    server.script(f"{ADD}\n{answer('4')}", ADD, answer("3"))
    assert make(plus).run("go").text == "3"
    first, second, third = server.requests
    assert (second, third["think"]) == (first | {"think": False}, False)
    server.script(Say(ADD[:-2], thinking="Hmm."), answer("3"))
    make(plus).run("go")
    assert "think" not in server.requests[-1]


@given(st.text(), st.booleans(), st.lists(st.integers(1, 4), min_size=1))
def test_a_streamed_answer_is_the_answer_wherever_it_is_cut(text, is_ascii, sizes):
    for is_typed, value in ((False, text), (True, {"a": {"b": text}})):
        whole = json.dumps({"reply": value}, ensure_ascii=is_ascii, indent=sizes[0] % 2 or None)
        stream, shown, at = in_json.AnswerStream(is_typed), "", 0
        while at < len(whole):
            size = sizes[at % len(sizes)]
            shown, at = shown + stream.take(whole[at : at + size]), at + size
        read, _ = in_json.read(whole, is_typed)
        assert (json.loads(read) if is_typed else read) == value
        assert read.startswith(shown) and not read[len(shown) :].strip("} \n")


class Total(BaseModel):
    total: Decimal


def test_a_typed_answer_needs_no_extra_request(server, make, run):
    server.script(ADD, '{"reply": {"total": 12345678901234567890123}}')
    result = run(make(plus), output=Total)
    assert (result.output.total, len(server.requests)) == (12345678901234567890123, 2)
    assert run.shown == result.text * run.streams
    assert allows(server.requests[0], answer({"total": 3}))
    assert not allows(server.requests[0], answer("three"))


def test_a_typed_answer_that_does_not_fit_is_corrected(server, make, run):
    server.script(answer({"total": "many"}), answer({"total": 3}))
    assert run(make(plus), output=Total).output == Total(total=3)
    assert server.requests[1]["messages"][-2]["content"] == answer({"total": "many"})


def test_a_correction_does_not_take_the_place_of_the_question(server, make, run):
    server.script(answer(""), ADD, answer("3"))
    run(make(plus), "Add them")
    assert "My request: Add them" in server.requests[2]["messages"][-1]["content"]


def test_a_repeated_write_is_refused_aloud(server, make, run):
    server.script(*[calling("pay", amount=5)] * 2, answer("Paid."))
    assert statuses(run(make(Bank().tool, approve=yes))) == ["ok", "denied"]
    assert "already done" in server.requests[2]["messages"][-1]["content"]


def test_calls_are_validated_approved_and_paused(server, make, run, tmp_path):
    bank = Bank()
    agent = make(bank.tool, approve=defer)
    server.script(*[calling("pay", amount=f"lots{n}") for n in range(3)], calling("pay", amount=5))
    paused = pause(run, agent, record=tmp_path)
    server.script(answer("Paid."))
    result = run.resume(agent, paused.state, approve_all(paused), record=tmp_path)
    assert (statuses(result), bank.paid) == (["invalid"] * 3 + ["ok"], [5])


def test_tool_choice(server, make, run):
    agent = make(plus, returning(1))
    server.script(ADD, answer("3"), "Hello")
    history = run(agent, tool_choice="plus").messages
    assert [allows(server.requests[0], each) for each in (ADD, calling("get"), answer(""))] == [
        *(True, False, False)
    ]
    assert run(agent, tool_choice="none", history=history).text == "Hello"
    assert "format" not in server.requests[2]
    assert {each["role"] for each in server.requests[2]["messages"]} == {"user", "assistant"}


@pytest.mark.parametrize("settings", [{"single_round": True}, {"max_steps": 2}])
def test_the_last_request_allows_only_the_answer(server, make, run, settings):
    server.script(ADD, answer("3"))
    run(make(plus, **settings))
    assert not allows(server.requests[1], ADD)
    assert server.requests[1]["messages"][0] == server.requests[0]["messages"][0]


@pytest.mark.parametrize("mode", ["native", "json"])
def test_a_repeated_read_runs_for_as_long_as_its_result_changes(server, make, run, mode):
    rolls = iter([3, 5, 2, 6])

    def roll() -> int:
        """Roll a die."""
        return next(rolls)

    server.script(*[calling("roll") if mode == "json" else call("roll")] * 4, "Done.")
    result = run(make(roll, calling=mode))
    assert [each.output for each in result.calls] == [3, 5, 2, 6]
    assert "roll" in offered_tools(server.requests[-1])


def test_no_write_is_offered_straight_after_a_read_that_gave_nothing_new(server, make, run, caplog):
    pay = calling("pay", amount=3)
    server.script(ADD, ADD, calling("plus", x=0, y=3), pay, answer("Paid."))
    assert statuses(run(make(plus, Bank().tool, approve=yes))) == ["ok"] * 4
    assert [allows(request, pay) for request in server.requests[:4]] == [True, True, False, True]
    assert "offered no write" not in caplog.text


def test_the_caller_is_warned_of_an_answer_that_could_not_write(server, make, run, caplog):
    server.script(ADD, ADD, answer("Saved."))
    run(make(plus, Bank().tool, approve=yes))
    assert "offered no write" in caplog.text


def test_a_repeatable_read_keeps_the_writes_on_offer(server, make, run):
    server.script(calling("get"), calling("get"), answer("One."))
    run(make(returning(1, repeatable=True), Bank().tool, approve=yes))
    assert allows(server.requests[2], calling("pay", amount=3))


@pytest.mark.parametrize("mode", ["native", "json"])
def test_the_caller_is_told_when_repeats_leave_only_the_answer(server, make, run, caplog, mode):
    events = []
    server.script(*[ADD if mode == "json" else call("plus", x=1, y=2)] * 3, "Saved.")
    run(make(plus, Bank().tool, calling=mode, approve=yes, on_event=events.append))
    assert offered_tools(server.requests[3]) == {}
    reasons = [each.reason for each in events if isinstance(each, Adjusted)]
    assert "asked to answer without tools" in reasons[0]
    assert "offered no write" in caplog.text


def test_examples_and_a_native_history_are_rewritten_and_warming_sends_the_same_start(server, make):
    server.script(Say("Adding.", [("plus", {"x": 1, "y": 2}), ("plus", {"x": 3, "y": 4})]), "10")
    native = make(plus, calling="native").run("Add").messages
    server.script("{", answer("ok"))
    agent = make(plus, examples=[native])
    agent.warm()
    agent.run("go", history=native)
    warmed, sent = (request["messages"] for request in server.requests[2:])
    assert [each["content"] for each in sent if each["role"] == "assistant"] == [
        *(f"Adding.\n{ADD}", calling("plus", x=3, y=4), answer("10"))
    ] * 2
    assert warmed[:-1] == sent[: len(warmed) - 1]


@pytest.mark.parametrize("text", [ADD[:-3], '{"reply": "cut', '{"function": 3}', answer("")])
def test_a_server_that_ignores_the_grammar_gets_nothing_broken_through(server, make, run, text):
    server.respond = lambda request: Say(text)
    with pytest.raises(IncompleteReply):
        run(make(plus))


def test_a_script_works_in_either_mode():
    with testing.scripted(testing.call("plus", x=1, y=2), "Three."):
        result = Agent("m", [plus], calling="json").run("go")
    assert (statuses(result), result.text) == (["ok"], "Three.")


@pytest.mark.parametrize(
    ("capabilities", "faults", "cause"),
    [
        (["completion"], set(), "lacks the `tools` capability"),
        (["completion"], {"no system"}, "lacks the `tools` capability"),
        (["completion", "tools"], {"no calls"}, "drops the calls"),
        (["completion", "tools"], {"no system", "no tool"}, "system text and the results"),
    ],
)
def test_auto_takes_json_where_an_array_cannot_work(
    server, make, run, cli, tmp_path, capabilities, faults, cause
):
    server.shown["capabilities"], server.faults, events = capabilities, faults, []
    server.script(ADD, answer("3"))
    agent = make(plus, calling="auto", on_event=events.append)
    result = run(agent, record=tmp_path)
    assert [cause in each.reason for each in events if isinstance(each, Adjusted)] == [True]
    assert server.requests[0]["messages"][0]["role"] == (
        "user" if "no system" in faults else "system"
    )
    assert run(Agent("m", [plus]), replay=tmp_path) == result
    doctor = cli("doctor", "--host", server.url, "--model", "m")
    assert (doctor.exit_code, cause in doctor.stdout) == (0, True)
    assert cli("doctor", "--host", server.url, "--calling", "native").exit_code == 1


@pytest.mark.parametrize("faults", [set(), {"garbled", "hiding"}, {"garbled", "forgetful"}])
def test_auto_keeps_the_array_wherever_it_works(server, make, faults):
    server.faults = faults
    server.script(*[call("plus", x=1, y=2), "3"] * 2)
    for mode in ("auto", "native"):
        make(plus, calling=mode).run("go")
    assert server.bodies[:2] == server.bodies[2:] and "tools" in server.requests[0]


def test_an_unknown_mode_is_refused():
    with pytest.raises(DefinitionError, match="`calling` must be"):
        Agent(calling="xml")


def test_a_recording_is_shown_compared_forked_and_rerun(server, make, cli, tmp_path):
    for name, result in (("a", "one"), ("b", "two")):
        server.script(calling("get"), answer("Done."))
        make(returning(result)).run("go", record=tmp_path / name)
    shown = json.loads(cli("show", tmp_path / "a", "--json").stdout)["steps"]
    assert [(step["tools"], step["text"], step["added"]) for step in shown] == [
        *((["get"], "", []), (["get"], "Done.", []))
    ]
    assert shown[0]["calls"][0]["result"] == "one"
    differences = cli("diff", tmp_path / "a", tmp_path / "b")
    assert (differences.exit_code, "two" in differences.stdout) == (1, True)

    edited = tmp_path / "a" / "002.request.json"
    edited.write_text(edited.read_text().replace("get: one", "get: edited"))
    server.script(answer("Done."), calling("get"), answer("Other words."))
    assert make(returning("")).run("go", fork=tmp_path / "a", at=1).calls[0].output == "edited"
    assert cli("rerun", tmp_path / "b", "--host", server.url).exit_code == 0


def test_an_evaluation_compares_the_modes(server, make, cli, tmp_path):
    def respond(request):
        is_first = request["messages"][-1]["content"] == "go"
        return Say("No." if "tools" in request else ADD if is_first else answer("3"))

    server.respond = respond
    cases = [Case(prompt="go", answer_contains=["3"])]
    native, in_json = evaluate(
        make(plus), cases, calling=["native", "json"], record=tmp_path
    ).models
    assert [(each.model, each.passed) for each in (native, in_json)] == [
        *(("m (native)", 0), ("m (json)", 1))
    ]
    assert in_json.comparison.fixed == ["case-1"]
    modes = "--calling", "native", "--calling", "json"
    printed = cli("eval", "shop", "--agent", "shop", "--host", server.url, *modes).stdout
    assert "(native)" in printed and "(json)" in printed


class Node(BaseModel):
    name: Annotated[str, Field(pattern=r"\d+", max_length=5000)]
    children: list["Node"] = []


def odd(node: Node, anything, tags: dict[str, Any], pair: tuple[int, str], level: Literal[1, "a"]):
    """Take odd things."""


def keywords(schema):
    for key, value in schema.items():
        yield key
        inner = value.values() if key == "properties" else value if key == "anyOf" else [value]
        yield from (word for each in inner if isinstance(each, dict) for word in keywords(each))


def test_no_schema_reaches_the_grammar_with_what_could_crash_it(server, make):
    properties = {"a": {"description": "Any."}, "b": {"not": {"type": "string"}}, "c": {"enum": []}}
    properties["d"] = {"type": "integer", "minimum": 5, "maximum": 2}
    properties["e"] = {"type": "array", "items": {}, "minItems": 5, "maxItems": 2}
    open_ended = {"properties": properties, "additionalProperties": True}
    by_hand = Tool.from_schema({"name": "h", "description": "H.", "parameters": open_ended}, dict)
    server.script(answer("ok"))
    make(tool(odd), by_hand).run("go")
    (request,) = server.requests
    assert set(keywords(request["format"])) <= {
        "anyOf",
        "type",
        "properties",
        "required",
        "enum",
        "items",
    }
    values = {"node": {"name": "1"}, "anything": 3, "tags": {"a": 1}, "pair": [1, "a"], "level": 1}
    assert allows(request, calling("odd", **values))
    assert not re.search(r'"(?:enum|anything|items)": (?:\[\]|\{\})', json.dumps(request["format"]))


def test_a_schema_too_large_for_the_grammar_is_left_open_and_still_validated(server, make):
    wide = {"properties": {f"p{number}": {"type": "integer"} for number in range(300)}}
    large = Tool.from_schema({"name": "wide", "description": "W.", "parameters": wide}, dict)
    server.script(calling("wide", p1="x"), answer("ok"))
    assert statuses(make(large, plus).run("go")) == ["invalid"]
    assert allows(server.requests[0], calling("wide", p1="x"))
    assert not allows(server.requests[0], calling("plus", x="x", y=1))
