"""Build the agent that the flags describe."""

import functools
import importlib
import inspect
import sys
import traceback
from collections.abc import Callable, Iterable
from contextlib import redirect_stdout
from importlib import util
from pathlib import Path
from types import ModuleType
from typing import Any

import click

from .. import examples
from .._util import jsonio
from .._util.text import one_line
from ..agent import Agent, all_tools, with_inner_agents
from ..client import Client
from ..errors import AgentError, DefinitionError
from ..runs import secrets_of
from ..writes.approval import ApprovalChain
from .console import ask_on_terminal
from .options import SECRETS, AgentFlags, ServerFlags, parse_headers


def build_agent(flags: AgentFlags, replay: Path | None = None) -> Agent:
    """Build the agent. With `replay`, MCP tools come from that fixture and no server starts."""
    agent = _named_agent(flags["agent"]) if flags["agent"] else Agent()
    tools = [tool for file in flags["tools"] for tool in _public_functions(file)]
    patterns = flags["read_only"], flags["repeatable"], flags["mcp_include"], flags["mcp_exclude"]
    if any(patterns) and not flags["mcp"]:
        raise DefinitionError(
            "--read-only, --repeatable, --mcp-include and --mcp-exclude are about MCP tools. "
            "Add --mcp FILE."
        )
    if flags["mcp"] or replay:
        from ..mcp import mcp_tools  # Slow to load.

        connection = mcp_tools(
            flags["mcp"] or {},
            include=flags["mcp_include"],
            exclude=flags["mcp_exclude"],
            read_only=flags["read_only"],
            repeatable=flags["repeatable"],
            replay=replay,
        )
        remote = click.get_current_context().with_resource(connection)
        tools += [tool for tool in remote if not (replay and tool.name in agent.toolbox)]
    agent = customise(agent.replace(tools=[*agent.tools, *tools]), flags)
    check_allowed(flags, [agent])
    click.get_current_context().meta[SECRETS] = secrets_of(agent)
    return agent


def customise(agent: Agent, flags: AgentFlags) -> Agent:
    """Return the agent with the settings that the command's flags give."""
    given: dict[str, Any] = dict(flags)
    if level := flags["think_level"]:
        given["think"] = {"true": True, "false": False}.get(level, level)
    names = ("model", "system", "think", "calling", "max_steps", "timeout", "adapt")
    agent = agent.replace(**{name: given[name] for name in names if given[name] is not None})
    return _on_server(agent, flags).replace(
        options={**(agent.options or {}), **parse_options(flags)}
    )


def _on_server(agent: Agent, flags: AgentFlags) -> Agent:
    """Apply --host and --header, also to the agents among its tools."""
    agent = agent if flags["host"] is None else agent.replace(host=flags["host"])
    agent = agent.replace(headers={**(agent.headers or {}), **parse_headers(flags["header"])})
    return with_inner_agents(agent, lambda inner: _on_server(inner, flags))


def check_allowed(flags: AgentFlags, agents: Iterable[Agent]) -> None:
    """Raise if `--allow` names a tool that none of the agents has."""
    names = {tool.name for agent in agents for tool in all_tools(agent)}
    if unknown := set(flags["allow"]) - names:
        known = ", ".join(sorted(names)) or "none"
        raise DefinitionError(
            f"--allow names {min(unknown)!r}, which is not a tool. The tools are: {known}."
        )


def with_terminal_approval(agent: Agent, flags: AgentFlags) -> Agent:
    """Return the agent with the person at the terminal as its last approver."""
    if user := agent.context_user:
        raise DefinitionError(
            f"{user} needs a context, which the command line cannot give. "
            "Give its `Context` parameter a default, or run the agent from Python with `context=`."
        )
    person = functools.partial(ask_on_terminal, set())
    return agent.replace(approve=ApprovalChain(agent.approve, person, allowed=flags["allow"]))


def build_client(flags: ServerFlags) -> Client:
    """Return a `Client` for the server that the flags name."""
    headers = parse_headers(flags["header"])
    return Client(flags["host"], headers=headers, timeout=flags["timeout"] or Agent.timeout)


