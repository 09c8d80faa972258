"""Find the results of another client's calls, which only its later requests show."""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..quirks.text_calls import as_object
from ..results import Json
from ..tools.calls import CallState
from ..wire.messages import by_call, functions_of, objects
from .manifest import CallRecord

_MOST_WAITING = 200
"""How many conversations may wait for their next request at once."""


class Exchange(NamedTuple):
    """A request's messages, and the calls that its reply made."""

    number: int
    path: str
    messages: list[Json]
    calls: Sequence[CallState]


class _Match(NamedTuple):
    """How well a request goes on from an exchange, and the results that it has for it."""

    evidence: tuple[bool, bool, bool]
    results: dict[int, Json]


def results_of(exchanges: Iterable[Exchange]) -> dict[int, list[CallRecord]]:
    """Return the results by step. Each request answers the one waiting reply that it fits best."""
    found: dict[int, list[CallRecord]] = {}
    waiting = deque[Exchange](maxlen=_MOST_WAITING)
    for later in exchanges:
        matches = [(match, each) for each in waiting if (match := _match(each, later))]
        if matches:
            match, answered = max(matches, key=lambda pair: pair[0].evidence)
            waiting.remove(answered)
            found[answered.number] = [
                _record(at, call, match.results[at])
                for at, call in enumerate(answered.calls)
                if at in match.results
            ]
        if later.calls:
            waiting.append(later)
    return found


def _match(earlier: Exchange, later: Exchange) -> _Match | None:
    asked, sent = earlier.messages, later.messages
    question = [message for message in asked if message.get("role") == "user"][-1:]
    is_longer = len(sent) > len(asked)
    # A client that drops old messages is followed from its last reply.
    replies = [at for at, message in enumerate(sent) if message.get("role") == "assistant"]
    added = sent[len(asked) if is_longer else max(replies, default=0) :]
    results = [message for message in added if message.get("role") == "tool"]
    echoed = [call for message in added for call in objects(message.get("tool_calls"))]
    has_moved_on = len(echoed) > len(earlier.calls) or any(
        message.get("role") == "assistant" and not message.get("tool_calls")
        for message in added[added.index(results[0]) if results else 0 :]
    )
    if later.path != earlier.path or not results or has_moved_on:
        return None

    ids = {call.id for call in earlier.calls if call.id}
    has_ids = all(str(result.get("tool_call_id")) in ids for result in results)
    has_question = is_longer and all(message in sent for message in question)
    repeated = [
        (function.get("name"), as_object(function.get("arguments")))
        for function in functions_of({"tools": echoed})
    ]
    has_calls = repeated == [(call.name, call.arguments) for call in earlier.calls]
    if not (has_ids or has_question):
        return None
    # Some clients give the calls ids of their own.
    calls = [{"id": call.id} for call in earlier.calls] if has_ids else echoed
    return _Match((has_ids, has_calls, has_question), by_call(calls, results))


def _record(index: int, call: CallState, result: Json) -> CallRecord:
    content = str(result.get("content") or "")
    return CallRecord.model_construct(
        index=index, name=call.name, arguments=call.arguments, status="ok", content=content
    )
