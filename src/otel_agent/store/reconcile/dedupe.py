"""Two libraries often record the same call, tool call or agent. One copy counts; the other becomes a plain span."""

import functools
import re
from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa

from otel_agent.base import attributes as attr
from otel_agent.protocols import lenient_json
from otel_agent.store.db.deletion import delete_chats
from otel_agent.store.db.rows import Key, Origin, Row, epoch_ms, timestamp
from otel_agent.store.db.schema import llm_calls, llm_chats, spans, tool_calls
from otel_agent.store.db.statements import among, in_batches, insert_new, run_for
from otel_agent.store.reconcile.trace_tree import StoredSpan, Trace

_calls = llm_calls.c
_CLOCK_SLACK_MS, _LOG_SLACK_MS = 2, 1000
_SAME = ("response_id", "input_tokens", "output_tokens")
_IDENTITY = [
    _calls[name]
    for name in ("trace_id", "span_id", "scope", "ts", "latency_ms", "request_model", *_SAME)
]
# What the copy that counts takes over, if it lacks the first column
_INHERITED = {
    llm_calls: [
        "protocol history_id system_id tools_id request_frame_id response_body_id tool_requests_json cut",
        """output_tokens input_tokens cache_read_tokens cache_write_tokens reasoning_tokens estimated_cost_usd
        cache_saved_usd input_price cache_read_price unpriced""",
        *("asks_key", "answers_key", "finish_reason"),
    ],
    tool_calls: ["args_json", "result_json", "tool_call_id"],
    llm_chats: [],
}

Pair = tuple[StoredSpan, StoredSpan | None]  # the repeat, and the one that counts


@functools.lru_cache(maxsize=64)
def _may_repeat(scope: str | None, has_fetches: bool) -> list[Any]:
    """Other scopes are two ranges, since `!=` would use no index. A fetch of an earlier response names no model."""
    fetches = sa.and_(
        _calls.scope == scope, sa.true() if has_fetches else _calls.request_model.is_(None)
    )
    ranges = (
        (_calls.scope > scope, _calls.scope < scope, fetches) if scope else (_calls.scope > "",)
    )
    return [sa.select(*_IDENTITY).where(condition) for condition in ranges]


def by_response(connection: sa.Connection, calls: list[Row]) -> list[tuple[Key, Key]]:
    """The same response, seen by two libraries, one within the other's time. They may be in different traces."""
    pairs = []
    for scope in {row["scope"] for row in calls}:
        own: dict[tuple[Any, ...], list[Row]] = {}
        for row in calls:
            if row["scope"] == scope and row["response_id"]:
                own.setdefault(tuple(map(row.get, _SAME)), []).append(row)
        has_fetches = any(_is_a_fetch(row) for same in own.values() for row in same)
        for query in _may_repeat(scope, has_fetches) if own else ():
            for found in run_for(connection, query, _calls.response_id, [same[0] for same in own]):
                other = {column.name: value for column, value in zip(_IDENTITY, found, strict=True)}
                for row in own.get(tuple(map(other.get, _SAME)), ()):
                    if pair := _repeat_and_kept(row, other):
                        pairs.append(
                            (
                                (pair[0]["trace_id"], pair[0]["span_id"]),
                                (pair[1]["trace_id"], pair[1]["span_id"]),
                            )
                        )
    return pairs + _by_time(connection, calls)


def _is_a_fetch(call: Row) -> bool:
    return call["request_model"] is None and str(call["response_id"]).startswith("resp_")


