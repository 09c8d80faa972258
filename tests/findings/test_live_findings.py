"""On a real Ollama, a faulty request misbehaves as its finding says, and the advice cures it."""

import json

import httpx
import pytest

from ollama_agent import findings
from ollama_agent.findings import Exchange
from ollama_agent.formats import endpoints
from ollama_agent.wire.host import resolve

pytestmark = pytest.mark.live

CHAT = "/api/chat"
ITEM = {"type": "string", "description": "The item."}
PARAMETERS = {"type": "object", "properties": {"item": ITEM}, "required": ["item"]}
FUNCTION = {"name": "get_price", "description": "Get an item's price.", "parameters": PARAMETERS}
TOOL = {"type": "function", "function": FUNCTION}
CALL = {"function": {"name": "get_price", "arguments": {"item": "MARK"}}}
ASKS = {"role": "user", "content": "How much is the hat?"}
CALLS = {"role": "assistant", "content": "", "tool_calls": [CALL]}
RESULT = {"role": "tool", "content": "5 rupees"}
OPTIONS = {"temperature": 0, "num_predict": 60}
BASE = {"model": "smollm2-tools", "stream": False, "messages": [ASKS], "options": OPTIONS}


def send(payload, path=CHAT):
    response = httpx.post(resolve().url + path, json=payload, timeout=300, trust_env=False)
    reply = endpoints.read_reply(path, response.content, response.status_code)
    found = findings.of_exchange(Exchange(path, payload, reply))
    return reply, [each.rule for each in found]


def prompt_of(change):
    reply, rules = send(BASE | {"tools": [TOOL], "_debug_render_only": True} | change)
    return reply.last["_debug_info"]["rendered_template"], rules


def tools_with(**fields):
    return {"tools": [TOOL | {"function": FUNCTION | fields}]}


def item_as(schema):
    return tools_with(parameters={"type": "object", "properties": {"item": schema}})


def after_asking(*messages):
    return {"messages": [ASKS, *messages]}


ROUND = after_asking(CALLS, RESULT)
DESCRIBED = item_as({"type": "string", "description": "MARK"})
MARKED_RESULT = after_asking(
    CALLS | {"tool_calls": [{"function": {"name": "f"}}]}, RESULT | {"content": "MARK"}
)


@pytest.mark.parametrize(
    ("rule", "faulty", "cured"),
    [
        (
            "ignored-field",
            {"system": "MARK"},
            {"messages": [{"role": "system", "content": "MARK"}, ASKS]},
        ),
        ("tool-without-wrapper", {"tools": [FUNCTION | {"name": "MARK"}]}, tools_with(name="MARK")),
        (
            "misplaced-schema",
            {"tools": [{"function": {"name": "f"}, "description": "MARK"}]},
            tools_with(description="MARK"),
        ),
        (
            "misplaced-description",
            tools_with(description="", parameters={"description": "MARK"}),
            tools_with(description="MARK"),
        ),
        ("no-properties", tools_with(parameters={"item": {"description": "MARK"}}), DESCRIBED),
        ("dropped-keyword", item_as({"type": "string", "default": "MARK"}), DESCRIBED),
        ("dropped-structure", item_as({"const": "MARK"}), item_as({"enum": ["MARK"]})),
        ("misnamed-calls", after_asking({"role": "assistant", "toolCalls": [CALL]}, RESULT), ROUND),
        ("result-without-call", after_asking(RESULT), ROUND),
        (
            "merged-calls",
            after_asking({"role": "assistant", "content": "Hm."}, CALLS, RESULT),
            ROUND,
        ),
        (
            "call-without-wrapper",
            after_asking(CALLS | {"tool_calls": [CALL["function"]]}, RESULT),
            ROUND,
        ),
        (
            "misnamed-arguments",
            after_asking(
                CALLS | {"tool_calls": [{"function": {"name": "f", "args": {"item": "MARK"}}}]},
                RESULT,
            ),
            ROUND,
        ),
        ("unknown-role", after_asking({"role": "function", "content": "MARK"}), MARKED_RESULT),
        ("misnamed-content", {"messages": [{"role": "user", "text": "MARK"}]}, MARKED_RESULT),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_missing_from_the_prompt(rule, faulty, cured):
    prompt, rules = prompt_of(faulty)
    assert rules == [rule]
    assert "MARK" not in prompt
    prompt, rules = prompt_of(cured)
    assert rules == []
    assert "MARK" in prompt


AS_TEXT = CALLS | {"tool_calls": [{"function": {"name": "get_price", "arguments": "{}"}}]}


@pytest.mark.parametrize(
    ("rule", "faulty", "status"),
    [
        ("arguments-as-text", after_asking(AS_TEXT, RESULT), 400),
        ("content-not-text", after_asking(CALLS, RESULT | {"content": {"price": 5}}), 400),
        ("refused-schema", item_as({"type": "string", "required": True}), 400),
        ("refused-schema", item_as("string"), 400),
        ("option-type", {"options": {"stop": "END"}}, 500),
        ("refused-format", {"format": {"properties": {"a": {"type": "str"}}}}, 500),
        ("refused-format", {"format": {"type": "string", "pattern": "a"}}, 500),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_refused(rule, faulty, status):
    reply, rules = send(BASE | faulty)
    assert reply.status == status
    assert rules == [rule]


def test_v1_refuses_arguments_that_are_no_text():
    payload = {"model": BASE["model"], "max_tokens": 1}
    reply, rules = send(payload | ROUND, "/v1/chat/completions")
    assert reply.status == 400
    assert rules == ["arguments-not-text"]
    reply, _ = send(payload | after_asking(AS_TEXT, RESULT), "/v1/chat/completions")
    assert reply.status == 200


def test_a_format_keeps_the_model_from_calling():
    reply, rules = send(BASE | {"tools": [TOOL], "format": "json"})
    assert reply.calls == []
    assert "format-beside-tools" in rules
    reply, rules = send(BASE | {"tools": [TOOL]})
    assert reply.calls != []
    assert rules == []


def test_a_call_that_is_cut_off_vanishes():
    reply, rules = send(BASE | {"tools": [TOOL], "options": OPTIONS | {"num_predict": 12}})
    assert reply.calls == []
    assert rules == ["cut-off"]


def test_old_messages_are_dropped_in_silence():
    old = [{"role": "user", "content": "hat " * 400}, {"role": "assistant", "content": "Yes."}]
    payload = BASE | {"messages": [*old, ASKS], "options": {"num_ctx": 256, "num_predict": 1}}
    reply, rules = send(payload)
    assert reply.usage.prompt_tokens < 100
    assert rules == ["lost-prompt"]
    reply, rules = send(payload | {"options": {"num_predict": 1}, "truncate": False})
    assert reply.usage.prompt_tokens > 400
    assert rules == []


@pytest.mark.parametrize(
    ("model", "rule"),
    [
        ("smollm2-garbled", "garbled-tools"),
        ("smollm2-forgetful", "missing-tool"),
        ("smollm3-nocalls", "hidden-call"),
    ],
)
def test_a_templates_fault_shows_in_explain(model, rule, cli, tmp_path):
    request = tmp_path / "request.json"
    request.write_text(json.dumps(BASE | ROUND | {"model": model, "tools": [TOOL]}))
    shown = json.loads(cli("explain", request, "--json").stdout)
    assert [each["rule"] for each in shown["findings"]] == [rule]
