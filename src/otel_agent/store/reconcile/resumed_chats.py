"""A run that paused for a person comes as two agent spans. The second becomes a part of the first."""

from collections.abc import Iterator

from otel_agent.store.db.rows import Row, latency
from otel_agent.store.db.schema import llm_calls, llm_chats, tool_calls
from otel_agent.store.reconcile.trace_tree import StoredSpan, Trace


def find(trace: Trace) -> Iterator[tuple[StoredSpan, StoredSpan]]:
    """A chat and the one that resumes it. The caller merges each pair before it takes the next."""
    if sum(chat.from_library for chat in trace.of(llm_chats)) < 2:
        return

    def outermost(node: StoredSpan) -> StoredSpan | None:
        return next(
            (above for above in reversed(list(trace.above(node))) if above.table is llm_chats), None
        )

    waiting: dict[object, StoredSpan] = {}
    for node in sorted(trace.of(llm_calls, tool_calls), key=lambda node: node.start_us):
        tool = node.tool_call_id and (node.tool_call_id, node.name)
        if earlier := waiting.get(node.answers_key or tool):
            first, second = outermost(earlier), outermost(node)
            if (
                first
                and second
                and first.from_library
                and second.from_library
                and first.start_us < second.start_us
            ):
                yield first, second
        if key := node.asks_key or (node.success is None and tool):
            waiting[key] = node


def merged(first: StoredSpan, second: StoredSpan, second_row: Row) -> Row:
    """What changes in the first chat, whose node is updated too."""
    borrows = [role for role in (first.borrows or "").split() if role != "assistant"]
    first.borrows = " ".join(borrows + ["assistant"] * ("assistant" in (second.borrows or "")))
    took = latency(max(first.end_us, second.end_us) - first.start_us)
    first.latency_ms, first.latency_extra_us = took.values()
    ending = {
        name: second_row[name] for name in ("status", "success", "error", "assistant_message")
    }
    return ending | took | {"borrows": first.borrows}
