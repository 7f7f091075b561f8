"""Reconciling spans from other libraries and processes with those that are stored.

It takes two steps. `plan.plan_changes` is pure: it looks at whole traces, and says what has to
change. `apply.apply_plan` then changes the rows.

This is part of the store, and not of the receiver, because any write can call for it. Our own call
may be written after another library's copy of it, also by `import` or from a pending file.
"""

import sqlalchemy as sa

from otel_agent.store.db import postgres
from otel_agent.store.db.rows import Key, Row, Rows
from otel_agent.store.reconcile import same_response, trace_tree
from otel_agent.store.reconcile.apply import apply_plan
from otel_agent.store.reconcile.plan import plan_changes


def reconcile(
    connection: sa.Connection, rows: Rows, chats: dict[Key, Row], new_calls: dict[Key, Row]
) -> dict[Key, Row]:
    """Reconcile the traces of a batch whose steps are written, and whose `chats` are about to be.

    Chats that only repeat another are taken out of `chats`. Return the columns to set in any chat,
    which includes new stand-ins. An empty row says that only a chat's totals change.
    """
    duplicates = same_response.find(connection, list(new_calls.values()))
    paired_traces = {trace_id for pair in duplicates for trace_id, _ in pair}
    trace_ids = rows.received_traces | paired_traces
    if not trace_ids:
        return {}
    postgres.lock(connection, paired_traces)
    traces = trace_tree.load(connection, trace_ids, chats)
    plan = plan_changes(traces, duplicates, new_calls.keys(), rows.unnamed_session)
    return apply_plan(connection, plan, rows, chats)
