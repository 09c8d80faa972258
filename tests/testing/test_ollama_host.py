"""`ollama_host`: a test's fixture, recorded and replayed for clients that are not ours."""

import os
import socket
from pathlib import Path

import pytest

from ollama_agent.recording.store import load
from tests.support.endpoints import completion, serve_all_endpoints
from tests.support.fake import Raw, Say, error, free_port, line, text_line, until_hang_up
from tests.support.helpers import files_of

ROOT = Path(__file__).parents[2]
MISSING, CHANGED, ALL = (f"--ollama-record={mode}" for mode in ("missing", "changed", "all"))

PRELUDE = """
import asyncio, json, os, re, subprocess, sys
import httpx, pytest, requests
from ollama_agent import Agent, Client

ENV = os.environ

def chat(text, stream=False):
    return {"model": "m", "messages": [{"role": "user", "content": text}], "stream": stream}

def post(text):
    # Loading the certificates would take longer than the test.
    return httpx.post(f"{ENV['OLLAMA_HOST']}/api/chat", json=chat(text), verify=False)

def ask(text):
    return post(text).json()["message"]["content"]
"""

ASKS = """
def test_it(ollama_host):
    for word in ENV["WORDS"].split():
        assert ask(word) == word
"""

SWALLOWS = """
def test_it(ollama_host):
    for word in ENV["WORDS"].split():
        post(word)
"""


class Suite:
    """A user's test file, before a server that repeats what it is told."""

    def __init__(self, pytester, server, monkeypatch):
        self.pytester = pytester
        self.server = server
        self.monkeypatch = monkeypatch
        self.folder = pytester.path / "fixtures/test_it"
        self.live = []
        """What reached the server in the last run."""
        self.output = ""

    def write(self, source):
        self.pytester.makepyfile(test_it=PRELUDE + source)

    def run(self, *options, passed=1, failed=0, **environment):
        for name, value in environment.items():
            self.monkeypatch.setenv(name, value)
        before = len(self.server.requests)
        result = self.pytester.runpytest(
            "-W", "error", "--assert=plain", "--show-capture=no", *options
        )
        result.assert_outcomes(passed=passed, failed=failed)
        self.live = [prompt_of(request) for request in self.server.requests[before:]]
        self.output = result.stdout.str()

    def fail(self, *options, **environment):
        self.run(*options, passed=0, failed=1, **environment)

    def record_and_replay(self, passed=1):
        self.run(MISSING, passed=passed)
        self.run(passed=passed)
        assert self.live == []

    def prompts(self, name="test_it"):
        return [prompt_of(step.payload()) for step in load(self.folder / name).steps]

    def files(self, name="test_it"):
        return files_of(self.folder / name)


def prompt_of(request):
    return request["messages"][-1]["content"] if "messages" in request else request["input"]


@pytest.fixture
def suite(pytester, server, monkeypatch):
    server.respond = lambda request: Say(prompt_of(request))
    monkeypatch.setenv("OLLAMA_HOST", server.url)
    monkeypatch.setenv("WORDS", "one two")
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")  # The others only take time.
    monkeypatch.setenv("PYTEST_PLUGINS", "ollama_agent.pytest_plugin")
    return Suite(pytester, server, monkeypatch)


@pytest.fixture
def recorded(suite):
    suite.write(ASKS)
    suite.run(MISSING)
    return suite


CLIENTS = '''
def text_of(lines):
    return "".join(json.loads(each)["message"]["content"] for each in lines)

def test_httpx(ollama_host):
    assert ask("httpx") == "httpx"

def test_requests(ollama_host):
    reply = requests.post(f"{ollama_host}/api/chat", json=chat("requests"))
    assert reply.json()["message"]["content"] == "requests"

def test_stream(ollama_host):
    with httpx.stream("POST", f"{ollama_host}/api/chat", json=chat("streamed", True)) as reply:
        lines = list(reply.iter_lines())
    assert len(lines) == 4
    assert text_of(lines) == "streamed"

def test_async(ollama_host):
    async def ask_all():
        async with httpx.AsyncClient(base_url=ollama_host) as client:
            posts = [client.post("/api/chat", json=chat(word, True)) for word in "abc"]
            return await asyncio.gather(*posts)

    assert [text_of(reply.iter_lines()) for reply in asyncio.run(ask_all())] == ["a", "b", "c"]

CHILD = """
import os, sys, urllib.request
url = os.environ["OLLAMA_HOST"] + "/api/chat"
print(urllib.request.urlopen(url, sys.argv[1].encode()).read().decode())
"""

def test_subprocess(ollama_host):
    printed = subprocess.check_output([sys.executable, "-c", CHILD, json.dumps(chat("child"))])
    assert json.loads(printed)["message"]["content"] == "child"
'''


