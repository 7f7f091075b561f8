"""Deleting from a store, and saying what went."""

import os
from typing import Literal

from msgspec import Struct

from otel_agent.base.errors import Full
from otel_agent.store.db import elsewhere, migrations
from otel_agent.store.db.database import open_database
from otel_agent.store.db.rows import text
from otel_agent.store.db.snapshots import snapshot
from otel_agent.store.write import pruning


class Pruned(Struct):
    dry_run: bool
    before: str | None
    chats: int
    sessions: int
    freed_bytes: int
    runs: int  # of scenarios


class Forgotten(Struct):
    dry_run: bool
    chats: int
    sessions: int
    running_chats: int
    scenario_results: int


def prune(path: str, before: str | None, keep: int | None, dry_run: bool, progress: pruning.Progress) -> Pruned:
    with snapshot(path) as store:
        plan, is_ours = pruning.plan(store, before, keep), bool(migrations.version(store))
    size = _size(path)
    if not dry_run and (plan.chats or is_ours):
        _carry_out(path, plan, progress)
    return Pruned(dry_run, before, len(plan.chats), plan.sessions, max(0, size - _size(path)), len(plan.runs))


def forget(
    path: str, column: Literal["user_id", "session_id"], value: str, dry_run: bool, progress: pruning.Progress
) -> Forgotten:
    with snapshot(path) as store:
        plan, is_ours = pruning.plan_to_forget(store, column, text(value) or ""), bool(migrations.version(store))
    if not dry_run and (plan.chats or is_ours):
        _carry_out(path, plan, progress)
    return Forgotten(dry_run, len(plan.chats), plan.sessions, plan.running, plan.results)


def _carry_out(path: str, plan: pruning.Plan, progress: pruning.Progress) -> None:
    def carry_out(address: str) -> None:
        with open_database(address) as database:
            pruning.carry_out(database, plan, progress)

    try:
        carry_out(path)
    except Full:
        elsewhere.shrink_a_copy(path, carry_out)


def _size(path: str) -> int:
    return sum(os.path.getsize(name) for name in (path, f"{path}-wal") if os.path.exists(name))
