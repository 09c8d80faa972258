from pathlib import Path

import pytest

from ollama_agent._util import jsonio
from ollama_agent.diffing.timeline import Delays, timeline
from ollama_agent.recording.store import load
from ollama_agent.wire import messages as wire
from ollama_agent.wire.reply import Reply

RULES = "Sell things, and be kind. " * 40
TOOLS = [{"function": {"name": "price", "description": "Says the price. " * 40}}]
FIRST = {"model": "m", "messages": [wire.system(RULES), wire.user("Hat?")], "tools": TOOLS}
NEXT = FIRST | {"messages": [*FIRST["messages"], wire.assistant("5"), wire.user("Cap?")]}
COLD, WARM = 10.0, 0.4


def reply(tokens, prompt, load=0.05):
    seconds = {"prompt_eval": prompt, "load": load, "eval": 1}
    durations = {f"{name}_duration": int(value * 1e9) for name, value in seconds.items()}
    counts = {"prompt_eval_count": tokens, "eval_count": 20}
    return Reply.parse(jsonio.encode({"done": True} | counts | durations))


def delay(request, second, first=COLD):
    delays = Delays()
    assert delays.of(1, FIRST, reply(1000, first, load=5)) is None
    found = delays.of(2, request, second)
    return found and (found["kind"], found["first_difference"])


def with_system(text):
    return NEXT | {"messages": [wire.system(text), *NEXT["messages"][1:]]}


@pytest.mark.parametrize(
    ("sent", "second", "expected"),
    [
        (
            with_system(f"It is noon. {RULES}"),
            reply(1030, COLD),
            ("miss", "messages[0].content (system)"),
        ),
        (NEXT | {"tools": TOOLS * 2}, reply(1400, COLD), ("miss", "tools[1] (price)")),
        (NEXT, reply(1030, COLD), ("miss", None)),
        (NEXT | {"options": {"num_ctx": 9}}, reply(1030, COLD, 0.6), ("reload", "options.num_ctx")),
        (NEXT, reply(1030, COLD, load=4), ("reload", None)),
    ],
)
def test_a_miss_or_a_reload_is_found_with_its_place(sent, second, expected):
    assert delay(sent, second) == expected


@pytest.mark.parametrize(
    ("sent", "second", "first"),
    [
        (NEXT, reply(1030, WARM), COLD),
        (NEXT, reply(1030, 3 * WARM), WARM),
        (NEXT, reply(3000, 2 * COLD), COLD),
        (NEXT, reply(1030, WARM, load=0.7), COLD),
        (NEXT | {"model": "other"}, reply(1030, COLD, load=5), COLD),
        (
            FIRST | {"messages": [wire.system(RULES), wire.user("Cap? " * 900)]},
            reply(2000, COLD),
            COLD,
        ),
        (with_system(f"Cached. {RULES}"), reply(1030, WARM), COLD),
    ],
    ids=["hit", "warm start", "long result", "busy", "other model", "new question", "other slot"],
)
def test_no_false_alarm(sent, second, first):
    assert delay(sent, second, first) is None


@pytest.mark.parametrize(
    ("name", "places"),
    [("plain", []), ("streamed", []), ("forgetful", []), ("typed", ["tools[0] (get_price)"])],
)
def test_real_recordings(name, places):
    steps = timeline(load(Path(__file__).parents[1] / "format1" / name))["steps"]
    assert [step["delay"]["first_difference"] for step in steps if step["delay"]] == places


def test_show_points_it_out(cli):
    shown = cli("show", Path(__file__).parents[1] / "format1/typed").stdout
    assert shown.count("The prompt cache was missed") == 1
