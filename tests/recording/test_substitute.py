"""Values that change between runs: recorded under one, replayed and compared under another."""

import json
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ollama_agent import DefinitionError, Player, Recorder, ReplayMismatch, Tool
from ollama_agent._util.swap import Swap
from ollama_agent.recording.store import load
from tests.support.fake import Say, call
from tests.support.helpers import approve_all, defer, files_of, pause, returning, yes

DATE = re.compile(r"\d{4}-\d\d-\d\d")


def listing(folder: str) -> dict:
    """List a folder."""
    return {"files": [f"{folder}/{number}.py" for number in range(4)]}


def patch(path: str) -> str:
    """Patch a file."""
    Path(path).write_text("patched")
    return f"Patched {path}."


@pytest.fixture
def work(server, make, run, tmp_path):
    """Runs a coding agent in a folder on a day, and records or replays that."""

    def in_world(name, day, fixture, is_replay=False, max_result=16_000, **options):
        (folder := tmp_path / name).mkdir(exist_ok=True)
        values = {"TODAY": day, "FOLDER": folder}
        tools = listing, Tool(patch, writes=True)
        agent = make(*tools, system=f"It is {day}.", approve=yes, max_result=max_result)
        if is_replay:
            player = Player(tmp_path / fixture, substitute=values, **options)
            result = run(agent, f"Patch {folder}.", replay=player)
            player.check_all_used()
            return result
        server.script(
            call("listing", folder=str(folder)),
            call("patch", path=f"{folder}/0.py"),
            Say(f"On {day} I patched {folder}/0.py", end={"prompt_eval_count": len(name)}),
        )
        with Recorder(tmp_path / fixture, substitute=values) as recorder:
            return run(agent, f"Patch {folder}.", record=recorder)

    return in_world


@pytest.mark.parametrize("run_tools", [False, True])
@pytest.mark.parametrize("max_result", [16_000, 100, 700])
@pytest.mark.parametrize("name", ["b", "a" + "x" * 200, 'a "b\\é'])
def test_a_run_replays_in_another_folder_on_another_day(
    work, tmp_path, name, max_result, run_tools
):
    work("a", "2020-01-01", "f", max_result=max_result)
    (tmp_path / "a/0.py").unlink()
    recorded = files_of(tmp_path / "f")
    result = work(name, "2031-12-31", "f", True, max_result, run_tools=run_tools)
    assert result.text == f"On 2031-12-31 I patched {tmp_path / name}/0.py"
    assert result.calls[0].output == listing(str(tmp_path / name))
    assert ((tmp_path / name / "0.py").exists(), [*(tmp_path / "a").iterdir()]) == (run_tools, [])
    assert files_of(tmp_path / "f") == recorded


def test_the_files_keep_the_exact_bytes(work, server, tmp_path):
    work("a", "2020-01-01", "f")
    fixture = load(tmp_path / "f")
    assert [step.request_body for step in fixture.steps] == server.bodies
    assert fixture.substitutes == {"TODAY": "2020-01-01", "FOLDER": str(tmp_path / "a")}


def test_a_lower_limit_still_differs(work):
    work("a", "2020-01-01", "f", max_result=100)
    with pytest.raises(ReplayMismatch):
        work("bb", "2020-01-02", "f", True, 99, run_tools=True)


def test_diff_and_recording_again_know_the_values(work, cli, tmp_path):
    work("a", "2020-01-01", "f", max_result=100)
    work("longer", "2020-01-02", "g", max_result=100)
    assert cli("diff", tmp_path / "f", tmp_path / "g").output == "No differences.\n"
    assert cli("diff", "--exact", tmp_path / "f", tmp_path / "g").exit_code == 1
    before = files_of(tmp_path / "f")
    work("other", "2020-01-03", "f", max_result=100)
    assert files_of(tmp_path / "f") == before


def test_the_old_value_is_not_taken_for_todays(server, make, tmp_path):
    server.script("Hi")
    with Recorder(tmp_path, substitute={"TODAY": "2020-01-01", "UNUSED": "/home"}) as recorder:
        make().run("2020-01-01, due 2020-01-02", record=recorder)
    assert load(tmp_path).substitutes == {"TODAY": "2020-01-01"}

    def replay(prompt):
        return make().run(prompt, replay=Player(tmp_path, substitute={"TODAY": "2020-01-02"}))

    assert replay("2020-01-02, due 2020-01-02").text == "Hi"
    with pytest.raises(ReplayMismatch):
        replay("2020-01-01, due 2020-01-02")


