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
)

_OVERFLOW = re.compile(
    r"(exceed(s|ed)|longer than) (the )?(available |model's )?(max(imum)? )?context"
    r"|exceed_context_size|prompt (is )?too long"
)
_PROMPT_SIZE = re.compile(r'(?:n_prompt_tokens": ?|(?:input length|request) \()(\d{1,9})')
_WINDOW_SIZE = re.compile(r'(?:n_ctx": ?|context (?:length|size) \()(\d{1,9})')
# Ollama's parsers report a bad call in their own words, or in those of Go's JSON and XML readers.
_PARSER = re.compile(
    r"tool[ _]call|function (call|name)|Glimmer|Laguna|arg_key|'call:' prefix"
    r"|failed to parse (JSON|XML|arguments|value|input)|does not match the expected [\w-]+ format"
    r"|invalid (argument(: | format)|object entry|character ')|empty argument name"
    r"|^invalid format$|repair failed|required argument .* is missing"
    r"|tool .{1,200} (not found|is not declared)"
    r"|unexpected end of JSON|json: cannot unmarshal|XML syntax error|expected element type",
    re.I,
)
_CUT_CALL = re.compile(r"invalid tool call arguments .*unexpected end of JSON")
_BUSY = (429, 502, 503)
_ADVICE_BY_MESSAGE = {
    r"does not support tools": "Choose a model that does, such as qwen2.5:7b or llama3.2.",
    r"does not support thinking": "Leave out `think`, or choose a thinking model.",
    r"must be of type": "Correct that value in `options`.",
    r"cloud is disabled": "Choose a local model.",
    r"runner|running the model": "The model's runner failed: see the server's log.",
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


def refusal(status: int, message: str, model: str) -> AgentError:
    # From 0.30, Ollama relays llama-server's JSON error as a string.
    relayed = re.match(r'\{"error": ?\{.*?"message": ?"((?:[^"\\]|\\.)*)"', message)
    cause = one_line(relayed[1] if relayed else message).rstrip(".") or "no reason given"
    what = "Ollama's reply failed" if status == 200 else f"Ollama answered {status}"
    # A parser's error quotes the model, whose words must not be taken for the server's.
    said = re.split(r"raw=|output:", message[:2000], maxsplit=1)[0]

    if _OVERFLOW.search(said):
        return _overflow(said)
    if status in (200, 500) and _PARSER.search(said) and not re.search("runner|templat", said):
        kind = CallCutOff if _CUT_CALL.search(said) else MalformedCall
        return kind(f"{what}: {cause}. It could not read the model's call: ask again.", status)
    if re.search(r"model .*not found", said):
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
    return OllamaError(f"{what}: {cause}. {advice}", status, transient=is_busy)


def _overflow(message: str) -> ContextOverflow:
    prompt, window = (
        int(found[1]) if (found := size.search(message)) else None
        for size in (_PROMPT_SIZE, _WINDOW_SIZE)
    )
    sizes = f": {prompt} tokens do not fit in {window}" if prompt and window else ""
    return ContextOverflow(f"The prompt exceeds the context window{sizes}.", prompt, window)
