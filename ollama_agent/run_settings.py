"""The settings for one run that shape its requests.

A key that is added here is accepted by `Agent.run`, kept through a pause, recorded in a fixture,
and given again by `replay`, `fork` and evaluations. Its value must be JSON, and leaving it out must
mean that it has no effect. It is stored among the fields of `RunState` and `RunRecord`, so it needs
a name that they do not use.
"""

from collections.abc import Mapping
from typing import Any, cast

from typing_extensions import TypedDict


class RunSettings(TypedDict, total=False):
    """The keywords of a run that are recorded with it."""

    tool_choice: str | None
    """For the first step: "none", "required" or a tool's name."""
    options: Mapping[str, Any] | None
    """Merged over the agent's."""


def settings_in(given: Mapping[str, Any]) -> RunSettings:
    """Return the settings among a run's keywords or stored fields, without those that are None."""
    names = (name for name in RunSettings.__annotations__ if given.get(name) is not None)
    return cast(RunSettings, {name: _copied(given[name]) for name in names})


def _copied(value: Any) -> Any:
    return dict(value) if isinstance(value, Mapping) else value
