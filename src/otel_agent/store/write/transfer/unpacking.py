"""Writing bundles into a store. What the store has already is not added again."""

import contextlib
from collections.abc import Iterator

import sqlalchemy as sa

from otel_agent.store.db import migrations, schema
from otel_agent.store.db.rows import Key, Row, Rows
from otel_agent.store.db.schema import eval_results, eval_runs, proxy_keys
from otel_agent.store.db.statements import insert, insert_new
from otel_agent.store.read.ra_h import in_sessions
from otel_agent.store.write import writer
from otel_agent.store.write.transfer import ra_h_rows
from otel_agent.store.write.transfer.bundle import COLUMNS, Bundle


def unpack(connection: sa.Connection, bundle: Bundle) -> int:
    """Add what the store lacks of a session, and return the number of new chats."""
    insert_new(connection, schema.messages, bundle.messages)
    insert_new(connection, schema.histories, bundle.links)
    insert_new(connection, schema.bodies, bundle.bodies)
    insert_new(connection, schema.eval_comments, bundle.rows["comment"])
    insert_new(connection, schema.scores, bundle.rows["score"])

    chats_before = _count_chats(connection, bundle.session_id)
    rows = Rows(
        chats=_span_rows(bundle, "chat"),
        tools=_span_rows(bundle, "tool_call"),
        calls=_span_rows(bundle, "call"),
        others=_span_rows(bundle, "span"),
    )
    writer.write(connection, rows)
    ra_h_rows.unpack(connection, bundle)
    return _count_chats(connection, bundle.session_id) - chats_before


@contextlib.contextmanager
def in_memory(bundles: list[Bundle]) -> Iterator[sa.Connection]:
    """Open a temporary store that holds only these bundles."""
    with sa.create_engine("sqlite://", poolclass=sa.NullPool).connect() as connection:
        migrations.upgrade(connection)
        for bundle in bundles:
            unpack(connection, bundle)
        yield connection


def _count_chats(connection: sa.Connection, session_id: str | None) -> int:
    query = sa.select(sa.func.count()).where(in_sessions(schema.llm_chats, [session_id or ""]))
    return connection.scalars(query).one()


def _span_rows(bundle: Bundle, kind: str) -> dict[Key, Row]:
    """Return the rows of one kind that came from spans, with all their columns, for the writer."""
    columns = COLUMNS[kind].keys() - {"parent_chat_id"}  # the writer links sub-agents itself
    rows = {}
    for row in bundle.rows[kind]:
        if ra_h_rows.is_from_ra_h(kind, row):
            continue
        if "trace_id" in row and "span_id" in row:
            rows[row["trace_id"], row["span_id"]] = {name: row.get(name) for name in columns}
    return rows


def unpack_rest(connection: sa.Connection, bundle: Bundle) -> tuple[int, int]:
    """Add the scenario runs and proxy keys that the store lacks. Return how many of each."""
    new_runs = _add_runs(connection, bundle.rows["scenario_run"], bundle.rows["scenario_result"])
    new_keys = _add_keys(connection, bundle.rows["proxy_key"])
    return new_runs, new_keys


def _add_runs(connection: sa.Connection, runs: list[Row], results: list[Row]) -> int:
    """Add scenario runs and their results, and return the number of new runs.

    Two runs are the same if they have the same time, dataset and target.
    """
    stored = connection.execute(eval_runs.select())
    stored_ids = {(run.ts, run.dataset_id, run.target): run.id for run in stored}
    new_runs = 0
    local_ids = {}  # by the run's id in the bundle
    for run in runs:
        identity = (run["ts"], run["dataset_id"], run["target"])
        if identity not in stored_ids:
            values = {name: value for name, value in run.items() if name != "id"}
            statement = eval_runs.insert().values(values).returning(eval_runs.c.id)
            stored_ids[identity] = connection.scalar(statement)
            new_runs += 1
        local_ids[run["id"]] = stored_ids[identity]
    _add_results(connection, results, local_ids)
    return new_runs


def _add_results(
    connection: sa.Connection, results: list[Row], local_run_ids: dict[int, int]
) -> None:
    query = sa.select(eval_results.c.run_id, eval_results.c.trace_id)
    stored = {(row.run_id, row.trace_id) for row in connection.execute(query)}
    new_results = []
    for result in results:
        run_id = local_run_ids.get(result["run_id"])
        if run_id is not None and (run_id, result["trace_id"]) not in stored:
            new_results.append(result | {"run_id": run_id})
    insert(connection, eval_results, new_results)


def _add_keys(connection: sa.Connection, keys: list[Row]) -> int:
    """Add proxy keys, and return how many are new. A key revoked in either store stays revoked."""
    stored_ids = set(connection.scalars(sa.select(proxy_keys.c.id)))
    insert_new(connection, proxy_keys, keys)
    for key in keys:
        connection.execute(
            proxy_keys.update()
            .where(proxy_keys.c.id == key["id"], proxy_keys.c.revoked_ts.is_(None))
            .values(revoked_ts=key.get("revoked_ts"))
        )
    return len({key["id"] for key in keys} - stored_ids)
