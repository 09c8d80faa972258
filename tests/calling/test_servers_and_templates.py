"""Requests under a grammar, on the servers and templates that treat one differently."""

import itertools
import re
from typing import Any

import pytest
from pydantic import BaseModel

from ollama_agent import Image, IncompleteReply
from tests.support.fake import Say, call
from tests.support.helpers import plus, statuses
from tests.support.in_json import answer, calling

ADD = calling("plus", x=1, y=2)
PNG = b"\x89PNG\r\n\x1a\n" + bytes(16)


@pytest.mark.parametrize("mode", ["json", "native"])
def test_the_models_own_system_text_is_kept_under_the_grammar(server, make, tmp_path, mode):
    server.shown["system"] = "You are a pirate."
    server.script("", answer("Arr."))
    agent = make(plus, calling=mode)
    result = agent.run("go", record=tmp_path)
    assert server.requests[1]["messages"][0]["content"].startswith("You are a pirate.\n\n")
    assert agent.run("go", replay=tmp_path) == result


def test_an_agents_system_text_displaces_the_models_own(server, make):
    server.shown["system"] = "You are a pirate."
    server.script(answer("Hello."))
    make(plus, calling="json", system="Be brief.").run("go")
    assert "pirate" not in server.requests[0]["messages"][0]["content"]


class Total(BaseModel):
    total: int


@pytest.mark.parametrize("escaped", ["", "The total is three."])
def test_a_grammar_that_needs_thinking_is_asked_for_with_it(server, make, run, escaped):
    server.shown["capabilities"].append("thinking")
    server.script(escaped, Say('{"total": 3}', thinking="Hmm."))
    assert run(make(think=False), output=Total).output == Total(total=3)
    first, second = server.requests
    assert second == first | {"think": True}


def test_thinking_stays_off_where_the_grammar_held(server, make, run):
    server.shown["capabilities"].append("thinking")
    server.script('{"total": "many"}', '{"total": 3}')
    run(make(think=False), output=Total)
    assert server.requests[1]["think"] is False


def test_thinking_is_switched_only_once(server, make, run):
    server.shown["capabilities"].append("thinking")
    server.respond = lambda request: Say("")
    with pytest.raises(IncompleteReply):
        run(make(plus, calling="json", think=False))
    assert [request["think"] for request in server.requests] == [False, True, True]


def test_a_call_that_cannot_be_read_is_asked_for_as_a_call(server, make, run):
    server.script(ADD[:-3], ADD, answer("3"))
    assert statuses(run(make(plus, calling="json"))) == ["ok"]
    assert "call it again" in server.requests[1]["messages"][-1]["content"]


def photo() -> Image:
    """Take a photo."""
    return Image(PNG)


@pytest.mark.parametrize(
    ("mode", "replies"),
    [
        ("native", [*[call("plus", x=1, y=2)] * 3, "3"]),
        ("native", [call("photo"), "A cat."]),
        ("native", [call("plus", x=1, y=2), "", "", "3"]),
        ("json", [ADD, "", answer("3")]),
        ("json", ["", answer("3")]),
    ],
)
def test_turns_alternate_on_a_jinja_template(server, make, mode, replies):
    server.act_as("0.33-jinja")
    server.script(*replies, "You are welcome.")
    agent = make(plus, photo, calling=mode)
    agent.run("Thanks", history=agent.run("go").messages)
    for request in server.requests:
        # Such a template counts neither calls nor their results.
        counted = [each for each in request["messages"] if not each.get("tool_calls")]
        roles = [each["role"] for each in counted if each["role"] in ("user", "assistant")]
        assert all(a != b for a, b in itertools.pairwise(roles))


def search(query: str, limit: int = 5, author: str = "") -> str:
    """Search."""
    return ""


@pytest.mark.parametrize(
    ("engine", "order"),
    [("0.24", ["query", "limit", "author"]), ("0.33-jinja", ["author", "limit", "query"])],
)
def test_parameters_are_listed_in_the_order_of_the_grammar(server, make, engine, order):
    server.act_as(engine)
    server.script(answer("None."))
    make(search, calling="json").run("go")
    listing = server.requests[0]["messages"][0]["content"]
    assert re.findall(r"(\w+)\??: (?:string|integer)", listing) == order


def test_a_forced_call_may_give_any_value_for_a_parameter_with_no_type(server, make):
    def keep(value: Any) -> str:
        """Keep a value."""
        return "kept"

    server.script('{"name": "keep", "arguments": {"value": 3}}', "Kept.")
    make(keep).run("go", tool_choice="required")
    arguments = server.requests[0]["format"]["properties"]["arguments"]
    assert "integer" in arguments["properties"]["value"]["type"]


def test_thinking_that_we_switched_off_in_vain_is_switched_on_again(server, make):
    server.shown["capabilities"].append("thinking")
    server.script("", "", Say(answer("3"), thinking="Hmm."))
    assert make(plus, calling="json").run("go").text == "3"
    assert [request.get("think") for request in server.requests] == [None, False, True]


def test_words_that_joined_a_result_are_no_edit_to_a_fork(server, make, tmp_path):
    server.act_as("0.33-jinja")
    server.script(*[call("plus", x=1, y=2)] * 3, "3", "Three")
    make(plus).run("go", record=tmp_path)
    forked = make(plus).run("go", fork=tmp_path, at=3)
    assert [each.output for each in forked.calls] == [3, 3, 3]


def test_a_correction_that_joined_a_result_is_shown(server, make, cli, tmp_path):
    server.script(ADD, "", answer("3"))
    make(plus, calling="json").run("go", record=tmp_path)
    assert "Answer my request now" in cli("show", tmp_path).stdout


def test_a_fork_gives_each_of_two_calls_in_json_its_own_result(server, make, tmp_path):
    server.script(f"{ADD}\n{calling('plus', x=5, y=5)}", answer("Done."), answer("Again."))
    agent = make(plus, calling="json")
    agent.run("go", record=tmp_path)
    assert [each.output for each in agent.run("go", fork=tmp_path, at=1).calls] == [3, 10]


def test_a_new_question_does_not_take_up_a_run_that_stopped(server, make):
    server.script(ADD, answer("3"), answer("Hello."))
    agent = make(plus, calling="json")
    stopped = agent.run("Add them").messages[:-1]
    agent.run("Hi", history=stopped)
    assert server.requests[2]["messages"][-1]["content"] == "Result of plus: 3\n\nHi"


def test_words_that_a_typed_run_wrote_go_back_as_json(server, make):
    raw = 'I will add. {"name": "plus", "arguments": {"x": 1, "y": 2}}'
    server.script(Say(raw, raw=raw), Say(raw, raw=raw), answer({"total": 3}))
    make(plus).run("go", output=Total)
    assert server.requests[2]["messages"][-2]["content"] == answer(raw)
