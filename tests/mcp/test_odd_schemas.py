from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ollama_agent import Agent
from ollama_agent.mcp import mcp_tools, schemas
from ollama_agent.testing import call, scripted
from tests.support import raw_mcp
from tests.support.helpers import JSON, called, statuses, yes


def string(**keywords):
    return {"type": "string", **keywords}


def taking(name, schema):
    parameters = {"type": "object", "properties": {"x": schema}, "required": ["x"]}
    return {"name": name, "inputSchema": parameters}


# A parameter's schema, a value that fits, and one that does not.
USABLE = {
    "exclusive_flag": ({"type": "number", "minimum": 0, "exclusiveMinimum": True}, 1, 0),
    "inclusive_flag": ({"type": "number", "maximum": 5, "exclusiveMaximum": False}, 5, 6),
    "tuple": ({"type": "array", "items": [string()], "additionalItems": False}, ["a"], ["a", "b"]),
    "nullable": (string(nullable=True, enum=["a"]), None, "b"),
    "required_flag": ({"properties": {"a": string(required=True)}}, {"a": "b"}, {}),
    "required_twice": ({"properties": {"a": {}}, "required": ["a", "a"]}, {"a": 1}, {}),
    "dependencies": ({"type": "object", "dependencies": {"a": ["b"]}}, {"a": 1, "b": 2}, {"a": 1}),
    "go_nulls": ({"type": "object", "required": None, "description": None}, {}, 1),
    "php_lists": ({"type": "object", "properties": []}, {}, 1),
    "type_name": ({"type": "INT", "minimum": "2"}, 2, 1),
    "bare_type": ("boolean", True, 7),
    "any_type": ({"type": "any", "enum": [1]}, 1, 2),
    "annotations": (string(examples={"a": 1}, **{"$id": "#/properties/x"}), "a", []),
    "ref_by_id": ({"$id": "T0", "type": "array", "items": {"$ref": "T0"}}, [[]], [[[1]]]),
    "ref_into_tuple": (
        {"items": [string(), {"$ref": "#/properties/x/items/0"}]},
        ["a", "b"],
        ["a", []],
    ),
    "openapi_ref": (
        {
            "$ref": "#/properties/x/components/schemas/N",
            "components": {"schemas": {"N": {"minimum": 0, "exclusiveMinimum": True}}},
        },
        1,
        0,
    ),
    "unicode_class": (string(pattern=r"^\p{L}+$"), "é", "1"),
    "named_group": (string(pattern=r"^(?<a>\d)\k<a>$"), "11", "12"),
    "loose_range": (string(pattern=r"^[\w-.]+$"), "a-b.c", "a b"),
    "code_point": (string(pattern=r"^\u{1F600}[^]$"), "😀\n", "ab"),
    "uuid": (string(format="uuid"), "0123456789abcdef0123456789abcdef", []),
    "date": (string(format="date"), "20240101", []),
}
UNUSABLE = {
    "dangling": {"$ref": "#/components/schemas/Pet"},
    "remote": {"$ref": "other.json"},
    "broken_pattern": string(pattern="("),
    "unknown_type": {"type": "Pet"},
    "bad_enum": {"enum": 3},
    "bad_ref": {"$ref": 3},
}


@pytest.fixture(scope="module")
def connected(tmp_path_factory):
    listed = [taking(name, schema) for name, schema in UNUSABLE.items()]
    listed += [{"name": "array_root", "inputSchema": {"type": "array"}}, {"title": "No name"}]
    listed += [taking(name, case[0]) for name, case in USABLE.items()]
    listed += [{"name": "get weather (new)", "description": " ", "inputSchema": {}}, "no_schema"]
    config = raw_mcp.config(tmp_path_factory.mktemp("mcp"), listed)
    opening = mcp_tools(config)
    with pytest.warns(UserWarning) as warned:
        tools = opening.__enter__()
    yield tools, [str(each.message) for each in warned]
    opening.__exit__(None, None, None)


@pytest.mark.parametrize("name", USABLE)
def test_an_odd_schema_still_validates(connected, name):
    _, fits, does_not = USABLE[name]
    done = [called(connected[0], name, x=value).status for value in (fits, does_not)]
    assert done == ["ok", "invalid"]


def test_only_what_cannot_be_validated_is_left_out_and_each_is_named(connected):
    tools, warned = connected
    assert [tool.name for tool in tools] == [*USABLE, "get_weather_new_", "no_schema"]
    assert [each.partition(" is left out")[0] for each in warned] == [
        "A tool of the MCP server 'raw'",
        *(f"The MCP tool raw/{name}" for name in (*UNUSABLE, "array_root")),
    ]
    assert called(tools, "get_weather_new_").output["name"] == "get weather (new)"


def test_replay_validates_in_the_same_way(connected, tmp_path):
    with scripted([call(name, x=case[1]) for name, case in USABLE.items()], "Done."):
        live = Agent("m", connected[0], approve=yes).run("go", record=tmp_path)
    with mcp_tools({}, replay=tmp_path) as tools:
        replayed = Agent("m", tools).run("go", replay=tmp_path)
    assert (replayed, set(statuses(live))) == (live, {"ok"})


KEYWORDS = st.sampled_from(
    [
        "type",
        "items",
        "properties",
        "required",
        "enum",
        "pattern",
        "nullable",
        "anyOf",
        "$ref",
        "dependencies",
        "minimum",
        "exclusiveMinimum",
        "patternProperties",
        "additionalItems",
    ]
)


@given(st.recursive(JSON, lambda inner: st.dictionaries(KEYWORDS, inner, max_size=4)))
def test_any_schema_is_read_or_refused(schema):
    with suppress(ValueError):
        schemas.signature(schemas.modernised({"properties": {"x": schema}}))
