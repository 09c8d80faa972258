"""Where findings appear: show, explain, diff, Client, the proxy and an agent's history."""

import json
import threading
from typing import NamedTuple

import httpx
import pytest

from ollama_agent import Client, OllamaError
from tests.support.endpoints import write_fixture
from tests.support.fake import Say, call, error, line
from tests.support.helpers import plus, returning

FUNCTION = {"name": "plus", "parameters": {"properties": {"x": {"type": "integer"}}}}
TOOLS = [{"type": "function", "function": FUNCTION}]
USER = {"role": "user", "content": "Add"}
RESULT = {"role": "tool", "content": "2"}
LOG = "ok " * 100 + "FAILED " + "ok " * 100


def request(**fields):
    return {"model": "m", "messages": [USER], "stream": False} | fields


def after_call(key="tool_calls", arguments=None):
    made = {"function": {"name": "plus", "arguments": arguments or {"x": 1}}}
    return [USER, {"role": "assistant", "content": "", key: [made]}, RESULT]


class Case(NamedTuple):
    payload: dict
    words: str = ""
    reply: Say = Say("Hi")

    @property
    def exchange(self):
        return "/api/chat", self.payload, line(self.reply.chunks(self.payload)[0])


SOUND = Case(request(tools=TOOLS, messages=after_call()))
FORMAT = Case(request(tools=TOOLS, format="json"), "cannot call any of the `tools`", Say("{}"))
REFUSED = Case(request(messages=after_call(arguments='{"x": 1}')), "are a string")
SILENT = {
    "format-beside-tools": FORMAT,
    "tool-without-wrapper": Case(request(tools=[FUNCTION]), "no `function` wrapper"),
    "result-without-call": Case(request(messages=[USER, RESULT]), "no call before it"),
    "misnamed-calls": Case(request(messages=after_call("toolCalls")), "ignores 'toolCalls'"),
    "call-as-text": Case(
        request(tools=TOOLS), "'plus' as text", Say('{"name": "plus", "arguments": {"x": 1}}')
    ),
    "swallowed-call": Case(request(tools=TOOLS), "wrote 30 tokens", Say(end={"eval_count": 30})),
}
FAULTY = SILENT | {"arguments-as-text": REFUSED}

each_silent = pytest.mark.parametrize("case", SILENT.values(), ids=SILENT)
each_faulty = pytest.mark.parametrize("case", FAULTY.values(), ids=FAULTY)


@pytest.fixture
def recorded(tmp_path):
    def recording(name, *cases):
        return write_fixture(tmp_path / name, *(case.exchange for case in cases))

    return recording


@pytest.fixture
def saved(tmp_path):
    def saving(name, case):
        file = tmp_path / f"{name}.json"
        file.write_text(json.dumps(case.payload))
        return file

    return saving


@pytest.fixture
def cut_run(server, make, tmp_path):
    server.script(call("get"), "All passed.")
    make(returning(LOG), max_result=100).run("Test", record=tmp_path / "cut")
    return tmp_path / "cut"


@pytest.fixture
def explain(cli, server):
    return lambda *args: cli("explain", *args, "--host", server.url)


def listed(result, *keys):
    return [tuple(each[key] for key in keys) for each in json.loads(result.stdout)["findings"]]


# show


@each_faulty
def test_show_names_the_cause(cli, recorded, case):
    assert case.words in cli("show", recorded("a", case)).stdout


@pytest.mark.parametrize("rule", FAULTY)
def test_show_json_lists_the_rule_and_its_step(cli, recorded, rule):
    shown = cli("show", recorded("a", SOUND, FAULTY[rule]), "--json")
    assert listed(shown, "step", "rule") == [(2, rule)]


def test_show_json_lists_nothing_for_a_sound_exchange(cli, recorded):
    assert listed(cli("show", recorded("a", SOUND), "--json")) == []


def test_show_json_lists_nothing_for_a_sound_run(cli, server, make, tmp_path):
    server.script(call("plus", x=1, y=2), "Three")
    make(plus).run("Add", record=tmp_path)
    assert listed(cli("show", tmp_path, "--json")) == []


def test_show_names_the_cause_in_a_file(cli, saved):
    assert FORMAT.words in cli("show", saved("a", FORMAT)).stdout


def test_show_json_lists_the_cause_in_a_file(cli, saved):
    assert listed(cli("show", saved("a", FORMAT), "--json"), "rule") == [("format-beside-tools",)]


