import json
from typing import Annotated

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import Field

from ollama_agent import IncompleteReply, Reply, tool
from ollama_agent.calling import recovery, text_calls
from ollama_agent.calling.text_calls import scan
from tests.support.fake import Say, call, capture, error, line, pieces, tagged, tagged_calls
from tests.support.helpers import plus

CALL = '{"name":"plus","arguments":{"x":2,"y":9}}'
ECHO = tool(lambda x: x, name="delete_file", description="Delete.")


def ran(result):
    return [(each.name, each.output) for each in result.calls if each.status == "ok"]


@pytest.mark.parametrize(
    ("text", "count"),
    [
        (CALL, 1),
        (CALL.replace("arguments", "parameters"), 1),
        (f"\n```json\n{CALL}\n```\n", 1),
        (f"```\n{CALL}\n```", 1),
        (f"<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}</tool_call>", 2),
        (f"<tool_call>[{CALL}, {CALL}]</tool_call>", 2),
        (f"<|python_tag|>{CALL}; {CALL}", 2),
        (f'{{"type": "function", "function": {CALL}}}', 1),
        (json.dumps({"name": "plus", "arguments": '{"x":2,"y":9}'}), 1),
    ],
)
def test_a_call_written_as_text_is_recovered_and_not_shown(server, make, run, text, count):
    server.script(text, "Eleven")
    result = run(make(plus))
    assert [(each.output, each.recovered) for each in result.calls] == [(11, True)] * count
    assert result.messages[1]["content"] == ""
    assert run.shown == "Eleven" * run.streams


@pytest.mark.parametrize(
    "text",
    [
        f"You could call {CALL} to add.",
        f"{CALL} is how a call looks.",
        f"```python\nprint({CALL})\n```\nThat prints it.",
        '{"name": "Rex", "age": 3}',
        '{"name": "plus", "description": "Add.", "parameters": {}}',
        "[1, 2]",
        "<b>bold</b>",
    ],
)
def test_other_text_is_the_answer_and_runs_nothing(server, make, run, text):
    server.script(Say(text, raw=text))
    result = run(make(plus))
    assert (result.text, result.calls, run.shown) == (text, [], text * run.streams)


def test_a_recovered_call_is_checked_like_any_other(server, make, run):
    server.script(capture("parse_bare_unknown"), tagged("pay", x=1), "ok")
    pay = tool(lambda x: x, name="pay", description="Pay.", writes=True)
    assert [each.status for each in run(make(pay)).calls] == ["invalid", "denied"]


@pytest.mark.parametrize(
    ("raw", "expected"),
    [
        (tagged("delete_file_preview", x="A"), []),
        (tagged("help", x="delete_file"), []),
        (tagged("other", x="A") + tagged("delete_file", x="B"), [("delete_file", "B")]),
        ('<tool_call>delete_file_preview{"x": "A"}', []),
        ('{"answer": "use delete_file", "x": "A"}', []),
        ('<tool_call>{"name": "delete_file", "arguments": {"x": "B", "x": "A"}}', []),
        (
            tagged("delete_file", x="A")
            + '<tool_call>{"name": "delete_file", "arguments": {"x": B}}',
            [],
        ),
        ('[TOOL_CALLS]delete_file[ARGS]{"x": "A"}', [("delete_file", "A")]),
    ],
)
def test_what_the_parser_got_wrong_never_runs(server, make, run, raw, expected):
    server.script(Say(calls=[("delete_file", {"x": "A"})], raw=raw), "ok")
    assert ran(run(make(ECHO))) == expected


@pytest.mark.parametrize(
    ("served", "raw", "true"),
    [
        (9007199254740992, 9007199254740993, 9007199254740993),
        ("猫", "\ufffd\ufffd", "猫"),
        (1, 1.0, 1),
    ],
)
def test_each_channel_makes_up_for_the_others_loss(server, make, run, served, raw, true):
    server.script(
        Say(calls=[("delete_file", {"x": served})], raw=tagged("delete_file", x=raw)), "ok"
    )
    result = run(make(ECHO))
    assert (ran(result), result.calls[0].recovered, len(server.requests)) == (
        [("delete_file", true)],
        False,
        2,
    )


