"""What is special about a store in PostgreSQL: its connections, transactions, locks and limits."""

import functools
import importlib
import os
import re
from collections.abc import Collection
from typing import Any, Literal
from urllib.parse import parse_qs

import sqlalchemy as sa

from otel_agent.base.errors import StoreError
from otel_agent.base.installation import how_to_install
from otel_agent.store.db.rows import Row

Access = Literal["read", "spans", "write"]

# The timeouts cut off a writer that stalls.
_BEGIN_WRITING = (
    "BEGIN ISOLATION LEVEL READ COMMITTED;\n"
    "SET LOCAL lock_timeout = '10s'; "
    "SET LOCAL idle_in_transaction_session_timeout = '60s'; "
    "SET LOCAL jit = off"
)
_BEGIN_READING = (
    "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; "
    "SET LOCAL jit = off; "
    "SET LOCAL lock_timeout = '10s'"
)

# Writers of spans share the store's lock, and then lock their traces. Any other writer has the
# store to itself.
_STORE_KEY = "hashtext('otel_agent'), hashtext(COALESCE(current_schema(), ''))"
_LOCK_STORE = f"SELECT pg_advisory_xact_lock({_STORE_KEY})"
_LOCK_STORE_SHARED = f"SELECT pg_advisory_xact_lock_shared({_STORE_KEY})"
_LOCK_EACH = (
    "SELECT CASE WHEN shared THEN pg_advisory_xact_lock_shared(key) "
    "ELSE pg_advisory_xact_lock(key) END\n"
    "FROM (SELECT hashtextextended(current_schema() || name, 0) AS key, shared\n"
    "  FROM unnest(%s::text[], %s::boolean[]) AS wanted (name, shared) ORDER BY 1) AS in_order"
)

# A setting in libpq's `options`, such as `-c search_path=agents` or `--search-path=agents`. In the
# value, a backslash escapes a space.
_SETTING = re.compile(r"(?<!\S)(?:-c\s*|--(?=search[_-]path=))([\w.-]+)=((?:\\.|\S)*)")
_ESCAPED_CHARACTER = re.compile(r"\\(.)")

_CONNECTION_DEFAULTS = {
    "connect_timeout": "5",
    "tcp_user_timeout": "30000",
    "keepalives_idle": "30",
}

_DEADLOCK_SQLSTATE = "40P01"
# The classes of SQLSTATE for a bad value, a violated constraint, and an exceeded limit
_DATA_SQLSTATE_CLASSES = ("22", "23", "54")

_INDEXED_COLUMNS = (
    "session_id",
    "user_id",
    "helper_name",
    "model",
    "request_model",
    "response_model",
    "scenario_id",
    "tool_name",
    "response_id",
)
_MAX_INDEXED_BYTES = 600  # an index's entry holds about 2,700
_CHARACTERS_THAT_ALWAYS_FIT = _MAX_INDEXED_BYTES // 4  # UTF-8 takes up to four bytes for each


def begin(address: str, access: Access) -> str:
    """Return the SQL that starts a transaction.

    It also applies the settings in the URL's `options`, such as the search path. A pooler refuses
    those at connecting, and may give each transaction to another connection.
    """
    settings = _setting_statements(address)
    if access == "read":
        return "; ".join([_BEGIN_READING, *settings])
    if access == "spans":
        return "; ".join([_BEGIN_WRITING, *settings, _LOCK_STORE_SHARED])
    return "; ".join([_BEGIN_WRITING, *settings, _LOCK_STORE])


def _setting_statements(address: str) -> list[str]:
    """Return a statement for each setting in `options`, which applies it to one transaction."""
    statements = []
    for written_name, escaped_value in _SETTING.findall(_options(address)):
        name = written_name.replace("-", "_")
        value = _ESCAPED_CHARACTER.sub(r"\1", escaped_value)
        statements.append(f"SELECT set_config({_literal(name)}, {_literal(value)}, true)")
    return statements


def _options(address: str) -> str:
    """Return libpq's `options`, from the URL or else from the environment."""
    query = parse_qs(address.partition("?")[2])
    if "options" in query:
        return " ".join(query["options"])
    return os.environ.get("PGOPTIONS", "")


