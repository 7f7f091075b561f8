"""Opening the store to write it, and running transactions on it. Readers use `snapshots`."""

from otel_agent.settings import is_url
from otel_agent.store.db.database.base import Database
from otel_agent.store.db.database.postgres_server import PostgresServer
from otel_agent.store.db.database.sqlite_file import SqliteFile

__all__ = ["Database", "open_database"]


def open_database(address: str, patience: float = 10) -> Database:
    """Return the store at a path or a URL. It connects only when it is first used.

    `patience` is how many seconds to wait for a file's lock while its holder writes nothing.
    """
    if is_url(address):
        return PostgresServer(address)
    return SqliteFile(address, patience)