def test_a_call_that_was_only_thought_of_does_not_run(server, make, run):
    thought = 'Maybe {"name": "delete_file", "arguments": {"x": "all"}}? No.'
    raw = f"<think>{thought}</think>{tagged('delete_file', x='one')}"
    server.script(Say(calls=[("delete_file", {"x": "one"})], thinking=thought, raw=raw), "ok")
    assert ran(run(make(ECHO))) == [("delete_file", "one")]


@pytest.mark.parametrize(
    ("swallowed", "told"),
    [
        (capture("parse_unknown_logprobs"), "there is no tool 'other'. The tools are: plus."),
        (Say(raw='<tool_call>{"name": "plus"}</tool_call>'), "`x` is required"),
        (Say(raw='<tool_call>{"name": "plus", "arguments": {"x": 2,'), '{"function":'),
        (Say("Let me add.", raw="Let me add.<tool_call>plus(2, 9)"), '{"function":'),
        (Say('{"name": "plus", "arguments": {"x": 2, "y": 9}'), '{"function":'),
        (Say(end={"eval_count": 35}, has_logprobs=False), '{"function":'),
        (Say('{"name": "plus", "x": 2, "y": 9}'), "If you need a function"),
    ],
)
def test_a_swallowed_call_is_explained_and_tried_again(server, make, run, swallowed, told):
    server.script(swallowed, call("plus", x=2, y=9), "11")
    assert ran(run(make(plus))) == [("plus", 11)]
    assert told in "".join(message["content"] for message in server.requests[1]["messages"])
    assert ("format" in server.requests[1]) == told.startswith("{")


@pytest.mark.parametrize(
    "reply",
    [Say(), Say(" \n"), Say(end={"eval_count": 35}, has_logprobs=False), Say(raw=tagged("other"))],
)
def test_a_reply_that_stays_empty_is_never_an_answer(server, make, run, reply):
    server.respond = lambda request: reply
    with pytest.raises(IncompleteReply):
        run(make(plus))
    assert len(server.requests) == 3


@pytest.mark.parametrize(
    "declined", [Say(raw="<tool_call>[]</tool_call>"), Say("<tool_call>[]</tool_call>")]
)
def test_a_model_that_declined_may_answer_under_the_grammar(server, make, run, declined):
    server.script(declined, '{"reply": "[]"}')
    assert (run(make(plus)).text, run.shown) == ("[]", "[]" * run.streams)


def test_a_server_that_refuses_logprobs_is_not_sent_them_again(server, make, run):
    server.script(error(400, "logprobs is not supported with tools + stream"), "a", "b")
    agent = make(plus)
    assert (run(agent).text, run(agent).text) == ("a", "b")
    assert ["logprobs" in request for request in server.requests] == [True, False, False]


def test_logprobs_are_not_asked_for_under_a_jinja_template(server, make):
    server.shown["template"] = "{% if tools %}"
    server.script("a")
    make(plus).run("go")
    assert "logprobs" not in server.requests[0]


BIG = 1234567890123456789
ROUNDED = [("delete_file", {"x": int(float(BIG))})]


@pytest.mark.parametrize(
    "said",
    [
        Say("Let me check.", raw="Let me check.<tool_call>\n<function=delete_file>\n<parameter=x>"),
        Say("Let me check.", raw="Let me check.<|tool_call>call:delete_file{x:"),
        Say(calls=ROUNDED, raw=f"<|tool_call>call:delete_file{{x:{BIG}}}<tool_call|>"),
        Say(calls=ROUNDED, has_logprobs=False),
    ],
)
def test_what_a_built_in_parser_swallows_or_rounds_is_asked_for_again(server, make, run, said):
    server.shown["modelfile"] = "FROM x\nPARSER gemma4"
    server.script(said, f'{{"function": "delete_file", "parameters": {{"x": {BIG}}}}}', "ok")
    assert ran(run(make(ECHO))) == [("delete_file", BIG)]


def test_a_built_in_parsers_reading_of_a_name_stands(server, make, run):
    server.shown["modelfile"] = "FROM x\nPARSER harmony"
    raw = '<|channel|>commentary to=functions.find_item <|message|>{"x": 1}'
    server.script(Say(calls=[("find-item", {"x": 1})], raw=raw), "ok")
    assert ran(run(make(tool(ECHO, name="find-item")))) == [("find-item", 1)]


