"""Read an MCP configuration as editors and other clients write it, and fill in its variables."""

import getpass
import io
import os
import re
import sys
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError

from .._util import jsonio
from .._util.secrets import Secrets, Source
from .._util.text import first_problem, one_line
from ..errors import DefinitionError
from ..recording.store import Location

ConfigSource = Location | Mapping[str, Any]

_SECTIONS = ("mcpServers", "servers", "context_servers")
_URL_KEYS = ("httpUrl", "serverUrl", "url")
_ALLOWING = ("allowed", "allowMCPServers")
_EXCLUDING = ("excluded", "excludeMCPServers", "disabledMcpServers", "disabledMcpjsonServers")
_FORM = 'The file must look like {"mcpServers": {"name": {"command": "...", "args": ["..."]}}}.'
_CLIENT_FOLDERS = (".vscode", ".cursor", ".windsurf", ".gemini", ".zed", ".roo")
_STRING = rb'("(?:[^"\\]|\\.)*+"?)'
_COMMENT = re.compile(_STRING + rb"|//[^\n]*|/\*.*?(?:\*/|\Z)", re.S)
_TRAILING_COMMA = re.compile(_STRING + rb"|,(?=\s*[\]}])", re.S)

_VARIABLE = re.compile(
    r"\$\{(?:(?P<kind>env|input|file|command|config|workspaceFolder):(?!-))?"
    r"(?P<name>(?(kind)[^{}]+?|(?:\w+|/)))(?::-(?P<default>[^{}]*))?\}"
    r"|\$\{[^}]*\}+"
)


class ServerEntry(BaseModel):
    """One entry. Settings that only other clients use, such as `autoApprove`, are ignored."""

    model_config = ConfigDict(coerce_numbers_to_str=True, defer_build=True)

    name: str
    type: str = ""
    command: str = ""
    args: list[str] = []
    cwd: str | Path = ""
    env: dict[str, str | bool | None] = {}
    env_file: str = Field("", validation_alias="envFile")
    url: str = Field("", validation_alias=AliasChoices(*_URL_KEYS))
    headers: dict[str, str] = {}
    include: list[str] | None = Field(None, validation_alias="includeTools")
    exclude: list[str] = Field([], validation_alias=AliasChoices("excludeTools", "disabledTools"))

    def offers(self, tool: str) -> bool:
        return tool not in self.exclude and (self.include is None or tool in self.include)


class ConfiguredServer(NamedTuple):
    """An entry whose variables are filled in, and what must not be shown of it."""

    entry: ServerEntry
    credentials: Secrets
    """Those in this entry. They are hidden in all that its server says."""
    in_errors: Secrets
    """Also the environment's, and every variable that it uses: no error needs to quote one."""