def parse_options(flags: AgentFlags) -> dict[str, Any]:
    """Return the model's options from the `--option` flags."""
    return dict(map(_parse_option, flags["option"]))


def _parse_option(option: str) -> tuple[str, Any]:
    name, equals, text = option.partition("=")
    if not equals:
        raise DefinitionError(f"Write an option as KEY=VALUE, not {option!r}.")
    try:
        return name, jsonio.decode(text)
    except ValueError:
        return name, text


def named_object(spec: str) -> Any:
    """Return the function or type that `file.py:name` or `module:name` names."""
    place, _, name = spec.rpartition(":")
    if not (place and callable(found := getattr(_load(place), name, None))):
        raise DefinitionError(f"{spec!r} names no function or type. Write file.py:name.")
    return found


def name_of(spec: str) -> str:
    """Return what to call the agent that `--agent` names: its variable, or else its module."""
    place, name = _split(spec)
    return name if name != "agent" else Path(place.removesuffix(".py")).name.rpartition(".")[2]


def _split(spec: str) -> tuple[str, str]:
    place, _, name = spec.rpartition(":")
    return (place, name) if place and name.isidentifier() else (spec, "agent")


def _named_agent(spec: str) -> Agent:
    if spec in examples.AGENTS:
        return examples.example(spec)
    place, name = _split(spec)
    module = _load(place)
    agent = getattr(module, name, None)
    if not isinstance(agent, Agent):
        found = ", ".join(
            f"{place}:{key}" for key, value in vars(module).items() if isinstance(value, Agent)
        )
        advice = f"Use {found}." if found else "Define one, or pass its functions with --tools."
        raise DefinitionError(f"{place} has no Agent named {name!r}. {advice}")
    return agent


def _public_functions(file: Path) -> list[Callable[..., Any]]:
    module = _load(str(file), is_file=True)
    own = [
        name
        for name, value in vars(module).items()
        if getattr(value, "__module__", None) == module.__name__
        and name[0] != "_"
        and name != "main"
    ]
    values = [getattr(module, name, None) for name in getattr(module, "__all__", own)]
    functions = [value for value in values if callable(value) and not inspect.isclass(value)]
    if not functions:
        raise DefinitionError(f"{file} defines no public function. Add one with a docstring.")
    return functions


def _load(place: str, is_file: bool = False) -> ModuleType:
    path = Path(place)
    is_file = is_file or path.suffix == ".py"
    if is_file and not (path.is_file() and path.suffix == ".py"):
        raise DefinitionError(f"There is no Python file {place}. Check the path.")
    # As `python file.py` and `python -m` do, so that the user's own imports work.
    sys.path.insert(0, str(path.resolve().parent if is_file else Path.cwd()))
    try:
        with redirect_stdout(sys.stderr):
            return _loaded(path.resolve()) if is_file else importlib.import_module(place)
    except AgentError:
        raise
    except (Exception, SystemExit) as error:
        frames = [
            f
            for f in traceback.extract_tb(error.__traceback__)
            if Path(f.filename) == path.resolve()
        ]
        where = f", line {frames[-1].lineno}" if frames else ""
        advice = (
            "Fix it"
            if is_file
            else f"Give file.py:name, module:name or one of {', '.join(examples.AGENTS)}"
        )
        raise DefinitionError(
            f"Cannot load {place}{where}: {type(error).__name__}: {one_line(str(error))}. {advice}."
        ) from None


def _loaded(path: Path) -> ModuleType:
    """Run a file once for a command, however many of its options name it."""
    modules: dict[Path, ModuleType] = click.get_current_context().meta.setdefault(__name__, {})
    return modules.get(path) or modules.setdefault(path, _execute(path))


def _execute(path: Path) -> ModuleType:
    # Under a name of its own, so that a file called json.py displaces nothing.
    spec = util.spec_from_file_location(f"_user_{path.stem}_{len(sys.modules)}", path.resolve())
    assert spec and spec.loader
    module = sys.modules[spec.name] = util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
