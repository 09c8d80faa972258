"""No replay passes, and no diff says "No differences", when something has changed."""

import copy
import json
import random
import shutil
import subprocess
from dataclasses import dataclass, field
from datetime import datetime
from typing import Annotated

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import AfterValidator, BaseModel, Field

from ollama_agent import OllamaError, Player, Recorder, ReplayMismatch, Tool, examples
from ollama_agent._util.text import spell_path
from ollama_agent.calling import recovery
from ollama_agent.diffing.change import Change
from ollama_agent.recording.manifest import Lookup
from ollama_agent.recording.store import load
from tests.support.fake import CAPTURES, Say, call, error
from tests.support.helpers import PAY, Bank, approve_all, defer, files_of, pause, plus, yes

SHOES = examples.FIXTURES / "shoes"
CHAT = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}
V1 = "http://localhost:11434/v1/chat/completions"


def paying(factor):
    def pay(amount: Annotated[int, AfterValidator(lambda amount: amount * factor)]) -> str:
        """Pay."""
        return "paid"

    return Tool(pay, writes=True)


@pytest.mark.parametrize("factors", [(1, 100), (100, 1), (10, 100)])
def test_a_tool_that_gets_other_arguments_differs(server, make, run, cli, tmp_path, factors):
    old, new = (make(paying(factor), approve=yes) for factor in factors)
    server.script(PAY, "Done.", PAY, "Done.")
    run(old, record=tmp_path / "old")
    run(new, record=tmp_path / "new")
    shown = f"- {5 * factors[0]}\n  + {5 * factors[1]}"
    assert run(old, replay=tmp_path / "old").text == "Done."
    with pytest.raises(ReplayMismatch, match="pay gets other arguments") as caught:
        run(new, replay=tmp_path / "old", run_tools=True)
    assert f"arguments.amount\n  {shown}" in str(caught.value)
    found = cli("diff", tmp_path / "old", tmp_path / "new")
    assert found.exit_code == 1 and shown in found.output.replace("    ", "  ")
    assert run(new, replay=Player(tmp_path / "old", ignore="arguments.amount")).text == "Done."


class Note(BaseModel):
    tags: set[str]
    made: datetime = Field(default_factory=datetime.now)


@dataclass
class Stamp:
    name: str
    made: datetime = field(default_factory=datetime.now)


def test_what_a_tool_fills_in_or_does_to_its_arguments_is_no_difference(server, make, tmp_path):
    def keep(note: Note, stamps: list[Stamp]) -> str:
        """Keep."""
        stamps.clear()
        return "kept"

    server.script(call("keep", note={"tags": [*"cab"]}, stamps=[{"name": "x"}]), "Done.")
    make(keep).run("go", record=tmp_path)
    assert make(keep).run("go", replay=tmp_path).text == "Done."


@pytest.mark.parametrize("was_repeatable", [True, False])
def test_the_rule_on_repeats_is_checked_with_no_tool_running(
    server, make, run, tmp_path, was_repeatable
):
    old, new = (
        make(Bank(repeatable=r).tool, approve=yes) for r in (was_repeatable, not was_repeatable)
    )
    server.script(PAY, PAY, "Done.")
    run(old, record=tmp_path)
    assert run(old, replay=tmp_path).text == "Done."
    with pytest.raises(ReplayMismatch, match="repeated write"):
        run(new, replay=tmp_path)


def test_a_call_that_is_refused_now_differs_at_its_own_step(server, make, tmp_path):
    server.script(PAY)
    pause(make(paying(1), approve=defer).run, "go", record=tmp_path)
    with pytest.raises(ReplayMismatch, match="is refused now"):
        make(paying(None), approve=defer).run("go", replay=Player(tmp_path))


def test_an_answer_that_is_read_in_another_way_differs(server, make, cli, tmp_path, monkeypatch):
    server.script("Hello", "Hello")
    make().run("go", record=tmp_path / "a")
    monkeypatch.setattr(recovery, "parse", lambda *_: recovery.ParsedReply("Hell"))
    with pytest.raises(ReplayMismatch, match=r'reading\.text\n  - "Hello"'):
        make().run("go", replay=tmp_path / "a")
    make().run("go", record=tmp_path / "b")
    assert '+ "Hell"' in cli("diff", tmp_path / "a", tmp_path / "b").output


