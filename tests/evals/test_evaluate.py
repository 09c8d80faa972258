import itertools
import json
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ollama_agent import Agent, Call, Context, DefinitionError, OllamaError, examples, tool
from ollama_agent.evals import Case, ExpectedCall, evaluate, load_cases, load_evaluation
from ollama_agent.evals.cases import call_fits, calls_match
from ollama_agent.evals.report import sign_test, wilson_interval
from ollama_agent.examples import shop
from ollama_agent.testing import call, error, scripted
from tests.support import fake
from tests.support.helpers import Bank, plus

SHOES = {
    "id": "shoes",
    "prompt": "How much are the shoes?",
    "calls": [{"name": "get_price", "arguments": {"item": "shoes"}}],
    "answer_contains": ["799"],
}
HELLO = {"id": "hello", "prompt": "Hello", "calls": []}


def shopkeeper(request):
    """Prices shoes when asked about them, and otherwise repeats what it heard."""
    last = request["messages"][-1]
    is_asked = last["role"] == "user" and "shoes" in last["content"]
    return call("get_price", item="shoes") if is_asked else last["content"]


def trials(agent, *cases, **options):
    return evaluate(agent, [Case(**case) for case in cases], **options).models[0].trials


@pytest.fixture
def case_file(tmp_path):
    def write(*lines):
        text = "\n".join(line if isinstance(line, str) else json.dumps(line) for line in lines)
        (tmp_path / "cases.jsonl").write_text(text)
        return tmp_path / "cases.jsonl"

    return write


def test_calls_and_answers_are_scored_apart(cli, case_file):
    hat = SHOES | {"id": "hat", "calls": [{"name": "get_price", "arguments": {"item": "hat"}}]}
    cases = case_file(SHOES, hat, HELLO, {"prompt": "Hi", "answer_contains": "bye"})
    with scripted(shopkeeper):
        done = cli("eval", cases, "--agent", "shop")
        report = cli(
            "eval",
            cases,
            "--agent",
            "shop",
            "--json",
            "--min",
            "50%",
            "--model",
            "a",
            "--model",
            "b",
        )
    assert (done.exit_code, report.exit_code, "[4/4]" in done.stderr) == (1, 0, True)
    assert done.stdout.splitlines()[:4] == [
        "qwen2.5:7b: hat failed",
        "  prompt    How much are the shoes?",
        '  expected  get_price(item="hat")',
        '  actual    get_price(item="shoes")',
    ]
    assert "line-4 failed" in done.stdout
    first, second = json.loads(report.stdout)["models"]
    counts = [first[key] for key in ("passed", "with_call", "without_call", "answers", "errors")]
    assert (counts, second["model"]) == ([2, [1, 2], [1, 1], [2, 3], 0], "b")


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ('{"prompt": "x"', "line 3: it is not UTF-8 JSON"),
        ({"prompt": "x", "call": []}, "line 3: `call` is not a key"),
        ({"id": "a"}, "line 3: `prompt` is wrong"),
        ([1], "line 3: it is wrong"),
        ({"prompt": "x", "history": [{"role": "ipython", "content": ""}]}, "line 3: `history`"),
        ({"prompt": "x", "calls": [{"name": "price"}]}, "line-3 names 'price'"),
        ({"prompt": "x", "tool_choice": "price"}, "line-3 cannot run"),
        (SHOES, "2 cases have the id 'shoes'"),
    ],
)
def test_a_bad_line_is_named_before_anything_runs(cli, case_file, line, said):
    with scripted():
        done = cli("eval", case_file(SHOES, "", line), "--agent", "shop")
    assert (done.exit_code, said in done.stderr) == (2, True)


def test_a_file_saved_on_windows_gives_the_same_cases(tmp_path):
    saved = b"\xef\xbb\xbf" + examples.CASES["shop"].read_bytes().replace(b"\n", b"\r\n\r\n")
    (tmp_path / "cases").write_bytes(saved)
    assert load_cases(tmp_path / "cases") == load_cases(examples.CASES["shop"])


def test_reads_run_and_writes_never_do():
    asked = []
    bank = Bank(state=lambda amount, note: asked.append("state"))
    agent = Agent("m", [plus, bank.tool], approve=asked.append)
    case = {
        "prompt": "go",
        "calls": [{"name": "pay", "arguments": {"amount": 5}}, {"name": "plus"}],
    }
    with scripted([call("plus", x=2, y=3), call("pay", amount="5", note="")], "ok") as model:
        (trial,) = trials(agent, case)
    results = [message["content"] for message in model.requests[1]["messages"][2:]]
    assert (trial.passed, results, bank.paid, asked) == (True, ["5", "Done."], [], [])


