"""A support agent behind a web endpoint. A signed-in user approves a refund in a later request.

Start it with `python -m ollama_agent.examples.support shop.db`. It needs the extra `serve`.
"""

import argparse
import logging
import secrets
import sqlite3
import time
from collections.abc import Awaitable
from contextlib import closing
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, Field, StrictBool, ValidationError

from ollama_agent import Agent, AgentError, Context, Defer, IdempotencyKey, Paused, Result, tool
from ollama_agent._util import extras

try:
    import uvicorn
    from starlette.applications import Starlette
    from starlette.concurrency import run_in_threadpool
    from starlette.exceptions import HTTPException
    from starlette.requests import Request
    from starlette.responses import JSONResponse
    from starlette.routing import Route
except ImportError:
    extras.require("serve", is_program=__name__ == "__main__")
    raise

Body = TypeVar("Body", bound=BaseModel)

CLAIM_SECONDS = 600
"""After this long, the process that claimed an approval is taken to have died."""

SCHEMA = """
PRAGMA journal_mode = WAL;
CREATE TABLE IF NOT EXISTS users (name TEXT PRIMARY KEY, token TEXT UNIQUE);
CREATE TABLE IF NOT EXISTS orders (user TEXT, number INT, item TEXT, price INT);
CREATE TABLE IF NOT EXISTS refunds (key TEXT PRIMARY KEY, user TEXT, number INT, amount INT);
CREATE TABLE IF NOT EXISTS pauses (
    id TEXT PRIMARY KEY, user TEXT, state TEXT, calls TEXT, approved INT, claimed_at REAL DEFAULT 0
);
CREATE VIEW IF NOT EXISTS balances AS
    SELECT user, number, item, price, coalesce(sum(amount), 0) AS refunded
    FROM orders LEFT JOIN refunds USING (user, number) GROUP BY user, number;
"""


@dataclass(frozen=True)
class Database:
    """A sqlite file that threads and processes share."""

    path: str

    def connect(self) -> "closing[sqlite3.Connection]":
        """Open a connection for a `with` block. Each statement is a transaction of its own."""
        return closing(sqlite3.connect(self.path, timeout=30, isolation_level=None))

    def query(self, sql: str, *values: object) -> list[dict[str, Any]]:
        """Run one statement, and return its rows."""
        with self.connect() as connection:
            connection.row_factory = sqlite3.Row
            return [dict(row) for row in connection.execute(sql, values)]

    async def aquery(self, sql: str, *values: object) -> list[dict[str, Any]]:
        """`query` off the event loop."""
        return await run_in_threadpool(self.query, sql, *values)

    def add_user(self, name: str) -> str:
        """Add a user with two orders, and return the token that they sign in with."""
        token = secrets.token_urlsafe(16)
        self.query("INSERT INTO users VALUES (?, ?)", name, token)
        self.query("INSERT INTO orders VALUES (?, 1, 'shoes', 799), (?, 2, 'hat', 399)", name, name)
        return token


@dataclass(frozen=True)
class Customer:
    """The context of a run. The model never sees it, so it cannot ask for another's orders."""

    user: str
    database: Database


def list_orders(customer: Context[Customer]) -> list[dict[str, Any]]:
    """List the customer's orders."""
    sql = "SELECT number, item, price, refunded FROM balances WHERE user = ?"
    return customer.database.query(sql, customer.user)


def is_refunded(order: int, amount: int, customer: Context[Customer], key: IdempotencyKey) -> bool:
    """Whether the refund with this key has been made."""
    return bool(customer.database.query("SELECT 1 FROM refunds WHERE key = ?", key))


@tool(writes=True, timeout=10, reconcile=is_refunded)
def refund(
    order: int,
    amount: Annotated[int, Field(gt=0)],
    customer: Context[Customer],
    key: IdempotencyKey,
) -> str:
    """Refund an order, in full or in part.

    Args:
        order: The order's number.
        amount: The amount in rupees.
    """
    # The key is the table's primary key, so a second attempt at one refund adds no row.
    customer.database.query(
        "INSERT OR IGNORE INTO refunds SELECT ?, user, number, ? FROM balances"
        " WHERE user = ? AND number = ? AND refunded + ? <= price",
        *(key, amount, customer.user, order, amount),
    )
    if not is_refunded(order, amount, customer, key):
        raise ValueError(f"There is no order {order} with {amount} rupees left to refund.")
    return f"Refunded {amount} rupees for order {order}."