@pytest.mark.parametrize("faults", [set(), {"garbled"}, {"forgetful"}])
def test_required_may_come_in_another_order(server, make, cli, tmp_path, faults):
    def agent(*required):
        parameters = {
            "properties": {name: {"type": "integer"} for name in "xyz"},
            "required": [*required],
        }
        return make(
            Tool.from_schema(
                {"name": "plus", "description": "Add.", "parameters": parameters}, plus
            )
        )

    server.faults = faults
    server.script(call("plus", x=1, y=2), "Three.")
    agent("x", "y").run("go", record=tmp_path)
    assert agent("y", "x").run("go", replay=tmp_path).text == "Three."
    with pytest.raises(ReplayMismatch):
        agent("x").run("go", replay=tmp_path)


def places(value, path=()):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (*path, key)
            yield from places(value[key], (*path, key))


def changed(value, path, rng):
    """Return a copy with one change at `path`, and a mark that a report of it must hold."""
    holder = edited = copy.deepcopy(value)
    for key in path[:-1]:
        holder = holder[key]
    old = holder[path[-1]]
    if isinstance(old, str):
        at = rng.randint(0, len(old))
        holder[path[-1]] = f"{old[:at]}QQ{old[at:]}"
    elif isinstance(old, bool):
        holder[path[-1]] = not old
        return edited, json.dumps(not old)
    elif isinstance(old, dict):
        old["QQ"] = 1
    elif isinstance(old, list):
        old.insert(rng.randint(0, len(old)), rng.choice([*old[:1], "QQ"]))
        return edited, "+ "
    else:
        holder[path[-1]] = 98765
        return edited, "98765"
    return edited, "QQ"


IGNORED = {"id", "tool_call_id", "call_id", "tool_use_id", "created", "created_at", "completed_at"}
IGNORED |= {"logprobs", "stream", "stream_options", "usage", "context"}


def recordings(server, make, folder):
    system = "\n".join(f"Rule {number}: be kind." for number in range(40))
    tools = plus, paying(100)
    server.script(Say("Hm.", [("plus", {"x": 1, "y": 2}), ("pay", {"amount": 5})], "So."), "Done.")
    make(*tools, system=system, approve=yes, options={"seed": 1}).run("go", record=folder)
    whole = (each for each in sorted((CAPTURES / "endpoints").iterdir()) if each.is_dir())
    return [folder, SHOES, *(each for each in whole if (each / "001.response.json").exists())]


@pytest.mark.parametrize("seed", range(4))
def test_any_single_change_is_shown(server, make, cli, tmp_path, seed):
    rng, tried = random.Random(seed), 0
    for source in recordings(server, make, tmp_path / "own"):
        shutil.copytree(source, copied := tmp_path / "copy", dirs_exist_ok=True)
        for file in sorted(copied.glob("*.json")):
            value = json.loads(saved := file.read_bytes())
            paths = [p for p in places(value) if not (IGNORED & {*p} or "_duration" in str(p[0]))]
            if file.name == "manifest.json":
                kept = {"arguments", "content", "name"}
                paths = [p for p in paths if p[2:3] == ("calls",) and kept & {*p[4:5]}]
            for path in rng.sample(paths, min(6, len(paths))):
                edited, mark = changed(value, path, rng)
                file.write_text(json.dumps(edited))
                found, where = (
                    cli("diff", source, copied),
                    (source.name, file.name, spell_path(path)),
                )
                # An edit may leave no readable reply, and that is reported too.
                assert found.exit_code == 1 or "Restore it" in found.stderr, where
                if (
                    found.exit_code == 1
                    and "request" in file.name
                    and load(source).steps[0].is_chat
                ):
                    assert mark in found.stdout, where
                tried += 1
            file.write_bytes(saved)
        shutil.rmtree(copied)
    assert tried > 100


