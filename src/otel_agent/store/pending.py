"""What a process could not store before it exited. It leaves a small store of its own, for the next one to move in."""

import contextlib
import hashlib
import os
from pathlib import Path

import sqlalchemy as sa

from otel_agent.diagnostics import warn_once
from otel_agent.settings import is_url, without_password
from otel_agent.store import schema, writer
from otel_agent.store.database import Database
from otel_agent.store.errors import StoreError
from otel_agent.store.fields import Key, Row, Rows
from otel_agent.store.reading import snapshot
from otel_agent.store.statements import insert_new

SUFFIX = ".sqlite"
_CONTENT = (schema.messages, schema.histories, schema.bodies)
_SPANS = (schema.llm_chats, schema.tool_calls, schema.llm_calls, schema.spans)


def folder_of(address: str) -> Path:
    if not is_url(address):
        return Path(f"{address}-pending")
    return Path("logs", f"{hashlib.sha256(without_password(address).encode()).hexdigest()[:12]}-pending").absolute()


def move_in(folder: Path, database: Database) -> None:
    """Two processes may do it at once, since a span is never stored twice. Raises StoreError."""
    if not os.path.isdir(folder):
        return
    for path in sorted(folder.glob(f"*{SUFFIX}")):
        try:
            with snapshot(str(path)) as source:
                tables = {t: [dict(row) for row in source.execute(t.select()).mappings()] for t in (*_CONTENT, *_SPANS)}
        except StoreError as error:
            if path.exists():
                warn_once(f"cannot read {path}, which is left as it is: {error}")
            continue
        database.write(lambda connection: _write(connection, tables))  # noqa: B023
        with contextlib.suppress(OSError):
            path.unlink()
    with contextlib.suppress(OSError):
        folder.rmdir()


def _write(connection: sa.Connection, tables: dict[sa.Table, list[Row]]) -> None:
    def keyed(table: sa.Table) -> dict[Key, Row]:
        names = [name for name in table.columns.keys() if name not in ("id", "parent_chat_id")]  # noqa: SIM118
        return {(row["trace_id"], row["span_id"]): {name: row[name] for name in names} for row in tables[table]}

    for table in _CONTENT:
        insert_new(connection, table, tables[table])
    writer.write(connection, Rows(*map(keyed, _SPANS)))  # type: ignore[arg-type]
