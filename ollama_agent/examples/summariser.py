"""An agent with no tools."""

from ollama_agent import Agent

agent = Agent(system="Summarise the user's text in one short sentence.", options={"temperature": 0})
