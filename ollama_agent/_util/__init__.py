"""Small helpers that know nothing about agents, and the package's logger."""

import logging

log = logging.getLogger("ollama_agent")
"""Prompts, arguments and results appear only at DEBUG. Log them through `Secrets.log`."""
log.addHandler(logging.NullHandler())
