"""Reading RA-H's rows as if we had written them.

RA-H writes chats and tool calls into the same tables. Its rows have no session, no status and no
calls, and their ids may repeat or be missing. Queries take these expressions in place of the plain
columns, so that no other code has to know.
"""

import bisect
from collections import defaultdict
from collections.abc import Collection

import sqlalchemy as sa

from otel_agent.store.db.schema import llm_chats
from otel_agent.store.read.records import ChatRecord, Records, ToolRecord

NO_SESSION = "no-session"  # the name of the session that holds all rows without one

_chats = llm_chats.c
_HAS_FAILED = sa.or_(_chats.success == 0, sa.and_(_chats.success.is_(None), _chats.error != ""))

IS_ITS_CHAT = _chats.llm_calls_count.is_(None)
CHAT_STATUS = sa.case(
    (_chats.status.is_not(None), _chats.status),
    (_HAS_FAILED, "error"),
    (_chats.success.is_(None), "unknown"),
    else_="ok",
)
# A chat without a cost has at least one call of unknown cost.
UNPRICED_CALLS = sa.func.coalesce(
    _chats.unpriced_calls, sa.case((_chats.estimated_cost_usd.is_(None), 1), else_=0)
)


def session_of(table: sa.Table) -> sa.ColumnElement[str]:
    """Return the name of a row's session. To filter by it, use `in_sessions`."""
    return sa.func.coalesce(table.c.session_id, NO_SESSION)


def in_sessions(table: sa.Table, names: Collection[str]) -> sa.ColumnElement[bool]:
    """Return the condition that a row is in one of these sessions."""
    is_named = table.c.session_id.in_(list(names))
    if NO_SESSION in names:
        return sa.or_(is_named, table.c.session_id.is_(None))
    return is_named


def with_their_traces(
    table: sa.Table, rows: sa.ColumnElement[bool], chats: sa.ColumnElement[bool]
) -> sa.ColumnElement[bool]:
    """Widen the condition `rows` to the whole traces of RA-H's among these chats.

    Only all the chats and tool calls of such a trace together show which belongs to which.
    """
    traces = sa.select(_chats.trace_id).where(chats, IS_ITS_CHAT)
    return sa.or_(rows, table.c.trace_id.in_(traces.correlate(None)))


def assign_tool_calls(records: Records) -> None:
    """Give each of RA-H's tool calls its chat, and each of its chats its number of tool calls."""
    by_trace: dict[str | None, list[ChatRecord]] = defaultdict(list)
    by_span: dict[tuple[str | None, str | None], list[ChatRecord]] = defaultdict(list)
    for chat in records.chats:
        if not chat.has_calls:
            by_trace[chat.trace_id].append(chat)
            by_span[chat.trace_id, chat.span_id].append(chat)
    if not by_trace:
        return

    counts: dict[ChatRecord, int] = defaultdict(int)
    for tool in records.tools:
        candidates = by_span.get((tool.trace_id, tool.parent_span_id))
        if not candidates and tool not in records.chat_of and tool.trace_id:
            candidates = by_trace.get(tool.trace_id)
        if candidates:
            owner = records.chat_of[tool] = _last_to_start_before(candidates, tool)
            counts[owner] += 1

    for chats in by_trace.values():
        for chat in chats:
            chat.tool_calls_count = max(counts[chat], chat.tool_calls_count or 0)


def _last_to_start_before(chats: list[ChatRecord], tool: ToolRecord) -> ChatRecord:
    """Return the last chat that started before a tool call, or else the first one."""
    started_before = bisect.bisect(chats, tool.start_us, key=lambda chat: chat.start_us)
    return chats[max(0, started_before - 1)]
