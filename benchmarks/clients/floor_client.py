import json

import httpx
from worker import HOST, get_price, work

PARAMETERS = {"type": "object", "properties": {"item": {"type": "string"}}, "required": ["item"]}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "get_price",
            "description": get_price.__doc__,
            "parameters": PARAMETERS,
        },
    }
]
client = httpx.Client(base_url=HOST)


def run(prompt):
    messages = [{"role": "user", "content": prompt}]
    while True:
        payload = {"model": "m", "messages": messages, "tools": TOOLS, "stream": False}
        messages.append(message := client.post("/api/chat", json=payload).json()["message"])
        if not message.get("tool_calls"):
            return message["content"]
        for call in message["tool_calls"]:
            messages.append({"role": "tool", "content": get_price(**call["function"]["arguments"])})


def stream(prompt):
    payload = {"model": "m", "messages": [{"role": "user", "content": prompt}], "tools": TOOLS}
    with client.stream("POST", "/api/chat", json=payload) as response:
        return "".join(json.loads(line)["message"]["content"] for line in response.iter_lines())


work(run=run, stream=stream)
