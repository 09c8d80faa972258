"""Small helpers that know nothing about agents, and the package's logger."""

import logging

log = logging.getLogger("ollama_agent")
"""Prompts, arguments and results appear only at DEBUG."""
log.addHandler(logging.NullHandler())


def _without_secrets(record: logging.LogRecord) -> bool:
    from .secrets import hide, hide_in_error  # Most runs log nothing, and start faster without.

    error, message = record.exc_info[1] if record.exc_info else None, record.getMessage()
    text = hide_in_error(message, error) if record.levelno >= logging.WARNING else hide(message)
    if text != message:
        record.msg, record.args = text, ()
    trace = record.exc_info and logging.Formatter().formatException(record.exc_info)
    if trace and (text := hide_in_error(trace, error)) != trace:
        record.exc_info, record.exc_text = None, text  # Some handlers format the exception again.
    return True


log.addFilter(_without_secrets)
