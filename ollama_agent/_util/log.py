"""The package's logger. Prompts, arguments and results appear only at DEBUG."""

import logging

log = logging.getLogger("ollama_agent")
log.addHandler(logging.NullHandler())
