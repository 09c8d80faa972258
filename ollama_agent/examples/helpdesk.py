"""An IT helpdesk, where many tasks take several calls. Its cases compare the calling modes."""

from typing import Any, Literal, TypeVar

from ollama_agent import Agent, Tool

Key = TypeVar("Key")
Row = dict[str, Any]

STAFF: dict[str, Row] = {
    "priya": {"user_id": "u-4471", "team": "Finance"},
    "jonas": {"user_id": "u-8820", "team": "Design"},
    "amara": {"user_id": "u-1596", "team": "Legal"},
}
USERS = {each["user_id"]: each for each in STAFF.values()}
TICKETS: dict[int, Row] = {
    3017: {
        "subject": "VPN drops every hour",
        "status": "open",
        "priority": "high",
        "opened_by": "u-4471",
        "device": "LT-772",
    },
    3042: {
        "subject": "Second monitor flickers",
        "status": "waiting",
        "priority": "low",
        "opened_by": "u-8820",
        "device": "LT-305",
    },
    3068: {
        "subject": "Cannot print contracts",
        "status": "open",
        "priority": "normal",
        "opened_by": "u-1596",
        "device": "LT-914",
    },
}
DEVICES: dict[str, Row] = {
    "lt-772": {"model": "ThinkPad X13", "warranty_months_left": 19},
    "lt-305": {"model": "MacBook Air", "warranty_months_left": 27},
    "lt-914": {"model": "Latitude 5440", "warranty_months_left": 8},
}


def _row(table: dict[Key, Row], key: Key, what: str) -> Row:
    if key not in table:
        raise LookupError(f"no such {what}")
    return table[key]


def find_user(name: str) -> Row:
    """Find an employee by first name."""
    first_name, _, _ = name.strip().partition(" ")
    return _row(STAFF, first_name.lower(), "employee")


def list_tickets(user_id: str) -> list[Row]:
    """List the tickets that an employee has opened."""
    user = _row(USERS, user_id.lower(), "user")
    return [
        {"ticket": number, "subject": ticket["subject"]}
        for number, ticket in TICKETS.items()
        if ticket["opened_by"] == user["user_id"]
    ]


def get_ticket(ticket: int) -> Row:
    """Get the details of a ticket."""
    return _row(TICKETS, ticket, "ticket")


def get_device(asset_tag: str) -> Row:
    """Get a device's model and warranty."""
    return _row(DEVICES, asset_tag.lower(), "device")


# The writes only check their arguments, so that every run starts from the same data.


def set_priority(ticket: int, priority: Literal["low", "normal", "high"]) -> str:
    """Change the priority of a ticket."""
    _row(TICKETS, ticket, "ticket")
    return "Updated."


def reset_password(user_id: str) -> str:
    """Send an employee a link to reset their password."""
    _row(USERS, user_id.lower(), "user")
    return "Link sent."


agent = Agent(
    tools=[
        find_user,
        list_tickets,
        get_ticket,
        get_device,
        Tool(set_priority, writes=True),
        Tool(reset_password, writes=True),
    ],
    system="You are the assistant of a company's IT helpdesk.",
    options={"temperature": 0},
)
