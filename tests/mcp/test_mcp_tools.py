import json
import subprocess
import sys

import pytest

from ollama_agent import DefinitionError, OllamaError
from ollama_agent.mcp import mcp_tools
from tests.support.fake import Say, call, free_port, wait_for_port
from tests.support.helpers import SCRIPT, STDIO, statuses, yes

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
