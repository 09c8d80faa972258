"""Scores and failures as text, for `eval`, `rerun` and the benchmarks."""

from collections.abc import Iterable, Iterator, Sequence

from .._util.text import call_text, one_line, plural
from ..results import Json
from .report import Comparison, Count, ModelScore, Trial

_CHANCE = 0.05


def table(rows: Sequence[Sequence[object]]) -> str:
    cells = [list(map(str, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def score_table(scores: Iterable[ModelScore]) -> str:
    """Lay out a row for each model. Tokens and time are means for one run."""
    rows = [
        {
            "model": score.model,
            "passed": share((score.passed, score.total)),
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
    return table([list(rows[0]), *(list(row.values()) for row in rows)])


def share(count: Count) -> str:
    return f"{_fraction(count)} ({count[0] / count[1]:.0%})"


def calls_text(calls: Iterable[Json]) -> str:
    listed = (call_text(call["name"], call["arguments"] or {}) for call in calls)
    return ", ".join(listed) or "no call"


def failure_lines(trial: Trial) -> Iterator[str]:
    yield f"prompt    {one_line(trial.prompt, 200)}"
    if trial.calls_right is False:
        yield f"expected  {calls_text(trial.expected or ())}"
        yield f"actual    {calls_text(trial.calls)}"
    if trial.answer_right is False or (trial.answer and not trial.calls):
        yield f"answer    {one_line(trial.answer, 200) or '(none)'}"
    # The two rows above have said that the calls differ.
    yield from (
        f"problem   {one_line(text)}" for text in trial.problems[trial.calls_right is False :]
    )
    if trial.error:
        yield f"error     {one_line(trial.error)}"


def comparison_lines(comparison: Comparison) -> Iterator[str]:
    fixed, broken, p = comparison.fixed, comparison.broken, comparison.p_value
    verdict = "The difference could be chance" if p >= _CHANCE else "That is unlikely to be chance"
    shared = plural(comparison.cases, "shared case")
    counts = f"on {shared}: {len(fixed)} fixed, {len(broken)} broken."
    chance = f" {verdict} (p = {p:.2g})." if fixed or broken else ""
    yield f"Against {comparison.model} in the baseline, {counts}{chance}"
    for label, cases in (("fixed", fixed), ("broken", broken)):
        if cases:
            yield f"  {label:<7} {', '.join(cases)}"


def _fraction(count: Count) -> str:
    return f"{count[0]}/{count[1]}" if count[1] else "-"
