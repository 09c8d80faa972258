import copy
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ollama_agent import Agent, Recorder, testing, tool
from ollama_agent.diffing.compare import compare
from ollama_agent.diffing.jsondiff import ABSENT, Differ
from ollama_agent.recording.store import load
from tests.support.fake import Say, call
from tests.support.helpers import JSON, Bank, fail, yes


def changes(old, new, **options):
    return [
        (change.where, change.old, change.new) for change in Differ(**options).changes(old, new)
    ]


def user(text):
    return {"role": "user", "content": text}


def function(name, description=""):
    return {"function": {"name": name, "description": description}}


def test_messages_line_up_by_content_and_then_by_role():
    system = {"role": "system", "content": "S"}
    assert changes(
        {"messages": [user("a"), user("b")]}, {"messages": [system, user("a!"), user("b")]}
    ) == [
        ("messages[0] (system)", ABSENT, system),
        ("messages[1].content (user)", "a", "a!"),
    ]


def test_tools_line_up_by_name():
    old, new = [function("a"), function("b")], [function("b", "B"), function("a")]
    assert changes({"tools": old}, {"tools": new}) == [
        ("tools (order)", ["a", "b"], ["b", "a"]),
        ("tools[0].function.description (b)", "", "B"),
    ]


def test_calls_line_up_by_order():
    found = changes({"tool_calls": [function("a"), function("b")]}, {"tool_calls": [function("b")]})
    assert [where for where, _, _ in found] == ["tool_calls[0].function.name", "tool_calls[1]"]


def test_only_the_changed_part_of_a_long_string_is_shown():
    (change,) = Differ().changes(
        "x" * 9000 + "21 °C" + "y" * 9000, "x" * 9000 + "22 °C" + "y" * 9000
    )
    old, new = change.rows()
    assert ("21 °C" in old, "22 °C" in new, len(old) < 70) == (True, True, True)


def test_an_argument_named_like_noise_is_not_ignored():
    def reply(value):
        arguments = dict.fromkeys(["id", "created_at", "stream", "max_duration"], value)
        return {
            "created_at": value,
            "message": {"tool_calls": [{"id": value, "function": {"arguments": arguments}}]},
        }

    assert len(changes(reply(1), reply(2), profile="diff")) == 4


def test_true_is_not_one():
    assert changes({"a": [True], "b": 1}, {"a": [1], "b": 1.0}) == [("a[0]", True, 1)]


def test_one_insertion_among_many_equal_messages():
    old = [user("same")] * 10_000
    assert (
        len(changes({"messages": old}, {"messages": [*old[:5000], user("new"), *old[5000:]]})) == 1
    )


@given(JSON, JSON)
def test_values_differ_exactly_when_a_change_is_found(old, new):
    assert changes(old, copy.deepcopy(old)) == []
    assert changes(old, new) or old == new
    assert bool(changes(old, new)) == bool(changes(new, old))


@given(st.lists(st.sampled_from("abc").map(user), max_size=30), st.integers(0, 30))
def test_an_insertion_is_one_change(messages, at):
    longer = [*messages[:at], user("new"), *messages[at:]]
    assert [change[1:] for change in changes(messages, longer)] == [(ABSENT, user("new"))]


@given(st.text(), st.text(), st.text(), st.text())
def test_excerpts_are_short_lines(before, old, new, after):
    for change in Differ().changes(before * 20 + old + after * 20, before * 20 + new + after * 20):
        assert all(
            "\n" not in line and "\x1b" not in line and len(line) < 800 for line in change.lines()
        )


@pytest.fixture
def record(server, make, tmp_path):
    def recording(name, prompt="go", roll=1, answer="Done", stream=False, **end):
        server.script(call("roll"), Say(answer, raw=answer, end=end))
        agent = make(tool(lambda: roll, name="roll", description="Roll."))
        (agent.stream if stream else agent.events)(prompt, record=tmp_path / name).finish()
        return tmp_path / name

    return recording