def test_show_gives_a_repeated_finding_once(cli, recorded):
    assert cli("show", recorded("a", FORMAT, FORMAT)).stdout.count(FORMAT.words) == 1


def test_show_gives_one_step_the_finding_that_it_repeats(cli, recorded):
    assert FORMAT.words in cli("show", recorded("a", FORMAT, FORMAT), "--step", 2).stdout


def test_show_gives_one_step_no_finding_of_another(cli, recorded):
    assert listed(cli("show", recorded("a", FORMAT, SOUND), "--step", 2, "--json")) == []


def test_show_prints_a_cut_result_as_the_model_got_it(cli, cut_run):
    shown = cli("show", cut_run).stdout
    assert "characters cut" in shown
    assert "FAILED" not in shown
    assert "`max_result` is 100" in shown


def test_show_full_also_prints_what_was_cut_out(cli, cut_run):
    assert "FAILED" in cli("show", cut_run, "--full").stdout


# explain


@each_faulty
def test_explain_names_the_cause(explain, recorded, case):
    said = explain(recorded("a", case)).stdout
    assert case.words in said
    assert "Nothing is lost" not in said


def test_explain_says_that_a_sound_exchange_loses_nothing(explain, recorded):
    assert "Nothing is lost" in explain(recorded("a", SOUND)).stdout


def test_explain_json_lists_the_cause_in_a_file(explain, saved):
    assert listed(explain(saved("a", FORMAT), "--json"), "rule") == [("format-beside-tools",)]


def test_explain_names_the_cause_when_the_server_does_not_render(explain, recorded, server):
    server.refused.add("/api/chat")
    result = explain(recorded("a", REFUSED))
    assert REFUSED.words in result.stdout
    assert result.exit_code == 1


def test_explain_does_not_judge_another_model_by_the_recorded_reply(explain, recorded):
    folder = recorded("a", SILENT["call-as-text"])
    assert listed(explain(folder, "--model", "other", "--json")) == []


# diff


@pytest.fixture(params=["files", "fixtures", "trees"])
def side(request, saved, recorded, tmp_path):
    """Stores a case as each kind of thing that `diff` compares."""

    def tree(name, case):
        return recorded(f"{name}/test_sum", case).parent

    return {"files": saved, "fixtures": recorded, "trees": tree}[request.param]


@pytest.mark.parametrize("flags", [[], ["--markdown"]])
def test_diff_gives_the_finding_of_the_second(cli, side, flags):
    said = cli("diff", side("a", SOUND), side("b", FORMAT), *flags).stdout
    assert FORMAT.words in said.partition("only the second (+) has")[2]
    assert "only the first" not in said


def test_diff_gives_the_finding_of_the_first(cli, side):
    said = cli("diff", side("a", FORMAT), side("b", SOUND)).stdout
    assert FORMAT.words in said.partition("only the first (-) has")[2]


def test_diff_json_gives_each_finding_its_side(cli, side):
    result = cli("diff", side("a", FORMAT), side("b", SILENT["misnamed-calls"]), "--json")
    expected = [("old", "format-beside-tools"), ("new", "misnamed-calls")]
    assert listed(result, "side", "rule") == expected


def test_diff_leaves_out_a_finding_that_both_have(cli, side):
    other = FORMAT._replace(payload=FORMAT.payload | {"model": "other"})
    assert listed(cli("diff", side("a", FORMAT), side("b", other), "--json")) == []


def test_diff_gives_the_finding_of_a_reply(cli, recorded):
    case = SILENT["call-as-text"]
    called = case._replace(reply=call("plus", x=1))
    assert case.words in cli("diff", recorded("a", called), recorded("b", case)).stdout


def test_diff_gives_a_repeated_finding_once(cli, recorded):
    said = cli("diff", recorded("a", SOUND, SOUND), recorded("b", FORMAT, FORMAT)).stdout
    assert said.count(FORMAT.words) == 1


def test_diff_of_trees_gives_a_finding_once_with_its_fixtures(cli, recorded, tmp_path):
    for name in ("one", "two"):
        recorded(f"a/{name}", SOUND)
        recorded(f"b/{name}", FORMAT)
    result = cli("diff", tmp_path / "a", tmp_path / "b", "--json")
    assert listed(result, "fixtures") == [(["one", "two"],)]


# Client


