"""Reading the entries of a change log, for the command and the page to show."""

from typing import Any, Literal

from msgspec import Struct

from otel_agent.change_log import queries
from otel_agent.protocols import lenient_json
from otel_agent.store.db.snapshots import Snapshot

ChangeAction = Literal["INSERT", "UPDATE"]
PAGE_SIZE = 100

# A row that has any of these fields is taken for a chat.
_CHAT_FIELDS = ("total_tokens", "input_tokens", "estimated_cost_usd", "tools_used")


class ChatFigures(Struct):
    """What a logged chat had used at the time of the change."""

    total_tokens: int | None
    cost_usd: float | None
    unpriced_calls: int
    tool_calls: int | None
    tools: list[str]
    status: str | None


class Change(Struct):
    """One entry of the log: an insert or an update of one row."""

    id: int
    ts: str
    table_name: str
    action: str
    row_id: int | str | None
    summary: str | None
    detail: str  # the best description that there is of the row
    snapshot: Any  # the row after the change
    chat: ChatFigures | None  # if the row is a chat


class Feed(Struct):
    """The latest entries of a log."""

    installed: bool  # whether the database has a change log
    tables: list[str]  # all that have entries
    entries: list[Change]  # the latest first


def read_feed(
    database: Snapshot,
    *,
    table: str | None,
    action: ChangeAction | None,
    limit: int | None,
    after: int = 0,
    before: int | None = None,
) -> Feed:
    """Read the latest entries whose ids lie between `after` and `before`."""
    if not queries.has_change_log(database):
        return Feed(installed=False, tables=[], entries=[])
    rows = queries.latest_rows(
        database, table=table, action=action, limit=limit, after=after, before=before
    )
    entries = [_as_change(row) for row in rows]
    return Feed(installed=True, tables=queries.logged_tables(database), entries=entries)


def read_entry(database: Snapshot, entry_id: int) -> Change | None:
    """Read one entry, or return None if there is none with this id."""
    if not queries.has_change_log(database):
        return None
    row = queries.row_by_id(database, entry_id)
    if row is None:
        return None
    return _as_change(row)


def _as_change(row: Any) -> Change:
    """Convert a row of `logs`. In SQLite, any of its columns may hold a value of any type."""
    snapshot_text = lenient_json.text(row.snapshot_json)
    snapshot = lenient_json.decode(snapshot_text) or snapshot_text or None
    row_id = None
    if type(row.row_id) in (int, str):
        row_id = row.row_id
    summary = _optional_text(row.summary)
    return Change(
        id=row.id,
        ts=str(row.ts),
        table_name=str(row.table_name),
        action=str(row.action),
        row_id=row_id,
        summary=summary,
        detail=_optional_text(row.enriched_summary) or summary or f"{row.table_name} {row_id}",
        snapshot=snapshot,
        chat=_chat_figures(lenient_json.obj(snapshot)),
    )


def _optional_text(value: object) -> str | None:
    if value is None:
        return None
    return str(value)


def _chat_figures(snapshot: lenient_json.Object) -> ChatFigures | None:
    """Return the figures of a row that is a chat, or None for any other row.

    An application's chats may keep them in a `metadata` column, as RA-H's do.
    """
    metadata = lenient_json.obj(lenient_json.structure(snapshot.get("metadata")))
    fields = metadata | snapshot
    if fields.keys().isdisjoint(_CHAT_FIELDS):
        return None
    tools = lenient_json.structure(fields.get("tools_used"))
    if type(tools) is not list:
        tools = []
    return ChatFigures(
        total_tokens=_total_tokens(fields),
        cost_usd=lenient_json.money(fields.get("estimated_cost_usd")),
        unpriced_calls=lenient_json.count(fields.get("unpriced_calls")) or 0,
        tool_calls=lenient_json.count(fields.get("tool_calls_count")),
        tools=[str(tool) for tool in tools],
        status=lenient_json.name(fields.get("status")),
    )


def _total_tokens(fields: lenient_json.Object) -> int | None:
    """Return a chat's stated total, or else the sum of its parts if input and output are known."""
    total = lenient_json.count(fields.get("total_tokens"))
    if total is not None:
        return total
    input_tokens = lenient_json.count(fields.get("input_tokens"))
    output_tokens = lenient_json.count(fields.get("output_tokens"))
    if input_tokens is None or output_tokens is None:
        return None
    cache_read_tokens = lenient_json.count(fields.get("cache_read_tokens")) or 0
    cache_write_tokens = lenient_json.count(fields.get("cache_write_tokens")) or 0
    return input_tokens + output_tokens + cache_read_tokens + cache_write_tokens
