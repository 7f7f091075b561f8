"""Reading the store."""

from pathlib import Path
from typing import Any

import sqlalchemy as sa

from otel_agent.store.database import Database
from otel_agent.store.schema import llm_chats


def recorded_chats(path: str, run_id: str) -> list[Any]:
    """The rows of `llm_chats` from one `otel-agent run`, oldest first. Creates no file."""
    if not Path(path).exists():
        return []
    query = sa.select(llm_chats).where(llm_chats.c.run_id == run_id).order_by(llm_chats.c.ts, llm_chats.c.id)
    database = Database(path)
    try:
        return database.read(lambda connection: list(connection.execute(query)))
    finally:
        database.close()
