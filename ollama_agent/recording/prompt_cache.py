"""Find the steps that lost time to a reload of the model, or to a miss of the prompt cache.

Ollama counts cached tokens in `prompt_eval_count` too, so only the durations tell. They are
noisy: a miss is reported only where the requests or the model's own speed confirm it.
"""

from collections.abc import Sequence
from typing import NamedTuple

from .._util import jsonio
from ..results import Json
from ..wire.messages import functions_of, messages_of
from ..wire.reply import Reply
from .align import common_ends
from .jsondiff import CALL_IDS, Change, Differ

_RELOAD_SECONDS = 1.0
"""A busy server takes some tenths of a second even to find a loaded model."""
_NOTICEABLE_SECONDS = 0.25
_NOTICEABLE_SHARE = 0.25
_TEMPLATE_TOKENS = 16
"""About so many end every prompt, and are evaluated again."""
_LOADED_WITH = ("num_ctx", "num_batch", "num_gpu", "main_gpu", "num_thread", "use_mmap")

_DIFFER = Differ(CALL_IDS)


class _Step(NamedTuple):
    number: int
    request: Json
    reply: Reply

    def seconds(self, phase: str) -> float:
        return self.reply.metric(f"{phase}_duration") / 1e9

    def seconds_per_token(self, phase: str) -> float:
        return self.seconds(phase) / max(1, self.reply.metric(f"{phase}_count"))


class Delays:
    """Takes a fixture's steps in order, and judges each against its model's previous one."""

    def __init__(self) -> None:
        self._latest: dict[str, _Step] = {}
        self._slowest: dict[str, float] = {}

    def of(self, number: int, request: Json, reply: Reply) -> Json | None:
        """Return the step's reload or cache miss, if it had one."""
        if not reply.usage.prompt_tokens:
            return None
        step, model = _Step(number, request, reply), str(request.get("model"))
        earlier, slowest = self._latest.get(model), self._slowest.get(model, 0.0)
        self._latest[model] = step
        self._slowest[model] = max(slowest, step.seconds_per_token("prompt_eval"))
        return (_reload(earlier, step) or _miss(earlier, step, slowest)) if earlier else None


def _reload(earlier: _Step, step: _Step) -> Json | None:
    old, new = _load_settings(earlier.request), _load_settings(step.request)
    change = next(_DIFFER.changes(old, new), None)
    seconds = step.seconds("load")
    if seconds < (_NOTICEABLE_SECONDS if change else _RELOAD_SECONDS):
        return None
    cause = (
        f"Since step {earlier.number}, {change.where} has changed."
        if change
        else "Its `keep_alive` may have run out, or another request displaced it."
    )
    return _delay("reload", f"The model was reloaded ({seconds:.1f} s). {cause}", seconds, change)


def _load_settings(request: Json) -> Json:
    options = jsonio.fields(request.get("options"))
    loaded_with = {name: options[name] for name in _LOADED_WITH if name in options}
    return {"options": loaded_with, "shift": request.get("shift", True)}


def _miss(earlier: _Step, step: _Step, slowest: float) -> Json | None:
    if (seconds := step.seconds("prompt_eval")) < _NOTICEABLE_SECONDS:
        return None
    missed = f"The prompt cache was missed ({seconds:.1f} s evaluating the prompt)."
    old, new = _prompt_parts(earlier.request), _prompt_parts(step.request)
    same, _ = common_ends(old, new)
    if same == len(old):
        if not _is_too_slow_for_a_hit(earlier, step):
            return None
        cause = (
            f"The request only adds to that of step {earlier.number}, so another client used "
            "the model, or the template rewrites earlier turns."
        )
        return _delay("miss", f"{missed} {cause}", seconds)
    # A server with several slots may have had this prompt cached from an even earlier request.
    share = _share_evaluated_again(old[same:], new[same:], sum(map(len, new)))
    if share < _NOTICEABLE_SHARE or step.seconds_per_token("prompt_eval") < slowest * share / 2:
        return None
    change = _first_change(earlier.request, step.request)
    where = change.where if change else "its messages"
    cause = f"The prompt first differs from that of step {earlier.number} at {where}."
    return _delay("miss", f"{missed} {cause}", seconds, change)


def _is_too_slow_for_a_hit(earlier: _Step, step: _Step) -> bool:
    """Whether the prompt took longer than generating its new tokens would have."""
    added = step.reply.usage.prompt_tokens - earlier.reply.usage.prompt_tokens
    generating = max(each.seconds_per_token("eval") for each in (earlier, step))
    most = 2 * generating * (added + _TEMPLATE_TOKENS)
    return 0 <= added < earlier.reply.usage.prompt_tokens and 0 < most < step.seconds("prompt_eval")


def _in_prompt_order(request: Json) -> list[Json]:
    """Split a request as most templates order it: system prompt, tools, turns."""
    messages = messages_of(request)
    system = [message for message in messages[:1] if message.get("role") == "system"]
    return [{"messages": system}, {"tools": request.get("tools") or []}, {"messages": messages}]


def _prompt_parts(request: Json) -> list[str]:
    system, tools, turns = _in_prompt_order(request)
    rest = turns["messages"][len(system["messages"]) :]
    texts = (
        f"{m.get('role')} {m.get('content')} {jsonio.canonical(functions_of(m, 'tool_calls'))}"
        for m in rest
    )
    prompt = "".join(str(message.get("content")) for message in system["messages"])
    return [prompt, jsonio.canonical(tools["tools"]), *texts]


def _share_evaluated_again(old: Sequence[str], new: Sequence[str], total: int) -> float:
    """Return the share of a prompt after its first difference, or 0 if it is all new."""
    head, tail = common_ends(old[0], new[0]) if new else (0, 0)
    is_repeated = tail > sum(map(len, new[:1])) / 2 or (set(old) & set(new)) - {"[]"}
    return (sum(map(len, new)) - head) / total if is_repeated else 0.0


def _first_change(old: Json, new: Json) -> Change | None:
    parts = zip(_in_prompt_order(old), _in_prompt_order(new), strict=True)
    return next((change for pair in parts for change in _DIFFER.changes(*pair)), None)


def _delay(kind: str, message: str, seconds: float, change: Change | None = None) -> Json:
    return {
        "kind": kind,
        "seconds": seconds,
        "message": message,
        "first_difference": change.where if change else None,
        "excerpts": list(change.excerpts()) if change else [],
    }
