"""Work out what the model really said, past the server's parser."""

import re
from collections.abc import Collection
from typing import Any, NamedTuple

from .._util.jsonio import compact
from ..results import Call
from ..tools.coerce import EXACT_INTEGERS
from ..wire.reply import Reply
from . import text_calls as written
from .text_calls import Written

_TOKENS_OF_A_CALL = 10


class Proposal(NamedTuple):
    call: Call
    flaw: str = ""


class Turn(NamedTuple):
    text: str
    proposals: tuple[Proposal, ...] = ()
    is_botched: bool = False
    """The model tried to call, and `text` is its attempt if that is known."""
    is_declined: bool = False
    """The model chose not to call, and said nothing."""


def read(reply: Reply, names: Collection[str]) -> Turn:
    text = reply.text
    if not names and not reply.calls:
        return Turn(text)
    served = [
        Call(c["function"]["name"], written.as_object(c["function"].get("arguments")), id=_id(c))
        for c in reply.calls
    ]
    if not served and (leaked := written.only_calls(text, names)):
        return Turn("", tuple(map(_recovered, leaked)))

    raw = "".join(entry["token"] for entry in reply.logprobs)
    if raw and (turn := _from_raw(raw, reply, served, names)):
        return turn
    if served:
        return Turn(text, tuple(map(Proposal, served)))
    if written.is_botched_call(text, names):
        is_declined = written.is_empty_wrapping(text)
        return Turn(text, is_declined=is_declined, is_botched=not is_declined)
    if text.strip():
        return Turn(text)
    if raw:
        attempt = raw.rpartition("</think>")[2]
        is_declined = written.is_empty_wrapping(attempt)
        return Turn(
            "", is_declined=is_declined, is_botched=bool(attempt.strip()) and not is_declined
        )
    return Turn(
        "", is_botched=not reply.thinking and reply.metric("eval_count") >= _TOKENS_OF_A_CALL
    )


def _from_raw(raw: str, reply: Reply, served: list[Call], names: Collection[str]) -> Turn | None:
    """Compare the raw tokens with what the server made of them. None if there is nothing to add."""
    visible_text = f"{reply.thinking}\n{reply.text}"
    found, visible = written.scan(raw, names), written.scan(visible_text, names)
    # A call that the model only quoted, in its thinking or its prose, was not made.
    made = list(found.calls)
    for quoted in visible.calls:
        same = (c for c in made if c.name == quoted.name and _agrees(c.arguments, quoted.arguments))
        if (match := next(same, None)) is not None:
            made.remove(match)
    botched = Turn(raw.rpartition("</think>")[2].strip(), is_botched=True)
    if found.broken > visible.broken:
        return botched
    if made:
        if len(made) < len(served):
            return botched
        # The server also takes a call that is only quoted after a real one.
        meant = [(at, call) for at, call in enumerate(made) if at == 0 or not call.follows_prose]
        return Turn(reply.text, tuple(_reconcile(call, served[at : at + 1]) for at, call in meant))
    if served:
        # Some templates have the name outside the JSON. It must then stand as a whole word.
        is_named = (
            _namings(c.name, raw, found) > _namings(c.name, visible_text, visible) for c in served
        )
        return None if all(is_named) else botched
    is_swallowed = found.others > visible.others or any(
        raw.count(name) > visible_text.count(name) for name in names
    )
    return botched if is_swallowed else None


def _reconcile(made: Written, served: list[Call]) -> Proposal:
    if served and served[0].name == made.name and _agrees(made.arguments, served[0].arguments):
        arguments = _with_exact_integers(served[0].arguments, made.arguments)
        return Proposal(Call(made.name, arguments, id=served[0].id), made.flaw)
    return _recovered(made)


def _recovered(call: Written) -> Proposal:
    # A token that ends inside a character reaches us as U+FFFD.
    is_lossy = "\ufffd" in compact(call.arguments)
    flaw = call.flaw or ("some characters were lost on the way" if is_lossy else "")
    return Proposal(Call(call.name, call.arguments, recovered=True), flaw)


def _agrees(made: Any, served: Any) -> bool:
    """Equal, but for what either channel loses: split characters and digits past a float's."""
    if isinstance(made, dict) and isinstance(served, dict):
        return made.keys() == served.keys() and all(_agrees(made[k], served[k]) for k in made)
    if isinstance(made, list) and isinstance(served, list):
        return len(made) == len(served) and all(map(_agrees, made, served))
    if isinstance(made, str) and isinstance(served, str) and "\ufffd" in made:
        return made.encode("ascii", "ignore") == served.encode("ascii", "ignore")
    if type(made) is int and type(served) in (int, float) and abs(made) < 10**300:
        return float(made) == float(served)
    return bool(made == served)


def _with_exact_integers(served: Any, made: Any) -> Any:
    if isinstance(served, dict):
        return {key: _with_exact_integers(value, made[key]) for key, value in served.items()}
    if isinstance(served, list):
        return list(map(_with_exact_integers, served, made))
    return made if type(made) is int and abs(made) >= EXACT_INTEGERS else served


def _namings(name: str, text: str, found: written.Scan) -> int:
    word = re.escape(name)
    as_key_or_name = re.findall(
        rf'"{word}"\s*:|"(?:name|tool|function|action)"\s*:\s*"{word}"', text
    )
    return len(as_key_or_name) + len(re.findall(rf"(?<![\w.-]){word}(?![\w.-])", found.rest))


def _id(call: dict[str, Any]) -> str:
    return call["id"] if isinstance(call.get("id"), str) else ""
