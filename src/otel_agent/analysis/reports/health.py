"""What `otel-agent doctor` says of the store."""

import os
import time
from pathlib import Path
from typing import NamedTuple

from otel_agent import settings
from otel_agent.analysis.words import count
from otel_agent.base import attributes as attr
from otel_agent.base.errors import NoStore, StoreError
from otel_agent.settings import Settings
from otel_agent.store.db.rows import timestamp
from otel_agent.store.db.snapshots import check_every_page, describe, is_on_a_full_disk, snapshot
from otel_agent.store.read import loading, sessions
from otel_agent.store.write import losses, pending

_UNRECORDED_DAYS = 7
_MAX_CHECKED_BYTES = 500_000_000


class DoctorLine(NamedTuple):
    """Holds one line of the doctor's output."""

    name: str
    value: str
    note: str = ""
    ok: bool = True


def store_health(chosen: Settings) -> list[DoctorLine]:
    """Examine the store. The first line gives its state."""
    db = chosen.db
    if db is None:
        return [DoctorLine("state", "none", "db is none")]
    folder = pending.folder_of(db)
    pending_files = pending.waiting(folder)
    try:
        lines = _examine(db, is_suspect=bool(pending_files))
        with snapshot(db) as store:
            lost = losses.recent(db, store)
    except NoStore:
        lines = [DoctorLine("state", "not there yet", "it is created at the first span")]
        lost = losses.recent(db, None)
    except StoreError as error:
        lines = [DoctorLine("state", "unusable", str(error), ok=False)]
        lost = losses.recent(db, None)

    obstacle = _why_unwritable(db)
    if obstacle:
        lines[0] = DoctorLine("state", "unusable", obstacle, ok=False)
    if pending_files:
        lines.append(DoctorLine("pending", count(len(pending_files), "file"), f"in {folder}"))
    for loss in lost:
        note = f"{loss.cause}, last on {loss.ts[:10]}"
        lines.append(DoctorLine("lost", count(loss.spans, "span"), note, ok=False))
    return lines


def _why_unwritable(db: str) -> str | None:
    """Return what keeps a program from writing to a store's file, if anything does."""
    if settings.is_url(db):
        return None
    path = Path(db)
    folder = next(parent for parent in path.parents if parent.exists())
    existing = [place for place in (folder, path) if place.exists()]
    if not folder.is_dir() or not all(os.access(place, os.W_OK) for place in existing):
        return f"cannot write to {existing[-1]}"
    if is_on_a_full_disk(path):
        return "its disk is full; make room, or run `otel-agent prune`"
    return None


def _examine(db: str, *, is_suspect: bool) -> list[DoctorLine]:
    """Return the lines about a store that can be read. Raises StoreError.

    Checking a large file for damage is slow, so that is done only if it is suspect.
    """
    version, chats = describe(db)
    note = "it is migrated when it is first opened"
    if version:
        note = f"format {version}"
    lines = [DoctorLine("state", "ready", note), DoctorLine("chats", f"{chats:,}")]
    if not settings.is_url(db):
        size = os.path.getsize(db)
        if size and (is_suspect or size < _MAX_CHECKED_BYTES):
            check_every_page(db)
        lines.append(DoctorLine("size", f"{size / 1e6:.1f} MB"))
    return lines + _unrecorded(db)


def _unrecorded(db: str) -> list[DoctorLine]:
    """Return a line for each model host that a program lately called without being recorded."""
    since = timestamp(time.time_ns() - _UNRECORDED_DAYS * 86_400 * 10**9)
    last_seen = {}
    with snapshot(db) as store:
        for event in loading.events_named(store, attr.UNRECORDED_EVENT, since):
            fields = event.fields
            if fields.get("sure") or not sessions.has_calls(store, event.session_id):
                host = fields.get("host", "a model host")
                library = fields.get("library", "a library")
                last_seen[host, library] = event.ts
    lines = []
    for (host, library), ts in last_seen.items():
        note = f"a program talked to it through {library}, last on {ts[:10]}"
        lines.append(DoctorLine("unrecorded", host, note, ok=False))
    return lines
