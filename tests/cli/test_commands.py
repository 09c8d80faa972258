import json
import subprocess
import sys

import pytest

from ollama_agent import examples
from ollama_agent._util import extras
from ollama_agent.cli import main
from ollama_agent.recording.store import load
from tests.support.fake import (
    CAPTURES,
    Raw,
    Say,
    call,
    capture,
    error,
    text_line,
)

SHOES = examples.FIXTURES / "shoes"
TOOLS = """
from os.path import join
from ollama_agent import Agent, tool

def double(x: int) -> int:
    "Double."
    print("noise")
    return 2 * x

@tool(writes=True)
def erase(name: str) -> str:
    "Erase."
    return "erased"

def main():
    "Not a tool."

def _private():
    pass

bot = Agent("m", [double, erase])
"""


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch, server):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OLLAMA_HOST", server.url)
    (tmp_path / "mine.py").write_text(TOOLS)


def test_help_loads_neither_httpx_nor_pydantic():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "ollama_agent", "--help"],
        capture_output=True,
        text=True,
    )
    assert ("Usage:" in done.stdout, "httpx" in done.stderr, "pydantic" in done.stderr) == (
        True,
        False,
        False,
    )


def test_importing_the_package_loads_neither():
    code = "import sys, ollama_agent; print({'httpx', 'pydantic_core'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_run_record_replay(server, cli):
    server.script(Say("Wait.", [("double", {"x": 2})]), "Four")
    done = cli("run", "--agent", "mine.py:bot", "go", "--record", "out")
    assert (done.exit_code, done.stdout) == (0, "Four\n")
    assert "→ double(x=2)\nnoise\n← 4\n" in done.stderr
    server.stop()
    assert (
        cli("replay", "out").stdout
        == cli("replay", "out", "--agent", "mine.py:bot").stdout
        == "Four\n"
    )
    changed = cli("replay", "out", "--agent", "mine.py:bot", "--system", "New.")
    assert (changed.exit_code, "differs at step 1" in changed.stderr) == (1, True)
    assert cli("show", "out", "--raw", "--step", 2).stdout_bytes.startswith(server.bodies[1])
    assert json.loads(cli("show", "out", "--json").stdout)["usage"]["prompt_tokens"] == 40


def test_dry_run_prints_what_a_real_run_sends_first(server, cli):
    server.faults = {"garbled"}
    args = ["run", "--tools", "mine.py", "--option", "seed=1", "go"]
    dry = cli(*args, "--dry-run")
    server.script("ok")
    cli(*args)
    assert ([dry.stdout_bytes], dry.stderr) == (server.bodies, "")
    server.stop()
    offline = cli(*args, "--dry-run")
    payload = json.loads(offline.stdout)
    assert (payload["model"], payload["options"], "unadjusted" in offline.stderr) == (
        "qwen2.5:7b",
        {"seed": 1},
        True,
    )
    assert [each["function"]["name"] for each in payload["tools"]] == ["double", "erase"]


@pytest.mark.parametrize(("flags", "status"), [([], "denied"), (["--allow", "erase"], "ok")])
def test_without_a_terminal_a_write_needs_a_flag(server, cli, flags, status):
    server.script(call("erase", name="x"), "ok")
    done = cli("run", "--tools", "mine.py", "go", "--json", *flags, input="y\n")
    assert json.loads(done.stdout)["calls"][0]["status"] == status


def test_a_failed_run_prints_no_answer(server, cli):
    server.script(capture("model_404"), capture("midstream_error"))
    missing = cli("run", "go")
    assert (missing.exit_code, missing.stdout, "ollama pull qwen2.5:7b" in missing.stderr) == (
        1,
        "",
        True,
    )
    failed = json.loads(cli("run", "go", "--json").stdout)
    assert (failed["error_type"], failed["text"]) == ("OllamaError", "Once upon")


@pytest.mark.parametrize(
    ("args", "said"),
    [
        (["run", "--agent", "absent.py:x", "go"], "no Python file absent.py"),
        (["run", "--agent", "mine.py:x", "go"], "Use mine.py:bot"),
        (["run", "--agent", "shopp", "go"], "one of shop"),
        (["run", "--agent", "broken.py", "go"], "broken.py, line 2: ZeroDivisionError"),
        (["run", "--allow", "nope", "go"], "not a tool"),
        (["run", "--max-steps", "0", "go"], "above zero"),
        (["run", " "], "prompt is empty"),
        (["run", "go", "--record", "."], "not part of a fixture"),
        (["run", "go", "--record", "mine.py"], "Cannot record to"),
        (["send", "mine.py"], "Cannot read mine.py"),
        (["show", "absent"], "no fixture at absent"),
        (["show", SHOES, "--step", "9"], "Choose 1 to 2"),
        (["diff", SHOES, "mine.py"], "folder with a file"),
        (["diff", SHOES, "absent"], "absent"),
        (["import", "mine.py", "out"], "mine.py"),
        (["fork", SHOES, "--model", "other", "--at", "1"], "--agent"),
        (["fork", SHOES, "--agent", "shop"], "--at N"),
        (["run", "go", "--timeout", "inf"], "finite"),
        (["run", "go", "--system", "\udcff"], "UTF-8"),
        (["serve", "--origin", "https://bots.example"], "needs a token"),
        (["serve", "--bind", "0.0.0.0"], "needs a token"),
        (["serve", "--rate-limit", "lots"], "30/hour"),
        (["proxy"], "either --record"),
    ],
)
def test_bad_input_exits_2_with_its_cause(cli, tmp_path, args, said):
    (tmp_path / "broken.py").write_text("\n1 / 0")
    done = cli(*args)
    assert (done.exit_code, said in done.stderr) == (2, True), done.stderr


