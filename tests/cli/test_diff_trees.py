import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from ollama_agent import Agent, examples, tool
from ollama_agent.testing import call, scripted

needs_git = pytest.mark.skipif(not shutil.which("git"), reason="needs git")


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def record(path, description="Price it.", item="hat", answer="Done", system=None):
    price = tool(lambda item: "5", name="price", description=description)
    with scripted(call("price", item=item), answer):
        Agent("m", [price], system=system).run(f"Question {Path(path).name}", record=path)


def git(*args):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    return subprocess.check_output(["git", *identity, *args], text=True)


def commit():
    git("init", "-q")
    git("add", ".")
    git("commit", "-qm", "Record")


def test_a_shared_change_is_listed_once_after_the_changed_calls(cli):
    for number in range(12):
        record(f"a/t/{number:02}")
        record(f"b/t/{number:02}", "Price this.", item="cap" if number == 11 else "hat")
    for path in ("a/gone", "b/new", "a/same", "b/same"):
        record(path)
    done = cli("diff", "a", "b")
    assert done.exit_code == 1
    assert done.stdout.splitlines() == [
        "12 fixtures changed, 1 added, 1 removed, 1 unchanged.",
        "",
        "The model's calls changed in 1 fixture",
        "  t/11",
        '    - price(item="hat")',
        '    + price(item="cap")',
        "",
        "Changes, the commonest first",
        "  12 fixtures (t/00, t/01, t/02 and 9 more): "
        "request tools[0].function.description (price)",
        '    - "Price it."',
        '    + "Price this."',
        "  t/11: response message.tool_calls[0].function.arguments.item",
        '    - "hat"',
        '    + "cap"',
        *("", "Added", "  new", "", "Removed", "  gone"),
    ]
    summary = json.loads(cli("diff", "a", "b", "--json").stdout)
    assert (summary["changed"][0], summary["changes"][0]["count"]) == ("t/11", 12)
    assert cli("diff", "a", "a").stdout == "No differences in 14 fixtures.\n"


def test_changed_calls_are_listed_even_if_the_responses_change_is_ignored(cli):
    record("a/t", item="hat")
    record("b/t", item="cap")
    done = cli("diff", "a", "b", "--ignore", "message.tool_calls", "--json")
    assert [each["fixtures"] for each in json.loads(done.stdout)["calls"]] == [["t"]]


def test_one_edit_to_long_texts_that_differ_elsewhere_is_one_change(cli):
    for tree, word in (("a", "kind"), ("b", "terse")):
        for name in "xy":
            record(f"{tree}/{name}", system=f"Shop {name}. {'Sell well. ' * 20} Be {word}.")
    assert [
        each["count"] for each in json.loads(cli("diff", "a", "b", "--json").stdout)["changes"]
    ] == [2]


def test_a_long_summary_says_what_it_leaves_out(cli):
    for number in range(12):
        record(f"a/{number}")
        record(f"b/{number}", answer=f"Answer {number}")
    assert "and 2 more (--all" in cli("diff", "a", "b").stdout
    assert cli("diff", "a", "b", "--all").stdout.count("Answer") == 12


def test_a_damaged_fixture_is_named_and_the_rest_compared(cli):
    for path in ("a/x", "a/y", "b/x"):
        record(path)
    record("b/y", answer="Other")
    Path("b/x/001.request.json").write_text("<<<<<<< HEAD")
    done = cli("diff", "a", "b")
    assert (done.exit_code, "001.request.json" in done.stdout, "Other" in done.stdout) == (
        2,
        True,
        True,
    )


def test_folders_without_fixtures_are_not_the_same(cli):
    Path("a").mkdir()
    assert cli("diff", "a", "a").exit_code == 2


@pytest.mark.parametrize("paths", [("a", "b"), ("a/@all", "b/@all")])
def test_markdown_keeps_model_text_inside_its_fence(cli, paths):
    record("a/@all")
    record("b/@all", answer="````\n@all <img src=x> \r```")
    head, fenced, tail = cli("diff", *paths, "--markdown").stdout.split("\n`````")
    assert ("@all" in head, "<img" in fenced, tail) == (False, True, "\n")
    assert all(line[0] in "#-+" for line in fenced.splitlines()[1:])


@needs_git
def test_against_a_revision(cli, monkeypatch):
    for name in ("kept", "changed [é]", "gone"):
        record(f"fixtures/{name}")
    commit()
    record("fixtures/changed [é]", answer="Other")
    record("fixtures/new")
    shutil.rmtree("fixtures/gone")
    status = git("status", "--short")

    def headline(path):
        done = cli("diff", "--git", "HEAD", path)
        return done.exit_code, done.stdout.partition("\n")[0]

    whole = 1, "1 fixture changed, 1 added, 1 removed, 1 unchanged."
    assert headline("fixtures") == headline(".") == headline(Path.cwd() / "fixtures") == whole
    assert git("status", "--short") == status
    monkeypatch.chdir("fixtures")
    assert headline("kept") == (0, "No differences.")
    assert headline("changed [é]")[1].startswith("First difference at step 2")
    assert headline("changed [é]/002.response.json") == (1, "The files differ.")
    assert headline("new") == (1, "0 fixtures changed, 1 added.")
    assert headline("gone") == (1, "0 fixtures changed, 1 removed.")


@needs_git
def test_git_errors_name_the_cause(cli, monkeypatch, tmp_path):
    def error(revision, path):
        done = cli("diff", f"--git={revision}", path)
        assert done.exit_code == 2
        return done.stderr

    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    record("f")
    assert "not in a git repository" in error("HEAD", "f")
    Path("f/manifest.json").write_text("{")
    commit()
    assert "no revision 'nope'" in error("nope", "f")
    assert "no revision '--all'" in error("--all", "f")
    assert "HEAD:f/manifest.json" in error("HEAD", "f")
    assert "no fixture or file at HEAD:absent" in error("HEAD", "absent")


@needs_git
def test_with_textconv_git_diff_shows_only_what_was_said():
    shutil.copytree(examples.FIXTURES / "shoes", "fixtures/f")
    Path(".gitattributes").write_text("fixtures/** -text diff=ollama\n")
    commit()
    shutil.copytree(examples.FIXTURES / "hat", "fixtures/f", dirs_exist_ok=True)
    command = f"{shlex.quote(sys.executable)} -m ollama_agent textconv"
    shown = git("-c", f"diff.ollama.textconv={command}", "diff", "-U0", "fixtures/f/001.*")
    changed = [line for line in shown.splitlines() if line.startswith(("- ", "+ "))]
    assert [line[1:].strip() for line in changed] == [
        'content: "How much are the shoes?"',
        'content: "How much is the hat?"',
        'item: "shoes"',
        'item: "hat"',
    ]


def test_textconv_passes_on_what_it_cannot_parse(cli):
    Path("file").write_bytes(b"<html>\n\xff")
    done = cli("textconv", "file")
    assert (done.exit_code, "<html>" in done.stdout) == (0, True)
