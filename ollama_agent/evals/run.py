"""Run an agent over cases, for one model or several."""

import os
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, TypeVar

from ..agent import Agent
from ..calling import CallingName
from ..errors import DefinitionError
from ..recording.store import Location
from ..runs import secrets_of
from .cases import Case, Check, load_cases
from .report import EVALUATION, Evaluation, ModelScore, Trial, load_evaluation, save_evaluation
from .trial import Setup, for_case, run_options, run_trial

T = TypeVar("T")
_OTHER_NAMES = {"anyOf", "patternProperties"}
"""Keywords by which a schema allows arguments that it does not list."""


def evaluate(
    agent: Agent,
    cases: Location | Iterable[Case],
    *,
    models: Sequence[str] = (),
    calling: Sequence[CallingName] = (),
    repeat: int = 1,
    record: Location | None = None,
    baseline: Location | None = None,
    jobs: int = 1,
    context: Any = None,
    output: Any = None,
    check: Check | Sequence[Check] | None = None,
    on_trial: Callable[[str, Trial], object] | None = None,
) -> Evaluation:
    """Run the real agent on each case, and score it. Reads run for real, and writes never do.

    Args:
        cases: A case file, a fixture or a tree of them, or `Case` objects.
        models: The models to try, by default the agent's own.
        calling: The modes to try on each. With no `baseline`, the first model and mode stand in.
        repeat: How often each case runs.
        record: A folder that keeps every run. Runs that it holds already are replayed.
        baseline: The folder of an earlier evaluation, to compare with.
        jobs: How many cases run at once.
        context, output: Given to every run.
        check: One function or several, to judge every run as a case's own `check` does.
        on_trial: Called with the model and each trial, as it ends.
    """
    if "" in (cases, record, baseline):  # Say from an unset variable.
        raise DefinitionError("The path of the cases, `record` or `baseline` is empty. Give one.")
    listed = _with_ids(load_cases(cases) if isinstance(cases, str | os.PathLike) else list(cases))
    if not listed or repeat < 1 or jobs < 1:
        raise DefinitionError("An evaluation needs a case, and `repeat` and `jobs` of at least 1.")
    names = list(dict.fromkeys([models] if isinstance(models, str) else models)) or [agent.model]
    modes: list[Any] = list(dict.fromkeys([calling] if isinstance(calling, str) else calling)) or [
        agent.calling
    ]
    tested = {
        f"{name} ({mode})" if len(modes) > 1 else name: agent.replace(model=name, calling=mode)
        for name in names
        for mode in modes
    }
    before = _baselines(baseline, record, list(tested)) if baseline else {}
    kept = load_evaluation(record).models if record and Path(record, EVALUATION).exists() else []
    setup = Setup(context, output, [check] if callable(check) else check or ())
    for case in listed:
        _check(agent, case, setup)

    def attempt(model: str, case: Case, number: int) -> Trial:
        name = f"{_folder_name(model)}/{_folder_name(case.id)}"
        if number > 1:
            name += f"+{number}"
        trial = run_trial(tested[model], case, setup, Path(record) / name if record else None)
        trial.fixture = name if record else None
        return trial

    scores = run_trials(dict.fromkeys(tested, listed), attempt, repeat, jobs, on_trial)
    evaluation = Evaluation(models=list(scores))
    if baseline:
        evaluation.baseline = Path(os.path.relpath(baseline, record or ".")).as_posix()
        for score in evaluation.models:
            score.compare_with(before[score.model], evaluation.baseline)
    for at, score in enumerate(() if baseline else evaluation.models[1:], start=1):
        score.compare_with(evaluation.models[at - at % len(modes) if at % len(modes) else 0])
    if record:
        by_name = {score.model: score for score in (*kept, *evaluation.models)}
        whole = evaluation.model_copy(update={"models": [*by_name.values()]})
        save_evaluation(whole, Path(record), secrets_of(agent))
    return evaluation


