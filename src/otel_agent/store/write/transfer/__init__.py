"""A session's rows out of one store and into another."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa
from msgspec import Struct

from otel_agent.protocols import lenient_json
from otel_agent.store.db import migrations, schema
from otel_agent.store.db.rows import INTERRUPTED, RUNNING, Key, Row, Rows, as_int
from otel_agent.store.db.statements import among, in_batches, insert, insert_new, update
from otel_agent.store.read.ra_h import in_sessions
from otel_agent.store.write import writer

TABLES = {
    "chat": schema.llm_chats,
    "call": schema.llm_calls,
    "tool_call": schema.tool_calls,
    "span": schema.spans,
    "comment": schema.eval_comments,
    "score": schema.scores,
}
# What belongs to no session. A run's id is only there for its results to refer to.
REST = {
    "scenario_run": schema.eval_runs,
    "scenario_result": schema.eval_results,
    "proxy_key": schema.proxy_keys,
}
_LOCAL = (
    "id",
    "process",
    "run_id",
    "recorder",
    "proxy_recorder",
)  # they mean nothing in another store
# For each kind of row: the type of each column, and whether it must have a value
COLUMNS = {
    kind: {
        c.name: (c.type.python_type, not c.nullable)
        for c in table.columns
        if kind in REST or c.name not in _LOCAL
    }
    for kind, table in (TABLES | REST).items()
}


class Bundle(Struct):
    """One session, or without an id the `REST`. A chat's `parent_chat_id` is its parent's place, counted from 1."""

    session_id: str | None
    rows: dict[str, list[Row]]
    messages: list[Row] = []
    links: list[Row] = []
    bodies: list[Row] = []


def read_rows(connection: sa.Connection, session_id: str) -> dict[str, dict[Any, Row]]:
    """By kind and row id, without what is NULL. A chat that still runs will never end in another store."""
    found: dict[str, dict[Any, Row]] = {}
    traces = sa.select(schema.llm_chats.c.trace_id).where(
        in_sessions(schema.llm_chats, [session_id])
    )
    for kind, table in TABLES.items():
        if kind == "comment":
            query = sa.select(table.c.trace_id.label("id"), table).where(
                table.c.trace_id.in_(traces)
            )
        else:
            belongs = (
                table.c.trace_id.in_(traces)
                if kind == "score"
                else in_sessions(table, [session_id])
            )
            query = sa.select(table).where(belongs).order_by(table.c.id)
        found[kind] = {row["id"]: _typed(kind, row) for row in connection.execute(query).mappings()}
    places = {row_id: place for place, row_id in enumerate(found["chat"], 1)}
    for chat in found["chat"].values():
        if parent := places.get(chat.pop("parent_chat_id", None)):
            chat["parent_chat_id"] = parent
        if chat.get("status") == "running":
            chat |= {"status": "interrupted", "success": 0}
    for call in found["call"].values():
        if call.get("outcome") == RUNNING:
            call["outcome"] = INTERRUPTED
    return found


def read_rest(connection: sa.Connection) -> list[tuple[str, Row]]:
    rows = (
        (kind, row)
        for kind, table in REST.items()
        for row in connection.execute(table.select().order_by(table.c.id))
    )
    return [(kind, _typed(kind, row._mapping)) for kind, row in rows]


def unpack_rest(connection: sa.Connection, parcel: Bundle) -> tuple[int, int]:
    """Add what the store lacks, and return the numbers of new runs and new keys. A revoked key stays revoked."""
    runs, results, keys = REST.values()
    known = {
        (run.ts, run.dataset_id, run.target): run.id for run in connection.execute(runs.select())
    }
    ids, runs_before = {}, len(known)
    for row in parcel.rows["scenario_run"]:
        if (same := (row["ts"], row["dataset_id"], row["target"])) not in known:
            values = {name: value for name, value in row.items() if name != "id"}
            known[same] = connection.scalar(runs.insert().values(values).returning(runs.c.id))
        ids[row["id"]] = known[same]
    had = {tuple(row) for row in connection.execute(sa.select(*results.c["run_id", "trace_id"]))}
    mapped = (
        row | {"run_id": ids[row["run_id"]]}
        for row in parcel.rows["scenario_result"]
        if row["run_id"] in ids
    )
    insert(
        connection, results, (row for row in mapped if (row["run_id"], row["trace_id"]) not in had)
    )
    new_keys = {row["id"] for row in parcel.rows["proxy_key"]} - set(
        connection.scalars(sa.select(keys.c.id))
    )
    insert_new(connection, keys, parcel.rows["proxy_key"])
    for row in parcel.rows["proxy_key"]:
        active = keys.update().where(keys.c.id == row["id"], keys.c.revoked_ts.is_(None))
        connection.execute(active.values(revoked_ts=row.get("revoked_ts")))
    return len(known) - runs_before, len(new_keys)


def _typed(kind: str, row: Any) -> Row:
    typed = {}
    for name, (expected, required) in COLUMNS[kind].items():
        value = row[name]
        if type(value) is not expected:  # SQLite lets another writer put anything anywhere
            read = {int: as_int, float: lenient_json.money}.get(expected)
            value = read(value) if read else "" if required else None
        if value is not None:
            typed[name] = value
    return typed


def unpack(connection: sa.Connection, parcel: Bundle) -> int:
    """Add what the store lacks, and return the number of new chats."""
    insert_new(connection, schema.messages, parcel.messages)
    insert_new(connection, schema.histories, parcel.links)
    insert_new(connection, schema.bodies, parcel.bodies)
    insert_new(connection, schema.eval_comments, parcel.rows["comment"])
    insert_new(connection, schema.scores, parcel.rows["score"])
    count = sa.select(sa.func.count()).where(
        in_sessions(schema.llm_chats, [parcel.session_id or ""])
    )
    before = connection.scalars(count).one()

    def keyed(kind: str, mark: str) -> dict[Key, Row]:
        ours = (
            row
            for row in parcel.rows[kind]
            if mark in row and "trace_id" in row and "span_id" in row
        )
        blank = dict.fromkeys(COLUMNS[kind].keys() - {"parent_chat_id"})
        return {
            (row["trace_id"], row["span_id"]): {name: row.get(name) for name in blank}
            for row in ours
        }

    chats_and_tools = keyed("chat", "llm_calls_count"), keyed("tool_call", "revision")
    rows = Rows(*chats_and_tools, keyed("call", "ts"), keyed("span", "ts"))
    writer.write(connection, rows)
    of_ra_h = {n: row for n, row in enumerate(parcel.rows["tool_call"]) if "revision" not in row}
    _add_ra_h_rows(connection, "tool_call", of_ra_h)
    chats = {
        place: row
        for place, row in enumerate(parcel.rows["chat"], 1)
        if "llm_calls_count" not in row
    }
    ids = _add_ra_h_rows(connection, "chat", chats)
    parents = {
        ids[place]: ids.get(row["parent_chat_id"])
        for place, row in chats.items()
        if "parent_chat_id" in row
    }
    update(
        connection,
        schema.llm_chats,
        {row_id: {"parent_chat_id": parent} for row_id, parent in parents.items()},
    )
    return connection.scalars(count).one() - before


@contextlib.contextmanager
def in_memory(parcels: list[Bundle]) -> Iterator[sa.Connection]:
    """A store of just these."""
    with sa.create_engine("sqlite://", poolclass=sa.NullPool).connect() as connection:
        migrations.upgrade(connection)
        for parcel in parcels:
            unpack(connection, parcel)
        yield connection


def _add_ra_h_rows(connection: sa.Connection, kind: str, rows: dict[int, Row]) -> dict[int, int]:
    """RA-H's rows have no id to tell them by, so equal rows are counted. Return the row id of each."""
    table = TABLES[kind]

    def likeness(row: Row) -> frozenset[Any]:
        return frozenset(item for item in row.items() if item[0] != "parent_chat_id")

    def stored() -> dict[frozenset[Any], list[int]]:
        alike: dict[frozenset[Any], list[int]] = {}
        for row in in_batches(
            connection, sa.select(table).where(among(table.c.ts)), (r["ts"] for r in rows.values())
        ):
            alike.setdefault(likeness(_typed(kind, row._mapping)), []).append(row.id)
        return alike

    seen: Counter[frozenset[Any]] = Counter()
    ranks = {}
    for place, row in rows.items():
        ranks[place] = (key := likeness(row), seen[key])
        seen[key] += 1
    had = stored()
    insert(
        connection,
        table,
        (rows[place] for place, (key, rank) in ranks.items() if rank >= len(had.get(key, ()))),
    )
    has = stored()
    return {place: has[key][rank] for place, (key, rank) in ranks.items()}
