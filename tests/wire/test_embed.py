"""`Client.embed`, alone and inside a tool."""

import asyncio

import pytest

from ollama_agent import Agent, Client, IncompleteReply, ModelNotFound, Player, ReplayMismatch
from ollama_agent.testing import ScriptError, call, embeddings, error, scripted

PAYLOAD = {"model": "e", "input": ["a", "b"]}
VECTORS = [[0.5, 1.0], [0.25, 0.0]]


@pytest.fixture(params=["embed", "aembed"])
def embed(request):
    if request.param == "embed":
        return Client().embed
    return lambda *args, **options: asyncio.run(Client().aembed(*args, **options))


def test_it_is_scripted_recorded_and_replayed(embed, cli, tmp_path):
    with scripted(embeddings(*VECTORS)) as model:
        assert embed(PAYLOAD, record=tmp_path)["embeddings"] == VECTORS
    assert model.requests == [PAYLOAD]
    assert embed(PAYLOAD, replay=tmp_path)["embeddings"] == VECTORS
    assert "2 embeddings of 2 dimensions" in cli("show", tmp_path).stdout
    with pytest.raises(ReplayMismatch, match=r"input\[1\]"):
        embed(PAYLOAD | {"input": ["a", "c"]}, replay=tmp_path)
    with pytest.raises(ReplayMismatch, match="never requested"):
        Player(tmp_path).check_all_used()


def test_nothing_fails_silently(embed):
    with scripted(embeddings([1.0]), error(404, 'model "e" not found'), embeddings()):
        with pytest.raises(IncompleteReply, match="each of 2 inputs"):
            embed(PAYLOAD)
        with pytest.raises(ModelNotFound):
            embed(PAYLOAD)
        with pytest.warns(UserWarning, match="ignores the field 'prompt'"):
            embed({"model": "e", "prompt": "a"})


def test_a_script_must_fit_the_endpoint(embed):
    with pytest.raises(ScriptError, match="/api/embed"), scripted("Hi"):
        embed(PAYLOAD)


@pytest.mark.parametrize("run_tools", [False, True])
def test_inside_a_tool_it_is_part_of_the_run(run, tmp_path, run_tools):
    def search(query: str) -> list:
        """Search."""
        return Client().embed({"model": "e", "input": query})["embeddings"]

    with scripted(call("search", query="a"), embeddings([0.5]), "Found."):
        recorded = run(Agent("m", [search]), record=tmp_path)
    assert run(Agent("m", [search]), replay=tmp_path, run_tools=run_tools) == recorded
    assert (recorded.calls[0].output, recorded.usage.requests) == ([[0.5]], 3)
