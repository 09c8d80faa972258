import subprocess
import sys

import httpx
import pytest

from ollama_agent import ReplayMismatch, examples
from ollama_agent.recording.store import load
from ollama_agent.testing import load_fixture
from tests.support.fake import Say, call

SUITE = '''
import asyncio, os, re, uuid
import pytest
from ollama_agent import Agent, AgentError, Client

pytestmark = pytest.mark.ollama(ignore=[re.compile("day [0-9]+")])

def fresh() -> str:
    """Make an id."""
    inner = Agent("m").run("inner").text
    return f"{inner} {uuid.uuid4()}"

agent = Agent("m", [fresh], system=os.environ["SYSTEM"])

@pytest.mark.parametrize("prompt", ["a/b", "a:b", "A", "a"])
def test_many(prompt):
    result = agent.run(prompt)
    assert result.text == result.calls[0].output

class TestGroup:
    @pytest.mark.anyio
    async def test_async(self, anyio_backend):
        results = await asyncio.gather(agent.arun("one"), agent.arun("two"))
        assert len({result.text for result in results}) == 2
        assert Client().chat({"model": "m", "messages": [{"role": "user", "content": "x"}]})["done"]

@pytest.fixture
def anyio_backend():
    return "asyncio"

def test_careless():
    try:
        agent.run("go")
    except AgentError:
        pass
'''


@pytest.fixture
def suite(pytester, server, monkeypatch):
    def respond(request):
        last = request["messages"][-1]
        return (
            call("fresh") if "tools" in request and last["role"] == "user" else Say(last["content"])
        )

    def run(*args, system="day 1"):
        monkeypatch.setenv("SYSTEM", system)
        return pytester.runpytest_subprocess("-p", "no:cacheprovider", *args)

    server.respond = respond
    monkeypatch.setenv("OLLAMA_HOST", server.url)
    pytester.makepyfile(test_it=SUITE)
    return run


def test_from_a_missing_fixture_to_a_changed_prompt(suite, server):
    missing = suite()
    missing.assert_outcomes(failed=6)
    missing.stdout.fnmatch_lines(
        ["*Record it with: pytest test_it.py::test_careless --ollama-record=missing"]
    )
    assert server.headers == []

    suite("--ollama-record=missing", "-n", "2").assert_outcomes(passed=6)
    asked = len(server.headers)
    suite("--ollama-record=missing", system="day 2").assert_outcomes(passed=6)
    changed = suite(system="night 1")
    changed.assert_outcomes(failed=6)
    changed.stdout.fnmatch_lines(
        ['  - "day 1"', '  + "night 1"', "To record it again: pytest *--ollama-record=all"]
    )
    assert len(server.headers) == asked

    suite("--ollama-record=all", system="night 1").assert_outcomes(passed=6)
    suite("-n", "2", system="night 1").assert_outcomes(passed=6)


def test_unused_exchanges_fail_and_unused_fixtures_are_listed(suite, pytester):
    suite("--ollama-record=all").assert_outcomes(passed=6)
    pytester.makepyfile(test_it=SUITE.replace('"A", ', "").replace('agent.run("go")', "pass"))
    shorter = suite()
    shorter.assert_outcomes(passed=4, failed=1)
    shorter.stdout.fnmatch_lines(["*step 1 was never requested*"])
    suite("--ollama-unused", "-k", "careless").stdout.fnmatch_lines(
        ["*unused ollama fixtures: 1*", "*test_many?A?-*"]
    )


def test_the_plugin_is_light():
    heavy = {"httpx", "pydantic", "click"}
    code = f"import sys, ollama_agent.pytest_plugin; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_fixture_answers_bare_httpx(httpx_mock):
    shoes = examples.FIXTURES / "shoes"
    load_fixture(httpx_mock, shoes)
    first, second = load(shoes).exchanges
    assert (
        httpx.post("http://localhost:11434/api/chat", json=first.request()).content
        == first.response_body
    )
    with pytest.raises(ReplayMismatch, match="step 2"):
        httpx.post("http://localhost:11434/api/chat", json=second.request() | {"model": "other"})


SHARED = """
import os, pytest
from ollama_agent import Agent

pytestmark = pytest.mark.ollama

@pytest.fixture(scope="module")
def warm():
    return Agent("m").run("warm").text

@pytest.fixture
def polite():
    yield
    Agent("m").run("bye")

def test_a(warm):
    assert Agent("m").run(os.environ["SYSTEM"]).text == "day 1"

def test_b(warm, polite):
    assert warm == "warm"

@pytest.mark.skip
def test_skipped():
    pass
"""


def test_shared_fixtures_teardowns_skips_and_failed_recordings(suite, pytester, server):
    pytester.makepyfile(test_it=SHARED)
    suite("--ollama-record=missing").assert_outcomes(passed=2, skipped=1)
    assert sorted(path.name for path in pytester.path.glob("fixtures/*/*")) == [
        "setup.warm.0",
        "test_a",
        "test_b",
    ]
    suite("--ollama-unused").stdout.fnmatch_lines(["*unused ollama fixtures: 0*"])
    suite("--ollama-record=all", "-k", "test_a", system="wrong").assert_outcomes(failed=1)
    server.stop()
    suite().assert_outcomes(passed=2, skipped=1)
    suite("-k", "test_b").assert_outcomes(passed=1)
