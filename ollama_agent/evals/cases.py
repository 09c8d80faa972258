"""What an agent is asked in an evaluation, and whether its calls are the expected ones."""

import base64
import os
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PrivateAttr,
    TypeAdapter,
    ValidationError,
    field_validator,
)
from pydantic_core import to_jsonable_python

from .. import statuses
from .._util import jsonio
from .._util.text import one_line, spell_path
from ..errors import DefinitionError
from ..loop import history
from ..recording.fixture import Fixture
from ..recording.manifest import CallRecord
from ..recording.store import fixtures_in, load
from ..results import Call, Json, Result
from ..run_settings import RunSettings, settings_in

Defaults = Mapping[str, Json]
"""For each tool, the values of the parameters that a call may leave out."""

Check = Callable[[Result[Any]], object]
"""Returns True if a run is right. Else it returns False or the reason, or fails an `assert`."""

_AFTER_LETTER = r"(?<![a-z\u00df-\u052f])"
"""Not after a Latin, Greek or Cyrillic letter. Other scripts may have no spaces between words."""
_IN_NUMBER = r"[.,'\u00a0\u202f]"
_NUMBER_STARTS = rf"(?<!\d)(?<!\d{_IN_NUMBER})(?<!(?<!\w)[-.\u2212])"
_ANY = TypeAdapter[Any](Any)


class _Strict(BaseModel):
    # A misspelt key must not leave a case that checks nothing.
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)


class ExpectedCall(_Strict):
    """A call that the model should make. Without `arguments`, any are right.

    In place of a value, `{"any_of": [...]}` allows several, and `"optional": true` there allows
    none. If `result` is given, this call gets it and the tool does not run.
    """

    name: str
    arguments: Json | None = None
    result: Any = None


class Case(_Strict):
    """One line of a case file. Only `prompt` is required."""

    id: str = ""
    prompt: str = Field(pattern=r"\S")
    history: list[Json] = []
    calls: list[ExpectedCall] | None = None
    """All that should run, in any order. An empty list means that no call is right."""
    answer_contains: Annotated[
        list[Annotated[str, Field(min_length=1)]],
        BeforeValidator(lambda texts: [texts] if isinstance(texts, str) else texts),
    ] = []
    """Texts that the answer must hold, in any letter case, but not inside a word or a number."""
    output: Json = {}
    """Fields of the typed answer, with their right values."""
    check: Check | None = Field(default=None, exclude=True)
    results: Json = {}
    """By tool, what it returns in place of running."""
    first_round: bool = False
    """Stop when the first calls have run, and do not wait for an answer."""
    match: Literal["exact", "bfcl"] = "exact"
    """With "bfcl", arguments are compared as the Berkeley leaderboard compares them."""
    tool_choice: str | None = None
    format: Json | str | None = None
    images: list[str] = []
    """In base64."""
    _settings: RunSettings = PrivateAttr(default_factory=lambda: RunSettings())
    """Those of the recorded run that it was made from, if it was."""

    @field_validator("history")
    @classmethod
    def _is_history(cls, messages: list[Json]) -> list[Json]:
        history.checked(messages)
        return messages

    @field_validator("images")
    @classmethod
    def _is_base64(cls, images: list[str]) -> list[str]:
        for image in images:
            base64.b64decode(image, validate=True)
        return images


def load_cases(*sources: str | os.PathLike[str]) -> list[Case]:
    """Read the cases of files with one JSON object a line, of fixtures, or of trees of fixtures."""
    cases: list[Case] = []
    for path in map(Path, sources):
        id_prefix = f"{path.stem}-line" if sources[1:] else "line"
        found = list(_from_fixtures(path) if path.is_dir() else _from_file(path, id_prefix))
        if not found:
            raise DefinitionError(f"{path} holds no case. Give a case file, or good fixtures.")
        cases += found
    return cases


def _from_file(path: Path, id_prefix: str) -> Iterator[Case]:
    try:
        data = jsonio.read(path)
    except ValueError as error:
        raise DefinitionError(f"Cannot read {path}: {error}. Check the path.") from None
    for number, value in _values(path, data):
        try:
            case = Case.model_validate(value)
        except ValidationError as error:
            problem = max(error.errors(), key=lambda each: each["type"] == "extra_forbidden")
            where = f"`{one_line(spell_path(problem['loc']))}`" if problem["loc"] else "it"
            text = (
                "is not a key of a case"
                if problem["type"] == "extra_forbidden"
                else f"is wrong: {one_line(problem['msg']).rstrip('.')}"
            )
            raise DefinitionError(f"{path}, line {number}: {where} {text}. Correct it.") from None
        yield case if case.id else case.model_copy(update={"id": f"{id_prefix}-{number}"})


def _values(path: Path, data: bytes) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(data.splitlines(), start=1):
        try:
            if line.strip():
                yield number, jsonio.decode(line)
        except ValueError as error:
            cause = str(error).replace("line 1 ", "")
            raise DefinitionError(
                f"{path}, line {number}: it is not UTF-8 JSON ({cause}). "
                "Write each case as one object on one line."
            ) from None


def _from_fixtures(root: Path) -> Iterator[Case]:
    for name, folder in fixtures_in(root.absolute()).items():
        fixture = load(folder)
        runs = list(_runs(fixture)) if fixture.outcome == "ok" else []
        if not runs:
            message = f"{folder} gives no case: it has no `/api/chat` run that was answered."
            warnings.warn(message, stacklevel=3)
        for number, case in enumerate(runs, start=1):
            yield case.model_copy(update={"id": f"{name}#{number}" if runs[1:] else name})


