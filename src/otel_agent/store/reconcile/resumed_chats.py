"""The rule for a run that paused for a person, and so comes as two agent spans.

The second becomes a part of the first.
"""

from collections.abc import Hashable, Iterator

from otel_agent.store.db.rows import latency_columns
from otel_agent.store.reconcile.changes import AnswerSource, Plan
from otel_agent.store.reconcile.trace_tree import CALL, CHAT, TOOL, Node, Trace


def find(trace: Trace) -> Iterator[tuple[Node, Node]]:
    """Yield each chat with the one that resumes it. The caller merges a pair before the next."""
    if sum(chat.from_library for chat in trace.of(CHAT)) < 2:
        return
    waiting: dict[Hashable, Node] = {}
    for step in sorted(trace.of(CALL, TOOL), key=lambda node: node.start_us):
        earlier = waiting.get(step.answers_key or _tool_key(step))
        if earlier:
            paused = _outermost_agent(trace, earlier)
            resumed = _outermost_agent(trace, step)
            if paused and resumed and paused.start_us < resumed.start_us:
                yield paused, resumed
        if step.asks_key:
            waiting[step.asks_key] = step
        elif step.tool_call_id and step.success is None:
            waiting[_tool_key(step)] = step


def _tool_key(step: Node) -> Hashable:
    return step.tool_call_id, step.name


def _outermost_agent(trace: Trace, step: Node) -> Node | None:
    """Return the request that a step belongs to, if another library recorded that."""
    chats = trace.chats_above(step)
    if chats and chats[-1].from_library:
        return chats[-1]
    return None


def merge(plan: Plan, paused: Node, resumed: Node) -> None:
    """Give the paused chat the end and the answer of the one that resumed it."""
    roles = [role for role in (paused.borrows or "").split() if role != "assistant"]
    if "assistant" in (resumed.borrows or ""):
        roles.append("assistant")
    waited_ms = (paused.waited_ms or 0) + max(0, resumed.start_us - paused.end_us) // 1000
    lasted_us = max(paused.end_us, resumed.end_us) - paused.start_us
    columns = {
        "status": resumed.status,
        "success": resumed.success,
        "error": resumed.error,
        "borrows": " ".join(roles),
        "waited_ms": waited_ms,
        **latency_columns(lasted_us - 1000 * waited_ms),
    }
    for name, value in columns.items():
        setattr(paused, name, value)
    plan.change_chat(paused.key, columns)
    plan.chats.pop(resumed.key, None)
    plan.answers[paused.key] = plan.answers.pop(resumed.key, AnswerSource(resumed.key, resumed.id))
    resumed.parent = paused.span_id
