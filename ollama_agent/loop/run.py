"""The rules of a run: ask the model, run its calls, and repeat until it answers."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from .._util import jsonio, log
from .._util.effects import Clock, Effects
from .._util.secrets import Secrets
from .._util.text import plural
from ..calling import json_form, recovery
from ..calling.recovery import Expected, ParsedReply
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
from ..results import Call, Json, Result
from ..tools import calls
from ..tools.arguments import ArgumentError
from ..tools.calls import CallState, Outcome, not_run
from ..tools.tool import Tool
from ..wire import messages as wire
from ..wire.http import HttpRequest, exchange
from ..writes.approval import ApprovalChain
from . import output, request, rounds
from .backend import Backend
from .config import Config, result_limit
from .request import Draft, Requester
from .state import PhaseName, RunInput, save

MAX_CORRECTIONS = 2
"""How often in a row the model may try again after an unusable reply."""
ASK_FOR_ANSWER = "Answer in plain words, without calling a function."
ASK_ONCE_MORE = "My request: {}\nIf you need a function for it, call it now. Otherwise answer it."
_WAITING = Outcome("pending", not_run("it waits for approval.").output)


class Phase(NamedTuple):
    """What a request asks for, and what its reply may be."""

    allows: Literal["any", "required", "none"]
    """The tools whose calls may run."""
    lists_tools: Literal["always", "unless stuck", "if cached", "never"]
    """When the request lists the tools. It is all or none, since they begin the cached prompt.

    "unless stuck": until the model keeps repeating a call. "if cached": only to keep that cache.
    """
    grammar: Literal["call", "answer"] | None
    """What `format` allows in a native request. In JSON, `allows` decides that."""
    after_mistake: PhaseName


PHASES: dict[PhaseName, Phase] = {
    # A run begins in one of these two, and is in the first after each round of calls.
    "may call": Phase("any", "unless stuck", None, "may call"),
    "must call": Phase("required", "always", "call", "must call"),
    # After the one round of `single_round`, or a repeated call in JSON.
    "should answer": Phase("none", "if cached", None, "must answer"),
    # A run that may use no tool begins in one of these two. A native typed run ends in the last.
    "must answer": Phase("none", "never", None, "must answer"),
    "must format": Phase("none", "if cached", "answer", "must format"),
}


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
        self._awaited = Expected({})
        self._output: Any = None

    def effects(self) -> Effects[None]:
        """Ask the model and act on each reply, until one is the answer."""
        reply = yield from self._start()
        while not (reply and (yield from self._answer_with_result(reply))):
            reply = yield from self._ask()
            if self._is_json_repeat(reply):
                yield from self._stop_repeating(reply)
            elif reply.calls:
                yield from self._act(reply)
            elif mistake := self._mistake_in(reply):
                yield from self._correct(reply, mistake)
            elif (yield from self._accept(reply)):
                return

    def warm(self) -> Effects[None]:
        """Send the request that the run would begin with, for a reply of one token."""
        info = yield from self._backend.start(self._first_request)
        payload = self._draft(replace(info, logprobs=False)).payload
        payload["options"] = payload.get("options", {}) | {"num_predict": 1}
        warming = HttpRequest(jsonio.encode(payload), self._config.model)
        fault = (yield from exchange(self._backend, warming, self._secrets)).fault(warming.model)
        # A run grows the window, and one token of a call is expected to be unreadable.
        if fault and not isinstance(fault, ContextOverflow | MalformedCall):
            raise fault

    def result(self) -> Result:
        """Return the run so far."""
        state, last = self._state, self._parsed or self._requester.reply
        made, messages = [*state.calls], [*state.messages]
        return Result(last.text, last.thinking, made, messages, state.usage, self._output)

    @property
    def _phase(self) -> Phase:
        return PHASES[self._state.phase]

    def _is_json(self, info: ModelInfo) -> bool:
        return self._state.is_under_grammar or request.calls_in_json(self._config, info)

    def _expected(self, info: ModelInfo) -> Expected:
        """Say what the next reply may be."""
        in_json = self._is_json(info) and self._state.tool_choice != "none"
        is_typed = bool(self._given.schema) if in_json else self._phase.grammar == "answer"
        toolbox = {} if is_typed and not in_json else self._config.toolbox
        tools = {name: tool.inlined for name, tool in toolbox.items()}
        return Expected(tools, in_json, is_typed, info.end_of_thinking, info.has_parser)

    def _start(self) -> Effects[ParsedReply | None]:
        """Learn about the model. If the run resumes, finish its paused reply and return that."""
        self._state.model_info = info = yield from self._backend.start(self._first_request)
        if not info.has_vision and any(each.get("images") for each in self._state.messages):
            raise DefinitionError(
                f"{self._config.model} lacks the `vision` capability, so it would not see the "
                "images. Choose a model that has it, or leave them out."
            )
        if resume := self._given.resume:
            due = [call for call in resume.reply.calls if call.is_pending]
            rounds.apply_decisions(due, resume.decisions, self._config.toolbox, self._secrets)
            yield from self._run_round(resume.reply, due, announced=())
            self._after_round(is_usable=True)
        return resume.reply if resume else None

    def _ask(self) -> Effects[ParsedReply]:
        """Get the next reply, and read it."""
        state, requester = self._state, self._requester
        state.steps, self._parsed = state.steps + 1, None
        self._awaited = expected = self._expected(state.model_info)
        while True:
            try:
                reply = yield from requester.request(self._draft, expected)
            except MalformedCall:
                if not self._config.toolbox:
                    raise
                return ParsedReply("", is_malformed=True)
            except ContextOverflow:
                if not (dropped := self._drop_old_content()):
                    raise
                yield from requester.retry(f"The window is full: dropped {dropped}.")
                continue
            if self._phase.grammar == "answer" and reply.calls and state.model_info.keeps_tools:
                reason = "The server took the answer for a call; asking again."
                yield from requester.retry(reason, keeps_tools=False)
                continue
            self._parsed = recovery.parse(reply, expected)
            calls.identify(self._parsed.calls, len(state.messages))
            self._backend.note(reply, self._parsed)
            return self._parsed

    def _is_json_repeat(self, reply: ParsedReply) -> bool:
        """Whether a reply in JSON only repeats a call whose result no write can have changed."""
        if not (self._awaited.in_json and self._phase.allows == "any" and len(reply.calls) == 1):
            return False
        call, toolbox = replace(reply.calls[0]), self._config.toolbox
        call.validate(toolbox, self._secrets)
        if call.is_refused or toolbox[call.name].repeatable or self._state.limit(self._config):
            return False
        repeated = call.name, call.arguments, "ok"
        for earlier in reversed(self._state.calls):
            if (earlier.name, earlier.arguments, earlier.status) == repeated:
                return True
            if earlier.calls or (earlier.name in toolbox and toolbox[earlier.name].may_write):
                break
        return False

    def _stop_repeating(self, reply: ParsedReply) -> Effects[None]:
        """Allow only the answer, since under a grammar a small model repeats until a limit."""
        if self._config.toolbox[reply.calls[0].name].writes:  # The rules for writes decide.
            yield from self._act(reply)
        else:
            yield from self._requester.retry("The model repeats a call; asking for the answer.")
        if reply.calls[0].status != "ok":
            self._state.phase = "should answer"

    def _act(self, reply: ParsedReply) -> Effects[None]:
        """Validate a reply's calls, refuse those that may not run now, and run the rest."""
        config, state, allowed = self._config, self._state, self._allowed_tools()
        yield list(self._requester.relay.release(reply.text, reply.thinking))
        instead = f"Call {allowed[0]} instead." if allowed else ASK_FOR_ANSWER
        for call in reply.calls:
            call.validate(config.toolbox, self._secrets)
            if call.is_pending and call.name not in allowed:
                call.refuse(not_run(f"this tool is not available now. {instead}"))
        usable = [call for call in reply.calls if call.is_pending]
        # A final tool needs no further request, so it may run on the last step.
        limit = None if self._final_tool(reply) else state.limit(config)
        if limit := limit or state.repeats.limit(reply.calls, config.max_repeats):
            for call in usable:
                call.refuse(not_run("the run reached a limit."))
        yield from self._run_round(reply, reply.calls, announced=reply.calls)
        if limit:
            raise limit
        self._after_round(bool(usable))

    def _final_tool(self, reply: ParsedReply) -> Tool[..., Any] | None:
        """Return the tool of a reply's only call, if its result can be the answer."""
        tool = self._config.toolbox.get(reply.calls[0].name) if len(reply.calls) == 1 else None
        return tool if tool and tool.final else None

    def _answer_with_result(self, reply: ParsedReply) -> Effects[bool]:
        """Make a final tool's result the answer if it is one, and return whether it is."""
        if (tool := self._final_tool(reply)) is None:
            return False
        state, call = self._state, reply.calls[0]
        try:
            if _has_unknown_write(state.calls):
                raise ArgumentError(["the model has to tell the user of an unknown write"])
            self._output = output.of_result(call, tool, self._given.schema)
        except ArgumentError:
            if limit := state.limit(self._config):
                raise limit from None
            return False
        self._parsed = ParsedReply(text := calls.as_text(call.output), reply.thinking)
        state.messages.append(wire.assistant(state.messages[-1]["content"]))
        yield [*[Retry("The tool's result is the answer.")] * bool(reply.text), Text(text)]
        return True

    def _run_round(
        self, reply: ParsedReply, due: Sequence[CallState], announced: Sequence[CallState]
    ) -> Effects[None]:
        """Run the calls that are due. Each gets a result message, even if the run stops here."""
        config, state, unfinished = self._config, self._state, calls.NOT_STARTED
        can_see = state.model_info.has_vision
        try:
            for call in due:
                if call.is_refused:
                    self._backend.refused(call)
            yield [ToolCall(call.snapshot()) for call in announced]
            yield from rounds.run_round(self._backend, due, reply.calls, self._secrets)
            if any(call.awaits_decision for call in due):
                unfinished = _WAITING
                raise self._pause(reply)
        finally:
            for call in due:
                if call.is_pending:
                    call.end(Outcome(unfinished.status, call.output or unfinished.output))
            results = [
                call.result_text(result_limit(config, call.name), self._secrets)
                for call in reply.calls
            ]
            # A person is told of the writes that earlier turns have made.
            asks_person = ApprovalChain.of(config.approve).person is not None
            calls.append_round(
                state.messages,
                reply.text,
                reply.thinking,
                reply.calls,
                results,
                can_see,
                asks_person,
            )
            state.calls += [call.snapshot() for call in reply.calls]
        state.repeats.count(reply.calls, config.toolbox)
        for call in () if can_see else (call for call in reply.calls if call.images):
            reason = f"An image from {call.name} is left out: {config.model} lacks `vision`."
            log.warning("%s", reason)
            yield [Adjusted(reason)]

    def _pause(self, reply: ParsedReply) -> Paused:
        state, waiting = self._state, [each for call in reply.calls for each in call.waiting]
        state.seconds = self._clock.spent
        names = ", ".join(call.name for call in waiting)
        message = f"The run waits for approval of {names}. Go on with `Agent.resume`."
        return Paused(message, save(state, reply), waiting, state.pause_id(reply.calls))

    def _after_round(self, is_usable: bool) -> None:
        state, was_well_formed = self._state, self._requester.reply.calls or self._awaited.in_json
        state.was_doubtful = False
        if is_usable:
            state.corrections, state.is_under_grammar = 0, False
            state.phase = "should answer" if self._config.single_round else "may call"
        # Invalid calls that came in the expected form count only towards `max_steps`.
        elif self._phase.allows != "any" or not was_well_formed:
            self._spend_correction("kept making calls that cannot run")

    def _mistake_in(self, reply: ParsedReply) -> Mistake | None:
        """Say why a reply without calls cannot be accepted, if it cannot."""
        names = ", ".join(self._allowed_tools())
        if self._phase.allows == "required":
            return Mistake(
                "did not make the call that was required", f"Call a function now: {names}."
            )
        is_call_possible = self._phase.allows == "any" and not self._awaited.in_json
        is_list = reply.text.strip() == "[]" and not is_call_possible
        if (reply.is_malformed and not is_list) or not reply.text.strip():
            did = "wrote a call that could not be read" if reply.is_malformed else "gave no answer"
            return Mistake(did, "Your reply held no answer. Answer my request now.")
        if self._awaited.is_typed and self._given.schema:
            try:
                self._output = self._given.schema.parse(reply.text)
            except ArgumentError as error:
                return Mistake(
                    f"gave an answer that does not fit its schema ({error})",
                    f"That does not fit the schema: {error}. Give the corrected JSON.",
                    error,
                )
        return None

    def _correct(self, reply: ParsedReply, mistake: Mistake) -> Effects[None]:
        self._spend_correction(mistake.for_caller, mistake.misfit)
        state, reason = self._state, f"The model {mistake.for_caller}; asking again."
        may_call = self._config.toolbox and state.tool_choice != "none"
        had_format = self._awaited.in_json or self._phase.grammar
        if may_call and not had_format:
            state.is_under_grammar = True
            return (yield from self._ask_again(None, f"{reason[:-1]} under a grammar."))
        may_think = state.model_info.thinks_first and self._config.think is not False
        if had_format and may_think and not (reply.thinking or state.skips_thinking):
            state.skips_thinking = True  # The server waited for thinking, and applied no grammar.
            return (yield from self._ask_again(None, f"{reason[:-1]} with `think: false`."))
        if reply.text.strip():
            state.messages.append(wire.assistant(reply.text, reply.thinking))
        yield from self._ask_again(mistake.for_model, reason)

    def _accept(self, reply: ParsedReply) -> Effects[bool]:
        """Add an answer to the conversation, and return whether it ends the run."""
        state, schema = self._state, self._given.schema
        state.messages.append(wire.assistant(reply.text, reply.thinking))
        may_ask = not (state.was_doubtful or state.limit(self._config))
        if reply.is_doubtful and may_ask and self._phase.allows == "any":
            state.was_doubtful = True
            # Without the question, a small model answers the instruction instead.
            again = ASK_ONCE_MORE.format(
                json_form.quoted(state.messages[state.question_at], self._secrets)
            )
            yield from self._ask_again(again, "A call may be missing; asking once more.")
            return False
        yield list(self._requester.relay.release(reply.text, reply.thinking))
        if schema is None or self._awaited.is_typed:
            return True
        # `format` would have blocked calls, so the JSON is asked for in a request of its own.
        state.phase, state.corrections = "must format", 0
        yield from self._ask_again(schema.instruction, "The answer is asked for again, as JSON.")
        return False

    def _ask_again(self, instruction: str | None, reason: str) -> Effects[None]:
        if limit := self._state.limit(self._config):
            raise limit
        self._state.messages += [wire.user(instruction)] if instruction else []
        yield from self._requester.retry(reason)

    def _spend_correction(self, cause: str, misfit: ArgumentError | None = None) -> None:
        self._state.phase = self._phase.after_mistake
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
        return plural(count, "old turn") if (count := self._state.drop_old_turns()) else ""

    def _allowed_tools(self) -> list[str]:
        allowed = {"any": list(self._config.toolbox), "required": self._state.required, "none": []}
        return allowed[self._phase.allows]

    def _draft(self, info: ModelInfo) -> Draft:
        """Build the next request, as the phase says."""
        config, state, phase, schema = self._config, self._state, self._phase, self._given.schema
        format = schema.format if schema and phase.grammar == "answer" else None
        if self._expected(info).in_json:
            draft, format = self._json_draft(info)
        elif self._is_json(info):  # No tool is offered, but the history may hold calls.
            draft = request.in_json(config, info, state, "", self._secrets)
        else:
            tools = list(config.toolbox.values()) if self._lists_tools(info) else []
            if phase.grammar == "call":
                required = [config.toolbox[name] for name in state.required]
                format = output.call_format(required, info.sorts_format)
            is_stuck = phase.allows == "any" and config.toolbox and not tools
            # Leaving the tools out is not enough: a model also imitates its own earlier calls.
            messages = [*state.messages, wire.user(ASK_FOR_ANSWER)] if is_stuck else state.messages
            draft = request.native(config, info, messages, tools)
            if is_stuck:
                reason = "The model repeats a call, so it is asked to answer without tools."
                draft.adjustments.append(reason)
        draft = request.completed(
            draft, config, info, format, self._streamed, phase.grammar != "answer"
        )
        if state.skips_thinking and format:
            draft.payload["think"] = False
        return draft

    def _json_draft(self, info: ModelInfo) -> tuple[Draft, Json]:
        """Return the messages, which are the same in every phase, and the phase's `format`."""
        config, state, schema = self._config, self._state, self._given.schema
        allowed = [config.toolbox[name] for name in self._allowed_tools()]
        is_last = state.calls and state.steps >= config.max_steps
        if self._phase.allows == "any" and (is_last or state.repeats.is_stuck(config, state.steps)):
            allowed = [tool for tool in allowed if tool.final and is_last]
        typed = (schema.inlined or {"type": "object"}) if schema else None
        answer = None if self._phase.grammar == "call" else typed or {"type": "string"}
        listing = json_form.instructions(config.toolbox.values(), typed)
        draft = request.in_json(config, info, state, listing, self._secrets)
        return draft, json_form.reply_format(allowed, answer)

    def _lists_tools(self, info: ModelInfo) -> bool:
        config, state, rule = self._config, self._state, self._phase.lists_tools
        if rule == "if cached":
            # Where a template moves the tools to the end, they save no time and invite a call.
            moves_tools = config.adapt and info.template and info.template.moves_tools
            return info.keeps_tools and not moves_tools and state.tool_choice != "none"
        if rule == "unless stuck":
            return not state.repeats.is_stuck(config, state.steps)
        return rule == "always"

    def _first_request(self, info: ModelInfo) -> bytes:
        return jsonio.encode(self._draft(info).payload)


def _has_unknown_write(made: Sequence[Call]) -> bool:
    return any(call.status == "unknown" or _has_unknown_write(call.calls) for call in made)
