"""The statuses of a call, and the questions that the code asks about one.

Each question names every status, so mypy lists all that a new status has to answer.
"""

from typing import Literal, assert_never

Status = Literal["pending", "ok", "invalid", "denied", "failed", "unknown"]
"""How a call has ended, or `pending` if it has not.

`invalid`: its name or arguments are wrong. `denied`: an approver, a limit or a rule held it back.
`failed`: its tool raised, and changed nothing. `unknown`: a write may or may not have been applied.
A new status also needs a colour in `serve/page/style.css`.
"""


def has_run(status: Status) -> bool:
    """Return whether the call reached its tool."""
    match status:
        case "ok" | "failed" | "unknown":
            return True
        case "pending" | "invalid" | "denied":
            return False
    assert_never(status)


def may_be_applied(status: Status) -> bool:
    """Return whether a write with this status has changed something, or may have."""
    match status:
        case "ok" | "unknown":
            return True
        case "pending" | "invalid" | "denied" | "failed":
            return False
    assert_never(status)


def is_in_doubt(status: Status) -> bool:
    """Return whether nobody knows if a write with this status was applied."""
    match status:
        case "unknown":
            return True
        case "pending" | "ok" | "invalid" | "denied" | "failed":
            return False
    assert_never(status)


def was_held_back(status: Status) -> bool:
    """Return whether a valid call was kept from its tool."""
    match status:
        case "denied":
            return True
        case "pending" | "ok" | "invalid" | "failed" | "unknown":
            return False
    assert_never(status)


def has_failed(status: Status) -> bool:
    """Return whether the tool was tried and changed nothing, so that it may be tried again."""
    match status:
        case "failed":
            return True
        case "pending" | "ok" | "invalid" | "denied" | "unknown":
            return False
    assert_never(status)


def is_error(status: Status) -> bool:
    """Return whether something went wrong. A denial is a decision, and no error."""
    match status:
        case "invalid" | "failed" | "unknown":
            return True
        case "pending" | "ok" | "denied":
            return False
    assert_never(status)


def problem(status: Status) -> str | None:
    """Return the words that follow a tool's name to say why its call gave no result."""
    match status:
        case "pending" | "ok":
            return None
        case "invalid":
            return "was invalid"
        case "denied":
            return "was denied"
        case "failed":
            return "failed"
        case "unknown":
            return "has an unknown outcome"
    assert_never(status)


def color(status: Status) -> str | None:
    """Return the terminal's colour for a status."""
    match status:
        case "pending":
            return None
        case "ok":
            return "green"
        case "denied" | "unknown":
            return "yellow"
        case "invalid" | "failed":
            return "red"
    assert_never(status)
