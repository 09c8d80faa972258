from worker import HOST, get_price, work

from ollama_agent import Agent
from ollama_agent.events import Text

agent = Agent("m", [get_price], host=HOST)


def stream(prompt):
    with agent.stream(prompt) as events:
        return "".join(event.text for event in events if isinstance(event, Text))


work(
    run=lambda prompt: agent.run(prompt).text,
    stream=stream,
    record=lambda path: agent.run("calls 9", record=path).text,
    replay=lambda path: agent.run("calls 9", replay=path).text,
)
