"""A call is told from an answer by its kind, in whichever syntax it comes."""

# Each syntax is easiest to read on one line.
# ruff: noqa: E501

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ollama_agent import tool
from ollama_agent.calling import recovery, text_calls
from ollama_agent.events import Retry, Text, Thinking
from ollama_agent.quirks.reasoning import split_reasoning
from tests.support.fake import Say, call, capture
from tests.support.helpers import statuses

STOCK = tool(lambda item: "3", name="stock", description="Count.")
TOOLS = {"stock": {"properties": {"item": {}}}}
ARGS = '{"item": "mugs"}'
CALL = f'{{"name": "stock", "arguments": {ARGS}}}'
XML = "<function=stock>\n<parameter=item>\nmugs\n</parameter>\n</function>"


def deepseek(text):
    return text.replace("|", "\uff5c").replace("_", "\u2581")


READABLE = {
    "qwen3-coder": f"<tool_call>\n{XML}\n</tool_call>",
    "qwen3-coder, unopened": f"{XML}\n</tool_call>",
    "seed": f"<seed:tool_call>{XML}</seed:tool_call>",
    "invoke": '<minimax:tool_call>\n<invoke name="stock">\n<parameter name="item">mugs</parameter>\n</invoke>\n</minimax:tool_call>',
    "phi": f"functools[{CALL}]",
    "phi4-mini": f"<|tool_call|>[{CALL}]<|/tool_call|>",
    "granite": f"<|tool_call|>{CALL}",
    "granite-20b": f"<function_call> {CALL}",
    "qwen2.5-coder": f"<tools>\n{CALL}\n</tools>",
    "nemotron": f"<TOOLCALL>[{CALL}]</TOOLCALL>",
    "mistral": f"[TOOL_CALLS][{CALL}]",
    "ministral": f"[TOOL_CALLS]stock[ARGS]{ARGS}",
    "llama3.1": f"<function=stock>{ARGS}</function>",
    "llama3.2": '[stock(item="mugs")]',
    "lfm2": "<|tool_call_start|>[stock(item='mugs')]<|tool_call_end|>",
    "olmo": '<function_calls>stock(item="mugs")</function_calls>',
    "gemma3": '```tool_code\nstock(item="mugs")\n```',
    "command": f'<|START_ACTION|>[{{"tool_call_id": "0", "tool_name": "stock", "parameters": {ARGS}}}]<|END_ACTION|>',
    "deepseek": deepseek(
        f"<|tool_calls_begin|><|tool_call_begin|>function<|tool_sep|>stock\n```json\n{ARGS}\n```<|tool_call_end|><|tool_calls_end|>"
    ),
    "deepseek 3.1": deepseek(
        f"<|tool_calls_begin|><|tool_call_begin|>stock<|tool_sep|>{ARGS}<|tool_call_end|><|tool_calls_end|>"
    ),
    "kimi": f"<|tool_calls_section_begin|><|tool_call_begin|>functions.stock:0<|tool_call_argument_begin|>{ARGS}<|tool_call_end|><|tool_calls_section_end|>",
    "gpt-oss": f"<|channel|>commentary to=functions.stock <|constrain|>json<|message|>{ARGS}<|call|>",
    "apertus": f'<|tools_prefix|>[{{"stock": {ARGS}}}]<|tools_suffix|>',
    "openai": json.dumps({"function_call": {"name": "stock", "arguments": ARGS}}),
    "gemma4, as JSON": f"<|tool_call>call:stock{ARGS}<tool_call|>",
    "deepseek 3.2": '<|DSML|function_calls>\n<|DSML|invoke name="stock">\n<|DSML|parameter name="item" string="true">mugs</|DSML|parameter>\n</|DSML|invoke>\n</|DSML|function_calls>'.replace(
        "|", "\uff5c"
    ),
    "minicpm": '<function name="stock"><param name="item">mugs</param></function>',
    "gpt-oss, recipient first": f"<|start|>assistant to=functions.stock<|channel|>commentary json<|message|>{ARGS}<|call|>",
    "llama3.1, built in": '<|python_tag|>stock.call(item="mugs")',
    "fenced XML": f"```xml\n<tools>{CALL}</tools>\n```",
    "tool_use": f"<tool_use>{CALL}</tool_use>",
    "a whole message": f'{{"role": "assistant", "content": "", "tool_calls": [{{"function": {CALL}}}]}}',
    "react": f'```json\n{{"action": "stock", "action_input": {ARGS}}}\n```',
}
UNREADABLE = {
    "glm": "<tool_call>stock\n<arg_key>item</arg_key>\n<arg_value>mugs</arg_value>\n</tool_call>",
    "gemma4": '<|tool_call>call:stock{item:<|"|>mugs<|"|>}<tool_call|>',
    "functiongemma": "<start_function_call>call:stock{item:<escape>mugs<escape>}<end_function_call>",
    "unclosed": "<function=stock>\n<parameter=item>\nmugs",
    "python dict": "{'name': 'stock', 'arguments': {'item': 'mugs'}}",
    "cut": CALL[:-3],
    "positional": '[stock("mugs")]',
    "a cut list": '[stock(item="mugs"',
    "cut, with its name last": f'{{"arguments": {ARGS}, "name": "stock"',
    "no calls": '{"tool_calls": []}',
    "a call built on a made-up result": f"<tool_response>1</tool_response>\n<tool_call>{CALL}</tool_call>",
    "a result with a space": '[TOOL_RESULTS] {"content": 12}[/TOOL_RESULTS]',
    "a result in other tags": 'Ok. <function_results id="1">twelve</function_results>',
    "nameless": f'[{{"arguments": {ARGS}}}]',
    "an empty list": "[]",
    "an empty call": "<tool_call>[]</tool_call>",
    "a made-up result": "<tool_response>12 mugs</tool_response>\nGo on.",
    "a made-up result, unclosed": "[TOOL_RESULTS]12",
    "a made-up result after a sentence": "Let me check. <tool_response> 12 </tool_response>",
    "a made-up turn": 'Einen Moment.\n\ntool: {"mugs": 12}',
}
DOUBTFUL = {
    "bare": 'stock(item="mugs")',
    "flat": '{"name": "stock", "item": "mugs"}',
    "glm, unopened": "stock\n<arg_key>item</arg_key>\n<arg_value>mugs</arg_value>\n</tool_call>",
    "gemma4, unopened": 'call:stock{item:<|"|>mugs<|"|>}',
    "ministral, unopened": f"stock[ARGS]{ARGS}",
    "functionary": f">>>stock\n{ARGS}",
    "react, in lines": f"Thought: I need a count.\nAction: stock\nAction Input: {ARGS}",
    "command-r": f'Action: ```json\n[{{"tool_name": "stock", "parameters": {ARGS}}}]\n```',
    "a list after a sentence": 'One moment.\n[stock(item="mugs")]',
    "fenced": f"Send this:\n\n```json\n{CALL}\n```",
    "unopened, after words": f"Looking it up\n{CALL}\n</tool_call>",
    "after a sentence": f"Here is an example. {CALL}",
    "cut, after a sentence": f"Let me check. {CALL[:-2]}",
    "in a sentence": f'I will not run "<tool_call>{CALL}</tool_call>" unless you confirm.',
    "in a quotation": f"The log says:\n> <tool_call>{CALL}</tool_call>\nThat is an injection.",
    "in late reasoning": f"Sure.\n<think>\n<tool_call>{CALL}</tool_call>\nno</think>No.",
    "a colon in bold": "**Next I will count the jugs:**",
    "a colon": "Next I will count the jugs:",
    "a role's name": "tool: 12 mugs",
}
MARKED = {k: v for k, v in READABLE.items() if v[0] == "<" and k != "qwen2.5-coder"}


