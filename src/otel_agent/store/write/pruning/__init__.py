"""Deleting old chats, or those of one user or session, and the content that nothing uses any more.

`planning` only reads, and says what is to be deleted. `deleting` carries that plan out.
"""

from otel_agent.store.write.pruning.deleting import Progress, carry_out
from otel_agent.store.write.pruning.planning import (
    Plan,
    chats_shared_with_others,
    plan,
    plan_to_forget,
    runs_with_same_messages,
)

__all__ = [
    "Plan",
    "Progress",
    "carry_out",
    "chats_shared_with_others",
    "plan",
    "plan_to_forget",
    "runs_with_same_messages",
]
