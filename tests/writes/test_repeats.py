"""One rule for a write that has been made or may have been, in one agent and across several."""

import asyncio
import functools
import json
import threading
import time

import pytest

from ollama_agent import Agent, Context, Defer, IdempotencyKey, Tool, tool
from ollama_agent.testing import call, scripted
from ollama_agent.writes.approval import ApprovalChain
from tests.support.helpers import Bank, approve_all, defer, fail, pause, returning, statuses, yes

PAY, DEPLOY = call("pay", amount=5), call("deploy")


class Person:
    """Says yes to every question, and keeps what it was told of earlier attempts."""

    def __init__(self):
        self.told = []

    def __call__(self, call, repeat):
        self.told.append(repeat and repeat.for_person)
        return True


def ask(agent, *calls, **options):
    with scripted(*calls, "ok"):
        return agent.run("go", **options)


@pytest.fixture
def late():
    """An agent whose deploy has passed its timeout and then succeeded, and the deploys' keys."""
    keys, release = [], threading.Event()

    def deploy(key: IdempotencyKey):
        """Deploy."""
        keys.append(key)
        release.wait(20)

    agent = Agent("m", [Tool(deploy, writes=True, timeout=0.1)], approve=yes)
    ask(agent, DEPLOY)
    release.set()
    while agent.unknown_writes:
        time.sleep(0.005)
    return agent.replace(tools=[Tool(deploy, writes=True)]), keys


def test_an_automatic_approval_never_repeats_a_late_write(late):
    agent, keys = late
    assert statuses(ask(agent, DEPLOY, DEPLOY)) == ["denied", "denied"]
    assert statuses(ask(agent, DEPLOY)) == ["denied"]
    assert len(keys) == 1


def test_reconcile_settles_a_late_write_as_it_does_an_unknown_one(late):
    agent, keys = late
    deploy = Tool(agent.tools[0], reconcile=lambda key: key in keys)
    assert statuses(ask(agent.replace(tools=[deploy]), DEPLOY)) == ["ok"]
    assert len(keys) == 1


@pytest.mark.parametrize("context", [None, "someone else"])
def test_a_late_write_that_holds_another_back_can_be_settled(late, context):
    agent, _ = late
    assert statuses(ask(agent, DEPLOY, context=context)) != ["ok"]
    (write,) = agent.unknown_writes
    assert write.applied is True
    write.settle(True)
    assert statuses(ask(agent, DEPLOY)) == ["denied"]
    assert statuses(ask(agent, DEPLOY, context=context)) == ["ok"]


@pytest.mark.parametrize("allowed", [[], ["deploy"]])
def test_a_persons_yes_makes_a_late_write_anew_and_settles_it(late, allowed):
    agent, keys = late
    person = Person()
    result = ask(agent, DEPLOY, approve=ApprovalChain(None, person, allowed))
    assert statuses(result) == ["ok"]
    assert "was applied" in person.told[0]
    assert keys[0] != keys[1]
    assert statuses(ask(agent, DEPLOY)) == ["ok"]


@pytest.mark.parametrize("has_history", [False, True])
@pytest.mark.parametrize("is_restarted", [False, True])
def test_a_persons_yes_runs_an_unknown_write_and_settles_it(has_history, is_restarted):
    bank, person = Bank([fail(TimeoutError())]), Person()
    agent = Agent("m", [bank.tool], approve=yes)
    history = ask(agent, PAY).messages if has_history else ask(agent, PAY) and None
    if is_restarted:
        agent = Agent("m", [bank.tool], approve=yes)
    retried = ask(agent, PAY, history=history, approve=ApprovalChain(None, person))
    assert statuses(retried) == ["ok"]
    assert ("may have been applied" in str(person.told)) == (has_history or not is_restarted)
    assert agent.unknown_writes == []
    assert statuses(ask(agent, PAY, history=retried.messages)) == ["ok"]


def test_a_persons_no_leaves_a_write_unknown():
    agent = Agent("m", [Bank([fail(TimeoutError())]).tool], approve=yes)
    ask(agent, PAY)
    assert statuses(ask(agent, PAY, approve=ApprovalChain(None, lambda *_: False))) == ["denied"]
    assert statuses(ask(agent, PAY)) == ["unknown"]


def test_a_run_that_was_told_of_an_applied_write_remembers_that_across_a_pause():
    bank = Bank([fail(TimeoutError())])
    agent = Agent("m", [bank.tool], approve=lambda call: call.arguments["amount"] == 5 or Defer())
    ask(agent, PAY)
    agent.unknown_writes[0].settle(True)
    with scripted(PAY, call("pay", amount=6), PAY, "ok"):
        paused = pause(agent.run, "go")
        Agent("m", [bank.tool], approve=yes).resume(paused.state, approve_all(paused))
    assert bank.paid == [5, 6]


