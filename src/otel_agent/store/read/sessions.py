"""Finding sessions, and reading their rows."""

import time
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import sqlalchemy as sa

from otel_agent.base.pseudonyms import spellings
from otel_agent.store.db import liveness
from otel_agent.store.db.rows import epoch_ms, timestamp, whole
from otel_agent.store.db.schema import llm_calls, llm_chats, spans, tool_calls
from otel_agent.store.db.statements import among, in_batches
from otel_agent.store.read import records
from otel_agent.store.read.filters import ALWAYS, Period, in_session, starts_with, status_now
from otel_agent.store.read.records import (
    NO_SESSION,
    CallRecord,
    ChatRecord,
    R,
    Records,
    SpanRecord,
    ToolRecord,
)

_chats = llm_chats.c
_TABLES: dict[Any, sa.Table] = {
    ChatRecord: llm_chats,
    CallRecord: llm_calls,
    ToolRecord: tool_calls,
    SpanRecord: spans,
}
_MAX_MATCHES, _NEAR = 6, 10_000
_MAX_COMMIT_SECONDS = 120

# RA-H's rows do not say how many calls their cost leaves out.
UNPRICED = sa.func.coalesce(
    _chats.unpriced_calls, sa.case((_chats.estimated_cost_usd.is_(None), 1), else_=0)
)


def latest(connection: sa.Connection) -> str | None:
    newest = connection.execute(
        sa.select(_chats.session_id).order_by(_chats.ts.desc(), _chats.id.desc()).limit(1)
    )
    return next((session or NO_SESSION for session in newest.scalars()), None)


def matching(connection: sa.Connection, given: str) -> list[str]:
    """The session of this name, else a few whose names start so, else those with a trace whose id does."""
    for name in spellings(given):
        if connection.scalar(sa.select(sa.exists().where(in_session(llm_chats, name)))):
            return [name]
    for column in (_chats.session_id, _chats.trace_id):
        query = (
            sa.select(_chats.session_id)
            .where(starts_with(column, given))
            .distinct()
            .limit(_MAX_MATCHES)
        )
        if found := [session or NO_SESSION for session in connection.scalars(query)]:
            return found
    return (
        matching(connection, NO_SESSION)
        if NO_SESSION.startswith(given) and given != NO_SESSION
        else []
    )


def first_chat(connection: sa.Connection, trace_id: str) -> int | None:
    query = sa.select(_chats.id).where(_chats.trace_id == trace_id)
    query = query.order_by(_chats.parent_chat_id.is_not(None), _chats.ts, _chats.id).limit(1)
    return next(iter(connection.scalars(query)), None)


def first_chats(connection: sa.Connection, prefix: str) -> list[int]:
    """Of a few traces whose id starts so."""
    query = (
        sa.select(_chats.trace_id)
        .where(starts_with(_chats.trace_id, prefix))
        .distinct()
        .limit(_MAX_MATCHES)
    )
    return [first_chat(connection, trace_id) or 0 for trace_id in connection.scalars(query).all()]


def alike(connection: sa.Connection, chat: ChatRecord, limit: int) -> list[int]:
    """Other chats of its agent from around its time: first those with the same request, and then the nearest."""
    near = (_chats.id != chat.id, _chats.id.between((chat.id or 0) - _NEAR, (chat.id or 0) + _NEAR))
    query = sa.select(_chats.id).where(
        *near, _chats.helper_name.is_not_distinct_from(chat.helper_name)
    )
    is_same = sa.case((_chats.user_message == (chat.user_message or ""), 0), else_=1)
    return list(
        connection.scalars(query.order_by(is_same, sa.func.abs(_chats.id - chat.id)).limit(limit))
    )


def with_call(connection: sa.Connection, given: str) -> list[str]:
    """The sessions with a call whose span id starts so."""
    query = (
        sa.select(llm_calls.c.session_id).where(starts_with(llm_calls.c.span_id, given)).distinct()
    )
    return list(connection.scalars(query.limit(_MAX_MATCHES)))