def test_any_client_is_recorded_and_replayed(suite):
    suite.write(CLIENTS)
    suite.record_and_replay(passed=5)


def test_other_endpoints_are_recorded_and_replayed(suite, server):
    vectors = Raw([line({"model": "m", "embeddings": [[0.5, 1.0]]})])
    serve_all_endpoints(server).script(completion(False, "Hi"), completion(True, "Ho"), vectors)
    suite.write("""
def test_it(ollama_host):
    url = f"{ollama_host}/v1/chat/completions"
    whole = requests.post(url, json=chat("whole"))
    assert whole.json()["choices"][0]["message"]["content"] == "Hi"
    streamed = requests.post(url, json=chat("streamed", True))
    assert streamed.headers["content-type"].startswith("text/event-stream")
    assert '"Ho"' in streamed.text
    embedded = requests.post(f"{ollama_host}/api/embed", json={"model": "m", "input": "text"})
    assert embedded.json()["embeddings"] == [[0.5, 1.0]]
    assert requests.get(f"{ollama_host}/v1/models").json()["data"][0]["id"] == "listed"
""")
    suite.record_and_replay()


def test_an_abandoned_stream_is_recorded_as_far_as_it_came(suite, server):
    server.respond = lambda request: Raw([text_line("First"), until_hang_up(server)])
    suite.write("""
def test_it(ollama_host):
    with httpx.stream("POST", f"{ollama_host}/api/chat", json=chat("Go on", True)) as reply:
        assert "First" in next(reply.iter_lines())
""")
    suite.record_and_replay()
    assert server.hung_up.wait(5)


def test_an_error_and_a_broken_stream_are_replayed(suite, server):
    replies = [error(500, "out of memory"), Raw([text_line("Half")], drop=True)]
    server.respond = lambda request: replies.pop(0)
    suite.write("""
def test_it(ollama_host):
    assert post("error").status_code == 500
    with pytest.raises(httpx.RemoteProtocolError):
        post("broken")
""")
    suite.record_and_replay()


def test_our_own_clients_are_recorded_once(suite):
    suite.write("""
early = Agent("m")

def test_it(ollama_host):
    early.run("early")
    ask("httpx")
    Agent("m").run("default")
    Agent("m", host=ollama_host).run("given")
    Client().chat(chat("client"))
""")
    suite.record_and_replay()
    assert suite.prompts() == ["early", "httpx", "default", "given", "client"]


def test_with_no_fixture_it_says_how_to_record_one(suite):
    suite.write(SWALLOWS)
    suite.fail()
    assert f"Record it with: pytest test_it.py::test_it {MISSING}" in suite.output
    assert suite.live == []
    assert not suite.folder.exists()


@pytest.mark.parametrize("source", [ASKS, SWALLOWS], ids=["raised", "swallowed"])
def test_a_mismatch_fails_with_the_diff(recorded, source):
    recorded.write(source)
    recorded.fail(WORDS="one three")
    assert '  - "two"\n  + "three"' in recorded.output
    assert "KeyError" not in recorded.output
    assert recorded.live == []


def test_each_exchange_must_be_used_exactly_once(recorded):
    recorded.fail(WORDS="one")
    assert "1 exchange left unused" in recorded.output
    recorded.write(SWALLOWS)
    recorded.fail(WORDS="one two two")


def test_missing_keeps_a_fixture_and_all_replaces_it(recorded):
    recorded.fail(MISSING, WORDS="three")
    assert recorded.live == []
    recorded.run(ALL)
    assert recorded.prompts() == ["three"]


@pytest.mark.parametrize(
    ("run_tools", "live"), [(False, ["one", "three"]), (True, ["three"])], ids=["again", "onwards"]
)
def test_changed_records_only_a_test_that_differs(recorded, run_tools, live):
    recorded.write(f"@pytest.mark.ollama(run_tools={run_tools}){ASKS}")
    before = recorded.files()
    recorded.run(CHANGED)
    assert recorded.live == []
    assert recorded.files() == before
    recorded.run(CHANGED, WORDS="one three")
    assert recorded.live == live
    assert recorded.prompts() == ["one", "three"]
    recorded.run(CHANGED, WORDS="one")
    assert recorded.prompts() == ["one"]


@pytest.mark.parametrize("mode", [ALL, CHANGED])
def test_a_failed_test_keeps_the_old_fixture(recorded, server, mode):
    before = recorded.files()
    server.respond = lambda request: Say("wrong")
    recorded.fail(mode, WORDS="three")
    assert recorded.files() == before
    assert recorded.prompts("test_it.partial") == ["three"]


