"""These tests own the shipped fixtures: `make fixtures` records them again."""

import pytest

from ollama_agent import examples
from ollama_agent.examples import books, health, shop
from tests.support import open_library


def agent(name, **changes):
    return examples.example(name).replace(model=examples.RECORDED_MODEL, **changes)


def made(result):
    return [(call.name, call.arguments, call.status) for call in result.calls]


@pytest.mark.parametrize(
    ("question", "item", "price"),
    [
        pytest.param(
            "How much are the shoes?", "shoes", "799", marks=pytest.mark.ollama("fixtures/shoes")
        ),
        pytest.param(
            "How much is the hat?", "hat", "399", marks=pytest.mark.ollama("fixtures/hat")
        ),
    ],
)
def test_a_price_takes_two_requests(question, item, price):
    result = agent("shop").run(question)
    assert made(result) == [("get_price", {"item": item}, "ok")]
    assert (price in result.text, result.usage.requests) == (True, 2)


@pytest.mark.ollama("fixtures/greeting")
def test_a_greeting_takes_one():
    result = agent("shop").run("Good morning!")
    assert (result.calls, result.usage.requests) == ([], 1)


@pytest.mark.ollama("fixtures/books")
def test_books_searches_and_rolls(library):
    outputs = {call.name: call.output for call in agent("books").run(books.PROMPT).calls}
    assert outputs["search_books"] == open_library.TITLES[:6]
    assert outputs["roll_dice"] in range(1, 7)


@pytest.mark.ollama("fixtures/clock")
def test_clock_takes_one_round():
    result = agent("clock").run("What time is it?")
    assert (made(result), result.usage.requests) == ([("get_current_time", {}, "ok")], 2)


@pytest.mark.ollama("fixtures/health")
def test_health_reports_its_source():
    result = agent("health").run("What is the status of the search service?")
    assert result.calls[0].output == {
        "service": "search",
        "status": "degraded",
        "source": "synthetic example data",
    }
    assert "degraded" in result.text


@pytest.mark.ollama("fixtures/restart")
def test_an_approved_restart(monkeypatch):
    monkeypatch.setitem(health.STATUS, "search", "degraded")
    result = agent("restart", approve=lambda call: True).run("Restart the search service.")
    assert made(result) == [("restart_service", {"service": "search"}, "ok")]


@pytest.mark.ollama("fixtures/summary")
def test_the_summariser():
    text = (
        "The library closes at six on weekdays. From March it will stay open until nine on "
        "Thursdays, because many members asked for evening hours."
    )
    assert "March" in agent("summariser").stream(text).finish().text


def test_prices():
    assert [shop.get_price(item) for item in ("Shoes", " HAT", "bag", "shorts", "pants")] == [
        f"{price} rupees" for price in (799, 399, 1420, 1299, 1699)
    ]
    assert shop.get_price("sofa").startswith("Unknown item: sofa")


def test_search_books_against_the_stand_in(library):
    assert books.search_books("teacups") == ["Teacups"]


def test_every_shipped_fixture_is_listed():
    assert {path.name for path in examples.FIXTURES.iterdir()} == set(examples.RECORDINGS)
