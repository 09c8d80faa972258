import pytest

from ollama_agent import ContextOverflow, IncompleteReply, OllamaError
from ollama_agent.events import Retry
from tests.support.fake import DROP, Overflow, Raw, Say, call, capture, error, text_line
from tests.support.helpers import plus

pytestmark = pytest.mark.usefixtures("engine")

OVERFLOW = Overflow()


@pytest.mark.parametrize(
    "trouble", [capture("queue_full"), error(429, "slow"), Raw([b"<html>"], 502), DROP]
)
def test_passing_trouble_is_retried_without_rerunning_a_tool(
    server, make, run, no_backoff, trouble
):
    server.script(call("plus", x=1, y=1), trouble, trouble, "2")
    result = run(make(plus, max_steps=2))
    assert (result.text, len(result.calls)) == ("2", 1)
    assert server.bodies[1] == server.bodies[2] == server.bodies[3]
    assert sum(isinstance(event, Retry) for event in run.events) == 2 * run.streams


def test_retries_back_off_and_end(server, make, monkeypatch):
    pauses = []
    monkeypatch.setattr("ollama_agent._util.effects.time.sleep", pauses.append)
    server.script(
        error(503, "busy"),
        error(503, "busy"),
        error(503, "busy", retry_after="7"),
        error(503, "busy"),
    )
    with pytest.raises(OllamaError, match="503"):
        make().run("go")
    assert pauses == [0.25, 0.5, 7]


@pytest.mark.parametrize(
    ("reply", "kind", "partial"),
    [
        (capture("option_type"), OllamaError, ""),
        (capture("model_404"), OllamaError, ""),
        (capture("midstream_error"), OllamaError, "Once upon"),
        (Raw([text_line("Half")]), IncompleteReply, "Half"),
        (Say("Half", end={"done_reason": "length"}), IncompleteReply, "Half"),
    ],
)
def test_lasting_trouble_raises_at_once_with_the_partial_text(
    server, make, run, reply, kind, partial
):
    server.script(reply, "never asked for")
    with pytest.raises(kind) as caught:
        run(make(plus))
    assert (caught.value.result.text, len(server.requests)) == (partial, 1)


def test_streamed_text_is_not_repeated(server, make):
    server.script(Raw([text_line("Half")], drop=True), "never asked for")
    with pytest.raises(OllamaError, match="broke off") as caught:
        make().stream("go").finish()
    assert (caught.value.result.text, len(server.requests)) == ("Half", 1)


def test_an_endless_reply_is_refused(server, make, run, monkeypatch):
    monkeypatch.setattr("ollama_agent._util.jsonio.MAX_BYTES", 10_000)
    server.script(Raw([text_line("a" * 1000)] * 50))
    with pytest.raises(OllamaError, match="passed the limit"):
        run(make())


def test_the_window_grows_and_the_agent_keeps_it(server, make, run):
    server.script(OVERFLOW, "word", "again")
    agent = make()
    assert (run(agent).text, run(agent).text) == ("word", "again")
    assert server.windows == [None, 8192, 8192]


def test_growth_skips_sizes_that_cannot_fit(server, make):
    server.script(Overflow(9000), "word")
    make().run("filler " * 8000)
    assert server.windows == [None, 16384]


@pytest.mark.parametrize(
    ("settings", "tried", "said"),
    [
        ({}, [None, 8192, 16384], "This model holds 16384"),
        ({"max_context": 6000}, [None, 6000], "raise `max_context`"),
        ({"options": {"num_ctx": 512}}, [512], "`num_ctx` is set to 512"),
    ],
)
def test_overflow_raises_when_the_window_cannot_grow(server, make, run, settings, tried, said):
    server.respond = lambda request: OVERFLOW
    with pytest.raises(ContextOverflow, match=said):
        run(make(**settings))
    assert server.windows == tried


def test_a_reply_that_fills_the_window_gets_a_larger_one_once(server, make, run):
    def fill(request):
        window = request.get("options", {}).get("num_ctx", 4096)
        return Say("on and on", end={"done_reason": "length", "eval_count": window - 20})

    server.respond = fill
    with pytest.raises(IncompleteReply):
        run(make())
    assert server.windows == [None, 8192]


def test_a_full_window_of_the_callers_own_size_is_both_errors(server, make):
    server.script(capture("fill_shift_false"))
    with pytest.raises(IncompleteReply, match="`num_ctx` is set to 256") as caught:
        make(options={"num_ctx": 256}).run("go")
    assert isinstance(caught.value, ContextOverflow)


def test_old_turns_are_dropped_whole_and_visibly(server, make, run):
    server.script(call("plus", x=1, y=1), "2", "b!", OVERFLOW, "c!")
    agent, history = make(plus, system="S", options={"num_ctx": 512}, drop_old_turns=True), None
    for prompt in "abc":
        history = run(agent, prompt, history=history).messages
    assert [message["content"] for message in history] == ["S", "b", "b!", "c", "c!"]
    assert not run.streams or Retry("The window is full: dropped 1 old turn.") in run.events
    server.respond = lambda request: OVERFLOW
    with pytest.raises(ContextOverflow):
        run(agent, "d", history=history)
    assert [message["content"] for message in server.requests[-1]["messages"]] == ["S", "d"]


def test_a_model_that_was_absent_is_asked_about_again(server, make):
    agent, shown, server.shown = make(plus), server.shown, {"error": "model 'm' not found"}
    server.script(OVERFLOW, capture("model_404"), "ok")
    with pytest.raises(OllamaError):
        agent.run("go")
    server.shown = shown
    agent.run("go")
    assert (agent.model_info.trained_length, server.windows[-1]) == (16384, None)