class McpConfig:
    """The servers that are switched on. Variables are filled in only for those that are used."""

    def __init__(self, source: ConfigSource) -> None:
        path = None if isinstance(source, Mapping) else Path(source).expanduser()
        document = _object(_read(path) if path else source)
        folder = path.absolute().parent if path else Path.cwd()
        is_in_project = folder.name in _CLIENT_FOLDERS and folder.parent != Path.home()
        self._workspace = folder.parent if is_in_project else Path.cwd()
        self._starts_in_workspace = folder.name == ".vscode"

        # VS Code's settings.json nests its section, and ~/.claude.json has one for each project.
        project = _object(_object(document.get("projects")).get(str(self._workspace)))
        scopes = [document, _object(document.get("mcp")), project]
        sections = [scope[key] for scope in scopes for key in _SECTIONS if key in scope]
        if not sections and document and all(map(_is_entry, document.values())):
            sections = [document]  # A plugin's `.mcp.json`.
        if not (any(sections) or "mcpServers" in document) or not all(
            isinstance(section, Mapping) for section in sections
        ):
            raise DefinitionError(f"The MCP configuration names no server. {_FORM}")
        entries = {name: _object(each) for section in sections for name, each in section.items()}
        allowed, excluded = (_listed_names(scopes, keys) for keys in (_ALLOWING, _EXCLUDING))
        self._entries = {
            name: entry
            for name, entry in entries.items()
            if not entry.get("disabled") and entry.get("enabled") is not False
            if _plain(name) not in (excluded or ()) and (allowed is None or _plain(name) in allowed)
        }
        for name in self._entries.keys() & _object(document.get("context_servers")):
            if not _is_entry(self._entries[name]):
                del self._entries[name]
                message = f"The MCP server {name!r} is left out: only Zed can start an extension."
                warnings.warn(message, stacklevel=4)
        self.names = list(self._entries)
        declared = (scope["inputs"] for scope in scopes if isinstance(scope.get("inputs"), list))
        inputs = {str(_object(each).get("id")): _object(each) for one in declared for each in one}
        self._variables = Variables(self._workspace, inputs, folder.name == ".gemini")

    def server(self, name: str) -> "ConfiguredServer":
        """Return an entry with its variables filled in."""
        server = self._checked(name)
        fill = self._variables.fill
        used = self._variables.used = []
        env = self._variables.read_env_file(server.env_file) if server.env_file else {}
        for key, value in server.env.items():
            if value is None:
                env.pop(key, None)
            else:
                env[key] = fill(value) if isinstance(value, str) else jsonio.compact(value)
        cwd = fill(str(server.cwd)) or (str(self._workspace) if self._starts_in_workspace else "")
        filled = {
            "command": _with_home(fill(server.command)),
            "args": [_with_home(fill(each)) for each in server.args],
            "cwd": _with_home(cwd),
            "env": env,
            "url": fill(server.url),
            "headers": {key: fill(text) for key, text in server.headers.items()},
        }
        server = server.model_copy(update=filled)
        credentials = Secrets([*used, *_sources_in(server)], in_environment=False)
        return ConfiguredServer(server, credentials, _all_secret(used) | credentials)

    def _checked(self, name: str) -> ServerEntry:
        entry = dict(self._entries[name])
        if nested := _object(entry.get("command")):  # Zed's older form.
            entry |= {**nested, "command": nested.get("path")}
        entry = {key: value for key, value in entry.items() if value is not None}
        try:
            server = ServerEntry.model_validate(entry | {"name": name})
        except ValidationError as error:
            key, problem = first_problem(error)
            raise DefinitionError(
                f"The MCP server {name!r} has a wrong `{key}`: {problem}. {_FORM}"
            ) from None
        if not (server.command or server.url):
            raise DefinitionError(f'The MCP server {name!r} needs a "command" or a "url". Add one.')
        return server


def _sources_in(server: ServerEntry) -> Iterator[Source]:
    """Yield an entry's values by their names. What is written into the file may be a secret too."""
    yield from (Source(name, str(value)) for name, value in server.env.items())
    yield from (Source(name, value) for name, value in server.headers.items())
    yield Source("url", server.url)
    for previous, argument in zip(["", *server.args], server.args, strict=False):
        if named := re.fullmatch(r"(?s)-*(\w[\w-]*)(?:=|:(?!//) ?)(.*)", argument):
            yield Source(named[1], named[2])  # As in `--token=…` or `Authorization: …`.
        is_after_flag = re.fullmatch(r"-+\w[\w-]*", previous)
        yield Source(previous.lstrip("-") if is_after_flag else "args", argument)


def _all_secret(variables: list[Source]) -> Secrets:
    return Secrets(variable._replace(is_secret=True) for variable in variables)


def _read(path: Path) -> Any:
    """Read JSON with comments and trailing commas. Blanking them keeps the line numbers."""
    try:
        data = jsonio.read(path)
        for extra in (_COMMENT, _TRAILING_COMMA):
            data = extra.sub(lambda found: found[1] or re.sub(rb"[^\n]", b" ", found[0]), data)
        return jsonio.decode(data)
    except ValueError as error:
        raise DefinitionError(f"{jsonio.unreadable(path, error)} {_FORM}") from None


