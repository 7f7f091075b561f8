"""Showing the address of a store, which is a SQLite file's path or a PostgreSQL URL."""

import os
import re

# The password in "://user:password@host" or in "?password=...", with the text that leads up to it
_PASSWORD = re.compile(r"(?P<user>://[^:/]*:).*(?=@)|(?P<parameter>password=)[^&]*")


def is_url(db: str) -> bool:
    """Return whether the address is a PostgreSQL URL, and not the path of a file."""
    return db.startswith("postgresql://")


def without_password(db: str) -> str:
    """Return the address with `***` in place of its password."""
    return _PASSWORD.sub(r"\g<user>\g<parameter>***", db)


def shown_path(db: str) -> str:
    """Return the address as messages show it: relative if it is below the working directory."""
    if db.startswith(os.getcwd() + os.sep):
        return os.path.relpath(db)
    return without_password(db)