def test_a_pause_and_the_command_line_take_todays_values(server, make, cli, tmp_path):
    def approve_later(folder, **fixture):
        agent = make(Tool(patch, writes=True), approve=defer)
        paused = pause(agent.run, f"Patch {folder}", **fixture)
        return agent.resume(paused.state, approve_all(paused), **fixture).calls[0].output

    server.script(call("patch", path=f"{tmp_path}/a"), "Done.", "Hi")
    with Recorder(tmp_path / "f", substitute={"FILE": tmp_path / "a"}) as recorder:
        approve_later(tmp_path / "a", record=recorder)
    player = Player(tmp_path / "f", substitute={"FILE": "/b"})
    assert approve_later("/b", replay=player) == "Patched /b."

    with Recorder(tmp_path / "g", substitute={"DAY": "Monday"}) as recorder:
        make(system="Monday").run("go", record=recorder)
    replay = "replay", tmp_path / "g", "--model", "m", "--system", "Friday"
    assert [cli(*replay, *more).exit_code for more in ([], ["--substitute", "DAY=Friday"])] == [
        1,
        0,
    ]


def test_an_ignored_part_of_a_cut_result_may_have_another_length(server, make, tmp_path):
    def agent(folder):
        return make(returning(f"/tmp/{folder}/a.py " * 50), max_result=100)

    server.script(call("get"), "Done.")
    agent("x1").run("go", record=tmp_path)
    player = Player(tmp_path, ignore=re.compile(r"/tmp/\w+"), run_tools=True)
    assert agent("x12345").run("go", replay=player).calls[0].output.startswith("/tmp/x12345")


def test_a_fixture_keeps_its_rules(server, make, cli, tmp_path):
    def record(name, prompt, **rules):
        server.script("Hi")
        with Recorder(tmp_path / name, **rules) as recorder:
            make().run(prompt, record=recorder)
        return recorder.is_unchanged

    record("a", "It is 2020-01-01", ignore=DATE)
    assert record("a", "It is 2020-01-02") and not record("a", "It was 2020-01-02")
    record("b", "It was 2020-01-03", ignore=[DATE])
    record("c", "Something else", ignore=[re.compile(".+")])
    assert [cli("diff", tmp_path / "a", tmp_path / name).exit_code for name in "bc"] == [0, 1]
    with pytest.raises(ReplayMismatch):  # A test that drops its rule is strict again.
        make().run("It was 2020-01-09", replay=tmp_path / "a")


@pytest.mark.parametrize("values", [{"A": ""}, {"A": None}, {"A": print}, ["A"]])
def test_a_value_that_is_none_is_refused_before_anything_is_written(tmp_path, values):
    with pytest.raises(DefinitionError, match="substitute"):
        Recorder(tmp_path / "f", substitute=values)
    assert not (tmp_path / "f").exists()


@pytest.mark.parametrize(
    ("old", "text", "new"),
    [
        ("79", "79 179 790 A79 79th", "_ 179 790 A79 79th"),
        (
            "12",
            "12.50 3.12 AB12C 12,500 10:12 2027-12-01",
            "12.50 3.12 AB12C 12,500 10:12 2027-12-01",
        ),
        ("12", "test_it0/12 05/12 1/12", "test_it0/_ 05/12 1/12"),
        ("12", "#12, ORD-12 order_12 /12/ [12, 13] 12.", "#_, ORD-_ order__ /_/ [_, 13] _."),
        ("/app", "/app/a /srv/app /apple file:///app \\n/app", "_/a /srv/app /apple file://_ \\n_"),
        ("2020-01-01", "2020-01-01T10:00 今天2020-01-01", "_T10:00 今天_"),
    ],
)
def test_a_value_inside_a_longer_word_or_number_stays(old, text, new):
    assert Swap({old: "_"}, is_whole=True).text(text) == new


@given(st.lists(st.text('ab\n"é', max_size=3)), st.booleans())
def test_a_stream_is_swapped_as_its_whole_text_would_be(pieces, is_ascii):
    swap = Swap({"ab": "b\\", "b": "ab"})
    lines = (json.dumps({"content": piece}, ensure_ascii=is_ascii) + "\n" for piece in pieces)
    swapped = swap.body("".join(lines).encode()).splitlines()
    assert "".join(json.loads(line)["content"] for line in swapped) == swap.text("".join(pieces))


@pytest.mark.parametrize("run_tools", [False, True])
def test_an_integer_is_mapped_in_calls_and_results(server, make, tmp_path, run_tools):
    def look_up(order: int) -> dict:
        """Look up an order."""
        return {"id": order}

    server.script(call("look_up", order=48213), "Found.")
    with Recorder(tmp_path, substitute={"ID": 48213}) as recorder:
        make(look_up).run("Find 48213", record=recorder)
    player = Player(tmp_path, substitute={"ID": 599}, run_tools=run_tools)
    (made,) = make(look_up).run("Find 599", replay=player).calls
    assert (made.arguments, made.output) == ({"order": 599}, {"id": 599})


def test_a_value_is_escaped_in_a_typed_answer(server, make, tmp_path):
    server.script('{"path": "/tmp/old/a.py"}')
    with Recorder(tmp_path, substitute={"FOLDER": "/tmp/old"}) as recorder:
        make().run("Where?", output=dict[str, str], record=recorder)
    player = Player(tmp_path, substitute={"FOLDER": "C:\\Users"})
    found = make().run("Where?", output=dict[str, str], replay=player).output
    assert found == {"path": "C:\\Users/a.py"}