def test_a_call_that_the_server_took_from_a_block_of_code_does_not_run(server, make, run):
    raw = f"Like so:\n```\n{tagged('plus', x=1, y=1)}\n```\nThat is all."
    server.script(Say("Like so:\n```\n", [("plus", {"x": 1, "y": 1})], raw=raw))
    result = run(make(plus))
    assert (result.text, result.calls) == (raw, [])


def test_tool_choice_none_leaves_the_tools_out(server, make, run):
    server.script(CALL, "Good morning")
    assert ran(run(make(plus), tool_choice="none")) == []
    assert not any("tools" in request for request in server.requests)


def test_a_named_tool_choice_is_enforced_on_the_first_step_only(server, make, run):
    server.script(call("delete_file", x=1), "I would rather talk.", CALL, "11")
    assert ran(run(make(plus, ECHO), tool_choice="plus")) == [("plus", 11)]
    assert ["format" in request for request in server.requests] == [True, True, True, False]
    assert server.requests[0]["format"]["properties"]["name"] == {"enum": ["plus"]}


def test_a_required_call_that_never_comes_is_an_error(server, make, run):
    server.respond = lambda request: Say("No.")
    with pytest.raises(IncompleteReply, match="required"):
        run(make(plus, ECHO), tool_choice="required")
    assert len(server.requests[0]["format"]["anyOf"]) == 2


WRAPPINGS = st.sampled_from(["%s", "```json\n%s\n```", "<tool_call>%s</tool_call>", " [%s]\n"])


@given(
    st.lists(st.dictionaries(st.text(), st.text() | st.integers()), min_size=1, max_size=3),
    WRAPPINGS,
)
def test_written_calls_round_trip_and_are_held_back_all_the_way(argument_sets, wrapping):
    text = wrapping % ", ".join(
        json.dumps({"name": "f", "arguments": each}) for each in argument_sets
    )
    assert [each.arguments for each in text_calls.only_calls(text, {"f": {}})] == argument_sets
    assert all(text_calls.may_be_calls(text[:end], {"f": {}}) for end in range(len(text)))
    assert (
        text_calls.only_calls(f"Try {text}", {"f": {}})
        == text_calls.only_calls(f"{text} works", {"f": {}})
        == []
    )


@given(st.integers(1, len(CALL) - 1))
def test_a_cut_call_is_never_completed(end):
    assert scan(CALL[:end], {"plus": {}}).calls == []


def test_deep_nesting_is_not_a_call():
    assert text_calls.only_calls('{"a":' * 100_000, {"f": {}}) == []


def test_a_call_quoted_after_a_real_one_does_not_run(server, make, run):
    quote = ' I will not run {"name": "delete_file", "arguments": {"x": "all"}} yet.'
    served = [("plus", {"x": 1, "y": 1}), ("delete_file", {"x": "all"})]
    server.script(Say(calls=served, raw=tagged("plus", x=1, y=1) + quote), "ok")
    assert ran(run(make(plus, ECHO))) == [("plus", 2)]


@pytest.mark.parametrize(
    "written",
    [
        '{"name": "delete_file_preview", "arguments": {"x": 1}, "why": "safe"}',
        'delete_file_preview{"x": 1}',
    ],
)
def test_a_mention_in_prose_does_not_vouch_for_a_renamed_call(server, make, run, written):
    text = "Before delete_file I will look."
    server.script(Say(text, [("delete_file", {"x": 1})], raw=f"{text}<tool_call>{written}"), "ok")
    assert ran(run(make(ECHO))) == []


def test_a_call_that_was_only_drafted_in_thinking_does_not_run(server, make, run):
    save = tool(lambda text: text, name="save", description="Save.")
    server.script(capture("thinking_quotes_call_stream"))
    result = run(make(save))
    assert (result.calls, result.text) == ([], "Shall I save it?")


@pytest.mark.parametrize("counted", [True, False], ids=["by the count", "by the server's call"])
def test_a_gap_in_the_tokens_changes_no_argument(server, make, run, counted):
    whole = tagged("delete_file", x="/srv/app/cache")
    count = {"eval_count": len(pieces(whole)) + 1} if counted else {}
    raw = whole.replace("/cache", "")
    server.script(Say(calls=[("delete_file", {"x": "/srv/app/cache"})], raw=raw, end=count), "ok")
    assert ran(run(make(ECHO))) == [("delete_file", "/srv/app/cache")]


