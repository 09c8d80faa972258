"""What differs between Ollama's versions, its chat paths, MLX and the cloud."""

import json

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ollama_agent import (
    Agent,
    ContextOverflow,
    DefinitionError,
    IncompleteReply,
    OllamaError,
    Tool,
    Usage,
)
from ollama_agent.loop import window as context
from ollama_agent.wire import messages as wire
from tests.support.fake import Overflow, Raw, Say, call, capture, error, line, text_line
from tests.support.helpers import plus

ADD = call("plus", x=1, y=2)
CUT_CALL = capture("jinja_cut_in_call")


def get_price(item: str) -> str:
    """Get a price."""
    return "799"


@pytest.fixture(params=["0.33-go", "0.33-jinja"])
def llama_server(request, server):
    server.act_as(request.param)


def test_sharing_a_model_with_another_client_reloads_nothing(server, make, run, engine):
    agent, other = make(plus), {"model": "m", "messages": [], "stream": False}
    server.script(*[ADD, "3", "Hi"] * 3)
    for _ in range(3):
        assert run(agent).text == "3"
        httpx.post(f"{server.url}/api/chat", json=other, trust_env=False)
    assert (server.loads, len(server.requests)) == (1, 9)


def test_a_reply_that_overran_the_window_is_no_answer(server, make, run, llama_server, tmp_path):
    server.window = 1024
    server.script(Say(calls=ADD.calls, end={"eval_count": 1010}), "right")
    result = run(make(plus), record=tmp_path)
    assert (result.text, result.calls, server.windows) == ("right", [], [None, 2048])
    assert run(make(plus), replay=tmp_path) == result

    server.script(Say("wrong", end={"eval_count": 300}))
    with pytest.raises(IncompleteReply, match=r"overran the context window.*set to 256"):
        run(make(options={"num_ctx": 256}))


def test_a_smaller_default_window_after_a_restart_is_noticed(server, make, llama_server):
    agent = make()
    server.script(*[Say(text, end={"eval_count": 1500}) for text in ("fits", "wrong", "right")])
    assert agent.run("go").text == "fits"
    server.window = 1024
    assert agent.run("go").text == "right"


@pytest.mark.parametrize("why", ["no /api/ps", "another model is loaded"])
def test_with_an_unknown_window_the_server_must_not_shift(server, make, run, llama_server, why):
    agent = Agent("evicted", host=server.url)
    server.shown["details"] = {"family": "qwen2"}
    server.refused = {"/api/ps"} if why == "no /api/ps" else set()
    server.script(*[Say(text, end={"eval_count": 1100}) for text in ("unsure", "sure", "again")])
    assert (run(agent).text, run(agent).text) == ("sure", "again")
    assert [request.get("shift") for request in server.requests] == [None, False, False]


def test_sizes_from_the_server_grow_the_window_in_one_step(server, make, run, llama_server):
    server.script(Overflow(9000), "ok", capture("go_overflow_truncate_false"))
    assert (run(make()).text, server.windows) == ("ok", [None, 16384])
    with pytest.raises(ContextOverflow, match="3364 tokens do not fit in 1024") as caught:
        run(make(options={"num_ctx": 1024}))
    assert "{" not in str(caught.value)


MLX = "input length (20000 tokens) exceeds the model's maximum context length (16384 tokens)"


@pytest.mark.parametrize(
    ("model", "shown", "message", "said"),
    [
        ("m", {"details": {"format": "safetensors"}}, MLX, "20000 tokens do not fit in 16384"),
        ("m:cloud", {}, "prompt too long; exceeded max context length by 9 tokens", "exceeds"),
    ],
)
def test_mlx_and_the_cloud_overflow_in_words_and_at_once(server, run, model, shown, message, said):
    server.act_as("0.33-go")
    server.shown |= shown
    server.script(error(400, message), Say("long", end={"eval_count": 5000}))
    agent = Agent(model, host=server.url, options={"num_ctx": 4096})
    with pytest.raises(ContextOverflow, match=f"{said}.*cannot grow"):
        run(agent)
    assert run(agent).text == "long"


@pytest.mark.parametrize(
    ("model", "shown", "is_probed"),
    [
        ("m:cloud", {}, False),
        ("m:120b-Cloud", {}, False),
        ("copy", {"remote_host": "https://ollama.com"}, False),
        ("word-cloud", {}, True),
        ("m:cloudy", {}, True),
    ],
)
def test_a_cloud_model_is_not_probed(server, run, model, shown, is_probed):
    server.shown |= shown
    server.script("ok")
    run(Agent(model, [plus], host=server.url))
    assert ("/api/chat" in server.lookups) == is_probed


