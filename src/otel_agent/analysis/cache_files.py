"""The files in which the results of an analysis are kept for the next look.

They are in the user's cache folder, so a store is never written by its readers. They hold figures
and the names of tools, agents and models, but no message, user or session id.
"""

import contextlib
import hashlib
import os
import sqlite3
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType

import platformdirs

from otel_agent import settings
from otel_agent.base.errors import StoreError

Progress = Callable[[int, int], None]  # gets the numbers of chats that are done, and of all

AMONG = "IN (SELECT value FROM json_each(?))"  # takes a JSON array
_UNUSED_SECONDS = 30 * 86_400  # after which the file of another store is deleted


@contextlib.contextmanager
def opened(
    subject: str, address: str, *, tables: str, depends_on: object
) -> Iterator[sqlite3.Connection]:
    """Open the file for a subject, such as "findings", and a store. Raises StoreError.

    When `depends_on` changes, as with new code or settings, that is another file.
    """
    if not settings.is_url(address):
        address = os.path.realpath(address)
    name = hashlib.sha256(ascii((address, depends_on, tables)).encode()).hexdigest()[:24]
    path = platformdirs.user_cache_path("otel-agent") / subject / f"{name}.sqlite"
    try:
        _create(path)
        connection = _connect(str(path), tables)
    except (OSError, sqlite3.DatabaseError) as error:  # as in a read-only container
        _delete_if_damaged(path, error)
        connection = _connect(":memory:", tables)
    try:
        with contextlib.closing(connection):
            yield connection
    except sqlite3.DatabaseError as error:
        _delete_if_damaged(path, error)
        raise StoreError(f"the cache of {subject} at {path} failed ({error}); try again") from None


def code_version(*packages: ModuleType) -> int:
    """Return when the code of some packages last changed."""
    files = (file for package in packages for file in Path(package.__path__[0]).glob("*.py"))
    return max((file.stat().st_mtime_ns for file in files), default=0)


def _connect(place: str, tables: str) -> sqlite3.Connection:
    connection = sqlite3.connect(place, timeout=10)
    connection.executescript(tables)
    return connection


def _delete_if_damaged(path: Path, error: Exception) -> None:
    if type(error) is sqlite3.DatabaseError:
        path.unlink(missing_ok=True)


def _create(path: Path) -> None:
    """Create the file or note its use. A new one takes the place of those that are long unused."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists():
        for other in path.parent.iterdir():
            if other.stat().st_mtime < time.time() - _UNUSED_SECONDS:
                other.unlink()
    path.touch(mode=0o600)
