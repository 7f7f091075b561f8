"""Planning the changes that make some traces count each piece of work once, in its own chat."""

import copy
from collections.abc import Collection, Mapping

from otel_agent.store.db.rows import Key
from otel_agent.store.reconcile import membership, repeats, resumed_chats
from otel_agent.store.reconcile.changes import Demotion, Plan
from otel_agent.store.reconcile.same_response import Duplicate
from otel_agent.store.reconcile.trace_tree import CHAT, OTHER, Node, Trace


def plan_changes(
    stored: Mapping[str, Trace],
    duplicates: Collection[Duplicate],
    new_calls: Collection[Key],
    unnamed_session: str | None,
) -> Plan:
    """Return what has to change in some traces. It reads no store, and changes no argument.

    `duplicates` are calls with the same response, which may be in different traces.
    """
    # Each rule sees the traces as the rules before it have left them.
    traces = {trace_id: _copy_of(trace) for trace_id, trace in stored.items()}
    plan = Plan()
    for trace in traces.values():
        for rule in repeats.RULES:
            for repeat, kept in rule(trace):
                _demote(plan, repeat, kept)
        for paused, resumed in resumed_chats.find(trace):
            resumed_chats.merge(plan, paused, resumed)
            _demote(plan, resumed, None)

    for (repeat_trace, repeat_id), (kept_trace, kept_id) in duplicates:
        _demote(plan, traces[repeat_trace][repeat_id], traces[kept_trace][kept_id])

    for trace_id, trace in traces.items():
        membership.Assignment(plan, trace_id, trace, unnamed_session).run(new_calls)
    return plan


def _copy_of(trace: Trace) -> Trace:
    return Trace({span_id: copy.copy(node) for span_id, node in trace.items()})


def _demote(plan: Plan, repeat: Node, kept: Node | None) -> None:
    """Turn a repeat into a plain span, unless it or the copy that counts has become one already."""
    if repeat.kind is OTHER or (kept and kept.kind is OTHER):
        return
    for node in (repeat, kept):
        if node and node.kind is not CHAT:
            plan.add_up_again(node.trace_id, node.chat)

    heir_id = None
    if kept and _may_inherit(kept, repeat):
        heir_id = kept.id
        _inherit_links(kept, repeat)
    plan.demotions.append(Demotion(repeat, repeat.kind, repeat.id, heir_id))
    repeat.kind = OTHER
    repeat.id = None
    repeat.chat = None


def _may_inherit(kept: Node, repeat: Node) -> bool:
    """Whether the copy that counts may take what it lacks from the other.

    Our own rows are complete, and a failed attempt says nothing about the one that worked.
    """
    if not kept.from_library or not kept.id or not repeat.id:
        return False
    return repeat.has_no_span or bool(kept.error) == bool(repeat.error)


def _inherit_links(kept: Node, repeat: Node) -> None:
    """Pass on the keys by which a later rule finds the chat that resumes another."""
    if repeat.asks_key and (kept.asks_key is None or kept.has_lost_its_usage):
        kept.asks_key = repeat.asks_key
    if repeat.answers_key and (kept.answers_key is None or kept.has_lost_its_usage):
        kept.answers_key = repeat.answers_key