agent = Agent(
    tools=[list_orders, refund],
    system="You are a shop's support assistant.",
    options={"temperature": 0},
    approve=lambda call: Defer(),
    caller=lambda customer: customer.user,
    max_seconds=CLAIM_SECONDS,
)


class Question(BaseModel):
    """The body of `POST /chat`."""

    message: str = Field(pattern=r"\S", max_length=2000)


class Approval(BaseModel):
    """The body of `POST /approvals/ID`."""

    approve: StrictBool


async def chat(request: Request) -> JSONResponse:
    """Answer a message, or say which refunds wait for approval."""
    customer = await _signed_in(request)
    question = await _body(request, Question)
    run = request.app.state.agent.arun(question.message, context=customer)
    return await _answer(run, customer)


async def decide(request: Request) -> JSONResponse:
    """Claim a pause, so that only one request resumes it. The first decision on it stands."""
    customer = await _signed_in(request)
    approval = await _body(request, Approval)
    id = request.path_params["id"]
    now = time.time()
    claimed = await customer.database.aquery(
        "UPDATE pauses SET claimed_at = ?, approved = coalesce(approved, ?)"
        " WHERE id = ? AND user = ? AND claimed_at < ? RETURNING state, calls, approved",
        *(now, approval.approve, id, customer.user, now - CLAIM_SECONDS),
    )
    if not claimed:
        raise HTTPException(409, "Nothing waits for your approval under this id.")
    decisions = dict.fromkeys(claimed[0]["calls"].split(), bool(claimed[0]["approved"]))
    run = request.app.state.agent.aresume(claimed[0]["state"], decisions, context=customer)
    response = await _answer(run, customer)
    await customer.database.aquery("DELETE FROM pauses WHERE id = ?", id)
    return response


async def _answer(run: Awaitable[Result], customer: Customer) -> JSONResponse:
    try:
        result = await run
    except Paused as paused:
        await customer.database.aquery(
            "INSERT OR IGNORE INTO pauses (id, user, state, calls) VALUES (?, ?, ?, ?)",
            *(paused.id, customer.user, paused.state, " ".join(call.id for call in paused.calls)),
        )
        waiting = [call.arguments for call in paused.calls]
        return JSONResponse({"approval": paused.id, "refunds": waiting}, 202)
    except AgentError as error:
        logging.exception("The run failed.")  # Its message may name our servers.
        return JSONResponse({"error": "There is no answer.", "calls": _calls(error.result)}, 502)
    return JSONResponse({"answer": result.text, "calls": _calls(result)})


def _calls(result: Result) -> list[list[str]]:
    """List what really happened, whatever the model says."""
    return [[call.name, call.status] for call in result.calls]


async def _signed_in(request: Request) -> Customer:
    database = request.app.state.database
    token = request.headers.get("authorization", "").removeprefix("Bearer ")
    if not (users := await database.aquery("SELECT name FROM users WHERE token = ?", token)):
        raise HTTPException(401, "Send your token as `Authorization: Bearer TOKEN`.")
    return Customer(users[0]["name"], database)


async def _body(request: Request, kind: type[Body]) -> Body:
    try:
        return kind.model_validate_json(await request.body())
    except ValidationError:
        raise HTTPException(400, f"Send JSON with a valid `{min(kind.model_fields)}`.") from None


def create_app(database: Database, agent: Agent) -> Starlette:
    """Make the web application. Any number of processes may serve one database."""
    with database.connect() as connection:
        connection.executescript(SCHEMA)
    routes = [
        Route("/chat", chat, methods=["POST"]),
        Route("/approvals/{id}", decide, methods=["POST"]),
    ]
    app = Starlette(routes=routes)
    app.state.database = database
    app.state.agent = agent
    return app


def main() -> None:
    """Serve on loopback. A new database gets one user, whose token is printed."""
    parser = argparse.ArgumentParser(description="A support agent behind a web endpoint.")
    parser.add_argument("database", type=Database, help="a sqlite file, made if it is missing")
    parser.add_argument("--model", default=agent.model)
    parser.add_argument("--port", type=int, default=8000)
    given = parser.parse_args()
    try:
        app = create_app(given.database, agent.replace(model=given.model))
    except sqlite3.Error as error:
        parser.error(f"cannot use {given.database.path}: {error}")
    if not given.database.query("SELECT 1 FROM users"):
        print(f"TOKEN={given.database.add_user('demo')}", flush=True)
    logging.basicConfig()
    logging.getLogger("ollama_agent").setLevel(logging.INFO)
    uvicorn.run(app, port=given.port)


if __name__ == "__main__":
    main()
