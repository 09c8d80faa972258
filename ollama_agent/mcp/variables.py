"""Fill in the variables of an MCP configuration."""

import getpass
import io
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .._util import jsonio
from .._util.text import one_line
from ..errors import DefinitionError
from .secrets import Secrets

_VARIABLE = re.compile(
    r"\$\{(?:(?P<kind>env|input|file|command|config|workspaceFolder):(?!-))?"
    r"(?P<name>(?(kind)[^{}]+?|(?:\w+|/)))(?::-(?P<default>[^{}]*))?\}"
)
_PAST_HOST = re.compile(r"https?://[^/?]*[/?]")


class Variables:
    """Fills in variables. `inputs` are VS Code's; only Gemini CLI has bare names like `$TOKEN`."""

    def __init__(
        self,
        workspace: Path,
        inputs: Mapping[str, Mapping[str, Any]],
        secrets: Secrets,
        has_bare_names: bool,
    ) -> None:
        self._workspace = workspace
        self._inputs = inputs
        self._secrets = secrets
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

    def fill(self, text: str, label: str = "", is_secret: bool = False) -> str:
        """Replace the variables in `text`. Its `label`, a key or flag, may mark them as secret."""

        def value_of(found: re.Match[str]) -> str:
            kind, name, default = found.group("kind", "name", "default")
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
            before = text[: found.start()]
            is_password = kind == "input" and self._inputs.get(name, {}).get("password")
            is_private = is_secret or is_password or kind == "file" or _PAST_HOST.search(before)
            self._secrets.add(name, value, f"{label} {before[-20:]}", bool(is_private))
            return value

        if self._has_bare_names:
            text = re.sub(r"\$(\w+)", r"${\1}", text)
        return _VARIABLE.sub(value_of, text)

    def read_env_file(self, name: str) -> dict[str, str]:
        from dotenv import dotenv_values

        read = dotenv_values(stream=io.StringIO(self._read(self.fill(name))), interpolate=False)
        values = {key: value for key, value in read.items() if value is not None}
        for key, value in values.items():
            self._secrets.add(key, value)
        return values

    def _read(self, name: str) -> str:
        try:
            return jsonio.read(self._workspace / Path(name).expanduser()).decode()
        except (ValueError, RuntimeError) as error:
            raise DefinitionError(
                f"Cannot read {self._secrets.in_error(name)}, which the MCP configuration names: "
                f"{error}. Check the file."
            ) from None

    def _input(self, id: str) -> str:
        declared, variable = self._inputs.get(id, {}), re.sub(r"\W", "_", id).upper()
        for known in (os.environ.get(variable), declared.get("default"), self._answers.get(id)):
            if known is not None:
                return str(known)
        if not (sys.stdin.isatty() and sys.stderr.isatty()):
            raise DefinitionError(
                f"The MCP configuration needs the input {id!r}, and there is no terminal to ask "
                f"on. Set the variable {variable}."
            )
        self._answers[id] = getpass.getpass(f"{one_line(str(declared.get('description', id)))}: ")
        return self._answers[id]
