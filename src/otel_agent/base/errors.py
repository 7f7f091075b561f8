"""What goes wrong with a store."""


class StoreError(Exception):
    """The store cannot be used. The message says why, and what to do."""


class NoStore(StoreError):
    pass


class Away(StoreError):
    """It may well work later."""


class Busy(Away):
    """Somebody else holds the lock."""


class Full(StoreError):
    pass


class Foreign(StoreError):
    """It is another program's database, so it will never take our spans."""


class Newer(StoreError):
    """A newer otel-agent has migrated it."""


class Damaged(StoreError):
    def __init__(self, symptom: str) -> None:
        super().__init__(
            f"{symptom}. If it was a store, move it away, and a new one starts with the spans kept meanwhile. "
            "`sqlite3 OLD .recover | sqlite3 NEW` may save its rows"
        )


def of_the_driver(error: Exception, kind: type[StoreError] = StoreError) -> StoreError:
    """Only the first line: the others can quote a statement."""
    cause = getattr(error, "orig", error)
    message, name = (
        " ".join(str(cause).partition("\n")[0].split()),
        getattr(cause, "sqlite_errorname", ""),
    )
    if name.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
        return Damaged(message)
    return (
        Full("the disk is full")
        if name in ("SQLITE_FULL", "SQLITE_IOERR_SHMSIZE")
        else kind(message)
    )
