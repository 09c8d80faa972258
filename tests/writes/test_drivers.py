"""What becomes of a write that real drivers make, when its destination is in trouble."""

import inspect
from contextlib import closing
from functools import partial

import httpx
import psycopg
import pytest
import redis
import redis.asyncio
import requests
import sqlalchemy
from redis.backoff import NoBackoff

from ollama_agent import Agent, tool
from ollama_agent.testing import call, scripted
from tests.support.droppers import Postgres, Redis
from tests.support.fake import DROP, Raw, error, free_port
from tests.support.helpers import Mode, statuses, yes

PAY = call("pay", amount=5)


def address(port):
    return f"postgresql://shop@127.0.0.1:{port}/shop?sslmode=disable&gssencmode=disable"


def with_psycopg(port):
    with closing(psycopg.connect(address(port))) as connection, connection:
        connection.execute("INSERT INTO payments VALUES (%s)", [5])


async def with_async_psycopg(port):
    connection = await psycopg.AsyncConnection.connect(address(port))
    try:
        async with connection:
            await connection.execute("INSERT INTO payments VALUES (%s)", [5])
    finally:
        await connection.close()  # Its block leaves it open if the commit fails.


def with_sqlalchemy(port):
    url = address(port).replace("postgresql", "postgresql+psycopg")
    engine = sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool, use_native_hstore=False)
    with engine.begin() as connection:
        connection.execute(sqlalchemy.text("INSERT INTO payments VALUES (:amount)"), {"amount": 5})


def with_redis(port, retries=0):
    with redis.Redis("127.0.0.1", port, retry=redis.retry.Retry(NoBackoff(), retries)) as client:
        client.incr("paid", 5)


async def with_async_redis(port, retries=0):
    retry = redis.asyncio.retry.Retry(NoBackoff(), retries)
    async with redis.asyncio.Redis(host="127.0.0.1", port=port, retry=retry) as client:
        await client.incr("paid", 5)


SQL = [with_psycopg, with_async_psycopg, with_sqlalchemy]
REDIS = [with_redis, with_async_redis]
DRIVERS = [*((each, Postgres) for each in SQL), *((each, Redis) for each in REDIS)]
DRIVER_ERRORS = psycopg.Error, sqlalchemy.exc.DBAPIError, redis.RedisError, httpx.HTTPError


def asked_twice(run, write, first, *fallback):
    """The statuses of a write and of the model's repeat, and how often the tool ran."""
    attempts = []

    def pay(amount: int):
        attempts.append(amount)
        try:
            write(first)
        except DRIVER_ERRORS:
            if not fallback:
                raise
            write(*fallback)

    async def apay(amount: int):
        attempts.append(amount)
        try:
            await write(first)
        except DRIVER_ERRORS:
            if not fallback:
                raise
            await write(*fallback)

    function = apay if inspect.iscoroutinefunction(write) else pay
    tools = [tool(function, name="pay", description="Pay.", writes=True)]
    with scripted(PAY, PAY, "ok"):
        return statuses(run(Agent("m", tools, approve=yes))), len(attempts)


MADE = ["ok", "denied"], 1
NOT_REPEATED = ["unknown", "unknown"], 1
TRIED_AGAIN = ["failed", "failed"], 2
TROUBLES = [(None, MADE), ("dropped", NOT_REPEATED), ("refused", TRIED_AGAIN)]


@pytest.fixture(params=["run", "arun"])
def run(request):
    return Mode(request.param)


@pytest.mark.parametrize(("write", "Server"), DRIVERS)
@pytest.mark.parametrize(("trouble", "ending"), TROUBLES)
def test_a_write_that_arrived_has_failed_only_by_a_constraint(run, write, Server, trouble, ending):
    if Server is Redis and trouble == "refused":
        ending = NOT_REPEATED  # The rest of a pipeline or a script may have been applied.
    with Server(trouble) as database:
        assert asked_twice(run, write, database.port) == ending
    assert len(database.writes) == ending[1]


@pytest.mark.parametrize("write", SQL)
@pytest.mark.parametrize(("trouble", "ending"), TROUBLES[1:])
def test_a_commit_that_arrived_has_failed_only_if_refused(run, write, trouble, ending):
    with Postgres(trouble, at="COMMIT") as database:
        assert asked_twice(run, write, database.port) == ending
    assert database.writes == [b"COMMIT"] * ending[1]


@pytest.mark.parametrize("write", [*SQL, *REDIS])
def test_a_write_has_failed_if_no_database_listens(run, write):
    assert asked_twice(run, write, free_port()) == TRIED_AGAIN


@pytest.mark.parametrize("write", REDIS)
def test_a_write_has_failed_if_none_of_the_drivers_tries_connects(run, write):
    assert asked_twice(run, partial(write, retries=2), free_port()) == TRIED_AGAIN


@pytest.mark.parametrize("write", REDIS)
def test_a_write_stays_unknown_when_the_drivers_own_retry_cannot_connect(run, write):
    with Redis("dropped and gone") as database:
        assert asked_twice(run, partial(write, retries=2), database.port) == NOT_REPEATED
    assert len(database.writes) == 1


@pytest.mark.parametrize(("write", "Server"), DRIVERS)
def test_a_tool_that_fails_over_to_a_server_that_drops_is_unknown(run, write, Server):
    with Server("dropped") as database:
        assert asked_twice(run, write, free_port(), database.port) == NOT_REPEATED
    assert len(database.writes) == 1


@pytest.mark.parametrize(("write", "Server"), DRIVERS)
def test_a_tool_whose_second_try_is_refused_after_a_drop_is_unknown(run, write, Server):
    with Server("dropped and then refused") as database:
        assert asked_twice(run, write, database.port, database.port) == NOT_REPEATED
    assert len(database.writes) == 2


@pytest.mark.parametrize("write", [*SQL, *REDIS])
def test_a_tool_that_fails_over_and_never_connects_has_failed(run, write):
    assert asked_twice(run, write, free_port(), free_port()) == TRIED_AGAIN


def with_httpx(url):
    with httpx.Client(trust_env=False, verify=False, follow_redirects=True) as client:
        client.post(url, json={}).raise_for_status()


async def with_async_httpx(url):
    async with httpx.AsyncClient(trust_env=False, verify=False, follow_redirects=True) as client:
        (await client.post(url, json={})).raise_for_status()


def with_requests(url):
    with requests.Session() as session:
        session.trust_env = False
        session.post(url, json={}, timeout=20).raise_for_status()


@pytest.mark.parametrize("reply", [DROP, error(500, "oops"), error(409, "exists")])
def test_an_async_post_that_arrived_is_unknown(run, server, reply):
    server.respond = lambda request: reply
    assert asked_twice(run, with_async_httpx, f"{server.url}/api/chat") == NOT_REPEATED
    assert len(server.bodies) == 1


def test_an_async_post_has_failed_if_nothing_listens(run):
    assert asked_twice(run, with_async_httpx, f"http://127.0.0.1:{free_port()}") == TRIED_AGAIN


@pytest.mark.parametrize("post", [with_httpx, with_async_httpx, with_requests])
def test_a_post_that_is_redirected_to_a_missing_page_is_unknown(run, server, post):
    server.respond = lambda request: Raw([], 303, {"Location": "/receipt"})
    assert asked_twice(run, post, f"{server.url}/api/chat") == NOT_REPEATED
    assert len(server.bodies) == 1
