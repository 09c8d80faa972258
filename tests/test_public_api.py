"""What a user's editor, type checker and `help()` make of the package."""

import dataclasses
import inspect
import subprocess
import sys

import pytest
from mypy import api as mypy

import ollama_agent
from ollama_agent import Agent, Client, evals, events, testing
from ollama_agent.loop.config import Settings

PROGRAM = """
from typing import Literal, assert_type
from pydantic import BaseModel
from ollama_agent import Agent, Call, Context, Defer, Deny, Message, tool
from ollama_agent.events import Text

class Price(BaseModel):
    rupees: int

@tool(writes=True)
def refund(order: int, user: Context[str]) -> str:
    return user.upper()

async def later(call: Call, user: Context[str]) -> bool | Deny:
    return Deny("no")

agent = Agent("m", [refund], approve=lambda call: Defer()).replace(approve=later)
assert_type(agent.run("x", output=Price).output, Price)
assert_type(agent.resume("x", {"id": True}, output=list[Price]).output, list[Price])
assert_type(agent.stream("x", output=Price).result.messages[0], Message)
agent.run("x", history=agent.run("x").messages).output.anything
agent.replace(modle="x")  # error
agent.run("x", histroy=[])  # error
Agent(approve=lambda call: "yes")  # error
agent.run("x").messages[0]["contnet"]  # error
Text("a").text = "b"  # error
"""


def test_types(tmp_path):
    report, _, _ = mypy.run(
        ["--strict", "--config-file=", f"--cache-dir={tmp_path}", "-c", PROGRAM]
    )
    found = {int(line.split(":")[1]) for line in report.splitlines() if ": error:" in line}
    lines = enumerate(PROGRAM.splitlines(), start=1)
    assert found == {number for number, line in lines if line.endswith("# error")}, report


def test_replace_takes_every_setting():
    fields = {field.name for field in dataclasses.fields(Agent) if field.init} - {"_runtime"}
    assert Settings.__annotations__.keys() == fields
    assert [name for name in fields if name not in Agent.__doc__] == []


@pytest.mark.parametrize("module", [ollama_agent, evals, events, testing])
def test_every_public_class_and_method_has_a_docstring(module):
    names = getattr(module, "__all__", [name for name in vars(module) if name[0] != "_"])
    bare = []
    for name in names:
        value = getattr(module, name)
        if (
            not (inspect.isclass(value) or inspect.isfunction(value))
            or "ollama" not in value.__module__
        ):
            continue
        members = {
            f"{name}.{k}": v
            for k, v in vars(value).items()
            if k[0] != "_" and (inspect.isfunction(v) or isinstance(v, property))
        }
        bare += [
            key
            for key, each in {name: value, **members}.items()
            if not each.__doc__ or each.__doc__.startswith(f"{name}(")
        ]
    assert bare == []


@pytest.mark.parametrize(
    ("mistake", "said"),
    [
        (lambda: Agent().run("x", histroy=[]), r"Agent\.run\(\) .* 'histroy'"),
        (lambda: Agent().astream("x", histroy=[]), r"Agent\.astream\(\) .* 'histroy'"),
        (lambda: Agent().replace(modle="x"), r"Agent\.replace\(\) .* 'modle'"),
        (lambda: Client().chat({}, fork="x"), r"Client\.chat\(\) .* 'fork'"),
    ],
)
def test_an_error_names_what_was_called(mistake, said):
    with pytest.raises(TypeError, match=said):
        mistake()


def test_the_client_loads_nothing_of_the_agent():
    code = "import sys; from ollama_agent import Client; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    packages = {name.split(".")[1] for name in loaded.split() if name.startswith("ollama_agent.")}
    base = {"_util", "errors", "events", "results", "statuses", "writes"}
    for_findings = {"findings", "formats", "images", "tools"}
    assert "pydantic" not in loaded.split()
    assert packages == base | {"backends", "client", "streams", "wire"} | for_findings
