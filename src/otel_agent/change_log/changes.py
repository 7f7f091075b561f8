"""The change log's entries."""

from typing import Any, Literal

from msgspec import Struct

from otel_agent.change_log import queries
from otel_agent.protocols import lenient_json
from otel_agent.store.db.snapshots import Snapshot

ChangeAction = Literal["INSERT", "UPDATE"]
LENGTH = 100


class ChatFigures(Struct):
    total_tokens: int | None
    cost_usd: float | None
    unpriced_calls: int
    tool_calls: int | None
    tools: list[str]
    status: str | None  # at the time


class Change(Struct):
    id: int
    ts: str
    table_name: str
    action: str
    row_id: int | str | None
    summary: str | None
    detail: str
    snapshot: Any
    chat: ChatFigures | None


class Feed(Struct):
    installed: bool
    tables: list[str]
    entries: list[Change]  # the latest first


def feed(
    database: Snapshot,
    table: str | None = None,
    action: ChangeAction | None = None,
    limit: int | None = LENGTH,
    after: int = 0,
    before: int | None = None,
) -> Feed:
    if not queries.exists(database):
        return Feed(False, [], [])
    rows = queries.newest(database, limit, after, before, table_name=table, action=action)
    return Feed(True, queries.tables(database), list(map(_entry, rows)))


def entry(database: Snapshot, entry_id: int) -> Change | None:
    return (
        next(map(_entry, queries.newest(database, 1, id=entry_id)), None)
        if queries.exists(database)
        else None
    )


def _entry(row: Any) -> Change:
    stored = lenient_json.text(row.snapshot_json)
    snapshot = lenient_json.decode(stored) or stored or None
    row_id = row.row_id if type(row.row_id) in (int, str) else None
    summary, enriched = (
        None if value is None else str(value) for value in (row.summary, row.enriched_summary)
    )
    detail = enriched or summary or f"{row.table_name} {row_id}"
    figures = _figures(lenient_json.obj(snapshot))
    return Change(
        row.id,
        str(row.ts),
        str(row.table_name),
        str(row.action),
        row_id,
        summary,
        detail,
        snapshot,
        figures,
    )


def _figures(snapshot: lenient_json.Object) -> ChatFigures | None:
    """An application's chats may keep them in a `metadata` column, as RA-H's do."""
    fields = lenient_json.obj(lenient_json.structure(snapshot.get("metadata"))) | snapshot
    if fields.keys().isdisjoint(
        ("total_tokens", "input_tokens", "estimated_cost_usd", "tools_used")
    ):
        return None
    kinds = ("input", "output", "cache_read", "cache_write")
    parts = [lenient_json.count(fields.get(f"{kind}_tokens")) for kind in kinds]
    total = lenient_json.count(fields.get("total_tokens"))
    tools = lenient_json.structure(fields.get("tools_used"))
    return ChatFigures(
        sum(filter(None, parts)) if total is None and None not in parts[:2] else total,
        lenient_json.money(fields.get("estimated_cost_usd")),
        lenient_json.count(fields.get("unpriced_calls")) or 0,
        lenient_json.count(fields.get("tool_calls_count")),
        list(map(str, tools)) if type(tools) is list else [],
        lenient_json.name(fields.get("status")),
    )
