"""The terminal conversation."""

import signal
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import click

from .._util.text import plural
from ..agent import Agent
from ..errors import AgentError, FixtureError
from ..recording.conversation import conversation
from ..recording.recorder import Recorder
from ..recording.store import Fixture
from ..results import Result
from ..wire.messages import Message
from .progress import follow
from .terminal import note


def converse(agent: Agent, record: Path | None, earlier: Fixture | None) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401  Importing it gives input() line editing.

    agent = agent.replace(drop_old_turns=True)
    history = conversation(earlier) if earlier else []
    if earlier:
        note(f"Continuing {earlier.path}, with {plural(len(history), 'message')}.")
    note(f"Chatting with {agent.model}. Tools: {', '.join(agent.toolbox) or 'none'}. Ctrl-D ends.")
    recorder, is_good, has_failed = None, earlier is not None, False
    with ExitStack() as stack:
        # Closing the terminal ends the chat like any other way out, with its recording finished.
        for ending in {signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)}:
            stack.callback(signal.signal, ending, signal.signal(ending, lambda *_: sys.exit(1)))
        stack.callback(lambda: recorder and recorder.close("ok" if is_good else None))
        while (prompt := _read_prompt()) is not None:
            # Opened late, so that a chat in which nothing was said replaces no fixture.
            if record and recorder is None:
                recorder = Recorder(record, after=earlier)
            events = agent.stream(prompt, history=history, record=recorder)
            try:
                history, is_good = follow(events, agent.model).messages, True
            except (KeyboardInterrupt, click.Abort):
                note("\nStopped.", "yellow")
                history = _worth_keeping(history, events.so_far)
            except FixtureError:
                is_good = False
                raise
            except AgentError as error:
                note(f"error: {error}", "red")
                history, has_failed = _worth_keeping(history, error.result), True
    if recorder:
        note(f"Recorded in {recorder.path}")
    if has_failed and not sys.stdin.isatty():
        sys.exit(1)


def _read_prompt() -> str | None:
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "").strip()
        except EOFError:
            if sys.stdin.isatty():
                note("")
            return None
        except KeyboardInterrupt:
            note("\nCtrl-D or /exit ends the chat.")
            continue
        if line:
            return None if line in ("/exit", "/quit", "/bye") else line


def _worth_keeping(history: list[Message], unfinished: Result) -> list[Message]:
    """An unfinished turn is forgotten, unless it got as far as calling something."""
    return unfinished.messages if unfinished.calls else history