def test_every_edit_of_a_long_text_is_shown_by_line(server, make, cli, tmp_path):
    lines = [f"Rule {number}: be kind." for number in range(1, 41)]
    edited = [
        line.replace("kind", "calm") if at in (2, 20, 38) else line
        for at, line in enumerate(lines, 1)
    ]
    server.script("Hi", "Hi")
    for name, text in (("a", lines), ("b", edited)):
        make(system="\n".join(text)).run("go", record=tmp_path / name / "f")
    with pytest.raises(ReplayMismatch) as caught:
        make(system="\n".join(edited)).run("go", replay=tmp_path / "a/f")
    pairs = [(tmp_path / "a/f", tmp_path / "b/f"), (tmp_path / "a", tmp_path / "b", "--markdown")]
    for shown in (str(caught.value), *(cli("diff", *pair).stdout for pair in pairs)):
        rows = [row.strip() for row in shown.splitlines()]
        for at in (2, 20, 38):
            start = rows.index(f"@ line {at}")
            assert rows[start + 1 : start + 3] == [f'- "{lines[at - 1]}"', f'+ "{edited[at - 1]}"']
        assert "Rule 3:" not in shown


@given(st.sampled_from([" ", "\n", ". \n"]), st.sets(st.integers(0, 299), min_size=1, max_size=9))
def test_each_changed_word_is_in_the_rows(separator, edited):
    old = [f"word{number % 7}" for number in range(300)]
    new = [f"new{at}x" if at in edited else word for at, word in enumerate(old)]
    rows = Change((), separator.join(old), separator.join(new)).rows()
    added = "".join(row for row in rows if row.startswith("+"))
    assert all(f"new{at}x" in added for at in edited) and len(added) < 100 * len(edited)


@pytest.fixture
def diff(cli, tmp_path):
    def of(*texts):
        for name, text in zip("ab", texts, strict=True):
            (tmp_path / name).write_text(text if isinstance(text, str) else json.dumps(text))
        return cli("diff", tmp_path / "a", tmp_path / "b")

    return of


def curl(url, body):
    return f"curl {url} -d '{json.dumps(body)}'"


@pytest.mark.parametrize(
    "setting", [{"think": False}, {"format": "json"}, {"keep_alive": 0}, {"options": {"top_k": 5}}]
)
@pytest.mark.parametrize("form", [curl, lambda url, body: f"INFO POST {url} {json.dumps(body)}"])
def test_a_setting_that_an_endpoint_drops_is_pointed_out(diff, cli, tmp_path, setting, form):
    sent = setting.get("options", setting)
    found = diff(form("http://localhost:11434/api/chat", CHAT | setting), form(V1, CHAT | sent))
    assert found.exit_code == 1
    assert f"{min(sent)} (Ollama ignores it on /v1/chat/completions)" in found.stdout
    assert f"ignores the field '{min(sent)}' on /v1/chat" in cli("show", tmp_path / "b").stdout


def test_a_setting_in_the_wrong_place_is_pointed_out(diff):
    found = diff(CHAT | {"options": {"temperature": 0}}, CHAT | {"temperature": 0})
    assert "temperature (Ollama ignores it on /api/chat)" in found.stdout
    assert "put it inside `options`" in found.stdout


@pytest.mark.parametrize(
    "url", [V1, "https://gateway.example/ollama/chat/completions?x=1", '"$BASE/chat/completions"']
)
def test_a_command_names_its_endpoint_and_equals_its_own_body(diff, url):
    body = CHAT | {"temperature": 0, "think": False}
    found = diff(curl(url, body), body)
    assert (found.exit_code, "as /v1/chat/completions" in found.stderr) == (0, True)
    assert diff(curl(url, CHAT | {"seed": 1}), CHAT | {"options": {"seed": 1}}).exit_code == 0


def test_an_address_in_a_prompt_names_no_endpoint(diff):
    body = {"model": "m", "messages": [{"role": "user", "content": f"What is {V1} for?"}]}
    assert "/v1" not in diff(f"sent {json.dumps(body)}", body).stderr


