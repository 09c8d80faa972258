"""Read YAML as plain data, whatever its tags name. Nothing is imported, built or called."""

import base64
from collections.abc import Iterator
from typing import Any

import yaml

_MAX_DEPTH = 200
_BINARY = ("tag:yaml.org,2002:binary", "!binary", "tag:yaml.org,2002:python/bytes")
# libyaml's parser is many times faster, but not every PyYAML is built with it.
_Parser = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


def load(data: bytes) -> Any:
    """Read the first document as dicts, lists, strings and bytes, or raise ValueError."""
    try:
        return _document(yaml.parse(data, _Parser))
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        raise ValueError(
            f"line {mark.line + 1} is not YAML" if mark else "it is not text"
        ) from None


def _document(events: Iterator[yaml.Event]) -> Any:
    anchors: dict[str | None, Any] = {}

    def value(event: Any, depth: int) -> Any:
        if depth > _MAX_DEPTH:
            raise ValueError(f"it is nested more than {_MAX_DEPTH} levels deep")
        if isinstance(event, yaml.AliasEvent):
            return anchors.get(event.anchor)  # None for one that is inside what it names.
        result: Any
        if isinstance(event, yaml.ScalarEvent):
            result = _scalar(event)
        else:
            result = []
            while not isinstance(inner := next(events), yaml.CollectionEndEvent):
                result.append(value(inner, depth + 1))
            if isinstance(event, yaml.MappingStartEvent):
                pairs = zip(result[::2], result[1::2], strict=True)
                result = {key: item for key, item in pairs if isinstance(key, str)}
                if isinstance(merged := result.pop("<<", None), dict):
                    result = merged | result
        anchors[event.anchor] = result
        return result

    return next((value(event, 0) for event in events if isinstance(event, yaml.NodeEvent)), None)


def _scalar(event: yaml.ScalarEvent) -> str | bytes | None:
    if event.tag in _BINARY:
        return base64.b64decode(event.value)
    return None if event.implicit[0] and event.value in ("null", "~") else event.value
