"""Word of the spans that never reached the store, for `doctor` and the pages.

A process leaves it in the name of an empty file beside the store, which a full disk still takes. A later write turns
that file into an event, which readers on other machines see too.
"""

import contextlib
import glob
import os
import re
import time
from pathlib import Path

import sqlalchemy as sa
from msgspec import Struct

from otel_agent.protocols import lenient_json
from otel_agent.store.db.database import Database
from otel_agent.store.db.rows import timestamp
from otel_agent.store.db.schema import spans
from otel_agent.store.db.statements import insert_new
from otel_agent.store.write import pending

SHOWN_DAYS = 7
# The events are in no real trace. Sharing this one lets an index find them.
_TRACE = b"otel-agent: lost".hex()
_NAME = re.compile(r"-lost-(\d{1,19})-([0-9a-f]{8})-(\d{1,9})-([a-z-]+)(?:\.(\d{1,19}))?$")


class Loss(Struct):
    ts: str
    spans: int
    cause: str


class Marker:
    """The file of one process."""

    def __init__(self, address: str, since_ns: int | None = None) -> None:
        self.since_ns = since_ns or time.time_ns()  # when the process began to record
        self._stem, self._process = _stem(address), os.urandom(4).hex()
        self._path: Path | None = None

    def note(self, count: int, cause: str) -> None:
        """`count` is of all that this process has lost so far."""
        earlier = self._path
        name = f"{time.time_ns()}-{self._process}-{count}-{cause.replace(' ', '-')}.{self.since_ns}"
        self._path = Path(f"{self._stem}-lost-{name}")
        with contextlib.suppress(OSError):  # then the log is all that tells
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.touch()
            if earlier:
                earlier.unlink()


def _stem(address: str) -> str:
    return str(pending.folder_of(address)).removesuffix("-pending")


def _marked(address: str) -> dict[str, dict[str, str]]:
    """The row for each file."""
    rows = {}
    for path in glob.glob(f"{glob.escape(_stem(address))}-lost-*"):
        if found := _NAME.search(path):
            ns, process, count, cause, since_ns = found.groups()
            since = timestamp(int(since_ns or ns))
            fields = lenient_json.encode(
                {"spans": int(count), "cause": cause.replace("-", " "), "since": since}
            )
            ids = {"trace_id": _TRACE, "span_id": f"{process}{int(count):08x}", "scope": ""}
            rows[path] = ids | {
                "ts": timestamp(int(ns)),
                "name": "lost",
                "kind": "event",
                "attributes_json": fields,
            }
    return rows


def move_in(database: Database) -> None:
    """Raises StoreError."""
    if rows := _marked(database.address):
        database.write(lambda connection: insert_new(connection, spans, list(rows.values())))
    for path in rows:
        with contextlib.suppress(OSError):
            os.unlink(path)


def recent(address: str, store: sa.Connection | None) -> list[Loss]:
    """Return, for each cause, the spans lost in the last days and the time of the last."""
    return between(address, store, timestamp(time.time_ns() - SHOWN_DAYS * 86_400 * 10**9), None)


def between(
    address: str, store: sa.Connection | None, since: str | None, until: str | None
) -> list[Loss]:
    """Return, for each cause, the losses of the processes that were recording at some time in this stretch."""
    stored = (
        []
        if store is None
        else store.execute(spans.select().where(spans.c.trace_id == _TRACE)).mappings().all()
    )
    rows = sorted([*map(dict, stored), *_marked(address).values()], key=lambda row: row["span_id"])
    last_words = {row["span_id"][:8]: row for row in rows}  # of each process
    by_cause: dict[str, Loss] = {}
    for row in last_words.values():
        fields = lenient_json.obj(lenient_json.decode(row["attributes_json"] or "{}"))
        began = str(fields.get("since", row["ts"]))
        if (since and row["ts"] < since) or (until and began > until):
            continue
        cause = str(fields.get("cause"))
        loss = by_cause.setdefault(cause, Loss("", 0, cause))
        loss.ts = max(loss.ts, row["ts"])
        loss.spans += lenient_json.count(fields.get("spans")) or 0
    return list(by_cause.values())
