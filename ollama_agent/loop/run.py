"""The rules of a run, as one generator with no I/O."""

from dataclasses import replace
from typing import Any, NamedTuple

from .._util import jsonio
from .._util.effects import Steps
from .._util.text import plural
from ..errors import ContextOverflow, IncompleteReply, LimitReached
from ..events import ToolCall, ToolResult
from ..quirks import recovery as turns
from ..quirks.probe import Facts
from ..quirks.recovery import Turn
from ..results import Json, Result
from ..tools.calls import Job
from ..tools.coerce import Invalid
from . import payload as composing
from .backend import Link, Start
from .config import Settings, Task
from .limits import Repeats
from .request import Asker
from .state import Conversation

MAX_CORRECTIONS = 2
"""How often in a row the model may try again after an unusable reply."""

_ASK_FOR_ANSWER = "Answer in plain words, without calling a function."


class Objection(NamedTuple):
    """Why a reply is no answer."""

    for_caller: str
    for_model: str


class Run:
    def __init__(self, settings: Settings, task: Task) -> None:
        self._settings = settings
        self._task = task
        self._phase = composing.first_phase(settings, task)
        instruction = task.shape.instruction if task.shape and self._phase == "must format" else ""
        self._conversation = Conversation(settings, task, instruction)
        self._asker = Asker(settings)
        self._repeats = Repeats()
        self._steps = self._corrections = 0
        self._output: Any = None

    def steps(self, link: Link) -> Steps[None]:
        yield from self._asker.begin(link, Start(self._settings, self._task, self._first_request))
        while True:
            turn = yield from self._ask()
            if turn.proposals:
                yield from self._act(turn, link)
            elif objection := self._objection(turn):
                yield from self._correct(turn, objection)
            elif (yield from self._accept(turn)):
                return

    def result(self) -> Result:
        reply, usage, so_far = self._asker.reply, self._asker.usage, self._conversation
        return Result(
            reply.text, reply.thinking, [*so_far.calls], [*so_far.messages], usage, self._output
        )

    def _ask(self) -> Steps[Turn]:
        self._steps += 1
        names = () if self._phase == "must format" else self._settings.toolbox.keys()
        while True:
            try:
                return turns.read((yield from self._asker.ask(self._compose, bool(names))), names)
            except ContextOverflow:
                if not (
                    dropped := self._settings.drop_old_turns and self._conversation.drop_old_turns()
                ):
                    raise
            yield from self._asker.retry(
                f"The window is full: dropped {plural(dropped, 'old turn')}."
            )

    def _act(self, turn: Turn, link: Link) -> Steps[None]:
        """Answer every call with a result, even if the run stops here."""
        if turn.text:
            yield from self._asker.release()
        jobs = self._validate(turn)
        is_usable = any(job.is_pending for job in jobs)
        if limit := self._limit() or self._repeats.limit(jobs, self._settings.max_repeats):
            _deny(jobs, "the run reached a limit.")
        try:
            yield from (ToolCall(job.call) for job in jobs)
            yield from link.execute(jobs)
        finally:
            self._conversation.add_round(turn.text, self._asker.reply.thinking, jobs)
        yield from (ToolResult(job.call) for job in jobs)
        if limit:
            raise limit

        self._repeats.count(jobs)
        if is_usable:
            self._corrections = 0
            self._phase = "must answer" if self._settings.single_round else "may call"
        elif self._phase != "may call" or not self._asker.reply.calls:
            self._spend_correction("kept making calls that cannot run")

    def _validate(self, turn: Turn) -> list[Job]:
        jobs = [
            Job(
                replace(call, id=call.id or self._conversation.call_id(at)),
                self._settings.toolbox,
                flaw,
            )
            for at, (call, flaw) in enumerate(turn.proposals)
        ]
        allowed = self._allowed()
        if unwanted := [job for job in jobs if job.call.name not in allowed]:
            instead = f"Call {allowed[0]} instead." if allowed else _ASK_FOR_ANSWER
            _deny(unwanted, f"this tool is not available now. {instead}")
        return jobs

    def _objection(self, turn: Turn) -> Objection | None:
        names = ", ".join(self._allowed())
        if self._phase == "must call":
            return Objection(
                "did not make the call that was required", f"Call a function now: {names}."
            )
        if turn.is_botched and names:
            return Objection(
                "wrote a call that could not be read",
                "That call could not be read, so nothing ran. If one of these functions fits, "
                f"call it with valid JSON arguments: {names}. If none fits, answer in plain words.",
            )
        if turn.is_declined:
            return Objection("declined to call, and gave no answer", _ASK_FOR_ANSWER)
        if turn.is_botched or not turn.text.strip():
            return Objection("gave no answer", "Your reply held no answer. Answer my request now.")
        if self._phase == "must format" and self._task.shape:
            try:
                self._output = self._task.shape.parse(turn.text)
            except Invalid as error:
                return Objection(
                    f"gave an answer that does not fit its schema ({error})",
                    f"That does not fit the schema: {error}. Give the corrected JSON.",
                )
        return None

    def _correct(self, turn: Turn, objection: Objection) -> Steps[None]:
        self._spend_correction(objection.for_caller)
        if turn.is_declined and self._phase == "may call":
            self._phase = "must answer"
        if turn.text.strip():
            self._conversation.add_text(turn.text, self._asker.reply.thinking)
        yield from self._ask_again(
            objection.for_model, f"The model {objection.for_caller}; asking again."
        )

    def _accept(self, turn: Turn) -> Steps[bool]:
        """Return whether this answer ends the run."""
        yield from self._asker.release()
        self._conversation.add_text(turn.text, self._asker.reply.thinking)
        if self._task.shape is None or self._phase == "must format":
            return True
        # `format` would govern calls too, so it waits for a request of its own.
        self._phase, self._corrections = "must format", 0
        yield from self._ask_again(
            self._task.shape.instruction, "The answer is asked for again, as JSON."
        )
        return False

    def _ask_again(self, instruction: str, reason: str) -> Steps[None]:
        if limit := self._limit():
            raise limit
        self._conversation.add_instruction(instruction)
        yield from self._asker.retry(reason)

    def _spend_correction(self, cause: str) -> None:
        self._corrections += 1
        if self._corrections > MAX_CORRECTIONS:
            raise IncompleteReply(
                f"The model {cause}, and {MAX_CORRECTIONS} more tries did not help. "
                "Reword the prompt, or use a larger model."
            )

    def _limit(self) -> LimitReached | None:
        """What forbids another request, if anything does."""
        tokens, most_tokens = self._asker.usage.total_tokens, self._settings.max_total_tokens
        if self._steps >= self._settings.max_steps:
            spent, setting = plural(self._steps, "step"), "max_steps"
        elif most_tokens and tokens >= most_tokens:
            spent, setting = plural(tokens, "token"), "max_total_tokens"
        else:
            return None
        return LimitReached(
            f"Stopped after {spent} with no answer. Raise `{setting}` to allow more."
        )

    def _allowed(self) -> list[str]:
        return composing.allowed_tools(self._settings, self._task, self._phase)

    def _compose(self, facts: Facts) -> tuple[Json, list[str]]:
        messages, is_stuck = self._conversation.messages, self._repeats.is_stuck
        return composing.compose(self._settings, self._task, self._phase, facts, messages, is_stuck)

    def _first_request(self, facts: Facts) -> bytes:
        return jsonio.encode(self._compose(facts)[0])


def _deny(jobs: list[Job], reason: str) -> None:
    for job in jobs:
        if job.is_pending:
            job.settle("denied", f"Not run: {reason}")