def run_trials(
    plan: Mapping[str, Sequence[T]],
    attempt: Callable[[str, T, int], Trial],
    repeat: int,
    jobs: int,
    on_trial: Callable[[str, Trial], object] | None,
) -> Iterator[ModelScore]:
    """Try each model on its tasks, and yield its score. `attempt` also gets the repeat's number."""

    def numbered(due: tuple[str, T, int]) -> Trial:
        return attempt(*due).model_copy(update={"repeat": due[2]})

    for model, tasks in plan.items():
        trials = []
        due = [(model, task, n) for n in range(1, repeat + 1) for task in tasks]
        for trial in _map(numbered, due, jobs):
            trials.append(trial)
            if on_trial:
                on_trial(model, trial)
        yield ModelScore.of(model, trials)


def _with_ids(cases: list[Case]) -> list[Case]:
    named = [
        case if case.id else case.model_copy(update={"id": f"case-{number}"})
        for number, case in enumerate(cases, start=1)
    ]
    for id, count in Counter(case.id for case in named).most_common(1):
        if count > 1:
            raise DefinitionError(f"{count} cases have the id {id!r}. Give each its own.")
    return named


def _check(agent: Agent, case: Case, setup: Setup) -> None:
    """Raise if a case cannot run or cannot pass, so that this is known before any runs."""
    prepared = for_case(agent, case)
    if case.first_round and (case.answer_contains or case.output) and case.calls:
        key = "output" if case.output else "answer_contains"
        raise DefinitionError(
            f"The case {case.id} has `first_round`, so it gets no answer for `{key}`. "
            "Remove one of them."
        )
    if case.output and setup.output is None and not prepared.format:
        raise DefinitionError(
            f"The case {case.id} has `output`, but its answer has no type. "
            "Give `output=` or --output, or a `format`."
        )
    if case.match != "bfcl":  # That leaderboard's own cases list arguments that their tools lack.
        _check_expected_arguments(agent, case)
    try:
        with prepared.events(case.prompt, output=setup.output, **run_options(case, setup.context)):
            return
    except DefinitionError as error:
        raise DefinitionError(f"The case {case.id} cannot run. {error}") from None


def _check_expected_arguments(agent: Agent, case: Case) -> None:
    for call in case.calls or ():
        schema = agent.toolbox[call.name].inlined
        is_open = schema["additionalProperties"] is not False or schema.keys() & _OTHER_NAMES
        if not is_open and (unknown := (call.arguments or {}).keys() - schema["properties"].keys()):
            raise DefinitionError(
                f"The case {case.id} gives {call.name} the argument {min(unknown)!r}. "
                f"It takes {', '.join(schema['properties']) or 'none'}."
            )


def _baselines(
    folder: Location, record: Location | None, models: list[str]
) -> dict[str, ModelScore]:
    if record and Path(record).resolve() == Path(folder).resolve():
        raise DefinitionError("The baseline would be recorded over. Record into another folder.")
    scores = {score.model: score for score in load_evaluation(folder).models}
    if len(scores) == 1:
        return dict.fromkeys(models, *scores.values())
    if missing := [model for model in models if model not in scores]:
        raise DefinitionError(
            f"The baseline has {', '.join(scores)}, and not {missing[0]}. Use one of those."
        )
    return scores


def _map(function: Callable[[T], Trial], tasks: list[T], jobs: int) -> Iterator[Trial]:
    if jobs == 1:  # On the caller's thread, which tools such as sqlite's may need.
        yield from map(function, tasks)
        return
    # Unlike an executor's, these threads do not keep the program from ending at Ctrl-C.
    with ThreadPool(jobs) as pool:
        try:
            yield from pool.imap(function, tasks)
        except Exception:
            pool.terminate()
            pool.join()  # The runs under way finish their recordings.
            raise


def _folder_name(name: str) -> str:
    """Make a safe name that stays apart from others, also where file names ignore case."""
    safe = re.sub(r"[^a-z0-9_-]", "_", name.lower())[:80]
    return safe if safe == name else f"{safe}-{zlib.crc32(name.encode()):08x}"
