import json
import shlex
from typing import Literal

import pytest

from ollama_agent import tool
from tests.support.fake import Say
from tests.support.helpers import plus


@pytest.fixture
def explain(server, cli):
    def invoke(payload):
        text = payload if isinstance(payload, str) else json.dumps(payload)
        return cli("explain", "-", "--host", server.url, "--json", input=text)

    return invoke


@pytest.fixture
def doctor(server, cli):
    return lambda *flags, model="m": cli("doctor", "--model", model, "--host", server.url, *flags)


def test_explain_names_each_loss(server, make, cli, tmp_path):
    def bounded(count: int = 3):
        """Count."""

    server.script(Say("Let me add.", [("plus", {"x": 1, "y": 2})]), "3")
    make(plus, bounded, adapt=False).run("go", record=tmp_path)
    server.faults = {"garbled", "forgetful", "hiding"}
    first = cli("explain", tmp_path, "--host", server.url).stdout
    assert "{plus Add. {object <nil> <nil>}}" in first
    assert "The tools are garbled" in first
    assert "`default`" not in first  # Its description restates it.
    second = json.loads(
        cli("explain", tmp_path, "--step", 2, "--host", server.url, "--json").stdout
    )
    assert [each["rule"] for each in second["findings"]] == [
        "missing-tool",
        "missing-tool",
        "hidden-call",
    ]
    assert "The tool 'plus' is missing" in second["lost"][0]
    assert len(server.requests) == 2


def test_explain_for_an_agent_shows_the_adjusted_prompt(server, cli):
    assert "Nothing is lost" in cli("explain", "--agent", "shop", "--host", server.url).stdout
    server.faults = {"garbled"}
    shown = cli(
        "explain", "Shoes?", "--agent", "shop", "--model", "other", "--host", server.url
    ).stdout
    assert all(
        part in shown for part in ('{get_price {"name":"get_price"', "<user>Shoes?", "works around")
    )
    assert server.requests == []


@pytest.mark.parametrize(
    ("changes", "code", "said"),
    [
        ({}, 0, "window holds 4096 tokens, of 16384 trained"),
        ({"faults": {"garbled"}}, 0, "garbles the tools"),
        ({"faults": {"forgets system"}}, 0, "drops the system text after a tool result"),
        ({"faults": {"no tool"}}, 0, "JSON, under a grammar: the template drops the results"),
        ({"faults": {"signatures"}}, 0, "ok       The template shows"),
        ({"refused": {"/api/ps"}}, 0, "warning  The size of the context window is not known"),
        ({"version": "0.9.6"}, 0, "Upgrade Ollama"),
        ({"shown": {"capabilities": ["embedding"]}}, 1, "cannot chat"),
        ({"shown": {"error": "model 'm' not found"}}, 1, "ollama pull m"),
        ({"version": None}, 1, "Check that the host is an Ollama server"),
    ],
)
def test_doctor(server, doctor, changes, code, said):
    vars(server).update(changes)
    done = doctor()
    assert (done.exit_code, said in done.stdout) == (code, True)


@pytest.mark.parametrize("model", ["big:cloud", "big:120b-cloud"])
def test_a_cloud_model_gets_a_warning_and_no_probe(server, doctor, explain, model):
    assert "prompts and tool results leave this machine" in doctor(model=model).stdout
    refused = explain({"model": model, "messages": [{"role": "user", "content": "Hi"}]})
    assert (refused.exit_code, "runs in the cloud" in refused.stderr) == (1, True)
    assert "/api/chat" not in server.lookups


@pytest.mark.parametrize(
    ("words", "flags", "level"),
    [
        (10, [], "ok"),
        (2000, [], "warning"),
        (5000, [], "warning"),
        (5000, ["--option", "num_ctx=4096"], "error"),
        (20_000, [], "error"),
    ],
)
def test_doctor_weighs_the_tools_against_the_window(doctor, tmp_path, words, flags, level):
    file = tmp_path / f"tools_{words}.py"
    file.write_text(f'def small():\n    "Small."\ndef large():\n    "{"word " * words}"\n')
    finding = json.loads(doctor("--tools", file, "--json", *flags).stdout)[-1]
    assert (finding["level"], "% of the window" in finding["text"]) == (level, True)
    assert level == "ok" or "The largest are: large, small." in finding["fix"]


