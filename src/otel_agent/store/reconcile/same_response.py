"""Finding the calls that two libraries have both recorded, perhaps in different traces."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import sqlalchemy as sa

from otel_agent.store.db.rows import Key, Origin, Row, epoch_ms, timestamp
from otel_agent.store.db.schema import llm_calls
from otel_agent.store.db.statements import execute_for_values, in_range

_calls = llm_calls.c
_CLOCK_SLACK_MS = 2
_LOG_SLACK_MS = 1000  # by which a log record may be made after its call
_SAME_IN_BOTH = ("response_id", "input_tokens", "output_tokens")
_COLUMNS = ("trace_id", "span_id", "scope", "ts", "latency_ms", "request_model", *_SAME_IN_BOTH)


class Duplicate(NamedTuple):
    repeat: Key
    kept: Key


def find(connection: sa.Connection, new_calls: list[Row]) -> list[Duplicate]:
    """Return the duplicates among the stored calls of which one copy is new."""
    by_scope = defaultdict(list)
    for call in new_calls:
        if call["response_id"]:
            by_scope[call["scope"]].append(call)
    duplicates: list[Duplicate] = []
    for scope, calls in by_scope.items():
        duplicates += _with_the_same_response(connection, scope, calls)
    return duplicates + _around_a_call_without_usage(connection, new_calls)


def _with_the_same_response(
    connection: sa.Connection, scope: str | None, calls: list[Row]
) -> Iterator[Duplicate]:
    by_response = defaultdict(list)
    for call in calls:
        by_response[_response_of(call)].append(call)
    response_ids = [call["response_id"] for call in calls]
    for query in _possible_copies(scope, any(map(_is_a_fetch, calls))):
        for values in execute_for_values(connection, query, _calls.response_id, response_ids):
            stored = dict(zip(_COLUMNS, values, strict=True))
            for call in by_response.get(_response_of(stored), ()):
                duplicate = _compare(call, stored)
                if duplicate:
                    yield duplicate


@functools.lru_cache(maxsize=64)
def _possible_copies(scope: str | None, has_fetches: bool) -> list[Any]:
    """Return the queries for the calls that may repeat those of one library."""
    query = sa.select(*_calls[_COLUMNS])
    if not scope:
        return [query.where(_calls.scope > "")]
    own = query.where(_calls.scope == scope)
    if not has_fetches:
        own = own.where(_calls.request_model.is_(None))
    # The other libraries are two ranges, since `!=` would use no index.
    return [query.where(_calls.scope > scope), query.where(_calls.scope < scope), own]


def _response_of(call: Row) -> tuple[Any, ...]:
    return tuple(call.get(name) for name in _SAME_IN_BOTH)


def _key(call: Row) -> Key:
    return call["trace_id"], call["span_id"]


def _is_a_fetch(call: Row) -> bool:
    """Whether a call only fetched an earlier response. Such a call names no model."""
    return call["request_model"] is None and str(call["response_id"]).startswith("resp_")


def _compare(one: Row, other: Row) -> Duplicate | None:
    """Say which of two calls with the same response counts, or None if both do."""
    if one["scope"] == other["scope"]:
        return _fetch_of_the_other(one, other)
    outer, inner = sorted((one, other), key=_longest_first)
    if not _lies_within(inner, outer):
        return None
    if Origin.of(inner["scope"]) is Origin.LIBRARY:
        # The outer one is a framework's, and has its place among the tools.
        return Duplicate(repeat=_key(inner), kept=_key(outer))
    return Duplicate(repeat=_key(outer), kept=_key(inner))


def _fetch_of_the_other(one: Row, other: Row) -> Duplicate | None:
    first, second = sorted(
        (one, other), key=lambda call: (_is_a_fetch(call), call["ts"], call["span_id"])
    )
    if _is_a_fetch(second) and first["span_id"] != second["span_id"]:
        return Duplicate(repeat=_key(second), kept=_key(first))
    return None


def _longest_first(call: Row) -> tuple[Any, ...]:
    return call["latency_ms"] is None, -(call["latency_ms"] or 0), call["scope"]


def _lies_within(inner: Row, outer: Row) -> bool:
    slack_ms = _CLOCK_SLACK_MS
    if outer["latency_ms"] is None:
        slack_ms = 0
    elif inner["latency_ms"] is None:
        slack_ms = _LOG_SLACK_MS
    lead_ms = epoch_ms(inner["ts"]) - epoch_ms(outer["ts"])
    spare_ms = (outer["latency_ms"] or 0) - (inner["latency_ms"] or 0)
    return -_CLOCK_SLACK_MS <= lead_ms <= spare_ms + slack_ms


def _around_a_call_without_usage(connection: sa.Connection, calls: list[Row]) -> list[Duplicate]:
    """Match each framework's span that has lost its usage with the longest call within its time."""
    kept_for: dict[Key, Key] = {}
    for outer in calls:
        has_lost_its_usage = outer.get("cut") and outer.get("output_tokens") is None
        if has_lost_its_usage and Origin.of(outer["scope"]) is Origin.LIBRARY:
            for inner in _calls_within(connection, outer):
                if inner not in kept_for:
                    kept_for[inner] = _key(outer)
                    break
    return [Duplicate(repeat, kept) for repeat, kept in kept_for.items()]


def _calls_within(connection: sa.Connection, outer: Row) -> list[Key]:
    """Return other libraries' calls to the same model within a call's time, the longest first."""
    end_ms = epoch_ms(outer["ts"]) + (outer["latency_ms"] or 0) + _CLOCK_SLACK_MS
    query = sa.select(_calls.trace_id, _calls.span_id, _calls.ts, _calls.latency_ms).where(
        _calls.session_id == outer["session_id"],
        _calls.response_model == outer["response_model"],
        in_range(_calls.ts, outer["ts"], timestamp(end_ms * 10**6)),
        _calls.scope.not_in(("", outer["scope"])),
    )
    return [
        (call.trace_id, call.span_id)
        for call in connection.execute(query.order_by(_calls.latency_ms.desc()))
        if epoch_ms(call.ts) + (call.latency_ms or 0) <= end_ms
    ]
