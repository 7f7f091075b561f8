"""Format 2: in PostgreSQL, the `chats` view holds only JSON that every query can read.

PostgreSQL takes `\\u0000` and half a surrogate pair as JSON, and then fails any query that looks inside it.
"""

import sqlalchemy as sa

_AS_JSON = r"""CREATE OR REPLACE FUNCTION otel_agent_json(value text) RETURNS json LANGUAGE plpgsql IMMUTABLE AS $body$
DECLARE readable text := regexp_replace(value, $$(?<!\\)((?:\\\\)*)\\u0000$$, $$\1\\u2400$$, 'g');
BEGIN
  PERFORM readable::jsonb;
  RETURN readable::json;
EXCEPTION WHEN data_exception OR program_limit_exceeded THEN RETURN to_json(value);
END $body$"""


def extend(metadata: sa.MetaData) -> None:
    pass


def statements(is_postgres: bool) -> list[str]:
    return [_AS_JSON] * is_postgres
