"""The books agent in other clients. It runs in the peers' environment: CLIENT HOST MODEL PROMPT."""

import json
import sys
from functools import partial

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


def with_openai(stream):
    import openai

    server = openai.OpenAI(base_url=f"{host}/v1", api_key="hunter2", max_retries=0)
    server.models.list()
    query = {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]}
    search = {"name": "search_books", "description": "Search for books.", "parameters": query}
    messages = [{"role": "user", "content": prompt}]
    request = {"model": model, "messages": messages, "temperature": 0, "max_tokens": 40}
    request["tools"] = [{"type": "function", "function": search}]
    while True:
        if stream:
            with server.chat.completions.stream(**request) as events:
                for _ in events:
                    pass
                message = events.current_completion_snapshot.choices[0].message
        else:
            message = server.chat.completions.create(**request).choices[0].message
        if not message.tool_calls:
            return message.content
        # Ollama 0.24 repeats the role in each chunk, and the SDK's stream helper joins them.
        messages.append(
            {"role": "assistant"} | message.model_dump(include={"content", "tool_calls"})
        )
        for call in message.tool_calls:
            result = TOOLS[call.function.name](**json.loads(call.function.arguments))
            messages.append(
                {"role": "tool", "content": json.dumps(result), "tool_call_id": call.id}
            )


def with_pydantic_ai(stream):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.ollama import OllamaProvider

    async def read_events(context, events):
        async for _ in events:
            pass

    chat = OpenAIChatModel(model, provider=OllamaProvider(f"{host}/v1", api_key="hunter2"))
    agent = Agent(chat, tools=list(TOOLS.values()), model_settings={"temperature": 0})
    return agent.run_sync(prompt, event_stream_handler=read_events if stream else None).output


CLIENTS = {
    "ollama": with_ollama,
    "langchain": with_langchain,
    "openai": partial(with_openai, stream=False),
    "openai-stream": partial(with_openai, stream=True),
    "pydantic-ai": partial(with_pydantic_ai, stream=False),
    "pydantic-ai-stream": partial(with_pydantic_ai, stream=True),
}
print(CLIENTS[client]())
