"""How often each message was sent to the model, and what that cost."""

from collections import defaultdict

from msgspec import Struct

from otel_agent.analysis.session.histories import HistoryNode, Said
from otel_agent.analysis.session.tree import Session
from otel_agent.store.read.records import CallRecord


class Sending(Struct):
    times: int = 0
    usd_a_character: float | None = 0.0  # over all those times

    def add(self, other: "Sending") -> None:
        self.times += other.times
        known = self.usd_a_character is not None and other.usd_a_character is not None
        self.usd_a_character = (
            (self.usd_a_character or 0) + (other.usd_a_character or 0) if known else None
        )


def sendings(session: Session) -> dict[Said, Sending]:
    """Each call's input cost is shared among its messages by their size."""
    histories = session.histories
    below: dict[HistoryNode, Sending] = defaultdict(Sending)
    sent: dict[Said, Sending] = defaultdict(Sending)
    for call, context in histories.of.items():
        cost = input_cost(call)
        once = Sending(1, None if cost is None else cost / max(1, context.size))
        below[context.tip].add(once)
        for said in context.system:
            sent[said].add(once)
    for node in reversed(histories.nodes):
        assert node.parent
        below[node.parent].add(below[node])
        sent[node.said].add(below[node])
    return sent


def input_cost(call: CallRecord) -> float | None:
    if call.all_input is None or call.input_price is None:
        return None if call.unpriced or call.estimated_cost_usd else 0.0
    return call.all_input * call.input_price / 1e6 - (call.cache_saved_usd or 0)
