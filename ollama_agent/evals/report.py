"""The outcome of an evaluation, as it is returned, printed and kept in `evaluation.json`."""

import math
import os
import re
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, Field, ValidationError
from pydantic_core import to_jsonable_python

from .._util import jsonio
from .._util.secrets import Secrets
from .._util.text import call_text, first_problem, one_line, plural
from ..errors import FixtureError
from ..results import Json

EVALUATION = "evaluation.json"
_Z = 1.96
Count = tuple[int, int]
"""How many were right, and of how many."""

_CHANCE = 0.05
_NUMBERED = re.compile(r"(^|-)(line|case)-\d+$")


class Trial(BaseModel):
    """One run of one case. Paths are relative to the evaluation's folder."""

    case: str
    repeat: int = 1
    prompt: str = ""
    key: str = ""
    """A digest of the case, less its id."""
    passed: bool
    expected: list[Json] | None = None
    calls: list[Json] = []
    """Those that ran, or for a write would have run."""
    calls_right: bool | None = None
    answer: str = ""
    answer_right: bool | None = None
    fields: dict[str, bool] = {}
    """Whether the typed answer has each field right that the case names."""
    problems: list[str] = []
    error: str | None = None
    requests: int = 0
    tokens: int = 0
    seconds: float = 0.0
    """As the server reports them."""
    replayed: bool = False
    fixture: str | None = None
    change: Literal["fixed", "broken"] | None = None
    baseline_fixture: str | None = None


class Comparison(BaseModel):
    """The cases that do better or worse than in the baseline."""

    model: str
    cases: int
    """How many the two evaluations share."""
    fixed: list[str]
    broken: list[str]
    p_value: float
    """Below 0.05, chance is an unlikely cause of the difference."""


class ModelScore(BaseModel):
    """How one model did. `interval` is the 95% confidence interval of `share`."""

    model: str
    passed: int
    total: int
    share: float
    interval: tuple[float, float]
    with_call: Count
    without_call: Count
    answers: Count
    fields: dict[str, Count] = {}
    errors: int
    tokens: int
    seconds: float
    comparison: Comparison | None = None
    trials: list[Trial]

    @classmethod
    def of(cls, model: str, trials: Sequence[Trial]) -> Self:
        """Add up trials."""
        passed = sum(trial.passed for trial in trials)
        return cls(
            model=model,
            passed=passed,
            total=len(trials),
            share=passed / len(trials),
            # Repeats of one case are not independent, so only cases narrow the interval.
            interval=wilson_interval(passed / len(trials), len({trial.case for trial in trials})),
            with_call=_count(trial.calls_right for trial in trials if trial.expected),
            without_call=_count(trial.calls_right for trial in trials if not trial.expected),
            answers=_count(trial.answer_right for trial in trials),
            fields={
                name: _count(trial.fields.get(name) for trial in trials)
                for name in dict.fromkeys(name for trial in trials for name in trial.fields)
            },
            errors=sum(trial.error is not None for trial in trials),
            tokens=sum(trial.tokens for trial in trials),
            seconds=sum(trial.seconds for trial in trials),
            trials=list(trials),
        )

    @property
    def failed(self) -> list[str]:
        """The ids of the cases that failed at least once."""
        return list(dict.fromkeys(trial.case for trial in self.trials if not trial.passed))

    def compare_with(self, baseline: "ModelScore", folder: str = ".") -> None:
        """Set `comparison` and each trial's `change`. `folder` leads to the baseline's fixtures."""
        ids = _same_cases(baseline.trials, self.trials)
        alike = [
            t.model_copy(update={"case": ids[t.case]}) for t in baseline.trials if t.case in ids
        ]
        before = _shares(alike)
        now = _shares(self.trials)
        shared = [case for case in now if case in before]
        fixed = [case for case in shared if now[case] > before[case]]
        broken = [case for case in shared if now[case] < before[case]]
        p_value = sign_test(len(fixed), len(broken))
        self.comparison = Comparison(
            model=baseline.model, cases=len(shared), fixed=fixed, broken=broken, p_value=p_value
        )
        fixtures = {(trial.case, trial.repeat): trial.fixture for trial in alike}
        for trial in (trial for trial in self.trials if trial.case in before):
            if now[trial.case] != before[trial.case]:
                trial.change = "fixed" if now[trial.case] > before[trial.case] else "broken"
            fixture = fixtures.get((trial.case, trial.repeat)) or fixtures.get((trial.case, 1))
            trial.baseline_fixture = fixture and f"{folder}/{fixture}"