def names(
    connection: sa.Connection, limit: int | None = None, period: Period = ALWAYS
) -> list[str]:
    """Those with a chat in the period. The one whose last such chat started latest comes first."""
    query = (
        sa.select(_chats.session_id)
        .group_by(_chats.session_id)
        .order_by(sa.func.max(_chats.ts).desc())
    )
    found = connection.scalars(query.where(*period.chats(connection)).limit(limit))
    return list(dict.fromkeys(session or NO_SESSION for session in found))


def cost(connection: sa.Connection, session_id: str) -> tuple[float | None, int]:
    """As far as it is known, and the number of calls that it leaves out."""
    query = sa.select(sa.func.sum(_chats.estimated_cost_usd), sa.func.sum(UNPRICED)).where(
        in_session(llm_chats, session_id)
    )
    usd, unpriced = connection.execute(query).one()
    return usd and round(usd, 12), unpriced or 0


def chats_of_traces(
    connection: sa.Connection, trace_ids: Iterable[str | None], period: Period
) -> list[int]:
    query = sa.select(_chats.id).where(among(_chats.trace_id), *period.chats(connection))
    return [row.id for row in in_batches(connection, query, trace_ids)]


class Marks(NamedTuple):
    """How far the store had come."""

    last_ids: list[int]
    unfinished: set[str | None]  # sessions or traces with rows that will be written again
    gaps: list[
        dict[int, float]
    ]  # lower ids that a writer on a server may still commit, and when we saw that


def changed_since(
    connection: sa.Connection,
    marks: Marks | None,
    by: Literal["session_id", "trace_id"] = "session_id",
) -> tuple[list[str] | None, Marks]:
    """The sessions or traces that may have changed, and the marks for the next time."""
    tables, clock = _TABLES.values(), time.monotonic()
    running = sa.select(_chats[by]).where(
        _chats.process.is_not(None), status_now(connection) == "running"
    )
    # A stream may be read after its chat has ended.
    lately = timestamp(time.time_ns() - liveness.SILENCE_MS * 10**6)
    streaming = sa.select(llm_calls.c[by]).where(liveness.CALL_IS_RUNNING, llm_calls.c.ts > lately)
    last_ids = [connection.scalar(sa.func.max(t.c.id)) or 0 for t in tables]
    now = Marks(
        last_ids,
        {*connection.scalars(running), *connection.scalars(streaming)},
        [{} for _ in tables],
    )
    if marks is None:
        return None, now
    changed = set(marks.unfinished)
    for table, last, top, earlier, gaps in zip(
        tables, marks.last_ids, last_ids, marks.gaps, now.gaps, strict=True
    ):
        query = sa.select(table.c.id, table.c[by])
        new = [
            *connection.execute(query.where(table.c.id > last)),
            *in_batches(connection, query.where(among(table.c.id)), earlier),
        ]
        changed.update(row[1] for row in new)
        for row_id in {*earlier, *range(last + 1, top)} - {row.id for row in new}:
            if (since := earlier.get(row_id, clock)) > clock - _MAX_COMMIT_SECONDS:
                gaps[row_id] = since
    return sorted({name or NO_SESSION for name in changed}), now


def matching_requests(connection: sa.Connection, period: Period) -> list[tuple[int, str | None]]:
    """The row id and the trace of each request that has a chat in the period, the oldest first."""
    query = sa.select(_chats.id, _chats.trace_id, _chats.parent_chat_id).where(
        *period.chats(connection)
    )
    rows, found = connection.execute(query.order_by(_chats.ts, _chats.id)).all(), {}
    parents = sa.select(_chats.id, _chats.trace_id, _chats.parent_chat_id).where(among(_chats.id))
    known = {row.id: row for row in rows}
    wanted = {row.parent_chat_id for row in rows} - known.keys()
    while above := list(in_batches(connection, parents, wanted)):
        known |= {row.id: row for row in above}
        wanted = {row.parent_chat_id for row in above} - known.keys()
    for row in rows:
        line = [row]
        while (parent := known.get(line[-1].parent_chat_id)) and parent not in line:
            line.append(parent)
        found[line[-1].id] = line[-1].trace_id
    return list(found.items())