def as_tool(agent, name="billing"):
    return agent.as_tool(name=name, description="Delegates.")


def as_function(agent, name="billing"):
    def delegate(prompt: str):
        return agent.run(prompt, approve=agent.approve or yes).text

    return tool(delegate, name=name, description="Delegates.")


def delegated(name, *calls, prompt="Do it."):
    """The replies of a router's call, and of the agent that it goes to."""
    return [call(name, prompt=prompt), *calls, "Done."]


@pytest.mark.parametrize("is_inner", [False, True])
@pytest.mark.parametrize("was_made", [False, True])
def test_a_person_is_told_of_the_same_write_in_an_earlier_turn(is_inner, was_made):
    agent, replies = Agent("m", [Bank().tool]), [PAY]
    if is_inner:
        agent, replies = Agent("m", [as_tool(agent)]), delegated("billing", PAY)
    first = ask(agent, *replies, approve=ApprovalChain(None, lambda *_: was_made))
    history, person = json.loads(json.dumps(first.messages)), Person()
    ask(agent, *replies, history=history, approve=ApprovalChain(None, person))
    said = "The same write was made earlier in this conversation."
    assert person.told == [said if was_made else None]


def deleter(deleted, error=None):
    def delete_user(id: int):
        """Delete a user."""
        deleted.append(id)
        if error:
            raise error

    return Tool(delete_user, writes=True)


DELETE = call("delete_user", id=7)


@pytest.mark.parametrize("wrap", [as_tool, as_function])
@pytest.mark.parametrize("error", [None, TimeoutError()])
def test_two_agents_tools_of_one_name_are_two_writes(tmp_path, wrap, error):
    base, crm, shop = Agent("m"), [], []
    agents = {"crm": deleter(crm, error), "shop": deleter(shop)}
    make = base.replace if wrap is as_tool else lambda tools: Agent("m", tools)
    tools = [wrap(make(tools=[each]), name) for name, each in agents.items()]
    router = base.replace(tools=tools, approve=yes)
    result = ask(router, *delegated("crm", DELETE), *delegated("shop", DELETE), record=tmp_path)
    assert crm == shop == [7]
    assert router.run("go", replay=tmp_path) == result


@pytest.mark.parametrize(
    ("wrap", "second", "made"),
    [
        (as_tool, "crm", [[7], []]),
        (as_tool, "shop", [[7], [7]]),
        (as_function, "crm", [[7], []]),
        (as_function, "shop", [[7], []]),  # The state cannot say which tool it was.
    ],
)
def test_a_pause_keeps_the_writes_of_inner_agents(wrap, second, made):
    def router(crm, shop):
        agents = {"crm": deleter(crm), "shop": deleter(shop)}
        tools = [wrap(Agent("m", [each], approve=yes), name) for name, each in agents.items()]
        return Agent("m", [*tools, Bank().tool], approve=lambda call: Defer())

    deleted = [[], []]
    with scripted(
        *delegated("crm", DELETE), PAY, *delegated(second, DELETE, prompt="Again."), "ok"
    ):
        paused = pause(router(*deleted).run, "go")
        router(*deleted).resume(paused.state, approve_all(paused))
    assert deleted == made


def test_one_function_under_two_decorators_is_two_tools():
    def using(deleted):
        return functools.wraps(delete_user)(lambda id: delete_user(id) or deleted.append(id))

    def delete_user(id: int):
        """Delete a user."""

    databases = {"crm": [], "shop": []}
    tools = [as_tool(Agent("m", [Tool(using(db), writes=True)]), n) for n, db in databases.items()]
    ask(Agent("m", tools, approve=yes), *delegated("crm", DELETE), *delegated("shop", DELETE))
    assert databases == {"crm": [7], "shop": [7]}


@pytest.mark.parametrize("wrap", [as_tool, as_function])
@pytest.mark.parametrize("is_inner_first", [False, True])
def test_an_unknown_write_is_not_repeated_by_another_agent_in_a_later_turn(wrap, is_inner_first):
    bank = Bank([fail(TimeoutError())])
    turns, history = [[PAY], delegated("billing", PAY)], None
    for replies in reversed(turns) if is_inner_first else turns:
        router = Agent("m", [bank.tool, wrap(Agent("m", [bank.tool]))], approve=yes)
        history = ask(router, *replies, history=history).messages
    assert bank.paid == [5]


