"""Adding and reading the scores of traces.

All are kept, and the latest of each name counts. A reviewer's thumb counts beside the others.
"""

import os
import time
from collections.abc import Iterable
from typing import Any

import sqlalchemy as sa
from msgspec import Struct, structs

from otel_agent.store.db.rows import as_text, timestamp
from otel_agent.store.db.schema import joined_traces, llm_chats, scores
from otel_agent.store.db.statements import among, in_batches, insert

_scores = scores.c
_later = scores.alias("later").c
_chats = llm_chats.c
_other_chats = llm_chats.alias("others").c
_MAX_NAMES = 200

FROM_A_PAGE = "page"  # the source of a reviewer's thumb


def _order_given(columns: Any) -> Any:
    """Return what orders scores by when they were given."""
    return sa.tuple_(columns.ts, sa.func.coalesce(columns.ts_extra_us, 0), columns.id)


def _is_same_or_unknown(one_id: Any, other_id: Any) -> Any:
    """Return the condition that two ids are the same, or that either is NULL."""
    return sa.func.coalesce(one_id == other_id, sa.true())


def _is_a_reviewers(columns: Any) -> Any:
    return sa.case((columns.source == FROM_A_PAGE, 1), else_=0)


_IS_REPLACED = sa.exists().where(
    _later.name == _scores.name,
    _later.trace_id == _scores.trace_id,
    _later.error.is_(None),
    _is_a_reviewers(_later) == _is_a_reviewers(_scores),
    _is_same_or_unknown(_later.user_id, _scores.user_id),
    _is_same_or_unknown(_later.chat_span_id, _scores.chat_span_id),
    _order_given(_later) > _order_given(_scores),
)
# The condition that a score counts. A row with an error only records what a judge's call cost.
IS_CURRENT = sa.and_(_scores.error.is_(None), ~_IS_REPLACED)

_USER_HAS_A_CHAT = sa.exists().where(
    _other_chats.trace_id == _scores.trace_id, _other_chats.user_id == _scores.user_id
)
# The condition that joins scores to chats. In a trace that serves several users, a score that was
# given in the chat of one is not about the chats of the others. A score that names a request is
# only about that one and its sub-agents.
IS_ABOUT_THE_CHAT = sa.and_(
    _scores.trace_id == _chats.trace_id,
    sa.or_(
        _is_same_or_unknown(_scores.user_id, _chats.user_id),
        ~_USER_HAS_A_CHAT.correlate(scores),
    ),
    sa.or_(
        _is_same_or_unknown(_scores.chat_span_id, _chats.span_id),
        _scores.chat_span_id == _chats.parent_chat_span_id,
    ),
)


class Score(Struct):
    """A rating of a trace, as a number or a label."""

    trace_id: str
    name: str
    value: float | None = None
    label: str | None = None
    comment: str | None = None
    source: str | None = None
    ts: str = ""
    chat_span_id: str | None = None  # of the request that it rates, if its trace has several


class JudgeCall(Struct):
    """The call in which a model gave a score, or failed to."""

    judge_model: str
    judge_tokens: int | None = None
    judge_cost_usd: float | None = None
    error: str | None = None


_SCORE_COLUMNS = [_scores[name] for name in Score.__struct_fields__]


def add(connection: sa.Connection, score: Score, call: JudgeCall | None = None) -> Score:
    """Store a score, and return it with the time and the trace that it was stored under."""
    now_ns = time.time_ns()
    trace_id = _current_trace_id(connection, score.trace_id)
    score = structs.replace(score, ts=timestamp(now_ns), trace_id=trace_id)

    row = structs.asdict(score)
    if call:
        row |= structs.asdict(call)
    for name, value in row.items():
        if isinstance(value, str):
            row[name] = as_text(value)
    row["span_id"] = os.urandom(8).hex()
    row["ts_extra_us"] = now_ns // 1000 % 1000
    insert(connection, scores, [row])
    return score


def withdraw_thumbs(connection: sa.Connection, trace_id: str, chat_span_id: str | None) -> None:
    """Delete the thumbs that reviewers gave a trace, or one of its requests."""
    conditions = [_scores.trace_id == trace_id, _scores.source == FROM_A_PAGE]
    if chat_span_id:
        conditions.append(_is_same_or_unknown(_scores.chat_span_id, chat_span_id))
    connection.execute(scores.delete().where(*conditions))


def _current_trace_id(connection: sa.Connection, trace_id: str) -> str:
    """Return the id of the trace that this one was moved into, or else its own."""
    query = sa.select(joined_traces.c.into_trace_id).where(joined_traces.c.trace_id == trace_id)
    return connection.scalar(query) or trace_id


def read(
    connection: sa.Connection, trace_ids: Iterable[str | None]
) -> dict[str | None, list[Score]]:
    """Return the scores that count for these traces, by trace id."""
    query = (
        sa.select(*_SCORE_COLUMNS).where(among(_scores.trace_id), IS_CURRENT).order_by(_scores.name)
    )
    by_trace: dict[str | None, list[Score]] = {}
    for row in in_batches(connection, query, trace_ids):
        by_trace.setdefault(row.trace_id, []).append(Score(*row))
    return by_trace


def of_chats(
    connection: sa.Connection, chat_ids: Iterable[int | None]
) -> dict[int | None, list[Score]]:
    """Return the scores that count for these chats, by the chat's row id."""
    query = (
        sa.select(_chats.id, *_SCORE_COLUMNS)
        .where(among(_chats.id), IS_ABOUT_THE_CHAT, IS_CURRENT)
        .order_by(_scores.name, _scores.id)
    )
    by_chat: dict[int | None, list[Score]] = {}
    for chat_id, *fields in in_batches(connection, query, chat_ids):
        by_chat.setdefault(chat_id, []).append(Score(*fields))
    return by_chat


def traces_without_a_verdict(connection: sa.Connection, name: str) -> set[str]:
    """Return the traces to which a judge has failed to give this score."""
    query = sa.select(_scores.trace_id).where(_scores.name == name, _scores.error.is_not(None))
    return set(connection.scalars(query))


def names(connection: sa.Connection) -> list[str]:
    """Return the names that scores have, in alphabetical order."""
    query = sa.select(_scores.name).distinct().order_by(_scores.name).limit(_MAX_NAMES)
    return list(connection.scalars(query))