def test_model_text_cannot_drive_the_terminal(server, cli):
    nasty = "\x1b]0;title\x07\x9b2J\r\u202e[bold]"
    server.script(call(nasty, **{nasty: nasty}), nasty, error(400, nasty))
    outputs = [cli("run", "--tools", "mine.py", "go", "--record", "out"), cli("run", "go")]
    outputs += [
        cli("show", "out"),
        cli("replay", "out"),
        cli("diff", "out", SHOES),
        cli("show", "out", "--json"),
    ]
    assert not set("\x1b\x07\x9b\r\u202e") & set("".join(done.output for done in outputs))
    assert json.loads(outputs[-1].stdout)["steps"][1]["text"] == nasty


def test_send_posts_the_files_bytes_and_prints_the_servers(server, cli, tmp_path):
    body = b'{"model":"m",\r\n "seed": 1, "messages":[]}'
    (tmp_path / "p.json").write_bytes(b"\xef\xbb\xbf" + body)
    server.script(*[Raw([text_line("a"), text_line("b", done=True)])] * 2, capture("no_tools"))
    done = cli("send", "p.json")
    assert (server.bodies, done.stdout_bytes) == (
        [body],
        text_line("a") + text_line("b", done=True),
    )
    assert "ignores the field 'seed'" in done.stderr
    assert json.loads(cli("send", "p.json", "--json").stdout)["message"]["content"] == "ab"
    assert cli("send", "p.json").exit_code == 1


def test_demo_needs_no_server(server, cli):
    done = cli("demo")
    assert all(
        part in done.stdout
        for part in ("799 rupees", "differs at step 1", "First difference at step 1")
    )
    assert (done.exit_code, server.headers) == (0, [])


@pytest.mark.parametrize(
    "name", ["parse_two_stream.200", "model_404.404", "parse_unknown_logprobs.200"]
)
def test_a_bare_response_shows(cli, name):
    done = cli("show", CAPTURES / name)
    assert (done.exit_code, "step 1" in done.stdout, 'logprob"' in done.stdout) == (0, True, False)


def test_fork_from_the_command_line(server, cli):
    server.script("Dear")
    done = cli("fork", SHOES, "--at", 1, "--agent", "shop", "--record", "out")
    assert (done.stdout, server.requests[0]["messages"][-1]["content"]) == ("Dear\n", "799 rupees")
    assert cli("replay", "out", "--agent", "shop").exit_code == 0


@pytest.mark.parametrize(
    ("first", "code", "invalid"),
    [
        (call("get_price", item="shoes"), 0, 0),
        (call("get_price", item="hat"), 1, 0),
        (call("get_price"), 1, 1),
        (Say("799"), 1, 0),
        (error(500, "x"), 1, 0),
    ],
)
def test_rerun_compares_calls_and_not_wording(server, cli, first, code, invalid):
    server.respond = lambda request: first if len(request["messages"]) == 2 else Say("Reworded")
    done = cli("rerun", SHOES, "--model", "a", "--model", "b", "--repeat", 2, "--json")
    summary = json.loads(done.stdout)["models"][1]
    assert (done.exit_code, summary["agreed"], summary["invalid_calls"]) == (
        code,
        4 - 2 * code,
        2 * invalid,
    )
    assert server.requests[-1] == load(SHOES).step(2).request() | {"model": "b"}
    assert f"{4 - 2 * code}/4" in cli("rerun", SHOES, "--model", "a", "--repeat", 2).stdout


def test_rerun_shows_arguments_that_are_no_object(server, cli):
    server.respond = lambda request: Say(calls=[("get_price", "{bad")], has_logprobs=False)
    assert '+ get_price("{bad")' in cli("rerun", SHOES, "--host", server.url).stdout


@pytest.mark.parametrize(
    ("args", "extra"),
    [(["serve"], "serve"), (["import", "a", "b"], "import"), (["run", "go", "--mcp", "x"], "mcp")],
)
def test_a_missing_extra_gives_the_install_command(cli, monkeypatch, args, extra):
    monkeypatch.setitem(extras._MODULES, extra, ["not_installed"])
    done = cli(*args)
    assert (done.exit_code, "pip install" in done.stderr, f"[{extra}]'" in done.stderr) == (
        2,
        True,
        True,
    )
    assert "install ollama-agent" not in done.stderr


@pytest.mark.parametrize("name", main.commands)
def test_each_listed_command_loads_and_begins_its_help_as_the_list_does(cli, name):
    summary = main.commands[name].short_help.removesuffix(".")
    first_words = " ".join(summary.split()[:6]).removesuffix(",")
    assert first_words in " ".join(cli(name, "--help").stdout.split())