def _repeat_and_kept(*calls: Row) -> tuple[Row, Row] | None:
    if calls[0]["scope"] == calls[1]["scope"]:
        first, second = sorted(
            calls, key=lambda call: (_is_a_fetch(call), call["ts"], call["span_id"])
        )
        return (
            (second, first)
            if _is_a_fetch(second) and first["span_id"] != second["span_id"]
            else None
        )
    outer, inner = sorted(
        calls,
        key=lambda call: (call["latency_ms"] is None, -(call["latency_ms"] or 0), call["scope"]),
    )
    lead, slack_ms = epoch_ms(inner["ts"]) - epoch_ms(outer["ts"]), _CLOCK_SLACK_MS
    if inner["latency_ms"] is None:  # a log record, made a little after the call
        slack_ms = _LOG_SLACK_MS if outer["latency_ms"] is not None else 0
    if (
        not -_CLOCK_SLACK_MS
        <= lead
        <= (outer["latency_ms"] or 0) - (inner["latency_ms"] or 0) + slack_ms
    ):
        return None
    # The outer one is a framework's, and has its place among the tools.
    return (inner, outer) if Origin.of(inner["scope"]) is Origin.LIBRARY else (outer, inner)


def _by_time(connection: sa.Connection, calls: list[Row]) -> list[tuple[Key, Key]]:
    """A framework's span that ran out of room has lost its usage. It takes the longest call within its time."""
    pairs: dict[Key, Key] = {}
    for row in calls:
        if (
            Origin.of(row["scope"]) is Origin.LIBRARY
            and row.get("cut")
            and row.get("output_tokens") is None
        ):
            end_ms = epoch_ms(row["ts"]) + (row["latency_ms"] or 0) + _CLOCK_SLACK_MS
            same = (
                _calls.session_id == row["session_id"],
                _calls.response_model == row["response_model"],
            )
            meanwhile = _calls.ts.between(row["ts"], timestamp(end_ms * 10**6))
            query = sa.select(*_IDENTITY).where(
                *same, meanwhile, _calls.scope.not_in(("", row["scope"]))
            )
            inside = connection.execute(query.order_by(_calls.latency_ms.desc())).all()
            keys = (
                tuple(one[:2])
                for one in inside
                if epoch_ms(one.ts) + (one.latency_ms or 0) <= end_ms
            )
            if inner := next((key for key in keys if key not in pairs), None):
                pairs[inner] = (row["trace_id"], row["span_id"])
    return list(pairs.items())


def within(trace: Trace) -> Iterator[Pair]:
    if sums := [call for call in trace.of(llm_calls) if call.name == attr.INVOKE_AGENT]:
        above = {
            node.span_id
            for call in trace.of(llm_calls)
            for node in list(trace.above(call))[call in sums :]
        }
        yield from ((call, None) for call in sums if call.parent in above)
    steps = trace.of(llm_calls, tool_calls)
    nested = [
        node
        for node in steps
        if (parent := trace.get(node.parent or "")) and parent.table is not llm_chats
    ]
    for inner in sorted(nested, key=lambda node: -node.start_us):
        outer = next((node for node in trace.above(inner) if node.table is not spans), None)
        if outer is None or outer.table is not inner.table:
            continue
        if inner.table is llm_calls and (outer.from_library or inner.from_library):
            if (outer.name == "embeddings") == (inner.name == "embeddings"):
                yield (
                    (outer, inner) if outer.from_library and not inner.from_log else (inner, outer)
                )
        elif inner.table is tool_calls and _is_the_same_tool(outer, inner):
            yield (inner, outer) if inner.from_library else (outer, inner)
    yield from _measured_after_all(trace)
    for chat in trace.of(llm_chats):
        outer = trace.get(chat.parent or "")
        is_same = outer and (outer.table, outer.name, outer.scope) == (
            llm_chats,
            chat.name,
            chat.scope,
        )
        if (
            outer
            and is_same
            and chat.from_library
            and outer.workflow_key == chat.name != chat.workflow_key
        ):
            yield chat, outer  # a workflow that is named after its one agent
    # We know agents and tools from the traffic, so beside ours a framework's own spans add nothing.
    ours = [node for node in trace.of(tool_calls, llm_chats) if node.origin is Origin.OTEL_AGENT]
    for node in trace.of(tool_calls) if ours else ():
        same = (
            one
            for one in ours
            if one.table is tool_calls and one.name == node.name and one.overlaps(node)
        )
        if node.from_library and (kept := next(same, None)):
            yield node, kept
    if chats := [one for one in ours if one.table is llm_chats]:
        theirs = [call for call in trace.of(llm_calls) if call.from_library]
        with_calls = {node for call in theirs for node in trace.above(call)}
        for node in trace.of(llm_chats):
            if (
                node.from_library
                and node not in with_calls
                and any(one.overlaps(node) for one in chats)
            ):
                yield node, None


