"""Commands that play a fixture offline: replay and demo."""

import re
from pathlib import Path
from typing import Unpack, cast

import click

from .. import examples
from ..agent import Agent
from ..diffing.diff import diff
from ..diffing.timeline import answers, timeline
from ..errors import AgentError, DefinitionError, FixtureError, Paused, ReplayMismatch
from ..events import Event
from ..recording.fixture import Part
from ..recording.player import Player
from ..recording.rules import Rule
from ..recording.store import load
from ..results import Call, Result
from ..runs import ResumeOptions, RunOptions, secrets_of
from ..streams import Stream
from ..tools.functions import needs_context
from ..writes.approval import ApprovalChain, Decision, Defer, Deny, Repeat
from . import options
from .console import follow
from .diff import print_text, report_of
from .loading import build_agent, with_terminal_approval
from .options import PATH, AgentFlags, option
from .running import repeat_of
from .show import print_timeline
from .terminal import note, out, out_json

_CORRECTION = re.compile(r"(?s)(?<=\AThat does not fit the schema: ).*")
"""A fixture has only the schema of a typed answer, whose errors are worded unlike the type's."""


@options.command()
@click.argument("fixture", type=PATH)
@options.agent
@options.run_tools
@option("--run-reads", "Run only the tools that do not write for real.")
@options.ignoring
@option("--substitute NAME=VALUE", "Today's value for a recorded name.", multiple=True)
@options.as_json
def replay(
    fixture: Path,
    run_tools: bool,
    run_reads: bool,
    ignore: list[Rule],
    substitute: tuple[str, ...],
    as_json: bool,
    **flags: Unpack[AgentFlags],
) -> None:
    """Play a fixture offline.

    With an agent, the real loop runs and each request must match the recorded one. Without, any
    client's fixture plays as it was recorded.
    """
    shapes_requests = flags["model"] or flags["system"] or flags["option"] or ignore
    if run_tools and run_reads:
        raise click.UsageError("Choose either --run-tools or --run-reads.")
    if not (options.names_an_agent(flags) or shapes_requests):
        if run_tools or run_reads:
            raise DefinitionError("Running the tools needs their code: add --agent or --tools.")
        return _play(fixture, as_json)
    runs_tools = run_tools or run_reads
    agent = build_agent(flags, None if runs_tools else fixture)
    player = Player(
        fixture,
        ignore=[*ignore, _CORRECTION],
        substitute=dict(each.partition("=")[::2] for each in substitute),
        run_tools="reads" if run_reads else run_tools,
        how_to_record=f"ollama-agent run PROMPT --record {fixture}, with the same agent",
        secrets=secrets_of(agent),
    )
    return _Replay(player, agent, flags, as_json).play()


def _play(fixture: Path, as_json: bool) -> None:
    shown = timeline(load(fixture))
    given = answers(shown)
    if as_json:
        calls = [call for step in shown["steps"] if not step["called_by"] for call in step["calls"]]
        out_json({"text": given[-1] if given else "", "calls": calls, **shown})
    else:
        print_timeline(shown, note, answers=False)
        for answer in given:
            out(answer)
    if shown["outcome"] != "ok":
        raise AgentError(shown["error"] or f"The recorded run is {shown['outcome']}.")


@options.command()
def demo() -> None:
    """Replay a real recording and show a diff, with no Ollama."""
    shoes = examples.FIXTURES / "shoes"
    question = "How much are the shoes?"
    agent = examples.example("shop").replace(model=examples.RECORDED_MODEL)
    out(f"1. Replay: the real loop, against a recording of {agent.model}.\n", "blue")
    out(f"> {question}")
    follow(agent.events(question, replay=shoes), agent.model)

    out("\n2. Change the system prompt, and the same replay fails.\n", "blue")
    try:
        agent.replace(system="You are a grumpy shop assistant.").run(question, replay=shoes)
    except ReplayMismatch as mismatch:
        out(str(mismatch).replace(str(shoes), "fixtures/shoes"))

    out("\n3. Diff: that recording against one that asks about the hat.\n", "blue")
    print_text(report_of(diff(shoes, examples.FIXTURES / "hat")))
    out(f'\nWith Ollama running: ollama-agent run --agent shop "{question}"')


