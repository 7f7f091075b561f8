"""`usage` and `trends` are two views of the same totals."""

import random

import pytest

import otel_agent
from otel_agent.analysis.selection import GROUPINGS
from otel_agent.analysis.session import figures, tree
from otel_agent.store.db.snapshots import snapshot
from otel_agent.store.read import totals
from support import cli
from support.agent import Agent

pytestmark = pytest.mark.both_stores

DAY = 86_400
CALL_USD = 0.000325


def from_usage(by, *options):
    groups = cli.data("usage", "--by", by, *options)["groups"]
    return {group["key"]: (group["chats"], group["cost_usd"]) for group in groups}


def from_trends(by, *options):
    found = cli.data("trends", "--by", by, *options)
    if found["split"] is None:
        rows = {point["key"]: point for point in found["total"]["over_time"] if point["chats"]}
    else:
        rows = {line["key"]: line["now"] for line in found["lines"]}
    return {key: (row["chats"], row["cost_usd"]) for key, row in rows.items()}


def record_some(provider, clock, chance):
    for number in range(12):
        clock.wait(chance.randrange(3 * DAY))
        with otel_agent.chat(chance.choice("ab"), mode="test"):
            otel_agent.annotate(user=chance.choice("xyz"), customer=chance.choice("pq"))
            agent = Agent(provider).user(f"question {number}")
            for _ in range(chance.randrange(3)):
                model = chance.choice(["gpt-5", "gpt-4o-mini", "unheard-of"])
                cached = chance.choice([0, 50])
                agent.use(chance.choice(["grep", "read"]), {}, "x", model=model, cached=cached)
            agent.answer()


def test_both_commands_take_every_grouping_and_agree(provider, store, clock):
    clock.wait(-40 * DAY)
    record_some(provider, clock, random.Random(1))

    for by in (*GROUPINGS, "attr:customer"):
        assert from_trends(by) == from_usage(by), by


def test_the_database_and_python_add_up_alike(provider, store, clock):
    record_some(provider, clock, random.Random(2))
    assert otel_agent.flush(60)

    with snapshot(store.address) as connection:
        in_python = figures.totals_of(tree.load(connection).chats)
        from_calls = totals.read(connection, totals.query([], [], from_calls=True))[()]
        from_chats = totals.of_chats(connection, [])

    assert in_python.unpriced_calls > 0
    for name in (
        "llm_calls",
        "input_tokens",
        "cache_read_tokens",
        "total_tokens",
        "unpriced_calls",
    ):
        assert getattr(in_python, name) == getattr(from_calls, name) == getattr(from_chats, name)
    assert in_python.cost_usd == from_calls.cost_usd == from_chats.cost_usd
    assert in_python.exact_cache_saved_usd == from_chats.exact_cache_saved_usd


def test_a_month_is_that_of_the_zone(provider, store):
    provider.ask()
    store.query("UPDATE llm_chats SET ts = '2026-01-31T23:30:00.000Z'")

    assert from_usage("month", "--tz", "UTC") == {"2026-01": (1, CALL_USD)}
    assert from_usage("month", "--tz", "Asia/Tokyo") == {"2026-02": (1, CALL_USD)}
    assert from_trends("month", "--tz", "Asia/Tokyo") == {"2026-02": (1, CALL_USD)}


def test_a_chat_is_split_among_the_keys_of_its_calls(provider, store):
    with otel_agent.chat():
        for _ in range(3):
            provider.ask()
    provider.ask()
    store.query("UPDATE llm_calls SET key_id = 'key_a' WHERE id <= 2")

    assert from_usage("key") == {"key_a": (1, 2 * CALL_USD), None: (2, 2 * CALL_USD)}
    assert cli.data("usage", "--by", "key")["total"]["chats"] == 2
