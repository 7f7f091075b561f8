"""Shrinking a store whose disk is full. SQLite needs room even to delete, so the work is done on a copy elsewhere.

At every moment the store's path leads to a whole store, and every other process is locked out.
"""

import contextlib
import os
import shutil
import sqlite3
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from otel_agent.base.errors import StoreError

_LOCK_SECONDS = 5
_RETRY_SECONDS = 0.2  # in which a waiting writer notices that the path leads to another file


def shrink_a_copy(address: str, shrink: Callable[[str], None]) -> None:
    """`shrink` gets the copy's path. Raises StoreError."""
    path = Path(address).resolve()
    need = 2 * sum(os.path.getsize(name) for name in (path, f"{path}-wal") if os.path.exists(name))
    if shutil.disk_usage(tempfile.gettempdir()).free < need:
        advice = f"free a few megabytes, or set TMPDIR to a folder on another disk with {need / 1e6 + 1:,.0f} MB free"
        raise StoreError(f"the disk is full, and even deleting needs room; {advice}")
    copy = Path(tempfile.mkdtemp(prefix="otel-agent-"), path.name).resolve()
    try:
        with _alone(path) as original:
            _back_up(original, copy, path.stat())
            shrink(str(copy))
            with _alone(copy) as smaller:
                smaller.execute("VACUUM")
                _put_back(smaller, copy, original, path)
    except (OSError, sqlite3.Error) as error:
        where = (
            f"it is now a link to {copy}; move that file to a lasting place"
            if path.is_symlink()
            else "it is unchanged"
        )
        raise StoreError(
            f"the disk is full, and pruning a copy failed ({error}); {where}"
        ) from None
    finally:
        if not path.is_symlink():
            shutil.rmtree(copy.parent, ignore_errors=True)


def _put_back(
    smaller: sqlite3.Connection, copy: Path, original: sqlite3.Connection, path: Path
) -> None:
    draft, owner = Path(f"{path}-pruned"), path.stat()
    draft.unlink(missing_ok=True)
    draft.symlink_to(copy)  # a link takes no room, and frees the original's
    _replace(path, draft)
    original.close()
    for suffix in ("-wal", "-shm"):
        Path(f"{path}{suffix}").unlink(missing_ok=True)
    try:
        _back_up(smaller, draft, owner)
        _replace(path, draft)
    finally:
        draft.unlink(missing_ok=True)


def _replace(path: Path, new: Path) -> None:
    new.replace(path)
    time.sleep(_RETRY_SECONDS)


@contextlib.contextmanager
def _alone(path: Path) -> Iterator[sqlite3.Connection]:
    with contextlib.closing(
        sqlite3.connect(path, timeout=_LOCK_SECONDS, isolation_level=None)
    ) as connection:
        try:
            connection.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; COMMIT")
        except sqlite3.OperationalError as error:
            if error.sqlite_errorname.startswith("SQLITE_BUSY"):
                raise StoreError(
                    "the disk is full; free a few megabytes, or stop the programs that use it"
                ) from None
            raise
        yield connection


def _back_up(source: sqlite3.Connection, path: Path, like: os.stat_result) -> None:
    """Through SQLite, since closing a plain handle on the file would release its lock."""
    path.touch(like.st_mode & 0o777)
    with contextlib.closing(sqlite3.connect(path)) as target:
        target.executescript("PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = OFF")
        source.backup(target)
    path.chmod(like.st_mode & 0o777)
    with contextlib.suppress(PermissionError):
        os.chown(path, like.st_uid, like.st_gid)
