"""Read a fixture. It is only data: nothing that it names is imported or run."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from .._util import jsonio
from .._util.text import one_line
from ..errors import FixtureError
from ..quirks.recovery import served_calls
from ..results import Call, Json
from ..wire.messages import is_streamed, messages_of
from ..wire.reply import Reply
from . import endpoints
from .manifest import FORMAT, CallRecord, Entry, Manifest, Outcome, RunRecord

Location = str | os.PathLike[str]
_Files = dict[tuple[int, str], Path]

MANIFEST = "manifest.json"
JOURNAL = "journal.ndjson"
NUMBERED = re.compile(r"([0-9]{3,9})\.(request\.(?:json|form)|response\.(?:json|ndjson|sse))")
_INTERLEAVED = 200
"""How many requests of other conversations may come before a conversation's next."""
_CONTENT_TYPES = {
    "json": "application/json",
    "ndjson": "application/x-ndjson",
    "sse": "text/event-stream",
}
_RESTORE = "Restore it from version control, or record the fixture again."


@dataclass
class Exchange:
    number: int
    request_body: bytes
    response_body: bytes
    streamed: bool
    entry: Entry

    @property
    def is_finished(self) -> bool:
        return self.entry.status is not None

    @property
    def is_complete(self) -> bool:
        return not self.entry.error and self.reply().is_complete

    @property
    def is_chat(self) -> bool:
        """Whether it went to `/api/chat`, the only endpoint that agents and `Client` speak."""
        return self.entry.path == endpoints.CHAT

    def payload(self) -> Json:
        """The request as it was sent."""
        return endpoints.decode_request(self.entry.path, self.request_body)

    def request(self) -> Json:
        """The request in the shape of `/api/chat`, whichever endpoint it went to."""
        return endpoints.as_chat_request(self.entry.path, self.payload())

    def reply(self) -> Reply:
        """The response in the shape of `/api/chat`, whichever endpoint it came from."""
        entry = self.entry
        reply = endpoints.read_reply(entry.path, self.playable(), entry.status or 0, self.streamed)
        if reply.last and entry.seconds and not self.is_chat:  # `/v1` reports no durations.
            reply.last.setdefault("total_duration", round(entry.seconds * 1e9))
        return reply

    def playable(self) -> bytes:
        """The response as a server would send it: a reindented stream goes back into lines."""
        if self._suffix == "ndjson" and not self.entry.error:
            try:
                jsonio.decode(self.response_body.partition(b"\n")[0])
            except ValueError:
                with suppress(ValueError):
                    return _as_lines(jsonio.decode_all(self.response_body))
        return self.response_body

    def response_for(self, request: Any) -> tuple[bytes, str]:
        """The response, whole or streamed as `request` asks, and its content type.

        Only `/api/chat` replies are converted from one form to the other.
        """
        if self.entry.status != 200 or not self.is_chat:
            is_text = not (self.streamed or self.response_body.lstrip().startswith(b"{"))
            return self.playable(), "text/plain" if is_text else _CONTENT_TYPES[self._suffix]
        if not is_streamed(request):
            whole = _as_lines([self.reply().merged()]) if self.streamed else self.response_body
            return whole, "application/json"
        is_ready = self.streamed or self.entry.fault or self.entry.error
        lines = self.playable() if is_ready else _as_lines(jsonio.decode_all(self.response_body))
        return lines, "application/x-ndjson"

    @property
    def _suffix(self) -> str:
        return endpoints.response_suffix(self.entry.path, self.streamed)


