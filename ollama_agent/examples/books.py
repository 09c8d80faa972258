"""Two tools in one turn: search Open Library, and roll a die to pick a title."""

import os
import random

import httpx

from ollama_agent import Agent, tool
from ollama_agent.wire.host import is_loopback

PROMPT = 'Search for books about "goblet" and roll the dice. Pick the title at the rolled position.'


def roll_dice() -> int:
    """Roll a six-sided die."""
    return random.randint(1, 6)


@tool(timeout=15)
def search_books(query: str) -> list[str]:
    """Search Open Library and return the first six titles.

    Args:
        query: A word from the title, or an author.
    """
    url = httpx.URL(os.environ.get("OPEN_LIBRARY_URL", "https://openlibrary.org"))
    response = httpx.get(
        url.join("/search.json"),
        params={"q": query, "fields": "title", "limit": 6},
        timeout=10,
        trust_env=not is_loopback(url.host),
    )
    return [book["title"] for book in response.raise_for_status().json()["docs"]]


agent = Agent(tools=[roll_dice, search_books], options={"temperature": 0})
