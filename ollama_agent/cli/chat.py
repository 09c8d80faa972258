"""The `chat` command: a conversation in the terminal."""

import re
import signal
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple, Unpack

import click

from .._util.text import one_line, plural
from ..agent import Agent, all_tools
from ..errors import AgentError, FixtureError
from ..loop.history import checked
from ..recording.fixture import Fixture
from ..recording.folder import check_is_latest
from ..recording.recorder import Recorder
from ..recording.store import load
from ..results import Result
from ..runs import secrets_of
from ..statuses import may_be_applied
from ..wire.messages import Message
from . import options
from .console import follow
from .loading import build_agent, with_terminal_approval
from .options import PATH, AgentFlags, option
from .terminal import note

_COMMANDS = {
    "/help": "Show this list.",
    "/tools": "List the tools that the model may call.",
    "/clear": "Forget the conversation so far.",
    "/retry": "Send the last message again, for a new reply.",
    "/exit": "End the chat, as Ctrl-D does.",
}
_EXITS = ("/exit", "/quit", "/bye")
_KEYS = "Ctrl-C stops a reply. Alt-Enter starts a new line. A pasted block is one message."
_COMMAND = re.compile(r"/[\w?-]*([ \t].*)?")
"""One line, whose first word is not a path such as /etc/hosts."""


class Question(NamedTuple):
    """What the user asked in one turn, kept so that it can be asked again."""

    text: str
    history: list[Message]
    images: Sequence[bytes] = ()


@options.command()
@options.agent
@options.record
@option(
    "--continue DIR",
    "Go on from this recording, and add to it unless --record names another.",
    "earlier",
    type=PATH,
)
def chat(record: Path | None, earlier: Path | None, **flags: Unpack[AgentFlags]) -> None:
    """Hold a conversation.

    Ctrl-C stops a reply, /help lists the commands, and Ctrl-D ends the chat.
    """
    agent = with_terminal_approval(build_agent(flags), flags)
    fixture = None
    if earlier:
        check_is_latest(earlier)
        fixture = load(earlier, secrets_of(agent))
        if fixture.chats and not (flags["model"] or flags["agent"]):
            agent = agent.replace(model=str(fixture.chats[-1].request().get("model")))
        if fixture.outer_parts and not flags["calling"] and agent.calling == "auto":
            agent = agent.replace(
                calling=fixture.outer_parts[-1].record.settings.get("calling", "auto")
            )
    _converse(agent, record or earlier, fixture)


def _converse(agent: Agent, record: Path | None, earlier: Fixture | None) -> None:
    chat = Chat(agent.replace(drop_old_turns=True), record, earlier)
    if earlier:
        note(f"Continuing {earlier.path}, with {plural(len(chat.history), 'message')}.")
    tools = one_line(", ".join(agent.toolbox)) or "none"
    note(f"Chatting with {agent.model}. Tools: {tools}. /help lists commands. Ctrl-D ends.")
    with ExitStack() as stack:
        # Closing the terminal ends the chat like any other way out, with its recording finished.
        for ending in {signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)}:
            stack.callback(signal.signal, ending, signal.signal(ending, lambda *_: sys.exit(1)))
        stack.callback(chat.close)
        if sys.stdin.isatty():
            threading.Thread(target=_warm, args=[chat.agent], daemon=True).start()
        for text in _typed() if sys.stdin.isatty() else sys.stdin:
            if text.strip() in _EXITS:
                break
            if text.strip():
                chat.handle(text.rstrip())
    if chat.recorder:
        note(f"Recorded in {chat.recorder.path}")
    if chat.has_failed and not sys.stdin.isatty():
        sys.exit(1)