@pytest.mark.parametrize(
    ("change", "verdict"),
    [
        ({"prompt": "stop"}, "step 1: the request changed"),
        ({"roll": 2}, "step 1: a tool's result changed"),
        ({"answer": "Over"}, "step 2: the model answered differently"),
    ],
)
def test_the_verdict_names_the_step_and_the_cause_once(record, cli, change, verdict):
    a, b = record("a"), record("b", **change)
    done = cli("diff", a, b)
    assert (done.exit_code, done.stdout.splitlines()[0]) == (
        1,
        f"First difference at {verdict}.",
    )
    assert len(json.loads(cli("diff", a, b, "--json").stdout)["changes"]) == 1


def test_noise_counts_only_when_exact(record, cli):
    a, b = record("a"), record("b", stream=True, total_duration=5, created_at="now")
    assert (cli("diff", a, b).stdout, cli("diff", a, b, "--exact").exit_code) == (
        "No differences.\n",
        1,
    )
    assert cli("diff", a / "002.response.json", b / "002.response.ndjson").exit_code == 0
    assert cli("diff", a, a, "--exact").exit_code == 0


@pytest.mark.parametrize(
    ("text", "said"), [('{"b":2,"a":1}', "key order"), ('{"a": 1,"b":2}', "bytes")]
)
def test_exact_ignores_nothing(cli, tmp_path, text, said):
    (a := tmp_path / "a.json").write_text('{"a":1,"b":2}')
    (b := tmp_path / "b.json").write_text(text)
    assert cli("diff", a, b).exit_code == 0
    assert said in cli("diff", a, b, "--exact").stdout


def found(a, b, **options):
    return [c.where for section in compare(load(a), load(b), **options) for c in section.changes]


def test_token_counts_show_only_where_nothing_else_explains_them(record):
    a, b = record("a"), record("b", prompt_eval_count=7, eval_count=8)
    c = record("c", prompt="stop", prompt_eval_count=7, eval_count=8)
    assert found(a, b) == ["prompt_eval_count", "eval_count"]
    assert found(a, c) == ["messages[0].content (user)"]
    assert found(a, c, ignore="messages[0].content") == []
    assert "eval_count" in found(a, c, exact=True)


def test_one_string_is_one_rule(record):
    assert found(record("a"), record("b", prompt="stop"), ignore="messages[*].images")


@pytest.mark.parametrize("exact", [False, True])
def test_a_write_that_started_differs_from_one_that_did_not(tmp_path, exact):
    stop = fail(KeyboardInterrupt())
    for name, approve in (("started", yes), ("stopped", lambda call: stop())):
        agent = Agent("m", [Bank([stop]).tool], approve=approve)
        with testing.scripted(testing.call("pay", amount=5)), pytest.raises(KeyboardInterrupt):
            agent.run("go", record=tmp_path / name)
    (section,) = compare(load(tmp_path / "started"), load(tmp_path / "stopped"), exact)
    assert [(each.old["status"], each.new) for each in section.changes] == [("unknown", ABSENT)]


def test_two_settings_that_change_alike_are_both_listed(tmp_path):
    for value in (1, 2):
        with testing.scripted("a", "b"), Recorder(tmp_path / str(value)) as recorder:
            for name in ("seed", "top_k"):
                Agent("m", options={"seed": 0, "top_k": 0, name: value}).run("go", record=recorder)
    assert found(tmp_path / "1", tmp_path / "2") == ["options.seed", "options.top_k"]


def test_a_payload_from_standard_input_against_a_file(record, cli):
    file = record("a") / "001.request.json"
    printed = repr(json.loads(file.read_text()))
    assert cli("diff", "-", file, input=printed).exit_code == 0
    assert '- "stop"' in cli("diff", "-", file, input=printed.replace("'go'", "'stop'")).stdout
    assert cli("diff", "-", "-", input=printed).exit_code == 2


def test_a_v1_request_compares_with_the_same_one_to_the_chat_endpoint(cli, tmp_path):
    chat = {"model": "m", "messages": [user("hi")]}
    (file := tmp_path / "a.json").write_text(json.dumps(chat | {"options": {"seed": 1}}))
    command = f"curl h/v1/chat/completions -d '{json.dumps(chat | {'seed': 1})}'"
    done = cli("diff", "-", file, input=command)
    assert (done.exit_code, "as /v1/chat/completions" in done.stderr) == (0, True)
    assert cli("diff", "-", file, "--exact", input=command).exit_code == 1
