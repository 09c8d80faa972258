import json
from contextlib import suppress

import pytest

from ollama_agent import Agent, AgentError, Recorder, examples
from ollama_agent.testing import error, scripted
from ollama_agent.wire import messages as wire

SHOES = examples.FIXTURES / "shoes"


def test_a_lone_request_is_shown_whole(cli):
    request = {
        "model": "m",
        "temperature": 0,
        "tools": [{"function": {"name": "get", "description": "Gets it."}}],
        "messages": [
            wire.user("long " * 200 + "end") | {"images": ["AAAA"]},
            wire.assistant("Wait.", "Hmm.", [wire.call("1", "get", {"a": 1})]),
            wire.result("1", "get", ""),
        ],
    }
    done = cli("show", "-", input=json.dumps(request))
    expected = [
        "end\n  image     [image, ",
        "Wait.",
        "Hmm.",
        "get(a=1)",
        "[empty]",
        "Gets it.",
        "`options`",
    ]
    assert (done.exit_code, [each for each in expected if each not in done.stdout]) == (0, [])
    assert json.loads(cli("show", "-", "--json", input=json.dumps(request)).stdout)["error"] is None


def test_v1_payloads_read_as_a_conversation(cli):
    call = {"id": "1", "type": "function", "function": {"name": "get", "arguments": '{"a": 1}'}}
    request = {"model": "m", "messages": [{"role": "assistant", "tool_calls": [call]}]}
    chunk = {"choices": [{"delta": {"tool_calls": [call]}, "finish_reason": "tool_calls"}]}
    for text in (json.dumps(request), f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n"):
        shown = cli("show", "-", input=text).stdout
        assert ("get(a=1)" in shown, "/v1/chat/completions" in shown) == (True, True)


@pytest.mark.parametrize("text", ['{"a": 1}', "[1]", "3", '{"message": "x"}'])
def test_other_json_is_refused(cli, text):
    assert "neither a request nor a response" in cli("show", "-", input=text).stderr


def test_a_curl_command_holds_the_recorded_bytes_and_no_credentials(cli):
    command = cli("show", SHOES, "--step", 2, "--curl", "--host", "me:secret@box").stdout
    assert command.startswith("curl http://box:11434/api/chat ")
    assert cli("show", "-", "--raw", input=command).stdout_bytes == (
        (SHOES / "002.request.json").read_bytes()
    )


def test_the_timeline_has_corrections_settings_and_the_errors_of_earlier_runs(cli, tmp_path):
    agent = Agent("m", options={"seed": 3})
    with scripted(error(400, "nope"), "words", "7") as model, Recorder(tmp_path / "f") as recorder:
        with suppress(AgentError):
            agent.run("first", record=recorder)
        agent.run("x" * 500 + " second", output=int, record=recorder)
    shown = cli("show", tmp_path / "f", "--full").stdout
    correction = model.requests[-1]["messages"][-1]["content"].splitlines()[0]
    assert [each for each in ("nope", '"seed":3', "second", correction) if each not in shown] == []
    assert "more characters: see --full" in cli("show", tmp_path / "f").stdout
