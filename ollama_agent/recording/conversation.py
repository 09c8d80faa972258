"""The messages with which a recorded run can be continued."""

from dataclasses import replace
from typing import cast

from ..quirks import recovery
from ..quirks.template import offered_tools
from ..results import Call
from ..tools.calls import MAX_RESULT, append_round
from ..wire import messages as wire
from ..wire.messages import Message
from .store import Exchange, Fixture


def conversation(fixture: Fixture) -> list[Message]:
    """Those of the last run. A question that led to nothing is not among them."""
    fixture.check_has_chat()
    if not (own := fixture.top_level):
        return []
    index = own[-1].entry.run
    exchanges = [own[-1]] if index is None else fixture.exchanges_of(index)
    if index is None:
        messages = cast(list[Message], wire.messages_of(own[-1].request()))
    else:
        run = fixture.run(index)
        if run.messages and (run.outcome == "ok" or any(e.entry.calls for e in exchanges)):
            return cast(list[Message], fixture.messages_after(index))
        opening = [] if run.history else wire.messages_of(exchanges[0].request())
        if run.messages:  # It ended with no answer and no call, so its replies are not kept.
            exchanges = []
        system = [message for message in opening if message.get("role") == "system"]
        messages = cast(list[Message], [*system, *run.history, run.question])
    # A run that was killed, another client, and format 1 have left no `messages`.
    for exchange in exchanges:
        _append_reply(messages, fixture, exchange, is_last=exchange is exchanges[-1])
    return messages[:-1] if messages and messages[-1].get("role") == "user" else messages


def _append_reply(
    messages: list[Message], fixture: Fixture, exchange: Exchange, is_last: bool
) -> None:
    reply, records = exchange.reply(), fixture.results(exchange)
    parsed = recovery.parse(reply, offered_tools(exchange.request()))
    made = dict(enumerate(call for call, _ in parsed.proposals))
    proposed: list[Call] = []
    for record in records:
        call = made.get(record.index, record.as_call())
        proposed.append(replace(call, id=call.id or f"call_{len(messages)}_{record.index}"))
    if records:
        calls = [record.as_call(call.id) for record, call in zip(records, proposed, strict=True)]
        append_round(
            messages, parsed.text, parsed.thinking, proposed, calls, [MAX_RESULT] * len(calls)
        )
    elif is_last and parsed.text and reply.is_complete:
        messages.append(wire.assistant(parsed.text, parsed.thinking))
