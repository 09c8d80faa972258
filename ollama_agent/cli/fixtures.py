"""Commands that play a fixture offline: replay and demo."""

import re
from pathlib import Path
from typing import Unpack

import click

from ..errors import AgentError, DefinitionError, ReplayMismatch
from . import options
from .options import PATH, AgentFlags
from .terminal import note, out, out_json


@click.command()
@click.argument("fixture", type=PATH)
@options.agent
@options.run_tools
@click.option("--run-reads", is_flag=True, help="Run only the tools that do not write for real.")
@options.ignoring
@options.as_json
def replay(
    fixture: Path,
    run_tools: bool,
    run_reads: bool,
    ignore: tuple[str, ...],
    ignore_pattern: list[re.Pattern[str]],
    as_json: bool,
    **flags: Unpack[AgentFlags],
) -> None:
    """Play a fixture offline.

    With an agent, the real loop runs and each request must match the recorded one. Without, any
    client's fixture plays as it was recorded.
    """
    shapes_requests = (
        flags["model"] or flags["system"] or flags["option"] or ignore or ignore_pattern
    )
    if run_tools and run_reads:
        raise click.UsageError("Choose either --run-tools or --run-reads.")
    if not (options.names_an_agent(flags) or shapes_requests):
        if run_tools or run_reads:
            raise DefinitionError("Running the tools needs their code: add --agent or --tools.")
        return _play(fixture, as_json)
    from ..recording.player import Player
    from ..recording.store import load
    from .loading import build_agent
    from .replaying import Replay, without_stopped_turns

    player = Player(
        without_stopped_turns(load(fixture)),
        ignore=[*ignore, *ignore_pattern],
        run_tools="reads" if run_reads else run_tools,
        how_to_record=f"ollama-agent run PROMPT --record {fixture}, with the same agent",
    )
    agent = build_agent(flags, None if player.run_tools else fixture)
    return Replay(player, agent, flags, as_json).play()


def _play(fixture: Path, as_json: bool) -> None:
    from ..recording.store import load
    from ..recording.timeline import timeline
    from .timeline_report import print_timeline

    shown = timeline(load(fixture))
    answers = [step["text"] for step in shown["steps"] if step["is_answer"]]
    if as_json:
        calls = [call for step in shown["steps"] for call in step["calls"]]
        out_json({"text": answers[-1] if answers else "", "calls": calls, **shown})
    else:
        print_timeline(shown, note, answers=False)
        for answer in answers:
            out(answer)
    if shown["outcome"] != "ok":
        raise AgentError(shown["error"] or f"The recorded run is {shown['outcome']}.")


@click.command()
def demo() -> None:
    """Replay a real recording and show a diff, with no Ollama."""
    from .. import examples
    from ..recording.compare import compare_paths
    from .diff_report import of_sections, print_text
    from .progress import follow

    shoes, question = examples.FIXTURES / "shoes", "How much are the shoes?"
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
    print_text(of_sections(compare_paths(shoes, examples.FIXTURES / "hat")))
    out(f'\nWith Ollama running: ollama-agent run --agent shop "{question}"')


COMMANDS = [replay, demo]
