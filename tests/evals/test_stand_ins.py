import asyncio

import pytest
from pydantic import BaseModel

from ollama_agent import Agent, DefinitionError, tool
from ollama_agent.evals import Case, evaluate
from ollama_agent.testing import call, error, scripted
from tests.support.helpers import Bank, fail, plus, yes


class Filter(BaseModel):
    word: str
    limit: int = 5


def find(by: Filter, page: int = 1) -> str:
    """Find."""
    return "real"


def calling(made):
    """A model that makes this call, and answers with its result."""
    return lambda request: made if len(said := request["messages"]) == 1 else said[-1]["content"]


def trial(agent, record=None, **case):
    return evaluate(agent, [Case(prompt="go", **case)], record=record).models[0].trials[0]


@pytest.mark.parametrize("timeout", [None, 20], ids=["on this thread", "on another"])
@pytest.mark.parametrize("is_async", [False, True])
def test_an_agent_that_a_tool_runs_makes_no_write(timeout, is_async):
    bank = Bank()
    clerk = Agent("clerk", [bank.tool], approve=yes)

    def delegate() -> str:
        """Ask the clerk."""
        return (asyncio.run(clerk.arun("Pay")) if is_async else clerk.run("Pay")).text

    models = {"m": calling(call("delegate")), "clerk": calling(call("pay", amount=5))}
    with scripted(lambda request: models[request["model"]](request)):
        assert "Not run" in trial(Agent("m", [tool(delegate, timeout=timeout)])).answer
        assert bank.paid == []
        clerk.run("Pay")
    assert bank.paid == [5]


@pytest.mark.parametrize(("word", "match"), [("Red Hat", "exact"), ("redhat", "bfcl")])
def test_a_call_that_is_scored_right_gets_its_result(word, match):
    expected = {"name": "find", "arguments": {"by": {"word": word}}, "result": "given"}
    with scripted(calling(call("find", by={"word": "Red Hat"}))):
        done = trial(Agent("m", [find]), calls=[expected], match=match)
    assert (done.passed, done.answer) == (True, "given")


def test_a_changed_result_runs_again_though_a_default_is_spelt_out(tmp_path):
    expected = {"name": "find", "arguments": {"by": {"word": "a"}, "page": 1}}
    with scripted(calling(call("find", by={"word": "a"}))):
        for result in ("one", "two"):
            done = trial(Agent("m", [find]), tmp_path, calls=[expected | {"result": result}])
            assert done.answer == result


def test_a_repeated_call_gets_its_recorded_results_in_turn(tmp_path):
    states = ["done", "busy"]
    agent = Agent("m", [tool(lambda: states.pop(), name="poll", description="Poll.")])
    with scripted(lambda r: "Done." if r["messages"][-1]["content"] == "done" else call("poll")):
        agent.run("go", record=tmp_path / "run")
        for is_replayed in (False, True):
            scored = evaluate(agent, tmp_path / "run", repeat=2, record=tmp_path / "scores")
            trials = scored.models[0].trials
            assert [(each.passed, each.replayed) for each in trials] == [(True, is_replayed)] * 2


@pytest.mark.parametrize(
    ("case", "said"),
    [
        ({"calls": [{"name": "plus", "arguments": {"z": 1}}]}, "'z'. It takes x, y"),
        ({"calls": [{"name": "plus"}], "first_round": True, "answer_contains": "2"}, "Remove one"),
    ],
)
def test_a_case_that_cannot_pass_is_refused(case, said):
    with scripted(), pytest.raises(DefinitionError, match=said):
        trial(Agent("m", [plus]), **case)


def test_a_server_error_is_not_a_right_choice_to_make_no_call():
    with scripted(error(500, "out of memory")):
        (score,) = evaluate(Agent("m", [plus]), [Case(prompt="Hi", calls=[])]).models
    assert (score.without_call, score.errors) == ((0, 0), 1)


def test_a_write_beside_reads_is_scored():
    made = [call("plus", x=1, y=1), call("plus", x=2, y=2), call("pay", amount=5)]
    with scripted(made, "Done."):
        assert len(trial(Agent("m", [plus, Bank().tool])).calls) == 3


def test_an_unknown_write_stays_out_of_the_evaluation_and_stays_unknown():
    bank = Bank([fail(TimeoutError())])
    agent = Agent("m", [bank.tool], approve=yes)
    with scripted(calling(call("pay", amount=5))):
        agent.run("go")
        assert trial(agent).answer == "Done."
    assert (bank.paid, len(agent.unknown_writes)) == ([5], 1)


def test_an_empty_path_is_not_the_current_folder(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with scripted():
        for command in (["eval", "shop"], ["run", "Hi"]):
            done = cli(*command, "--agent", "shop", "--record", "")
            assert (done.exit_code, "the path is empty" in done.stderr) == (2, True)
        with pytest.raises(DefinitionError, match="is empty"):
            trial(Agent("m"), record="")
    assert list(tmp_path.iterdir()) == []