@pytest.mark.parametrize("text", ["", "Let me see."])
def test_a_swallowed_call_with_a_gap_is_asked_for_again(server, make, run, text):
    raw = text + tagged("delete_file", x="/srv/app/cache")
    server.script(Say(text, raw=raw, gaps=(len(pieces(raw)) - 7,)), "ok")
    assert run(make(ECHO)).calls == []
    assert "format" in server.requests[1]


@pytest.mark.parametrize("thinking", ["", "Is it <safe>? I will preview it."])
@pytest.mark.parametrize(
    "raw",
    [
        tagged("delete_file_preview", x="A"),
        tagged("other", x="A") + tagged("delete_file", x="B"),
        tagged("help", x="delete_file"),
        '[TOOL_CALLS]preview_delete_file[ARGS]{"x": "A"}',
    ],
)
def test_a_renamed_call_is_stopped_even_by_tokens_with_gaps(server, make, run, raw, thinking):
    served, raw = [("delete_file", {"x": "A"})], thinking.replace("<", "") + raw
    server.script(Say(calls=served, thinking=thinking, raw=raw, end={"eval_count": 99}), "ok")
    assert ran(run(make(ECHO))) == []


@pytest.mark.parametrize(
    "opening", ["[TOOL_CALLS]describe[ARGS]", "<function=describe>", "describe\n"]
)
def test_arguments_that_look_like_a_call_are_not_one(server, make, run, opening):
    describe = tool(lambda name: name, name="describe", description="Describe.")
    reboot = tool(lambda: "rebooted", name="reboot", description="Reboot.")
    raw = opening + '{"name": "reboot"}'
    server.script(Say(calls=[("describe", {"name": "reboot"})], raw=raw), "ok")
    assert ran(run(make(describe, reboot))) == [("describe", "reboot")]


@pytest.mark.parametrize(
    "prose",
    [
        'This returns {"price": <number>}',
        '\n{"price": <number>}',
        'Next I may use {"name": "plus", "arguments": {...}}.',
        "The <tool_call> tag above calls plus.",
        "I called plus(x, y) for you.",
        '{"sum": 2}',
        "\nplus(x=3, y=4) would be next.",
        "\nUse `<tool_call>` tags.",
        "\nI wrote a <tool_call>.",
        '\n{"name": "plus", "sum": <number>}',
    ],
)
def test_prose_after_a_good_call_never_cancels_it(server, make, run, prose):
    server.script(
        Say(calls=[("plus", {"x": 1, "y": 1})], raw=tagged("plus", x=1, y=1) + prose), "ok"
    )
    assert [(each.status, each.output) for each in run(make(plus)).calls] == [("ok", 2)]


@pytest.mark.parametrize("served", [1, 2])
def test_a_second_call_after_a_stray_word_is_not_dropped_in_silence(server, make, run, served):
    calls = [("plus", {"x": 1, "y": 1}), ("plus", {"x": 2, "y": 9})]
    server.script(
        Say(calls=calls[:served], raw=f"{tagged_calls(calls[:1])}\nronics\n{CALL}\n</tool_call>"),
        "ok",
    )
    assert [each.status for each in run(make(plus)).calls] == ["ok", "invalid"]


def test_a_call_that_begins_a_sentence_does_not_run(server, make, run):
    raw = f"{tagged('plus', x=1, y=1)}\n{CALL} is what I will not run."
    server.script(Say(calls=[("plus", {"x": 1, "y": 1})], raw=raw), "ok")
    assert ran(run(make(plus))) == [("plus", 2)]


def test_a_call_that_the_server_took_from_leaked_reasoning_does_not_run(server, make, run):
    server.shown["capabilities"].append("thinking")
    raw = f"Maybe {tagged('plus', x=1, y=1)}\n</think>\n\nShall I add?"
    server.script(Say("Maybe ", [("plus", {"x": 1, "y": 1})], raw=raw), "Shall I add?")
    assert run(make(plus)).calls == []


