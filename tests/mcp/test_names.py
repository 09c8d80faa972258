import json

import pytest

from ollama_agent import Agent, DefinitionError
from ollama_agent.mcp import mcp_tools
from ollama_agent.mcp.names import Listed, for_model
from ollama_agent.testing import scripted
from tests.support import raw_mcp
from tests.support.helpers import called


@pytest.fixture
def config(tmp_path):
    offers = {"git": ["search", "get_file", "get_log"], "my wiki": ["search", "edit"]}
    return {"mcpServers": {n: raw_mcp.entry(tmp_path, t, name=n) for n, t in offers.items()}}


def test_the_same_name_on_two_servers_reaches_each(config):
    with mcp_tools(config, read_only=["git/get_*", "my_wiki_search"]) as tools:
        assert {tool.name: tool.writes for tool in tools} == {
            "git_search": True,
            "get_file": False,
            "get_log": False,
            "my_wiki_search": False,
            "edit": True,
        }
        answer = called(tools, "my_wiki_search").output
    assert (answer["server"], answer["name"]) == ("my wiki", "search")


@pytest.mark.parametrize(
    ("listed", "names"),
    [
        (["git/find", "my_git/find"], ["git2_find", "my_git_find"]),
        (["a/find", "b/find", "c/a_find"], ["a2_find", "b_find", "a_find"]),
        (["a-b/find", "a.b/find"], ["a_b_find", "a_b2_find"]),
        (["a/x y", "a/x_y"], ["a_x_y", "x_y"]),
    ],
)
def test_a_new_name_is_unique_and_inside_no_other_servers(listed, names):
    assert list(for_model([Listed(*each.split("/")) for each in listed]).values()) == names


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ({"include": "get_*"}, ["get_file", "get_log"]),
        ({"include": ["search"]}, ["git_search", "my_wiki_search"]),
        ({"include": ["git/*", "edit"], "exclude": ["*_log"]}, ["search", "get_file", "edit"]),
        ({"exclude": ["git/*"]}, ["search", "edit"]),
    ],
)
def test_tools_are_chosen_by_pattern_also_on_replay(config, tmp_path, choice, names):
    with mcp_tools(config, **choice) as tools, scripted("Hi"):
        Agent("m", tools).run("go", record=tmp_path / "out")
    with mcp_tools(config, **choice, replay=tmp_path / "out") as recorded:
        assert [tool.name for tool in tools] == [tool.name for tool in recorded] == names


def test_a_server_with_no_chosen_tool_does_not_start(config):
    config["mcpServers"]["broken"] = {"command": "${NOT_SET_ANYWHERE}"}
    with mcp_tools(config, include=["git/search"], read_only=["broken/*"]) as tools:
        assert len(tools) == 1


@pytest.mark.parametrize("keyword", ["include", "exclude", "read_only"])
def test_a_pattern_that_matches_nothing_is_refused(config, keyword):
    opening = mcp_tools(config, **{keyword: ["git/get_lg"]})
    with pytest.raises(DefinitionError, match="closest are: git/get_log"), opening:
        pass


def test_a_tool_cannot_name_itself_into_another_servers_pattern():
    assert not Listed("other", "git/erase").matches("git/*")


def test_choosing_from_the_command_line(config, cli, server, tmp_path):
    (file := tmp_path / "mcp.json").write_text(json.dumps(config))
    flags = ["--mcp", file, "--mcp-include", "git/*", "--mcp-exclude", "get_*", "--dry-run"]
    payload = json.loads(cli("run", "go", "--host", server.url, *flags).stdout)
    assert [tool["function"]["name"] for tool in payload["tools"]] == ["search"]
