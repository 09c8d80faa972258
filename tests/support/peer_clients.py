"""The books agent in other clients. It runs in the peers' environment: CLIENT HOST MODEL PROMPT."""

import json
import sys

from tests.support.open_library import TITLES

client, host, model, prompt = sys.argv[1:]


def roll_dice() -> int:
    """Roll a six-sided die."""
    return 4


def search_books(query: str) -> list[str]:
    """Search Open Library and return the first six titles.

    Args:
        query: A word from the title, or an author.
    """
    return TITLES[:6]


TOOLS = {"roll_dice": roll_dice, "search_books": search_books}


def with_ollama():
    import ollama

    server, messages = ollama.Client(host), [{"role": "user", "content": prompt}]
    server.list()
    while True:
        reply = server.chat(model, messages, tools=list(TOOLS.values()), options={"temperature": 0})
        messages.append(reply.message)
        if not reply.message.tool_calls:
            return reply.message.content
        for call in reply.message.tool_calls:
            result = TOOLS[call.function.name](**call.function.arguments)
            messages.append(
                {"role": "tool", "content": json.dumps(result), "tool_name": call.function.name}
            )


def with_langchain():
    from langchain.agents import create_agent
    from langchain_ollama import ChatOllama

    agent = create_agent(
        ChatOllama(model=model, base_url=host, temperature=0), list(TOOLS.values())
    )
    return agent.invoke({"messages": [("user", prompt)]})["messages"][-1].content


print({"ollama": with_ollama, "langchain": with_langchain}[client]())
