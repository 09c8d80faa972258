"""Read a fixture. It is only data: nothing that it names is imported or run."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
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
from .manifest import FORMAT, CallRecord, Entry, Manifest, Outcome, RunRecord

Location = str | os.PathLike[str]

MANIFEST = "manifest.json"
JOURNAL = "journal.ndjson"
NUMBERED = re.compile(r"([0-9]{3,9})\.(request\.json|response\.json|response\.ndjson)")
_INTERLEAVED = 200
"""How many requests of other conversations may come before a conversation's next."""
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

    def request(self) -> Json:
        request: Json = jsonio.decode(self.request_body)
        return request

    def reply(self) -> Reply:
        return Reply.parse(self.playable(), self.entry.status or 0, self.streamed)

    def playable(self) -> bytes:
        """The response as a server would send it: a reindented stream goes back into lines."""
        if self.streamed and not self.entry.error:
            try:
                jsonio.decode(self.response_body.partition(b"\n")[0])
            except ValueError:
                with suppress(ValueError):
                    return _as_lines(jsonio.decode_all(self.response_body))
        return self.response_body

    def response_for(self, request: Any) -> tuple[bytes, str]:
        """The response, whole or streamed as `request` asks, and its content type."""
        if self.entry.status != 200:
            return self.response_body, "application/json"
        if not is_streamed(request):
            whole = _as_lines([self.reply().merged()]) if self.streamed else self.response_body
            return whole, "application/json"
        is_ready = self.streamed or self.entry.fault or self.entry.error
        lines = self.playable() if is_ready else _as_lines(jsonio.decode_all(self.response_body))
        return lines, "application/x-ndjson"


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
        return [exchange for exchange in self.exchanges if not exchange.entry.nested]

    def step(self, number: int) -> Exchange:
        if not 1 <= number <= len(self.exchanges):
            raise FixtureError(
                f"{self.path} has no step {number}. Choose 1 to {len(self.exchanges)}."
            )
        return self.exchanges[number - 1]

    def exchanges_of(self, run: int | None) -> list[Exchange]:
        return [exchange for exchange in self.exchanges if exchange.entry.run == run]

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
        own = self.top_level
        exchange = own[-1] if step is None and own else self.step(step or 1)
        if (index := exchange.entry.run) is not None:
            return self.run(self.exchanges_since_question(index)[0].entry.run or 0)
        *history, question = messages_of(self.exchanges[0].request()) or [{}]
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

    def recorded_calls(self, exchange: Exchange) -> list[CallRecord]:
        """What the tools returned: from the manifest, or else from the request that follows."""
        if exchange.entry.run is not None or exchange.entry.calls:
            return exchange.entry.calls
        if not (calls := served_calls(exchange.reply())):
            return []
        asked = messages_of(exchange.request())
        question = [message for message in asked if message.get("role") == "user"][-1:]
        for later in self.exchanges[exchange.number : exchange.number + _INTERLEAVED]:
            messages = messages_of(later.request())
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
                Entry(status=200) for n in numbers if n > len(manifest.exchanges)
            ]
    elif numbers:
        manifest = Manifest(
            format=FORMAT, outcome="ok", exchanges=[Entry(status=200) for _ in numbers]
        )
    else:
        raise FixtureError(f"{path} is not a fixture: it has no 001.request.json. Check the path.")
    entries = enumerate(manifest.exchanges, start=1)
    return Fixture(path, manifest, [_exchange(path, files, *entry) for entry in entries])


def load_response(path: Path) -> Fixture:
    """A file that holds only a response, as a fixture of one step."""
    entry = Entry(status=200)
    body = _read_response(path, entry, is_known_complete=False)
    exchange = Exchange(1, b"{}", body, len(jsonio.decode_all(body)) > 1, entry)
    return Fixture(path, Manifest(format=FORMAT, outcome="ok", exchanges=[entry]), [exchange])


def _exchange(
    path: Path, files: dict[tuple[int, str], Path], number: int, entry: Entry
) -> Exchange:
    request_file = files.get((number, "request.json"), path / f"{number:03}.request.json")
    request = _read(request_file)
    if not isinstance(_parse(request_file, request), dict):
        raise FixtureError(f"{request_file} is not a request: it must hold an object. {_RESTORE}")
    if entry.status is None:
        return Exchange(number, request, b"", False, entry)
    stream, whole = files.get((number, "response.ndjson")), files.get((number, "response.json"))
    if stream and whole:
        raise FixtureError(f"{whole} and {stream.name} answer the same request. Remove one.")
    response_file = stream or whole or path / f"{number:03}.response.json"
    response = _read_response(response_file, entry, is_known_complete=entry.seconds is not None)
    return Exchange(number, request, response, stream is not None, entry)


def _read_response(file: Path, entry: Entry, is_known_complete: bool) -> bytes:
    body = _read(file)
    if entry.fault or entry.error or entry.status != 200:
        return body
    reply = Reply.parse(body)
    if reply.fault():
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
