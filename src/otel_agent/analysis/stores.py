"""Opening a store for the commands, which only hand a `Snapshot` on to a report."""

from otel_agent.store.db.database import open_database
from otel_agent.store.db.snapshots import Snapshot, snapshot, snapshot_or_empty
from otel_agent.store.write.pending import catch_up

__all__ = ["Snapshot", "catch_up", "prepare", "snapshot", "snapshot_or_empty"]


def prepare(path: str) -> None:
    """Create or migrate the store and mark its killed chats, as writers do. Raises StoreError."""
    with open_database(path) as database:
        database.read(lambda _: None)
