"""A run on the terminal: show it as it happens, and ask the person whether a write may run."""

import shlex
import shutil
import sys
from contextlib import redirect_stdout
from dataclasses import asdict

from .. import statuses
from .._util import jsonio
from .._util.text import argument_lines, call_text, one_line
from ..errors import AgentError
from ..events import Adjusted, Event, Nested, Request, Retry, Text, Thinking, ToolCall, ToolResult
from ..results import Call, Result
from ..streams import Stream
from ..writes.approval import Decision, Deny, Repeat
from .terminal import Spinner, note, out, out_json


def follow(events: Stream[Event, Result], model: str, as_json: bool = False) -> Result:
    """Show a run to its end. Unless stdout is a terminal, it gets only the finished answer."""
    display = _Display(model, is_live=sys.stdout.isatty() and not as_json)
    try:
        # What a tool prints must not pass for the answer.
        with events, redirect_stdout(sys.stdout if display.is_live else sys.stderr):
            display.spinner.start(f"loading {model}")
            for event in events:
                display.show(event)
    except AgentError as error:
        if as_json:
            out_json(
                asdict(error.result) | {"error": str(error), "error_type": type(error).__name__}
            )
        raise
    finally:
        display.end_line()
    if as_json:
        out_json(asdict(events.result))
    elif not display.is_live:
        out(events.result.text)
    return events.result


class _Display:
    def __init__(self, model: str, is_live: bool) -> None:
        self.is_live = is_live
        self.spinner = Spinner()
        self._model = model
        self._open_line: type | None = None

    def show(self, event: Event) -> None:
        indent = ""
        while isinstance(event, Nested):
            event = event.event
            indent = f"{indent}  "
        if isinstance(event, Text | Thinking):
            if self.is_live and not indent:  # An inner agent's answer comes as its call's result.
                if self._open_line is not type(event):
                    self.end_line()
                self._open_line = type(event)
                (out if isinstance(event, Text) else note)(event.text, nl=False)
            return
        self.end_line()
        match event:
            case Request():
                self.spinner.start(f"waiting for {'an inner agent' if indent else self._model}")
            case ToolCall(call):
                made = call_text(call.name, call.arguments) + " (recovered)" * call.recovered
                note(f"{indent}→ {made}", "cyan")
            case ToolResult(call):
                told = call.output if isinstance(call.output, str) else jsonio.compact(call.output)
                status = "" if call.status == "ok" else f"[{call.status}] "
                note(f"{indent}← {status}{one_line(told)}", statuses.color(call.status))
            case Adjusted(reason) | Retry(reason):
                note(f"{indent}· {reason}")

    def end_line(self) -> None:
        self.spinner.stop()
        if self._open_line:
            (out if self._open_line is Text else note)("")
            self._open_line = None


def ask_on_terminal(always: set[str], call: Call, repeat: Repeat | None) -> Decision | None:
    """Ask about a write, unless its tool is `always` allowed. None: there is no terminal."""
    needs_person = repeat and repeat.refusal
    if call.name in always and not needs_person:
        return True
    if not (sys.stdin.isatty() and sys.stderr.isatty()):
        if needs_person:
            return None
        advice = f"To let it run: --allow {shlex.quote(call.name)}"
        note(f"There is no terminal to approve this write on. {advice}", "yellow")
        return None
    from . import keyboard  # Slow to load, and of use only on a terminal.

    if keyboard.discard_typeahead():
        note("Ignored what was typed before this question.")
    width = max(shutil.get_terminal_size().columns, 40)
    note(
        "\n".join([f"{call.name} wants to write:", *argument_lines(call.arguments, width)]),
        "yellow",
    )
    if repeat:
        note(f"This is a repeat. {repeat.for_person}", "red")
    while True:
        note(f"y: yes   a: always for {call.name}   n: no   n REASON: no, and tell the model why")
        try:
            word, _, reason = keyboard.read_answer("Run it? [y/a/N] ").strip().partition(" ")
        except EOFError:
            raise KeyboardInterrupt from None
        match word.lower().rstrip(",.:"), reason:
            case "y" | "yes", "":
                return True
            case "a" | "always", "":
                always.add(call.name)
                return True
            case ("", "") | ("n" | "no", _):
                return Deny(reason)
