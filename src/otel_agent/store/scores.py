"""Scores of traces. All are kept, and of those with one name the latest counts."""

import os
import time
from collections.abc import Iterable
from typing import Any

import sqlalchemy as sa
from msgspec import Struct, structs

from otel_agent.store.db.rows import as_text, timestamp
from otel_agent.store.db.schema import joined_traces, llm_chats, scores
from otel_agent.store.db.statements import among, in_batches, insert

_scores, _later = scores.c, scores.alias("later").c
_chats, _others = llm_chats.c, llm_chats.alias("others").c
_MAX_NAMES = 200


def _when(of: Any) -> Any:
    return sa.tuple_(of.ts, sa.func.coalesce(of.ts_extra_us, 0), of.id)


# A row with an error only records what a judge's call cost.
COUNTS = sa.and_(
    _scores.error.is_(None),
    ~sa.exists().where(
        _later.name == _scores.name,
        _later.trace_id == _scores.trace_id,
        _later.error.is_(None),
        sa.func.coalesce(_later.user_id == _scores.user_id, sa.true()),
        _when(_later) > _when(_scores),
    ),
)

# In a trace that serves several users, a score that was given in the chat of one is not about the others.
_of_its_user = sa.exists().where(
    _others.trace_id == _scores.trace_id, _others.user_id == _scores.user_id
)
IS_ABOUT_THE_CHAT = sa.and_(
    _scores.trace_id == _chats.trace_id,
    sa.or_(
        sa.func.coalesce(_scores.user_id == _chats.user_id, sa.true()),
        ~_of_its_user.correlate(scores),
    ),
)


class Score(Struct):
    trace_id: str
    name: str
    value: float | None = None
    label: str | None = None
    comment: str | None = None
    source: str | None = None
    ts: str = ""


class JudgeCall(Struct):
    judge_model: str
    judge_tokens: int | None = None
    judge_cost_usd: float | None = None
    error: str | None = None


def add(connection: sa.Connection, score: Score, call: JudgeCall | None = None) -> Score:
    """Return it as it was stored."""
    now, joined = time.time_ns(), joined_traces.c
    moved = connection.scalar(
        sa.select(joined.into_trace_id).where(joined.trace_id == score.trace_id)
    )
    score = structs.replace(score, ts=timestamp(now), trace_id=moved or score.trace_id)
    row = structs.asdict(score) | (structs.asdict(call) if call else {})
    row = {name: as_text(value) if isinstance(value, str) else value for name, value in row.items()}
    insert(
        connection,
        scores,
        [row | {"span_id": os.urandom(8).hex(), "ts_extra_us": now // 1000 % 1000}],
    )
    return score


def read(
    connection: sa.Connection, trace_ids: Iterable[str | None]
) -> dict[str | None, list[Score]]:
    """Those that count, by trace."""
    query = (
        sa.select(*_scores[Score.__struct_fields__])
        .where(among(_scores.trace_id), COUNTS)
        .order_by(_scores.name)
    )
    found: dict[str | None, list[Score]] = {}
    for row in in_batches(connection, query, trace_ids):
        found.setdefault(row.trace_id, []).append(Score(*row))
    return found


def of_chats(
    connection: sa.Connection, chat_ids: Iterable[int | None]
) -> dict[int | None, list[Score]]:
    """Those that count, by the chat's row id."""
    query = sa.select(_chats.id, *_scores[Score.__struct_fields__]).where(
        among(_chats.id), IS_ABOUT_THE_CHAT, COUNTS
    )
    found: dict[int | None, list[Score]] = {}
    for chat_id, *fields in in_batches(connection, query.order_by(_scores.name), chat_ids):
        found.setdefault(chat_id, []).append(Score(*fields))
    return found


def names(connection: sa.Connection) -> list[str]:
    return list(
        connection.scalars(
            sa.select(_scores.name).distinct().order_by(_scores.name).limit(_MAX_NAMES)
        )
    )