@dataclass
class Fixture:
    path: Path
    manifest: Manifest
    exchanges: list[Exchange]

    @property
    def outcome(self) -> Outcome:
        return self.manifest.outcome

    @property
    def top_level(self) -> list[Exchange]:
        """The chats that no tool sent."""
        return [e for e in self.exchanges if e.is_chat and not e.entry.nested]

    def check_has_chat(self) -> None:
        """Raise if all its exchanges went to endpoints that an agent does not speak."""
        if self.exchanges and not any(exchange.is_chat for exchange in self.exchanges):
            paths = ", ".join(dict.fromkeys(exchange.entry.path for exchange in self.exchanges))
            raise FixtureError(
                f"{self.path} holds only requests to {paths}, and this needs {endpoints.CHAT}. "
                "Read it with `show` or `diff`, or serve it with `proxy --replay`."
            )

    def step(self, number: int) -> Exchange:
        if not 1 <= number <= len(self.exchanges):
            raise FixtureError(
                f"{self.path} has no step {number}. Choose 1 to {len(self.exchanges)}."
            )
        return self.exchanges[number - 1]

    def exchanges_of(self, run: int | None) -> list[Exchange]:
        return [e for e in self.exchanges if e.entry.run == run and e.is_chat]

    def next_exchange(self, run: int | None, after: int) -> Exchange | None:
        """A run's first exchange after that step."""
        return next((each for each in self.exchanges_of(run) if each.number > after), None)

    def exchanges_since_question(self, run: int | None) -> list[Exchange]:
        """A run's exchanges, after those of the paused runs that it went on from."""
        if run is None or not (pause := self.manifest.runs[run].resumes):
            return self.exchanges_of(run)
        paused = (at for at, each in enumerate(self.manifest.runs[:run]) if each.paused == pause)
        if (earlier := next(paused, None)) is None:
            raise FixtureError(
                f"{self.path} begins at a pause, so it cannot be forked. Resume its state instead."
            )
        return self.exchanges_since_question(earlier) + self.exchanges_of(run)

    def run(self, index: int) -> RunRecord:
        """A run, with its whole history."""
        run = self.manifest.runs[index]
        if not run.history_from:
            return run
        earlier, count = run.history_from
        history = self.messages_after(earlier)[:count] + run.history
        return run.model_copy(update={"history": history, "history_from": None})

    def messages_after(self, index: int) -> list[Json]:
        """The conversation as a run left it, if the manifest has that."""
        sent = [m for last in self.exchanges_of(index)[-1:] for m in messages_of(last.request())]
        parts = self.manifest.runs[index].messages
        return [
            m for part in parts for m in (sent[slice(*part)] if isinstance(part, tuple) else [part])
        ]

    def run_at(self, step: int | None) -> RunRecord:
        """The run that a step belongs to, by default the last. Without one, its first request."""
        if not self.exchanges and self.manifest.runs:
            return self.run(len(self.manifest.runs) - 1)
        self.check_has_chat()
        own = self.top_level
        exchange = own[-1] if step is None and own else self.step(step or 1)
        if (index := exchange.entry.run) is not None:
            return self.run(self.exchanges_since_question(index)[0].entry.run or 0)
        *history, question = messages_of((own or self.exchanges)[0].request()) or [{}]
        return RunRecord(question=question, history=history)

    def results(self, exchange: Exchange) -> list[CallRecord]:
        """The outcomes of an exchange's calls, with those that came after a pause."""
        records = {record.index: record for record in self.recorded_calls(exchange)}
        if exchange.entry.run is not None and any(r.status == "pending" for r in records.values()):
            pause = self.manifest.runs[exchange.entry.run].paused
            for run in self.manifest.runs:
                if pause and run.resumes == pause:
                    records |= {record.index: record for record in run.calls}
                    is_same_round = any(r.status == "pending" for r in records.values())
                    pause = run.paused if is_same_round else ""
        return [records[index] for index in sorted(records)]

    def resumed_calls(self) -> list[CallRecord]:
        """The outcomes of calls whose reply is elsewhere, because a run begins at a pause."""
        runs, asked = self.manifest.runs, {exchange.entry.run for exchange in self.exchanges}
        resumed = {run.resumes for run in runs if run.resumes}
        outside = resumed - {run.paused for run in runs}
        calls: list[CallRecord] = []
        for at, run in enumerate(runs):
            if run.resumes in outside:
                goes_on = at not in asked and run.paused in resumed
                calls += [call for call in run.calls if not (goes_on and call.status == "pending")]
                outside |= {run.paused} if goes_on else set()
        return calls

    def recorded_calls(self, exchange: Exchange) -> list[CallRecord]:
        """What the tools returned: from the manifest, or else from the request that follows."""
        if exchange.entry.run is not None or exchange.entry.calls:
            return exchange.entry.calls
        if not (calls := served_calls(exchange.reply())):
            return []
        asked = messages_of(exchange.request())
        question = [message for message in asked if message.get("role") == "user"][-1:]
        for later in self.exchanges[exchange.number : exchange.number + _INTERLEAVED]:
            messages = (
                messages_of(later.request()) if later.entry.path == exchange.entry.path else []
            )
            if len(messages) > len(asked) and all(message in messages for message in question):
                results = [m for m in messages[len(asked) :] if m.get("role") == "tool"]
                return list(map(_inferred, range(len(calls)), calls, results))
        return []


def _inferred(index: int, call: Call, result: Json) -> CallRecord:
    content = str(result.get("content") or "")
    return CallRecord.model_construct(
        index=index, name=call.name, arguments=call.arguments, status="ok", content=content
    )


def _as_lines(chunks: list[Any]) -> bytes:
    return "".join(f"{jsonio.compact(chunk)}\n" for chunk in chunks).encode()


