"""A chat lives in one trace. So a trace that continues another one is moved into it, as are its later spans."""

import sqlalchemy as sa
from msgspec.structs import replace

from otel_agent.store.db import postgres
from otel_agent.store.db.deletion import delete_chats
from otel_agent.store.db.rows import Key, Row, Rows
from otel_agent.store.db.schema import joined_traces, llm_chats, scores
from otel_agent.store.db.statements import insert_new, run_for
from otel_agent.store.reconcile.trace_tree import COLUMNS

_joined = joined_traces.c
_ALL = joined_traces.select()


def moved(connection: sa.Connection, rows: Rows) -> Rows:
    """The batch, with the ids that its traces now have. Until the transaction ends, nobody else moves them."""
    if not rows.received_traces:
        return rows
    locked: set[str] = set()
    into: dict[str, str] = {}
    while wanted := {*rows.received_traces, *into.values()} - locked:
        links = (
            row[name]
            for row in rows.calls.values()
            for name in ("asks_key", "answers_key")
            if row.get(name)
        )
        postgres.lock(connection, {*wanted, *links})
        locked |= wanted
        into = dict(run_for(connection, _ALL, _joined.trace_id, list(rows.received_traces)))
    if not into:
        return rows

    def key(old: Key) -> Key:
        return into.get(old[0], old[0]), old[1]

    def table(old: dict[Key, Row]) -> dict[Key, Row]:
        return {key(one): row | {"trace_id": key(one)[0]} for one, row in old.items()}

    names = ("chats", "tools", "calls", "others", "scores", "awaited_chats")
    tables = {name: table(getattr(rows, name)) for name in names}
    contents = {key(one): content for one, content in rows.contents.items()}
    return replace(
        rows,
        **tables,
        contents=contents,
        received_traces={into.get(t, t) for t in rows.received_traces},
    )


def join(connection: sa.Connection, trace_id: str, into: str) -> bool:
    """False if it cannot be moved: otel-agent recorded a part of it, or a span's id is taken."""
    postgres.lock(connection, [trace_id, into])
    for table in COLUMNS:
        other = table.alias()
        is_taken = sa.exists().where(
            other.c.span_id == table.c.span_id, other.c.trace_id.concat("") == into
        )
        if connection.scalar(
            sa.exists()
            .where(table.c.trace_id == trace_id, sa.or_(table.c.scope == "", is_taken))
            .select()
        ):
            return False
    stand_in = (llm_chats.c.trace_id == trace_id, llm_chats.c.scope.is_(None))
    delete_chats(connection, connection.scalars(sa.select(llm_chats.c.id).where(*stand_in)).all())
    for table in (*COLUMNS, scores):
        connection.execute(table.update().where(table.c.trace_id == trace_id).values(trace_id=into))
    connection.execute(
        joined_traces.update().where(_joined.into_trace_id == trace_id).values(into_trace_id=into)
    )
    insert_new(connection, joined_traces, [{"trace_id": trace_id, "into_trace_id": into}])
    return True
