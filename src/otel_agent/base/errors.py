"""What goes wrong with a store."""


class StoreError(Exception):
    """The store cannot be used. The message says why, and what to do."""


class NoStore(StoreError):
    pass


class Away(StoreError):
    """It may well work later."""


class Busy(Away):
    """Somebody else holds the lock."""


def of_the_driver(error: Exception, kind: type[StoreError] = StoreError) -> StoreError:
    """Only the first line: the others can quote a statement."""
    return kind(" ".join(str(getattr(error, "orig", error)).partition("\n")[0].split()))
