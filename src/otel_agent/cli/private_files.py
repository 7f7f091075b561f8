"""Files that hold users' text, and that only their owner may read."""

import os
import stat
from typing import IO

import click

OWNER_ONLY = 0o600


def open_private(path: str, mode: str, *, keeps_mode: bool = False) -> IO[bytes]:
    """Open a file to write bytes, or stdout for "-". Raises OSError.

    A file that exists already becomes private too, unless it `keeps_mode`.
    """
    if path == "-":
        return click.open_file(path, "wb")
    file = open(path, mode, opener=_create_private)  # noqa: SIM115
    is_regular = stat.S_ISREG(os.fstat(file.fileno()).st_mode)  # not a pipe, or /dev/null
    if is_regular and not keeps_mode:
        os.chmod(path, OWNER_ONLY)
    return file


def _create_private(path: str, flags: int) -> int:
    return os.open(path, flags, OWNER_ONLY)
