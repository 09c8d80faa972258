"""The show command, and the layout of a timeline for a terminal."""

import textwrap
from collections.abc import Callable
from pathlib import Path

import click

from .. import findings, statuses
from .._util.jsonio import compact
from .._util.text import call_text, one_line, plural
from ..diffing import standalone
from ..diffing.timeline import request_timeline, settings_text, timeline
from ..errors import FixtureError
from ..formats.curl import as_command
from ..formats.endpoints import request_suffix
from ..formats.payloads import STDIN, load_payload
from ..recording.fixture import Step
from ..recording.store import load
from ..results import Json
from ..wire.host import resolve
from . import options
from .options import PATH, option
from .terminal import note, out, out_bytes, out_json

Printer = Callable[[str, str | None], None]

_LONGEST = 400


@options.command()
@click.argument("source", metavar="FIXTURE | PAYLOAD", type=PATH)
@option("--step N", "Only this step.", type=int)
@option("--full", "Do not shorten long texts.")
@option("--raw", "Print the exact requests and responses.")
@option("--curl", "Print the requests as curl commands.")
@option("--host URL", "The server that --curl names [default: OLLAMA_HOST].")
@options.as_json
def show(
    source: Path,
    step: int | None,
    full: bool,
    raw: bool,
    curl: bool,
    host: str | None,
    as_json: bool,
) -> None:
    """Print a fixture as a timeline, or print one request or response.

    PAYLOAD is a file, or - for standard input, with JSON, a curl command, a log line or a Python
    dict.
    """
    if curl and (raw or as_json):
        raise click.UsageError("--curl goes with neither --raw nor --json.")
    is_lone = source == STDIN or (source.exists() and not source.is_dir())
    if is_lone:
        payload = load_payload(source)
        fixture = standalone.as_fixture(payload)
        if doubt := standalone.doubt_about_endpoint(payload):
            note(doubt, "yellow")
    else:
        fixture = load(source)
    is_request = is_lone and not fixture.steps[0].is_finished
    chosen = fixture.steps if step is None else [fixture.step(step)]
    if curl:
        if is_lone and not is_request:
            raise FixtureError(f"{fixture.path} is a response. --curl needs a request.")
        _print_commands(chosen, host)
    elif raw:
        for each in chosen:
            if is_request or not is_lone:
                _print_body(f"step {each.number} request", each.request_body)
            if not is_request:
                _print_body(f"step {each.number} response", each.response_body)
    elif is_request:
        (out_json if as_json else print_request)(request_timeline(fixture))
    else:
        shown = timeline(fixture)
        if step is not None:
            _narrow(shown, chosen[0])
        if as_json:
            out_json(shown)
        else:
            print_timeline(shown, full=full)


def _narrow(shown: Json, step: Step) -> None:
    """Keep one step of a timeline, with all its findings, also those that came up earlier."""
    found = findings.of_exchange(step.exchange())
    shown["findings"] = [{"step": step.number, **each.as_json()} for each in found]
    shown["steps"] = [shown["steps"][step.number - 1] | {"findings": shown["findings"]}]


def _print_body(title: str, body: bytes) -> None:
    note(title)
    out_bytes(body if body.endswith(b"\n") else body + b"\n")


def _print_commands(steps: list[Step], host: str | None) -> None:
    for each in steps:
        path = each.entry.path
        if request_suffix(path) != "json":
            raise FixtureError(f"Step {each.number} sent a form. Choose another with --step.")
        command = as_command(resolve(host).url + path, each.request_body)
        _print_body(f"step {each.number}", command.encode())


def print_timeline(
    timeline: Json, write: Printer = out, answers: bool = True, full: bool = False
) -> None:
    """Print a timeline. Without `answers`, those and the final error are left to the caller."""
    steps = timeline["steps"]
    rows = _Rows(write, full, {step["step"]: step for step in steps})
    server = [f"Ollama {timeline['server']}"] if timeline["server"] else []
    outcome = "paused" if timeline["paused"] else timeline["outcome"]
    heading = [timeline["path"], *timeline["models"], *server, plural(len(steps), "step"), outcome]
    write(" · ".join(heading), None)
    if timeline["secrets"]:
        write(
            f"Names stand for the values of these secrets: {', '.join(timeline['secrets'])}", None
        )
    if timeline["resumed_calls"]:
        write("\nresumed from a pause that is not in this fixture", "blue")
    for call in timeline["resumed_calls"]:
        rows.call(call)
    rows.steps(timeline["steps"], "".join(timeline["models"]), answers)
    write(f"\ntotal · {_usage(timeline['usage'])}", None)
    if timeline["outcome"] == "incomplete":
        write("The run is incomplete: it was interrupted here.", "yellow")
    elif timeline["paused"]:
        write("The run is paused: it waits for a decision.", "yellow")
    elif timeline["error"] and answers:
        write(f"The run failed: {timeline['error']}", "red")