def test_explain_reads_a_request_in_any_form(server, explain, cli, tmp_path):
    payload = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "stream": False}
    curl = f"curl http://localhost:11434/api/chat -d '{json.dumps(payload)}'"
    for text in (json.dumps(payload), curl, f"DEBUG sending {payload!r}"):
        shown = json.loads(explain(text).stdout)
        assert (shown["prompt"].endswith("<user>Hi</>"), shown["lost"]) == (True, [])
    (tmp_path / "request.sh").write_text(curl)
    assert "<user>Hi" in cli("explain", tmp_path / "request.sh", "--host", server.url).stdout
    assert server.requests == []


@pytest.mark.parametrize("text", ['{"model": "m", "prompt": "Hi"}', "[1]", "Hello", ""])
def test_explain_refuses_what_is_not_a_chat_request(server, explain, text):
    assert (explain(text).exit_code, server.lookups) == (2, [])


def test_explain_sees_through_a_renamed_tool_to_what_is_really_lost(server, explain):
    def resolve(kind: Literal["a", "b"]):
        """Resolve."""

    server.faults = {"signatures", "no ipython"}
    messages = [{"role": "user", "content": "Hi"}, {"role": "ipython", "content": "3"}]
    tools = [tool(resolve, name="resolve-id").schema]
    shown = explain({"model": "m", "messages": messages, "tools": tools})
    assert [each["problem"] for each in json.loads(shown.stdout)["findings"]] == [
        "Most chat templates skip messages[1], whose role is 'ipython'.",
        "The choices of 'resolve-id.kind' are not in the prompt.",
    ]


@pytest.mark.parametrize(("adapt", "count"), [(True, 0), (False, 2)])
def test_what_an_agent_put_back_is_not_lost(server, make, cli, tmp_path, adapt, count):
    server.faults = {"forgetful", "forgets system", "tools first"}
    server.script(Say(calls=[("plus", {"x": 1, "y": 2})]), "3")
    make(plus, system="Be brief.", adapt=adapt).run("go", record=tmp_path)
    shown = cli("explain", tmp_path, "--step", 2, "--host", server.url, "--json")
    assert len(json.loads(shown.stdout)["lost"]) == count


def test_explain_converts_a_request_to_v1(explain):
    asked = {"role": "user", "content": [{"type": "text", "text": "Hi"}]}
    done = explain({"model": "m", "messages": [asked], "temperature": 0})
    shown = json.loads(done.stdout)
    assert (shown["prompt"].endswith("<user>Hi</>"), shown["lost"]) == (True, [])
    assert "/v1/chat/completions" in done.stderr


def test_doctor_asks_through_the_agents_transport(server, cli, tmp_path):
    (file := tmp_path / "mocked.py").write_text(
        "import httpx; from ollama_agent import Agent\n"
        "answer = lambda request: httpx.Response(200, json={'version': '9.9.9'})\n"
        f"agent = Agent('m', host={server.url!r}, transport=httpx.MockTransport(answer))"
    )
    assert "Ollama 9.9.9 answers" in cli("doctor", "--agent", file).stdout


def test_doctor_ends_with_a_command_that_compares_the_modes(server, doctor, cli):
    program, *words = shlex.split(doctor().stdout.splitlines()[-1])
    assert program == "ollama-agent"
    server.respond = lambda request: Say(
        "Sorry." if "tools" in request else "Legal, Finance, Design"
    )
    compared = cli(*words).stdout
    assert "Against m (native), on 20 shared cases: 2 fixed, 0 broken." in compared
    assert "could be chance" in compared
