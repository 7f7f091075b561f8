"""What the change log needs to know about the tables of an application's SQLite database."""

import re
from collections.abc import Collection
from typing import Any

from msgspec import Struct

# The columns that may name a row for a person, the best first.
_LABEL_COLUMNS = (
    "title",
    "name",
    "label",
    "subject",
    "user_message",
    "summary",
    "description",
    "text",
    "content",
)
# Matches columns such as `password_hash`, `refreshToken`, `access_key` and `sshKey`.
_SECRET_COLUMN = re.compile(r"(?i:passw|secret|credential|cookie|token$|(api|_)key$)|[a-z]Key$")
_ID_COLUMN = re.compile(r"([a-z0-9]+)_id$")  # captures the `node` of `from_node_id`


def is_secret(column: str) -> bool:
    """Return whether a column's name suggests that its values must stay out of the log."""
    return _SECRET_COLUMN.search(column) is not None


class Link(Struct):
    """A column that refers to a row of another table, which has a label."""

    column: str
    target_table: str
    target_key: str
    target_label: str


class Schema:
    """Looks up the tables of a database through a DB-API cursor."""

    def __init__(self, cursor: Any) -> None:
        self._cursor = cursor
        names = self._names(
            "SELECT name FROM sqlite_master WHERE type = 'table' AND sql NOT LIKE 'CREATE VIRTUAL%'"
        )
        # SQLite ignores the case of names, so they are looked up in lower case.
        self.tables = {name.lower(): name for name in names if not name.startswith("sqlite_")}

    def _names(self, sql: str, *values: object) -> list[str]:
        return [name for (name,) in self._cursor.execute(sql, values).fetchall()]

    def columns(self, table: str) -> list[str]:
        return self._names("SELECT name FROM pragma_table_info(?)", table)

    def key_column(self, table: str) -> str:
        """Return the first column of a table's primary key, or `rowid` if it has none."""
        names = self._names("SELECT name FROM pragma_table_info(?) WHERE pk ORDER BY pk", table)
        if not names:
            return "rowid"
        return names[0]

    def label_column(self, table: str) -> str | None:
        """Return the column that best names a row for a person, if the table has one."""
        columns = {name.lower(): name for name in self.columns(table)}
        for name in _LABEL_COLUMNS:
            if name in columns:
                return columns[name]
        return None

    def links(self, table: str, logged_tables: Collection[str]) -> list[Link]:
        """Return a table's links to rows that have a label, except those whose key is a secret.

        A link is a foreign key, or a column named like `from_node_id` if `nodes` is logged.
        """
        query = 'SELECT "from", "table", "to" FROM pragma_foreign_key_list(?)'
        rows = self._cursor.execute(query, (table,)).fetchall()
        foreign_keys = {column: (target, key) for column, target, key in rows}

        links = []
        for column in self.columns(table):
            if column in foreign_keys:
                target, key = foreign_keys[column]
            else:
                target = _guess_target(column, logged_tables)
                key = None
            link = self._link(column, target, key)
            if link:
                links.append(link)
        return links

    def _link(self, column: str, target_name: str, key: str | None) -> Link | None:
        """Return a link to a table, if it is of use. The key defaults to the primary key."""
        target = self.tables.get(target_name.lower())
        if not target:
            return None
        label = self.label_column(target)
        key = key or self.key_column(target)
        if not label or is_secret(key):
            return None
        return Link(column, target_table=target, target_key=key, target_label=label)


def _guess_target(column: str, logged_tables: Collection[str]) -> str:
    """Return the logged table that a column is named after, or "" if there is none."""
    match = _ID_COLUMN.search(column.lower())
    if match and f"{match[1]}s" in logged_tables:
        return f"{match[1]}s"
    return ""
