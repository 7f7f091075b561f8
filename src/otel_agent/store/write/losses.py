"""Keeping count of the spans that never reached the store, for `doctor` and the pages.

A process writes its count into the name of an empty file beside the store, since even a full disk
takes that. A later write turns this marker file into an event in the store, which readers on other
machines see too.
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
from otel_agent.store.db.rows import Row, timestamp
from otel_agent.store.db.schema import spans
from otel_agent.store.db.statements import insert_new
from otel_agent.store.write import pending

SHOWN_DAYS = 7
_DAY_NS = 86_400 * 10**9
# The events are in no real trace. Sharing this one lets an index find them.
_TRACE_ID = b"otel-agent: lost".hex()
# An event's span id is its marker's id, which has this many hex digits, and then the count.
_MARKER_ID_DIGITS = 8
# The end of a marker file's name, such as
# -lost-1790000060000000000-9f3c01ab-12-the-queue-was-full.1790000000000000000
_MARKER_NAME = re.compile(
    r"-lost-(?P<ns>\d{1,19})"
    r"-(?P<marker_id>[0-9a-f]{8})"
    r"-(?P<count>\d{1,9})"
    r"-(?P<cause>[a-z-]+)"
    r"(?:\.(?P<since_ns>\d{1,19}))?$"
)


class Loss(Struct):
    """The spans that were lost for one cause."""

    ts: str  # of the latest loss
    spans: int
    cause: str


class Marker:
    """The marker file of one process."""

    def __init__(self, address: str, since_ns: int | None = None) -> None:
        self.since_ns = since_ns or time.time_ns()  # when the process began to record
        self._stem = _stem(address)
        self._id = os.urandom(_MARKER_ID_DIGITS // 2).hex()
        self._path: Path | None = None

    def note(self, count: int, cause: str) -> None:
        """Replace the file by one that says `count`, which is all that has been lost so far."""
        earlier = self._path
        name = f"{time.time_ns()}-{self._id}-{count}-{cause.replace(' ', '-')}.{self.since_ns}"
        self._path = Path(f"{self._stem}-lost-{name}")
        with contextlib.suppress(OSError):  # then only the log tells of the loss
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.touch()
            if earlier:
                earlier.unlink()


def move_in(database: Database) -> None:
    """Store each marker file as an event, and delete the file. Raises StoreError."""
    events = _events_of_markers(database.address)
    if not events:
        return
    database.write(lambda connection: insert_new(connection, spans, events.values()))
    for path in events:
        with contextlib.suppress(OSError):
            os.unlink(path)


def recent(address: str, store: sa.Connection | None) -> list[Loss]:
    """Return the losses of the last `SHOWN_DAYS`, one for each cause."""
    since = timestamp(time.time_ns() - SHOWN_DAYS * _DAY_NS)
    return between(address, store, since=since, until=None)


def between(
    address: str, store: sa.Connection | None, since: str | None, until: str | None
) -> list[Loss]:
    """Return, by cause, the losses of the processes that recorded at some time in this period."""
    by_cause: dict[str, Loss] = {}
    for event in _latest_events(address, store):
        fields = lenient_json.obj(lenient_json.decode(event["attributes_json"] or "{}"))
        began_recording = str(fields.get("since", event["ts"]))
        if since and event["ts"] < since:
            continue
        if until and began_recording > until:
            continue
        cause = str(fields.get("cause"))
        loss = by_cause.setdefault(cause, Loss(ts="", spans=0, cause=cause))
        loss.ts = max(loss.ts, event["ts"])
        loss.spans += lenient_json.count(fields.get("spans")) or 0
    return list(by_cause.values())


def _latest_events(address: str, store: sa.Connection | None) -> list[Row]:
    """Return the event with the highest count of each marker, whether stored or still a file."""
    events: list[Row] = []
    if store is not None:
        stored = store.execute(spans.select().where(spans.c.trace_id == _TRACE_ID))
        events += [dict(row) for row in stored.mappings()]
    events += _events_of_markers(address).values()
    events.sort(key=lambda event: event["span_id"])
    by_marker = {event["span_id"][:_MARKER_ID_DIGITS]: event for event in events}
    return list(by_marker.values())


def _stem(address: str) -> str:
    """Return how the paths of a store's marker files begin."""
    return str(pending.folder_of(address)).removesuffix("-pending")


def _events_of_markers(address: str) -> dict[str, Row]:
    """Return an event for each of a store's marker files, by the file's path."""
    events = {}
    for path in glob.glob(f"{glob.escape(_stem(address))}-lost-*"):
        name = _MARKER_NAME.search(path)
        if name:
            events[path] = _event_row(name)
    return events


def _event_row(name: re.Match[str]) -> Row:
    count = int(name["count"])
    fields = {
        "spans": count,
        "cause": name["cause"].replace("-", " "),
        "since": timestamp(int(name["since_ns"] or name["ns"])),
    }
    return {
        "trace_id": _TRACE_ID,
        "span_id": f"{name['marker_id']}{count:08x}",
        "scope": "",
        "ts": timestamp(int(name["ns"])),
        "name": "lost",
        "kind": "event",
        "attributes_json": lenient_json.encode(fields),
    }
