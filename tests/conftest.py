import re
import signal
import subprocess
import sys

import pytest
from click.testing import CliRunner
from hypothesis import settings

from ollama_agent import Agent
from ollama_agent.cli import main
from tests.support import open_library
from tests.support.fake import ENGINES, FakeOllama
from tests.support.helpers import Mode

pytest_plugins = ["pytester"]

# A background job ignores these signals, and the processes that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def server():
    fake = FakeOllama()
    yield fake
    fake.stop()


@pytest.fixture(params=ENGINES)
def engine(request, server):
    """Runs a test once for each Ollama that the server can act as."""
    server.act_as(request.param)
    return request.param


@pytest.fixture
def make(server):
    return lambda *tools, **settings: Agent("m", tools, host=server.url, **settings)


@pytest.fixture
def no_backoff(monkeypatch):
    monkeypatch.setattr("ollama_agent.loop.request._FIRST_PAUSE", 0)


@pytest.fixture(params=["run", "arun", "stream", "astream"])
def run(request):
    return Mode(request.param)


@pytest.fixture
def cli(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def invoke(*args, input=None):
        return CliRunner().invoke(main, list(map(str, args)), input=input, catch_exceptions=False)

    return invoke


@pytest.fixture
def launch():
    """Starts a listening command in its own process, and returns the process and its address."""
    processes = []

    def start(*args, env=None):
        command = [sys.executable, "-m", "ollama_agent", *map(str, args), "--port", "0"]
        processes.append(
            process := subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=env)
        )
        banner = process.stderr.readline()
        urls = re.findall(r"http://[\w.:/]+", banner)
        assert urls, banner
        return process, urls[-1].rstrip("/")

    yield start
    for process in processes:
        process.terminate()
        process.communicate(timeout=20)


@pytest.fixture
def library(monkeypatch):
    with open_library.serving() as url:
        monkeypatch.setenv("OPEN_LIBRARY_URL", url)
        yield
