import asyncio
import contextlib
import datetime

import httpx
import pytest

from ollama_agent import Agent, Client, DefinitionError, IncompleteReply, ModelNotFound, OllamaError
from ollama_agent.testing import ScriptError, call, error, reply, scripted
from tests.support.helpers import fail, plus

AGENT = Agent("m", [plus])
ADD = call("plus", x=1, y="2")
HELLO = {"model": "m", "messages": [{"role": "user", "content": "Hello"}]}


def test_text_thinking_and_calls_go_through_the_wire_and_real_tools(run):
    answer = " Three,\n twice \u2028é "
    with scripted(["Let me add.", ADD, ADD], reply(answer, thinking="Easy one.")) as model:
        result = run(AGENT)
    assert (result.text.strip(), result.thinking) == (answer.strip(), "Easy one.")
    assert [each.output for each in result.calls] == [3, 3]
    assert [request["stream"] for request in model.requests] == [run.streams] * 2
    assert [m["content"] for m in model.requests[1]["messages"]] == ["go", "Let me add.", "3", "3"]


def test_arguments_may_be_any_value_with_a_json_form():
    def weekday(name: datetime.date):
        """Name the day."""
        return name.weekday()

    with scripted(call("weekday", name=datetime.date(2024, 1, 3)), "ok"):
        assert Agent("m", [weekday]).run("go").calls[0].output == 2


@pytest.mark.parametrize(
    ("line", "raised"),
    [
        (reply("Half an", cut_off=True), IncompleteReply),
        (reply(ADD, cut_off=True), IncompleteReply),
        (error(404, "model 'm' not found"), ModelNotFound),
        (error(500), OllamaError),
        (lambda request: fail(httpx.ConnectError("refused"))(), OllamaError),
    ],
)
def test_failures(run, line, raised):
    with scripted(line), pytest.raises(raised):
        run(AGENT)


def test_a_busy_server_is_asked_again(run, no_backoff):
    with scripted(error(503), "ok"):
        assert run(AGENT).text == "ok"


def test_a_function_that_comes_last_answers_the_rest(run):
    with scripted("first", lambda request: request["messages"][-1]["content"].upper()):
        assert [run(AGENT, prompt).text for prompt in "abc"] == ["first", "B", "C"]


def test_a_client_is_answered_whole_or_in_chunks():
    with scripted("one two", "one two") as model:
        assert Client().chat(HELLO | {"stream": False})["message"]["content"] == "one two"
        assert [c["message"]["content"] for c in Client().stream(HELLO)] == ["one", " two", ""]
    assert model.requests[1] == HELLO


def test_running_out_and_leftovers_fail(run):
    with pytest.raises(ScriptError, match="no reply for request 2"), scripted(ADD):
        run(AGENT)
    with (
        pytest.raises(ScriptError, match=r"1 of its 2 replies left.*spare"),
        scripted("ok", "spare"),
    ):
        run(AGENT)


@pytest.mark.parametrize("script", [[], [lambda request: fail(AssertionError())()]])
def test_a_failure_counts_even_if_the_code_under_test_swallows_it(script):
    with pytest.raises(AssertionError), scripted(*script), contextlib.suppress(Exception):
        AGENT.run("go")


@pytest.mark.parametrize("line", [{"content": "ok"}, None, 5, [["ok"]], lambda request: None])
def test_what_is_no_reply_is_refused(line):
    with pytest.raises(ScriptError, match="cannot hold"), scripted(line):
        AGENT.run("go")


def test_a_script_ends_with_its_block_and_teaches_the_agent_nothing(server, make):
    agent = make(plus)
    with scripted("outer"):
        with scripted("inner"):
            assert agent.run("go").text == "inner"
        assert agent.run("go").text == "outer"
    assert (server.headers, agent.model_info) == ([], None)
    server.script("live")
    assert agent.run("go").text == "live"


class Counting(httpx.MockTransport):
    def __init__(self):
        answer = {"message": {"role": "assistant", "content": "ok"}, "done": True}
        super().__init__(
            lambda request: self.seen.append(request) or httpx.Response(200, json=answer)
        )
        self.seen = []

    def close(self):
        raise AssertionError("The transport is the caller's to close.")

    aclose = close


def test_a_transport_carries_all_that_agents_and_clients_send(server, make, run):
    agent = make(plus, transport=(transport := Counting()), headers={"x-team": "a"})
    client = Client(server.url, transport=transport, headers={"x-team": "a"})
    assert [run(agent).text, run(agent.replace(system="Hi")).text] == ["ok", "ok"]
    assert client.chat(HELLO)["done"] and asyncio.run(client.achat(HELLO))["done"]
    assert server.headers == []
    assert {request.headers["x-team"] for request in transport.seen} == {"a"}


def test_a_transport_of_the_wrong_kind_is_refused(make):
    with pytest.raises(DefinitionError, match="AsyncBaseTransport"):
        asyncio.run(make(transport=httpx.BaseTransport()).arun("go"))


def test_a_final_function_must_be_used_too():
    with pytest.raises(ScriptError, match="1 of its 2"), scripted("Hi", lambda request: "More"):
        Agent("m").run("go")
