"""What the calls in the store have used of the daily and monthly budgets."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from otel_agent.rules.budget_rules import BudgetKey, BudgetRule, BudgetSnapshot, UnpricedModel, Used
from otel_agent.store.db.rows import RUNNING, timestamp
from otel_agent.store.db.schema import llm_calls, llm_chats
from otel_agent.store.read.filters import value_of

_calls, _chats = llm_calls.c, llm_chats.c
_WITH_CHAT = llm_calls.outerjoin(
    llm_chats,
    sa.and_(_chats.span_id == _calls.chat_span_id, _chats.trace_id.concat("") == _calls.trace_id),
)
_IN_FLIGHT_NS = (
    120 * 10**9
)  # a call that has run for longer counts as spent, since its process may be gone
_RECENT_NS = 60 * 10**9
_MIN_RECOUNT_SECONDS = 30
_RECOUNT_REST = 50  # times the time that the last count of the older calls took


class _Older(NamedTuple):
    """The sums of the calls that began before a time."""

    until_ns: int
    starts_ns: list[int]  # of each rule's period
    reading: BudgetSnapshot
    good_until: float


class Spending:
    """Reads the budgets' use again and again. The older calls seldom change, so they are added up only now and then."""

    def __init__(self, rules: Sequence[BudgetRule]) -> None:
        self.rules = rules
        self._older: _Older | None = None

    def read(
        self, connection: sa.Connection, without_recorder: str | None = None
    ) -> BudgetSnapshot:
        """Add up the current periods. A process that counts its own calls leaves them out by `without_recorder`."""
        now_ns = time.time_ns()
        starts_ns = [rule.start_ns(now_ns) for rule in self.rules]
        older = self._older
        if older is None or older.starts_ns != starts_ns or time.monotonic() > older.good_until:
            began, until_ns = time.monotonic(), now_ns - _RECENT_NS
            reading = self._add_up(
                connection, [_calls.ts < timestamp(until_ns)], now_ns, without_recorder
            )
            rest = max(_MIN_RECOUNT_SECONDS, _RECOUNT_REST * (time.monotonic() - began))
            older = self._older = _Older(until_ns, starts_ns, reading, time.monotonic() + rest)
        recent = self._add_up(connection, [], now_ns, without_recorder, since_ns=older.until_ns)
        return BudgetSnapshot(
            [*older.reading.parts, *recent.parts],
            older.reading.unpriced_models | recent.unpriced_models,
        )

    def _add_up(
        self,
        connection: sa.Connection,
        conditions: list[sa.ColumnElement[bool]],
        now_ns: int,
        without_recorder: str | None,
        since_ns: int = 0,
    ) -> BudgetSnapshot:
        if without_recorder:
            conditions.append(_calls.recorder.is_distinct_from(without_recorder))
            conditions.append(_calls.proxy_recorder.is_distinct_from(without_recorder))
        used: dict[BudgetKey, Used] = {}
        for rule in self.rules:
            start_ns = rule.start_ns(now_ns)
            query = _sums(connection, rule, now_ns).where(
                _calls.ts >= timestamp(max(start_ns, since_ns)), *conditions
            )
            for value, spent, in_flight, unknown, estimated in connection.execute(query):
                used[rule, start_ns, value] = Used(spent or 0, in_flight or 0, unknown, estimated)
        earliest_ns = max(since_ns, min(rule.start_ns(now_ns) for rule in self.rules))
        models = _UNPRICED_MODELS.where(_calls.ts >= timestamp(earliest_ns), *conditions)
        return BudgetSnapshot(
            [used], frozenset(map(UnpricedModel._make, connection.execute(models)))
        )


_UNPRICED_MODELS = (
    sa.select(_calls.provider, _calls.request_model, _calls.response_model)
    .where(
        _calls.unpriced == 1, _calls.outcome == "completed", _calls.budget_estimate_usd.is_(None)
    )
    .distinct()
)


def _sums(connection: sa.Connection, rule: BudgetRule, now_ns: int) -> Any:
    """Select the user, key, agent or value, and then the fields of `Used`."""
    in_flight = sa.and_(_calls.outcome == RUNNING, _calls.ts > timestamp(now_ns - _IN_FLIGHT_NS))
    cost = sa.func.coalesce(_calls.estimated_cost_usd, _calls.budget_estimate_usd)
    is_spent = sa.and_(cost.is_not(None), sa.case((in_flight, sa.false()), else_=sa.true()))
    sums = (
        sa.func.sum(sa.case((is_spent, cost))),
        sa.func.sum(sa.case((in_flight, cost))),
        sa.func.count(sa.case((sa.and_(_calls.unpriced == 1, sa.not_(is_spent)), 1))),
        sa.func.count(sa.case((sa.and_(_calls.unpriced == 1, is_spent), 1))),
    )
    if rule.per is None:
        return sa.select(sa.null(), *sums).select_from(llm_calls)
    if rule.per == "key":
        return sa.select(_calls.key_id, *sums).group_by(_calls.key_id)
    value = value_of(connection, rule.per)
    if rule.per == "user":
        value = sa.func.coalesce(_calls.user_id, value)
    return (
        sa.select(sa.func.nullif(value, "").label("whose"), *sums)
        .select_from(_WITH_CHAT)
        .group_by("whose")
    )
