"""The worked example of JSON calling, of which nothing may reach the user or a tool."""

import json

import pytest

from ollama_agent import LimitReached
from ollama_agent.events import Retry
from tests.support.helpers import plus
from tests.support.in_json import answer, calling


def find(name: str) -> str:
    """Find a person."""
    return name


def shows_example(request):
    return "Is Zog fed?" in json.dumps(request["messages"])


def test_every_request_begins_with_the_same_example_and_the_history_lacks_it(server, make, run):
    server.script(calling("plus", x=1, y=2), answer("3"), answer("Hello"))
    agent = make(plus, calling="json")
    result = run(agent, "Add")
    run(agent, "Hi")
    first, second, other = (request["messages"] for request in server.requests)
    assert shows_example(server.requests[0])
    assert first[:-1] == second[:-3] == other[:-1]
    assert "Zog" not in json.dumps(result.messages)


def test_an_agents_own_examples_take_its_place(server, make):
    own = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    server.script(answer("3"))
    make(plus, calling="json", examples=[own]).run("Add")
    system, *turns = (message["content"] for message in server.requests[0]["messages"])
    assert turns == ["Hi", answer("Hello"), "Add"]
    assert "To call a function" in system


@pytest.mark.parametrize(
    "leak",
    [
        answer("You first asked whether Zog is fed."),
        answer("It was about:\tZOG's id."),
        answer("Zogs Status."),
        calling("find", name="zq"),
        calling("is_fed", id="7"),
    ],
)
def test_a_reply_that_draws_on_it_is_asked_for_again_without_it(server, make, run, leak):
    events = []
    server.script(leak, answer("Nothing yet."))
    result = run(make(find, calling="json", on_event=events.append), "What did I ask first?")
    assert result.text == "Nothing yet."
    assert result.calls == []
    assert list(map(shows_example, server.requests)) == [True, False]
    assert any(isinstance(event, Retry) for event in events)


def test_a_typed_answer_cannot_draw_on_it(server, make):
    server.script(answer(["Zog"]), answer([]))
    assert make(find, calling="json").run("Who was named?", output=list[str]).output == []


def test_a_reply_that_draws_on_it_is_no_answer_on_the_last_step(server, make):
    server.script(answer("Zog is fed."))
    with pytest.raises(LimitReached):
        make(find, calling="json", max_steps=1).run("What is new?")


def test_show_labels_it_and_does_not_pass_it_for_the_users_turn(server, make, cli, tmp_path):
    server.script("", answer("Hello."))
    make(plus).run("Hi", record=tmp_path)
    shown = cli("show", tmp_path).stdout
    assert "A made-up turn" in shown
    assert "Zog" not in shown


def test_its_words_may_be_used_where_the_conversation_has_them(server, make):
    server.script(calling("find", name="Zog"), answer("Zog was a king."))
    assert make(find, calling="json").run("Who was Zog?").text == "Zog was a king."


@pytest.mark.parametrize("text", ["Herzog filmed it.", "The key is aZq9."])
def test_a_word_that_only_resembles_one_of_them_costs_no_request(server, make, text):
    server.script(answer(text))
    assert make(find, calling="json").run("go").text == text