def lasting_into(connection: sa.Connection, period: Period) -> list[int]:
    """The chats that began in the day before it, and had not ended at its start."""
    if not period.since:
        return []
    start_ms = epoch_ms(period.since)
    day_before = Period(
        timestamp(max(0, start_ms - 86_400_000) * 10**6), period.since, where=period.where
    )
    query = sa.select(_chats.id, _chats.ts, _chats.latency_ms, status_now(connection) == "running")
    rows = connection.execute(query.where(*day_before.chats(connection)))
    return [
        row_id
        for row_id, ts, ms, runs in rows
        if runs or epoch_ms(ts) + (whole(ms) or 0) >= start_ms
    ]


def with_an_answer(connection: sa.Connection, trace_ids: Iterable[str | None]) -> set[str]:
    answered = (
        _chats.assistant_message != "",
        _chats.parent_chat_id.is_(None),
        _chats.process.is_(None),
    )
    query = sa.select(_chats.trace_id).where(among(_chats.trace_id), *answered)
    return {row.trace_id for row in in_batches(connection, query, trace_ids)}


def read_session(connection: sa.Connection, session_id: str) -> Records:
    return _read_all(connection, *(in_session(table, session_id) for table in _TABLES.values()))


def read_run(connection: sa.Connection, run_id: str) -> Records:
    """What one `otel-agent run` recorded."""
    return _read_chats(connection, _chats.run_id == run_id)


def last_run(
    connection: sa.Connection, session_id: str, span_ids: set[str | None]
) -> tuple[str | None, set[str]]:
    """The latest `otel-agent run` that made one of these chats, and all its chats in the session."""
    query = (
        sa.select(_chats.span_id, _chats.run_id)
        .where(in_session(llm_chats, session_id))
        .order_by(_chats.ts)
    )
    runs = dict(connection.execute(query).tuples().all())
    last = next((run_id for span_id, run_id in reversed(runs.items()) if span_id in span_ids), None)
    return last, {span_id for span_id, run_id in runs.items() if run_id == last}


def read_with_steps(connection: sa.Connection, chat_ids: list[int]) -> Records:
    return _read_chats(
        connection, _chats.id.in_(sa.bindparam("chats", chat_ids, literal_execute=True))
    )


def with_their_traces(connection: sa.Connection, chat_ids: list[int]) -> list[int]:
    """These chats, and the others of their traces."""
    traces = sa.select(_chats.trace_id).where(_chats.id.in_(chat_ids))
    return list(
        {*chat_ids, *connection.scalars(sa.select(_chats.id).where(_chats.trace_id.in_(traces)))}
    )


def before(connection: sa.Connection, session_id: str, ts: str, limit: int) -> list[int]:
    query = sa.select(_chats.id).where(in_session(llm_chats, session_id), _chats.ts < ts)
    return list(connection.scalars(query.order_by(_chats.ts.desc()).limit(limit)))


def cost_and_time(connection: sa.Connection, period: Period) -> tuple[float, int]:
    """Of its chats, as far as they are known. They are only for ranking, so a sub-agent's time counts twice."""
    sums = sa.select(sa.func.sum(_chats.estimated_cost_usd), sa.func.sum(_chats.latency_ms))
    usd, ms = connection.execute(sums.where(*period.chats(connection))).one()
    return usd or 0.0, int(ms or 0)


def read_trace(connection: sa.Connection, trace_id: str) -> Records:
    return _read_chats(connection, _chats.trace_id == trace_id)


def read_everything(connection: sa.Connection) -> Records:
    return _read_all(connection, *[sa.true()] * len(_TABLES))


def statuses(connection: sa.Connection, trace_id: str) -> dict[int, str]:
    """Of its chats, by row id, in order of start."""
    query = sa.select(_chats.id, status_now(connection)).where(_chats.trace_id == trace_id)
    return dict(
        connection.execute(query.order_by(_chats.ts, _chats.ts_extra_us, _chats.id)).tuples().all()
    )


class Extent(NamedTuple):
    """How much a session holds. It differs whenever the session has changed."""

    chats: int
    spans: int
    running: int
    revisions: int
    first_ts: str


