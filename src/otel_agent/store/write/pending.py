"""What a process could not put into the store. It leaves a small store of its own, for the next one to move in."""

import contextlib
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

SUFFIX, DRAFT = ".sqlite", ".draft"
_DRAFT_SECONDS = 3600
_CONTENT = (schema.messages, schema.histories, schema.bodies)
_SPANS = (schema.llm_chats, schema.tool_calls, schema.llm_calls, schema.spans, schema.scores)


def folder_of(address: str) -> Path:
    if not is_url(address):
        return Path(f"{address}-pending")
    return Path(
        "logs", f"{hashlib.sha256(without_password(address).encode()).hexdigest()[:12]}-pending"
    ).absolute()


def waiting(folder: Path) -> list[Path]:
    """A draft that has lain for long is what a process had written when it was killed."""
    if not os.path.isdir(folder):
        return []
    stale = []
    for path in folder.glob(f"*{DRAFT}"):
        with contextlib.suppress(OSError):
            stale += [path] * (time.time() - path.stat().st_mtime > _DRAFT_SECONDS)
    return sorted([*folder.glob(f"*{SUFFIX}"), *stale])


def finish(draft: Path, *, keep: bool) -> None:
    for suffix in ("-wal", "-shm", ""):  # a full disk leaves the log behind
        with contextlib.suppress(OSError):
            if keep:
                os.rename(f"{draft}{suffix}", f"{draft.with_suffix(SUFFIX)}{suffix}")
            else:
                os.unlink(f"{draft}{suffix}")


def catch_up(address: str, patience: float) -> str | None:
    """For readers. Say what still waits, if anything does."""
    if not waiting(folder := folder_of(address)):
        return None
    reason = "they cannot be read"
    try:
        with open_database(address, patience) as database:
            move_in(folder, database)
    except StoreError as error:
        reason = str(error)
    return f"some spans still wait in {folder}: {reason}" if waiting(folder) else None


def move_in(folder: Path, database: Database) -> None:
    """Two processes may do it at once, since a span is never stored twice. Raises StoreError."""
    if not (paths := waiting(folder)):
        return
    for path in paths:
        try:
            with snapshot(str(path)) as source:
                tables = {
                    t: [dict(row) for row in source.execute(t.select()).mappings()]
                    for t in (*_CONTENT, *_SPANS)
                }
        except StoreError as error:
            if path.exists():
                warn_once(f"cannot read {path}, which is left as it is: {error}")
            continue
        database.write(lambda connection: _write(connection, tables))  # noqa: B023
        finish(path, keep=False)
    with contextlib.suppress(OSError):
        folder.rmdir()


def _write(connection: sa.Connection, tables: dict[sa.Table, list[Row]]) -> None:
    def keyed(table: sa.Table) -> dict[Key, Row]:
        names = [name for name in table.columns.keys() if name not in ("id", "parent_chat_id")]  # noqa: SIM118
        return {
            (row["trace_id"], row["span_id"]): {name: row[name] for name in names}
            for row in tables[table]
        }

    for table in _CONTENT:
        insert_new(connection, table, tables[table])
    writer.write(connection, Rows(*map(keyed, _SPANS)))  # type: ignore[arg-type]