class Evaluation(BaseModel):
    """What `evaluate` returns: a score for each model."""

    format: Literal[1] = 1
    baseline: str | None = None
    models: list[ModelScore] = Field(min_length=1)

    def passes(self, share: float = 1.0) -> bool:
        """Whether every model got at least this share right."""
        return all(score.share >= share for score in self.models)


def load_evaluation(folder: str | os.PathLike[str]) -> Evaluation:
    """Read the evaluation that was recorded into `folder`."""
    file = Path(folder) / EVALUATION
    advice = "Give a folder that `eval --record` has finished."
    try:
        return Evaluation.model_validate(jsonio.decode(jsonio.read(file)))
    except ValidationError as error:
        where = first_problem(error)[0] or "its top"
        raise FixtureError(f"{file} is damaged at {where}, or is too new. {advice}") from None
    except ValueError as error:
        raise FixtureError(f"{jsonio.unreadable(file, error)} {advice}") from None


def save_evaluation(evaluation: Evaluation, folder: Path, secrets: Secrets) -> None:
    """Write the evaluation's file in one step, with its secrets hidden."""
    pending = folder / f"{EVALUATION}.pending"
    try:
        pending.write_bytes(jsonio.encode(secrets.hide_in_json(to_jsonable_python(evaluation))))
        pending.replace(folder / EVALUATION)
    except OSError as error:
        raise FixtureError(f"Cannot write {folder / EVALUATION}: {error.strerror}.") from None


def _same_cases(before: Sequence[Trial], now: Sequence[Trial]) -> dict[str, str]:
    """Return today's id for each case of a baseline that is still there."""
    old, new = ({trial.case: trial for trial in trials} for trials in (before, now))
    prompts = Counter(trial.prompt for trial in old.values())

    def by_id(trial: Trial) -> object:
        # An id such as `line-3` passes to another case when lines move.
        is_unsure = _NUMBERED.search(trial.case) and prompts[trial.prompt] > 1
        return trial.case, trial.prompt, is_unsure and jsonio.canonical(trial.expected)

    ids: dict[str, str] = {}
    for key_of in (lambda t: t.key and (t.case, t.key), lambda t: t.key, by_id):
        free: dict[object, list[str]] = {}
        for trial in old.values():
            free.setdefault(key_of(trial), []).append(trial.case)
        for trial in list(new.values()):
            if (key := key_of(trial)) and free.get(key):
                ids[old.pop(free[key].pop(0)).case] = new.pop(trial.case).case
    return ids


def _shares(trials: Iterable[Trial]) -> dict[str, float]:
    outcomes: dict[str, list[bool]] = {}
    for trial in trials:
        outcomes.setdefault(trial.case, []).append(trial.passed)
    return {case: statistics.fmean(passed) for case, passed in outcomes.items()}


def _count(marks: Iterable[bool | None]) -> Count:
    checked = [mark for mark in marks if mark is not None]
    return sum(checked), len(checked)


def wilson_interval(share: float, count: int) -> tuple[float, float]:
    """Return Wilson's 95% confidence interval for a share of `count` cases."""
    middle = share + _Z**2 / (2 * count)
    spread = _Z * math.sqrt(share * (1 - share) / count + _Z**2 / (4 * count**2))
    scale = 1 + _Z**2 / count
    return max(0.0, (middle - spread) / scale), min(1.0, (middle + spread) / scale)


def sign_test(fixed: int, broken: int) -> float:
    """Return the two-sided sign test's p: how often chance alone gives so uneven a split."""
    changed: int = fixed + broken
    tail = sum(math.comb(changed, count) for count in range(min(fixed, broken) + 1))
    return min(1.0, 2 * tail / (1 << changed))


