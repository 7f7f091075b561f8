"""The store in PostgreSQL: connections, and the view and triggers that SQLite has in its own SQL."""

import functools
import importlib
from typing import Any

import sqlalchemy as sa

from otel_agent.base.errors import StoreError
from otel_agent.store.db.migrations import triggers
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


_NOW = """to_char(clock_timestamp() AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.MS"Z"')"""
_PREVIEWS = {role: f"left(NEW.{role}_message, {triggers.PREVIEW})" for role in ("user", "assistant")}
_SNAPSHOT = [f"'{name}', NEW.{name}" for name in triggers.CHAT_FIGURES]
_SNAPSHOT += ["'tools_used', otel_agent_json(NEW.tools_used_json)"]
_SNAPSHOT += [f"'{role}_preview', {value}" for role, value in _PREVIEWS.items()]
_HELPER = f"COALESCE(left(NEW.helper_name, {triggers.PREVIEW}), 'chat')"

AROUND_THE_TABLES = [
    """CREATE FUNCTION otel_agent_json(value text) RETURNS json LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN RETURN value::json; EXCEPTION WHEN data_exception THEN RETURN to_json(value); END $$""",
    f"ALTER TABLE logs ALTER ts SET DEFAULT {_NOW}",
    "CREATE INDEX idx_logs_ts ON logs (ts)",
    f"""CREATE FUNCTION otel_agent_prune_logs() RETURNS trigger LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN DELETE FROM logs WHERE id <= (SELECT max(id) - {triggers.KEPT} FROM logs); RETURN NULL; END $$""",
    "CREATE TRIGGER trg_logs_prune AFTER INSERT ON logs EXECUTE FUNCTION otel_agent_prune_logs()",
    f"CREATE VIEW logs_v AS {triggers.VIEW}",
    f"""CREATE FUNCTION otel_agent_log_chat() RETURNS trigger LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
  INSERT INTO logs (table_name, action, row_id, summary, snapshot_json, enriched_summary)
  VALUES ('llm_chats', TG_OP, NEW.id, {_HELPER} || COALESCE(' ' || NEW.status, ''),
    json_build_object({", ".join(_SNAPSHOT)})::text,
    {_HELPER} || COALESCE(': ' || {_PREVIEWS["user"]}, '') || COALESCE(' -> ' || {_PREVIEWS["assistant"]}, ''));
  RETURN NULL;
END $$""",
    "CREATE TRIGGER trg_logs_llm_chats_insert AFTER INSERT ON llm_chats FOR EACH ROW "
    "EXECUTE FUNCTION otel_agent_log_chat()",
    "CREATE TRIGGER trg_logs_llm_chats_update AFTER UPDATE ON llm_chats FOR EACH ROW "
    f"WHEN ({triggers.CHAT_HAS_ENDED.replace('IS NOT', 'IS DISTINCT FROM')}) EXECUTE FUNCTION otel_agent_log_chat()",
]
