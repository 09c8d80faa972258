import json

import pytest

from ollama_agent import tool
from ollama_agent._util.effects import drive, ready
from ollama_agent.events import Adjusted
from ollama_agent.quirks.template import Template, adapt, learn
from tests.support.fake import Say, call, render
from tests.support.helpers import plus


def prompts(server):
    return [render(request, server.faults) for request in server.requests]


@pytest.fixture
def one_round(server):
    server.script(Say("Let me add.", [("plus", {"x": 1, "y": 2})]), "3")


def test_a_sound_template_gets_no_extra_text_and_is_asked_about_once(server, make, run, one_round):
    server.script("again")
    agent = make(plus)
    result = run(agent)
    asked = list(server.lookups)
    assert server.requests[1]["messages"] == result.messages[:-1]
    assert not any(isinstance(event, Adjusted) for event in run.events)
    run(agent.replace(max_steps=3))
    assert server.lookups == asked


@pytest.mark.parametrize("fault", ["garbled", "missing"])
def test_lost_tools_reach_the_model_as_json(server, make, run, one_round, fault):
    server.faults = {fault}
    result = run(make(plus))
    for prompt, request in zip(prompts(server), server.requests, strict=True):
        assert '"name":"plus","description":"Add.","parameters":{"type":"object"' in prompt
        assert prompt.startswith("<system>Be helpful.")
        assert request["tools"][0]["function"]["name"] == "plus"
    assert result.messages[0] == {"role": "user", "content": "go"}
    assert sum(isinstance(event, Adjusted) for event in run.events) == run.streams


@pytest.mark.parametrize("system", [None, "Be brief."])
@pytest.mark.parametrize(
    "faults",
    [{"forgetful"}, {"forgetful", "in user turn"}, {"forgetful", "garbled", "in user turn"}],
)
def test_forgotten_tools_are_put_back_where_they_stood(
    server, make, run, one_round, faults, system
):
    server.faults = faults
    run(make(plus, system=system))
    first, second = prompts(server)
    assert second.startswith(first)


def test_a_model_that_repeats_itself_is_left_to_answer(server, make):
    server.faults = {"forgetful"}
    server.respond = lambda r: (
        call("plus", x=1, y=2) if "Tools:" in render(r, server.faults) else Say("3")
    )
    assert make(plus).run("go").text == "3"


def test_text_does_not_hide_calls(server, make, run, one_round):
    server.faults = {"hiding"}
    result = run(make(plus))
    assert '"arguments": {"x": 1, "y": 2}' in prompts(server)[1]
    assert result.messages[1]["content"] == "Let me add."


def test_one_switch_turns_it_all_off(server, make, one_round):
    server.faults = {"garbled", "forgetful", "hiding"}
    result = make(plus, adapt=False).run("go")
    assert server.requests[1]["messages"] == result.messages[:-1]
    assert "/api/chat" not in server.lookups


def test_a_server_that_cannot_be_asked_gets_plain_requests(server, make, one_round):
    server.version, server.faults = None, {"garbled"}
    assert make(plus).run("go").messages[:-1] == server.requests[1]["messages"]
    assert server.lookups == ["/api/version"]


def test_what_was_learned_replays_without_a_server_and_shows(
    server, make, run, one_round, tmp_path, cli
):
    server.faults = {"garbled", "forgetful", "hiding"}
    recorded = run(make(plus), record=tmp_path)
    server.stop()
    assert run(make(plus), replay=tmp_path) == recorded
    shown = cli("show", tmp_path).stdout
    assert all(note in shown for note in ("given as JSON", "put back", "Text beside calls"))


def test_tools_that_vanish_from_elsewhere_are_restated():
    def tools_first(messages, tools):
        listed = json.dumps(tools) if messages[-1]["role"] == "user" else ""
        return ready(listed + json.dumps(messages))

    def learning():
        yield (yield from learn(tools_first))

    (found,) = drive(learning())
    assert found == Template(forgets_tools=True)
    messages, _ = adapt(found, [{"role": "tool", "content": "3"}], [tool(plus)])
    assert '"name":"plus"' in messages[0]["content"]


def test_explain_names_each_loss(server, make, cli, tmp_path, one_round):
    def bounded(count: int = 3):
        """Count."""

    make(plus, bounded, adapt=False).run("go", record=tmp_path)
    server.faults = {"garbled", "forgetful", "hiding"}
    first = cli("explain", tmp_path, "--host", server.url).stdout
    assert "{plus Add. {object <nil> <nil>}}" in first
    assert "The tools are garbled" in first
    assert "drops `default` from bounded.count; its description restates it" in first
    second = json.loads(
        cli("explain", tmp_path, "--step", 2, "--host", server.url, "--json").stdout
    )
    assert "The tool plus is missing: the template does not show it here." in second["lost"]
    assert "The call to plus is hidden: the template does not show it." in second["lost"]
    assert len(server.requests) == 2


def test_explain_for_an_agent_shows_the_adjusted_prompt(server, cli):
    assert "Nothing is lost" in cli("explain", "--agent", "shop", "--host", server.url).stdout
    server.faults = {"garbled"}
    shown = cli(
        "explain", "Shoes?", "--agent", "shop", "--model", "other", "--host", server.url
    ).stdout
    assert all(
        part in shown for part in ('{get_price {"name":"get_price"', "<user>Shoes?", "makes up for")
    )
    assert server.requests == []


@pytest.mark.parametrize(
    ("changes", "code", "said"),
    [
        ({}, 0, "window holds 4096 tokens, of 16384 trained"),
        ({"faults": {"garbled"}}, 0, "garbles the tools"),
        ({"version": "0.9.6"}, 0, "Upgrade Ollama"),
        ({"shown": {"capabilities": ["completion"]}}, 1, "cannot call tools"),
        ({"shown": {"error": "model 'm' not found"}}, 1, "ollama pull m"),
        ({"version": None}, 1, "Check that the host is an Ollama server"),
    ],
)
def test_doctor(server, cli, changes, code, said):
    vars(server).update(changes)
    done = cli("doctor", "--model", "m", "--host", server.url)
    assert (done.exit_code, said in done.stdout) == (code, True)
