"""Deleting from a store, and saying what went."""

import math
import os
import time
from collections.abc import Callable, Sequence
from typing import Literal

from msgspec import Struct

from otel_agent.analysis.words import count
from otel_agent.base.errors import Busy, Full, StoreError
from otel_agent.rules.budget_rules import BudgetRule
from otel_agent.settings import is_url
from otel_agent.store.db import migrations
from otel_agent.store.db.database import Database, open_database
from otel_agent.store.db.rows import as_text, timestamp
from otel_agent.store.db.snapshots import Snapshot, snapshot
from otel_agent.store.write import pending, pruning

# SQLite logs each page that it changes. Pruning goes in small steps, and this is room for one.
_MAX_LOG_BYTES = 64_000_000


class Pruned(Struct):
    """Holds what `prune` deleted, or would delete."""

    dry_run: bool
    before: str | None
    chats: int
    sessions: int
    freed_bytes: int
    runs: int  # of scenarios
    held_back_by_budgets: bool  # so `before` is the start of their period


class Forgotten(Struct):
    """Holds what `forget` erased, or would erase."""

    dry_run: bool
    chats: int
    sessions: int
    running_chats: int
    scenario_results: int
    shared_chats: int  # which also had calls of other users
    not_reached: list[str]  # where their text may still be


class NotErased(Exception):
    """Raised when the text may still be on the disk. The message says why, and what to do."""


def prune(
    path: str,
    before: str | None,
    keep: int | None,
    budgets: Sequence[BudgetRule],
    dry_run: bool,
    progress: pruning.Progress,
) -> Pruned:
    """Delete old chats, but none that a budget still counts."""
    budget_starts = [timestamp(rule.start_ns(time.time_ns())) for rule in budgets]
    counted_since = min(budget_starts, default=None)
    is_held_back = counted_since is not None and (before is None or counted_since < before)
    if is_held_back:
        before = counted_since
    with snapshot(path) as store:
        plan = pruning.plan(store, before, keep)
        is_ours = bool(migrations.version(store))
    size = _size(path)
    if not dry_run and (plan.chats or is_ours):
        _change(
            path,
            lambda database: pruning.carry_out(database, plan, progress),
            needed_bytes=min(size, _MAX_LOG_BYTES),
        )
    return Pruned(
        dry_run=dry_run,
        before=before,
        chats=len(plan.chats),
        sessions=plan.sessions,
        freed_bytes=max(0, size - _size(path)),
        runs=len(plan.runs),
        held_back_by_budgets=is_held_back,
    )


def forget(
    path: str,
    column: Literal["user_id", "session_id"],
    value: str,
    redact: Callable[[str], str],
    dry_run: bool,
    progress: pruning.Progress,
) -> Forgotten:
    """Erase a user or a session from the store. Raises NotErased."""
    value = as_text(value) or ""
    folder = pending.folder_of(path)
    if pending.waiting(folder):
        raise NotErased(
            f"Nothing was deleted, because the spans that wait in {folder} may be theirs too."
        )
    with snapshot(path) as store:
        plan = pruning.plan_to_forget(store, column, value)
        is_ours = bool(migrations.version(store))
        shared = pruning.chats_shared_with_others(store, plan)
        not_reached = [
            *_merged_ids(store, column, value, redact),
            *_scenario_runs(store, plan),
            *_copies(path),
        ]
    if not dry_run and (plan.chats or is_ours):
        _change(path, lambda database: _erase(database, plan, progress), needed_bytes=_size(path))
    return Forgotten(
        dry_run=dry_run,
        chats=len(plan.chats),
        sessions=plan.sessions,
        running_chats=plan.running,
        scenario_results=plan.results,
        shared_chats=shared,
        not_reached=not_reached,
    )


def _erase(database: Database, plan: pruning.Plan, progress: pruning.Progress) -> None:
    """Delete the rows, and rewrite the store so that their text is gone. Raises NotErased."""
    try:
        database.require_no_reader()
    except Busy as error:
        raise NotErased(
            f"Nothing was deleted, because {error}. Close that program, and run this again."
        ) from None
    pruning.carry_out(database, plan, progress)
    try:
        database.rewrite()
    except Busy as error:
        problem = f"The rows are deleted, but their text is still on the disk, because {error}."
        raise NotErased(f"{problem} Close that program, and run this again.") from None


def _merged_ids(
    store: Snapshot,
    column: Literal["user_id", "session_id"],
    value: str,
    redact: Callable[[str], str],
) -> list[str]:
    """Name the chats that format 5 or older stored under a redacted id, which people may share."""
    redacted = redact(value)
    if redacted == value:
        return []
    chats = len(pruning.plan_to_forget(store, column, redacted).chats)
    if not chats:
        return []
    return [
        f'{count(chats, "chat")} stored as "{redacted}", which may be anybody\'s; '
        "give that id to delete them all"
    ]


def _scenario_runs(store: Snapshot, plan: pruning.Plan) -> list[str]:
    """Name the scenario runs that quote the chats to be erased."""
    runs = pruning.runs_with_same_messages(store, plan)
    if not runs:
        return []
    numbers = ", ".join(map(str, runs))
    return [
        f"{count(len(runs), 'scenario run')} with one of their questions (run {numbers}), "
        "which `prune` can delete"
    ]


def _copies(path: str) -> list[str]:
    """Name the places outside the store's rows that may hold a copy."""
    copies = [
        "scenario files that were made from their chats, and runs that reword them",
        "exports, events files, backups, and spans that left over OTLP",
        "the search index of a server that is running, until it is restarted",
    ]
    if is_url(path):
        copies.append(
            "old row versions and the write-ahead log in PostgreSQL; "
            "VACUUM FULL removes the row versions"
        )
    return copies


def _change(path: str, work: Callable[[Database], None], needed_bytes: int) -> None:
    """Change the store. On a full disk, raise a StoreError that says how much room to free."""
    try:
        with open_database(path) as database:
            work(database)
    except Full:
        megabytes = math.ceil(needed_bytes / 1e6) + 1
        advice = f"free {megabytes:,} MB on it, and run this again"
        raise StoreError(f"the disk is full, and even deleting needs room; {advice}") from None


def _size(path: str) -> int:
    return sum(os.path.getsize(name) for name in (path, f"{path}-wal") if os.path.exists(name))
