"""Deleting the rows of chats."""

from collections.abc import Iterable

import sqlalchemy as sa

from otel_agent.store.db.schema import llm_chats, logs
from otel_agent.store.db.statements import among, batches

_DELETE_CHATS = llm_chats.delete().where(among(llm_chats.c.id))
_DELETE_LOG_ENTRIES = logs.delete().where(logs.c.table_name == "llm_chats", among(logs.c.row_id))


def delete_chats(connection: sa.Connection, chat_ids: Iterable[int]) -> None:
    """Delete chats, and their entries in the change log, which hold some of their text.

    Their calls, tool calls and other spans stay.
    """
    for batch in batches(chat_ids):
        connection.execute(_DELETE_CHATS, {"values": batch})
        connection.execute(_DELETE_LOG_ENTRIES, {"values": batch})
