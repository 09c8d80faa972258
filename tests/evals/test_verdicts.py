"""Typed answers, checks, comparisons, and the verdicts that are easy to get wrong."""

import json
import sys
from datetime import date, datetime
from decimal import Decimal

import pytest
from pydantic import BaseModel, Field, ValidationError

from ollama_agent import Agent, CutOff, DefinitionError, IncompleteReply, InvalidAnswer
from ollama_agent.evals import Case, evaluate, load_evaluation
from ollama_agent.evals.cases import holds
from ollama_agent.examples import shop
from ollama_agent.testing import call, error, reply, scripted
from ollama_agent.tools import signatures
from tests.support.helpers import Bank, plus, returning, yes

PLAIN = Agent("m")


class Payer(BaseModel):
    name: str
    city: str


class Invoice(BaseModel):
    total: Decimal
    due: date
    payer: Payer


INVOICE = json.dumps({"total": "12.10", "due": "2020-01-02", "payer": {"name": "A", "city": "B"}})


def score(agent, *cases, **options):
    return evaluate(agent, [Case(**{"prompt": "go"} | case) for case in cases], **options).models[0]


@pytest.mark.parametrize(
    ("text", "right", "wrong"),
    [
        (
            "799",
            ["₹799.", "799rupees", "799.00", "1, 799", "价格799元"],
            ["1799", "7990", "1,799", "799.50", "0.799"],
        ),
        ("5", ["3-5", "- 5", "No.5"], ["It is -5", "-5", "It is .5", "5'000"]),
        ("19.9", ["$19.90"], ["19.95"]),
        ("paid", ["PAID!", "(paid)"], ["unpaid"]),
        ("refund", ["Refunded."], ["nonrefundable"]),
        ("售完", ["已经售完了"], []),
    ],
)
def test_an_answer_holds_whole_numbers_and_the_starts_of_words(text, right, wrong):
    assert [answer for answer in [*right, *wrong] if holds(answer, text)] == right


def test_an_invalid_call_counts_unless_it_was_corrected():
    bank, paying = Agent("m", [Bank().tool]), {"calls": [{"name": "pay"}]}
    with scripted(call("pay"), "I have sent it.", call("pay"), call("pay", amount=5), "Sent."):
        wrong, right = score(bank, {"calls": []}, paying).trials
    assert (wrong.passed, wrong.calls_right, right.passed) == (False, False, True)
    assert "did not run" in wrong.problems[-1]


def test_a_typed_answer_is_scored_field_by_field():
    right = {"total": 12.1, "due": date(2020, 1, 2), "payer": {"name": {"any_of": ["A", "a"]}}}
    cases = [{"output": each} for each in (right, {"total": 12, "due": "2020-01-02"}, {"totl": 1})]
    with scripted(lambda request: INVOICE):
        scored = score(PLAIN, *cases, output=Invoice)
    assert [trial.passed for trial in scored.trials] == [True, False, False]
    assert scored.fields == {"total": (1, 2), "due": (2, 2), "payer": (1, 1), "totl": (0, 1)}
    assert scored.trials[1].problems == ["`total` is not 12."]
    with pytest.raises(DefinitionError, match="has no type"):
        score(PLAIN, cases[0])


def test_a_function_can_be_a_check():
    def is_polite(result):
        assert "please" in result.text, "rude"

    checks = [lambda r: r.text == "Hi", lambda r: False, lambda r: "Too short.", is_polite, print]
    with scripted(lambda request: "Hi"):
        trials = score(PLAIN, *({"check": check} for check in checks)).trials
        assert score(PLAIN, {}, check=lambda result: result.calls).passed == 0
    assert [trial.passed for trial in trials] == [True, False, False, False, False]
    assert trials[2].problems == ["Too short."] and "rude" in trials[3].problems[0]


def test_two_models_are_compared_and_printed_as_markdown(cli, tmp_path):
    (tmp_path / "app.py").write_text(
        "from pydantic import BaseModel\n"
        "class Sum(BaseModel):\n    total: int\n"
        "def is_typed(result):\n    return isinstance(result.output, Sum)\n"
    )
    lines = (json.dumps({"id": f"@{n}", "prompt": "Add", "output": {"total": 3}}) for n in "abcdef")
    (tmp_path / "cases.jsonl").write_text("\n".join(lines))
    named = "--output", tmp_path / "app.py:Sum", "--check", tmp_path / "app.py:is_typed"
    with scripted(lambda request: json.dumps({"total": len(request["model"])})):
        done = cli(
            "eval",
            tmp_path / "cases.jsonl",
            "--model",
            "ab",
            "--model",
            "a|c",
            *named,
            "--markdown",
        )
    assert "| ab | 0/6 (0%) |" in done.stdout and "| `a\\|c` | 6/6 (100%) |" in done.stdout
    assert "| total | 0/6 (0%) | 6/6 (100%) |" in done.stdout
    assert "Against ab, on 6 shared cases: 6 fixed, 0 broken. That is unlikely" in done.stdout
    assert "@" not in "".join(done.stdout.split("```")[::2])


