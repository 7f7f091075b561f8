"""The store in PostgreSQL: its connections, its transactions and its limits."""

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

# A writer that stalls is cut off.
_BEGIN_WRITING = """BEGIN ISOLATION LEVEL READ COMMITTED;
SET LOCAL lock_timeout = '10s'; SET LOCAL idle_in_transaction_session_timeout = '60s'; SET LOCAL jit = off"""
_BEGIN_READING = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET LOCAL jit = off; SET LOCAL lock_timeout = '10s'"
# Writers of spans share this lock, and then lock their traces. Any other writer has the store to itself.
_LOCK_STORE = "SELECT pg_advisory_xact_lock{}(hashtext('otel_agent'), hashtext(COALESCE(current_schema(), '')))"
_LOCK_EACH = """SELECT CASE WHEN shared THEN pg_advisory_xact_lock_shared(key) ELSE pg_advisory_xact_lock(key) END
FROM (SELECT hashtextextended(current_schema() || name, 0) AS key, shared
  FROM unnest(%s::text[], %s::boolean[]) AS wanted (name, shared) ORDER BY 1) AS in_order"""
_DEADLOCK = "40P01"
# As libpq writes one in `options`, where a backslash escapes a space
_SETTING = re.compile(r"(?<!\S)(?:-c\s*|--(?=search[_-]path=))([\w.-]+)=((?:\\.|\S)*)")

_DEFAULTS = {"connect_timeout": "5", "tcp_user_timeout": "30000", "keepalives_idle": "30"}
_FAULTS_OF_THE_DATA = ("22", "23", "54")  # classes of SQLSTATE
_INDEXED = (
    "session_id",
    "user_id",
    "helper_name",
    "model",
    "request_model",
    "response_model",
    "scenario_id",
    "tool_name",
)
_MAX_INDEXED_BYTES = 600  # an index's entry holds about 2,700


def begin(address: str, access: Access) -> str:
    """The SQL that starts a transaction.

    It makes the settings of the URL's `options`, such as the search path. A pooler refuses those at connecting, and
    may give each transaction to another connection.
    """
    settings = [
        (name.replace("-", "_"), re.sub(r"\\(.)", r"\1", value))
        for name, value in _SETTING.findall(_options(address))
    ]
    made = [
        f"SELECT set_config({_literal(name)}, {_literal(value)}, true)" for name, value in settings
    ]
    lock = _LOCK_STORE.format("_shared" if access == "spans" else "")
    return "; ".join([_BEGIN_READING, *made] if access == "read" else [_BEGIN_WRITING, *made, lock])


def lock(connection: sa.Connection, names: Collection[str], shared: Collection[str] = ()) -> None:
    """Until the transaction ends. All writers take them in one order, so that none waits for another in a circle."""
    if connection.dialect.name == "postgresql" and (names or shared):
        connection.exec_driver_sql(
            _LOCK_EACH, ([*names, *shared], [False] * len(names) + [True] * len(shared))
        )


def _options(address: str) -> str:
    return " ".join(
        parse_qs(address.partition("?")[2]).get("options") or [os.environ.get("PGOPTIONS", "")]
    )


def _literal(text: str) -> str:
    """In hex, which neither the server nor the driver takes for anything else."""
    return f"convert_from(decode('{text.encode().hex()}', 'hex'), 'UTF8')"


@functools.lru_cache(maxsize=8)
def engine(address: str) -> sa.Engine:
    """Raises StoreError."""
    try:
        from psycopg.adapt import Loader
    except ImportError:
        raise StoreError(f"PostgreSQL needs a driver. {how_to_install('postgres')}") from None

    class Number(Loader):
        """Sums come as `numeric`."""

        def load(self, data: Any) -> float:
            return int(text) if (text := bytes(data)).lstrip(b"-").isdigit() else float(text)

    try:
        url = sa.make_url(address)
        options = _SETTING.sub(
            "", _options(address)
        ).strip()  # some hosts find the database by the rest
        made = sa.create_engine(
            url.set(drivername="postgresql+psycopg", query=_DEFAULTS | dict(url.query)),
            poolclass=sa.NullPool,
            isolation_level="AUTOCOMMIT",
            paramstyle="format",
            # Nothing is prepared, so that a pooler can stand between.
            connect_args={"client_encoding": "utf8", "prepare_threshold": None, "options": options},
            hide_parameters=True,
            logging_name="otel_agent",
            use_native_hstore=False,
        )
    except (ValueError, sa.exc.ArgumentError):
        raise StoreError(
            "it is no URL like postgresql://user:password@host:5432/database"
        ) from None
    importlib.import_module("encodings.idna")  # or the first connection would
    sa.event.listen(
        made,
        "connect",
        lambda connection, _: connection.adapters.register_loader("numeric", Number),
    )
    return made


def check(connection: sa.Connection) -> None:
    """Raises StoreError."""
    encoding, schema = connection.exec_driver_sql(
        "SELECT current_setting('server_encoding'), current_schema()"
    ).one()
    if encoding != "UTF8":
        raise StoreError(
            f"its encoding is {encoding}, which cannot hold every prompt; create one with ENCODING 'UTF8'"
        )
    if schema is None:
        raise StoreError("the schema in its search_path does not exist; make it with CREATE SCHEMA")


def is_about_the_data(error: sa.exc.DBAPIError) -> bool:
    state = getattr(error.orig, "sqlstate", None) or ""
    return isinstance(error, sa.exc.DataError) or state.startswith(_FAULTS_OF_THE_DATA)


def is_deadlock(error: sa.exc.DBAPIError) -> bool:
    return getattr(error.orig, "sqlstate", None) == _DEADLOCK


def fit(row: Row) -> None:
    for name in (*_INDEXED, "response_id"):
        if (value := row.get(name)) and len(value) > _MAX_INDEXED_BYTES // 4:
            row[name] = value.encode()[:_MAX_INDEXED_BYTES].decode(errors="ignore")
