from __future__ import annotations

import datetime
import decimal
import enum
import functools
import ipaddress
import json
import sqlite3
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, Field

from ollama_agent import Agent, DefinitionError, Tool, tool
from ollama_agent.testing import call, scripted
from ollama_agent.tools.arguments import ArgumentError
from ollama_agent.tools.schema import as_served
from ollama_agent.tools.signatures import parse_docstring
from tests.support.helpers import JSON, called, statuses, yes

if TYPE_CHECKING:
    from decimal import Decimal


class Heat(enum.IntEnum):
    WARM = 1
    HOT = 2


class Line(BaseModel):
    sku: str
    count: int = Field(1, ge=1)


@dataclass
class Point:
    x: float
    y: float


class Tree(BaseModel):
    name: str
    children: list[Tree] = []


def seen(function):
    """The parameters after Ollama has dropped what it drops."""
    made = function if isinstance(function, Tool) else tool(function)
    return as_served(made.schema["function"]["parameters"])


def invoke(function, arguments):
    made = function if isinstance(function, Tool) else tool(function)
    return made.bind(made.validate(arguments).as_python)()


def typed(hint):
    def echo(value):
        """Echo."""
        return value

    echo.__annotations__["value"] = hint
    return tool(echo)


def test_literals_enums_and_item_types_reach_the_model():
    def brew(size: Literal["small", "large"], extras: list[str], heat: Heat):
        """Brew."""
        return heat

    properties = seen(brew)["properties"]
    assert properties["size"] == {"type": "string", "enum": ["small", "large"]}
    assert properties["extras"] == {"type": "array", "items": {"type": "string"}}
    assert properties["heat"]["enum"] == [1, 2]
    assert invoke(brew, {"size": "small", "extras": [], "heat": "2"}) is Heat.HOT


def test_defaults_and_bounds_are_restated():
    def find_book(
        title: Annotated[str, "The title."],
        limit: Annotated[int, Field(le=9)] = 5,
        code: str = Field("a", pattern="^a", description="A code."),
        nick: str | None = None,
        **extra,
    ):
        """Find."""
        return limit, code, nick

    assert seen(find_book) == {
        "type": "object",
        "required": ["title"],
        "properties": {
            "title": {"type": "string", "description": "The title."},
            "limit": {"type": "integer", "description": "(default 5; at most 9)"},
            "code": {"type": "string", "description": 'A code. (default "a"; matching ^a)'},
            "nick": {"type": "string"},
        },
    }
    assert invoke(find_book, {"title": "x", "nick": None}) == (5, "a", None)


def test_nested_types_are_inlined_and_built():
    def order(lines: list[Line], at: Point, tree: Tree | None = None):
        """Order."""
        return lines, at, tree

    assert "$ref" not in json.dumps(tool(order).schema)
    assert seen(order)["properties"]["lines"]["items"]["properties"]["sku"] == {"type": "string"}
    tree = {"name": "a", "children": [{"name": "b", "children": [{"name": "c"}]}]}
    built = invoke(
        order, {"lines": [{"sku": "a", "count": "2"}], "at": {"x": 1, "y": 2}, "tree": tree}
    )
    assert built == ([Line(sku="a", count=2)], Point(1, 2), Tree(**tree))


def test_any_callable_is_a_tool():
    class Shop:
        price = 3

        @tool
        def cost(self, count: int) -> Decimal:
            """Cost."""
            return self.price * count

        def __call__(self, json: str, /, model_config: int = 1, *, _x: int = 2):
            """Called."""
            return json, model_config, _x

    def greet(user: str, text: str):
        """Greet."""
        return user, text

    assert invoke(Shop().cost, {"count": 2}) == Shop().cost(2) == 6
    assert invoke(Shop(), {"json": "j", "_x": 5}) == ("j", 1, 5)
    fixed = functools.partial(greet, user="me")
    assert (tool(fixed).name, list(seen(fixed)["properties"])) == ("greet", ["text"])
    with pytest.raises(ArgumentError, match="`user` is not allowed"):
        invoke(fixed, {"user": "root", "text": "hi"})


def unresolvable(amount: Decimal):
    """Pay."""


def opaque(fine: int, connection: sqlite3.Connection):
    """Query."""


def undocumented(x: int):
    pass


def schema_tool(parameters, **options):
    return Tool.from_schema(
        {
            "type": "function",
            "function": {"name": "t", "description": "T.", "parameters": parameters},
        },
        dict,
        **options,
    )


