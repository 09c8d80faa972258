"""Against the protocol's own reference servers, which `make test-system` installs."""

import os
import subprocess
from pathlib import Path

import pytest

from ollama_agent import Image
from ollama_agent.mcp import mcp_tools
from tests.support.fake import free_port, wait_for_port
from tests.support.helpers import called

pytestmark = [pytest.mark.system, pytest.mark.filterwarnings("error:.*left out")]

BIN = Path(__file__).parents[2] / ".cache/mcp/node_modules/.bin"
EVERYTHING, FILESYSTEM = str(BIN / "mcp-server-everything"), str(BIN / "mcp-server-filesystem")


@pytest.fixture(scope="module")
def everything():
    entry = {"command": EVERYTHING, "env": {"API_TOKEN": "${env:API_TOKEN}"}}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("API_TOKEN", "hunter2-hunter2")
        with mcp_tools({"servers": {"everything": entry}}) as tools:
            yield tools


@pytest.mark.parametrize(
    ("name", "arguments", "once"),
    [
        ("get-sum", {"a": "2", "b": 3}, "is 5"),
        ("get-tiny-image", {}, "[image, 4,033 bytes, "),
        ("get-resource-links", {"count": 1}, "[link: demo://"),
        ("get-resource-reference", {"resourceType": "Text"}, "This is a plaintext resource"),
        ("get-resource-reference", {"resourceType": "Blob"}, "This is a base64 blob"),
        ("get-structured-content", {"location": "Chicago"}, "humidity"),
        ("get-env", {}, '"API_TOKEN": "${API_TOKEN}"'),
    ],
)
def test_every_kind_of_result(everything, name, arguments, once):
    done = called(everything, name, **arguments)
    assert (done.status, str(done.output).count(once)) == ("ok", 1), done.output


@pytest.mark.parametrize(("transport", "path"), [("streamableHttp", "mcp"), ("sse", "sse")])
def test_a_url_needs_no_type_and_a_server_that_stops_fails_only_its_calls(transport, path):
    port = free_port()
    with subprocess.Popen([EVERYTHING, transport], env=os.environ | {"PORT": str(port)}) as process:
        try:
            wait_for_port(port)
            config = {"mcpServers": {"a": {"url": f"http://127.0.0.1:{port}/{path}"}}}
            with mcp_tools(config, read_only=["echo"]) as tools:
                assert called(tools, "echo", message="hi").output == "Echo: hi"
                process.kill()
                process.wait()
                assert called(tools, "echo", message="hi").status == "failed"
        finally:
            process.kill()


def test_two_file_servers_side_by_side(tmp_path):
    servers = {name: {"command": FILESYSTEM, "args": [str(tmp_path / name)]} for name in "ab"}
    for name in servers:
        (tmp_path / name).mkdir()
    (tmp_path / "b/dot.png").write_bytes(b"\x89PNG")
    note = str(tmp_path / "a/note.txt")
    with mcp_tools({"mcpServers": servers}, read_only=["read_*"]) as tools:
        assert called(tools, "a_write_file", path=note, content="milk\n").status == "ok"
        assert called(tools, "a_read_text_file", path=note).output == "milk\n"
        assert called(tools, "b_read_text_file", path=note).status == "failed"
        image = called(tools, "b_read_media_file", path=str(tmp_path / "b/dot.png")).output
    assert image == repr(Image(b"\x89PNG"))
