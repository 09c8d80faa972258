import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from ollama_agent import ReplayMismatch, examples
from ollama_agent.recording.store import load
from ollama_agent.testing import load_fixture
from tests.support.fake import Say, call

FORMAT_1 = Path(__file__).parents[1] / "format1"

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
    (by_hand := pytester.path / "fixtures/test_it/by_hand").mkdir()
    (by_hand / "001.request.json").write_text("{}")  # Nobody could record it again.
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
    first, second = load(shoes).steps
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


TOOLS = '''
import os, pytest
from pathlib import Path
from ollama_agent import Agent, Defer, Paused, tool

pytestmark = pytest.mark.ollama

def look() -> str:
    """Look."""
    return os.environ["SYSTEM"]

@tool(writes=True)
def save() -> str:
    """Save."""
    Path("saved").touch()
    return "saved"

agent = Agent("m", [look, save], approve=lambda call: Defer())

def test_pause():
    with pytest.raises(Paused) as caught:
        agent.run("go")
    paused = caught.value
    assert agent.resume(paused.state, {paused.calls[0].id: True}).text == "saved"

@pytest.mark.ollama(run_tools=False)
def test_never_run():
    agent.run("go", approve=lambda call: True)
'''


@pytest.fixture
def tool_suite(suite, pytester, server):
    both = Say(calls=[("look", {}), ("save", {})])
    server.respond = lambda request: both if len(request["messages"]) == 1 else Say("saved")
    pytester.makepyfile(test_it=TOOLS)
    return suite


def test_tools_run_by_flag_or_setting_and_a_broken_one_fails(tool_suite, pytester, server):
    def run(*args, **options):
        (saved := pytester.path / "saved").unlink(missing_ok=True)
        outcomes = tool_suite(*args, "test_it.py", **options).parseoutcomes()
        return outcomes["passed"], saved.exists()

    assert run("--ollama-record=all") == (2, True)
    server.stop()
    assert run(system="broken") == (2, False)
    assert run("--ollama-run-tools") == (2, True)
    assert run("--ollama-run-tools", system="broken") == (1, False)
    pytester.makeini("[pytest]\nollama_run_tools = true")
    assert run() == (2, True)
    assert run("--ollama-run-tools=reads") == (2, False)
    assert run("-o", "ollama_run_tools=reads", system="broken") == (1, False)
    tool_suite("-o", "ollama_run_tools=all").stderr.fnmatch_lines(["*true, false or reads*"])


RAISING = """
def test_raising():
    with pytest.raises(ZeroDivisionError):
        agent.run("go", approve=lambda call: 1 / 0)
"""


def test_a_test_whose_approver_raises_gets_advice_that_works(tool_suite, pytester):
    pytester.makepyfile(test_it=TOOLS + RAISING)
    tool_suite("-k", "raising", "--ollama-record=all").assert_outcomes(passed=1)
    tool_suite("-k", "raising").stdout.fnmatch_lines(["*raised ZeroDivisionError*run_tools=True*"])
    pytester.makepyfile(test_it=TOOLS + "\n@pytest.mark.ollama(run_tools=True)" + RAISING)
    tool_suite("-k", "raising").assert_outcomes(passed=1)


SAME_NAMES = """
import pytest
from ollama_agent import Agent

pytestmark = pytest.mark.ollama
ask = lambda prompt: Agent("m").run(prompt).text

@pytest.fixture(scope="class")
def result(request):
    return ask(request.cls.__name__)

class TestOwn:
    @pytest.fixture(scope="class")
    @staticmethod
    def result(result):
        return ask(result + " again")

    def test_it(self, result):
        assert result == "TestOwn again"

class Base:
    @pytest.fixture(scope="class")
    @classmethod
    def inherited(cls):
        return ask(cls.__name__)

    def test_it(self, result, inherited):
        assert result == inherited == type(self).__name__

class TestA(Base): pass
class TestB(Base): pass

@pytest.fixture(scope="module", params=["x", ["y"]])
def word(request):
    return request.param[0]

@pytest.fixture(scope="module")
def doubled(word):
    return word * 2

@pytest.fixture(scope="module")
def answer(doubled):
    return ask(doubled)

def test_dependent(answer, doubled):
    assert answer == doubled

def test_module(from_conftest):
    assert from_conftest == __name__
"""

CONFTEST = """
import pytest
from ollama_agent import Agent

@pytest.fixture(scope="module")
def from_conftest(request):
    return Agent("m").run(request.module.__name__).text
"""


def test_shared_fixtures_with_one_name_get_separate_recordings(suite, pytester, server):
    pytester.makepyfile(test_it=SAME_NAMES, test_other=SAME_NAMES, conftest=CONFTEST)
    suite("--ollama-record=missing").assert_outcomes(passed=12)
    server.stop()
    suite().assert_outcomes(passed=12)
    suite("-k", "TestB or word1").assert_outcomes(passed=4)
    suite("--ollama-unused").stdout.fnmatch_lines(["*unused ollama fixtures: 0*"])


FROM_0_1 = """
import pytest
from ollama_agent import Client

class TestOld:
    @pytest.fixture(scope="class", params=["a"])
    @staticmethod
    def reply():
        return Client().chat(open("request.json", "rb").read())

    @pytest.mark.ollama
    def test_it(self, reply):
        assert reply["done"]
"""


def test_a_shared_fixture_replays_from_where_the_first_release_put_it(suite, pytester, server):
    fixtures = (load(path.parent) for path in sorted(FORMAT_1.rglob("manifest.json")))
    old = next(each for each in fixtures if len(each.steps) == 1 and each.outcome == "ok")
    shutil.copytree(old.path, pytester.path / "fixtures/test_it/setup.reply.0")
    shutil.copy(old.path / "001.request.json", pytester.path / "request.json")
    pytester.makepyfile(test_it=FROM_0_1)
    suite("--ollama-record=missing").assert_outcomes(passed=1)
    assert server.headers == []
