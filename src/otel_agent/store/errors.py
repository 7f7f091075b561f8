"""What goes wrong with a store."""

import sqlalchemy as sa


class StoreError(Exception):
    """The store cannot be used. The message says why, and what to do."""


class NoStore(StoreError):
    pass


def of_the_driver(error: sa.exc.DBAPIError) -> StoreError:
    """Only the first line: the others can quote a statement."""
    return StoreError(" ".join(str(error.orig).partition("\n")[0].split()))
