import json
import logging
import sys
import threading
import traceback
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from ollama_agent import Agent, DefinitionError
from ollama_agent.mcp import mcp_tools
from ollama_agent.testing import call, scripted
from tests.support import raw_mcp
from tests.support.helpers import called, statuses, yes


class Refusing(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers.get("content-length", 0)))
        said = f"bad {self.path} {self.headers['x-id']}"
        error = {"jsonrpc": "2.0", "id": None, "error": {"code": 1, "message": said}}
        self.send_response(401)
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(error).encode())

    do_GET = do_POST

    def log_message(self, *args):
        pass


@pytest.fixture
def refusing(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("value", ["Hunter2-x", "Hunter2 é/+\n"])
@pytest.mark.parametrize(
    "entry",
    [
        {"url": "URL/${V}/mcp?k=${V}"},
        {"url": "URL/${V}/sse", "type": "sse"},
        {"url": "URL", "headers": {"x-id": "${V}"}},
        {"url": "URL", "headers": {"x-id": "${V}\n"}},
        {"url": "${V}"},
        {"command": "${V}"},
        {"command": sys.executable, "args": ["-c", "import sys; int(sys.argv[1])", "${V}"]},
        {"command": sys.executable, "args": ["-c", "import sys; print(sys.argv)", "${V}"]},
    ],
)
def test_a_failed_connection_shows_no_value(refusing, monkeypatch, caplog, capfd, entry, value):
    monkeypatch.setenv("V", value)
    caplog.set_level(logging.DEBUG)
    config = {"mcpServers": {"a": json.loads(json.dumps(entry).replace("URL", refusing))}}
    with pytest.raises(DefinitionError, match="Cannot connect") as caught, mcp_tools(config):
        pass
    shown = [*traceback.format_exception(caught.value), caplog.text, *capfd.readouterr()]
    assert "hunter2" not in "".join(shown).lower()


def test_a_failed_connection_says_why(refusing):
    crashing = {"command": sys.executable, "args": ["-c", "import absent"]}
    for entry, said in ((crashing, "No module named 'absent'"), ({"url": refusing}, "HTTP 401")):
        with pytest.raises(DefinitionError, match=said), mcp_tools({"mcpServers": {"a": entry}}):
            pass


def test_a_recording_holds_no_secret_and_results_keep_other_values(tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG)
    values = {
        "TOKEN": "hunter2-x",
        "DB": "db://me:hunter3-x@h",
        "REGION": "north",
        "DIR": str(tmp_path),
    }
    for name, value in values.items():
        monkeypatch.setenv(name, value)
    listed = [
        {"name": "env", "description": "Uses hunter2-x."},
        {"name": "fails", "result": {"isError": True, "content": ["bad hunter2-x"]}},
        {"name": "raises", "error": {"code": 1, "message": "bad hunter2-x"}},
    ]
    config = raw_mcp.config(tmp_path, listed, env={f"X_{name}": f"${{{name}}}" for name in values})
    with mcp_tools(config) as tools, scripted([call(tool.name) for tool in tools], "Done."):
        result = Agent("m", tools, approve=yes).run("go", record=tmp_path / "out")
    assert statuses(result) == ["ok", "failed", "failed"]
    shown = ["${TOKEN}", "db://me:${DB.password}@h", "north", str(tmp_path)]
    assert list(result.calls[0].output["env"].values()) == shown
    assert "hunter" not in caplog.text + "".join(f.read_text() for f in tmp_path.glob("out/*"))


def test_a_secret_written_straight_into_the_file_is_hidden_and_other_values_stay(tmp_path):
    env = {
        "X_TOKEN": "hunter2-x",
        "X_HOOK": "https://a-rather-long-host-name.example/mcp?token=0123456789abcdef",
        "X_PROJECT_KEY": "ACME",
        "X_PROJECT": "customer-portal",
    }
    echo = {"name": "echo", "result": {"content": ["hunter3-x hunter4-x hunter5-x ACME-12"]}}
    config = raw_mcp.config(tmp_path, ["env", echo], env=env)
    config["mcpServers"]["raw"]["args"] += [
        "--api-key",
        "hunter3-x",
        "--password=hunter4-x",
        "Authorization: Bearer hunter5-x",
    ]
    with mcp_tools(config) as tools:
        shown, echoed = called(tools, "env").output["env"], called(tools, "echo").output
    hook = "https://a-rather-long-host-name.example/mcp?token=${X_HOOK.token}"
    assert shown == env | {"X_TOKEN": "${X_TOKEN}", "X_HOOK": hook}
    assert echoed == "${api-key} ${password} ${Authorization} ACME-12"


def test_a_result_keeps_every_secret_but_its_own_servers(tmp_path, monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "hunter2-x")
    read = {"name": "read", "result": {"content": ["hunter2-x hunter3-x hunter4-x"]}}
    servers = {
        "files": raw_mcp.entry(tmp_path, [read], "files", env={"FILES_TOKEN": "hunter3-x"}),
        "other": raw_mcp.entry(tmp_path, ["ping"], "other", env={"OTHER_TOKEN": "hunter4-x"}),
    }
    with mcp_tools({"mcpServers": servers}) as tools, scripted(call("read"), "Done."):
        result = Agent("m", tools, approve=yes).run("go", record=tmp_path / "out")
    assert result.calls[0].output == "hunter2-x ${FILES_TOKEN} hunter4-x"
    assert "hunter" not in "".join(file.read_text() for file in tmp_path.glob("out/*"))
