"""The manual's examples, run against recordings of the test model."""

import inspect
import json
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest

from ollama_agent import examples
from ollama_agent.cli import main
from tests.support.helpers import STDIO

ROOT = Path(__file__).parents[1]
PAGES = {page.stem.lower(): page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page].read_text(), re.S)


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    shutil.copytree(examples.FIXTURES, tmp_path / "fixtures")
    (tmp_path / "mcp.json").write_text(json.dumps(STDIO))
    monkeypatch.chdir(tmp_path)


def recorded_unless_scripted(page):
    is_scripted = all("scripted(" in block for block in blocks(page, "python"))
    marker = pytest.mark.ollama(run_tools=page == "delegation")  # Its search must embed.
    return pytest.param(page, marks=() if is_scripted else marker)


@pytest.mark.parametrize(
    "page", [recorded_unless_scripted(page) for page in PAGES if blocks(page, "python")]
)
def test_python(page, request):
    names = {"__name__": "example"}
    for block in blocks(page, "python"):
        exec(block.replace("qwen2.5:7b", examples.RECORDED_MODEL), names)
    for name, test in names.items():
        if name.startswith("test_"):
            test(*map(request.getfixturevalue, inspect.signature(test).parameters))


def test_offline_commands(cli, server, monkeypatch):
    monkeypatch.setenv("OLLAMA_HOST", server.url)
    for line in blocks("cli", "sh")[0].splitlines():
        assert cli(*shlex.split(line)[1:]).exit_code == 0
    command, _, output = blocks("diff", "console")[0].partition("\n")
    assert cli(*shlex.split(command)[2:]).stdout.startswith(output)


def test_the_findings_of_the_faulty_payload(cli):
    Path("request.json").write_text(blocks("findings", "json")[0])
    command, _, output = blocks("findings", "console")[0].partition("\n")
    assert cli(*shlex.split(command)[2:]).stdout.endswith(output)


def test_every_rule_is_listed():
    source = "".join(file.read_text() for file in ROOT.glob("ollama_agent/findings/*.py"))
    rules = set(re.findall(r'Finding\(\s*"([a-z-]+)"', source))
    table = PAGES["findings"].read_text().partition("## The rules")[2]
    assert set(re.findall(r"`([a-z]+(?:-[a-z]+)+)`", table)) == rules


@pytest.mark.parametrize("page", PAGES.values(), ids=PAGES)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles
            ]


def test_the_api_reference_is_current():
    page = runpy.run_path(ROOT / "scripts/api_reference.py")["page"]()
    assert PAGES["api"].read_text() == page, "Run: python scripts/api_reference.py"


def test_every_command_is_in_the_manual():
    listed = re.findall(r"^\| `([a-z]+)", PAGES["cli"].read_text(), re.M)
    assert set(listed) == set(main.commands)
