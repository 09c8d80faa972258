"""The fixtures that the page may browse."""

from pathlib import Path

from .. import examples
from ..recording import compare
from ..recording.store import Fixture, load
from ..recording.timeline import timeline
from ..results import Json
from .listen import Refused


class FixtureIndex:
    def __init__(self, folder: Path | None) -> None:
        self._folder = folder and folder.resolve()

    def paths(self) -> dict[str, Path]:
        """Callers choose among these names, so none of their text becomes a path."""
        paths = {f"examples/{name}": examples.FIXTURES / name for name in examples.RECORDINGS}
        if self._folder:
            found = sorted(first.parent for first in self._folder.glob("**/001.request.json"))
            paths |= {
                f"./{path.relative_to(self._folder.parent).as_posix()}": path for path in found
            }
        return paths

    def question(self, recording: str) -> str:
        return str(self._load(f"examples/{recording}").run_at(None).question["content"])

    def story(self, name: str) -> Json:
        fixture = self._load(name)
        story: Json = timeline(fixture) | {"path": name}
        for step, exchange in zip(story["steps"], fixture.exchanges, strict=True):
            step["request"] = exchange.request_body.decode(errors="replace")
            step["response"] = exchange.response_body.decode(errors="replace")
        return story

    def diff(self, a: str, b: str) -> Json:
        sections = compare.compare(self._load(a), self._load(b))
        changes = [
            {
                "step": section.step,
                "part": section.part,
                "path": change.where,
                "excerpts": change.excerpts(),
            }
            for section in sections
            for change in section.changes
        ]
        return {"verdict": compare.verdict(sections), "changes": changes}

    def _load(self, name: str) -> Fixture:
        if (path := self.paths().get(name)) is None:
            raise Refused(404, "There is no such fixture.")
        return load(path)
