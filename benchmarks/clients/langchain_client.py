from langchain.agents import create_agent
from langchain_ollama import ChatOllama
from worker import HOST, get_price, work

agent = create_agent(ChatOllama(model="m", base_url=HOST), [get_price])


def run(prompt):
    return agent.invoke({"messages": [("user", prompt)]})["messages"][-1].content


def stream(prompt):
    chunks = agent.stream({"messages": [("user", prompt)]}, stream_mode="messages")
    return "".join(chunk.content for chunk, _ in chunks)


work(run=run, stream=stream)