class Chat:
    """The state of one conversation. Each message is a run."""

    def __init__(self, agent: Agent, record: Path | None, earlier: Fixture | None) -> None:
        self.agent = agent
        self.history = earlier.conversation() if earlier else []
        self.recorder: Recorder | None = None
        self.has_failed = False
        self._record = record
        self._earlier = earlier
        self._is_worth_keeping = earlier is not None
        self._last, self._has_last_written = _last_turn(earlier) if earlier else (None, False)

    def handle(self, text: str) -> None:
        """Carry out a command, or send a message."""
        if not _COMMAND.fullmatch(text):
            # A block keeps the indentation of its first line.
            self._ask(Question(text.lstrip("\n" if "\n" in text else None), self.history))
        elif text in ("/help", "/?"):
            note("\n".join([*(f"{name:8}{does}" for name, does in _COMMANDS.items()), _KEYS]))
        elif text == "/tools":
            note("\n".join(self._tool_lines()) or "This agent has no tools.")
        elif text == "/clear":
            self.history = []
            self._last = None
            note("The conversation is cleared.")
        elif text == "/retry":
            self._retry()
        else:
            advice = "See /help. To send it to the model, put a space before it."
            note(f"Unknown command: {one_line(text, 60)}. {advice}", "yellow")

    def close(self) -> None:
        """Finish the recording."""
        if self.recorder:
            self.recorder.close("ok" if self._is_worth_keeping else None)

    def _ask(self, question: Question) -> None:
        # Opened late, so that a chat in which nothing was said replaces no fixture.
        if self._record and self.recorder is None:
            secrets = secrets_of(self.agent)
            self.recorder = Recorder(self._record, after=self._earlier, secrets=secrets)
        events = self.agent.stream(
            question.text, history=question.history, images=question.images, record=self.recorder
        )
        is_answered = False
        try:
            follow(events, self.agent.model)
            is_answered = self._is_worth_keeping = True
        except (KeyboardInterrupt, click.Abort):
            note("\nStopped.", "yellow")
        except FixtureError:
            self._is_worth_keeping = False
            raise
        except AgentError as error:
            note(f"error: {error}", "red")
            self.has_failed = True
        # An unfinished turn is forgotten, unless it got as far as calling something.
        turn = events.so_far
        self.history = turn.messages if is_answered or turn.calls else question.history
        self._last = question
        self._has_last_written = self._may_have_written(turn)

    def _retry(self) -> None:
        if self._last is None:
            note("There is no message to send again.", "yellow")
        elif self._has_last_written:
            note("The last turn made a write, so it stays in the conversation.")
            self._ask(self._last._replace(history=self.history))
        else:
            self._ask(self._last)

    def _may_have_written(self, turn: Result) -> bool:
        results = [message for message in turn.messages if message["role"] == "tool"]
        for call, result in zip(reversed(turn.calls), reversed(results), strict=False):
            has_inner_write = "made_writes" in result or "unknown_writes" in result
            is_write = may_be_applied(call.status) and self.agent.toolbox[call.name].writes
            if has_inner_write or is_write:
                return True
        return False

    def _tool_lines(self) -> Iterable[str]:
        for tool in self.agent.toolbox.values():
            signature = f"{tool.name}({', '.join(tool.inlined['properties'])})"
            inner = all_tools(tool.agent) if tool.agent else ()
            if tool.writes or any(each.writes for each in inner):
                signature += " [writes]"
            yield f"{signature}  {one_line(tool.description, 100)}"


def _last_turn(fixture: Fixture) -> tuple[Question | None, bool]:
    """Return what /retry would ask again, and whether that turn may have made a write."""
    if not (fixture.chats and (turn := fixture.turn_at()).is_ours):
        return None, False  # Another client's turn is not retried.
    question = Question(turn.prompt, checked(turn.asked.history), turn.images)
    inner = (step for step in fixture.steps[turn.steps[0].number :] if step.caller)
    records = [*turn.results, *(record for step in inner for record in step.results)]
    made = (record for record in records if may_be_applied(record.status))
    return question, any(record.writes is not False for record in made)


def _typed() -> Iterator[str]:
    from .keyboard import message_editor  # Slow to load, and of use only on a terminal.

    editor = message_editor(list(_COMMANDS))
    while True:
        try:
            yield editor.prompt()
        except EOFError:
            return
        except KeyboardInterrupt:
            note("Ctrl-D or /exit ends the chat.")


def _warm(agent: Agent) -> None:
    """Load the model while the first message is typed. If this fails, that message says why."""
    try:
        agent.warm()
    except Exception as error:
        secrets_of(agent).log.info("could not warm the model: %s", error)
