"""Tools, approvers and ways of running an agent that many tests share."""

import asyncio
import sys
from pathlib import Path

import pytest
from hypothesis import strategies as st

from ollama_agent import Agent, Defer, Paused, Tool, testing, tool
from ollama_agent.events import Text
from tests.support.fake import call


def plus(x: int, y: int) -> int:
    """Add."""
    return x + y


def returning(value, **options):
    return tool(lambda: value, name="get", description="Get.", **options)


PAY = call("pay", amount="5")


class Bank:
    def __init__(self, trouble=(), **options):
        self.paid, self.trouble = [], list(trouble)
        self.tool = Tool(self.pay, writes=True, **options)

    def pay(self, amount: int, note: str = "") -> str:
        """Pay."""
        self.paid.append(amount)
        if self.trouble:
            self.trouble.pop(0)()
        return "paid"


def fail(error):
    def raising():
        raise error

    return raising


def statuses(result):
    return [each.status for each in result.calls]


def yes(call):
    return True


def defer(call):
    return Defer()


def pause(start, *args, **options):
    """The `Paused` that a run or a resume ends in."""
    with pytest.raises(Paused) as caught:
        start(*args, **options)
    return caught.value


def approve_all(paused):
    return {each.id: True for each in paused.calls}


SCRIPT = str(Path(__file__).with_name("mcp_server.py"))

STDIO = {"mcpServers": {"notes": {"command": sys.executable, "args": [SCRIPT]}}}

JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=3)
    ),
)


class Mode:
    """Runs an agent through one of its four entry points."""

    def __init__(self, name):
        self.name, self.streams, self.events = name, "stream" in name, []

    def __call__(self, agent, prompt="go", **options):
        return self._finish(getattr(agent, self.name)(prompt, **options))

    def resume(self, agent, state, decisions, **options):
        name = self.name.replace("stream", "resume_stream").replace("run", "resume")
        return self._finish(getattr(agent, name)(state, decisions, **options))

    def _finish(self, started):
        self.events = []
        if self.name == "run":
            return started
        if self.name == "arun":
            return asyncio.run(started)
        if self.name == "astream":
            return asyncio.run(self._astream(started))
        with started as events:
            for event in events:
                self.events.append(event)
        return events.result

    async def _astream(self, started):
        async with started as events:
            async for event in events:
                self.events.append(event)
        return events.result

    @property
    def shown(self):
        return "".join(event.text for event in self.events if isinstance(event, Text))


def called(tools, name, /, **arguments):
    """What comes of a model making this one call, with every write approved."""
    with testing.scripted(testing.call(name, **arguments), "Done."):
        return Agent("m", tools, approve=yes).run("go").calls[0]


def files_of(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}