def test_a_required_call_names_its_tool_first(server, make, run, engine):
    def constrained(request):
        if "format" not in request:
            return Say("3")
        keys = list(request["format"]["properties"])
        keys = sorted(keys) if engine == "0.33-jinja" else keys
        assert keys[0] == "name"
        return Say(json.dumps(dict(zip(keys, ["plus", {"x": 1, "y": 2}], strict=True))))

    server.respond = constrained
    assert run(make(plus), tool_choice="required").calls[0].output == 3


@pytest.mark.parametrize(
    ("path", "name", "choice"),
    [
        ("0.33-go", "go_call_logprobs_stream", None),
        ("0.33-jinja", "jinja_call_stream", None),
        ("0.33-jinja", "jinja_format_with_tools", "required"),
    ],
)
def test_captured_calls_run(server, make, run, path, name, choice):
    server.act_as(path)
    server.script(capture(name), "799.")
    (made,) = run(make(get_price), tool_choice=choice).calls
    assert (made.arguments, made.status, len(server.requests)) == ({"item": "shoes"}, "ok", 2)
    assert ("logprobs" in server.requests[0]) == (path == "0.33-go")


def test_a_jinja_path_that_was_not_recognised_is_asked_without_logprobs(server, make, run):
    server.act_as("0.33-jinja")
    del server.shown["template"]
    server.script(ADD, "3")
    assert run(make(plus)).text == "3"
    assert ["logprobs" in request for request in server.requests] == [True, False, False]


@pytest.mark.parametrize("name", ["jinja_cut_in_call", "go_cut_in_call"])
def test_a_call_that_num_predict_cut_off_ends_the_run(server, make, run, llama_server, name):
    server.script(capture(name), "never asked for")
    with pytest.raises(IncompleteReply, match=r"cut off.*`num_predict`"):
        run(make(get_price, options={"num_predict": 22}))
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("prompt", "windows"), [("word " * 2500, [None, 8192]), ("Short.", [None, None, 8192])]
)
def test_a_call_that_a_full_window_cut_off_gets_a_larger_one(server, make, run, prompt, windows):
    server.act_as("0.33-jinja")
    server.respond = lambda request: Say("ok") if "options" in request else CUT_CALL
    assert (run(make(plus), prompt).text, server.windows) == ("ok", windows)


def test_a_full_window_that_cannot_grow_is_both_errors(server, make, run, llama_server):
    for name in ("jinja_cut_in_call", "go_fill_shift_false"):
        server.script(capture(name))
        with pytest.raises(IncompleteReply, match="`num_ctx` is set to 256") as caught:
            run(make(plus, options={"num_ctx": 256}))
        assert isinstance(caught.value, ContextOverflow)


BAD_JSON = "error parsing tool call: raw='{\"x\": 1', err=unexpected end of JSON input"


@pytest.mark.parametrize(
    "slip",
    [
        error(500, BAD_JSON),
        CUT_CALL,
        capture("parse_builtin_bad"),
        capture("parse_builtin_bad_stream"),
        Raw([line({"error": "XML syntax error on line 3: element <a> closed by </b>"})]),
        Raw([text_line("Let me add."), line({"error": "failed to parse JSON: invalid character"})]),
        Raw([line(ADD.chunks({"model": "m"})[0]), line({"error": "EOF"})]),
    ],
)
def test_a_parser_error_is_asked_for_again_under_the_grammar(server, make, run, slip):
    server.script(slip, ADD, "3")
    result = run(make(plus, options={"num_predict": 2000}))
    assert (result.text, len(result.calls), server.loads) == ("3", 1, 1)
    assert ["format" in request for request in server.requests] == [False, True, True]


@pytest.mark.parametrize("slip", [error(500, BAD_JSON), CUT_CALL, capture("parse_builtin_bad")])
def test_parser_errors_are_bounded(server, make, run, slip):
    server.respond = lambda request: slip
    with pytest.raises(IncompleteReply, match="could not be read"):
        run(make(plus))
    assert len(server.requests) <= 4