def _is_the_same_tool(outer: StoredSpan, inner: StoredSpan) -> bool:
    """A framework may put its MCP server's name before a tool's."""
    if inner.from_library and inner.server and not inner.inferred:
        return (
            re.search(f"(^|[-_./: ]){re.escape(inner.name or '')}$", outer.name or "") is not None
        )
    return outer.name == inner.name and outer.scope != inner.scope and not inner.inferred


def _measured_after_all(trace: Trace) -> Iterator[Pair]:
    """Tool calls that we inferred from another library's messages, and that have a span of their own."""
    inferred = [tool for tool in trace.of(tool_calls) if tool.inferred and tool.from_library]
    measured = [tool for tool in trace.of(tool_calls) if not tool.inferred] if inferred else []
    calls = trace.of(llm_calls)
    for tool in inferred if measured else ():
        # A streaming SDK starts a tool before the call that asks for it has ended.
        since_us = max(
            (
                call.start_us
                for call in calls
                if call.end_us <= tool.start_us + 1000 and call.start_us < tool.end_us
            ),
            default=0,
        )
        meanwhile = [one for one in measured if since_us <= one.start_us <= tool.end_us]
        same_id = [
            one
            for one in reversed(meanwhile)
            if tool.tool_call_id and one.tool_call_id == tool.tool_call_id
        ]
        same_name = [one for one in meanwhile if (tool.name or "").endswith(one.name or "")]
        if kept := next(iter(same_id + same_name), None):
            measured.remove(kept)
            yield tool, kept


def demote(connection: sa.Connection, repeat: StoredSpan, kept: StoredSpan | None) -> None:
    table = repeat.table
    if (
        kept
        and kept.from_library
        and kept.id
        and repeat.id
        and (repeat.is_made_up or bool(kept.error) == bool(repeat.error))
    ):
        rows = {
            row.id: row._mapping
            for row in in_batches(connection, _whole(table), (repeat.id, kept.id))
        }
        mine, theirs = rows[kept.id], rows[repeat.id]
        is_a_stump = mine.get("cut") and mine["output_tokens"] is None
        known = (
            names for names in map(str.split, _INHERITED[table]) if theirs[names[0]] is not None
        )
        groups = (names for names in known if mine[names[0]] is None or is_a_stump)
        if values := {name: theirs[name] for names in groups for name in names}:
            connection.execute(table.update().where(table.c.id == kept.id).values(values))
            kept.asks_key, kept.answers_key = (
                values.get(name, mine.get(name)) for name in ("asks_key", "answers_key")
            )
    if repeat.id is not None:
        connection.execute(table.delete().where(table.c.id == repeat.id))
        if table is llm_chats:
            delete_chats(connection, [repeat.id])
    row = {name: getattr(repeat, name) for name in repeat.__struct_fields__}
    row |= {"name": repeat.name or "agent", "kind": "other", "parent_span_id": repeat.parent}
    marks = {attr.REPEATS_CALL: True} | ({attr.INFERRED: True} if repeat.is_made_up else {})
    insert_new(connection, spans, [row | {"attributes_json": lenient_json.encode(marks)}])
    same = (spans.c.span_id == repeat.span_id, spans.c.trace_id == repeat.trace_id)
    repeat.id, repeat.table, repeat.chat = (
        connection.scalar(sa.select(spans.c.id).where(*same)),
        spans,
        None,
    )


def _whole(table: sa.Table) -> Any:
    return sa.select(table).where(among(table.c.id))