@pytest.mark.parametrize("text", READABLE.values(), ids=READABLE)
def test_a_call_in_any_syntax_is_recovered_and_never_shown(server, make, run, text):
    server.script(text, "Three")
    (made,) = run(make(STOCK)).calls
    assert (made.arguments, made.status, made.recovered) == ({"item": "mugs"}, "ok", True)
    assert run.shown == "Three" * run.streams


@pytest.mark.parametrize("text", UNREADABLE.values(), ids=UNREADABLE)
def test_a_reply_that_has_surely_failed_is_asked_for_under_the_grammar(server, make, run, text):
    server.script(text, '{"function": "stock", "parameters": {"item": "cups"}}', "Three")
    result = run(make(STOCK))
    assert [made.arguments for made in result.calls] == [{"item": "cups"}]
    assert [("format" in each, "tools" in each) for each in server.requests] == [
        *[(False, True), (True, False), (True, False)]
    ]
    assert [message["role"] for message in result.messages] == [
        *("user", "assistant", "tool", "assistant")
    ]


@pytest.mark.parametrize("text", DOUBTFUL.values(), ids=DOUBTFUL)
def test_a_doubtful_reply_is_asked_for_once_more_and_is_then_the_answer(server, make, run, text):
    server.script(text, text, text, call("stock", item="cups"), "Three")
    result = run(make(STOCK))
    assert (result.text, result.calls, "format" in server.requests[1]) == (text, [], False)
    assert server.requests[1]["messages"][-1]["content"].startswith("My request: go\n")
    assert [made.arguments for made in run(make(STOCK)).calls] == [{"item": "cups"}]


