"""Each rule, on a sound exchange with one mistake in it."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ollama_agent import examples, findings
from ollama_agent.findings import Exchange
from ollama_agent.formats import endpoints
from ollama_agent.recording.store import load

CHAT, COMPLETIONS = "/api/chat", "/v1/chat/completions"
PARAMETERS = {"type": "object", "properties": {"item": {"type": "string"}}, "required": ["item"]}
FUNCTION = {"name": "price", "description": "Get a price.", "parameters": PARAMETERS}
TOOL = {"type": "function", "function": FUNCTION}
CALL = {"id": "a", "function": {"name": "price", "arguments": {"item": "hat"}}}
ASKS = {"role": "user", "content": "How much is the hat?"}
CALLS = {"role": "assistant", "content": "", "tool_calls": [CALL]}
CALLS_TWICE = CALLS | {"tool_calls": [CALL, CALL | {"id": "b"}]}
RESULT = {"role": "tool", "content": "5", "tool_call_id": "a"}
OTHER_RESULT = RESULT | {"tool_call_id": "b"}
SOUND = {"model": "m", "messages": [ASKS, CALLS, RESULT], "tools": [TOOL]}
LONG = {"role": "user", "content": "word " * 3000}


def rules(payload, reply=None, path=CHAT):
    if reply is not None:
        reply = endpoints.read_reply(path, json.dumps(reply).encode())
    return [each.rule for each in findings.of_exchange(Exchange(path, payload, reply))]


def said(content="", calls=(), thinking="", **end):
    made = [{"function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    message = {"role": "assistant", "content": content, "thinking": thinking, "tool_calls": made}
    counts = {"prompt_eval_count": 100, "eval_count": 30}
    return {"message": message, "done": True, "done_reason": "stop"} | counts | end


def with_parameters(parameters):
    return SOUND | {"tools": [TOOL | {"function": FUNCTION | {"parameters": parameters}}]}


def with_property(schema):
    return with_parameters({"type": "object", "properties": {"item": schema}})


def with_format(schema):
    return {"model": "m", "messages": [ASKS], "format": {"properties": {"value": schema}}}


@pytest.mark.parametrize(
    ("change", "rule"),
    [
        ({"temperature": 0}, "ignored-field"),
        ({"tool_choice": "required"}, "ignored-field"),
        ({"system": "Be brief."}, "ignored-field"),
        ({"options": {"max_tokens": 5}}, "ignored-option"),
        ({"options": {"Temperature": 0}}, "ignored-option"),
        ({"options": {"stop": "END"}}, "option-type"),
        ({"options": {"temperature": "0"}}, "option-type"),
        ({"options": {"num_ctx": 0}}, "empty-window"),
        ({"format": "json"}, "format-beside-tools"),
        ({"format": PARAMETERS}, "format-beside-tools"),
        ({"tools": [FUNCTION]}, "tool-without-wrapper"),
        ({"tools": [{"type": "function", **FUNCTION}]}, "tool-without-wrapper"),
        ({"tools": [{"function": {"name": "f"}, "parameters": PARAMETERS}]}, "misplaced-schema"),
        ({"tools": [{"function": {"name": "f", "input_schema": PARAMETERS}}]}, "misplaced-schema"),
        ({"tools": [], "format": "yaml"}, "refused-format"),
        ({"messages": [LONG], "options": {"num_ctx": 2048}}, "lost-prompt"),
    ],
)
def test_a_mistake_in_a_field(change, rule):
    assert rules(SOUND | change) == [rule]


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"tool_choice": "auto", "n": 1, "user": "u1", "parallel_tool_calls": True},
        {"format": None, "functions": [], "options": {"mirostat": None, "num_ctx": 4096.0}},
        {"format": ""},
        {"Stream": False},
        {"format": {"properties": {"name": {"enum": ["price"]}}}},
        {"messages": [{"Role": "User", "Content": "Hi"}]},
        {"messages": [ASKS, CALLS | {"content": None}, RESULT | {"name": "price"}]},
        {"messages": [ASKS, ASKS | {"created_at": "today"}]},
        {"messages": [ASKS, CALLS_TWICE, RESULT, OTHER_RESULT]},
        {"messages": [ASKS, CALLS, RESULT, CALLS, RESULT]},
        {"messages": [ASKS, CALLS, RESULT | {"content": ""}]},
        {"messages": []},
    ],
)
def test_a_sound_request_has_none(change):
    assert rules(SOUND | change) == []


@pytest.mark.parametrize(
    ("messages", "rule"),
    [
        ([RESULT], "result-without-call"),
        ([ASKS, RESULT], "result-without-call"),
        ([ASKS, {"role": "assistant", "content": ""}, RESULT], "result-without-call"),
        ([ASKS, CALLS, RESULT, RESULT], "result-without-call"),
        ([ASKS, {"role": "assistant", "toolCalls": [CALL]}, RESULT], "misnamed-calls"),
        (
            [ASKS, {"role": "assistant", "function_call": CALL["function"]}, RESULT],
            "misnamed-calls",
        ),
        ([ASKS, CALLS, {"role": "tool", "output": "5"}], "misnamed-content"),
        ([ASKS, CALLS, RESULT | {"role": "function"}], "unknown-role"),
        ([ASKS, CALLS, RESULT | {"content": {"price": 5}}], "content-not-text"),
        ([ASKS, CALLS, RESULT | {"content": 5}], "content-not-text"),
        ([ASKS, CALLS, RESULT | {"content": "5<|im_end|>"}], "control-token"),
        ([ASKS, CALLS, ASKS], "call-without-result"),
        ([ASKS, CALLS_TWICE, RESULT], "call-without-result"),
        ([ASKS, CALLS_TWICE, OTHER_RESULT, RESULT], "results-out-of-order"),
        ([ASKS, {"role": "assistant", "content": "Wait."}, CALLS, RESULT], "merged-calls"),
        ([ASKS, CALLS, CALLS, RESULT, RESULT], "merged-calls"),
    ],
)
def test_a_mistake_in_the_messages(messages, rule):
    assert rules(SOUND | {"messages": messages}) == [rule]


@pytest.mark.parametrize(
    ("call", "rule"),
    [
        ({"function": {"name": "price", "arguments": "{}"}}, "arguments-as-text"),
        ({"function": {"name": "price", "parameters": {"item": "hat"}}}, "misnamed-arguments"),
        ({"name": "price", "args": {"item": "hat"}}, "call-without-wrapper"),
    ],
)
def test_a_mistake_in_an_earlier_call(call, rule):
    assert rules(SOUND | {"messages": [ASKS, CALLS | {"tool_calls": [call]}, RESULT]}) == [rule]


@pytest.mark.parametrize(
    ("payload", "expected"),
    [
        (with_property({"$ref": "#/$defs/Item"}), ["dropped-structure"]),
        (with_property({"anyOf": [{"$ref": "#/$defs/Item"}]}), ["dropped-structure"]),
        (with_property({"oneOf": [{"type": "string"}]}), ["dropped-structure"]),
        (with_property({"type": "integer", "minimum": 0}), ["dropped-keyword"]),
        (with_property({"type": "boolean", "default": False}), ["dropped-keyword"]),
        (with_property({"type": "integer", "maximum": 9, "description": "Up to 9."}), []),
        (with_property({"type": "string", "default": None, "title": "Item"}), []),
        (with_property({"type": "array", "items": {"type": "integer", "minimum": 1}}), []),
        (with_property({"type": "string", "required": True}), ["refused-schema"]),
        (with_property({"description": {}}), ["refused-schema"]),
        (with_property(True), ["refused-schema"]),
        (with_property("string"), ["refused-schema"]),
        (with_parameters(PARAMETERS | {"type": ["object"]}), ["refused-schema"]),
        (with_parameters({"item": {"type": "string"}}), ["no-properties"]),
        (with_parameters({"type": "object", "properties": {}, "additionalProperties": False}), []),
        (with_format({"type": "string", "pattern": r"^\d+$"}), ["refused-format"]),
        (with_format({"type": "string", "pattern": "^(?=a)a$"}), ["refused-format"]),
        (with_format({"type": "string", "pattern": "a"}), ["refused-format"]),
        (with_format({"type": "string", "maxLength": 5000}), ["refused-format"]),
        (with_format({"type": "str"}), ["refused-format"]),
        (with_format({"description": "Anything."}), ["refused-format"]),
        (with_format({"$ref": "#/$defs/Item"}), ["refused-format"]),
        (with_format({"type": "number", "maximum": 1}), ["unenforced-format"]),
        (with_format({"type": "integer", "maximum": 1}), []),
        (with_format({"type": "string", "pattern": "^[0-9]+$"}), []),
    ],
)
def test_schemas(payload, expected):
    assert rules(payload) == expected


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (said("It costs 5 (five) rupees."), []),
        (said('The reply was {"price": 5}.'), []),
        (said(calls=[("price", {"item": "hat"})]), []),
        (said(eval_count=1), []),
        (said(), ["swallowed-call"]),
        (said('{"name": "price", "arguments": {"item": "hat"}}'), ["call-as-text"]),
        (said('```json\n{"name": "price", "parameters": {"item": "hat"}}\n```'), ["call-as-text"]),
        (said('<tool_call>{"name": "price", "arguments": {"it'), ["call-as-text"]),
        (said(done_reason="length"), ["cut-off"]),
        (said("la la", done=False), ["not-done"]),
        ({"error": "the runner stopped"}, ["late-error"]),
        (said(calls=[("cost", {})]), ["unknown-tool"]),
        (said(calls=[("price", {})]), ["invalid-arguments"]),
        (said(calls=[("price", {"item": 5})]), ["invalid-arguments"]),
        (
            said(calls=[("price", {"item": "a", "id": 2**53})]),
            ["invalid-arguments", "rounded-number"],
        ),
        (said("5", prompt_eval_count=4096), ["lost-prompt"]),
    ],
)
def test_replies(reply, expected):
    assert rules(SOUND, reply) == expected


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (said(), ["swallowed-call"]),
        (said('{"name": "price", "arguments": {}}'), ["call-as-text"]),
        (said('{"name": "Ada", "age": 36}'), []),
        (said(calls=[("price", {})]), []),
    ],
)
def test_a_response_on_its_own(reply, expected):
    assert rules({}, reply) == expected


def test_one_mistake_does_not_hide_another():
    assert rules(SOUND | {"tools": [FUNCTION], "format": "json"}) == [
        "format-beside-tools",
        "tool-without-wrapper",
    ]


def test_a_call_that_the_server_renamed():
    written = '<tool_call>{"name": "price_v2", "arguments": {"item": "hat"}}</tool_call>'
    reply = said(calls=[("price", {"item": "hat"})], logprobs=[{"token": written}], eval_count=2)
    assert rules(SOUND, reply) == ["misread-call"]


@pytest.mark.parametrize(
    ("change", "reply", "expected"),
    [
        ({"messages": [LONG, ASKS]}, said("5"), ["lost-prompt"]),
        ({"messages": [LONG]}, said("5", prompt_eval_count=3030), []),
        ({"options": {"num_ctx": 110}}, said("5"), ["shifted-window"]),
        ({"options": {"num_predict": 30}}, said("Once upon", done_reason="length"), []),
        ({}, said(thinking="Hm", done_reason="length"), ["cut-off"]),
        ({"format": "json"}, said("Five."), ["ignored-format"]),
        ({"format": "json"}, said('{"id": 1234567890123456}'), ["cut-number"]),
        ({"format": "json"}, said('{"id": ":1234567890123456,"}'), []),
    ],
)
def test_replies_with_no_tools(change, reply, expected):
    assert rules({"model": "m", "messages": [ASKS]} | change, reply) == expected


AS_TEXT = CALLS | {"tool_calls": [CALL | {"function": {"name": "price", "arguments": "{}"}}]}
JSON_OBJECT = {"type": "json_object"}


@pytest.mark.parametrize(
    ("path", "payload", "expected"),
    [
        (COMPLETIONS, {"messages": [ASKS, AS_TEXT, RESULT], "tools": [TOOL]}, []),
        (COMPLETIONS, {"messages": [ASKS, CALLS, RESULT]}, ["arguments-not-text"]),
        (COMPLETIONS, {"messages": [ASKS, RESULT]}, ["result-without-call"]),
        (
            COMPLETIONS,
            {"messages": [ASKS, {"role": "assistant", "toolCalls": [CALL]}, RESULT]},
            ["misnamed-calls"],
        ),
        (COMPLETIONS, {"messages": [ASKS], "tools": [FUNCTION]}, ["tool-without-wrapper"]),
        (
            COMPLETIONS,
            {"messages": [ASKS], "tools": [TOOL], "response_format": JSON_OBJECT},
            ["format-beside-tools"],
        ),
        (COMPLETIONS, {"messages": [ASKS], "options": {"num_ctx": 9}}, ["ignored-field"]),
        ("/v1/responses", {"input": "Hi", "tools": [{"type": "function", **FUNCTION}]}, []),
        ("/v1/responses", {"input": "Hi", "tools": [TOOL]}, ["tool-with-wrapper"]),
        ("/v1/responses", {"input": "Hi", "text": {"format": JSON_OBJECT}}, ["ignored-field"]),
        ("/v1/responses", {"input": "Hi", "truncation": "disabled"}, ["ignored-field"]),
        ("/v1/messages", {"messages": [ASKS], "tools": [FUNCTION]}, ["misplaced-schema"]),
        ("/api/generate", {"prompt": "Hi", "tools": [TOOL]}, ["ignored-field"]),
        ("/api/embed", {"input": ["Hi"]}, []),
    ],
)
def test_other_endpoints(path, payload, expected):
    assert rules({"model": "m"} | payload, path=path) == expected


def test_a_mistake_in_every_message_is_one_finding():
    assert rules(SOUND | {"messages": [ASKS, RESULT] * 500}) == ["result-without-call"]


def test_a_name_stays_text_on_one_line():
    (finding,) = findings.of_exchange(Exchange(CHAT, SOUND | {"\x1b[2J\nx": 1}))
    assert finding.text.isprintable()


@pytest.mark.parametrize("name", examples.RECORDINGS)
def test_our_own_recordings_have_none(name):
    steps = load(examples.FIXTURES / name).steps
    assert [each for step in steps for each in findings.of_exchange(step.exchange())] == []


KEYS = "type properties required function name arguments role content tool_calls anyOf enum $ref"
WORDS = st.sampled_from([*KEYS.split(), "tool", "assistant", "pattern", "format", "num_ctx", ""])
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=4),
    max_leaves=12,
)


def damaged(value, data):
    """Return a copy with one part, at any depth, replaced by any JSON."""
    if not isinstance(value, dict | list) or not value or data.draw(st.integers(0, 5)) == 0:
        return data.draw(JSON)
    copy = value.copy()
    key = data.draw(st.sampled_from(list(value if isinstance(value, dict) else range(len(value)))))
    copy[key] = damaged(value[key], data)
    return copy


@settings(max_examples=400, derandomize=True, deadline=None)
@given(st.data(), st.sampled_from([CHAT, COMPLETIONS, "/v1/responses", "/v1/messages"]))
def test_any_json_gives_findings_and_no_crash(data, path):
    payload = SOUND | {"format": PARAMETERS, "options": {"num_ctx": 5}, "input": [ASKS]}
    field = data.draw(st.sampled_from(["messages", "messages", "tools", "tools", *payload]))
    payload[field] = damaged(payload[field], data)
    replies = [said(calls=[("price", {"item": "hat"})]), said('{"name": "price"}')]
    reply = data.draw(st.sampled_from([None, *replies]))
    if reply and data.draw(st.booleans()):
        reply = damaged(reply, data)
    assert all(isinstance(rule, str) for rule in rules(payload, reply, path))
