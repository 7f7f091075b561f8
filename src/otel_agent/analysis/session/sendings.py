"""How often each message was sent to the model, and what that cost."""

from collections import defaultdict

from msgspec import Struct

from otel_agent.analysis.session.histories import HistoryMessage, HistoryNode
from otel_agent.analysis.session.tree import Session
from otel_agent.store.read.records import CallRecord


class Sending(Struct):
    """Holds how often a message was sent, and what each of its characters has cost in all."""

    times: int = 0
    usd_per_character: float | None = 0.0

    def add(self, other: "Sending") -> None:
        self.times += other.times
        if self.usd_per_character is None or other.usd_per_character is None:
            self.usd_per_character = None
        else:
            self.usd_per_character += other.usd_per_character


def sendings(session: Session) -> dict[HistoryMessage, Sending]:
    """Count the sendings of each message. A call's input cost is shared among them by size."""
    histories = session.histories
    by_node: dict[HistoryNode, Sending] = defaultdict(Sending)
    by_message: dict[HistoryMessage, Sending] = defaultdict(Sending)
    for call, context in histories.of.items():
        once = Sending(times=1, usd_per_character=None)
        cost = _input_cost(call)
        if cost is not None:
            once.usd_per_character = cost / max(1, context.size)
        by_node[context.tip].add(once)
        for message in context.system:
            by_message[message].add(once)
    # A call that sent a message also sent all those before it.
    for node in reversed(histories.nodes):
        assert node.parent
        by_node[node.parent].add(by_node[node])
        by_message[node.message].add(by_node[node])
    return by_message


def _input_cost(call: CallRecord) -> float | None:
    """Return what a call's input cost, or None if that is unknown."""
    if call.all_input is not None and call.input_price is not None:
        return call.all_input * call.input_price / 1e6 - (call.cache_saved_usd or 0)
    if call.unpriced or call.estimated_cost_usd:
        return None
    return 0.0