def test_a_case_can_give_results_and_history():
    def orders(user: Context[str]) -> str:
        """List orders."""
        raise AssertionError

    history = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    calls = [{"name": "plus", "arguments": {"x": 1, "y": 1}, "result": 3}]
    case = {"prompt": "go", "history": history, "calls": calls, "results": {"orders": ["A"]}}
    with scripted([call("plus", x=1, y=1), call("plus", x=2, y=2), call("orders")], "ok") as model:
        trials(Agent("m", [plus, orders]), case)
    sent = [message["content"] for message in model.requests[1]["messages"]]
    assert sent == ["Hi", "Hello", "go", "", "3", "4", '["A"]']


def test_a_failed_run_is_an_error_and_a_missing_model_ends_it_all():
    with scripted(error(500, "out of memory"), "Hi"):
        failed, passed = trials(shop.agent, HELLO, HELLO | {"id": "again"})
    assert (failed.passed, "out of memory" in failed.error, passed.passed) == (False, True, True)
    with (
        pytest.raises(OllamaError, match="ollama pull"),
        scripted(error(404, "model 'x' not found")),
    ):
        trials(shop.agent, HELLO, SHOES)


def test_a_recorded_evaluation_resumes_and_is_rescored_offline(tmp_path):
    def interrupt(request):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), scripted("Hi", interrupt):
        trials(shop.agent, HELLO, SHOES, record=tmp_path)
    with scripted(call("get_price", item="shoes"), "799"):
        resumed = trials(shop.agent, HELLO, SHOES, record=tmp_path)
    assert [(trial.passed, trial.replayed) for trial in resumed] == [(True, True), (True, False)]
    with scripted():
        rescored = trials(shop.agent, HELLO, SHOES | {"answer_contains": ["1"]}, record=tmp_path)
    assert [trial.passed for trial in rescored] == [True, False]
    assert load_evaluation(tmp_path).models[0].trials == rescored
    assert (tmp_path / rescored[1].fixture / "002.request.json").exists()


@pytest.mark.parametrize(
    ("settings", "case"), [({"system": "New."}, {}), ({}, {"results": {"get_price": "1"}})]
)
def test_a_changed_agent_or_result_runs_again(tmp_path, settings, case):
    with scripted(shopkeeper):
        trials(shop.agent, SHOES, record=tmp_path)
        (trial,) = trials(shop.agent.replace(**settings), SHOES | case, record=tmp_path)
    assert not trial.replayed


def test_a_baseline_names_what_was_fixed_and_broken(cli, case_file, tmp_path):
    cases = case_file(*({"id": id, "prompt": id, "answer_contains": "yes"} for id in "abc"))
    with scripted("yes", "no", "yes"):
        cli("eval", cases, "--record", tmp_path / "before")
    with scripted("no", "yes", "yes"):
        done = cli(
            "eval",
            cases,
            "--model",
            "new",
            "--baseline",
            tmp_path / "before",
            "--record",
            tmp_path / "after",
        )
    assert (
        "1 fixed, 1 broken. The difference could be chance (p = 1).\n  fixed   b\n  broken  a"
        in done.stdout
    )
    trial = load_evaluation(tmp_path / "after").models[0].trials[0]
    assert (trial.change, (tmp_path / "after" / trial.baseline_fixture).is_dir()) == (
        "broken",
        True,
    )
    with pytest.raises(DefinitionError, match="recorded over"):
        evaluate(shop.agent, cases, record=tmp_path / "before", baseline=tmp_path / "before")


def test_fixtures_are_cases_with_their_recorded_results():
    (case,) = load_cases(examples.FIXTURES / "shoes")
    broken = tool(lambda item: 1 / 0, name="get_price", description="Price.")
    with scripted(shopkeeper):
        (trial,) = evaluate(Agent("m", [broken]), [case]).models[0].trials
    assert (trial.case, trial.passed, trial.answer) == ("shoes", True, "799 rupees")
    assert {case.id for case in load_cases(examples.FIXTURES)} == set(examples.RECORDINGS)


def test_repeats_run_afresh_and_do_not_narrow_the_interval(tmp_path):
    with scripted("Hi", call("get_price", item="hat"), "Hi"):
        (score,) = evaluate(shop.agent, [Case(**HELLO)], repeat=2, record=tmp_path).models
    assert (score.share, score.interval) == (0.5, wilson_interval(0.5, 1))


