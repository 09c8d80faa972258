"""The proxy, which records and replays any client, and who may reach it."""

import fnmatch
import ipaddress
import os
import re
import socket

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from .._util.asgi import Refused, host_name

_LOCAL_ORIGIN = re.compile(
    r"https?://(localhost|127\.0\.0\.1|0\.0\.0\.0)(:\d+)?|(app|file|tauri|vscode-webview|vscode-file)://.*"
)


def like_ollama(app: ASGIApp, is_local: bool) -> ASGIApp:
    """Apply Ollama's rules for Host and Origin, which it cannot apply from behind a proxy."""
    extra_origins = [origin.strip() for origin in os.environ.get("OLLAMA_ORIGINS", "").split(",")]

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        host = headers.get("host", "")
        origin = headers.get("origin")
        try:
            if is_local and not _is_nearby(host_name(host.lower())):
                raise Refused(403, "This Host is not allowed.")
            is_own = not origin or origin == f"http://{host}" or _LOCAL_ORIGIN.fullmatch(origin)
            if not (is_own or any(fnmatch.fnmatchcase(origin or "", o) for o in extra_origins)):
                raise Refused(403, "This Origin is not allowed. List it in OLLAMA_ORIGINS.")
            await app(scope, receive, send)
        except Refused as refused:
            await _error_response(refused, scope["path"])(scope, receive, send)
        except ClientDisconnect:
            pass

    return guarded


def _error_response(refused: Refused, path: str) -> Response:
    """Make the response to a refusal. Under `/v1`, OpenAI's and Anthropic's clients can read it."""
    if not path.startswith("/v1/"):
        return refused.response
    status = refused.response.status_code
    kind = {400: "invalid_request_error", 404: "not_found_error"}.get(status, "api_error")
    return JSONResponse({"type": "error", "error": {"type": kind, "message": str(refused)}}, status)


def _is_nearby(name: str) -> bool:
    try:
        return ipaddress.ip_address(name).is_private
    except ValueError:
        is_own = name in ("", "localhost", socket.gethostname().lower())
        return is_own or name.endswith((".localhost", ".local", ".internal"))
