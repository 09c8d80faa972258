"""The plugin in a suite whose folders, dates and prompts change."""

import shutil

import pytest

from tests.support.fake import Say, call
from tests.support.helpers import files_of

SUITE = '''
import os, re
from pathlib import Path
import pytest
from ollama_agent import Agent, tool

ENV = os.environ

@tool(writes=True)
def write(path: str) -> str:
    """Write a file."""
    Path(path).write_text("x")
    with open(ENV["LOG"], "a") as log:
        print(path, file=log)
    return ENV["RESULT"]

system = f"It is {ENV['DAY']} at {ENV['TIME']} in {Path.cwd()}."
agent = Agent("m", [write], system=system, approve=lambda call: True)
pytestmark = pytest.mark.ollama(substitute={"DAY": ENV["DAY"]}, ignore=re.compile(r"\\d\\d:\\d\\d"))

@pytest.fixture(scope="module")
def greeting():
    return agent.run(ENV["GREETING"]).text

@pytest.mark.ollama(run_tools={"no": False, "yes": True, "reads": "reads"}[ENV["TOOLS"]])
def test_writes(greeting, tmp_path, ollama_substitute):
    assert not list(tmp_path.iterdir())
    (tmp_path / "used").touch()
    name = ollama_substitute["NAME"] = os.urandom(4).hex()
    (made,) = agent.run(f"write {tmp_path}/{name}").calls
    assert made.arguments == {"path": f"{tmp_path}/{name}"}
    assert agent.run(ENV["SECOND"]).text == ENV["SECOND"]

def test_other(greeting):
    assert agent.run("other").text == "other"
'''


@pytest.fixture
def suite(pytester, server, monkeypatch, tmp_path):
    def respond(request):
        verb, _, path = (said := request["messages"][-1]["content"]).partition(" ")
        return call("write", path=path) if verb == "write" else Say(said)

    server.respond, log = respond, tmp_path / "log"
    settings = {"DAY": "Monday", "TIME": "10:00", "RESULT": "ok", "GREETING": "hi", "SECOND": "two"}
    settings |= {"TOOLS": "yes", "OLLAMA_HOST": server.url, "LOG": str(log)}
    pytester.makepyfile(test_it=SUITE)

    def run(*options, passed=2, **changes):
        """Return how many requests were sent, and how many writes were made."""
        settings.update(changes)
        for name, value in settings.items():
            monkeypatch.setenv(name, value)
        log.write_text("")
        sent = len(server.requests)
        pytester.runpytest(*options).assert_outcomes(passed=passed, failed=2 - passed)
        return len(server.requests) - sent, len(log.read_text().splitlines())

    assert run("--ollama-record=changed") == (5, 1)
    return run


def stored(pytester):
    return {each.name: files_of(each) for each in (pytester.path / "fixtures/test_it").iterdir()}


def test_folders_and_named_values_may_change(suite, pytester, tmp_path, monkeypatch):
    before = stored(pytester)
    assert suite(DAY="Friday", TIME="11:11") == (0, 1)
    assert suite("--ollama-record=all", DAY="Sunday", TIME="12:12") == (5, 1)
    assert stored(pytester) == before
    monkeypatch.chdir(shutil.copytree(pytester.path, tmp_path / "moved"))
    assert suite() == (0, 1)


@pytest.mark.parametrize("tools", ["yes", "no", "reads"])
def test_changed_records_only_what_differs_and_writes_once(suite, pytester, tools):
    before = stored(pytester)
    assert suite("--ollama-record=changed", TOOLS=tools, DAY="Friday") == (0, tools == "yes")
    assert stored(pytester) == before
    suite(SECOND="three", passed=1)
    assert suite("--ollama-record=changed") == (1 if tools == "yes" else 3, 1)
    after = stored(pytester)
    assert [name for name in after if after[name] != before.get(name)] == ["test_writes"]
    assert suite() == (0, tools == "yes")


def test_changed_records_a_write_that_gives_another_result(suite):
    assert suite("--ollama-record=changed", RESULT="fine") == (2, 1)
    assert suite() == (0, 1)


@pytest.mark.parametrize("tools", ["yes", "no"])
def test_changed_records_a_shared_fixture(suite, tools):
    assert suite("--ollama-record=changed", GREETING="hello", TOOLS=tools) == (1, tools == "yes")
    assert suite() == (0, tools == "yes")


def test_changed_keeps_the_good_fixture_if_the_test_fails(suite, pytester, server):
    before, server.respond = stored(pytester), lambda request: Say("wrong")
    suite("--ollama-record=changed", SECOND="three", passed=1)
    assert stored(pytester)["test_writes"] == before["test_writes"]


def test_another_suites_marker_of_the_same_name_is_left_in_peace(pytester):
    pytester.makepyfile(
        "import pytest\n@pytest.mark.ollama('llama3', timeout=5)\ndef test_it(tmp_path): pass"
    )
    pytester.mkdir("llama3").joinpath("weights").touch()
    for options in ([], ["--ollama-record=changed"]):
        pytester.runpytest("-W", "error", *options).assert_outcomes(passed=1)


ENDINGS = """
import os, unittest, pytest
from ollama_agent import Agent

pytestmark = pytest.mark.ollama
IS_BAD = "BAD" in os.environ

class TestUnit(unittest.TestCase):
    def test_fails(self):
        self.assertFalse(Agent("m").run(str(IS_BAD)) and IS_BAD)

    def test_skips(self):
        if IS_BAD:
            self.skipTest("not today")
        Agent("m").run("Hi")

@pytest.fixture
def strict():
    yield
    assert not IS_BAD

def test_teardown(strict):
    Agent("m").run(str(IS_BAD))
"""


@pytest.mark.parametrize("mode", ["all", "changed"])
def test_only_a_test_that_passes_replaces_its_fixture(pytester, server, monkeypatch, mode):
    server.respond = lambda request: Say("Hi")
    monkeypatch.setenv("OLLAMA_HOST", server.url)
    pytester.makepyfile(test_it=ENDINGS)
    pytester.runpytest("--ollama-record=all").assert_outcomes(passed=3)
    good = stored(pytester)
    monkeypatch.setenv("BAD", "1")
    assert pytester.runpytest(f"--ollama-record={mode}").ret == 1
    assert {name: stored(pytester)[name] for name in good} == good
