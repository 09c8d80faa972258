import re
import runpy
from pathlib import Path

import httpx
import pytest

from ollama_agent import tool
from ollama_agent._util.effects import complete, ready
from ollama_agent.events import Adjusted
from ollama_agent.quirks.model import Listing, Template, tool_entries
from ollama_agent.quirks.probe import TemplateProbe
from ollama_agent.recording.format1 import render_for
from ollama_agent.recording.manifest import Lookup
from tests.support.fake import Say, call, render
from tests.support.helpers import Bank, plus, returning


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


MISTRAL = {"forgetful", "forgets system", "tools first", "hiding"}
LLAMA = {"forgetful", "garbled", "in user turn"}
TEMPLATES = {
    "sound": set(),
    "like qwen2.5": {"garbled", "hiding"},
    "like llama3.2": LLAMA,
    "like mistral": MISTRAL,
    "like gpt-oss": {"signatures"},
    "tools first": {"forgetful", "tools first"},
    "only the system text vanishes": {"forgets system"},
    "garbled past repair": {"garbled", "no descriptions"},
    "no tools": {"missing"},
}


@pytest.mark.parametrize("faults", TEMPLATES.values(), ids=TEMPLATES)
def test_every_part_of_a_conversation_is_in_the_prompt_once(server, faults, monkeypatch, capsys):
    server.faults = faults
    monkeypatch.setenv("OLLAMA_HOST", server.url)
    script = runpy.run_path(str(Path(__file__).parents[2] / "scripts/check_templates.py"))
    with httpx.Client(base_url=server.url, trust_env=False) as http:
        assert script["check"]("m", http), capsys.readouterr().out
        server.faults = faults | {"no calls"}
        assert not script["check"]("m", http)
    assert server.requests == []


@pytest.mark.parametrize("system", [None, "Be brief."])
def test_tools_and_system_text_that_vanish_together_come_back(server, make, run, one_round, system):
    server.faults = MISTRAL
    run(make(plus, system=system))
    for prompt in prompts(server):
        assert (prompt.count(system or "Be helpful."), prompt.count("Add.")) == (1, 1)


@pytest.mark.parametrize(
    ("faults", "lost"),
    [
        (MISTRAL | {"no user"}, ("tools", "system text")),
        ({"missing", "no system"}, ("system text",)),
        ({"no calls", "no tool"}, ("calls", "results")),
    ],
)
def test_a_work_around_that_does_not_show_is_not_claimed(
    server, make, run, one_round, faults, lost
):
    server.faults, events = faults, []
    agent = make(plus, system="Be brief.", on_event=events.append, calling="native")
    run(agent)
    said = " ".join(event.reason for event in events if isinstance(event, Adjusted))
    assert agent.model_info.template.lost == lost
    assert all(f"drops the {part}, with no work-around" in said for part in lost)
    assert "put back" not in said
    assert ("given as JSON" in said) == ('"name":"plus"' in prompts(server)[1])


def test_a_template_that_renames_tools_gets_no_false_finding(server, make, run):
    def resolve(id: int | str):
        """Resolve."""

    server.faults = {"signatures"}
    server.script("Hello.")
    agent = make(tool(resolve, name="resolve-library-id"))
    run(agent)
    assert agent.model_info.template == Template()
    assert prompts(server)[0].count("Resolve.") == 1
    assert "resolve_library_id(id: ['integer', 'string'])" in prompts(server)[0]


@pytest.mark.parametrize("faults", [{"forgetful"}, LLAMA])
def test_agents_with_other_tools_share_what_was_learned(server, make, one_round, faults):
    server.faults = faults
    agent = make(plus)
    agent.run("go")
    asked = list(server.lookups)
    server.script(call("get"), "1")
    agent.replace(tools=[returning(1), plus, Bank().tool]).run("go")
    first, second = prompts(server)[2:]
    assert (second.startswith(first), server.lookups) == (True, asked)


@pytest.mark.parametrize(
    ("faults", "is_listed"), [({"forgetful"}, True), (LLAMA, False), (MISTRAL, False)]
)
def test_the_final_request_lists_tools_only_where_they_stay_in_place(
    server, make, faults, is_listed
):
    server.faults = faults
    server.script(call("plus", x=1, y=2), "3", "3")
    assert make(plus, single_round=True).run("go", output=int).output == 3
    assert ["tools" in request for request in server.requests] == [True, is_listed, is_listed]


def test_a_tool_list_is_written_as_go_prints_it():
    point = {"type": "object", "properties": {"y": {"type": "integer"}, "x": {"type": "integer"}}}
    properties = {
        "to": {"default": None, **point},
        "via": {"description": "<a> & é", "items": point, "type": "array"},
    }
    parameters = {"properties": properties, "required": [], "type": "object"}
    function = {"name": "go", "description": "Go.", "parameters": parameters}
    assert Listing("go_json", "[", ",", "]").fill([function]) == (
        '[{"name":"go","description":"Go.","parameters":{"type":"object","properties":{'
        '"to":{"type":"object","properties":{"y":{"type":"integer"},"x":{"type":"integer"}}},'
        '"via":{"type":"array","items":{"properties":{"x":{"type":"integer"},'
        '"y":{"type":"integer"}},"type":"object"},"description":"\\u003ca\\u003e \\u0026 é"}}}}]'
    )


def test_a_tool_list_of_unknown_form_is_restated_as_json(server, make, one_round):
    server.faults = {"forgetful", "signatures"}
    agent = make(plus)
    agent.run("go")
    assert agent.model_info.template.listing is None
    assert '{"name":"plus","description":"Add."' in prompts(server)[1]


@pytest.mark.parametrize("faults", [{"garbled", "hiding"}, LLAMA])
def test_a_proxy_recording_in_format_1_answers_todays_probe(faults):
    def learned(renderer):
        return complete(TemplateProbe(lambda request: ready(renderer(request))).learn())

    def record(request):
        """As release 0.1.0 probed: with the agent's own tools, and with no check at the end."""
        if all(re.fullmatch(r"\w*", message["content"]) for message in request["messages"]):
            is_packed = "parameters" not in request["tools"][0]["function"]
            form = Template("garbled") if is_packed else None
            own = request | {"tools": tool_entries(form, [tool(plus), returning(1)])}
            response = {"_debug_info": {"rendered_template": render(own, faults)}}
            recorded.append(Lookup(path="/api/chat", request=own, response=response))
        return render(request, faults)

    def replay(request):
        return render_for(recorded, request)["_debug_info"]["rendered_template"]

    recorded = []
    assert learned(record) == learned(replay)


def test_text_that_would_end_the_turn_after_the_results_is_left_out(server, make, run):
    server.faults = {"text last"}
    server.script(Say("Adding.", [("plus", {"x": 1, "y": 2})]), "3")
    assert run(make(plus)).messages[1]["content"] == "Adding."
    assert server.requests[1]["messages"][1]["content"] == ""
