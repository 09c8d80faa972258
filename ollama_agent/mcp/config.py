"""Read an MCP configuration, in the forms that editors and other clients write it."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError

from .._util import jsonio
from .._util.text import first_problem
from ..errors import DefinitionError
from ..recording.store import Location
from .secrets import Secrets
from .variables import Variables

ConfigSource = Location | Mapping[str, Any]

_SECTIONS = ("mcpServers", "servers", "context_servers")
_CLIENT_FOLDERS = (".vscode", ".cursor", ".windsurf", ".gemini", ".zed", ".roo")
_STRING = rb'("(?:[^"\\]|\\.)*+"?)'
_COMMENT = re.compile(_STRING + rb"|//[^\n]*|/\*.*?(?:\*/|\Z)", re.S)
_TRAILING_COMMA = re.compile(_STRING + rb"|,(?=\s*[\]}])", re.S)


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
    url: str = Field("", validation_alias=AliasChoices("httpUrl", "serverUrl", "url"))
    headers: dict[str, str] = {}
    include: list[str] | None = Field(None, validation_alias="includeTools")
    exclude: list[str] = Field([], validation_alias=AliasChoices("excludeTools", "disabledTools"))

    def offers(self, tool: str) -> bool:
        return tool not in self.exclude and (self.include is None or tool in self.include)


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
        if not (any(sections) or "mcpServers" in document) or not all(
            isinstance(section, Mapping) for section in sections
        ):
            raise DefinitionError(
                "The MCP configuration names no server. It must look like "
                '{"mcpServers": {"name": {"command": "..."}}}.'
            )
        entries = {name: _object(each) for section in sections for name, each in section.items()}
        self._entries = {
            name: entry
            for name, entry in entries.items()
            if not entry.get("disabled")
            and entry.get("enabled") is not False
            and name not in (project.get("disabledMcpServers") or ())
        }
        self.names = list(self._entries)
        self.secrets = Secrets()
        declared = (scope["inputs"] for scope in scopes if isinstance(scope.get("inputs"), list))
        inputs = {str(_object(each).get("id")): _object(each) for one in declared for each in one}
        self._variables = Variables(
            self._workspace, inputs, self.secrets, has_bare_names=folder.name == ".gemini"
        )

    def server(self, name: str) -> ServerEntry:
        server, fill = self._checked(name), self._variables.fill
        env = self._variables.read_env_file(server.env_file) if server.env_file else {}
        for key, value in server.env.items():
            if value is None:
                env.pop(key, None)
            else:
                env[key] = fill(value, key) if isinstance(value, str) else jsonio.compact(value)
        cwd = fill(str(server.cwd)) or (str(self._workspace) if self._starts_in_workspace else "")
        filled = {
            "command": _with_home(fill(server.command)),
            "args": list(map(fill, server.args, ["", *server.args])),
            "cwd": _with_home(cwd),
            "env": env,
            "url": fill(server.url),
            "headers": {key: fill(text, is_secret=True) for key, text in server.headers.items()},
        }
        return server.model_copy(update=filled)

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
                f"The MCP server {name!r} has a wrong `{key}`: {problem}. Correct it."
            ) from None
        if not (server.command or server.url):
            raise DefinitionError(f'The MCP server {name!r} needs a "command" or a "url". Add one.')
        return server


def _read(path: Path) -> Any:
    """Read JSON with comments and trailing commas. Blanking them keeps the line numbers."""
    try:
        data = jsonio.read(path)
        for extra in (_COMMENT, _TRAILING_COMMA):
            data = extra.sub(lambda found: found[1] or re.sub(rb"[^\n]", b" ", found[0]), data)
        return jsonio.decode(data)
    except ValueError as error:
        raise DefinitionError(jsonio.unreadable(path, error)) from None


def _object(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


def _with_home(path: str) -> str:
    return str(Path.home() / path[2:]) if path.startswith("~/") else path