def test_a_server_that_is_down_is_named_and_costs_no_fixture(recorded):
    before = recorded.files()
    address = f"127.0.0.1:{free_port()}"
    recorded.write("""
def test_it(ollama_host):
    reply = post("one")
    assert reply.is_success, reply.text
""")
    recorded.fail(ALL, OLLAMA_HOST=address)
    assert address in recorded.output
    assert recorded.files() == before


def test_ignored_and_substituted_values_may_change(suite):
    suite.write("""
@pytest.mark.ollama(ignore=re.compile(r"[0-9]+:[0-9]+"), substitute={"DAY": ENV["DAY"]})
def test_it(ollama_host, tmp_path, ollama_substitute):
    ticket = ollama_substitute["TICKET"] = os.urandom(4).hex()
    text = f"Fix {ticket} in {tmp_path} by {ENV['DAY']}"
    assert ask(text) == text
    ask(f"It is {ENV['TIME']}")
""")
    suite.run(MISSING, DAY="Monday", TIME="10:00")
    suite.run(DAY="Friday", TIME="11:11")
    assert suite.live == []


def test_secrets_reach_the_server_and_not_the_fixture(suite, server):
    suite.write("""
def test_it(ollama_host):
    text = f"Use {ENV['SHOP_API_KEY']}"
    headers = {"authorization": "Bearer in-header-1234"}
    reply = requests.post(f"{ollama_host}/api/chat", json=chat(text), headers=headers)
    assert reply.json()["message"]["content"] == text
""")
    suite.run(MISSING, SHOP_API_KEY="sk-first-12345678")
    assert suite.live == ["Use sk-first-12345678"]
    assert server.headers[-1]["authorization"] == "Bearer in-header-1234"
    stored = b"".join(suite.files().values())
    assert b"sk-first" not in stored
    assert b"in-header" not in stored
    suite.run(SHOP_API_KEY="sk-second-12345678")


@pytest.mark.parametrize(
    "test",
    ["@pytest.mark.ollama\ndef test_it():", "def test_it(ollama_host):"],
    ids=["mark", "use"],
)
def test_a_test_that_asks_for_a_fixture_and_sends_nothing_fails(suite, test):
    suite.write(f"{test} pass")
    suite.fail()
    assert "`ollama_host`" in suite.output


def test_a_test_that_goes_past_the_host_keeps_its_fixture(recorded):
    before = recorded.files()
    recorded.write("""
URL = f"{ENV['OLLAMA_HOST']}/api/chat"

def test_it(ollama_host):
    requests.post(URL, json=chat("live"))
""")
    recorded.fail(ALL)
    assert recorded.files() == before


def test_a_modules_marker_may_cover_a_test_that_sends_nothing(suite):
    suite.write("""
pytestmark = pytest.mark.ollama

def test_it():
    pass
""")
    suite.run()
    assert not suite.folder.exists()


def test_a_test_may_rely_on_a_shared_fixtures_exchange(suite):
    suite.write("""
@pytest.fixture(scope="module")
def greeting():
    return Agent("m").run("hello").text

@pytest.mark.ollama
def test_first(greeting):
    assert greeting == "hello"

@pytest.mark.ollama
def test_second(greeting):
    assert greeting == "hello"
""")
    suite.record_and_replay(passed=2)
    assert suite.prompts("setup.greeting.0") == ["hello"]


def test_a_pytest_fixture_may_take_the_host_for_its_test(suite):
    suite.write("""
@pytest.fixture
def session(ollama_host):
    ask("hello")
    yield
    ask("goodbye")

def test_it(session):
    ask("work")
""")
    suite.record_and_replay()
    assert suite.prompts() == ["hello", "work", "goodbye"]


IN_A_ROW = """
@pytest.fixture(scope="module")
def session():
    with requests.Session() as kept_alive:
        yield kept_alive

@pytest.mark.parametrize("name", ["first", "second"])
def test_it(ollama_host, session, name):
    session.post(f"{ollama_host}/api/chat", json=chat(ENV.get(name.upper(), name)))
"""


def test_tests_in_a_row_keep_to_their_own_fixtures(suite):
    suite.write(IN_A_ROW)
    suite.run(MISSING, passed=2)
    assert suite.prompts("test_it[first]") == ["first"]
    assert suite.prompts("test_it[second]") == ["second"]
    suite.run(passed=1, failed=1, FIRST="second")
    assert "FAILED test_it.py::test_it[first]" in suite.output


