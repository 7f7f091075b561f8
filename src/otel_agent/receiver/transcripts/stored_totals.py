"""Adding up all that a store has from transcripts."""

import sqlalchemy as sa
from msgspec import Struct

from otel_agent.base.attributes import TRANSCRIPT_SCOPE
from otel_agent.store.db.schema import llm_chats
from otel_agent.store.read import totals
from otel_agent.store.read.filters import starts_with


class StoredTotals(Struct):
    first_ts: str
    chats: int
    llm_calls: int
    cost_usd: float | None  # at list prices
    unpriced_calls: int  # whose cost is unknown, or known only in part


def read(connection: sa.Connection) -> StoredTotals | None:
    """Return the totals, or None if the store has no chat from a transcript."""
    is_imported = starts_with(llm_chats.c.scope, TRANSCRIPT_SCOPE)
    first_ts = connection.scalar(sa.select(sa.func.min(llm_chats.c.ts)).where(is_imported))
    if first_ts is None:
        return None
    found = totals.of_chats(connection, [is_imported])
    return StoredTotals(
        first_ts, found.chats, found.llm_calls or 0, found.cost_usd, found.unpriced_calls
    )
