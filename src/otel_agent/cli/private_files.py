"""Files that hold users' text, and that only their owner may read."""

import os
import stat
from typing import IO

import click

_OWNER_ONLY = 0o600


def open_private(path: str, mode: str) -> IO[bytes]:
    """Open a file to write bytes, or stdout for "-". A file that exists becomes private too. Raises OSError."""
    if path == "-":
        return click.open_file(path, "wb")
    file = open(path, mode, opener=lambda name, flags: os.open(name, flags, _OWNER_ONLY))  # noqa: SIM115
    if stat.S_ISREG(os.fstat(file.fileno()).st_mode):  # not a pipe, or /dev/null
        os.chmod(path, _OWNER_ONLY)
    return file