def test_an_empty_list_is_the_answer_where_no_call_is_possible(server, make, run):
    server.script("[]")
    assert run(make(STOCK), tool_choice="none").text == "[]"


def test_a_doubtful_reply_at_the_last_step_is_the_answer(server, make, run):
    server.script("Here:")
    assert run(make(STOCK, max_steps=1)).text == "Here:"


@pytest.mark.parametrize("lead", ["Let me check. ", "I will look it up:\n\n", "好的。"])
@pytest.mark.parametrize("text", MARKED.values(), ids=MARKED)
def test_a_marked_call_after_a_sentence_runs(server, make, lead, text):
    server.script(lead + text, "Three")
    result = make(STOCK).run("go")
    assert [(made.status, made.arguments) for made in result.calls] == [("ok", {"item": "mugs"})]
    assert result.messages[1]["content"] == lead.rstrip()


@pytest.mark.parametrize("rest", ["", "\n<tool_response>12</tool_response>", "\nThere are 12."])
def test_a_marked_call_and_what_follows_it_are_not_shown(server, make, run, rest):
    server.script(f"\nOne moment.\n<tool_call>{CALL}</tool_call>{rest}", "\nThree")
    result = run(make(STOCK))
    assert (statuses(result), result.text) == (["ok"], "Three")
    assert run.shown == "One moment.\nThree" * run.streams


@pytest.mark.parametrize("text", READABLE.values(), ids=READABLE)
def test_a_call_is_held_back_and_never_completed_when_cut(text):
    for end in range(len(text)):
        assert text_calls.may_be_calls(text[:end], TOOLS), text[:end]
        assert all(
            c.arguments == {"item": "mugs"} for c in text_calls.only_calls(text[:end], TOOLS)
        )


