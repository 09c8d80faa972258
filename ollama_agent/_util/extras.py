"""Optional dependencies, and the command that installs each."""

import json
import shlex
import sys
from importlib import metadata, util
from urllib.parse import urlsplit
from urllib.request import url2pathname

from ..errors import SetupError

_MODULES = {
    "serve": ("starlette", "uvicorn", "markdown_it"),
    "mcp": ("mcp", "mcp_types", "dotenv", "regex"),
    "import": ("yaml",),
    "otel": ("opentelemetry",),
}


def require(extra: str, is_program: bool = False) -> None:
    """Raise `SetupError` if an extra is missing. A program exits with the message instead."""
    if not all(map(util.find_spec, _MODULES[extra])):
        message = f"This needs the extra {extra!r}. Install it with: {_command(extra)}"
        raise SystemExit(message) if is_program else SetupError(message)


def _command(extra: str) -> str:
    """Name the place that we were installed from, since the name on PyPI is not ours."""
    installed = metadata.distribution("ollama-agent")
    origin = json.loads(installed.read_text("direct_url.json") or "{}")
    if vcs := origin.get("vcs_info"):
        wanted = [f"ollama-agent[{extra}] @ {vcs['vcs']}+{origin['url']}@{vcs['commit_id']}"]
    elif origin.get("url", "").startswith("file:"):
        editable = ["-e"] if origin.get("dir_info", {}).get("editable") else []
        wanted = [*editable, f"{url2pathname(urlsplit(origin['url']).path)}[{extra}]"]
    else:
        needs = (need.partition(";") for need in installed.requires or ())
        wanted = [name.strip() for name, _, marker in needs if marker[:-1].endswith(extra)]
    has_pip = util.find_spec("pip")
    pip = (
        [sys.executable, "-m", "pip", "install"]
        if has_pip
        else ["uv", "pip", "install", "-p", sys.executable]
    )
    return shlex.join([*pip, *wanted])