def extent(connection: sa.Connection, session_id: str, most_chats: int) -> Extent:
    """Counting stops at `most_chats`."""
    size = (
        1
        + sa.func.coalesce(_chats.llm_calls_count, 0)
        + sa.func.coalesce(_chats.tool_calls_count, 0)
    )
    each = sa.select(size.label("size"), _chats.process, _chats.revision, _chats.ts)
    some = each.where(in_session(llm_chats, session_id)).limit(most_chats).subquery().c
    sums = (
        sa.func.count(),
        sa.func.sum(some.size),
        sa.func.count(some.process),
        sa.func.sum(some.revision),
    )
    return Extent._make(
        value or 0 for value in connection.execute(sa.select(*sums, sa.func.min(some.ts))).one()
    )


def read_request(connection: sa.Connection, chat_id: int) -> Records:
    """The request that a chat belongs to, with all its sub-agents."""
    trace = sa.select(_chats.trace_id).where(_chats.id == chat_id).scalar_subquery()
    near = sa.select(_chats.id, _chats.parent_chat_id, _chats.llm_calls_count)
    rows = connection.execute(
        near.where(sa.or_(_chats.id == chat_id, _chats.trace_id == trace))
    ).all()
    parents = {row.id: row.parent_chat_id for row in rows}

    def root(row_id: int) -> int:
        line = [row_id]
        while parents[line[-1]] in parents and parents[line[-1]] not in line:
            line.append(parents[line[-1]])
        return line[-1]

    # RA-H's tool calls are shared out among all the chats of their trace.
    family = [
        row.id for row in rows if row.llm_calls_count is None or root(row.id) == root(chat_id)
    ]
    found = read_with_steps(connection, family)
    if any(chat.llm_calls_count is None for chat in found.chats):
        found.tools = _read(connection, ToolRecord, tool_calls.c.trace_id == trace) or found.tools
    return found


def spans_outside_chats(connection: sa.Connection, trace_id: str | None) -> list[SpanRecord]:
    condition = sa.and_(spans.c.trace_id == (trace_id or ""), spans.c.chat_span_id.is_(None))
    return _read(connection, SpanRecord, condition)


def events_named(connection: sa.Connection, name: str, since: str) -> list[SpanRecord]:
    condition = sa.and_(spans.c.kind == "event", spans.c.name == name, spans.c.ts >= since)
    return _read(connection, SpanRecord, condition)


def has_calls(connection: sa.Connection, session_id: str | None) -> bool:
    return bool(
        connection.scalar(sa.select(sa.exists().where(llm_calls.c.session_id == session_id)))
    )


def read_chats(connection: sa.Connection, ids: list[int]) -> list[ChatRecord]:
    """In the order of `ids`."""
    found = {chat.id: chat for chat in _read(connection, ChatRecord, _chats.id.in_(ids))}
    return [found[row_id] for row_id in ids if row_id in found]


def _read_chats(connection: sa.Connection, condition: sa.ColumnElement[bool]) -> Records:
    span_ids = sa.select(_chats.span_id).where(condition)
    traces = sa.select(_chats.trace_id).where(condition)
    members = (llm_calls.c.chat_span_id.in_(span_ids), tool_calls.c.parent_span_id.in_(span_ids))
    return _read_all(connection, condition, *members, spans.c.trace_id.in_(traces))


def _read_all(connection: sa.Connection, *conditions: sa.ColumnElement[bool]) -> Records:
    """There is a condition for each of the tables."""
    return Records(
        *(
            _read(connection, kind, condition)
            for kind, condition in zip(_TABLES, conditions, strict=True)
        )
    )


def _read(connection: sa.Connection, kind: type[R], condition: sa.ColumnElement[bool]) -> list[R]:
    table = _TABLES[kind]
    columns = (
        status_now(connection) if name == "status" else table.c[name]
        for name in kind.__struct_fields__
    )
    return records.from_values(
        kind, connection.execute(sa.select(*columns).where(condition).order_by(table.c.id))
    )
