import json
import shutil

import pytest
from click.testing import CliRunner

from ollama_agent import examples
from ollama_agent.cli import main
from tests.support.fake import Say, call

ANSWER = "Done ✅ é"
AGENTS = """
from ollama_agent import Agent, tool

@tool(writes=True)
def crash() -> str:
    "Crash."
    raise KeyError("\\x1b[2J")

agent = Agent("m", [crash], approve=lambda call: 1 / 0)
"""


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch, server):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OLLAMA_HOST", server.url)
    (tmp_path / "mine.py").write_text(AGENTS)


@pytest.mark.parametrize(
    "args",
    [
        ["chat"],
        *(
            [*args, *flag]
            for flag in ([], ["--json"])
            for args in (
                ["run", "go"],
                ["replay", "out"],
                ["show", "out"],
                ["fork", "out", "--at", "0"],
                ["send", "out/001.request.json"],
                ["diff", "out", str(examples.FIXTURES / "shoes")],
            )
        ),
    ],
    ids=lambda args: f"{args[0]}{'-json' * ('--json' in args)}",
)
def test_a_pipe_with_a_legacy_encoding_gets_the_answer(server, cli, args):
    server.respond = lambda request: Say(ANSWER)
    cli("run", ANSWER, "--record", "out")
    done = CliRunner(charset="cp1252").invoke(main, args, input="go\n", catch_exceptions=False)
    text = done.stdout_bytes.decode()
    assert ANSWER in (str(json.loads(text)) if "--json" in args else text)


@pytest.mark.parametrize("verbose", [["-v", "run"], ["run", "--verbose"]])
def test_verbose_shows_the_log_escaped(server, cli, verbose):
    server.script(*[call("crash"), "Sorry"] * 2)
    args = ["go", "--agent", "mine.py", "--allow", "crash"]
    loud, quiet = cli(*verbose, *args), cli("run", *args)
    assert ("Traceback" in loud.stderr, "Traceback" in quiet.stderr) == (True, False)
    assert ("\x1b" in loud.stderr, loud.stdout) == (False, "Sorry\n")


def test_a_bug_in_the_users_code_has_a_traceback_only_with_verbose(server, cli):
    server.script(call("crash"), call("crash"))
    quiet, loud = (cli("run", "go", "--agent", "mine.py", *flag) for flag in ([], ["-v"]))
    assert (quiet.exit_code, "error: ZeroDivisionError" in quiet.stderr) == (1, True)
    assert ("Traceback" in quiet.stderr, "Traceback" in loud.stderr) == (False, True)


def test_fork_of_a_finished_run_points_to_a_later_attempt(server, cli):
    server.script("Hi")
    cli("run", "go", "--record", "out")
    shutil.copytree("out", "out.partial")
    assert "out.partial holds a later" in cli("fork", "out").stderr
