"""Importing the chats and tool calls that the RA-H application wrote.

These rows have no id that tells one from another, so equal rows are counted. If a bundle has three
copies of a row and the store has one, two are added.
"""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import sqlalchemy as sa

from otel_agent.store.db.rows import Row
from otel_agent.store.db.schema import llm_chats
from otel_agent.store.db.statements import among, in_batches, insert, update
from otel_agent.store.write.transfer.bundle import TABLES, Bundle, portable_row

_Content = frozenset[tuple[str, Any]]  # a row's columns and values, to compare it by

# For each kind of row that RA-H writes, a column that we always fill and RA-H never does
_OUR_COLUMN = {"chat": "llm_calls_count", "tool_call": "revision"}


def is_from_ra_h(kind: str, row: Row) -> bool:
    return kind in _OUR_COLUMN and _OUR_COLUMN[kind] not in row


def unpack(connection: sa.Connection, bundle: Bundle) -> None:
    """Add those of RA-H's rows in a bundle that the store lacks, and link sub-agents to parents."""
    _add_missing(connection, "tool_call", _by_position(bundle, "tool_call"))
    chats = _by_position(bundle, "chat")
    row_ids = _add_missing(connection, "chat", chats)
    links = {}
    for position, chat in chats.items():
        if "parent_chat_id" in chat:
            links[row_ids[position]] = {"parent_chat_id": row_ids.get(chat["parent_chat_id"])}
    update(connection, llm_chats, links)


def _by_position(bundle: Bundle, kind: str) -> dict[int, Row]:
    """Return RA-H's rows of one kind, by their position in the bundle."""
    numbered = enumerate(bundle.rows[kind], start=1)
    return {position: row for position, row in numbered if is_from_ra_h(kind, row)}


def _add_missing(connection: sa.Connection, kind: str, rows: dict[int, Row]) -> dict[int, int]:
    """Insert the rows that the store lacks, and return the row id for each position."""
    stored_before = _stored_ids(connection, kind, rows.values())
    copies_seen: Counter[_Content] = Counter()
    copies: dict[int, tuple[_Content, int]] = {}  # each row's content, and which copy of it this is
    missing = []
    for position, row in rows.items():
        content = _content(row)
        copy_number = copies_seen[content]
        copies_seen[content] += 1
        copies[position] = (content, copy_number)
        if copy_number >= len(stored_before.get(content, ())):
            missing.append(row)
    insert(connection, TABLES[kind], missing)

    stored = _stored_ids(connection, kind, rows.values())
    return {position: stored[content][number] for position, (content, number) in copies.items()}


def _stored_ids(
    connection: sa.Connection, kind: str, rows: Iterable[Row]
) -> dict[_Content, list[int]]:
    """Return the ids of the stored rows that have the time of one of these, by their content."""
    table = TABLES[kind]
    query = sa.select(table).where(among(table.c.ts))
    ids: dict[_Content, list[int]] = {}
    for stored in in_batches(connection, query, [row["ts"] for row in rows]):
        content = _content(portable_row(kind, stored._mapping))
        ids.setdefault(content, []).append(stored.id)
    return ids


def _content(row: Row) -> _Content:
    # A bundle and a store number a chat's parent differently.
    return frozenset((name, value) for name, value in row.items() if name != "parent_chat_id")
