"""Read a fixture. It is only data: nothing that it names is imported or run."""

import functools
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._util import jsonio
from .._util.text import one_line
from ..errors import FixtureError
from ..quirks.text_calls import as_object
from ..results import Call, Json
from ..tools.calls import call_message, result_message
from ..wire.reply import Reply, is_streamed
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

    def request(self) -> Json:
        request: Json = jsonio.decode(self.request_body)
        return request

    def reply(self) -> Reply:
        return Reply.parse(self.playable(), self.entry.status or 0, self.streamed)

    def playable(self) -> bytes:
        """The response as a server would send it: a reindented stream goes back into lines."""
        if self.streamed and not self.entry.broke:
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
        is_ready = self.streamed or self.entry.fault or self.entry.broke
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
    def without_asides(self) -> list[Exchange]:
        return [exchange for exchange in self.exchanges if not exchange.entry.aside]

    def step(self, number: int) -> Exchange:
        if not 1 <= number <= len(self.exchanges):
            raise FixtureError(
                f"{self.path} has no step {number}. Choose 1 to {len(self.exchanges)}."
            )
        return self.exchanges[number - 1]

    def run_at(self, step: int | None) -> RunRecord:
        """The run that a step belongs to, by default the last. Without one, its first request."""
        if not self.exchanges and self.manifest.runs:
            return self.manifest.runs[-1]
        own = self.without_asides
        exchange = own[-1] if step is None and own else self.step(step or 1)
        if exchange.entry.run is not None:
            return self.manifest.runs[exchange.entry.run]
        *history, question = messages_of(self.exchanges[0].request()) or [{}]
        return RunRecord(question, history)

    def results(self, exchange: Exchange) -> list[CallRecord]:
        """What the tools returned: from the manifest, or else from the request that follows."""
        if exchange.entry.run is not None or exchange.entry.calls:
            return sorted(exchange.entry.calls, key=lambda record: record.index)
        if not (calls := exchange.reply().calls):
            return []
        asked = messages_of(exchange.request())
        question = [message for message in asked if message.get("role") == "user"][-1:]
        for later in self.exchanges[exchange.number : exchange.number + _INTERLEAVED]:
            messages = messages_of(later.request())
            if len(messages) > len(asked) and all(message in messages for message in question):
                results = [m for m in messages[len(asked) :] if m.get("role") == "tool"]
                return list(map(_inferred, range(len(calls)), calls, results))
        return []

    def conversation(self) -> list[Json]:
        """The messages with which the last recorded run can be continued."""
        if not (own := self.without_asides):
            return []
        last = own[-1]
        if last.entry.run is None:
            messages, exchanges = messages_of(last.request()), [last]
        else:
            run = self.manifest.runs[last.entry.run]
            messages = [*run.history, run.question]
            exchanges = [e for e in self.exchanges if e.entry.run == last.entry.run]
            if not run.history:
                messages[:0] = [
                    m for m in messages_of(exchanges[0].request()) if m.get("role") == "system"
                ]
        for exchange in exchanges:
            reply, records = exchange.reply(), self.results(exchange)
            calls = [record.as_call(f"call_{len(messages)}_{record.index}") for record in records]
            if calls:
                text = "" if any(call.recovered for call in calls) else reply.text
                messages.append(call_message(text, calls))
                messages += map(result_message, calls, (record.content for record in records))
            elif exchange is last and reply.text and reply.is_complete:
                messages.append({"role": "assistant", "content": reply.text})
        # A question that led to nothing is not part of the conversation.
        return messages[:-1] if messages and messages[-1].get("role") == "user" else messages


def messages_of(request: Json) -> list[Json]:
    messages = request.get("messages")
    return [m for m in messages if isinstance(m, dict)] if isinstance(messages, list) else []


def served_calls(reply: Reply) -> list[Call]:
    return [
        Call(c["function"]["name"], as_object(c["function"].get("arguments"))) for c in reply.calls
    ]


def _inferred(index: int, call: Json, result: Json) -> CallRecord:
    name, arguments = call["function"]["name"], as_object(call["function"].get("arguments"))
    return CallRecord(index, name, arguments, "ok", str(result.get("content") or ""))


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
        manifest = Manifest(outcome="ok", exchanges=[Entry(status=200) for _ in numbers])
    else:
        raise FixtureError(f"{path} is not a fixture: it has no 001.request.json. Check the path.")
    entries = enumerate(manifest.exchanges, start=1)
    return Fixture(path, manifest, [_exchange(path, files, *entry) for entry in entries])


def load_response(path: Path) -> Fixture:
    """A file that holds only a response, as a fixture of one step."""
    entry = Entry(status=200)
    body = _read_response(path, entry, is_known_complete=False)
    exchange = Exchange(1, b"{}", body, len(jsonio.decode_all(body)) > 1, entry)
    return Fixture(path, Manifest(outcome="ok", exchanges=[entry]), [exchange])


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
    if entry.fault or entry.broke or entry.status != 200:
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
    from pydantic import ValidationError

    file = path / MANIFEST
    data = _parse(file, _read(file))
    version = data.get("format") if isinstance(data, dict) else None
    if type(version) is not int or version < 1:
        raise FixtureError(f"{file} names no fixture format. {_RESTORE}")
    if version > FORMAT:
        raise FixtureError(
            f"{file} has format {version}, newer than this release reads ({FORMAT}). "
            "Upgrade ollama-agent."
        )
    try:
        if data.get("outcome") == "incomplete" and (path / JOURNAL).exists():
            file = path / JOURNAL
            # The last line may have been cut short; the lines before it are whole.
            for line in _read(file).split(b"\n")[:-1]:
                _apply(data, *_parse(file, line))
        manifest: Manifest = _manifest_adapter().validate_python(data)
        for entry in manifest.exchanges:
            if entry.run is not None and not 0 <= entry.run < len(manifest.runs):
                raise ValueError(f"there is no run {entry.run}")
            for record in entry.calls:
                record.as_call()
        for run in manifest.runs:
            run.remote_specs()
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"]))
        raise FixtureError(f"{file} is damaged at {where}: {problem['msg']}. {_RESTORE}") from None
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise FixtureError(f"{file} is damaged: {one_line(str(error))}. {_RESTORE}") from None
    return manifest


def _apply(manifest: Json, kind: str, index: int, value: Json) -> None:
    """A journal line sets one run, exchange or lookup, or one call of an exchange."""
    if kind == "calls":
        entry = manifest["exchanges"][index]
        entry["calls"] = [c for c in entry.get("calls", []) if c["index"] != value["index"]] + [
            value
        ]
    else:
        manifest.setdefault(kind, [])[index : index + 1] = [value]


@functools.cache
def _manifest_adapter() -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(Manifest)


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