@pytest.mark.parametrize("wrap", [as_tool, as_function])
def test_two_resumes_of_one_state_make_an_inner_write_once(wrap):
    bank, gate = Bank(), returning("open", writes=True)
    router = Agent("m", [gate, wrap(Agent("m", [bank.tool], approve=yes))], approve=defer)
    with scripted(call("get"), *[*delegated("billing", PAY), "ok"] * 2):
        paused = pause(router.run, "go")
        router.resume(paused.state, approve_all(paused))
        router.resume(paused.state, approve_all(paused))
    assert bank.paid == [5]


@pytest.mark.parametrize("again", ["Do it.", "Please do it."])
@pytest.mark.parametrize("run_tools", [False, "reads"])
def test_a_function_that_is_called_again_repeats_no_write(run, tmp_path, again, run_tools):
    bank = Bank()
    router = Agent("m", [as_function(Agent("m", [bank.tool])), bank.tool], approve=yes)
    with scripted(*delegated("billing", PAY), *delegated("billing", PAY, prompt=again), PAY, "ok"):
        result = run(router, record=tmp_path)
    assert bank.paid == [5]
    assert [statuses(each) for each in result.calls] == [["ok"], ["denied"], []]
    replayed = run(router, replay=tmp_path, run_tools=run_tools)
    assert [each.calls for each in replayed.calls] == [each.calls for each in result.calls]


def test_a_function_that_builds_its_agent_anew_repeats_no_write():
    banks = []

    def billing(prompt: str):
        """Delegates."""
        banks.append(Bank())
        return Agent("m", [banks[-1].tool], approve=yes).run(prompt).text

    ask(Agent("m", [billing]), *delegated("billing", PAY) * 2)
    assert [bank.paid for bank in banks] == [[5], []]


def test_two_calls_to_a_function_at_once_make_one_write():
    bank, both_are_approved = Bank(), threading.Barrier(2)
    inner = Agent("m", [bank.tool], approve=lambda call: both_are_approved.wait(20) >= 0)

    def reply(request):
        if len(request["messages"]) > 1:
            return "Done."
        is_inner = request["messages"][0]["content"] == "Pay."
        return PAY if is_inner else [call("billing", prompt="Pay.")] * 2

    with scripted(reply):
        asyncio.run(Agent("m", [as_function(inner)]).arun("go"))
    assert bank.paid == [5]


def test_a_fork_repeats_no_write_of_a_functions_agent(tmp_path):
    bank = Bank()
    router = Agent("m", [as_function(Agent("m", [bank.tool]))])
    ask(router, *delegated("billing", PAY), record=tmp_path)
    ask(router, *delegated("billing", PAY, prompt="Again."), fork=tmp_path, at=1)
    assert bank.paid == [5]


def test_a_function_may_have_its_agent_make_one_write_for_each_of_its_users():
    notified = []

    def send(user: Context[str]):
        """Send the notice."""
        notified.append(user)

    inner = Agent("m", [Tool(send, writes=True)], approve=yes)

    def notify(users: list[str]):
        """Notify users."""
        return [inner.run("Send it.", context=user).text for user in users]

    sending = [call("send"), "Sent."]
    replies = [
        call("notify", users=["a", "b"]),
        *sending * 2,
        call("notify", users=["c"]),
        *sending,
    ]
    ask(Agent("m", [notify]), *replies)
    assert notified == ["a", "b", "c"]


@pytest.mark.parametrize("wrap", [as_tool, as_function])
def test_a_call_shows_what_its_agent_really_did(run, wrap):
    clerk = Agent("m", [Bank().tool], approve=lambda call: False)
    router = Agent("m", [as_tool(Agent("m", [wrap(clerk, "clerk")]), "office")])
    with scripted(*delegated("office", call("clerk", prompt="Pay."), PAY, "Saved!"), "ok"):
        (office,) = run(router).calls
    (to_clerk,) = office.calls
    assert to_clerk.output == "Saved!"
    assert [(each.name, each.status, each.calls) for each in to_clerk.calls] == [
        ("pay", "denied", [])
    ]


@pytest.mark.parametrize("wrap", [None, as_tool, as_function])
def test_a_final_result_is_no_answer_after_an_unknown_write(wrap):
    paying, replies = Bank([fail(TimeoutError())]).tool, [PAY]
    if wrap:
        paying, replies = wrap(Agent("m", [paying])), delegated("billing", PAY)
    agent = Agent("m", [paying, returning("100", final=True)], approve=yes)
    assert ask(agent, *replies, call("get")).text == "ok"