def test_jobs_run_at_once_and_keep_their_order(server, make):
    together = threading.Barrier(3, timeout=20)
    server.respond = lambda request: (together.wait(), fake.Say(request["messages"][0]["content"]))[
        1
    ]
    done = trials(make(), *({"prompt": text} for text in "abc"), jobs=3)
    assert [trial.answer for trial in done] == ["a", "b", "c"]


def test_first_round_does_not_wait_for_the_answer(tmp_path):
    case = {"prompt": "go", "calls": [{"name": "plus"}], "first_round": True}
    with scripted(call("plus", x="?"), call("plus", x=1, y=1)):
        live, again = (trials(Agent("m", [plus]), case, record=tmp_path)[0] for _ in "ab")
    assert (live.passed, again.passed, again.replayed) == (True, True, True)


@pytest.mark.parametrize(
    ("expected", "given", "is_right"),
    [
        ({"a": {"any_of": [1, 2]}}, {"a": 2.0}, True),
        ({"a": {"any_of": [1, 2]}}, {}, False),
        ({"a": {"any_of": [1], "optional": True}}, {}, True),
        ({"a": {"any_of": [1], "optional": True}}, {"a": 2}, False),
        ({"a": 1}, {"a": True}, False),
        ({"a": "x"}, {"a": "X"}, False),
        ({"a": [1, 2]}, {"a": [2, 1]}, False),
        ({"a": {"b": {"any_of": ["x", "y"]}}}, {"a": {"b": "y"}}, True),
        ({}, {"a": 1}, False),
        ({}, {"unit": "C"}, True),
        ({"unit": "C"}, {}, True),
        ({}, {"unit": "F"}, False),
    ],
)
def test_arguments(expected, given, is_right):
    wanted = ExpectedCall(name="f", arguments=expected)
    assert call_fits(wanted, Call("f", given), {"f": {"unit": "C"}}) is is_right


@given(st.lists(st.tuples(st.sets(st.integers(0, 3)), st.integers(0, 3)), max_size=5))
def test_calls_match_if_any_order_does(pairs):
    allowed, values = [each for each, _ in pairs], [value for _, value in pairs]
    expected = [ExpectedCall(name="f", arguments={"x": {"any_of": list(each)}}) for each in allowed]
    orders = itertools.permutations(values)
    assert calls_match(expected, [Call("f", {"x": value}) for value in values]) == any(
        all(value in each for value, each in zip(order, allowed, strict=True)) for order in orders
    )


def test_statistics():
    assert wilson_interval(0.8, 10) == pytest.approx((0.490, 0.943), abs=0.001)
    assert [sign_test(*split) for split in [(0, 0), (5, 0), (1, 9)]] == [1, 1 / 16, 22 / 1024]


def test_cases_without_ids_may_come_from_several_files(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.jsonl").write_text('{"prompt": "Hi"}')
    cases = load_cases(tmp_path / "a.jsonl", tmp_path / "b.jsonl")
    assert [case.id for case in cases] == ["a-line-1", "b-line-1"]


def test_an_empty_text_is_no_check_of_an_answer(case_file):
    with pytest.raises(DefinitionError, match="line 1: `answer_contains"):
        load_cases(case_file({"prompt": "Hi", "answer_contains": [""]}))


def test_a_case_that_moved_down_a_line_is_not_broken(case_file, tmp_path):
    right, wrong = {"prompt": "Hi"}, {"prompt": "Yo", "answer_contains": "bye"}
    with scripted(shopkeeper):
        evaluate(Agent("m"), case_file(right), record=tmp_path / "before")
        scored = evaluate(Agent("m"), case_file(wrong, right), baseline=tmp_path / "before")
    assert scored.models[0].comparison.broken == []


def test_ctrl_c_does_not_wait_for_the_other_jobs(server, make):
    release, answered = threading.Event(), []

    def respond(request):
        if request["messages"][-1]["content"] == "slow":
            answered.append(release.wait(10))
        return fake.Say("Hi")

    def interrupt(model, trial):
        raise KeyboardInterrupt

    server.respond = respond
    with pytest.raises(KeyboardInterrupt):
        trials(make(), {"prompt": "quick"}, {"prompt": "slow"}, jobs=2, on_trial=interrupt)
    assert answered == []
    release.set()
