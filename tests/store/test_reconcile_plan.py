"""The plan for a trace, which needs no store."""

import msgspec

from otel_agent.store.reconcile.changes import Placement
from otel_agent.store.reconcile.plan import plan_changes
from otel_agent.store.reconcile.trace_tree import CALL, CHAT, Node, Trace

TRACE = "0" * 16 + "0123456789abcdef"
STAND_IN = "fedcba9876543210"


def node(kind, span_id, parent=None, *, row=None, chat=None, scope="theirs", **columns):
    ts = "2026-01-31T09:00:00.000Z"
    fields = {"latency_ms": 500, "session_id": "s", "scope": scope} | columns
    return Node(kind, parent, chat, "chat", row, TRACE, span_id, ts, **fields)


def plan_for(*nodes):
    traces = {TRACE: Trace({one.span_id: one for one in nodes})}
    return plan_changes(traces, duplicates=[], new_calls=[], unnamed_session=None)


def test_a_call_whose_agent_has_not_come_gets_a_stand_in():
    plan = plan_for(node(CALL, "call", "agent", row=1))

    assert list(plan.placements.values()) == [Placement(STAND_IN, "s")]
    assert plan.chats[TRACE, STAND_IN]["status"] == "unknown"


def test_the_agent_takes_over_the_row_of_the_stand_in():
    plan = plan_for(
        node(CALL, "call", "agent", row=1, chat=STAND_IN),
        node(CHAT, STAND_IN, row=7, scope=None),
        node(CHAT, "agent"),
    )

    assert list(plan.placements.values()) == [Placement("agent", "s")]
    assert plan.renamed_stand_ins == {7: "agent"}
    assert (TRACE, STAND_IN) not in plan.chats


def test_of_two_nested_calls_the_inner_one_counts_and_the_input_stays_as_it_was():
    nodes = [
        node(CHAT, "agent", row=1),
        node(CALL, "outer", "agent", row=2, chat="agent", scope="a framework"),
        node(CALL, "inner", "outer", row=3, chat="agent"),
    ]
    before = [msgspec.structs.astuple(one) for one in nodes]

    (demotion,) = plan_for(*nodes).demotions

    assert demotion.span.span_id == "outer"
    assert demotion.heir_id == 3
    assert [msgspec.structs.astuple(one) for one in nodes] == before


def test_a_trace_that_is_in_order_needs_no_change():
    plan = plan_for(node(CHAT, "agent", row=1), node(CALL, "call", "agent", row=2, chat="agent"))

    assert not any(msgspec.structs.astuple(plan))