@pytest.mark.parametrize(
    "form",
    [
        lambda reply: {"level": "info", "request": CHAT, "response": reply},
        lambda reply: {"level": "info", "request": CHAT, "response": reply["message"]["content"]},
        lambda reply: f"> {json.dumps(CHAT)}\n< {json.dumps(reply)}",
    ],
)
def test_logs_of_one_request_differ_in_their_responses(diff, form):
    def log(text, time):
        return form({"message": {"content": text}, "done": True, "created_at": time})

    assert diff(log("Yes", "1"), log("Yes", "2")).exit_code == 0
    found = diff(log("Yes", "1"), log("No", "1"))
    assert found.exit_code == 1 and '+ "No"' in found.stdout


def test_arguments_as_text_differ_where_no_endpoint_is_named(diff):
    def request(arguments):
        made = {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"function": {"name": "f", "arguments": arguments}}],
        }
        return CHAT | {"messages": [*CHAT["messages"], made]}

    found = diff(request({"x": 1}), request('{"x": 1}'))
    assert found.exit_code == 1 and "function.arguments" in found.stdout
    assert diff(request({"x": 1}), curl(V1, request('{"x": 1}'))).exit_code == 0


def test_what_people_paste_is_read_or_gets_advice(diff):
    for body in (CHAT, json.dumps(CHAT)):
        assert diff({"request": {"body": body}}, CHAT).exit_code == 0
    chunks = Say("One two").chunks(CHAT)
    assert (
        diff(
            "\n".join(map(repr, chunks)), Say("One two").chunks(CHAT | {"stream": False})[0]
        ).exit_code
        == 0
    )
    printed = "model='m' done=True message=Message(tool_calls=[Call(arguments={'a': 1})])"
    assert "model_dump_json()" in diff(printed, CHAT).stderr


def git(folder, *arguments):
    identity = "-c", "user.name=test", "-c", "user.email=test@example.com"
    subprocess.run(["git", *identity, *arguments], cwd=folder, check=True, capture_output=True)


def test_a_linked_fixture_is_compared_and_a_leftover_is_not(cli, tmp_path):
    for name in ("elsewhere", "tree/kept", "old/kept", "old/linked"):
        shutil.copytree(SHOES, tmp_path / name)
    (tmp_path / "tree/linked").symlink_to("../elsewhere")
    (tmp_path / "tree/loop").symlink_to("..")
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Record"]):
        git(tmp_path, *arguments)
    for name in ("kept.partial", "kept.unfinished-1", "kept.paused"):
        shutil.copytree(SHOES, tmp_path / "tree" / name)
    commands = [
        ("diff", *old, tmp_path / "tree") for old in ([tmp_path / "old"], ["--git", "HEAD"])
    ]
    assert {cli(*each).stdout for each in commands} == {"No differences in 2 fixtures.\n"}
    file = tmp_path / "elsewhere/001.request.json"
    file.write_text(file.read_text().replace("shoes?", "boots?"))
    assert all(cli(*each).stdout.startswith("1 fixture changed, 1 unchanged.") for each in commands)


def test_git_is_asked_which_fixtures_to_read(cli, tmp_path):
    for name in "abcd":
        shutil.copytree(SHOES, tmp_path / name)
    (tmp_path / "a/manifest.json").write_text("damaged, and never read")
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Record"]):
        git(tmp_path, *arguments)
    shutil.copytree(examples.FIXTURES / "hat", tmp_path / "b", dirs_exist_ok=True)
    git(tmp_path, "add", "b")
    (tmp_path / "c").rename(tmp_path / "e")
    found = json.loads(cli("diff", "--git", "HEAD", tmp_path, "--json").stdout)
    assert [found[key] for key in ("changed", "removed", "added", "unchanged")] == [
        ["b"],
        ["c"],
        ["e"],
        2,
    ]


