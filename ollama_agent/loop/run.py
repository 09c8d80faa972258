"""The rules of a run: ask the model, run its calls, and repeat until it answers."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from .. import statuses
from .._util import jsonio, log
from .._util.effects import Clock, Effects
from .._util.secrets import Secrets
from .._util.text import plural
from ..calling import example, grammar, modes
from ..calling.in_json import BEFORE_QUESTION, quoted
from ..calling.native import ASK_FOR_ANSWER
from ..calling.protocol import Calling, Expected, ParsedReply, Phase, Situation
from ..errors import (
    ContextOverflow,
    DefinitionError,
    IncompleteReply,
    InvalidAnswer,
    MalformedCall,
    Paused,
)
from ..events import Adjusted, Retry, Text, ToolCall
from ..quirks.model import ModelInfo
from ..results import Call, Result
from ..tools import calls, output
from ..tools.arguments import ArgumentError, literal
from ..tools.calls import CallState, Outcome, not_run
from ..tools.tool import Tool
from ..wire import messages as wire
from ..wire.http import HttpRequest, exchange
from ..writes.approval import ApprovalChain
from . import request, rounds
from .backend import Backend
from .config import Config, result_limit
from .phases import PHASES, after_mistake
from .request import Outgoing, Requester
from .state import RunInput, save

MAX_CORRECTIONS = 2
"""How often in a row the model may try again after an unusable reply."""
ASK_ONCE_MORE = (
    BEFORE_QUESTION + "{}\nIf you need a function for it, call it now. Otherwise answer it."
)
CALL_AGAIN = "That could not be read. If you need a function, call it again. Otherwise answer."
_COULD_NOT_WRITE = (
    "The model repeated a call, so it was offered no write before it answered. "
    "If the answer claims one, check the run's calls."
)
_WAITING = Outcome("pending", not_run("it waits for approval.").output)


class Mistake(NamedTuple):
    """Why a reply is no answer."""

    for_caller: str
    for_model: str
    misfit: ArgumentError | None = None


class Run:
    """One run, or its part between two pauses. It does no I/O: it yields effects and events."""

    def __init__(
        self,
        config: Config,
        given: RunInput,
        backend: Backend,
        clock: Clock,
        secrets: Secrets,
        streamed: bool,
    ) -> None:
        self._config = config
        self._given = given
        self._state = given.state
        self._backend = backend
        self._clock = clock
        self._secrets = secrets
        self._streamed = streamed
        self._requester = Requester(config, given.state, backend, secrets)
        self._parsed: ParsedReply | None = None
        self._expected = Expected({})
        self._output: Any = None

    def effects(self) -> Effects[None]:
        """Ask the model and act on each reply, until one is the answer."""
        reply = yield from self._start()
        while True:
            if reply and (yield from self._answer_with_result(reply)):
                return
            reply = yield from self._ask()
            if self._draws_on_example(reply):
                self._state.calling.hides_example = True
                yield from self._ask_again(None, "The reply draws on our example; asking without.")
            elif reply.calls:
                yield from self._act(reply)
            elif mistake := self._mistake_in(reply):
                yield from self._correct(reply, mistake)
            elif (yield from self._accept(reply)):
                return

    def warm(self) -> Effects[None]:
        """Send the request that the run would begin with, for a reply of one token."""
        info = yield from self._backend.start(self._first_request)
        payload = self._outgoing(replace(info, logprobs=False)).payload
        payload["options"] = payload.get("options", {}) | {"num_predict": 1}
        warming = HttpRequest(jsonio.encode(payload), self._config.model)
        fault = (yield from exchange(self._backend, warming, self._secrets)).fault(warming.model)
        # A run grows the window, and one token of a call is expected to be unreadable.
        if fault and not isinstance(fault, ContextOverflow | MalformedCall):
            raise fault

    def result(self) -> Result:
        """Return the run so far."""
        state = self._state
        last = self._parsed or self._requester.reply
        return Result(
            last.text, last.thinking, [*state.calls], [*state.messages], state.usage, self._output
        )

    @property
    def _phase(self) -> Phase:
        return PHASES[self._state.phase]

    def _start(self) -> Effects[ParsedReply | None]:
        """Learn about the model. If the run resumes, finish its paused reply and return that."""
        self._state.model_info = info = yield from self._backend.start(self._first_request)
        if not info.has_vision and any(each.get("images") for each in self._state.messages):
            raise DefinitionError(
                f"{self._config.model} lacks the `vision` capability, so it would not see the "
                "images. Choose a model that has it, or leave them out."
            )
        resume = self._given.resume
        if resume is None:
            return None
        due = [call for call in resume.reply.calls if call.is_pending]
        rounds.apply_decisions(due, resume.decisions, self._config.toolbox, self._secrets)
        yield from self._run_round(resume.reply, due, announced=())
        self._after_round(resume.reply, is_usable=True)
        return resume.reply

    def _ask(self) -> Effects[ParsedReply]:
        """Get the next reply, and read it."""
        state, requester = self._state, self._requester
        state.steps += 1
        self._parsed = None
        calling = self._calling(state.model_info)
        self._expected = expected = calling.expect(self._situation(state.model_info))
        while True:
            try:
                reply = yield from requester.request(
                    self._outgoing, lambda: calling.text_filter(expected)
                )
            except MalformedCall:
                if not self._config.toolbox:
                    raise
                return ParsedReply("", is_malformed=True)
            except ContextOverflow:
                if not (dropped := self._drop_old_content()):
                    raise
                yield from requester.retry(f"The window is full: dropped {dropped}.")
                continue
            is_answer_due = self._phase.demands == "typed answer"
            if is_answer_due and reply.calls and state.model_info.keeps_tools:
                reason = "The server took the answer for a call; asking again."
                yield from requester.retry(reason, keeps_tools=False)
                continue
            self._parsed = calling.read(reply, expected)
            for call in self._parsed.calls:
                if self._has_cut_number(call.arguments):
                    call.flaw = grammar.CUT_NUMBER
            calls.identify(self._parsed.calls, len(state.messages))
            self._backend.note(reply, self._parsed)
            return self._parsed

    def _has_cut_number(self, value: Any) -> bool:
        had_format = "format" in self._requester.payload
        return had_format and grammar.has_cut_number(value, self._state.messages)

    def _draws_on_example(self, reply: ParsedReply) -> bool:
        if not self._expected.shows_example:
            return False
        return example.is_drawn_on(reply, self._situation(self._state.model_info))

    def _act(self, reply: ParsedReply) -> Effects[None]:
        """Validate a reply's calls, refuse those that may not run now, and run the rest."""
        config, state = self._config, self._state
        allowed = self._allowed_tools()
        yield list(self._requester.relay.release(reply.text, reply.thinking))
        instead = f"Call {allowed[0]} instead." if allowed else ASK_FOR_ANSWER
        for call in reply.calls:
            call.validate(config.toolbox, self._secrets)
            if call.is_pending and call.name not in allowed:
                call.refuse(not_run(f"this tool is not available now. {instead}"))
        usable = [call for call in reply.calls if call.is_pending]
        # A final tool needs no further request, so it may run on the last step.
        limit = None if self._final_tool(reply) else state.limit(config)
        if limit is None:
            limit = state.repeats.limit(reply.calls, config.max_repeats)
        if limit:
            for call in usable:
                call.refuse(not_run("the run reached a limit."))
        yield from self._run_round(reply, reply.calls, announced=reply.calls)
        if limit:
            raise limit
        self._after_round(reply, is_usable=bool(usable))

    def _final_tool(self, reply: ParsedReply) -> Tool[..., Any] | None:
        """Return the tool of a reply's only call, if its result can be the answer."""
        if len(reply.calls) != 1:
            return None
        tool = self._config.toolbox.get(reply.calls[0].name)
        return tool if tool and tool.final else None

    def _answer_with_result(self, reply: ParsedReply) -> Effects[bool]:
        """Make a final tool's result the answer if it is one, and return whether it is."""
        if (tool := self._final_tool(reply)) is None:
            return False
        state = self._state
        call = reply.calls[0]
        try:
            if _has_unknown_write(state.calls):
                raise ArgumentError(["the model has to tell the user of an unknown write"])
            self._output = output.of_result(call, tool, self._given.schema)
        except ArgumentError:
            if limit := state.limit(self._config):
                raise limit from None
            return False
        text = calls.as_text(call.output)
        self._parsed = ParsedReply(text, reply.thinking)
        state.messages.append(wire.assistant(state.messages[-1]["content"]))
        if reply.text:
            yield [Retry("The tool's result is the answer.")]
        yield [Text(text)]
        return True

    def _run_round(
        self, reply: ParsedReply, due: Sequence[CallState], announced: Sequence[CallState]
    ) -> Effects[None]:
        """Run the calls that are due. Each gets a result message, even if the run stops here."""
        unfinished = calls.NOT_STARTED
        try:
            for call in due:
                if call.is_refused:
                    self._backend.refused(call)
            yield [ToolCall(call.snapshot()) for call in announced]
            yield from rounds.run_round(self._backend, due, reply.calls, self._secrets)
            if any(call.write.awaits_decision for call in due):
                unfinished = _WAITING
                raise self._pause(reply)
        finally:
            for call in due:
                if call.is_pending:
                    call.end(Outcome(unfinished.status, call.output or unfinished.output))
            self._append_round(reply)
        self._state.repeats.count(reply.calls, self._config.toolbox)
        if not self._state.model_info.has_vision:
            yield from self._report_unseen_images(reply)

    def _append_round(self, reply: ParsedReply) -> None:
        config, state = self._config, self._state
        results = [
            call.result_text(result_limit(config, call.name), self._secrets) for call in reply.calls
        ]
        calls.append_round(
            state.messages,
            reply.text,
            reply.thinking,
            reply.calls,
            results,
            can_see=state.model_info.has_vision,
            # A person is told of the writes that earlier turns have made.
            marks_writes=ApprovalChain.of(config.approve).person is not None,
        )
        state.calls += [call.snapshot() for call in reply.calls]

    def _report_unseen_images(self, reply: ParsedReply) -> Effects[None]:
        for call in reply.calls:
            if call.images:
                model = self._config.model
                reason = f"An image from {call.name} is left out: {model} lacks `vision`."
                log.warning("%s", reason)
                yield [Adjusted(reason)]

    def _pause(self, reply: ParsedReply) -> Paused:
        state = self._state
        waiting = [each for call in reply.calls for each in call.waiting]
        state.seconds = self._clock.spent
        names = ", ".join(call.name for call in waiting)
        message = f"The run waits for approval of {names}. Go on with `Agent.resume`."
        return Paused(message, save(state, reply), waiting, state.pause_id(reply.calls))

    def _after_round(self, reply: ParsedReply, is_usable: bool) -> None:
        """Choose the next phase. `is_usable` says that at least one call of the round could run."""
        state = self._state
        state.calling.note_round(reply.calls[-1], self._config.toolbox)
        if is_usable:
            state.corrections = 0
            state.phase = "should answer" if self._config.single_round else "may call"
        # Invalid calls that came in the expected form count only towards `max_steps`.
        elif self._phase.allows != "any" or reply.is_stray:
            self._spend_correction("kept making calls that cannot run")

    def _mistake_in(self, reply: ParsedReply) -> Mistake | None:
        """Say why a reply without calls cannot be accepted, if it cannot."""
        names = ", ".join(self._allowed_tools())
        if self._phase.allows == "required":
            return Mistake(
                "did not make the call that was required", f"Call a function now: {names}."
            )
        is_call_possible = self._phase.allows == "any" and not self._expected.is_constrained
        # Empty JSON is a failed call only where the model could have written a call that way.
        is_empty_json = reply.text.strip() in ("[]", "{}") and not is_call_possible
        if (reply.is_malformed and not is_empty_json) or not reply.text.strip():
            did = "wrote a call that could not be read" if reply.is_malformed else "gave no answer"
            if reply.is_malformed and self._phase.allows == "any":
                return Mistake(did, CALL_AGAIN)
            return Mistake(did, "Your reply held no answer. Answer my request now.")
        if self._expected.is_typed and self._given.schema:
            try:
                if self._has_cut_number(literal(reply.text)):
                    raise ArgumentError([grammar.CUT_NUMBER])
                self._output = self._given.schema.parse(reply.text)
            except ArgumentError as error:
                return Mistake(
                    f"gave an answer that does not fit its schema ({error})",
                    f"That does not fit the schema: {error}. Give the corrected JSON.",
                    error,
                )
        return None

    def _correct(self, reply: ParsedReply, mistake: Mistake) -> Effects[None]:
        """Ask again after an unusable reply, with the first remedy that has not been tried."""
        self._spend_correction(mistake.for_caller, mistake.misfit)
        state = self._state
        reason = f"The model {mistake.for_caller}; asking again"
        may_call = self._config.toolbox and state.offers_tools
        had_format = "format" in self._requester.payload
        if may_call and not had_format:
            state.calling.is_under_grammar = True
            yield from self._ask_again(None, f"{reason} under a grammar.")
        elif had_format and self._switch_thinking(reply):
            think = jsonio.compact(state.calling.needs_thinking)
            yield from self._ask_again(None, f"{reason} with `think: {think}`.")
        else:
            if reply.text.strip():
                state.messages.append(wire.assistant(reply.text, reply.thinking))
            yield from self._ask_again(mistake.for_model, f"{reason}.")

    def _switch_thinking(self, reply: ParsedReply) -> bool:
        return self._state.model_info.thinks_first and self._state.calling.switch_thinking(
            is_on=self._requester.payload.get("think") is not False,
            has_thought=bool(reply.thinking),
            is_json=jsonio.is_json(self._requester.reply.text),
        )

    def _resolve_doubt(self, reply: ParsedReply) -> Effects[bool]:
        """Ask again if a reply may have been meant as a call, and return whether that is done."""
        state = self._state
        if not reply.is_doubtful or self._phase.allows != "any" or state.limit(self._config):
            return False
        if not state.calling.was_doubtful:
            state.calling.was_doubtful = True
            state.messages.append(wire.assistant(reply.text, reply.thinking))
            # Without the question, a small model answers the instruction instead.
            question = quoted(state.messages[state.question_at], self._secrets)
            again = ASK_ONCE_MORE.format(question)
            yield from self._ask_again(again, "A call may be missing; asking once more.")
            return True
        if reply.has_raw_call and not self._expected.is_constrained:
            state.calling.is_under_grammar = True
            yield from self._ask_again(None, "A call is text again; asking under a grammar.")
            return True
        return False

    def _accept(self, reply: ParsedReply) -> Effects[bool]:
        """Add an answer to the conversation, and return whether it ends the run."""
        state, schema = self._state, self._given.schema
        if (yield from self._resolve_doubt(reply)):
            return False
        state.messages.append(wire.assistant(reply.text, reply.thinking))
        yield list(self._requester.relay.release(reply.text, reply.thinking))
        if self._expected.withholds_writes:
            log.warning("%s", _COULD_NOT_WRITE)
            yield [Adjusted(_COULD_NOT_WRITE)]
        if schema is None or self._expected.is_typed:
            return True
        # `format` would have blocked calls, so the JSON is asked for in a request of its own.
        state.phase = "must format"
        state.corrections = 0
        yield from self._ask_again(schema.instruction, "The answer is asked for again, as JSON.")
        return False

    def _ask_again(self, instruction: str | None, reason: str) -> Effects[None]:
        if limit := self._state.limit(self._config):
            raise limit
        if instruction:
            self._state.messages.append(wire.user(instruction))
        yield from self._requester.retry(reason)

    def _spend_correction(self, cause: str, misfit: ArgumentError | None = None) -> None:
        self._state.phase = after_mistake(self._state.phase)
        self._state.corrections += 1
        if self._state.corrections > MAX_CORRECTIONS:
            message = (
                f"The model {cause}, and {MAX_CORRECTIONS} more tries did not help. "
                "Reword the prompt, or use a larger model."
            )
            if misfit:
                raise InvalidAnswer(message, misfit.errors()) from misfit.__cause__
            raise IncompleteReply(message)

    def _drop_old_content(self) -> str:
        """Make room if the agent allows it, and say what was dropped."""
        if not self._config.drop_old_turns:
            return ""
        if count := self._state.drop_old_results(self._config.toolbox):
            return plural(count, "old tool result")
        if count := self._state.drop_old_turns():
            return plural(count, "old turn")
        return ""

    def _allowed_tools(self) -> list[str]:
        match self._phase.allows:
            case "any":
                return list(self._config.toolbox)
            case "required":
                return self._state.required
            case "none":
                return []

    def _calling(self, info: ModelInfo) -> Calling:
        config = self._config
        usual = modes.usual_mode(config.calling, bool(config.toolbox), info, config.adapt)
        return modes.choose(usual, self._state.calling)

    def _situation(self, info: ModelInfo) -> Situation:
        config, state = self._config, self._state
        messages = [wire.as_sent(message) for message in state.messages]
        question = messages[state.question_at]
        opening = next(at for at, message in enumerate(messages) if message["role"] != "system")
        messages[opening:opening] = config.example_messages
        look_ups = state.calling.look_ups
        return Situation(
            messages=messages,
            question=question,
            toolbox=config.toolbox,
            allowed=[config.toolbox[name] for name in self._allowed_tools()],
            last_round=state.calling.last_round,
            look_ups=[tool for tool in config.toolbox.values() if tool.name in look_ups],
            wants_example=not (config.example_messages or state.calling.hides_example),
            phase=self._phase,
            offers_tools=state.offers_tools,
            has_repeated=state.repeats.was_in_vain,
            is_stuck=state.repeats.is_stuck(config, state.steps),
            is_last_step=bool(state.calls) and state.steps >= config.max_steps,
            schema=self._given.schema,
            info=info,
            adapts=config.adapt,
            is_automatic=config.calling == "auto",
            secrets=self._secrets,
        )

    def _outgoing(self, info: ModelInfo) -> Outgoing:
        """Build the next request."""
        draft = self._calling(info).draft(self._situation(info))
        return request.build(draft, self._config, self._state, info, self._streamed)

    def _first_request(self, info: ModelInfo) -> bytes:
        return jsonio.encode(self._outgoing(info).payload)


def _has_unknown_write(made: Sequence[Call]) -> bool:
    return any(statuses.is_in_doubt(call.status) or _has_unknown_write(call.calls) for call in made)