@each_silent
def test_a_client_warns_once(server, case):
    server.script(case.reply)
    with pytest.warns(UserWarning, match=case.words) as caught:
        Client(server.url).chat(case.payload)
    assert len(caught) == 1


def test_a_clients_warning_of_a_request_points_at_the_caller(server):
    server.script(FORMAT.reply)
    with pytest.warns(UserWarning) as caught:
        Client(server.url).chat(FORMAT.payload)
    assert caught[0].filename == __file__


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_client_is_silent_on_a_sound_exchange(server):
    server.script(SOUND.reply)
    assert Client(server.url).chat(SOUND.payload)["done"]


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_client_names_the_cause_of_a_refusal_in_its_error(server):
    server.script(error(400, "cannot unmarshal string"))
    with pytest.raises(OllamaError, match=REFUSED.words) as caught:
        Client(server.url).chat(REFUSED.payload)
    assert "cannot unmarshal string" in str(caught.value)


def test_send_warns_beside_the_response(cli, server, saved):
    server.script(FORMAT.reply)
    result = cli("send", saved("a", FORMAT), "--host", server.url)
    assert FORMAT.words in result.stderr
    assert json.loads(result.stdout)["done"]


# The proxy


@pytest.fixture(params=["record", "replay"])
def proxy(request, launch, server, recorded, tmp_path):
    """Starts a proxy that will answer these cases, and returns its process and its endpoint."""

    def start(*cases):
        if request.param == "record":
            server.script(*(case.reply for case in cases))
            process, url = launch("proxy", "--record", tmp_path / "a", "--host", server.url)
        else:
            process, url = launch("proxy", "--replay", recorded("a", *cases))
        return process, f"{url}/api/chat"

    return start


def test_the_proxy_reports_each_new_finding_as_its_exchange_passes(proxy):
    as_text = SILENT["call-as-text"]
    process, url = proxy(SOUND, FORMAT, FORMAT, as_text)
    for case in (SOUND, FORMAT, FORMAT, as_text):
        httpx.post(url, json=case.payload)
    deadline = threading.Timer(20, process.terminate)
    deadline.start()
    first, second = process.stderr.readline(), process.stderr.readline()
    deadline.cancel()
    assert "Step 2: `format`" in first
    assert "Step 4: The reply holds a call" in second


def test_a_replaying_proxy_reports_on_a_request_that_it_has_no_reply_for(launch, recorded):
    process, url = launch("proxy", "--replay", recorded("a", SOUND))
    httpx.post(f"{url}/api/chat", json=FORMAT.payload)
    process.terminate()
    assert FORMAT.words in process.stderr.read()


# An agent's history


@pytest.mark.parametrize("rule", ["misnamed-calls", "result-without-call"])
def test_an_agent_warns_once_of_a_mistake_in_its_history(server, make, run, rule):
    case = SILENT[rule]
    server.script(call("plus", x=1, y=2), "Three")
    with pytest.warns(UserWarning, match=f"In `history`: .*{case.words}") as caught:
        run(make(plus), history=case.payload["messages"] * 2)
    assert len(caught) == 1


@pytest.mark.filterwarnings("error::UserWarning")
def test_an_agent_is_silent_on_a_history_of_its_own(server, make):
    server.script(call("plus", x=1, y=2), "Three", "Bye")
    earlier = make(plus).run("Add").messages
    assert make(plus).run("Thanks", history=earlier).text == "Bye"


def test_a_file_with_arguments_as_text_is_read_as_a_mistake(cli, saved):
    file = saved("request", Case(request(messages=after_call(arguments="{}"))))
    assert listed(cli("show", file, "--json"), "rule") == [("arguments-as-text",)]


def test_a_file_with_openais_calls_gets_a_note_and_no_finding(cli, saved):
    messages = after_call(arguments="{}")
    messages[1]["tool_calls"][0] |= {"id": "1", "type": "function"}
    shown = cli("show", saved("request", Case(request(messages=messages))), "--json")
    assert listed(shown, "rule") == []
    assert "If it goes to /api/chat, Ollama answers 400" in shown.stderr


def test_explain_names_a_cut_result_where_the_prompt_has_it(explain, cut_run):
    assert listed(explain(cut_run, "--step", 1, "--json"), "rule") == []
    assert listed(explain(cut_run, "--step", 2, "--json"), "rule") == [("cut-result",)]
