"""Options that several commands share."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypedDict, TypeVar, get_args

import click

from ..calling import CallingName
from ..errors import DefinitionError
from .terminal import show_log

F = TypeVar("F", bound=Callable[..., Any])


class _Path(click.Path):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if value == "":  # Say from an unset variable. pathlib would read it as the current folder.
            self.fail("the path is empty. Give a file or a folder.", param, ctx)
        return super().convert(value, param, ctx)


SECRETS = "ollama_agent.secrets"
"""The key in a command's `meta` for the secrets of its agent, which its errors must not show."""
PATH = _Path(path_type=Path)
_MODES = [name for name in get_args(CallingName) if name != "auto"]
CALLING = click.Choice(get_args(CallingName))


class ServerFlags(TypedDict):
    """The flags that say how to reach the server."""

    host: str | None
    header: tuple[str, ...]
    timeout: float | None


class AgentFlags(ServerFlags):
    """The flags that say which agent to run, and how."""

    agent: str | None
    tools: tuple[Path, ...]
    mcp: Path | None
    mcp_include: tuple[str, ...]
    mcp_exclude: tuple[str, ...]
    read_only: tuple[str, ...]
    repeatable: tuple[str, ...]
    allow: tuple[str, ...]
    model: str | None
    system: str | None
    option: tuple[str, ...]
    think: bool | None
    think_level: str | None
    calling: str | None
    max_steps: int | None
    adapt: bool | None


def names_an_agent(flags: AgentFlags) -> bool:
    """Return whether the flags supply any code: an agent, tools or MCP servers."""
    return bool(flags["agent"] or flags["tools"] or flags["mcp"])


def parse_headers(headers: Iterable[str]) -> dict[str, str]:
    """Return the headers from the `--header` flags."""
    pairs = [header.partition(":") for header in headers]
    if not all(colon for _, colon, _ in pairs):
        raise DefinitionError("Write a header as --header 'Name: value'.")
    return {name.strip(): value for name, _, value in pairs}


def option(usage: str, help: str, *argument: str, **settings: Any) -> Callable[[F], F]:
    """Make an option from its form in `--help`, such as `--step N`. With no value, it is a flag.

    `argument` names the command's parameter, if that is not called as the option is.
    """
    name, _, value = usage.partition(" ")
    settings |= {"metavar": value} if value else {"is_flag": True}
    return click.option(name, *argument, help=help, **settings)


def _together(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    def decorate(command: F) -> F:
        for each in reversed(options):
            command = each(command)
        return command

    return decorate


def _rule_option(usage: str, help: str, as_rule: Callable[[str], object]) -> Callable[[F], F]:
    """Make an option whose values go to the command's one argument `ignore`."""

    def add(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> None:
        try:
            ctx.params.setdefault("ignore", []).extend(map(as_rule, values))
        except re.error as error:
            message = f"{error.pattern!r} is not a regular expression: {error}"
            raise click.BadParameter(message) from None

    return option(usage, help, multiple=True, callback=add, expose_value=False)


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


as_json = option("--json", "Print machine-readable JSON.", "as_json")
record = option("--record DIR", "Record into this fixture.", type=PATH)
stream = option("--stream/--no-stream", "Stream replies [default: on a terminal].", default=None)
run_tools = option("--run-tools", "Run the tools of replayed steps for real.")
server = _together(
    option("--host URL", "The Ollama server [default: OLLAMA_HOST, or this machine]."),
    option("--header 'NAME: VALUE'", "Send this header to the server.", multiple=True),
    option("--timeout SECONDS", "Give up if the server is silent this long.", type=float),
)
agent = _together(
    option("--agent SPEC", "file.py:name, module:name, or an example such as shop."),
    option("--tools FILE", "Add a Python file's public functions.", multiple=True, type=PATH),
    option("--mcp FILE", "Add the tools of an MCP configuration.", type=PATH),
    option(
        "--mcp-include PATTERN",
        "Offer only these MCP tools: TOOL or SERVER/TOOL, with * for any text.",
        multiple=True,
    ),
    option("--mcp-exclude PATTERN", "Leave out these MCP tools.", multiple=True),
    option(
        "--read-only PATTERN",
        "These MCP tools do not write, so they need no approval.",
        multiple=True,
    ),
    option("--repeatable PATTERN", "These MCP tools may get the same call again.", multiple=True),
    option("--allow TOOL", "Let this write run without asking.", multiple=True),
    option("--model NAME", "Use this model in place of the agent's [default: qwen2.5:7b]."),
    server,
    option("--system TEXT", "Override the system prompt."),
    option("--option KEY=VALUE", "A model option, such as temperature=0.", multiple=True),
    option(
        "--think/--no-think", "Turn thinking on or off. --think=LEVEL sets a level.", default=None
    ),
    option("--think-level LEVEL", "What --think=LEVEL stands for.", hidden=True),
    option("--calling MODE", f"{', '.join(_MODES)}, or the default, auto.", type=CALLING),
    option("--max-steps N", "Give up after N replies.", type=int),
    option("--adapt/--no-adapt", "Work around chat-template bugs [default: on].", default=None),
)
ignoring = _together(
    _rule_option("--ignore PATH", "Ignore a path, such as 'messages[0].content'.", str),
    _rule_option("--ignore-pattern REGEX", "Ignore this text in every string.", re.compile),
)


def listening(port: int) -> Callable[[F], F]:
    """Return the options of a command that serves HTTP, by default on `port`."""
    return _together(
        option("--bind ADDRESS", "Listen here.", default="127.0.0.1", show_default=True),
        option(
            "--port N",
            "Listen on this port.",
            default=port,
            show_default=True,
            type=click.IntRange(0, 65535),
        ),
    )