def test_a_bare_eof_is_a_slip_only_where_a_parser_can_have_said_it(server, make, run):
    server.script(error(500, "EOF"), error(500, "EOF"), "ok")
    with pytest.raises(OllamaError, match="EOF"):
        run(make(plus))
    server.shown["modelfile"] += "\nPARSER qwen3-coder"
    assert run(make(plus)).text == "ok"


def test_what_ollama_would_skip_is_refused(server, make, run):
    misplaced = {"type": "function", "function": {"name": "f"}, "parameters": {"type": "object"}}
    with pytest.raises(DefinitionError, match="`parameters` beside `function`"):
        Tool.from_schema(misplaced, print)
    with pytest.raises(DefinitionError, match="ipython"):
        run(make(), history=[{"role": "ipython", "content": "3"}])
    assert server.requests == []


def test_an_old_server_cannot_cut_silently(server, make, run):
    def cutting(request):
        window = request["options"]["num_ctx"]
        sizes = [len(message["content"]) // 4 for message in request["messages"]]
        while sum(sizes) > window and len(sizes) > 1:
            del sizes[0]
        is_whole = len(sizes) == len(request["messages"]) and sum(sizes) <= window
        return Say(
            "right" if is_whole else "wrong", end={"prompt_eval_count": min(window, sum(sizes))}
        )

    server.version, server.respond = "0.9.6", cutting
    history = [{"role": "user", "content": "x" * 20_000}, {"role": "assistant", "content": "ok"}]
    assert run(make(plus), "Short.").text == "right"
    assert run(make(plus), "Which word?", history=history).text == "right"
    assert run(make(plus), "a b " * 5000).text == "right"
    with pytest.raises(ContextOverflow):
        run(make(plus), "x" * 80_000)
    assert "/api/chat" not in server.lookups
    assert not any("logprobs" in request for request in server.requests)


@given(st.lists(st.tuples(st.integers(1, 3000), st.integers(1, 8)), min_size=1, max_size=8))
def test_every_silent_cut_is_suspected(messages):
    payload = {
        "messages": [
            {"role": "user", "content": "x" * (tokens * width)} for tokens, width in messages
        ]
    }
    earlier = None
    for window in (2048, 4096, 8192):
        kept = [tokens + 5 for tokens, _ in messages]
        while sum(kept) + 300 > window and len(kept) > 1:
            del kept[0]
        count = min(sum(kept) + 300, window)
        suspected = context.may_be_cut(payload, Usage(1, count, 1), window, earlier)
        assert suspected or (len(kept) == len(messages) and count < window)
        earlier = earlier or (count if count < window else None)


def test_an_old_servers_window_grows_no_further_than_it_must(server, make):
    # The counts are those of Ollama 0.9.6 for this conversation.
    server.version, server.shown["parameters"] = "0.9.6", "num_ctx 256"
    server.script(*(Say("word", end={"prompt_eval_count": count}) for count in (35, 304)))
    said = ["The code word is PELICAN.", "The quick brown fox jumps over the lazy dog. " * 24]
    history = [each for text in said for each in (wire.user(text), wire.assistant("Noted."))]
    make().run("What is the code word?", history=history)
    assert server.windows == [256, 1024]


def test_a_window_that_did_not_load_is_not_kept(server, make, run):
    agent = make(plus)
    server.script(Overflow(), error(500, "model requires more system memory"), "Hello")
    with pytest.raises(OllamaError, match="memory"):
        run(agent)
    assert (run(agent).text, server.windows) == ("Hello", [None, 8192, None])


def test_a_request_whose_runner_died_is_sent_again_once(server, make, run, no_backoff):
    died = error(500, "llama runner process has terminated: signal: killed")
    server.script(died, "Hello", died, died)
    assert run(make(plus)).text == "Hello"
    with pytest.raises(OllamaError, match="terminated"):
        run(make(plus))
    assert len(server.requests) == 4


def test_images_for_a_model_without_vision_are_refused(server, make, run):
    server.shown["capabilities"].remove("vision")
    with pytest.raises(DefinitionError, match="vision"):
        run(make(), images=[b"png"])
    assert server.requests == []


@pytest.mark.parametrize(
    ("flag", "sent"), [("--think=low", "low"), ("--think=false", False), ("--think", True)]
)
def test_thinking_may_have_a_level(server, cli, flag, sent):
    server.script("Hello")
    assert cli("run", flag, "go", "--host", server.url).exit_code == 0
    assert server.requests[0]["think"] == sent