class _Replay:
    """Asks an agent again all that a fixture's turns were asked, and resumes as they did."""

    def __init__(self, player: Player, agent: Agent, flags: AgentFlags, as_json: bool) -> None:
        self._player = player
        self._flags = flags
        self._as_json = as_json
        self._context: object = None
        if player.run_tools or (callable(agent.system) and needs_context(agent.system)):
            agent = with_terminal_approval(agent, flags)
        else:  # Nothing runs that could ask for the context.
            self._context = object()
        self._chain = ApprovalChain.of(agent.approve)
        self._agent = agent.replace(approve=ApprovalChain(None, self._approve))

    def play(self) -> None:
        """Play each turn, and raise any error that the recording did not end in too."""
        fixture = self._player.fixture
        shared: ResumeOptions = {"replay": self._player, "context": self._context}
        turns = {turn for turn in fixture.turns if turn.is_ours and not turn.parts[-1].was_stopped}
        parts = [part for part in fixture.parts if part.turn in turns] or fixture.turn_at().parts
        if any(part.turn.begins_at_pause for part in parts):
            raise FixtureError(
                f"{fixture.path} begins at a pause, and does not hold its state. "
                "Replay it with Agent.resume(state, decisions, replay=...)."
            )
        self._player.pass_over_stopped()
        pauses: dict[Part | None, Paused | None] = {}
        for part in parts:
            turn = part.turn
            agent, asked = repeat_of(turn, self._agent, self._flags)
            # Release 0.2.0 did not record whether old turns could be dropped.
            if not turn.asked.settings and (len(turns) > 1 or turn.outcome == "ok"):
                agent = agent.replace(drop_old_turns=True)
            if paused := pauses.get(part.before):
                events = agent.resume_stream(paused.state, self._decisions(part, paused), **shared)
            else:
                events = agent.events(turn.prompt, **cast(RunOptions, {**asked, **shared}))
            pauses[part] = self._follow(events, agent.model, part, is_last=part is parts[-1])
        self._player.check_all_used()

    def _follow(
        self, events: Stream[Event, Result], model: str, part: Part, is_last: bool
    ) -> Paused | None:
        try:
            # The last result's messages hold the earlier turns too.
            if self._as_json and not is_last:
                events.finish()
            else:
                follow(events, model, self._as_json)
        except Paused as paused:
            if not part.record.paused:
                raise
            note(f"Paused, as recorded, at {', '.join(call.name for call in paused.calls)}.")
            return paused
        except AgentError as error:
            recorded = part.record.error
            if is_last or not recorded or str(error) != recorded.message:
                raise
            note(f"error, as recorded: {error}", "red")
        return None

    def _approve(self, call: Call, repeat: Repeat | None) -> Decision | None:
        """Pause where the recording did, and else ask. Only --run-tools gets here."""
        waited = any(
            (each.name, each.arguments) == (call.name, call.arguments)
            for each in self._player.fixture.records
            if each.status == "pending" and not each.approved
        )
        needs_person = repeat and repeat.refusal
        return Defer() if waited and not needs_person else self._chain(call, repeat)

    def _decisions(self, part: Part, paused: Paused) -> dict[str, Decision]:
        """Return the recorded decisions. A write that would really run is asked about again."""
        decisions: dict[str, Decision] = {}
        for call in paused.calls:
            decision = part.record.decisions.get(call.id, Defer())
            if decision is True and self._player.run_tools is True:
                decision = self._chain(call) is True
            decisions[call.id] = Deny(decision) if isinstance(decision, str) else decision
        return decisions
