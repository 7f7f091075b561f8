"""What the calls of other sessions show about a prompt or a list of tools.

No index leads from either to its calls, so these look only at the rows around a given call.
"""

import sqlalchemy as sa

from otel_agent.store.db.rows import timestamp
from otel_agent.store.db.schema import llm_calls
from otel_agent.store.read.records import CallRecord

_calls = llm_calls.c
_BLOCK_ROWS = 1000  # the calls of one block share what is read for them
_BLOCKS_READ = 5


def with_the_same_tools(connection: sa.Connection, call: CallRecord) -> list[CallRecord]:
    """Return the answered calls that offered this call's tools, among the 5,000 up to about it.

    Each has only its id, its chat and its tool requests.
    """
    last_id = ((call.id or 0) // _BLOCK_ROWS + 1) * _BLOCK_ROWS
    key = ("calls with the same tools", call.tools_id, last_id)
    if key not in connection.info:
        query = sa.select(_calls.id, _calls.chat_span_id, _calls.tool_requests_json).where(
            _calls.id.between(last_id - _BLOCKS_READ * _BLOCK_ROWS, last_id),
            _calls.tools_id == call.tools_id,
            _calls.output_tokens > 0,
        )
        connection.info[key] = [CallRecord(**row) for row in connection.execute(query).mappings()]
    calls: list[CallRecord] = connection.info[key]
    return calls


_SAME_START = (
    sa.select(_calls.id)
    .where(
        _calls.id.between(sa.bindparam("first_id"), sa.bindparam("last_id")),
        _calls.ts >= sa.bindparam("since"),
        _calls.ts < sa.bindparam("until"),
        _calls.session_id != sa.bindparam("session"),
        _calls.request_model == sa.bindparam("model"),
        sa.func.coalesce(_calls.system_id, "") == sa.bindparam("system"),
        sa.func.coalesce(_calls.tools_id, "") == sa.bindparam("tools"),
        _calls.output_tokens > 0,
    )
    .order_by(_calls.id.desc())
    .limit(1)
)


def sent_the_same_start(connection: sa.Connection, call: CallRecord, within_us: int) -> bool:
    """Whether another session sent this call's system prompt and tools shortly before it."""
    parameters = {
        "first_id": (call.id or 0) - _BLOCK_ROWS,
        "last_id": call.id or 0,
        "since": timestamp(1000 * max(0, call.start_us - within_us)),
        "until": timestamp(1000 * call.start_us),
        "session": call.session_id,
        "model": call.request_model,
        "system": call.system_id or "",
        "tools": call.tools_id or "",
    }
    return connection.scalar(_SAME_START, parameters) is not None