def _object(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


def _is_entry(value: Any) -> bool:
    return any(map(_object(value).get, ("command", *_URL_KEYS)))


def _listed_names(scopes: list[Mapping[str, Any]], keys: tuple[str, ...]) -> set[str] | None:
    """Return the servers that these lists name, or None if the file has no such list."""
    lists = [(key, scope[key]) for scope in scopes for key in keys if scope.get(key) is not None]
    for key, names in lists:
        if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
            raise DefinitionError(f"`{key}` in the MCP configuration must be a list of names.")
    return {_plain(name) for _, names in lists for name in names} if lists else None


def _plain(name: str) -> str:
    return name.strip().lower()


def _with_home(path: str) -> str:
    return f"{Path.home()}{path[1:]}" if path == "~" or path.startswith("~/") else path


class Variables:
    """Fills in variables. `inputs` are VS Code's; only Gemini CLI has bare names like `$TOKEN`."""

    def __init__(
        self, workspace: Path, inputs: Mapping[str, Mapping[str, Any]], has_bare_names: bool
    ) -> None:
        self.used: list[Source] = []
        """The variables that have been filled in."""
        self._workspace = workspace
        self._inputs = inputs
        self._has_bare_names = has_bare_names
        self._answers: dict[str, str] = {}
        self._predefined = {
            "workspaceFolder": str(workspace),
            "workspaceRoot": str(workspace),
            "workspaceFolderBasename": workspace.name,
            "cwd": str(workspace),
            "userHome": str(Path.home()),
            "pathSeparator": os.sep,
            "/": os.sep,
        }

    def fill(self, text: str) -> str:
        """Replace the variables in `text`."""

        def value_of(found: re.Match[str]) -> str:
            kind, name, default = found.group("kind", "name", "default")
            if name is None:
                raise DefinitionError(
                    f"The MCP configuration has {one_line(found[0], 80)}, which is no form of "
                    "variable that is known here. Write ${NAME} for one from the environment."
                )
            if not kind and name in self._predefined:
                return self._predefined[name]
            if kind not in (None, "env", "input", "file"):
                raise DefinitionError(f"Only an editor can fill in {found[0]}. Write its value.")
            if kind == "file":
                value = self._read(name).strip()
            elif kind == "input":
                value = self._input(name)
            elif name in os.environ:
                value = os.environ[name]
            elif default is not None:
                return str(default)
            else:
                raise DefinitionError(f"The MCP configuration needs the variable {name!r}. Set it.")
            is_password = kind == "input" and self._inputs.get(name, {}).get("password")
            self.used.append(Source(name, value, is_secret=bool(is_password)))
            return value

        if self._has_bare_names:
            text = re.sub(r"\$(\w+)", r"${\1}", text)
        return _VARIABLE.sub(value_of, text)

    def read_env_file(self, name: str) -> dict[str, str]:
        from dotenv import dotenv_values

        read = dotenv_values(stream=io.StringIO(self._read(self.fill(name))), interpolate=False)
        return {key: value for key, value in read.items() if value is not None}

    def _read(self, name: str) -> str:
        try:
            return jsonio.read(self._workspace / Path(name).expanduser()).decode()
        except (ValueError, RuntimeError) as error:
            shown = _all_secret(self.used).hide_in_error(name)
            raise DefinitionError(
                f"Cannot read {shown}, which the MCP configuration names: {error}. Check the file."
            ) from None

    def _input(self, id: str) -> str:
        declared = self._inputs.get(id, {})
        variable = re.sub(r"\W", "_", id).upper()
        for value in (os.environ.get(variable), declared.get("default"), self._answers.get(id)):
            if value is not None:
                return str(value)
        if not (sys.stdin.isatty() and sys.stderr.isatty()):
            raise DefinitionError(
                f"The MCP configuration needs the input {id!r}, and there is no terminal to ask "
                f"on. Set the variable {variable}."
            )
        self._answers[id] = getpass.getpass(f"{one_line(str(declared.get('description', id)))}: ")
        return self._answers[id]
