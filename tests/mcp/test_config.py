import json
from pathlib import Path

import pytest
from hypothesis import given

from ollama_agent import DefinitionError
from ollama_agent.mcp import config, mcp_tools
from ollama_agent.mcp.config import McpConfig
from tests.support import raw_mcp
from tests.support.helpers import JSON, called

RUN = {"command": "npx", "args": ["-y"]}


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLOR", "red")


def saved(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text if isinstance(text, str) else json.dumps(text), "utf-8-sig")
    return path


@pytest.mark.parametrize(
    "document",
    [
        {"mcpServers": {"a": RUN, "off": RUN | {"disabled": True}}},
        {"a": RUN, "off": RUN | {"disabled": True}},
        {"mcpServers": {"a": RUN, "Off": RUN}, "mcp": {"excluded": ["off"]}},
        {"mcpServers": {"a": RUN, "b": RUN}, "mcp": {"allowed": ["a", "b"], "excluded": ["b"]}},
        {"mcpServers": {"a": RUN, "b": RUN}, "mcp": {"allowed": ["a"]}},
        {"mcpServers": {"a": RUN, "b": RUN}, "excludeMCPServers": ["b"]},
        {"servers": {"a": RUN | {"type": "stdio"}}, "inputs": []},
        {"editor.fontSize": 12, "mcp": {"servers": {"a": RUN}}},
        {"context_servers": {"a": RUN, "off": {"enabled": False}}},
        {"context_servers": {"a": {"command": {"path": "npx", "args": ["-y"], "env": None}}}},
    ],
)
def test_each_clients_layout(document):
    read = McpConfig(document)
    assert (read.names, read.server("a").entry.command, read.server("a").entry.args) == (
        ["a"],
        "npx",
        ["-y"],
    )


def test_claude_codes_servers_for_this_project(tmp_path):
    here = {"mcpServers": {"local": RUN}, "disabledMcpServers": ["off"]}
    projects = {str(tmp_path): here, "/elsewhere": {"mcpServers": {"other": RUN}}}
    document = {"mcpServers": {"user": RUN, "off": RUN}, "projects": projects}
    assert McpConfig(document).names == ["user", "local"]


@pytest.mark.parametrize("key", ["url", "serverUrl", "httpUrl"])
def test_each_clients_word_for_the_url(key):
    assert McpConfig({"mcpServers": {"a": {key: "http://h"}}}).server("a").entry.url == "http://h"


def test_a_vs_code_file_with_comments_inputs_and_an_env_file(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_REGION", "north")
    env = {"X_A": "${input:my-region}", "X_B": "${input:size}", "X_C": 3, "X_GONE": None}
    entry = raw_mcp.entry(tmp_path, ["a", "b"], env=env, envFile="${workspaceFolder}/.env")
    saved("work/.env", "# Comment\r\nexport X_D='a b'\r\nX_C=lost\r\nX_GONE=1\r\n")
    text = f"""// Mine\r
    {{"inputs": [{{"id": "my-region"}}, {{"id": "size", "default": "//big,]"}},], /* " */
      "servers": {{"raw": {json.dumps(entry | {"disabledTools": ["b"]})}, // Last
    }}}}"""
    with mcp_tools(saved("work/.vscode/mcp.json", text)) as tools:
        seen = called(tools, "a").output
    assert seen["env"] == {"X_A": "north", "X_B": "//big,]", "X_C": "3", "X_D": "a b"}
    assert (seen["cwd"], len(tools)) == (str(tmp_path / "work"), 1)


def filled(text, path="app/.cursor/mcp.json"):
    document = {"mcpServers": {"a": {"command": "x", "args": [text]}}}
    return McpConfig(saved(path, document)).server("a").entry.args[0]


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("${COLOR} ${env:COLOR}", "red red"),
        ("${COLOR:-blue} ${UNSET:-http://h:1} ${env:UNSET:-}.", "red http://h:1 ."),
        ("${workspaceFolderBasename}${/}${pathSeparator}", "app//"),
        ("${userHome}", str(Path.home())),
        ("${file:value.txt}", "${COLOR}"),
        ("$COLOR a~/b ~c ${", "$COLOR a~/b ~c ${"),
        ("~/server.py", f"{Path.home()}/server.py"),
    ],
)
def test_variables(text, value):
    saved("app/value.txt", "${COLOR}\n")
    assert filled(text) == value


def test_only_geminis_file_has_bare_variables():
    assert filled("$COLOR", ".gemini/settings.json") == "red"


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("${env:UNSET}", "variable 'UNSET'"),
        ("${input:api-key}", "Set the variable API_KEY"),
        ("Bearer ${user_config.key}", r"has \$\{user_config.key\}, which"),
        ("${{ secrets.KEY }}", r"has \$\{\{ secrets.KEY \}\}, which"),
        ("${A:-${COLOR}}", "no form of variable"),
        ("${command:pick}", "Only an editor"),
        ("${file:absent}", "Cannot read absent"),
        (["nested"], r"wrong `args\[0\]`"),
    ],
)
def test_what_cannot_be_filled_in_is_named(text, said):
    with pytest.raises(DefinitionError, match=said):
        filled(text)


def test_a_syntax_error_has_its_line_despite_comments():
    with pytest.raises(DefinitionError, match="line 3"):
        McpConfig(saved("mcp.json", "/* a\n b */ {\n oops }"))


@given(JSON)
def test_comments_change_no_value(tmp_path_factory, value):
    text = json.dumps([value, "/* // ,]"], indent=1).replace("\n", ' // "\n/* , */')
    (file := tmp_path_factory.getbasetemp() / "any.json").write_text(text[:-1] + ",]")
    assert config._read(file) == json.loads(json.dumps([value, "/* // ,]"]))


def test_a_zed_extension_leaves_the_other_servers():
    with pytest.warns(UserWarning, match="'db' is left out"):
        assert McpConfig({"context_servers": {"db": {"settings": {}}, "a": RUN}}).names == ["a"]


def test_a_list_that_rules_out_is_never_passed_over():
    assert McpConfig({"mcpServers": {"a": RUN}, "mcp": {"allowed": []}}).names == []
    with pytest.raises(DefinitionError, match=r"`excluded` .* must be a list"):
        McpConfig({"mcpServers": {"a": RUN}, "mcp": {"excluded": "a"}})


@pytest.mark.parametrize(
    "text",
    [
        '[mcp_servers.a]\ncommand = "npx"',
        {"mcp": {"a": {"type": "local", "command": ["npx"]}}},
        {"mcpServers": [RUN | {"name": "a"}]},
        {"a": {"command": ["npx"]}},
    ],
)
def test_another_format_is_shown_the_form_that_is_read(text):
    with pytest.raises(DefinitionError, match=r'must look like \{"mcpServers"'):
        McpConfig(saved("other", text)).server("a")
