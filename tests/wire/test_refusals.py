"""Errors as Ollama's source words them, with the blanks filled in."""

import json

import pytest

from ollama_agent.errors import ContextOverflow, MalformedCall, OllamaError, RunnerCrashed
from ollama_agent.wire.refusals import refusal


def relayed(message):
    return json.dumps({"error": {"code": 500, "message": message, "type": "server_error"}})


SLIPS = [
    "error parsing tool call: raw='the runner: prompt too long', err=invalid character 't'",
    "500 Internal Server Error: error parsing tool call: raw='x', err=invalid character 'x'",
    'llama-server returned invalid tool call arguments for "template": invalid character',
    "llama-server chat error: map[code:500 message:Failed to parse input at pos 9: x type:error]",
    relayed("Failed to parse input at pos 0: <tool_call>"),
    "failed to parse JSON: unexpected end of JSON input",
    "failed to parse XML: XML syntax error on line 1: unexpected EOF",
    'failed to parse function call "runner(exceeds the context)": invalid function call format',
    "failed to parse Laguna JSON tool call arguments: json: cannot unmarshal string",
    "empty Laguna tool call name",
    "empty function name",
    "incomplete GLM tool call: empty argument name",
    "mismatched arg_key and arg_value counts: 2 keys, 1 values",
    "tool 'get model' not found",
    'undeclared Glimmer function "render_template"',
    "parse Glimmer call to f: missing ATEM invoke wrapper",
    'Glimmer recipient "f" does not match ATEM invoke "g"',
    "invalid tool call: no opening parenthesis",
    "expected 'call:' prefix",
    "invalid format",
    "invalid character '}' looking for beginning of value",
    "json: cannot unmarshal array into Go value of type api.ToolCallFunction",
    "expected element type <function> but have <parameter>",
]
FAILURES = [
    "error unmarshalling llama-server response: unexpected end of JSON input",
    "error unmarshalling llm prediction response: invalid character 'x' after top-level value",
    "health unmarshal: invalid character '<' looking for beginning of value",
    'failed to marshal tool call arguments for "f": json: unsupported value: NaN',
    "llama-server process has terminated: unknown model architecture: 'laguna'",
    "error loading model: tensor 'output.weight' not found",
    "unable to load model: /models/glimmer",
    relayed("Jinja Exception: Tool call IDs should be alphanumeric strings with length 9!"),
    relayed("This model only supports single tool_calls at once!"),
    'template: :3:9: executing "" at <index $prop.Type 0>: error calling index',
    'invalid format: "yaml"; expected "json" or a valid JSON Schema object',
    "an error was encountered while running the model: unexpected EOF",
    "context deadline exceeded",
    "error reading llama-server response: bufio.Scanner: token too long",
    "unexpected EOF",
]


@pytest.mark.parametrize("status", [200, 500])
def test_a_parsers_error_is_the_models_slip(status):
    assert [
        each for each in SLIPS if not isinstance(refusal(status, each, "m"), MalformedCall)
    ] == []


@pytest.mark.parametrize("status", [200, 500])
def test_a_failure_of_the_server_is_not(status):
    assert {type(refusal(status, each, "m")) for each in FAILURES} == {OllamaError, RunnerCrashed}


def test_a_request_that_the_server_cannot_read_is_not_a_slip():
    assert type(refusal(400, "invalid character 'x' in literal", "m")) is OllamaError


@pytest.mark.parametrize(
    "message",
    [
        "the input length exceeds the context length",
        "the prompt is longer than the context length currently available to the model",
        "input length (9 tokens) exceeds the model's maximum context length (8 tokens)",
        "prompt too long; exceeded max context length by 12 tokens",
        relayed("Context size has been exceeded."),
    ],
)
def test_an_overflow_is_said_in_words(message):
    error = refusal(400, message, "m")
    assert isinstance(error, ContextOverflow)
    assert str(error).startswith("The prompt exceeds the context window")
