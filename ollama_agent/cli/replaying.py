"""Ask an agent again all that a fixture's runs were asked, pauses included."""

from dataclasses import replace
from typing import cast

from ..agent import Agent
from ..errors import AgentError, FixtureError, Paused
from ..events import Event
from ..recording.manifest import RunRecord
from ..recording.player import Player
from ..recording.store import Fixture
from ..results import Call, Result
from ..streams import Stream
from ..tools.approval import Decision, Defer, Deny
from ..tools.injection import needs_context
from .loading import with_terminal_approval
from .options import AgentFlags
from .progress import follow
from .running import repeat_of
from .terminal import note


class Replay:
    """One pass over a fixture's runs."""

    def __init__(self, player: Player, agent: Agent, flags: AgentFlags, as_json: bool) -> None:
        self._player = player
        self._as_json = as_json
        self._runs = _runs_of(player.fixture)
        self._context: object = None
        if player.run_tools or (callable(agent.system) and needs_context(agent.system)):
            agent = with_terminal_approval(agent, flags)
        else:  # Nothing runs that could ask for the context.
            self._context = object()
        self._ask = agent.approve or (lambda call: False)
        self._agent = agent.replace(approve=self._approve)
        if sum(not run.resumes for run in self._runs) > 1:  # A chat, which drops old turns.
            self._agent = self._agent.replace(drop_old_turns=True)
        self._pauses: dict[str, tuple[Agent, Paused]] = {}

    def play(self) -> None:
        """Raise whatever the recording did not end in too."""
        for run in self._runs:
            if not run.resumes:
                agent, prompt, asked = repeat_of(run, self._agent)
                asked |= {"replay": self._player, "context": self._context}
                self._follow(run, agent, agent.events(prompt, **asked))
            elif run.resumes in self._pauses:
                agent, paused = self._pauses[run.resumes]
                events = agent.resume_stream(
                    paused.state,
                    self._decisions(run, paused),
                    replay=self._player,
                    context=self._context,
                )
                self._follow(run, agent, events)
        self._player.check_all_used()

    def _follow(self, run: RunRecord, agent: Agent, events: Stream[Event, Result]) -> None:
        is_last = run is self._runs[-1]
        try:
            # The last result's messages hold the earlier runs too.
            if self._as_json and not is_last:
                events.finish()
            else:
                follow(events, agent.model, self._as_json)
        except Paused as paused:
            if not run.paused:
                raise
            self._pauses[run.paused] = agent, paused
            note(f"Paused, as recorded, at {', '.join(call.name for call in paused.calls)}.")
        except AgentError as error:
            if is_last or not run.error or str(error) != run.error.message:
                raise
            note(f"error, as recorded: {error}", "red")

    def _approve(self, call: Call) -> Decision:
        """Asked only with --run-tools. It pauses where the recording did."""
        waited = any(
            (each.name, each.arguments) == (call.name, call.arguments)
            for each in self._player.fixture.manifest.calls
            if each.status == "pending" and not each.approved
        )
        return Defer() if waited else cast(Decision, self._ask(call))

    def _decisions(self, run: RunRecord, paused: Paused) -> dict[str, Decision]:
        """A recorded approval lets no write really run: that takes a new one."""
        decisions: dict[str, Decision] = {}
        for call in paused.calls:
            decision = run.decisions.get(call.id, Defer())
            if decision is True and self._player.run_tools is True:
                decision = self._ask(call) is True
            decisions[call.id] = Deny(decision) if isinstance(decision, str) else decision
        return decisions


def without_stopped_turns(fixture: Fixture) -> Fixture:
    """A chat outlives a reply that its user stopped, whose steps would answer a /retry."""
    runs = fixture.manifest.runs if fixture.outcome == "ok" else []
    stopped = {at for at, run in enumerate(runs) if run.outcome == "incomplete"}
    kept = [exchange for exchange in fixture.exchanges if exchange.entry.run not in stopped]
    return replace(fixture, exchanges=kept) if kept else fixture


def _runs_of(fixture: Fixture) -> list[RunRecord]:
    """Those that the program started, and not a tool."""
    own = {exchange.entry.run for exchange in fixture.top_level}
    pauses: set[str] = set()
    runs = []
    for at, run in enumerate(fixture.manifest.runs):
        if at in own and run.resumes and run.resumes not in pauses:
            raise FixtureError(
                f"{fixture.path} begins at a pause, and does not hold its state. "
                "Replay it with Agent.resume(state, decisions, replay=...)."
            )
        if at in own or run.resumes in pauses:
            runs.append(fixture.run(at))
            pauses |= {run.paused} - {""}
    return runs or [fixture.run_at(None)]
