"""The rules of a run, as one generator with no I/O."""

import time
from dataclasses import replace
from typing import Any, NamedTuple

from .._util import jsonio
from .._util.effects import Effects
from .._util.text import plural
from ..errors import ContextOverflow, IncompleteReply, LimitReached, MalformedCall, Paused
from ..events import ToolCall
from ..quirks import recovery
from ..quirks.model_info import ModelInfo
from ..quirks.recovery import ParsedReply
from ..results import Result
from ..tools.calls import PendingCall
from ..tools.coerce import ArgumentError
from . import limits, payload, rounds
from .backend import Backend, RunStart
from .config import Config
from .inputs import RunInput, add_system
from .request import Requester
from .state import Round

MAX_CORRECTIONS = 2
"""How often in a row the model may try again after an unusable reply."""


class RetryPrompt(NamedTuple):
    """Why a reply is no answer."""

    for_caller: str
    for_model: str


class Run:
    def __init__(self, config: Config, given: RunInput, streamed: bool) -> None:
        self._config = config
        self._given = given
        self._state = given.state
        self._streamed = streamed
        self._requester = Requester(config, given.state)
        self._parsed: ParsedReply | None = None
        self._output: Any = None
        self._started = 0.0

    def effects(self, backend: Backend) -> Effects[None]:
        self._backend = self._requester.backend = backend
        yield from self._start()
        while True:
            reply = yield from self._ask()
            if reply.proposals:
                yield from self._act(reply)
            elif retry := self._retry_prompt(reply):
                yield from self._correct(reply, retry)
            elif (yield from self._accept(reply)):
                return

    def result(self) -> Result:
        state, last = self._state, self._parsed or self._requester.reply
        calls, messages = [*state.calls], [*state.messages]
        return Result(last.text, last.thinking, calls, messages, state.usage, self._output)

    def _start(self) -> Effects[None]:
        config, state, given = self._config, self._state, self._given
        self._started = time.monotonic() - state.seconds
        if given.decisions is None:
            yield from add_system(config, given)
        start = RunStart(config, given, lambda info: jsonio.encode(self._payload(info).fields))
        state.model_info = yield from self._backend.start(start)
        if state.round and given.decisions is not None:
            checked = rounds.after_pause(state.round, given.decisions, config.toolbox)
            yield from self._run_round(state.round, checked, is_new=False)
            self._after_round(is_usable=True)

    def _ask(self) -> Effects[ParsedReply]:
        state, requester = self._state, self._requester
        state.steps, self._parsed = state.steps + 1, None
        toolbox = {} if state.phase == "must format" else self._config.toolbox
        tools = {name: tool.inlined["properties"] for name, tool in toolbox.items()}
        while True:
            try:
                reply = yield from requester.request(self._payload, tools)
            except MalformedCall:
                if not self._config.toolbox:
                    raise
                return ParsedReply("", is_malformed=True)
            except ContextOverflow:
                if not (dropped := self._drop_old_content()):
                    raise
                yield from requester.retry(f"The window is full: dropped {dropped}.")
                continue
            if reply.calls and state.phase == "must format" and state.model_info.keeps_tools:
                requester.learn(keeps_tools=False)
                yield from requester.retry("The server took the answer for a call; asking again.")
                continue
            self._parsed = recovery.parse(reply, tools)
            return self._parsed

    def _drop_old_content(self) -> str:
        if not self._config.drop_old_turns:
            return ""
        if count := self._state.drop_old_results():
            return plural(count, "old tool result")
        return plural(count, "old turn") if (count := self._state.drop_old_turns()) else ""

    def _act(self, reply: ParsedReply) -> Effects[None]:
        config, state = self._config, self._state
        yield from self._requester.relay.release(reply.text, reply.thinking)
        round, checked = rounds.of_reply(reply, state, config.toolbox)
        allowed = payload.allowed_tools(config, state)
        instead = f"Call {allowed[0]} instead." if allowed else payload.ASK_FOR_ANSWER
        unwanted = [at for at, call in enumerate(round.calls) if call.name not in allowed]
        rounds.deny(checked, unwanted, f"this tool is not available now. {instead}")
        is_usable = any(isinstance(each, PendingCall) for each in checked.values())
        if limit := self._limit() or state.repeats.limit(round.calls, config.max_repeats):
            rounds.deny(checked, list(checked), "the run reached a limit.")
        yield from self._run_round(round, checked, is_new=True)
        if limit:
            raise limit
        self._after_round(is_usable)

    def _run_round(self, round: Round, checked: rounds.Checked, is_new: bool) -> Effects[None]:
        """Give every call a result, even if the run stops here."""
        config, state, is_paused = self._config, self._state, False
        state.round, runner = round, rounds.RoundRunner(state, round, checked, self._backend)
        try:
            runner.refuse()
            yield from [ToolCall(call) for call in round.calls if is_new]
            yield from runner.run()
            if is_paused := bool(round.waiting):
                raise self._pause(round)
        finally:
            tools = (config.toolbox.get(call.name) for call in round.calls)
            sizes = [(tool and tool.max_result) or config.max_result for tool in tools]
            state.add_round(replace(round, calls=[*rounds.closed(round, is_paused)]), sizes)
            state.round = None
        state.repeats.count(round.calls, config.toolbox)

    def _pause(self, round: Round) -> Paused:
        self._state.seconds = time.monotonic() - self._started
        names = ", ".join(call.name for call in round.waiting)
        message = f"The run waits for approval of {names}. Go on with `Agent.resume`."
        return Paused(message, self._state.to_json(), round.waiting, self._state.pause_id)

    def _after_round(self, is_usable: bool) -> None:
        state = self._state
        if is_usable:
            state.corrections = 0
            state.phase = "should answer" if self._config.single_round else "may call"
        elif state.phase != "may call" or not self._requester.reply.calls:
            self._spend_correction("kept making calls that cannot run")

    def _retry_prompt(self, reply: ParsedReply) -> RetryPrompt | None:
        names = ", ".join(payload.allowed_tools(self._config, self._state))
        if self._state.phase == "must call":
            return RetryPrompt(
                "did not make the call that was required", f"Call a function now: {names}."
            )
        if reply.is_malformed and names:
            return RetryPrompt(
                "wrote a call that could not be read",
                "That call could not be read, so nothing ran. If one of these functions fits, "
                f"call it with valid JSON arguments: {names}. If none fits, answer in plain words.",
            )
        if reply.is_declined:
            return RetryPrompt("declined to call, and gave no answer", payload.ASK_FOR_ANSWER)
        if reply.is_malformed or not reply.text.strip():
            return RetryPrompt(
                "gave no answer", "Your reply held no answer. Answer my request now."
            )
        if self._state.phase == "must format" and self._given.schema:
            try:
                self._output = self._given.schema.parse(reply.text)
            except ArgumentError as error:
                return RetryPrompt(
                    f"gave an answer that does not fit its schema ({error})",
                    f"That does not fit the schema: {error}. Give the corrected JSON.",
                )
        return None

    def _correct(self, reply: ParsedReply, retry: RetryPrompt) -> Effects[None]:
        self._spend_correction(retry.for_caller)
        if reply.is_declined and self._state.phase == "may call":
            self._state.phase = "must answer"
        if reply.text.strip():
            self._state.add_text(reply.text, reply.thinking)
        yield from self._ask_again(retry.for_model, f"The model {retry.for_caller}; asking again.")

    def _accept(self, reply: ParsedReply) -> Effects[bool]:
        """Return whether this answer ends the run."""
        state, schema = self._state, self._given.schema
        yield from self._requester.relay.release(reply.text, reply.thinking)
        state.add_text(reply.text, reply.thinking)
        if schema is None or state.phase == "must format":
            return True
        # `format` would govern calls too, so it waits for a request of its own.
        state.phase, state.corrections = "must format", 0
        yield from self._ask_again(schema.instruction, "The answer is asked for again, as JSON.")
        return False

    def _ask_again(self, instruction: str, reason: str) -> Effects[None]:
        if limit := self._limit():
            raise limit
        self._state.add_instruction(instruction)
        yield from self._requester.retry(reason)

    def _spend_correction(self, cause: str) -> None:
        if self._state.phase == "should answer":
            self._state.phase = "must answer"
        self._state.corrections += 1
        if self._state.corrections > MAX_CORRECTIONS:
            raise IncompleteReply(
                f"The model {cause}, and {MAX_CORRECTIONS} more tries did not help. "
                "Reword the prompt, or use a larger model."
            )

    def _limit(self) -> LimitReached | None:
        return limits.budget_limit(self._config, self._state.steps, self._state.usage)

    def _payload(self, info: ModelInfo) -> payload.Payload:
        return payload.build(self._config, self._state, info, self._given.schema, self._streamed)