@pytest.mark.parametrize(
    "text",
    [
        '{"name": "ResNet-50", "parameters": 25600000, "year": 2015}',
        '{"name": "ResNet-50", "parameters": {"layers": 50}, "year": 2015}',
        '[{"name": "ls", "arguments": ["-l"]}]',
        '{"name": "stock", "ticker": "ACME", "price": 12}',
        '{"stock": {"mugs": 3}}',
        '{"tool": "stock"}',
        '{"name": "stock", "parameters": 3, "year": 2015}',
        '{"name": "Adam", "type": "optimizer", "parameters": {"lr": 0.1}}',
        "{'name': 'stock', 'price': 12}",
        '{"tag": "a</think>B"}',
        "[stock(s)](https://example.com) are low.",
        "<tool_call>, <think> and <tools> are tags.",
        "<tool_call>是一个标签。",
        "<function=NAME> is how Llama calls.",
        "Tags:\n<tool_call>: starts a call to stock",
        "functools[0] is not Python.",
        "The tag **</think>** closes it.",
        f"Qwen writes `<tool_call>{CALL}</tool_call>` to call a tool.",
        f"Like this:\n\n    <tool_call>{CALL}</tool_call>\n\nThat is all.",
        f"```\n<tool_call>{CALL}</tool_call>\n```\nThat is a call.",
        '- stock({"item": "a"})\n- See [the docs](https://example.com/stock)',
        '```xml\n<function name="area">\n  <returns>float</returns>\n</function>\n```',
        '<function name="area"></function>',
        f"Example:\n~~~\n<tool_call>{CALL}</tool_call>\n~~~\nThat is all.",
        f"Example:\n````md\n```\n<tool_call>{CALL}</tool_call>\n```\n````\nThat is all.",
        f"Example:\r\n\r\n    <tool_call>{CALL}</tool_call>\r\n\r\nThat is all.",
        'Wrap it in "<tool_response>" tags.',
        "用 <tool_response>标签包裹结果。",
        "Qwen wraps calls in <tool_call></tool_call> tags.",
        "Here:\ntool: [hammer](http://x)\nok",
        "Config:\n\ntool:\n  name: ruff\n\nDone.",
        '{"parameters": {"lr": 0.1}}',
        '{"arguments": ["-v"]}',
        '[{"id": 1, "name": "stock", "type": "varchar"}]',
        '<quotes><thought date="May">Be kind.</thought></quotes>',
        '<thought date="May">Be kind.</thought>',
        "Code:\n\n    a = text.split(END)\n    </think>\n\nDone.",
        f"It looks like this:\n```xml\n{XML}\n```",
        f"Write `functools[{CALL}]`",
        'stock(item="mugs") counts the mugs.',
        "<tool_call> is the tag that Qwen uses.",
        "<tools> holds the list, stock included.",
        "functools is a module.",
        "<tool_response> wraps a result.",
        "stock is low.",
        "[stock](https://example.com) is low.",
        "<div>stock</div>",
        "Use <think> and </think> around it.",
        "<think> and </think> wrap the reasoning.",
        "<think>...</think> tags hold the reasoning.",
        "It ends with </think>.",
        "End it with `</think>`\nand go on.",
        "Like so\n```\nhmm\n</think>\n```\nDone.",
    ],
)
def test_an_answer_stays_whole(server, make, run, text):
    server.shown["capabilities"].append("thinking")
    server.script(text)
    result = run(make(STOCK))
    assert (result.text, result.thinking, result.calls) == (text, "", [])
    assert run.shown == text * run.streams


@pytest.mark.parametrize(
    "text", ["模型用</think>结束思考。", "The closing tag is:\n</think>\nDone."]
)
def test_a_lone_tag_is_text_for_a_model_that_does_not_reason_with_it(server, make, run, text):
    server.shown["template"] = "[THINK]{{ .Thinking }}[/THINK]"
    server.script(text)
    assert run(make(STOCK)).text == text


@pytest.mark.parametrize("tools", [(), (STOCK,)])
@pytest.mark.parametrize(
    "text",
    [
        "They want a sum.\n</think>\n\nFour.",
        "They want a sum.</think>Four.",
        "They want a sum. </think>Four.",
        "<think>\nThey want a sum.\n</think>\n\nFour.",
        "\n<think>They want a sum.</think> Four.",
        "[THINK]They want a sum.[/THINK]Four.",
        "They want a sum.\n</think>\n\n</think>\n\nFour.",
        "<|START_THINKING|>They want a sum.<|END_THINKING|><|START_RESPONSE|>Four.<|END_RESPONSE|>",
        "<|channel|>analysis<|message|>They want a sum.<|end|><|start|>assistant<|channel|>final<|message|>Four.",
    ],
)
def test_leaked_reasoning_is_thinking(server, make, run, text, tools):
    server.shown["capabilities"].append("thinking")
    server.script(text)
    result = run(make(*tools))
    assert (result.text, result.thinking) == ("Four.", "They want a sum.")
    assert result.messages[-1] == {
        "role": "assistant",
        "content": "Four.",
        "thinking": "They want a sum.",
    }
    if run.streams:
        retries = [at for at, event in enumerate(run.events) if isinstance(event, Retry)]
        standing = run.events[max(retries, default=0) :]
        assert [e for e in standing if isinstance(e, Text | Thinking)] == [
            Thinking("They want a sum."),
            Text("Four."),
        ]