def _literal(text: str) -> str:
    """Write text as SQL. It is in hex, which neither the server nor the driver can misread."""
    return f"convert_from(decode('{text.encode().hex()}', 'hex'), 'UTF8')"


def lock(connection: sa.Connection, names: Collection[str], shared: Collection[str] = ()) -> None:
    """Take exclusive locks on `names` and shared locks on `shared`, until the transaction ends.

    One call takes its locks in a fixed order. Two calls can still deadlock with another writer, and
    the transaction is then run again. On SQLite this does nothing.
    """
    if connection.dialect.name != "postgresql":
        return
    if names or shared:
        is_shared = [False] * len(names) + [True] * len(shared)
        connection.exec_driver_sql(_LOCK_EACH, ([*names, *shared], is_shared))


@functools.lru_cache(maxsize=8)
def engine(address: str) -> sa.Engine:
    """Return the engine for a URL. Raises StoreError if the URL is bad or the driver is missing."""
    numeric_loader = _numeric_loader()

    def on_connect(driver_connection: Any, _: object) -> None:
        driver_connection.adapters.register_loader("numeric", numeric_loader)

    try:
        created = _create_engine(address)
    except (ValueError, sa.exc.ArgumentError):
        raise StoreError(
            "it is no URL like postgresql://user:password@host:5432/database"
        ) from None
    # Otherwise our thread would import it, which could collide with a fork or the exit.
    importlib.import_module("encodings.idna")
    sa.event.listen(created, "connect", on_connect)
    return created


def _numeric_loader() -> type:
    """Return a psycopg loader that reads `numeric`, the type of sums, as an int or a float."""
    try:
        from psycopg.adapt import Loader
    except ImportError:
        raise StoreError(f"PostgreSQL needs a driver. {how_to_install('postgres')}") from None

    class NumericLoader(Loader):
        def load(self, data: Any) -> float:
            text = bytes(data)
            if text.lstrip(b"-").isdigit():
                return int(text)
            return float(text)

    return NumericLoader


def _create_engine(address: str) -> sa.Engine:
    url = sa.make_url(address)
    # `begin` applies the settings. The other options stay, as some hosts find the database by them.
    other_options = _SETTING.sub("", _options(address)).strip()
    return sa.create_engine(
        url.set(drivername="postgresql+psycopg", query=_CONNECTION_DEFAULTS | dict(url.query)),
        poolclass=sa.NullPool,
        isolation_level="AUTOCOMMIT",
        paramstyle="format",
        connect_args={
            "client_encoding": "utf8",
            "prepare_threshold": None,  # nothing is prepared, so that a pooler can stand between
            "options": other_options,
        },
        hide_parameters=True,
        logging_name="otel_agent",
        use_native_hstore=False,
    )


def check(connection: sa.Connection) -> None:
    """Raise StoreError unless the database is in UTF-8, and has the schema that we are to use."""
    query = "SELECT current_setting('server_encoding'), current_schema()"
    encoding, schema = connection.exec_driver_sql(query).one()
    if encoding != "UTF8":
        raise StoreError(
            f"its encoding is {encoding}, which cannot hold every prompt; "
            "create one with ENCODING 'UTF8'"
        )
    if schema is None:
        raise StoreError("the schema in its search_path does not exist; make it with CREATE SCHEMA")


def is_about_the_data(error: sa.exc.DBAPIError) -> bool:
    """Whether the server refused the values, so that sending them again cannot help."""
    if isinstance(error, sa.exc.DataError):
        return True
    return _sqlstate(error).startswith(_DATA_SQLSTATE_CLASSES)


def is_deadlock(error: sa.exc.DBAPIError) -> bool:
    return _sqlstate(error) == _DEADLOCK_SQLSTATE


def _sqlstate(error: sa.exc.DBAPIError) -> str:
    return getattr(error.orig, "sqlstate", None) or ""


def shorten_indexed_values(row: Row) -> None:
    """Shorten, in place, each indexed value of a row that would be too long for its index."""
    for name in _INDEXED_COLUMNS:
        value = row.get(name)
        if value and len(value) > _CHARACTERS_THAT_ALWAYS_FIT:
            row[name] = value.encode()[:_MAX_INDEXED_BYTES].decode(errors="ignore")