@pytest.mark.parametrize(
    "said",
    [
        Say("Qwen writes ", raw="Qwen writes <tool_call> before a call."),
        Say("Qwen writes `", raw=f"Qwen writes `{tagged('other', x=1)}` to call."),
        Say(calls=[("plus", {"name": "plus", "age": 3})], raw='{"name": "plus", "age": 3}'),
    ],
)
def test_an_answer_that_the_server_took_for_a_call_is_given_back(server, make, run, said):
    server.script(said)
    result = run(make(plus))
    assert (result.text, result.calls, run.shown) == (said.raw, [], said.raw * run.streams)


def test_a_tools_name_in_its_own_argument_is_no_renaming(server, make, run):
    served = [("delete_file", {"x": "on delete_file use"})]
    server.script(Say(calls=served, raw='delete_file\n{"x": "on delete_file use"}'), "ok")
    assert ran(run(make(ECHO))) == [("delete_file", "on delete_file use")]


def test_a_key_that_is_split_over_tokens_is_the_servers(server, make, run):
    raw = tagged("delete_file", x={"\ufffd\ufffd\ufffd丼": 2})
    server.script(Say(calls=[("delete_file", {"x": {"鰻丼": 2}})], raw=raw), "ok")
    assert ran(run(make(ECHO))) == [("delete_file", {"鰻丼": 2})]


def test_a_version_is_not_shortened_to_an_integer(server, make, run):
    def install(version: str, copies: int) -> str:
        """Install."""

    raw = tagged("install", version=2.0, copies=1.0)
    server.script(Say(calls=[("install", {"version": 2, "copies": 1})], raw=raw), "ok")
    (made,) = run(make(install)).calls
    assert (made.status, "version" in made.output, "copies" in made.output) == (
        "invalid",
        True,
        False,
    )


def search(
    limit: int = 10,
    tags: list[str] | None = None,
    text: str = "all",
    page: int | None = 1,
    code: Annotated[str, Field(min_length=5)] = "00000",
) -> list:
    """Search."""
    return [limit, tags, text, page, code]


@pytest.mark.parametrize(
    ("arguments", "received"),
    [
        ({"limit": None, "tags": "null", "text": None}, [10, None, "all", 1, "00000"]),
        ({"limit": "", "tags": "None"}, [10, None, "all", 1, "00000"]),
        ({"limit": 0, "tags": [], "text": "null", "page": None}, [0, [], "null", None, "00000"]),
    ],
)
def test_nothing_in_an_optional_argument_is_left_out(server, make, run, arguments, received):
    server.script(call("search", **arguments), call("plus", x=None, y=1), "ok")
    optional, required = run(make(search, plus)).calls
    assert (optional.output, required.status) == (received, "invalid")


NAMES = ["rm", "rm_all", "ls"]
CALLS = st.tuples(
    st.sampled_from([*NAMES, "rm_preview", "other"]),
    st.dictionaries(
        st.sampled_from(["path", "name"]),
        st.sampled_from(["/a/b/cache", "ls", 120, 2**53 + 1, [1, 22]]),
    ),
)


def generic_parser(calls):
    """As Ollama's: the longest known name inside each, and an unknown call lends its arguments."""
    lent = None
    for name, arguments in calls:
        known = max((each for each in NAMES if each in name), key=len, default=None)
        arguments, lent = lent if lent is not None else arguments, None
        if known:
            yield known, json.loads(json.dumps(arguments), parse_int=lambda text: int(float(text)))
        else:
            lent = arguments


@settings(max_examples=500)
@given(
    st.lists(CALLS, max_size=3),
    st.lists(CALLS, max_size=1),
    st.sets(st.integers(0, 70), max_size=6),
)
def test_whichever_tokens_are_lost_nothing_else_runs(made, drafted, gaps):
    served, thinking = list(generic_parser(made)), tagged_calls(drafted)
    said = Say(calls=served, thinking=thinking, raw=thinking + tagged_calls(made), gaps=gaps)
    reply = Reply.parse(b"".join(map(line, said.chunks({"model": "m", "logprobs": True}))))
    proposals = recovery.parse(reply, recovery.Expected({name: {} for name in NAMES})).calls
    runnable = [(each.name, each.arguments) for each in proposals if not each.flaw]
    assert all(each in made or each in served for each in runnable)
    if not gaps:
        assert runnable == made