def test_a_second_model_in_one_folder_keeps_the_first(tmp_path):
    with scripted(lambda request: "Hi"):
        for model in ("a", "b", "a"):
            assert score(PLAIN, {}, models=[model], record=tmp_path).model == model
    assert [each.model for each in load_evaluation(tmp_path).models] == ["a", "b"]


def test_a_recorded_run_is_not_reused_once_its_results_are_removed(tmp_path):
    agent = Agent("m", [returning("real")])
    with scripted(lambda r: r["messages"][-1]["content"] if r["messages"][1:] else call("get")):
        cases = [{"results": {"get": "given"}}] * 2 + [{}] * 2
        trials = [score(agent, case, record=tmp_path).trials[0] for case in cases]
    assert [(each.answer, each.replayed) for each in trials] == [
        ("given", False),
        ("given", True),
        ("real", False),
        ("real", True),
    ]


def test_a_crashed_run_is_made_again(tmp_path):
    crash = error(500, "llama runner process has terminated")
    with scripted(crash, crash, "Hi"):
        assert [score(PLAIN, {}, record=tmp_path).passed for _ in range(3)] == [0, 1, 1]


def test_cases_with_one_prompt_may_change_places(tmp_path):
    cases = {"answer_contains": "Hi"}, {"answer_contains": "Bye"}
    with scripted(lambda request: "Hi"):
        score(PLAIN, *cases, record=tmp_path)
        found = score(PLAIN, *cases[::-1], baseline=tmp_path).comparison
    assert (found.cases, found.fixed, found.broken) == (2, [], [])


def test_an_agent_passes_on_its_own_fixture_with_a_refused_repeat(tmp_path):
    agent, replies = Agent("m", [Bank().tool], approve=yes), [*[call("pay", amount=5)] * 2, "Done."]
    with scripted(*replies * 2):
        agent.run("go", record=tmp_path)
        assert evaluate(agent, tmp_path).passes()


def test_stand_ins_do_not_read_their_tools_again(monkeypatch):
    agent = shop.agent.replace(tools=[Bank().tool, plus])
    monkeypatch.setattr(signatures, "of_function", None)
    with scripted(call("pay", amount=5), "Done."):
        assert score(agent, {"calls": [{"name": "pay"}]}).passed == 1


def test_a_cut_off_answer_and_an_invalid_one_can_be_told_apart(run):
    with scripted(reply('{"total": 1', cut_off=True)), pytest.raises(CutOff) as cut:
        run(PLAIN, output=Invoice)
    with scripted(lambda request: '{"total": 1}'), pytest.raises(InvalidAnswer) as invalid:
        run(PLAIN, output=Invoice)
    assert all(isinstance(each.value, IncompleteReply) for each in (cut, invalid))
    assert [(each["loc"], each["type"]) for each in invalid.value.errors] == [
        (("due",), "missing"),
        (("payer",), "missing"),
    ]
    assert isinstance(invalid.value.__cause__, ValidationError)
    typed = PLAIN.replace(format={"properties": {"total": {"type": "string"}}})
    with scripted(lambda request: '{"total": 1}'), pytest.raises(InvalidAnswer) as invalid:
        run(typed)
    assert invalid.value.errors[0]["loc"] == ("total",)


@pytest.mark.parametrize("verdict", [(False, "wrong"), ["wrong"], {"passed": False}, 0.1])
def test_a_check_passes_only_with_true(verdict):
    with scripted("Hi"):
        assert score(PLAIN, {}, check=[lambda r: True, lambda r: verdict]).passed == 0


@pytest.mark.parametrize("end", [lambda r: sys.exit(0), lambda r: pytest.fail("no")])
def test_a_check_that_exits_fails_only_its_case(end):
    with scripted("Hi", "Hi"):
        assert [each.passed for each in score(PLAIN, {"check": end}, {}).trials] == [False, True]


@pytest.mark.parametrize("order", [1, -1])
def test_a_call_in_the_same_reply_corrects_nothing(order):
    with scripted([call("pay"), call("plus", x=1, y=1)][::order], "I have sent it."):
        assert not score(Agent("m", [Bank().tool, plus]), {"calls": [{"name": "plus"}]}).passed


def test_a_field_may_have_an_alias_and_any_spelling():
    class Due(BaseModel):
        due_at: datetime = Field(alias="dueAt")
        counts: dict[int, Decimal]

    said = {"dueAt": "2027-01-02T00:00:00+00:00", "counts": {"1": "12.50"}}
    wrong = {"dueAt": "2027-01-03T00:00:00Z", "counts": {"1": "12.6"}}
    cases = said, {"due_at": "2027-01-02T00:00:00Z", "counts": {"1": 12.5}}, wrong
    with scripted(lambda request: json.dumps(said)):
        trials = score(PLAIN, *({"output": each} for each in cases), output=Due).trials
    assert [sum(each.fields.values()) for each in trials] == [2, 2, 0]
