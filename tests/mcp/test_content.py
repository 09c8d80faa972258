import base64

import pytest

from ollama_agent.mcp import mcp_tools
from tests.support import raw_mcp
from tests.support.helpers import called


def text(words):
    return {"type": "text", "text": words}


def resource(**fields):
    return {"type": "resource", "resource": {"uri": "repo://a", **fields}}


BYTES = base64.b64encode(b"a,b\n").decode()
IMAGE = {"type": "image", "mimeType": "image/png", "data": BYTES}
MARK = "[image, 4 bytes, sha256 5be08c9684a1d25e]"
BINS = {"bins": [{"id": 7}]}
CASES = {
    "resource": (
        [text("Got it."), resource(text="x = 1")],
        None,
        "Got it.\n[resource: repo://a]\nx = 1",
    ),
    "text_blob": ([resource(blob=BYTES, mimeType="text/csv")], None, "[resource: repo://a]\na,b\n"),
    "blob": (
        [resource(blob=BYTES)],
        None,
        "[resource: repo://a (binary, 4 bytes) left out: it is not text]",
    ),
    "link": (
        [{"type": "resource_link", "uri": "file:///a", "name": "a", "description": "Notes"}],
        None,
        "[link: file:///a] a; Notes",
    ),
    "image": ([IMAGE], None, MARK),
    "unknown_part": ([{"type": "table", "rows": [1]}], None, '{"type": "table", "rows": [1]}'),
    "summary": ([text("Found 1 bin.")], BINS, 'Found 1 bin.\n{"bins": [{"id": 7}]}'),
    "only_data": ([], BINS, BINS),
    "reordered": ([text('{"b": 2,\n "a": 1}')], {"a": 1, "b": 2}, '{"b": 2,\n "a": 1}'),
    "quoted": ([text('Bins: {"bins": [{"id": 7}]}')], BINS, 'Bins: {"bins": [{"id": 7}]}'),
    "wrapped": ([text("7")], {"result": 7}, "7"),
    "wrapped_list": ([text("a"), text("b")], {"result": ["a", "b"]}, "a\nb"),
    "wrapped_parts": ([IMAGE], {"content": [IMAGE]}, MARK),
    "text_in_data": ([text("a\nb")], {"body": "a\nb", "n": 2}, '{"body": "a\\nb", "n": 2}'),
    "image_in_data": ([IMAGE], {"png": BYTES, "n": 2}, [f'{{"png": "{MARK}", "n": 2}}', MARK]),
    "beside_text": ([text("Look."), IMAGE], None, ["Look.", MARK]),
    "drawing": (
        [IMAGE | {"mimeType": "image/svg+xml"}],
        None,
        "[image (image/svg+xml, 4 bytes) left out: it is not text]",
    ),
}


@pytest.fixture(scope="module")
def tools(tmp_path_factory):
    listed = [
        {"name": name, "result": {"content": parts, "structuredContent": data}}
        for name, (parts, data, _) in CASES.items()
    ]
    failure = {"isError": True, "content": [text("No.")], "structuredContent": {"code": 9}}
    listed += [
        {"name": "fails", "result": failure},
        {"name": "odd_output", "outputSchema": {"type": "object", "required": ["absent"]}},
    ]
    with mcp_tools(raw_mcp.config(tmp_path_factory.mktemp("mcp"), listed)) as connected:
        yield connected


@pytest.mark.parametrize("name", CASES)
def test_all_that_is_readable_reaches_the_model_once(tools, name):
    done = called(tools, name)
    assert (done.status, done.output) == ("ok", CASES[name][2])


def test_a_failure_keeps_its_data(tools):
    assert called(tools, "fails").output == 'Error: McpToolError: No. {"code": 9}'


def test_a_write_that_ran_is_ok_whatever_its_output_schema_says(tools):
    assert called(tools, "odd_output").status == "ok"
