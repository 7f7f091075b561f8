"""Pruning a store, and saying what went."""

import os

from msgspec import Struct

from otel_agent.store.db import migrations
from otel_agent.store.db.database import open_database
from otel_agent.store.db.snapshots import snapshot
from otel_agent.store.write import pruning


class Pruned(Struct):
    dry_run: bool
    before: str | None
    chats: int
    sessions: int
    freed_bytes: int


def prune(path: str, before: str | None, keep: int | None, dry_run: bool, progress: pruning.Progress) -> Pruned:
    with snapshot(path) as store:
        plan, is_ours = pruning.plan(store, before, keep), bool(migrations.version(store))
    size = _size(path)
    if not dry_run and (plan.chats or is_ours):
        with open_database(path) as database:
            pruning.carry_out(database, plan, progress)
    return Pruned(dry_run, before, len(plan.chats), plan.sessions, max(0, size - _size(path)))


def _size(path: str) -> int:
    return sum(os.path.getsize(name) for name in (path, f"{path}-wal") if os.path.exists(name))
