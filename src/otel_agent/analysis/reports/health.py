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
    name: str
    value: str
    note: str = ""
    ok: bool = True


def store_health(chosen: Settings) -> list[DoctorLine]:
    if (db := chosen.db) is None:
        return [DoctorLine("state", "none", "db is none")]
    folder = pending.folder_of(db)
    files = pending.waiting(folder)
    late = [DoctorLine("pending", count(len(files), "file"), f"in {folder}")] if files else []
    try:
        lines = _readable(db, is_suspect=bool(files))
        with snapshot(db) as store:
            lost = losses.recent(db, store)
    except NoStore:
        lines, lost = (
            [DoctorLine("state", "not there yet", "it is created at the first span")],
            losses.recent(db, None),
        )
    except StoreError as error:
        lines, lost = (
            [DoctorLine("state", "unusable", str(error), ok=False)],
            losses.recent(db, None),
        )
    told = [
        DoctorLine("lost", count(one.spans, "span"), f"{one.cause}, last on {one.ts[:10]}", False)
        for one in lost
    ]
    return [_unwritable(db) or lines[0], *lines[1:], *late, *told]


def _unwritable(db: str) -> DoctorLine | None:
    if settings.is_url(db):
        return None
    path = Path(db)
    folder = next(parent for parent in path.parents if parent.exists())
    if not folder.is_dir() or not all(
        os.access(place, os.W_OK) for place in (folder, path) if place.exists()
    ):
        return DoctorLine(
            "state", "unusable", f"cannot write to {path if path.exists() else folder}", ok=False
        )
    advice = "its disk is full; make room, or run `otel-agent prune`"
    return DoctorLine("state", "unusable", advice, ok=False) if is_on_a_full_disk(path) else None


def _readable(db: str, is_suspect: bool) -> list[DoctorLine]:
    """Raises StoreError."""
    version, chats = describe(db)
    state = DoctorLine(
        "state",
        "ready",
        f"format {version}" if version else "it is migrated when it is first opened",
    )
    size = None if settings.is_url(db) else os.path.getsize(db)
    if size and (is_suspect or size < _MAX_CHECKED_BYTES):
        check_every_page(db)
    sizes = [] if size is None else [DoctorLine("size", f"{size / 1e6:.1f} MB")]
    return [state, DoctorLine("chats", f"{chats:,}"), *sizes, *_unrecorded(db)]


def _unrecorded(db: str) -> list[DoctorLine]:
    since = timestamp(time.time_ns() - _UNRECORDED_DAYS * 86_400 * 10**9)
    with snapshot(db) as store:
        events = loading.events_named(store, attr.UNRECORDED_EVENT, since)
        missed = [
            one
            for one in events
            if one.fields.get("sure") or not sessions.has_calls(store, one.session_id)
        ]
    last = {
        (one.fields.get("host", "a model host"), one.fields.get("library", "a library")): one.ts
        for one in missed
    }
    return [
        DoctorLine(
            "unrecorded",
            host,
            f"a program talked to it through {library}, last on {ts[:10]}",
            ok=False,
        )
        for (host, library), ts in last.items()
    ]