def load(location: Location) -> Fixture:
    path = Path(location)
    try:
        names = sorted(child.name for child in path.iterdir())
    except OSError as error:
        raise FixtureError(
            f"There is no fixture at {path} ({error.strerror}). "
            f"Record one with record={str(path)!r} or --record."
        ) from None
    files = {(int(m[1]), m[2]): path / m[0] for m in map(NUMBERED.fullmatch, names) if m}
    numbers = {number for number, _ in files}
    if MANIFEST in names:
        manifest = read_manifest(path)
        # A recorder that was killed may have begun a file that it never listed.
        if manifest.outcome != "incomplete":
            manifest.exchanges += [
                _unlisted(files, n) for n in sorted(numbers) if n > len(manifest.exchanges)
            ]
    elif numbers:
        manifest = Manifest(
            format=FORMAT, outcome="ok", exchanges=[_unlisted(files, n) for n in sorted(numbers)]
        )
    else:
        raise FixtureError(f"{path} is not a fixture: it has no 001.request.json. Check the path.")
    entries = enumerate(manifest.exchanges, start=1)
    return Fixture(path, manifest, [_exchange(path, files, *entry) for entry in entries])


def _unlisted(files: _Files, number: int) -> Entry:
    """The entry for a pair that no manifest lists."""
    with suppress(LookupError, ValueError, AttributeError, TypeError):  # `_exchange` says why.
        request = jsonio.decode(jsonio.read(files[number, "request.json"]))
        response = jsonio.read(_responses(files, number)[0])
        return Entry(status=200, path=endpoints.guess_path(request, response))
    return Entry(status=200)


def _responses(files: _Files, number: int) -> list[Path]:
    names = (f"response.{suffix}" for suffix in _CONTENT_TYPES)
    return [files[number, name] for name in names if (number, name) in files]


def _exchange(path: Path, files: _Files, number: int, entry: Entry) -> Exchange:
    name = f"request.{endpoints.request_suffix(entry.path)}"
    request_file = files.get((number, name), path / f"{number:03}.{name}")
    request = _read(request_file)
    _parse(request_file, request, partial(endpoints.decode_request, entry.path))
    if entry.status is None:
        return Exchange(number, request, b"", False, entry)
    file, *others = _responses(files, number) or [path / f"{number:03}.response.json"]
    if others:
        raise FixtureError(f"{file} and {others[0].name} answer the same request. Remove one.")
    response = _read_response(file, entry, is_known_complete=entry.seconds is not None)
    return Exchange(number, request, response, file.suffix != ".json", entry)


def _read_response(file: Path, entry: Entry, is_known_complete: bool) -> bytes:
    body = _read(file)
    if entry.fault or entry.error or entry.status != 200:
        return body
    reply = endpoints.read_reply(entry.path, body)
    if reply.fault():
        is_reply = bool(reply.last)
        if entry.path == endpoints.CHAT:
            chunks = _parse(file, body, jsonio.decode_all)
            is_reply = chunks and all(
                isinstance(c, dict) and c.keys() & {"message", "error"} for c in chunks
            )
        if is_known_complete or not is_reply:
            raise FixtureError(f"{file} is not a complete Ollama reply. {_RESTORE}")
    return body


def read_manifest(path: Path) -> Manifest:
    file = path / MANIFEST
    data = _parse(file, _read(file))
    try:
        if data["format"] > FORMAT:
            raise FixtureError(
                f"{file} has format {data['format']}, newer than this release reads ({FORMAT}). "
                "Upgrade ollama-agent."
            )
    except (TypeError, KeyError):
        raise FixtureError(f"{file} names no fixture format. {_RESTORE}") from None
    try:
        if data.get("outcome", "incomplete") == "incomplete" and (path / JOURNAL).exists():
            file = path / JOURNAL
            # The last line may have been cut short; the lines before it are whole.
            for line in _read(file).split(b"\n")[:-1]:
                _apply(data, *_parse(file, line))
        return Manifest.model_validate(data)
    except ValidationError as error:
        problem = error.errors()[0]
        where = " at " * bool(problem["loc"]) + ".".join(map(str, problem["loc"]))
        raise FixtureError(f"{file} is damaged{where}: {problem['msg']}. {_RESTORE}") from None
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise FixtureError(f"{file} is damaged: {one_line(str(error))}. {_RESTORE}") from None


def _apply(manifest: Json, kind: str, index: int, fields: Json) -> None:
    """A journal line adds or updates a run, an exchange or a look-up, or sets one call."""
    if kind in ("calls", "run calls"):
        owner = manifest["exchanges" if kind == "calls" else "runs"][index]
        others = [call for call in owner.get("calls", []) if call["index"] != fields["index"]]
        owner["calls"] = [*others, fields]
    else:
        items = manifest.setdefault(kind, [])
        items[index : index + 1] = [(items[index] if index < len(items) else {}) | fields]


def _read(file: Path) -> bytes:
    try:
        if file.exists() and not file.is_file():
            raise ValueError("it is not a regular file")
        return jsonio.read(file)
    except ValueError as error:
        raise FixtureError(f"Cannot read {file}: {error}. {_RESTORE}") from None


def _parse(file: Path, data: bytes, decode: Any = jsonio.decode) -> Any:
    try:
        return decode(data)
    except ValueError as error:
        raise FixtureError(f"{jsonio.unreadable(file, error)} {_RESTORE}") from None
