from __future__ import annotations

import asyncio
import functools
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal

import pytest

import ollama_agent
from ollama_agent import Agent, Context, Defer, DefinitionError, Tool, tool
from ollama_agent.testing import call, scripted
from tests.support.helpers import Bank, approve_all, fail, pause, statuses, yes

if TYPE_CHECKING:
    from decimal import Decimal


@dataclass
class User:
    name: str
    password: str = "s3cret"


ALICE = User("alice")
SignedIn = Context[User]


def plain(user: Context[User]):
    return user.name


async def asynchronous(user: Context[User]):
    return user.name


def aliased(user: SignedIn):
    return user.name


def qualified(user: ollama_agent.Context[User], /):
    return user.name


def known_only_to_mypy(*, user: Context[Decimal]):
    return user.name


def optional(user: Context[User] | None = None):
    return user and user.name


def quoted(user: "Context[User]"):  # noqa: UP037
    return user.name


def evaluated(user):
    return user.name


evaluated.__annotations__ = {"user": Context[User]}


class Desk:
    def method(self, user: Context[User]):
        return user.name

    __call__ = method


@pytest.mark.parametrize(
    "function",
    [
        *(plain, asynchronous, aliased, qualified, known_only_to_mypy, optional, quoted, evaluated),
        *(Desk(), Desk().method, functools.partial(plain)),
        functools.wraps(plain)(lambda *args, **keywords: plain(*args, **keywords)),
    ],
)
def test_a_tool_gets_the_context_and_the_model_can_neither_see_nor_set_it(run, function):
    agent = Agent("m", [Tool(function, name="who", description="Who.")])
    with scripted(call("who", user={"name": "bob"}), call("who"), "ok") as model:
        result = run(agent, context=ALICE)
    assert (statuses(result), result.calls[1].output) == (["invalid", "ok"], "alice")
    assert not model.requests[0]["tools"][0]["function"]["parameters"].get("properties")


LAZY_HINTS = """
def who(user: Context[OnlyForMypy]) -> OnlyForMypy:
    return user.name

def approve(call: OnlyForMypy, user: Context[OnlyForMypy]):
    return user.name == "alice"
"""


@pytest.mark.skipif(sys.version_info < (3, 14), reason="hints are evaluated at once")
def test_a_lazy_hint_need_not_be_defined():
    exec(compile(LAZY_HINTS, "lazy", "exec", dont_inherit=True), names := {"Context": Context})
    write = tool(names["who"], description="Who.", writes=True, state=names["who"])
    with scripted(call("who"), "ok"):
        result = Agent("m", [write], approve=names["approve"]).run("go", context=ALICE)
    assert result.calls[0].output == "alice"


def test_the_word_context_in_a_hint_is_only_a_word():
    def note(text: Annotated[str, "Context for the reader"], kind: Literal["Context", "Other"]):
        """Take a note."""

    assert list(Tool(note).parameters["properties"]) == ["text", "kind"]


Tree = list["Tree"]


def test_a_hint_may_refer_to_itself():
    def approve(call, seen: Tree = ()):
        return True

    with scripted(call("pay", amount=5), "ok"):
        assert statuses(Agent("m", [Bank().tool], approve=approve).run("go")) == ["ok"]


def test_approve_state_reconcile_and_system_get_it_too(run):
    seen = {}

    def noting(role, answer):
        def function(call=None, *, user: Context[User], **arguments):
            seen[role] = user
            return answer

        return function

    guards = {"state": noting("state", 0), "reconcile": noting("reconcile", True)}
    bank = Bank([fail(TimeoutError())], **guards)
    agent = Agent("m", [bank.tool], approve=noting("approve", True), system=noting("system", "Hi"))
    with scripted(call("pay", amount=5), call("pay", amount=5), "ok") as model:
        run(agent, context=ALICE)
    assert seen == dict.fromkeys(["system", "state", "approve", "reconcile"], ALICE)
    assert model.requests[0]["messages"][0] == {"role": "system", "content": "Hi"}


def test_a_lambda_guard_gets_it_under_the_tools_name_for_it():
    seen = []
    write = tool(plain, description="Who.", writes=True, state=lambda user: seen.append(user))
    with scripted(call("plain"), "ok"):
        Agent("m", [write], approve=yes).run("go", context=ALICE)
    assert seen == [ALICE, ALICE]


@pytest.mark.parametrize(
    "settings",
    [
        {"tools": [tool(plain, description="Who.")]},
        {"tools": [Bank(state=plain).tool]},
        {"tools": [Bank(reconcile=plain).tool]},
        {"approve": plain},
        {"system": asynchronous},
    ],
)
def test_a_missing_context_is_an_error_before_anything_is_sent(server, run, settings):
    with pytest.raises(DefinitionError, match="needs a context"):
        run(Agent("m", host=server.url, **settings))
    assert server.headers == []


@pytest.mark.parametrize(("context", "told"), [(None, "'default'"), (0, "0"), ({}, "{}")])
def test_only_none_is_no_context(context, told):
    def show(given: Context[object] = "default"):
        """Show."""
        return repr(given)

    with scripted(call("show"), "ok"):
        assert Agent("m", [show]).run("go", context=context).calls[0].output == told


def test_it_is_in_no_state_fixture_or_log_and_a_resume_needs_it_again(run, tmp_path, caplog):
    caplog.set_level("DEBUG")
    write = tool(plain, description="Who.", writes=True, state=lambda user: user)
    agent, options = Agent("m", [write], approve=lambda c: Defer()), {"record": tmp_path / "f"}
    with scripted(call("plain"), "ok"):
        paused = pause(run, agent, context=ALICE, **options)
        with pytest.raises(DefinitionError, match="needs a context"):
            run.resume(agent, paused.state, approve_all(paused))
        result = run.resume(agent, paused.state, approve_all(paused), context=ALICE, **options)
    files = [file.read_text() for file in tmp_path.rglob("*.*json")]
    assert result.calls[0].output == "alice"
    assert "s3cret" not in "".join([paused.state, caplog.text, *files])


def test_concurrent_runs_keep_their_own():
    agent, names = Agent("m", [tool(plain, description="Who.")]), list("abcdefgh")

    async def everyone():
        return await asyncio.gather(*(agent.arun("go", context=User(name)) for name in names))

    with scripted(lambda request: call("plain") if len(request["messages"]) == 1 else "ok"):
        assert [result.calls[0].output for result in asyncio.run(everyone())] == names


def test_one_run_can_override_approve_and_options(run):
    agent = Agent("m", [Bank().tool], options={"seed": 1, "temperature": 0})
    with scripted(*[call("pay", amount=5), "ok"] * 2) as model:
        assert statuses(run(agent, approve=yes, options={"seed": 2})) == ["ok"]
        assert statuses(run(agent)) == ["denied"]
    sent = [request["options"] for request in model.requests[::2]]
    assert sent == [{"seed": 2, "temperature": 0}, {"seed": 1, "temperature": 0}]
