"""What a command needs in order to say which chats it means, and how to group them."""

from otel_agent.rules.budget_rules import ATTRIBUTE_PREFIX
from otel_agent.store.read.filters import Condition
from otel_agent.store.read.groups import GROUPINGS, PER_CHAT, TESTS
from otel_agent.store.read.periods import TIME_UNITS, Period

__all__ = [
    "ATTRIBUTE_PREFIX",
    "GROUPINGS",
    "PER_CHAT",
    "TESTS",
    "TIME_UNITS",
    "Condition",
    "Period",
]
