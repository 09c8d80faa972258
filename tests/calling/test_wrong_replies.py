"""Replies that look like an answer or a call, and are something else."""

import json
from typing import Any

import pytest
from pydantic import BaseModel

from ollama_agent import InvalidAnswer
from tests.support.fake import Say, call
from tests.support.helpers import plus, statuses
from tests.support.in_json import answer

CALL = '{"name": "plus", "arguments": {"x": 1, "y": 2}}'
IN_JSON = '{"function": "plus", "parameters": {"x": 1, "y": 2}}'
LONG_ID, CUT_ID = 1234567890123456789, 1234567890123456


def as_text(text):
    return Say(text, raw=text)


@pytest.mark.parametrize(
    "text",
    [
        "{}",
        "```json\n{ }\n```",
        '{"name": null, "parameters": null}',
        '{"name": "", "arguments": {"x": 1}}',
        'Thought: add.\nAction: plus\nAction Input: {"x": 1, "y": 2}\nObservation: 4\nIt is 4.',
        "Action: plus\nAction Input: 1 and 2\nObservation: 4",
        '<tools>\n{"function": {"name": "plus", "description": "Add."}}\n</tools>',
    ],
)
def test_a_failed_call_is_asked_for_again_under_the_grammar(server, make, run, text):
    server.script(as_text(text), IN_JSON, "Three")
    result = run(make(plus))
    assert [each.output for each in result.calls] == [3]
    assert result.text == "Three"


@pytest.mark.parametrize(
    "text",
    [
        '```json\n{"name": "ResNet 50", "parameters": {"depth": 50}}\n```',
        '{"name": null}',
        '{"name": null, "age": 3}',
        "Action: call the bank\nObservation: nobody answered",
        "A trace looks like this:\n```\nAction: plus\nObservation: 3\n```\nThat is all.",
    ],
)
def test_an_answer_of_a_similar_shape_stands(server, make, run, text):
    server.script(as_text(text))
    result = run(make(plus))
    assert result.text == text
    assert result.calls == []


@pytest.mark.parametrize("stray", ["\u4fbe\n", "ronics\n", "."])
def test_a_call_with_a_stray_word_for_its_opening_tag_runs(server, make, run, stray):
    server.script(as_text(f"{stray}{CALL}\n</tool_call>"), "Three")
    assert [each.output for each in run(make(plus)).calls] == [3]


def test_a_sentence_before_a_closing_tag_runs_nothing(server, make, run):
    server.script(as_text(f"I would write {CALL}</tool_call>"), "Three")
    assert run(make(plus)).calls == []


def test_a_call_that_is_text_for_the_second_time_is_asked_for_under_the_grammar(server, make, run):
    raw = as_text(f"I will add them. {CALL}")
    server.script(raw, raw, IN_JSON, answer("Three"))
    assert statuses(run(make(plus))) == ["ok"]
    assert ["format" in request for request in server.requests] == [False, False, True, True]


def test_an_answer_that_quotes_a_call_stands_in_the_end(server, make, run):
    server.respond = lambda request: as_text(f"You would write {CALL}")
    result = run(make(plus))
    assert result.text == f"You would write {CALL}"
    assert result.calls == []


def test_the_placeholder_of_our_instructions_is_no_answer(server, make, run):
    server.script(answer("ANSWER"), answer("Three"))
    assert run(make(plus, calling="json")).text == "Three"


@pytest.mark.parametrize(
    ("text", "count"),
    [(IN_JSON.replace("parameters", "arguments"), 1), (f"{IN_JSON}\n{IN_JSON}", 2)],
)
def test_calls_from_a_server_that_ignores_the_format_are_read(server, make, run, text, count):
    server.script(text, answer("Three"))
    assert statuses(run(make(plus, calling="json"))) == ["ok"] * count


def test_a_word_before_the_reply_does_not_show_its_wrapper(server, make, run):
    server.script(f"Sure! {answer('Three')}")
    assert run(make(plus, calling="json")).text == "Three"
    assert "reply" not in run.shown


def test_a_call_that_words_only_quote_does_not_run(server, make, run):
    server.script(f"I could write {IN_JSON} for that.")
    assert run(make(plus, calling="json")).calls == []


@pytest.mark.parametrize(("given", "status"), [(LONG_ID, "invalid"), (CUT_ID, "ok")])
@pytest.mark.parametrize("forces", [False, True])
def test_a_number_that_the_grammar_cut_does_not_run(server, make, given, status, forces):
    arguments = {"x": CUT_ID, "y": 0}
    if forces:
        forced = [{"name": "plus", "arguments": each} for each in (arguments, {"x": 1, "y": 0})]
        server.script(*map(json.dumps, forced), "Done")
        result = make(plus).run(f"Add {given}", tool_choice="plus")
    else:
        server.script(json.dumps({"function": "plus", "parameters": arguments}), answer("Done"))
        result = make(plus, calling="json").run(f"Add {given}")
    assert result.calls[0].status == status


def test_a_number_of_that_length_runs_with_no_grammar(server, make):
    server.script(call("plus", x=CUT_ID, y=0), "Done")
    assert statuses(make(plus).run("Add a large number")) == ["ok"]


class Order(BaseModel):
    id: int = 0
    items: list = []
    note: Any = None


def test_a_number_that_the_grammar_cut_is_no_typed_answer(server, make):
    server.respond = lambda request: Say(json.dumps({"id": CUT_ID}))
    with pytest.raises(InvalidAnswer, match="16 digits"):
        make().run(f"The order is {LONG_ID}.", output=Order)


def test_a_field_of_any_type_has_every_type_in_the_grammar(server, make):
    server.script('{"items": [1], "note": "a"}')
    make().run("go", output=Order)
    fields = server.requests[0]["format"]["properties"]
    assert {"string", "array", "null"} <= set(fields["note"]["type"])
    assert "integer" in fields["items"]["items"]["type"]
