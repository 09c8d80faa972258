"""The rules of a run, as one generator with no I/O."""

from dataclasses import replace
from typing import Any, Literal

from . import formats, guesses, jsonio, template, turns
from .asking import Asker
from .effects import Steps
from .errors import AgentError, ContextOverflow, IncompleteReply, LimitReached
from .events import ToolCall, ToolResult
from .facts import Facts
from .link import Link, Start
from .repeats import Repeats
from .results import Call, Json, Result
from .settings import Settings, Task
from .text import plural
from .tools.arguments import Invalid
from .tools.jobs import Job, call_message, result_message
from .turns import Turn
from .wire import Reply

Phase = Literal["may call", "must call", "must answer", "must format"]

MAX_CORRECTIONS = 2
"""How often in a row the model may try again after an unusable reply."""

_ASK_FOR_ANSWER = "Answer in plain words, without calling a function."


class Run:
    def __init__(self, settings: Settings, task: Task) -> None:
        self.settings = settings
        self.task = task
        self.messages = _opening(settings, task)
        self.calls: list[Call] = []
        self.output: Any = None
        self.is_finished = False
        self._asker: Asker | None = None
        self._phase = _first_phase(settings, task)
        if self._phase == "must format" and task.shape:
            content = f"{task.question['content']}\n\n{task.shape.instruction}"
            self.messages[-1] = task.question | {"content": content}
        self._question_at = len(self.messages) - 1
        self._steps = 0
        self._corrections = 0
        self._repeats = Repeats()

    def result(self) -> Result:
        if self._asker is None:
            return Result(messages=list(self.messages))
        reply, usage = self._asker.reply, self._asker.usage
        return Result(
            reply.text, reply.thinking, list(self.calls), list(self.messages), usage, self.output
        )

    def steps(self, link: Link) -> Steps[None]:
        self._asker = asker = Asker(self.settings, link)
        start = Start(
            self.settings, self.task, lambda facts: jsonio.encode(self._compose(facts)[0])
        )
        asker.facts = yield from link.begin(start)
        while not self.is_finished:
            self._steps += 1
            names = () if self._phase == "must format" else self.settings.toolbox.keys()
            turn = turns.read((yield from self._ask(asker, hold_calls=bool(names))), names)
            if turn.proposals:
                yield from self._act(turn, link, asker)
            elif objection := self._objection(turn):
                yield from self._correct(turn, *objection, asker)
            else:
                yield from self._accept(turn, asker)

    def _ask(self, asker: Asker, hold_calls: bool) -> Steps[Reply]:
        while True:
            try:
                return (yield from asker.ask(self._compose, hold_calls))
            except ContextOverflow:
                if not (self.settings.drop_old_turns and (dropped := self._drop_old_turns())):
                    raise
            yield from asker.retry(
                f"The window is full: dropped the oldest {plural(dropped, 'turn')}."
            )

    def _drop_old_turns(self) -> int:
        """Drop a quarter of them, so that the next turns fit too and keep the prompt cache."""
        asked = [
            at for at, m in enumerate(self.messages[: self._question_at + 1]) if m["role"] == "user"
        ]
        count = (len(asked) + 2) // 4
        del self.messages[asked[0] : asked[count]]
        self._question_at -= asked[count] - asked[0]
        return count

    def _compose(self, facts: Facts) -> tuple[Json, list[str]]:
        settings, messages = self.settings, self.messages
        offers_tools = self._phase in ("may call", "must call")
        tools = [tool.schema for tool in settings.toolbox.values()] if offers_tools else []
        adjustments: list[str] = []
        if settings.adapt and facts.template:
            # A model that repeats itself gets the template's own way to an answer: no tools.
            messages, tools, adjustments = template.adapt(
                facts.template, messages, tools, not self._repeats.is_stuck
            )
        payload = {
            "model": settings.model,
            "messages": messages,
            "tools": tools or None,
            "format": self._format(),
            "stream": self.task.streamed,
            **settings.base_payload(facts.num_ctx),
            "keep_alive": settings.keep_alive,
            "logprobs": True if tools and facts.logprobs else None,
        }
        return {name: value for name, value in payload.items() if value is not None}, adjustments

    def _format(self) -> Json | str | None:
        if self._phase == "must call":
            return formats.call_format(self.settings.toolbox[name] for name in self._allowed())
        return self.task.shape.format if self._phase == "must format" and self.task.shape else None

    def _allowed(self) -> list[str]:
        if self._phase == "must call" and self.task.tool_choice != "required":
            return [self.task.tool_choice]
        return list(self.settings.toolbox) if self._phase in ("may call", "must call") else []

    def _act(self, turn: Turn, link: Link, asker: Asker) -> Steps[None]:
        """Answer every call with a result, even if the run stops here."""
        if turn.text:
            yield from asker.release()
        proposed = [
            replace(call, id=call.id or f"call_{len(self.messages)}_{index}")
            for index, (call, _) in enumerate(turn.proposals)
        ]
        jobs = [
            self._job(call, flaw) for call, (_, flaw) in zip(proposed, turn.proposals, strict=True)
        ]
        limit = self._limit() or self._repeats.limit(jobs, self.settings.max_repeats)
        is_usable = any(job.is_pending for job in jobs)
        is_guess = self._withhold_guesses(jobs, asker.reply)
        try:
            for job in jobs:
                if limit and job.is_pending:
                    job.settle("denied", "Not run: the run reached a limit.")
                yield ToolCall(job.call)
            yield from link.execute(jobs)
        finally:
            self._append_round(turn, proposed, jobs, asker.reply.thinking)
        for job in jobs:
            yield ToolResult(job.call)
        if limit:
            raise limit

        self._repeats.count(jobs)
        if is_usable:
            self._corrections = 0
            self._phase = "must answer" if self.settings.single_round or is_guess else "may call"
        elif self._phase != "may call" or not asker.reply.calls:
            self._spend_correction("kept making calls that cannot run")

    def _job(self, call: Call, flaw: str) -> Job:
        job = Job(call, self.settings.toolbox, flaw)
        if job.is_pending and call.name not in (allowed := self._allowed()):
            wanted = f"Call {allowed[0]} instead." if allowed else _ASK_FOR_ANSWER
            job.settle("denied", f"Not run: this tool is not available now. {wanted}")
        return job

    def _withhold_guesses(self, jobs: list[Job], reply: Reply) -> bool:
        is_free_choice = self._phase == "may call" and all(
            c.status == "invalid" for c in self.calls
        )
        if not (self.settings.adapt and is_free_choice and guesses.hesitated(reply)):
            return False
        if not (names := ", ".join(guesses.invented(jobs, self.messages))):
            return False
        for job in jobs:
            if job.is_pending:
                advice = "Answer without it, or ask the user."
                job.settle("denied", f"Not run: the request does not give {names}. {advice}")
        return True

    def _append_round(
        self, turn: Turn, proposed: list[Call], jobs: list[Job], thinking: str
    ) -> None:
        self._append(call_message(turn.text, proposed), thinking)
        for job in jobs:
            if job.is_pending:
                job.abandon()
            self.calls.append(job.call)
            self.messages.append(result_message(job.call, job.content, self.settings.max_result))

    def _objection(self, turn: Turn) -> tuple[str, str] | None:
        """Why this reply is no answer, and what to tell the model."""
        names = ", ".join(self._allowed())
        if self._phase == "must call":
            return "did not make the call that was required", f"Call a function now: {names}."
        if turn.is_botched and names:
            return "wrote a call that could not be read", (
                "That call could not be read, so nothing ran. If one of these functions fits, "
                f"call it with valid JSON arguments: {names}. If none fits, answer in plain words."
            )
        if turn.is_botched or turn.is_declined or not turn.text.strip():
            return "gave no answer", "Your reply held no answer. Answer my request now."
        if self._phase == "must format" and self.task.shape:
            try:
                self.output = self.task.shape.parse(turn.text)
            except Invalid as error:
                cause = f"gave an answer that does not fit its schema ({error})"
                return cause, f"That does not fit the schema: {error}. Give the corrected JSON."
        return None

    def _correct(self, turn: Turn, cause: str, instruction: str, asker: Asker) -> Steps[None]:
        self._spend_correction(cause)
        if turn.is_declined and self._phase == "may call":
            self._phase, instruction = "must answer", _ASK_FOR_ANSWER
        if turn.text.strip():
            self._append({"role": "assistant", "content": turn.text}, asker.reply.thinking)
        yield from self._ask_again(instruction, f"The model {cause}; asking again.", asker)

    def _accept(self, turn: Turn, asker: Asker) -> Steps[None]:
        yield from asker.release()
        self._append({"role": "assistant", "content": turn.text}, asker.reply.thinking)
        if self.task.shape and self._phase != "must format":
            # `format` would govern calls too, so it waits for a request of its own.
            self._phase, self._corrections = "must format", 0
            reason = "The answer is asked for again, as JSON."
            yield from self._ask_again(self.task.shape.instruction, reason, asker)
        else:
            self.is_finished = True

    def _ask_again(self, instruction: str, reason: str, asker: Asker) -> Steps[None]:
        if limit := self._limit():
            raise limit
        self.messages.append({"role": "user", "content": instruction})
        yield from asker.retry(reason)

    def _append(self, message: Json, thinking: str) -> None:
        self.messages.append(message | {"thinking": thinking} if thinking else message)

    def _spend_correction(self, cause: str) -> None:
        self._corrections += 1
        if self._corrections > MAX_CORRECTIONS:
            raise IncompleteReply(
                f"The model {cause}, and {MAX_CORRECTIONS} more tries did not help. "
                "Reword the prompt, or use a larger model."
            )

    def _limit(self) -> AgentError | None:
        """What forbids another request, if anything does."""
        steps, tokens = self.settings.max_steps, self.settings.max_total_tokens
        if self._steps >= steps:
            cause = f"Stopped after {plural(steps, 'step')} with no answer"
            return LimitReached(f"{cause}. Raise `max_steps` to allow more.")
        if tokens and (used := self.result().usage.total_tokens) >= tokens:
            cause = f"Stopped after {plural(used, 'token')} with no answer"
            return LimitReached(f"{cause}. Raise `max_total_tokens` to allow more.")
        return None


def _opening(settings: Settings, task: Task) -> list[Json]:
    if not settings.system:
        return [*task.history, task.question]
    has_system = bool(task.history) and task.history[0]["role"] == "system"
    earlier = task.history[1:] if has_system else task.history
    return [{"role": "system", "content": settings.system}, *earlier, task.question]


def _first_phase(settings: Settings, task: Task) -> Phase:
    if not settings.toolbox or task.tool_choice == "none":
        return "must format" if task.shape else "must answer"
    return "may call" if task.tool_choice == "auto" else "must call"
