"""Show a run as it happens."""

import sys
from contextlib import redirect_stdout
from dataclasses import asdict

from .._util import jsonio
from .._util.text import call_text, one_line
from ..errors import AgentError
from ..events import Adjusted, Event, Request, Retry, Text, Thinking, ToolCall, ToolResult
from ..results import Result
from ..streams import Stream
from .terminal import STATUS_COLORS, Spinner, note, out, out_json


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
        if isinstance(event, Text | Thinking):
            if self.is_live:
                if self._open_line is not type(event):
                    self.end_line()
                self._open_line = type(event)
                (out if isinstance(event, Text) else note)(event.text, nl=False)
            return
        self.end_line()
        match event:
            case Request():
                self.spinner.start(f"waiting for {self._model}")
            case ToolCall(call):
                note(
                    f"→ {call_text(call.name, call.arguments)}{' (recovered)' * call.recovered}",
                    "cyan",
                )
            case ToolResult(call):
                told = call.output if isinstance(call.output, str) else jsonio.compact(call.output)
                status = "" if call.status == "ok" else f"[{call.status}] "
                note(f"← {status}{one_line(told)}", STATUS_COLORS.get(call.status, "red"))
            case Adjusted(reason) | Retry(reason):
                note(f"· {reason}")

    def end_line(self) -> None:
        self.spinner.stop()
        if self._open_line:
            (out if self._open_line is Text else note)("")
            self._open_line = None