def _runs(fixture: Fixture) -> Iterator[Case]:
    """Yield each turn that reached an answer, with its calls as the expected ones."""
    for turn in fixture.turns:
        if turn.has_answer and turn.prompt and not turn.begins_at_pause:
            case = Case.model_construct(
                prompt=turn.prompt,
                history=turn.asked.history,
                calls=[
                    ExpectedCall(name=record.name, arguments=record.arguments, result=record.output)
                    for record in _without_repeats(turn.results)
                ],
                tool_choice=turn.asked.tool_choice,
                format=turn.format,
                images=turn.asked.question.get("images") or [],
            )
            # The options are left out, since it is today's agent that is evaluated.
            case._settings = settings_in({**turn.asked.run_settings, "options": None})
            yield case


def _without_repeats(records: list[CallRecord]) -> Iterator[CallRecord]:
    """Yield the calls that an evaluation would run. There, a write is approved and made once."""
    writes = set()
    for record in records:
        if record.refused:
            continue
        write = record.name, jsonio.canonical(record.arguments)
        has_no_result = statuses.was_held_back(record.status) or statuses.is_in_doubt(record.status)
        if not (record.repeat or (write in writes and has_no_result)):
            yield record
        if record.writes:
            writes.add(write)


def holds(answer: str, text: str) -> bool:
    """Whether `text` begins a word of the answer, and no number goes on past either end."""
    text = text.casefold()
    before = after = ""
    if text[0].isdigit():
        before = _NUMBER_STARTS
    elif text[0].islower():
        before = _AFTER_LETTER
    if text[-1].isdigit():
        zeros = "0*" if re.search(r"\d\.\d+$", text) else r"(?:\.0+)?"
        after = rf"{zeros}(?!{_IN_NUMBER}?\d)"
    return bool(re.search(before + re.escape(text) + after, answer.casefold()))


def field_scores(expected: Json, output: Any) -> dict[str, bool]:
    """Say for each field, named by its name or its alias, whether a typed answer has it right."""
    forms = [_ANY.dump_python(output, by_alias=by_alias) for by_alias in (False, True)]
    return {
        name: any(_has({name: value}, given) for given in forms) for name, value in expected.items()
    }


def _has(expected: Any, given: Any) -> bool:
    """Whether a field is right. In an object, only the named fields count."""
    if _is_choice(expected):
        return any(_has(each, given) for each in expected["any_of"])
    if isinstance(expected, dict) and isinstance(given, dict):
        named = dict(zip(to_jsonable_python(given), given.values(), strict=False)) | given
        return all(name in named and _has(value, named[name]) for name, value in expected.items())
    if isinstance(expected, list) and isinstance(given, list | tuple):
        return len(expected) == len(given) and all(map(_has, expected, given))
    if isinstance(expected, list | Set) and isinstance(given, Set):
        return set(map(jsonio.compact, expected)) == set(map(jsonio.compact, given))
    if not isinstance(given, str | int | float | None):  # A decimal or a time has many spellings.
        with suppress(ValueError, TypeError):
            return bool(history.adapter(type(given)).validate_python(expected) == given)
    return _fits(to_jsonable_python(expected), to_jsonable_python(given), loose=False)


def calls_match(
    expected: Sequence[ExpectedCall],
    calls: Sequence[Call],
    defaults: Defaults | None = None,
    loose: bool = False,
) -> bool:
    """Whether each call fits an expected one of its own. Their order does not count."""
    if len(expected) != len(calls):
        return False
    fitting = [
        [at for at, call in enumerate(calls) if call_fits(each, call, defaults, loose)]
        for each in expected
    ]
    owners: dict[int, int] = {}

    def assign(wanted: int, tried: set[int]) -> bool:
        """Give an expected call a call, moving the others along if that helps."""
        for at in sorted(fitting[wanted], key=owners.__contains__):
            if at not in tried:
                tried.add(at)
                if at not in owners or assign(owners[at], tried):
                    owners[at] = wanted
                    return True
        return False

    return all(assign(wanted, set()) for wanted in range(len(expected)))


def call_fits(
    expected: ExpectedCall, call: Call, defaults: Defaults | None = None, loose: bool = False
) -> bool:
    """Return whether a call is the expected one."""
    if expected.name != call.name or expected.arguments is None:
        return expected.name == call.name
    return _object_fits(
        expected.arguments, call.arguments, (defaults or {}).get(call.name, {}), loose
    )


def _object_fits(expected: Json, given: Any, defaults: Json, loose: bool) -> bool:
    if not isinstance(given, dict):
        return False
    # Spelling out a default is the same as leaving it out.
    wanted = defaults | expected
    filled = defaults | given
    for name, value in wanted.items():
        may_be_left_out = _is_choice(value) and value.get("optional")
        if may_be_left_out and name not in given:
            continue
        if name not in filled or not _fits(value, filled[name], loose):
            return False
    return filled.keys() <= wanted.keys()


def _fits(expected: Any, given: Any, loose: bool) -> bool:
    if _is_choice(expected):
        return any(_fits(each, given, loose) for each in expected["any_of"])
    if isinstance(expected, dict):
        return _object_fits(expected, given, {}, loose)
    if isinstance(expected, list):
        is_alike = isinstance(given, list) and len(given) == len(expected)
        return is_alike and all(_fits(a, b, loose) for a, b in zip(expected, given, strict=True))
    if loose and isinstance(expected, str) and isinstance(given, str):
        return _plain(given) == _plain(expected)
    return bool(given == expected) and isinstance(given, bool) == isinstance(expected, bool)


def _is_choice(value: Any) -> bool:
    is_object = isinstance(value, dict) and value.keys() <= {"any_of", "optional"}
    return is_object and isinstance(value.get("any_of"), list)


def _plain(text: str) -> str:
    return re.sub(r"[ ,./\-_*^]", "", text).lower()
