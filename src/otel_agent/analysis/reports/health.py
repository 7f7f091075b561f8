"""What `otel-agent doctor` says of the store."""

import os
import time
from pathlib import Path
from typing import NamedTuple

from otel_agent import settings
from otel_agent.base import attributes as attr
from otel_agent.base.errors import NoStore, StoreError
from otel_agent.settings import Settings
from otel_agent.store.db.rows import timestamp
from otel_agent.store.db.snapshots import describe, snapshot
from otel_agent.store.read import sessions
from otel_agent.store.write import pending

_UNRECORDED_DAYS = 7


class DoctorLine(NamedTuple):
    name: str
    value: str
    note: str = ""
    ok: bool = True


def store_health(chosen: Settings) -> list[DoctorLine]:
    if chosen.db is None:
        return [DoctorLine("state", "none", "db is none")]
    if not settings.is_url(chosen.db):
        path = Path(chosen.db)
        folder = next(parent for parent in path.parents if parent.exists())
        if not folder.is_dir() or not all(os.access(place, os.W_OK) for place in (folder, path) if place.exists()):
            return [DoctorLine("state", "unusable", f"cannot write to {path if path.exists() else folder}", ok=False)]
    try:
        version, chats = describe(chosen.db)
    except NoStore:
        return [DoctorLine("state", "not there yet", "it is created at the first span")]
    except StoreError as error:
        return [DoctorLine("state", "unusable", str(error), ok=False)]
    state = DoctorLine("state", "ready", f"format {version}" if version else "it is migrated when it is first opened")
    size = [] if settings.is_url(chosen.db) else [DoctorLine("size", f"{os.path.getsize(chosen.db) / 1e6:.1f} MB")]
    folder = pending.folder_of(chosen.db)
    files = pending.waiting(folder)
    late = [DoctorLine("pending", f"{len(files)} files", f"in {folder}")] if files else []
    return [state, DoctorLine("chats", f"{chats:,}"), *size, *late, *_unrecorded(chosen.db)]


def _unrecorded(db: str) -> list[DoctorLine]:
    since = timestamp(time.time_ns() - _UNRECORDED_DAYS * 86_400 * 10**9)
    with snapshot(db) as store:
        events = sessions.events_named(store, attr.UNRECORDED_EVENT, since)
        missed = [one for one in events if one.fields.get("sure") or not sessions.has_calls(store, one.session_id)]
    last = {(one.fields.get("host", "a model host"), one.fields.get("library", "a library")): one.ts for one in missed}
    return [
        DoctorLine("unrecorded", host, f"a program talked to it through {library}, last on {ts[:10]}", ok=False)
        for (host, library), ts in last.items()
    ]