def test_a_good_fixture_outlasts_a_pause_whose_resume_fails(server, make, tmp_path):
    agent, folder = make(Bank(repeatable=True).tool, approve=defer), tmp_path / "f"

    def record(prompt):
        paused = pause(agent.run, prompt, record=folder)
        return lambda: agent.resume(paused.state, approve_all(paused), record=folder)

    server.script(PAY, "Done.", PAY, error(400, "no"), "Paid.")
    record("first")()
    good, resume = files_of(folder), record("second")
    with pytest.raises(OllamaError):
        resume()
    assert files_of(folder) == good
    assert resume().text == "Paid."
    assert [turn.prompt for turn in load(folder).turns] == ["second"]
    assert [each.name for each in tmp_path.iterdir()] == ["f"]


def test_recording_again_keeps_a_look_up_that_has_changed(server, make, tmp_path):
    for template in ("old", "new"):
        server.script("Hi")
        with Recorder(tmp_path / "f") as recorder:
            recorder.add_lookup(
                Lookup(path="/api/show", request={}, response={"template": template})
            )
            make().run("go", record=recorder)
    assert load(tmp_path / "f").lookups[0].response == {"template": "new"}


def test_a_set_is_one_value_in_every_process(server, make, tmp_path):
    def tag(names: set[int]) -> str:
        """Tag."""
        return "tagged"

    agent = make(Tool(tag, writes=True), approve=defer)
    server.script(call("tag", names=[8, 0]), "Done.")
    paused = pause(agent.run, "go", record=tmp_path)
    assert paused.calls[0].arguments == {"names": [0, 8]}
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    manifest["exchanges"][0]["calls"][0]["arguments"]["names"].reverse()
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    pause(agent.run, "go", replay=tmp_path)
    state = paused.state.replace("[0,8]", "[8,0]")
    assert (
        state != paused.state and agent.resume(state, approve_all(paused)).calls[0].status == "ok"
    )


def test_git_follows_a_link_as_it_was(cli, tmp_path):
    for name in ("shoes", "hat"):
        shutil.copytree(examples.FIXTURES / name, tmp_path / name)
    (link := tmp_path / "current").symlink_to("shoes")
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Record"]):
        git(tmp_path, *arguments)
    assert cli("diff", "--git", "HEAD", link).exit_code == 0
    link.unlink()
    link.symlink_to("hat")
    assert cli("diff", "--git", "HEAD", link).exit_code == 1


def logged(reply):
    return f"POST {json.dumps(CHAT)} -> {json.dumps(reply)}"


def claude(text):
    return {"type": "message", "role": "assistant", "content": [{"type": "text", "text": text}]}


def chosen(**choice):
    return {"choices": [{"message": {"role": "assistant", "content": "Hi"}, **choice}]}


WITH_IMAGE = CHAT | {"messages": [{"role": "user", "content": "hi", "images": ["aGk="]}]}
THINKING = CHAT | {"think": True}


@pytest.mark.parametrize(
    "pair",
    [
        (logged({"message": {"content": "Hi"}, "done": True}), logged({"error": "boom"})),
        (logged(claude("Yes")), logged(claude("No"))),
        (chosen(finish_reason="stop"), chosen(finish_reason="tool_calls")),
        (curl("localhost/api/chat", WITH_IMAGE), curl(V1, WITH_IMAGE)),
        (
            curl("localhost/api/chat", THINKING),
            f'ctx={{"id":1}} POST {V1} body={json.dumps(THINKING)}',
        ),
        (curl("localhost/api/chat", THINKING), f"sent to {V1}. body={json.dumps(THINKING)}"),
    ],
)
def test_what_converting_or_unwrapping_could_hide_differs(diff, pair):
    assert [diff(*each).exit_code for each in (pair, pair[:1] * 2, pair[1:] * 2)] == [1, 0, 0]


def test_an_edit_shows_under_a_line_that_was_added():
    line = f"{'word ' * 17}%s{' word' * 17}"
    rows = Change((), f"top\n{line % 'never'}", f"top\nnew\n{line % 'always'}").rows()
    assert "never" in "".join(rows) and "always" in "".join(rows)
