"""The messages of a run, in which every call is followed by its result."""

from ..results import Call, Json
from ..tools.calls import Job, call_message, result_message
from .config import Settings, Task


class Conversation:
    def __init__(self, settings: Settings, task: Task, instruction: str = "") -> None:
        history, question = list(task.history), task.question
        if settings.system:
            has_system = bool(history) and history[0]["role"] == "system"
            history[: int(has_system)] = [{"role": "system", "content": settings.system}]
        if instruction:
            question = question | {"content": f"{question['content']}\n\n{instruction}"}
        self.messages = [*history, question]
        self.calls: list[Call] = []
        self._question_at = len(history)
        self._max_result = settings.max_result

    def call_id(self, index: int) -> str:
        """For a call that came without one. It is not random, so that replay sends the same."""
        return f"call_{len(self.messages)}_{index}"

    def add_instruction(self, text: str) -> None:
        self.messages.append({"role": "user", "content": text})

    def add_text(self, text: str, thinking: str) -> None:
        self._add_reply({"role": "assistant", "content": text}, thinking)

    def add_round(self, text: str, thinking: str, jobs: list[Job]) -> None:
        self._add_reply(call_message(text, [job.proposed for job in jobs]), thinking)
        for job in jobs:
            if job.is_pending:
                job.abandon()
            self.calls.append(job.call)
            self.messages.append(result_message(job.call, job.content, self._max_result))

    def drop_old_turns(self) -> int:
        """Drop a quarter of them, so that the next turns fit too and keep the prompt cache."""
        asked = [at for at in range(self._question_at + 1) if self.messages[at]["role"] == "user"]
        count = (len(asked) + 2) // 4
        del self.messages[asked[0] : asked[count]]
        self._question_at -= asked[count] - asked[0]
        return count

    def _add_reply(self, message: Json, thinking: str) -> None:
        self.messages.append(message | {"thinking": thinking} if thinking else message)
