"""The errors that a store can raise."""


class StoreError(Exception):
    """The store cannot be used. The message says why, and what to do."""


class NoStore(StoreError):
    """There is no store to open."""


class Unavailable(StoreError):
    """The store is unavailable for now, and a retry may well work."""


class Busy(Unavailable):
    """Another connection holds the store's lock."""


class Full(StoreError):
    """There is no room to write to the store."""


class Foreign(StoreError):
    """The database belongs to another program, so it will never take our spans."""


class Newer(StoreError):
    """A newer otel-agent has migrated the store."""


class Damaged(StoreError):
    """The file is corrupt, or is not a database."""

    def __init__(self, symptom: str) -> None:
        super().__init__(
            f"{symptom}. If it was a store, move it away, "
            "and a new one starts with the spans kept meanwhile. "
            "`sqlite3 OLD .recover | sqlite3 NEW` may save its rows"
        )


def from_driver_error(error: Exception, kind: type[StoreError] = StoreError) -> StoreError:
    """Convert a database driver's error to `Damaged`, to `Full`, or else to `kind`.

    Only the first line of the message is kept, because the others can quote a statement.
    """
    cause = getattr(error, "orig", error)  # SQLAlchemy wraps the driver's error
    first_line = str(cause).partition("\n")[0]
    message = " ".join(first_line.split())
    sqlite_code = getattr(cause, "sqlite_errorname", "")
    if sqlite_code.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
        return Damaged(message)
    if sqlite_code in ("SQLITE_FULL", "SQLITE_IOERR_SHMSIZE"):
        return Full("the disk is full")
    return kind(message)
