"""Commands that need no server: replay, show, diff and demo."""

import re
import sys
from pathlib import Path
from typing import Unpack

import click

from ..errors import AgentError, DefinitionError, ReplayMismatch
from . import options
from .options import PATH, AgentFlags
from .running import repeat_of
from .terminal import note, out, out_bytes, out_json


@click.command()
@click.argument("fixture", type=PATH)
@options.agent
@options.run_tools
@options.ignoring
@options.as_json
def replay(
    fixture: Path,
    run_tools: bool,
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
    if not (options.names_an_agent(flags) or shapes_requests):
        if run_tools:
            raise DefinitionError("--run-tools needs the tools: add --agent or --tools.")
        return _play(fixture, as_json)
    from ..recording.player import Player
    from ..recording.store import load
    from .loading import build_agent, with_terminal_approval
    from .progress import follow

    recorded = load(fixture)
    agent = with_terminal_approval(build_agent(flags, None if run_tools else fixture), flags)
    own = dict.fromkeys(e.entry.run for e in recorded.top_level)
    runs = [recorded.run(run) for run in own if run is not None] or [recorded.run_at(None)]
    if len(runs) > 1:  # A chat, which drops old turns and outlives a stopped reply.
        agent = agent.replace(drop_old_turns=True)
        if recorded.outcome == "ok":
            # A stopped turn's steps go too, or they would answer the same request from /retry.
            stopped = {
                i for i, run in enumerate(recorded.manifest.runs) if run.outcome == "incomplete"
            }
            runs = [run for run in runs if run.outcome != "incomplete"]
            recorded.exchanges = [e for e in recorded.exchanges if e.entry.run not in stopped]
    how = f"ollama-agent run PROMPT --record {fixture}, with the same agent"
    player = Player(
        recorded, ignore=[*ignore, *ignore_pattern], run_tools=run_tools, how_to_record=how
    )
    for run in runs:
        repeating, prompt, asked = repeat_of(run, agent)
        asked["replay"] = player
        try:
            events = repeating.events(prompt, **asked)
            # The last result's messages hold the earlier runs too.
            if as_json and run is not runs[-1]:
                events.finish()
            else:
                follow(events, agent.model, as_json)
        except AgentError as error:
            if run is runs[-1] or not run.error or str(error) != run.error.message:
                raise
            note(f"error, as recorded: {error}", "red")
    player.check_all_used()
    return None


def _play(fixture: Path, as_json: bool) -> None:
    from ..recording.store import load
    from ..recording.timeline import timeline
    from .reports import print_timeline

    story = timeline(load(fixture))
    answers = [step["text"] for step in story["steps"] if step["is_answer"]]
    if as_json:
        calls = [call for step in story["steps"] for call in step["calls"]]
        out_json({"text": answers[-1] if answers else "", "calls": calls, **story})
    else:
        print_timeline(story, note, answers=False)
        for answer in answers:
            out(answer)
    if story["outcome"] != "ok":
        raise AgentError(story["error"] or f"The recorded run is {story['outcome']}.")


@click.command()
@click.argument("fixture", type=PATH)
@click.option("--step", type=int, metavar="N", help="Only this step.")
@click.option("--raw", is_flag=True, help="Print the exact requests and responses.")
@options.as_json
def show(fixture: Path, step: int | None, raw: bool, as_json: bool) -> None:
    """Print a fixture, or a response file, as a timeline."""
    from ..recording.store import load, load_response
    from ..recording.timeline import timeline
    from .reports import print_timeline

    recorded = load_response(fixture) if fixture.is_file() else load(fixture)
    chosen = recorded.exchanges if step is None else [recorded.step(step)]
    if raw:
        for exchange in chosen:
            for part, body in (
                ("request", exchange.request_body),
                ("response", exchange.response_body),
            ):
                note(f"step {exchange.number} {part}")
                out_bytes(body if body.endswith(b"\n") else body + b"\n")
        return
    story = timeline(recorded)
    story["steps"] = [story["steps"][exchange.number - 1] for exchange in chosen]
    (out_json if as_json else print_timeline)(story)


@click.command()
@click.argument("a", type=PATH)
@click.argument("b", type=PATH)
@click.option("--exact", is_flag=True, help="Ignore nothing.")
@options.ignoring
@options.as_json
def diff(
    a: Path,
    b: Path,
    exact: bool,
    ignore: tuple[str, ...],
    ignore_pattern: list[re.Pattern[str]],
    as_json: bool,
) -> None:
    """Compare two fixtures, or two JSON files.

    By default this ignores call ids, timestamps, durations, log-probabilities, key order and
    stream chunking.
    """
    from ..recording import compare
    from .reports import print_diff

    sections = compare.compare_paths(a, b, exact, [*ignore, *ignore_pattern])
    if as_json:
        out_json(compare.as_json(sections))
    else:
        print_diff(sections)
    sys.exit(1 if sections else 0)


@click.command()
def demo() -> None:
    """Replay a real recording and show a diff, with no Ollama."""
    from .. import examples
    from ..recording.compare import compare_paths
    from .progress import follow
    from .reports import print_diff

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
    print_diff(compare_paths(shoes, examples.FIXTURES / "hat"))
    out(f'\nWith Ollama running: ollama-agent run --agent shop "{question}"')


COMMANDS = [replay, show, diff, demo]
