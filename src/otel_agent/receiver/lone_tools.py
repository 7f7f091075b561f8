"""Finding the call that asked for a tool whose span came in a trace of its own.

That happens when no span is around an agent's loop. The tool call's id then ties the two together.
"""

from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa

from otel_agent.protocols import lenient_json
from otel_agent.receiver.call_links import named_or_none
from otel_agent.store.db.rows import Rows, epoch_ms, timestamp
from otel_agent.store.db.schema import llm_calls, tool_calls
from otel_agent.store.db.statements import among, in_batches, in_range

_calls = llm_calls.c
_tools = tool_calls.c
_MAX_DELAY_MS = 3_600_000  # from the start of a call to that of its tool
_MAX_COMPARED = 2000  # of the latest calls before a tool

# The condition on the scope is written as in its index.
_LONE_TOOLS = sa.select(*_tools["trace_id", "tool_call_id", "tool_name", "session_id", "ts"]).where(
    sa.text("tool_calls.scope > ''"),
    _tools.tool_call_id.is_not(None),
    ~sa.exists().where(_calls.trace_id == _tools.trace_id),
)


def with_their_calls(connection: sa.Connection, rows: Rows) -> Iterator[tuple[Any, Any]]:
    """Yield each such tool that a stored batch has or asks for, with its call."""
    for tool in _lone_tools(connection, rows):
        asker = _asker_of(connection, rows, tool)
        if asker:
            yield tool, asker


def _lone_tools(connection: sa.Connection, rows: Rows) -> set[Any]:
    traces = {tool["trace_id"] for tool in rows.tools.values() if tool["tool_call_id"]}
    traces -= {call["trace_id"] for call in rows.calls.values()}
    asked_ids = [
        request.get("id")
        for call in rows.calls.values()
        if call["scope"]
        for request in _requests_in(call["tool_requests_json"])
    ]
    in_batch = in_batches(connection, _LONE_TOOLS.where(among(_tools.trace_id)), traces)
    came_earlier = _LONE_TOOLS.where(
        among(_tools.tool_call_id), _tools.direct_parent_span_id.is_(None)
    )
    return {*in_batch, *in_batches(connection, came_earlier, filter(lenient_json.name, asked_ids))}


def _asker_of(connection: sa.Connection, rows: Rows, tool: Any) -> Any:
    """Return the latest call before a tool that asked for it, in the same session if it has one."""
    earliest = timestamp(max(0, epoch_ms(tool.ts) - _MAX_DELAY_MS) * 10**6)
    latest = timestamp((epoch_ms(tool.ts) + 1) * 10**6)
    recent = (
        sa.select(*_calls["trace_id", "session_id", "tool_requests_json", "scope"])
        .where(in_range(_calls.ts, earliest, latest))
        .order_by(_calls.ts.desc())
        .limit(_MAX_COMPARED)
        .subquery()
    )
    quoted_id = lenient_json.encode(tool.tool_call_id)
    query = sa.select(recent).where(
        recent.c.tool_requests_json.contains(quoted_id, autoescape=True)
    )
    session = named_or_none(rows, tool.session_id)
    wanted = {"id": tool.tool_call_id, "name": tool.tool_name}
    for call in connection.execute(query):
        is_same_session = session is None or named_or_none(rows, call.session_id) in (None, session)
        if call.scope and is_same_session and wanted in _requests_in(call.tool_requests_json):
            return call
    return None


def _requests_in(tool_requests_json: str | None) -> list[lenient_json.Object]:
    return lenient_json.objects(lenient_json.decode(tool_requests_json or "[]"))
