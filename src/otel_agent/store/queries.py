"""Reading the store."""

from pathlib import Path
from typing import Any

import sqlalchemy as sa

from otel_agent.store.database import Database
from otel_agent.store.schema import llm_chats


def session_chats(path: str, session: str) -> list[Any]:
    """The session's rows of `llm_chats`, oldest first. Creates no file."""
    if not Path(path).exists():
        return []
    query = sa.select(llm_chats).where(llm_chats.c.session_id == session).order_by(llm_chats.c.ts, llm_chats.c.id)
    database = Database(path)
    try:
        return database.read(lambda connection: list(connection.execute(query)))
    finally:
        database.close()
