import asyncio
import re
import subprocess
import sys

import pytest
from click.testing import CliRunner
from hypothesis import settings

from ollama_agent import Agent
from ollama_agent.cli import main
from ollama_agent.events import Text
from tests.support import open_library
from tests.support.fake import FakeOllama

pytest_plugins = ["pytester"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def server():
    fake = FakeOllama()
    yield fake
    fake.stop()


@pytest.fixture
def make(server):
    return lambda *tools, **settings: Agent("m", tools, host=server.url, **settings)


@pytest.fixture
def no_backoff(monkeypatch):
    monkeypatch.setattr("ollama_agent.loop.request._FIRST_PAUSE", 0)


class Mode:
    """Runs an agent through one of its four entry points."""

    def __init__(self, name):
        self.name, self.streams, self.events = name, "stream" in name, []

    def __call__(self, agent, prompt="go", **options):
        self.events = []
        if self.name == "run":
            return agent.run(prompt, **options)
        if self.name == "arun":
            return asyncio.run(agent.arun(prompt, **options))
        if self.name == "astream":
            return asyncio.run(self._astream(agent, prompt, options))
        with agent.stream(prompt, **options) as events:
            for event in events:
                self.events.append(event)
        return events.result

    async def _astream(self, agent, prompt, options):
        async with agent.astream(prompt, **options) as events:
            async for event in events:
                self.events.append(event)
        return events.result

    @property
    def shown(self):
        return "".join(event.text for event in self.events if isinstance(event, Text))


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
