"""Adding up what the calls in the store have used of the daily and monthly budgets."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from otel_agent.rules.budget_rules import BudgetKey, BudgetRule, BudgetSnapshot, UnpricedModel, Used
from otel_agent.store.db.rows import RUNNING, timestamp
from otel_agent.store.db.schema import llm_calls, llm_chats
from otel_agent.store.read.filters import value_of

_calls = llm_calls.c
_chats = llm_chats.c
# The empty concatenation keeps the database from using the index by trace, and a trace may be huge.
_CALLS_WITH_CHATS = llm_calls.outerjoin(
    llm_chats,
    sa.and_(_chats.span_id == _calls.chat_span_id, _chats.trace_id.concat("") == _calls.trace_id),
)
_UNPRICED_MODELS = (
    sa.select(_calls.provider, _calls.request_model, _calls.response_model)
    .where(
        _calls.unpriced == 1, _calls.outcome == "completed", _calls.budget_estimate_usd.is_(None)
    )
    .distinct()
)

# A call that has run for longer counts as spent, since its process may be gone.
_MAX_IN_FLIGHT_NS = 120 * 10**9
# Calls that are younger than this are never cached.
_RECENT_NS = 60 * 10**9
# The sums of older calls are cached for this long, or for this many times as long as they took.
_MIN_CACHE_SECONDS = 30
_CACHE_TIME_FACTOR = 50


class _CachedSums(NamedTuple):
    """The sums of the calls that began before `until_ns`."""

    until_ns: int
    period_starts_ns: list[int]  # one for each rule
    sums: BudgetSnapshot
    expires: float  # by `time.monotonic`

    def is_valid(self, period_starts_ns: list[int]) -> bool:
        return self.period_starts_ns == period_starts_ns and time.monotonic() <= self.expires


class Spending:
    """Reads how much of each budget is used, as often as it is asked.

    Older calls seldom change, so their sums are cached, and only the recent calls are read anew.
    """

    def __init__(self, rules: Sequence[BudgetRule]) -> None:
        self.rules = rules
        self._cached: _CachedSums | None = None

    def read(
        self, connection: sa.Connection, without_recorder: str | None = None
    ) -> BudgetSnapshot:
        """Add up the current period of each budget.

        A process that counts its own calls leaves them out with `without_recorder`.
        """
        now_ns = time.time_ns()
        conditions = _not_recorded_by(without_recorder)
        older = self._older_sums(connection, conditions, now_ns)
        recent = self._add_up(connection, conditions, now_ns, since_ns=older.until_ns)
        return BudgetSnapshot(
            parts=[*older.sums.parts, *recent.parts],
            unpriced_models=older.sums.unpriced_models | recent.unpriced_models,
        )

    def _older_sums(
        self, connection: sa.Connection, conditions: list[sa.ColumnElement[bool]], now_ns: int
    ) -> _CachedSums:
        """Return the sums of the older calls, from the cache if that is still valid."""
        period_starts_ns = [rule.start_ns(now_ns) for rule in self.rules]
        cached = self._cached
        if cached is not None and cached.is_valid(period_starts_ns):
            return cached

        began = time.monotonic()
        until_ns = now_ns - _RECENT_NS
        is_older = _calls.ts < timestamp(until_ns)
        sums = self._add_up(connection, [is_older, *conditions], now_ns, since_ns=0)
        ended = time.monotonic()
        lifetime = max(_MIN_CACHE_SECONDS, _CACHE_TIME_FACTOR * (ended - began))
        cached = _CachedSums(until_ns, period_starts_ns, sums, expires=ended + lifetime)
        self._cached = cached
        return cached

    def _add_up(
        self,
        connection: sa.Connection,
        conditions: list[sa.ColumnElement[bool]],
        now_ns: int,
        since_ns: int,
    ) -> BudgetSnapshot:
        """Add up the calls in each rule's period that meet the conditions, from `since_ns` on."""
        used: dict[BudgetKey, Used] = {}
        for rule in self.rules:
            start_ns = rule.start_ns(now_ns)
            is_in_period = _calls.ts >= timestamp(max(start_ns, since_ns))
            query = _select_sums(connection, rule, now_ns).where(is_in_period, *conditions)
            for value, spent, in_flight, unknown, estimated in connection.execute(query):
                used[rule, start_ns, value] = Used(spent or 0, in_flight or 0, unknown, estimated)

        earliest_start_ns = min(rule.start_ns(now_ns) for rule in self.rules)
        is_in_any_period = _calls.ts >= timestamp(max(earliest_start_ns, since_ns))
        models = connection.execute(_UNPRICED_MODELS.where(is_in_any_period, *conditions))
        unpriced_models = frozenset(UnpricedModel(*model) for model in models)
        return BudgetSnapshot(parts=[used], unpriced_models=unpriced_models)


def _not_recorded_by(recorder: str | None) -> list[sa.ColumnElement[bool]]:
    """Return the conditions that leave out a process's calls, as a client and as the proxy."""
    if not recorder:
        return []
    return [
        _calls.recorder.is_distinct_from(recorder),
        _calls.proxy_recorder.is_distinct_from(recorder),
    ]


def _select_sums(connection: sa.Connection, rule: BudgetRule, now_ns: int) -> Any:
    """Select whose budget it is (a user, key, agent or value), and then the fields of `Used`."""
    sums = _sum_columns(now_ns)
    if rule.per is None:
        return sa.select(sa.null(), *sums).select_from(llm_calls)
    if rule.per == "key":
        return sa.select(_calls.key_id, *sums).group_by(_calls.key_id)
    value = value_of(connection, rule.per)
    if rule.per == "user":
        value = sa.func.coalesce(_calls.user_id, value)
    whose = sa.func.nullif(value, "").label("whose")
    return sa.select(whose, *sums).select_from(_CALLS_WITH_CHATS).group_by("whose")


def _sum_columns(now_ns: int) -> list[Any]:
    """Return the SQL for the fields of `Used`, in their order."""
    is_in_flight = sa.and_(
        _calls.outcome == RUNNING, _calls.ts > timestamp(now_ns - _MAX_IN_FLIGHT_NS)
    )
    is_not_in_flight = sa.case((is_in_flight, sa.false()), else_=sa.true())  # true for NULL too
    cost = sa.func.coalesce(_calls.estimated_cost_usd, _calls.budget_estimate_usd)
    is_spent = sa.and_(cost.is_not(None), is_not_in_flight)

    spent_usd = sa.func.sum(sa.case((is_spent, cost)))
    in_flight_usd = sa.func.sum(sa.case((is_in_flight, cost)))
    unknown_calls = sa.func.count(sa.case((sa.and_(_calls.unpriced == 1, sa.not_(is_spent)), 1)))
    estimated_calls = sa.func.count(sa.case((sa.and_(_calls.unpriced == 1, is_spent), 1)))
    return [spent_usd, in_flight_usd, unknown_calls, estimated_calls]
