"""Pruning a store, and saying what went."""

import os

from msgspec import Struct

from otel_agent.base.errors import Full
from otel_agent.store.db import elsewhere, migrations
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

    def carry_out(address: str) -> None:
        with open_database(address) as database:
            pruning.carry_out(database, plan, progress)

    if not dry_run and (plan.chats or is_ours):
        try:
            carry_out(path)
        except Full:
            elsewhere.shrink_a_copy(path, carry_out)
    return Pruned(dry_run, before, len(plan.chats), plan.sessions, max(0, size - _size(path)))


def _size(path: str) -> int:
    return sum(os.path.getsize(name) for name in (path, f"{path}-wal") if os.path.exists(name))
