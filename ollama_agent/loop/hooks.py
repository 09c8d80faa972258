"""Report a run to its `on_event` function."""

import os
from collections.abc import Callable
from contextlib import closing
from typing import Any

from .._util.effects import Effect, Effects
from .._util.log import log
from ..events import HookEvent, RunEnded, RunStarted
from ..results import Result
from .config import EventHook


def reporting(
    effects: Effects[None], hook: EventHook, run_id: str, model: str, result: Callable[[], Result]
) -> Effects[None]:
    """Pass `effects` on unchanged, and give `hook` each event among them."""
    invocation_id = os.urandom(8).hex()

    def report(event: HookEvent) -> None:
        # Set here, so that a stream with no hook does not pay for them with every token.
        vars(event).update(run_id=run_id, invocation_id=invocation_id)
        try:
            hook(event)
        except Exception:  # A broken log or trace must not stop a run between two writes.
            log.exception("on_event raised")

    report(RunStarted(model))
    resume: Callable[[Any], Any] = effects.send
    sent: Any = None
    try:
        with closing(effects):
            while True:
                item = resume(sent)
                if type(item) is not Effect:
                    report(item)
                try:
                    resume, sent = effects.send, (yield item)
                except GeneratorExit:
                    raise
                except BaseException as error:
                    resume, sent = effects.throw, error
    except StopIteration:
        report(RunEnded(result()))
    except BaseException as error:
        report(RunEnded(result(), error))
        raise
