"""The store in PostgreSQL: its connections, its transactions and its limits."""

import functools
import importlib
from typing import Any

import sqlalchemy as sa

from otel_agent.base.errors import StoreError
from otel_agent.store.db.rows import Row

# One writer at a time, as in SQLite: totals are derived from rows that other servers write, and readers that follow
# the store count on ids coming in order. A writer that stalls is cut off.
BEGIN_WRITING = """BEGIN ISOLATION LEVEL READ COMMITTED;
SET LOCAL lock_timeout = '10s'; SET LOCAL idle_in_transaction_session_timeout = '60s'; SET LOCAL jit = off;
SELECT pg_advisory_xact_lock(hashtext('otel_agent'), hashtext(COALESCE(current_schema(), '')))"""
BEGIN_READING = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET LOCAL jit = off; SET LOCAL lock_timeout = '10s'"

_DEFAULTS = {"connect_timeout": "5", "tcp_user_timeout": "30000", "keepalives_idle": "30"}
_FAULTS_OF_THE_DATA = ("22", "23", "54")  # classes of SQLSTATE
_INDEXED = ("session_id", "helper_name", "model", "request_model", "response_model", "scenario_id", "tool_name")
_MOST_INDEXED_BYTES = 600  # an index's entry holds about 2,700


@functools.lru_cache(maxsize=8)
def engine(address: str) -> sa.Engine:
    """Raises StoreError."""
    try:
        from psycopg.adapt import Loader
    except ImportError:
        raise StoreError("PostgreSQL needs a driver: pip install 'otel-agent[postgres]'") from None

    class Number(Loader):
        """Sums come as `numeric`."""

        def load(self, data: Any) -> float:
            return int(text) if (text := bytes(data)).lstrip(b"-").isdigit() else float(text)

    try:
        url = sa.make_url(address)
        made = sa.create_engine(
            url.set(drivername="postgresql+psycopg", query=_DEFAULTS | dict(url.query)),
            poolclass=sa.NullPool,
            isolation_level="AUTOCOMMIT",
            paramstyle="format",
            connect_args={"client_encoding": "utf8", "prepare_threshold": None},  # so that a pooler can stand between
            hide_parameters=True,
            logging_name="otel_agent",
            use_native_hstore=False,
        )
    except (ValueError, sa.exc.ArgumentError):
        raise StoreError("it is no URL like postgresql://user:password@host:5432/database") from None
    importlib.import_module("encodings.idna")  # or the first connection would
    sa.event.listen(made, "connect", lambda connection, _: connection.adapters.register_loader("numeric", Number))
    return made


def check(connection: sa.Connection) -> None:
    """Raises StoreError."""
    encoding, schema = connection.exec_driver_sql("SELECT current_setting('server_encoding'), current_schema()").one()
    if encoding != "UTF8":
        raise StoreError(f"its encoding is {encoding}, which cannot hold every prompt; create one with ENCODING 'UTF8'")
    if schema is None:
        raise StoreError("the schema in its search_path does not exist; make it with CREATE SCHEMA")


def is_about_the_data(error: sa.exc.DBAPIError) -> bool:
    state = getattr(error.orig, "sqlstate", None) or ""
    return isinstance(error, sa.exc.DataError) or state.startswith(_FAULTS_OF_THE_DATA)


def fit(row: Row) -> None:
    for name in (*_INDEXED, "response_id"):
        if (value := row.get(name)) and len(value) > _MOST_INDEXED_BYTES // 4:
            row[name] = value.encode()[:_MOST_INDEXED_BYTES].decode(errors="ignore")
