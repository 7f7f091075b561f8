"""Pending files, which hold the spans that a process could not put into the store.

Each is a small store of its own, in a folder beside the real one. It is written as a draft, and
renamed when it is whole. The next process that can write the store moves the spans in.
"""

import contextlib
import functools
import hashlib
import os
import time
from pathlib import Path

import sqlalchemy as sa

from otel_agent.base.errors import StoreError
from otel_agent.base.guard import warn_once
from otel_agent.settings import is_url, without_password
from otel_agent.store.db import schema
from otel_agent.store.db.database import Database, open_database
from otel_agent.store.db.rows import Key, Row, Rows
from otel_agent.store.db.snapshots import snapshot
from otel_agent.store.db.statements import insert_new
from otel_agent.store.write import writer

SUFFIX = ".sqlite"
DRAFT = ".draft"
_ABANDONED_AFTER_SECONDS = 3600
_CONTENT_TABLES = (schema.messages, schema.histories, schema.bodies)
_SPAN_TABLES = (schema.llm_chats, schema.tool_calls, schema.llm_calls, schema.spans, schema.scores)
_ROW_ID_COLUMNS = ("id", "parent_chat_id")  # they mean nothing in another store


def folder_of(address: str) -> Path:
    """Return the folder for a store's pending files. For a server's, it is under `logs`."""
    if not is_url(address):
        return Path(f"{address}-pending")
    url_hash = hashlib.sha256(without_password(address).encode()).hexdigest()[:12]
    return Path("logs", f"{url_hash}-pending").absolute()


def waiting(folder: Path) -> list[Path]:
    """Return the files that wait to be moved in.

    That includes old drafts, which hold what a process had written when it was killed.
    """
    if not os.path.isdir(folder):
        return []
    abandoned = [draft for draft in folder.glob(f"*{DRAFT}") if _is_abandoned(draft)]
    return sorted([*folder.glob(f"*{SUFFIX}"), *abandoned])


def _is_abandoned(draft: Path) -> bool:
    try:
        return time.time() - draft.stat().st_mtime > _ABANDONED_AFTER_SECONDS
    except OSError:
        return False


def finish(draft: Path, *, keep: bool) -> None:
    """Rename a draft to a pending file, or without `keep`, delete it."""
    for suffix in ("-wal", "-shm", ""):  # a full disk leaves the log behind
        with contextlib.suppress(OSError):
            if keep:
                os.rename(f"{draft}{suffix}", f"{draft.with_suffix(SUFFIX)}{suffix}")
            else:
                os.unlink(f"{draft}{suffix}")


def catch_up(address: str, patience: float) -> str | None:
    """Move pending spans in before a store is read. Return a warning if some still wait."""
    folder = folder_of(address)
    if not waiting(folder):
        return None
    reason = "they cannot be read"
    try:
        with open_database(address, patience) as database:
            move_in(folder, database)
    except StoreError as error:
        reason = str(error)
    if waiting(folder):
        return f"some spans still wait in {folder}: {reason}"
    return None


def move_in(folder: Path, database: Database) -> None:
    """Write the spans of each pending file into the store, and delete the file. Raises StoreError.

    Two processes may do this at once, since a span is never stored twice.
    """
    paths = waiting(folder)
    if not paths:
        return
    for path in paths:
        try:
            tables = _read_tables(path)
        except StoreError as error:
            if path.exists():  # or else another process has just moved it in
                warn_once(f"cannot read {path}, which is left as it is: {error}")
            continue
        database.write(functools.partial(_write_tables, tables=tables))
        finish(path, keep=False)
    with contextlib.suppress(OSError):
        folder.rmdir()


def _read_tables(path: Path) -> dict[sa.Table, list[Row]]:
    tables = {}
    with snapshot(str(path)) as source:
        for table in (*_CONTENT_TABLES, *_SPAN_TABLES):
            tables[table] = [dict(row) for row in source.execute(table.select()).mappings()]
    return tables


def _write_tables(connection: sa.Connection, tables: dict[sa.Table, list[Row]]) -> None:
    for table in _CONTENT_TABLES:
        insert_new(connection, table, tables[table])
    rows = Rows(
        chats=_by_span(tables[schema.llm_chats]),
        tools=_by_span(tables[schema.tool_calls]),
        calls=_by_span(tables[schema.llm_calls]),
        others=_by_span(tables[schema.spans]),
        scores=_by_span(tables[schema.scores]),
    )
    writer.write(connection, rows)


def _by_span(rows: list[Row]) -> dict[Key, Row]:
    """Return copies of rows without their row ids, by trace id and span id."""
    by_span = {}
    for row in rows:
        columns = {name: value for name, value in row.items() if name not in _ROW_ID_COLUMNS}
        by_span[row["trace_id"], row["span_id"]] = columns
    return by_span