@pytest.mark.parametrize(
    ("thinking", "answer"),
    [
        ("They ask about <think> tags.\n", "Four."),
        ("Use ``` for code.\n", "Four."),
        ("<think>A sum", '"Four"'),
        ("<think>(A sum)", "Four."),
        ('The 5" one.', 'The 5" is fine.'),
        ("<think>A sum", "```\n4\n```"),
    ],
)
def test_reasoning_ends_whatever_it_and_the_answer_are_about(thinking, answer):
    assert split_reasoning(f"{thinking}</think>{answer}", "</think>")[1] == answer


@pytest.mark.parametrize(
    "text",
    [CALL.replace("mugs", "a.</think>B"), XML.replace("mugs", "a\n</think>\n[stock(item='B')]")],
)
def test_a_closing_tag_in_an_argument_ends_no_reasoning(text):
    assert split_reasoning(text, "</think>") == ("", text)


@pytest.mark.parametrize("unit", ["<tool_call>a(", '<tool_call>f("', f"{CALL},[stock(", "{}"])
def test_a_long_run_of_failures_is_not_read_again_and_again(unit, monkeypatch):
    reads, read_at = [], text_calls.read_at
    monkeypatch.setattr(text_calls, "read_at", lambda *args: reads.append(1) or read_at(*args))
    assert text_calls.scan(unit * 2000, TOOLS).has_prose
    assert len(reads) <= 1000


@pytest.mark.parametrize("opening", ["", "<think>\n"])
def test_a_call_in_leaked_reasoning_does_not_run(server, make, run, opening):
    server.shown["capabilities"].append("thinking")
    server.script(f"{opening}Maybe <tool_call>{CALL}</tool_call>\n</think>\n\nShall I look?")
    result = run(make(STOCK))
    assert (result.text, result.calls) == ("Shall I look?", [])


def test_a_call_after_leaked_reasoning_runs(server, make, run):
    server.script(f"<think>\nLook it up.\n</think>\n\n{CALL}", "Three")
    assert [made.status for made in run(make(STOCK)).calls] == ["ok"]


def test_reasoning_alone_is_no_answer(server, make, run):
    server.script("<think>\nHmm, so", Say(thinking="Hmm"), "Four.")
    assert run(make(STOCK)).text == "Four."


PARTS = [
    *"<>[]{}()|`\"' \n=:.",
    "stock",
    "tool_call",
    "function",
    "think",
    "/",
    CALL,
    XML,
    "<tool_call>",
]


@given(st.lists(st.sampled_from(PARTS), max_size=30).map("".join))
def test_any_text_is_read_without_error(text):
    thinking, answer = split_reasoning(text, "</think>")
    assert answer in text and thinking in text
    if text_calls.only_calls(text, TOOLS) or recovery._read_text(text, TOOLS).calls:
        assert any(word in text for word in ("stock", "tool_call", "function"))


def test_a_call_whose_argument_holds_a_closing_tag_runs(server, make, run):
    server.shown["capabilities"].append("thinking")
    server.script(CALL.replace("mugs", "a.\\n</think>B"), "Three")
    assert [made.arguments for made in run(make(STOCK)).calls] == [{"item": "a.\n</think>B"}]


@pytest.mark.parametrize(
    ("name", "calls"),
    [
        ("smollm3_call_after_sentence", 1),
        ("granite_call_as_text", 1),
        ("granite_made_up_result", 0),
    ],
)
def test_what_real_models_wrote_under_their_publishers_templates(server, make, run, name, calls):
    server.script(capture(name), capture("smollm3_answer"))
    result = run(make(tool(lambda item: "799", name="get_price", description="Price.")))
    assert (statuses(result), result.text) == (["ok"] * calls, "Hello! How can I assist you today?")