def table(rows: Sequence[Sequence[object]]) -> str:
    """Return the rows as aligned columns."""
    cells = [list(map(str, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def score_rows(scores: Iterable[ModelScore]) -> list[list[object]]:
    """Return a heading, and a row for each model. Tokens and time are means for one run."""
    rows: list[dict[str, object]] = [
        {
            "model": score.model,
            "passed": share_text((score.passed, score.total)),
            "95% interval": "{:.0%} to {:.0%}".format(*score.interval),
            "call needed": _fraction(score.with_call),
            "none needed": _fraction(score.without_call),
            "answers": _fraction(score.answers),
            "errors": score.errors,
            "tokens": f"{score.tokens / score.total:,.0f}",
            "time": f"{score.seconds / score.total:.1f} s",
        }
        for score in scores
    ]
    return [list(rows[0]), *(list(row.values()) for row in rows)]


def field_rows(scores: Sequence[ModelScore]) -> list[list[object]]:
    """Return a heading, and a row for each field of the typed answers, if cases name any."""
    rows: list[list[object]] = [
        [name, *(share_text(score.fields[name]) for score in scores)] for name in scores[0].fields
    ]
    return [["field", *(score.model for score in scores)], *rows] if rows else []


def markdown_table(rows: Sequence[Sequence[object]]) -> str:
    """Lay out rows. Text that could be a link or a mention is put in backticks."""

    def cell(value: object) -> str:
        text = one_line(str(value)).replace("|", "\\|").replace("`", "'")
        return text if re.fullmatch(r"[a-z\d ,()%/-]*|[\d.]+ s", text) else f"`{text}`"

    head, *body = (list(map(cell, row)) for row in rows)
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *body))


def share_text(count: Count) -> str:
    """Return a count as in "3/4 (75%)"."""
    return f"{_fraction(count)} ({count[0] / count[1]:.0%})"


def calls_text(calls: Iterable[Json]) -> str:
    """Return calls on one line, or "no call"."""
    listed = (call_text(call["name"], call["arguments"] or {}) for call in calls)
    return ", ".join(listed) or "no call"


def failure_reasons(trial: Trial) -> Iterator[tuple[str, str]]:
    """Yield why a trial failed, as labels and texts."""
    problems = trial.problems
    if trial.calls_right is False:
        yield "expected", calls_text(trial.expected or ())
        yield "actual", calls_text(trial.calls)
        problems = problems[1:]  # The first says only that the calls differ.
    if trial.answer_right is False or (trial.answer and not trial.calls):
        yield "answer", one_line(trial.answer, 200) or "(none)"
    for text in problems:
        yield "problem", one_line(text)
    if trial.error:
        yield "error", one_line(trial.error)


def failure_lines(trial: Trial) -> list[str]:
    """Return a failed trial's prompt and reasons, in two columns."""
    rows = [("prompt", one_line(trial.prompt, 200)), *failure_reasons(trial)]
    return [f"{label:<9} {text}" for label, text in rows]


def comparison_lines(score: ModelScore, evaluation: Evaluation) -> Iterator[str]:
    """Yield what a model has fixed and broken, if it was compared with another."""
    if (comparison := score.comparison) is None:
        return
    where = " in the baseline" if evaluation.baseline else ""
    fixed = comparison.fixed
    broken = comparison.broken
    p = comparison.p_value
    verdict = "The difference could be chance" if p >= _CHANCE else "That is unlikely to be chance"
    shared = plural(comparison.cases, "shared case")
    changes = f"{len(fixed)} fixed, {len(broken)} broken."
    nothing = "nothing can be compared. Check the cases' ids and prompts."
    counts = f"on {shared}: {changes if comparison.cases else nothing}"
    chance = f" {verdict} (p = {p:.2g})." if fixed or broken else ""
    yield f"Against {comparison.model}{where}, {counts}{chance}"
    for label, cases in (("fixed", fixed), ("broken", broken)):
        if cases:
            yield f"  {label:<7} {', '.join(cases)}"


def _fraction(count: Count) -> str:
    return f"{count[0]}/{count[1]}" if count[1] else "-"
