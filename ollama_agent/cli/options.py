"""Options that several commands share."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypedDict, TypeVar

import click

from ..errors import DefinitionError
from .terminal import show_log

F = TypeVar("F", bound=Callable[..., Any])


class _Path(click.Path):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if value == "":  # Say from an unset variable. pathlib would read it as the current folder.
            self.fail("the path is empty. Give a file or a folder.", param, ctx)
        return super().convert(value, param, ctx)


PATH = _Path(path_type=Path)


class ServerFlags(TypedDict):
    host: str | None
    header: tuple[str, ...]
    timeout: float | None


class AgentFlags(ServerFlags):
    agent: str | None
    tools: tuple[Path, ...]
    mcp: Path | None
    mcp_include: tuple[str, ...]
    mcp_exclude: tuple[str, ...]
    read_only: tuple[str, ...]
    allow: tuple[str, ...]
    model: str | None
    system: str | None
    option: tuple[str, ...]
    think: bool | None
    max_steps: int | None
    adapt: bool | None


def names_an_agent(flags: AgentFlags) -> bool:
    return bool(flags["agent"] or flags["tools"] or flags["mcp"])


def parse_headers(headers: Iterable[str]) -> dict[str, str]:
    pairs = [header.partition(":") for header in headers]
    if not all(colon for _, colon, _ in pairs):
        raise DefinitionError("Write a header as --header 'Name: value'.")
    return {name.strip(): value for name, _, value in pairs}


def _together(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    def decorate(command: F) -> F:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def _patterns(
    ctx: click.Context, param: click.Parameter, values: tuple[str, ...]
) -> list[re.Pattern[str]]:
    try:
        return [re.compile(value) for value in values]
    except re.error as error:
        raise click.BadParameter(
            f"{error.pattern!r} is not a regular expression: {error}"
        ) from None


def _verbose(ctx: click.Context, param: click.Parameter, count: int) -> None:
    if count:
        ctx.find_root().with_resource(show_log("INFO" if count == 1 else "DEBUG"))


verbose = click.option(
    "-v",
    "--verbose",
    count=True,
    expose_value=False,
    callback=_verbose,
    help="Show the log and tracebacks. -vv adds prompts and results.",
)


def command(name: str | None = None) -> Callable[[Callable[..., Any]], click.Command]:
    """Make a subcommand. Each takes `--verbose`."""
    return lambda function: verbose(click.command(name)(function))


as_json = click.option("--json", "as_json", is_flag=True, help="Print machine-readable JSON.")
record = click.option("--record", type=PATH, metavar="DIR", help="Record into this fixture.")
stream = click.option(
    "--stream/--no-stream", default=None, help="Stream replies [default: on a terminal]."
)
run_tools = click.option(
    "--run-tools", is_flag=True, help="Run the tools of replayed steps for real."
)
server = _together(
    click.option(
        "--host", metavar="URL", help="The Ollama server [default: OLLAMA_HOST, or this machine]."
    ),
    click.option(
        "--header", multiple=True, metavar="'NAME: VALUE'", help="Send this header to the server."
    ),
    click.option(
        "--timeout",
        type=float,
        metavar="SECONDS",
        help="Give up if the server is silent this long.",
    ),
)
agent = _together(
    click.option(
        "--agent", metavar="SPEC", help="file.py:name, module:name, or an example such as shop."
    ),
    click.option(
        "--tools",
        multiple=True,
        type=PATH,
        metavar="FILE",
        help="Add a Python file's public functions.",
    ),
    click.option("--mcp", type=PATH, metavar="FILE", help="Add the tools of an MCP configuration."),
    click.option(
        "--mcp-include",
        multiple=True,
        metavar="PATTERN",
        help="Offer only these MCP tools: TOOL or SERVER/TOOL, with * for any text.",
    ),
    click.option(
        "--mcp-exclude", multiple=True, metavar="PATTERN", help="Leave out these MCP tools."
    ),
    click.option(
        "--read-only",
        multiple=True,
        metavar="PATTERN",
        help="These MCP tools do not write, so they need no approval.",
    ),
    click.option(
        "--allow", multiple=True, metavar="TOOL", help="Let this write run without asking."
    ),
    click.option(
        "--model",
        metavar="NAME",
        help="Use this model in place of the agent's [default: qwen2.5:7b].",
    ),
    server,
    click.option("--system", metavar="TEXT", help="Override the system prompt."),
    click.option(
        "--option",
        multiple=True,
        metavar="KEY=VALUE",
        help="A model option, such as temperature=0.",
    ),
    click.option(
        "--think/--no-think", default=None, help="Turn thinking on or off, if the model has it."
    ),
    click.option("--max-steps", type=int, metavar="N", help="Give up after N replies."),
    click.option(
        "--adapt/--no-adapt", default=None, help="Work around chat-template bugs [default: on]."
    ),
)
ignoring = _together(
    click.option(
        "--ignore",
        multiple=True,
        metavar="PATH",
        help="Ignore a path, such as 'messages[0].content'.",
    ),
    click.option(
        "--ignore-pattern",
        multiple=True,
        metavar="REGEX",
        callback=_patterns,
        help="Ignore this text in every string.",
    ),
)


def listening(port: int) -> Callable[[F], F]:
    return _together(
        click.option(
            "--bind", default="127.0.0.1", show_default=True, metavar="ADDRESS", help="Listen here."
        ),
        click.option(
            "--port",
            default=port,
            show_default=True,
            type=click.IntRange(0, 65535),
            metavar="N",
            help="Listen on this port.",
        ),
    )