def print_request(timeline: Json) -> None:
    """Print all of one request, unshortened."""
    rows = _Rows(out, True, {})
    (step,) = timeline["steps"]
    out(" · ".join([timeline["path"], *timeline["models"], f"a request to {step['endpoint']}"]))
    rows.add("settings", settings_text(step["settings"]))
    for tool in step["tool_definitions"]:
        rows.add("tool", compact(tool.get("function", tool)))
    for message in step["said"]:
        rows.message(message)
    rows.findings(step)


class _Rows:
    def __init__(self, write: Printer, full: bool, unprinted: dict[int, Json]) -> None:
        self._write = write
        self._full = full
        self._unprinted = unprinted

    def steps(self, steps: list[Json], model: str, answers: bool) -> None:
        """Print those that no call has printed under itself. The heading has named `model`."""
        earlier: Json = {"tools": [], "settings": {}, "endpoint": "/api/chat", "model": model}
        for step in (step for step in steps if self._unprinted.pop(step["step"], None)):
            seconds = step["load_seconds"]
            loading = f" ({seconds:.1f} s loading)" if seconds >= 0.5 else ""
            nested = " · sent by a tool" if step["nested"] else ""
            self._write(f"\nstep {step['step']} · {_usage(step['usage'])}{loading}{nested}", "blue")
            self.request(step, earlier)
            self.reply(step, answers)
            self.findings(step)
            earlier = step

    def add(self, label: str, text: str, color: str | None = None, whole: bool = False) -> None:
        if not (whole or self._full) and len(text) > _LONGEST:
            text = f"{text[:_LONGEST]}… ({len(text) - _LONGEST:,} more characters: see --full)"
        self._write(f"  {label:<9} {textwrap.indent(text.strip(), ' ' * 12).lstrip()}", color)

    def request(self, step: Json, earlier: Json) -> None:
        """Print what is new since the earlier step."""
        for remark in step["notes"]:
            self.add("note", remark, "yellow")
        if delay := step["delay"]:
            self.add("slow", delay["message"], "yellow")
            for sign, excerpt in zip("-+", delay["excerpts"], strict=False):
                self._write(f"{'':<12}{sign} {excerpt}", None)
        for key in ("endpoint", "model"):
            if step[key] and step[key] != earlier[key]:
                self.add(key, step[key])
        if step["settings"] != earlier["settings"]:
            self.add("settings", settings_text(step["settings"]))
        if step["tools"] != earlier["tools"]:
            self.add("tools", ", ".join(step["tools"]) or "none", whole=True)
        for message in step["said"] + step["added"]:
            self.message(message)

    def findings(self, step: Json) -> None:
        for finding in step["findings"]:
            self.add("finding", finding["text"], "yellow", whole=True)

    def message(self, message: Json) -> None:
        if message["thinking"]:
            self.add("thinking", message["thinking"])
        if message["text"] or not message["calls"]:
            self.add(one_line(message["role"], 9), message["text"] or "[empty]")
        for picture in message["pictures"]:
            self.add("image", picture)
        for call in message["calls"]:
            self.add("call", _call_text(call), "cyan")

    def reply(self, step: Json, answers: bool) -> None:
        if step["thinking"]:
            self.add("thinking", step["thinking"])
        if step["text"] and (answers or not step["is_answer"]):
            self.add("answer" if step["is_answer"] else "text", step["text"], whole=True)
        for call in step["calls"]:
            self.call(call)
        if step["error"]:
            self.add("error", step["error"], "red", whole=True)
        if step["run_error"] and step["run_error"] != step["error"]:
            self.add("run ended", step["run_error"], "red", whole=True)

    def call(self, call: Json) -> None:
        recovered = " (recovered)" if call["recovered"] else ""
        self.add("call", _call_text(call) + recovered, "cyan")
        if inner := [self._unprinted[each] for each in call["steps"] if each in self._unprinted]:
            _Rows(self._indented, self._full, self._unprinted).steps(inner, "", answers=True)
            self._write("", None)
        if call["paused"]:
            is_waiting = call["status"] == "pending"
            self.add("paused", "not run yet" if is_waiting else "and resumed later", "yellow")
        if call["result"] is not None and call["status"] != "pending":
            label = "result" if call["status"] == "ok" else call["status"]
            color = statuses.color(call["status"])
            self.add(
                "answer" if call["is_answer"] else label,
                call["cut_result"] or call["result"],
                color,
            )
            if call["cut_result"] and self._full:
                self.add("uncut", call["result"])

    def _indented(self, text: str, color: str | None) -> None:
        self._write(textwrap.indent(text, " " * 6), color)


def _call_text(call: Json) -> str:
    return call_text(call["name"], call["arguments"], limit=None)


def _usage(usage: Json) -> str:
    return "{prompt_tokens:,} tokens in, {output_tokens:,} out · {seconds:.1f} s".format(**usage)
