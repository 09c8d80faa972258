"""Turn the server's error into one of ours, with the next step."""

import re

from .._util.text import one_line
from ..errors import (
    AgentError,
    CallCutOff,
    ContextOverflow,
    LogprobsRefused,
    MalformedCall,
    ModelNotFound,
    OllamaError,
    RunnerCrashed,
)

_OVERFLOW = re.compile(
    r"(exceed(s|ed)|longer than) (the )?(available |model's )?(max(imum)? )?context"
    r"|prompt (is )?too long|Context size has been exceeded"
)
_PROMPT_SIZE = re.compile(r'(?:n_prompt_tokens": ?|(?:input length|request) \()(\d{1,9})')
_WINDOW_SIZE = re.compile(r'(?:n_ctx": ?|context (?:length|size) \()(\d{1,9})')
_RELAYED = re.compile(
    r'\{"error": ?\{.{0,200}?"message": ?"((?:[^"\\]|\\.)*)"'
    r"|llama-server chat error: map\[code:\d+ message:(.*) type:\w+\]$",
    re.S,
)
# Ollama relays a parser's error as it is. The server's own failures use some of the same words,
# but always after words of their own, so only the start of a message counts.
_PARSER_ERRORS = (
    r"error parsing tool call",  # gpt-oss
    r"llama-server returned invalid tool call arguments",
    r"Failed to parse input at pos|Invalid diff: |The model produced output that does not match",
    r"failed to parse (JSON|XML|Laguna|(function|tool) call|arguments|value)",
    r"incomplete GLM tool call|mismatched arg_key|required argument .* is missing",
    r"empty (\w+ )?(function|tool call|argument) name|no tool calls? found",
    r"tool ['\"].*['\"] (not found|is not declared)",
    r"(undeclared |parse )?Glimmer (function|call|recipient)",
    r"(missing|malformed|unterminated) ATEM ",
    r"invalid (format$|function call|tool call|argument(:| format)|object entry)",
    r"expected ('call:' prefix|'\{' in tool call)|repair failed",
    r"invalid character '|unexpected end of JSON input|json: cannot unmarshal",  # Go's readers
    r"XML syntax error|expected element type|xml: ",
)
_PARSER = re.compile(rf"(500 [\w ]+: )?({'|'.join(_PARSER_ERRORS)})")
_ENDS_EARLY = re.compile(r"unexpected end of JSON input$|unexpected EOF$|^incomplete GLM")
_EMPTY_XML = "EOF"
_LONGEST_READ = 2000
_BUSY = (429, 502, 503)
_ADVICE_BY_MESSAGE = {
    r"does not support tools": 'Choose a model that does, or give an agent calling="json".',
    r"does not support thinking": "Leave out `think`, or choose a thinking model.",
    r"must be of type": "Correct that value in `options`.",
    r"cloud is disabled": "Choose a local model.",
    r"runner|running the model|llama-server": "The model's runner failed: see the server's log.",
}
_ADVICE_BY_STATUS = {
    400: "Correct the request.",
    401: "Sign in with `ollama signin`, or pass the credentials in `headers`.",
    403: "The server refuses this Host, Origin or credential: check the host and headers.",
    404: "Check that the host is an Ollama server and that its path is right.",
    429: "Wait for the rate limit to pass.",
    499: "The request was cancelled while the model loaded: try again.",
    502: "A gateway could not reach Ollama: check that it is running.",
    503: "Try again later, or raise OLLAMA_MAX_QUEUE on the server.",
    504: "A gateway stopped waiting for Ollama: raise its read timeout.",
}


def refusal(status: int, message: str, model: str, has_parser: bool = False) -> AgentError:
    """Return our error for the server's. `has_parser` says that the model has a built-in parser."""
    # From 0.30, Ollama relays llama-server's error inside its own.
    relayed = _RELAYED.match(message)
    whole = (relayed[1] or relayed[2] or "") if relayed else message
    cause = one_line(whole).rstrip(".") or "no reason given"
    said = whole[:_LONGEST_READ]
    what = "Ollama's reply failed" if status == 200 else f"Ollama answered {status}"

    # A cut-off model file is a bare EOF too, but that comes before any output.
    is_empty_xml = said == _EMPTY_XML and (has_parser or status == 200)
    # First, since a parser's error quotes the model, whose words could pass for the server's.
    if status in (200, 500) and (_PARSER.match(said) or is_empty_xml):
        kind = CallCutOff if _ENDS_EARLY.search(whole) else MalformedCall
        return kind(f"{what}: {cause}. It could not read the model's call: ask again.", status)
    if _OVERFLOW.search(said):
        return _overflow(message[:_LONGEST_READ])
    if re.search(r"\bmodel (\S+ )?not found", said):
        advice = f"Download it with: ollama pull {one_line(model)}"
        return ModelNotFound(f"{what}: {cause}. {advice}", status)
    if "logprobs" in said:
        return LogprobsRefused(f"{what}: {cause}. Leave out `logprobs`.", status)

    advice = _ADVICE_BY_STATUS.get(status, "See the server's log.")
    if 300 <= status < 400:
        advice = "Redirects are not followed: give the final address as the host."
    advice = next(
        (fix for text, fix in _ADVICE_BY_MESSAGE.items() if re.search(text, said)), advice
    )
    is_busy = status in _BUSY or message.startswith("server busy")
    has_crashed = re.search(r"process has terminated|runner has unexpectedly stopped", said)
    return (RunnerCrashed if has_crashed else OllamaError)(
        f"{what}: {cause}. {advice}", status, is_busy
    )


def _overflow(message: str) -> ContextOverflow:
    prompt, window = (
        int(found[1]) if (found := size.search(message)) else None
        for size in (_PROMPT_SIZE, _WINDOW_SIZE)
    )
    sizes = f": {prompt} tokens do not fit in {window}" if prompt and window else ""
    return ContextOverflow(f"The prompt exceeds the context window{sizes}.", prompt, window)
