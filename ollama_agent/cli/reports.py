"""Print timelines, diffs and tables."""

import textwrap
from collections.abc import Callable

from .._util.text import call_text, one_line, plural
from ..recording.compare import Section, verdict
from ..results import Json
from .progress import STATUS_COLORS
from .terminal import out

Printer = Callable[[str, str | None], None]

_LONGEST = 400


def print_timeline(story: Json, write: Printer = out, answers: bool = True) -> None:
    def row(label: str, text: str, color: str | None = None) -> None:
        write(f"  {label:<9} {textwrap.indent(text.strip(), ' ' * 12).lstrip()}", color)

    server = [f"Ollama {story['server']}"] if story["server"] else []
    heading = [story["path"], *story["models"], *server, plural(len(story["steps"]), "step")]
    write(" · ".join([*heading, story["outcome"]]), None)
    tools: list[str] = []
    for step in story["steps"]:
        loading = f" ({step['load_seconds']:.1f} s loading)" if step["load_seconds"] >= 0.5 else ""
        write(f"\nstep {step['step']} · {_usage(step['usage'])}{loading}", "blue")
        for note in step["notes"]:
            row("note", note, "yellow")
        if step["tools"] != tools:
            row("tools", ", ".join(tools := step["tools"]) or "none")
        for message in step["said"]:
            row(one_line(message["role"], 9), _shortened(message["content"]))
        if step["thinking"]:
            row("thinking", _shortened(step["thinking"]))
        if step["text"] and (answers or not step["is_answer"]):
            row("answer" if step["is_answer"] else "text", step["text"])
        for call in step["calls"]:
            row(
                "call",
                call_text(call["name"], call["arguments"]) + " (recovered)" * call["recovered"],
                "cyan",
            )
            if call["result"] is not None:
                label = "result" if call["status"] == "ok" else call["status"]
                row(label, _shortened(call["result"]), STATUS_COLORS.get(call["status"], "red"))
        if step["error"]:
            row("error", step["error"], "red")
    write(f"\ntotal · {_usage(story['usage'])}", None)
    if story["outcome"] == "incomplete":
        write("The run is incomplete: it was interrupted here.", "yellow")
    elif story["error"] and answers:
        write(f"The run failed: {story['error']}", "red")


def print_diff(sections: list[Section]) -> None:
    out(verdict(sections))
    for section in sections:
        if section.part != "file":
            out(f"\nstep {section.step} {section.part}", "blue")
        for change in section.changes:
            for line, color in zip(change.lines(), (None, "red", "green"), strict=True):
                out(f"  {line}", color)


def _usage(usage: Json) -> str:
    return "{prompt_tokens:,} tokens in, {output_tokens:,} out · {seconds:.1f} s".format(**usage)


def _shortened(text: str) -> str:
    left_out = len(text) - _LONGEST
    return text if left_out <= 0 else f"{text[:_LONGEST]}… ({left_out:,} more characters)"