def test_xdist_records_and_replays(suite):
    suite.write(IN_A_ROW)
    suite.run(MISSING, "-pxdist", "-n2", passed=2)
    assert suite.prompts("test_it[second]") == ["second"]
    suite.run("-pxdist", "-n2", passed=2)
    assert suite.live == []


@pytest.mark.parametrize("is_set", [True, False], ids=["set", "unset"])
def test_the_environment_is_restored_even_after_a_failure(suite, monkeypatch, is_set):
    for name in ("OLLAMA_HOST", "NO_PROXY", "no_proxy"):
        if is_set:
            monkeypatch.setenv(name, os.environ.get(name, "localhost"))
        else:
            monkeypatch.delenv(name, raising=False)
    suite.write("""
def settings():
    return [ENV.get(name) for name in ("OLLAMA_HOST", "NO_PROXY", "no_proxy")]

BEFORE = settings()

def test_during(ollama_host):
    assert ENV["OLLAMA_HOST"] == ollama_host
    raise RuntimeError("on purpose")

def test_after():
    assert settings() == BEFORE
""")
    suite.run(passed=1, failed=1)
    assert "FAILED test_it.py::test_during - RuntimeError" in suite.output


def test_an_http_proxy_is_passed_by(recorded):
    proxy = f"http://127.0.0.1:{free_port()}"
    recorded.run(http_proxy=proxy, HTTP_PROXY=proxy, no_proxy="", NO_PROXY="")


def test_the_server_stops_with_pytest(suite):
    suite.write("""
def test_it(ollama_host):
    ask(ollama_host.rpartition(":")[2])
""")
    suite.run(MISSING)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", int(suite.live[0])))


def test_unused_counts_a_test_that_only_takes_the_host(recorded):
    listing = recorded.pytester.runpytest("--ollama-unused").outlines
    assert "unused ollama fixtures: 0" in listing[-1]
    recorded.write(ASKS.replace("test_it", "test_renamed"))
    listing = recorded.pytester.runpytest("--ollama-unused").outlines
    assert listing[-1] == str(recorded.folder / "test_it")


PEERS = {
    "ollama": """
import ollama
print(ollama.chat("m", messages).message.content)
""",
    "langchain": """
from langchain_ollama import ChatOllama
print(ChatOllama(model="m").invoke(messages).content)
""",
    "openai": """
import openai
client = openai.OpenAI(base_url=os.environ["OLLAMA_HOST"] + "/v1", api_key="none")
print(client.chat.completions.create(model="m", messages=messages).choices[0].message.content)
""",
}


@pytest.mark.system
def test_real_clients_in_subprocesses(suite, server):
    serve_all_endpoints(server).script(completion(False, "Hi"))
    start = "import os\nmessages = [{'role': 'user', 'content': 'Hi'}]"
    commands = [
        [str(ROOT / ".cache/peers" / peer / "bin/python"), "-c", start + source]
        for peer, source in PEERS.items()
    ]
    suite.write(f"""
def test_it(ollama_host):
    children = [subprocess.Popen(each, stdout=subprocess.PIPE) for each in {commands!r}]
    assert [child.communicate()[0].strip() for child in children] == [b"Hi"] * 3
""")
    suite.record_and_replay()
    assert suite.prompts() == ["Hi"] * 3


def test_a_server_that_is_down_does_not_replace_a_good_fixture(suite):
    suite.write(SWALLOWS)
    suite.run(MISSING)
    before = suite.files()
    suite.fail(ALL, OLLAMA_HOST=f"127.0.0.1:{free_port()}")
    assert "Cannot reach Ollama" in suite.output
    assert suite.files() == before


def test_undoing_the_tests_own_patches_does_not_send_it_live(suite):
    suite.write("def test_it(ollama_host, monkeypatch): ask('one'); monkeypatch.undo(); ask('two')")
    suite.record_and_replay()


def test_an_agent_that_spells_the_host_as_localhost_is_recorded_once(suite):
    host = "ollama_host.replace('127.0.0.1', 'localhost')"
    suite.write(f"def test_it(ollama_host): Agent('m', host={host}).run('one')")
    suite.record_and_replay()
    assert suite.prompts() == ["one"]


def test_a_miss_during_setup_says_how_to_record(suite):
    suite.write("@pytest.fixture\ndef asked(ollama_host): ask('one')\ndef test_it(asked): pass")
    result = suite.pytester.runpytest()
    result.assert_outcomes(errors=1)
    assert "KeyError" not in result.stdout.str()
    assert MISSING in result.stdout.str()