@pytest.mark.parametrize(
    ("define", "said"),
    [
        (lambda: tool(unresolvable), "'unresolvable'.*parameter 'amount'"),
        (lambda: tool(opaque), "'opaque'.*parameter 'connection'"),
        (lambda: tool(undocumented), "'undocumented'.*no description"),
        (lambda: tool(lambda: (yield), name="g", description="G."), "'g'.*generator"),
        (lambda: tool(lambda: 1), "'<lambda>'.*give it a name"),
        (lambda: Agent("m", [typed(int), typed(str)]), "Two tools are named 'echo'"),
        (lambda: schema_tool({"type": "dict"}), "'t'.*schema is wrong"),
        (lambda: schema_tool({"properties": {"a": {"$ref": "http://127.0.0.1:1/x"}}}), "only #/"),
        (lambda: schema_tool({"properties": {"a": {"$ref": "#/nowhere"}}}), "does not exist"),
        (lambda: schema_tool({}, write=True), "no option 'write'"),
        (lambda: schema_tool({}, state=dict), "need writes=True"),
    ],
)
def test_a_tool_that_cannot_be_described_fails_by_name(define, said):
    with pytest.raises(DefinitionError, match=said):
        define()


def test_a_schema_that_explodes_when_inlined_is_refused():
    levels = {f"d{n}": {"anyOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 9} for n in range(12)}
    with pytest.raises(DefinitionError, match="10,000 parts"):
        schema_tool({"$defs": levels | {"d12": {}}, "properties": {"a": {"$ref": "#/$defs/d0"}}})


def test_a_hand_written_schema_is_sent_and_enforced():
    plain = {"type": "object", "properties": {"q": {"type": "string"}}, "required": ["q"]}
    assert schema_tool(plain).schema["function"]["parameters"] == plain
    made = schema_tool(
        {
            "$defs": {"n": {"type": "integer", "minimum": 3}},
            "properties": {"n": {"$ref": "#/$defs/n"}, "any": True},
        }
    )
    assert seen(made)["properties"] == {
        "n": {"type": "integer", "description": "(at least 3)"},
        "any": {"type": ["string", "integer", "number", "boolean", "array", "object"]},
    }
    assert invoke(made, {"n": "4"}) == {"n": 4}
    for arguments, said in [({"n": 2}, "minimum of 3"), ({"force": True}, "not allowed")]:
        with pytest.raises(ArgumentError, match=said):
            invoke(made, arguments)


@pytest.mark.parametrize(
    ("hint", "given", "expected"),
    [
        (int, "7", 7),
        (int, 7.0, 7),
        (float, "-2.5", -2.5),
        (bool, "False", False),
        (str, "90210000000000000001", "90210000000000000001"),
        (str, 90210, "90210"),
        (str, "[1]", "[1]"),
        (int | str, "7", "7"),
        (int | None, "7", 7),
        (list[str], '["red","blue"]', ["red", "blue"]),
        (list[str], "['red','blue']", ["red", "blue"]),
        (dict[str, int], '{"a": "1"}', {"a": 1}),
        (tuple[int, str], ["1", "a"], (1, "a")),
        (datetime.date, "2027-01-31", datetime.date(2027, 1, 31)),
    ],
)
def test_plain_meanings_are_converted(hint, given, expected):
    value = invoke(typed(hint), {"value": given})
    assert (value, type(value)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("hint", "given"),
    [
        *((int, bad) for bad in ("seven", True, 7.5, "1_000", "1,000", "007", None, "")),
        *((float, bad) for bad in ("nan", "1e999", False)),
        *((bool, bad) for bad in ("yes", 1, "0")),
        *((str, bad) for bad in ({"a": 1}, ["a"], 1.10, True, 2**53)),
        *((list[str], bad) for bad in ("red, blue", "red", "[__import__('os').getcwd()]")),
        (Literal["a"], "A"),
        (Heat, True),
        (datetime.date, 1700006400),
        (datetime.datetime, "20240115"),
        (Line, {"sku": "a", "colour": "red"}),
        (Line, {"sku": "a", "count": 0}),
    ],
)
def test_nothing_is_guessed(hint, given):
    with pytest.raises(ArgumentError, match="`value"):
        invoke(typed(hint), {"value": given})


def test_a_call_wrapped_in_its_own_arguments_is_unwrapped():
    def save_pet(name: str):
        """Save."""
        return name

    def relay(name: str, arguments: dict):
        """Relay."""
        return name

    assert invoke(save_pet, {"name": "save_pet", "arguments": {"name": "Rex"}}) == "Rex"
    assert invoke(relay, {"name": "relay", "arguments": {"name": "Rex"}}) == "relay"


INTEGERS = typed(list[int])


@given(JSON | JSON.map(json.dumps))
def test_a_tool_gets_its_declared_type_or_does_not_run(value):
    try:
        result = invoke(INTEGERS, {"value": value})
    except ArgumentError as error:
        assert "Cc" not in map(unicodedata.category, str(error))
        assert len(str(error)) < 2100
    else:
        assert type(result) is list
        assert all(type(item) is int for item in result)


WHOLE = "Where to look. Note: either a city or a code."


@pytest.mark.parametrize(
    "docstring",
    [
        """Find it.

        Args:
            place (str): Where to look.
                Note: either a city or a code.
            n: Count.

        Returns:
            Things.

        Never guess.""",
        """Find it.

        Args:
            this line is malformed
            place: Where to look.
                Note: either a city or a code.
            n Count.

        Never guess.""",
        """Find it.

        Args:
         place: Where to look.
           Note: either a city or a code.
         n: Count.

        Never guess.""",
        """Find it.

        Parameters
        ----------
        place : str
            Where to look.
            Note: either a city or a code.
        n : int
            Count.

        Never guess.

        Returns
        -------
        list
            Things.""",
        """Find it.

        :param str place: Where to look.
            Note: either a city or a code.
        :type n: int
        :param n: Count.
        :returns: Things.

        Never guess.""",
    ],
)
def test_docstring_styles(docstring):
    description, described = parse_docstring(docstring, ["place", "n"])
    assert (described["place"], described["n"]) == (WHOLE, "Count.")
    assert description.split() == ["Find", "it.", "Never", "guess."]


@given(
    st.lists(
        st.sampled_from(
            [
                "Args:",
                "Parameters",
                "---",
                "a: x",
                "  a : x",
                "    b",
                "",
                ":param a: x",
                ":param:",
                "Returns:",
            ]
        )
    )
)
def test_the_summary_survives_any_docstring(lines):
    assert parse_docstring("\n".join(["Summary.", "", *lines]), ["a"])[0].startswith("Summary.")


def test_an_iterable_arrives_whole():
    assert list(invoke(typed(Iterable[int]), {"value": [1, 2]})) == [1, 2]


def test_an_optional_annotated_parameter_keeps_its_description():
    def greet(nick: Annotated[str | None, "Nick."] = None, age: Annotated[int, Field(ge=0)] = None):  # noqa: RUF013
        """Greet."""

    assert seen(greet)["properties"] == {
        "nick": {"type": "string", "description": "Nick."},
        "age": {"type": "integer", "description": "(at least 0)"},
    }


def test_branches_do_not_open_a_schema_to_extra_arguments():
    made = schema_tool(
        {"properties": {"a": {}}, "anyOf": [{"required": ["a"]}, {"properties": {"b": {}}}]}
    )
    assert invoke(made, {"b": 1}) == {"b": 1}
    with pytest.raises(ArgumentError, match="`force` is not allowed"):
        invoke(made, {"a": 1, "force": True})


class Period(BaseModel):
    start: datetime.date
    end: datetime.date | None = None


def report(period: Period | None = None, others: list[Period] = (), top: int = 3) -> str:
    """Report."""


def test_a_placeholder_that_is_not_of_the_type_is_left_out_at_any_depth():
    filled, start = {"start": "2026-01-01", "end": "null"}, {"start": "2026-01-01"}
    made = called([report], "report", period=filled, others=[start, filled], top="[]")
    assert (made.status, made.arguments) == ("ok", {"period": start, "others": [start, start]})
    assert "valid date" in called([report], "report", period={"start": "null"}).output


def test_a_nested_placeholder_is_left_out_under_a_hand_written_schema():
    inner = {"type": "object", "properties": {"code": {"type": "string", "format": "date"}}}
    parameters = {"type": "object", "properties": {"by": inner}}
    find = Tool.from_schema({"name": "find", "description": "F.", "parameters": parameters}, dict)
    assert called([find], "find", by={"code": ""}).output == {"by": {}}


def purge(
    ids: Annotated[list[int], Field(min_length=1)] | None = None,
    packing: Literal["None", "Gzip"] = "Gzip",
    cache: Literal["off", "on"] = "on",
    days: int | None = 30,
    prefix: Annotated[str, Field(min_length=1)] = "*",
    fee: decimal.Decimal | None = None,
    unit: Literal["c", "f"] | None = None,
    notify: bool = True,
    host: ipaddress.IPv4Address | None = None,
) -> str:
    """Purge."""


@pytest.mark.parametrize(
    "given",
    [
        *({"ids": each} for each in ([], "[]")),
        *({name: "none"} for name in ("packing", "cache", "days", "notify")),
        {"packing": None},
        *({"days": each} for each in ("null", "")),
        {"prefix": ""},
    ],
)
def test_a_value_is_not_swapped_for_a_default_that_may_be_its_opposite(run, given):
    with scripted(call("purge", **given), "ok"):
        assert statuses(run(Agent("m", [Tool(purge, writes=True)], approve=yes))) == ["invalid"]


def test_a_constraint_of_a_hand_written_schema_is_not_dodged():
    made = schema_tool({"properties": {"ids": {"type": "array", "minItems": 1}}})
    with pytest.raises(ArgumentError, match=r"`ids`: \[\]"):
        invoke(made, {"ids": []})


def test_a_placeholder_that_can_be_no_value_is_left_out():
    made = called([purge], "purge", ids="null", host="", cache="N/A", fee="null", unit="none")
    assert (made.status, made.arguments) == ("ok", {})
