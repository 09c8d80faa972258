import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from ollama_agent import DefinitionError, OllamaError
from ollama_agent.mcp import mcp_tools
from tests.support import raw_mcp
from tests.support.fake import Say, call, free_port, wait_for_port
from tests.support.helpers import SCRIPT, STDIO, called, statuses, yes

ROUND = Say(
    calls=[("add_note", {"text": "milk"}), *(("get_note", {"number": n}) for n in ("1", "x", 99))]
)


@pytest.fixture(scope="module", params=["stdio", "http"])
def tools(request):
    if request.param == "stdio":
        with mcp_tools(STDIO, read_only=["get_note"]) as connected:
            yield connected
        return
    port = free_port()
    with subprocess.Popen([sys.executable, SCRIPT, str(port)]) as process:
        try:
            wait_for_port(port)
            config = {"mcpServers": {"notes": {"url": f"http://127.0.0.1:{port}/mcp"}}}
            with mcp_tools(config, read_only=["get_note"]) as connected:
                yield connected
        finally:
            process.kill()


def test_tools_are_validated_recorded_and_replayed_without_the_server(
    server, make, run, tools, tmp_path
):
    server.script(ROUND, "Done")
    live = run(make(*tools, approve=yes), record=tmp_path)
    assert (statuses(live), live.calls[1].output) == (["ok", "ok", "invalid", "failed"], "milk")
    with mcp_tools("absent.json", replay=tmp_path) as recorded:
        assert run(make(*recorded), replay=tmp_path) == live


def test_from_the_command_line_tools_count_as_writes(server, cli, tmp_path):
    config = tmp_path / "mcp.json"
    config.write_text(json.dumps(STDIO), "utf-8-sig")
    server.script(ROUND, "Done")
    command = [sys.executable, "-m", "ollama_agent", "run", "go", "--json", "--host", server.url]
    output = subprocess.check_output(
        [*command, "--mcp", config, "--allow", "add_note", "--record", tmp_path / "out"]
    )
    assert [each["status"] for each in json.loads(output)["calls"]] == [
        "ok",
        "denied",
        "invalid",
        "denied",
    ]
    config.unlink()
    assert cli("replay", tmp_path / "out", "--mcp", config).stdout == "Done\n"


def test_a_write_whose_server_dies_is_unknown_and_our_errors_stay_ours(server, make):
    server.script(call("add_note", text="crash"))
    with pytest.raises(OllamaError) as caught, mcp_tools(STDIO) as connected:
        make(*connected, approve=yes).run("go")
    assert statuses(caught.value.result) == ["unknown"]


@pytest.mark.parametrize(
    ("config", "said"),
    [
        ({"servers": {}}, "must look like"),
        (
            {"mcpServers": {"x": {"command": "no-such-program"}}},
            "Cannot connect to the MCP server 'x'",
        ),
        ({"mcpServers": {"x": {"command": sys.executable, "args": ["-c", ""]}}}, "Cannot connect"),
        ({"mcpServers": {"x": {"command": "${NOT_SET_ANYWHERE}"}}}, "NOT_SET_ANYWHERE"),
    ],
)
def test_a_bad_configuration_is_named(config, said):
    with pytest.raises(DefinitionError, match=said), mcp_tools(config):
        pass


@pytest.mark.parametrize(
    ("annotations", "patterns", "last"),
    [
        ({}, [], "denied"),
        ({}, ["raw/read_*"], "ok"),
        ({"readOnlyHint": True}, [], "ok"),
        ({"idempotentHint": True}, [], "ok"),
    ],
)
def test_a_hint_or_a_pattern_allows_a_repeat_and_approves_nothing(
    server, make, run, tmp_path, annotations, patterns, last
):
    config = raw_mcp.config(tmp_path, [{"name": "read_file", "annotations": annotations}, "edit"])
    server.script(call("read_file"), call("edit"), call("read_file"), "ok", call("read_file"), "no")
    with mcp_tools(config, repeatable=patterns) as tools:
        assert statuses(run(make(*tools, approve=yes))) == ["ok", "ok", last]
        assert statuses(run(make(*tools))) == ["denied"]


def test_a_polled_tool_is_repeatable_on_the_command_line_and_in_its_replay(server, cli, tmp_path):
    (config := tmp_path / "mcp.json").write_text(json.dumps(raw_mcp.config(tmp_path, ["poll"])))
    server.script(*[call("poll")] * 5, "Done")
    flags = "--mcp", config, "--allow", "poll", "--repeatable", "p*", "--record", tmp_path / "out"
    made = json.loads(cli("run", "go", "--json", "--host", server.url, *flags).stdout)["calls"]
    assert [each["status"] for each in made] == ["ok"] * 5
    assert cli("replay", tmp_path / "out", "--mcp", config).stdout == "Done\n"


@pytest.mark.parametrize(
    ("status", "kind", "body", "outcome"),
    [
        (200, "application/json", b'{"jsonrpc": "2', "unknown"),
        (200, "text/html", b"<html>", "unknown"),
        (500, "text/html", b"<html>", "unknown"),
        (403, "text/html", b"<html>", "failed"),
    ],
)
def test_a_write_with_an_unreadable_reply_is_unknown(tmp_path, status, kind, body, outcome):
    raw_mcp.entry(tmp_path, ["pay"])

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["content-length"])))
            reply = {"jsonrpc": "2.0", "id": request.get("id")}
            reply |= raw_mcp.answer(request, tmp_path / "raw.tools.json")
            is_call = request["method"] == "tools/call"
            self.send_response(status if is_call else 200)
            self.send_header("content-type", kind if is_call else "application/json")
            self.end_headers()
            self.wfile.write(body if is_call else json.dumps(reply).encode())

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=[0.01], daemon=True).start()
        try:
            with mcp_tools(
                {"mcpServers": {"a": {"url": f"http://127.0.0.1:{http.server_port}"}}}
            ) as tools:
                assert called(tools, "pay").status == outcome
        finally:
            http.shutdown()
