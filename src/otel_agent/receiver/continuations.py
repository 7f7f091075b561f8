"""Following one agent from call to call, when each call may come in a trace of its own.

A trace that continues another is moved into it. The tools that ran between two calls, and that have
no span, are inferred from the second call's messages.
"""

from collections.abc import Iterator
from typing import NamedTuple

import sqlalchemy as sa

from otel_agent.base import attributes as attr
from otel_agent.protocols import lenient_json
from otel_agent.receiver import call_links, call_steps, joined_traces, lone_tools
from otel_agent.receiver.call_links import Link
from otel_agent.rules.sent import RequestView
from otel_agent.rules.text_steps import ToolRun
from otel_agent.rules.tool_results import error_in
from otel_agent.spans import SpanData, derived_id
from otel_agent.store.db.rows import Rows
from otel_agent.store.db.schema import llm_calls, tool_calls
from otel_agent.store.db.statements import among, in_batches
from otel_agent.store.read.exchanges import Exchanges

_calls = llm_calls.c
_tools = tool_calls.c
_MAX_ERROR_CHARACTERS = 4000  # the result has the rest
_END_OF_TIME_US = 1 << 62
# The condition is written as in its index.
_PAUSED_TOOLS = (
    sa.select(*_tools["trace_id", "tool_call_id", "tool_name", "session_id", "ts"])
    .where(among(_tools.tool_call_id), sa.text("success IS NULL AND scope > ''"))
    .order_by(_tools.ts.desc())
)


class Continued(NamedTuple):
    grown_traces: set[str]
    tools: list[SpanData]


class _Join(NamedTuple):
    """A trace goes on from an earlier one, at this time."""

    earlier: str
    later: str
    ts: str


class _MovedTraces(dict[str, str]):
    """The trace into which each one was moved during this batch."""

    def current(self, trace_id: str) -> str:
        while trace_id in self:
            trace_id = self[trace_id]
        return trace_id


def follow(connection: sa.Connection, rows: Rows) -> Continued:
    """Join the traces that a stored batch links, and infer the tool calls between linked calls."""
    exchanges = Exchanges(connection, rows)
    links = call_links.find(connection, rows, exchanges)
    joins = [_Join(link.asker.trace_id, link.follower.trace_id, link.follower.ts) for link in links]
    joins += [*_resumed_tools(connection, rows), *_lone_tools(connection, rows)]
    moved = _join_traces(connection, joins)

    links = [
        link
        for link in links
        if moved.current(link.asker.trace_id) == moved.current(link.follower.trace_id)
    ]
    results_at = _times_of_results(connection, links, moved)
    grown_traces = {moved.current(trace_id) for trace_id in moved}
    tools: list[SpanData] = []
    for link in links:
        trace_id = moved.current(link.follower.trace_id)
        if link.text_step:
            call_links.record(connection, link)
            grown_traces.add(trace_id)
        if not _has_all_its_tools(link, trace_id, results_at):
            tools += _tool_spans(link, trace_id, exchanges)
    return Continued(grown_traces, tools)


def _resumed_tools(connection: sa.Connection, rows: Rows) -> Iterator[_Join]:
    """Yield a join for each tool that paused in one trace, and has now run in another."""
    ran = {}
    for tool in rows.tools.values():
        session = call_links.named_or_none(rows, tool["session_id"])
        ran[tool["tool_call_id"], tool["tool_name"], session] = tool
    for paused in in_batches(connection, _PAUSED_TOOLS, (key[0] for key in ran)):
        session = call_links.named_or_none(rows, paused.session_id)
        key = (paused.tool_call_id, paused.tool_name, session)
        resumed = ran.get(key)
        if resumed and paused.ts <= resumed["ts"] and paused.trace_id != resumed["trace_id"]:
            del ran[key]
            yield _Join(paused.trace_id, resumed["trace_id"], resumed["ts"])


def _lone_tools(connection: sa.Connection, rows: Rows) -> Iterator[_Join]:
    """Yield a join for each tool that ran in a trace without calls, with the call that asked."""
    for tool, asker in lone_tools.with_their_calls(connection, rows):
        yield _Join(asker.trace_id, tool.trace_id, tool.ts)


def _join_traces(connection: sa.Connection, joins: list[_Join]) -> _MovedTraces:
    moved = _MovedTraces()
    for join in joins:
        earlier = moved.current(join.earlier)
        later = moved.current(join.later)
        if earlier == later:
            continue
        began_with_other_work = sa.exists().where(_calls.trace_id == later, _calls.ts < join.ts)
        if connection.scalar(began_with_other_work.select()):
            continue
        if joined_traces.join(connection, later, earlier):
            moved[later] = earlier
    return moved


def _times_of_results(
    connection: sa.Connection, links: list[Link], moved: _MovedTraces
) -> dict[tuple[str, str], str]:
    """Return when each tool call with a result last ran, by its trace and the model's id for it."""
    if not links:
        return {}
    query = sa.select(_tools.trace_id, _tools.tool_call_id, _tools.ts).where(
        among(_tools.trace_id),
        _tools.result_json.is_not(None),
        _tools.ts >= min(link.asker.ts for link in links),
    )
    trace_ids = (moved.current(link.follower.trace_id) for link in links)
    rows = in_batches(connection, query.order_by(_tools.ts), trace_ids)
    return {(row.trace_id, row.tool_call_id): row.ts for row in rows}


def _has_all_its_tools(link: Link, trace_id: str, results_at: dict[tuple[str, str], str]) -> bool:
    """Whether each tool that the first call asked for is stored already, with its result."""
    asked = lenient_json.objects(lenient_json.decode(link.asker.tool_requests_json or "[]"))
    return bool(asked) and all(
        tool["id"] and results_at.get((trace_id, tool["id"]), "") >= link.asker.ts for tool in asked
    )


def _tool_spans(link: Link, trace_id: str, exchanges: Exchanges) -> Iterator[SpanData]:
    """Yield a span for each tool that ran between two calls.

    Its id is the same whichever copy of the two calls it is inferred from.
    """
    asker, follower, text_step = link
    if text_step:
        for number, run in enumerate(text_step.runs):
            yield _tool_span(link, trace_id, derived_id(asker.span_id, "step", number), run)
        return
    request = exchanges.request(follower.key, follower.id)
    if request is None:
        return
    for number, (tool, result) in enumerate(call_steps.tool_results(RequestView(request))):
        if result:
            span_id = derived_id(
                asker.answers_key, follower.answers_key, len(request.messages), number
            )
            run = ToolRun(tool.name, lenient_json.structure(tool.arguments), result, tool.id)
            yield _tool_span(link, trace_id, span_id, run)


def _tool_span(link: Link, trace_id: str, span_id: int, run: ToolRun) -> SpanData:
    """Make the span of a tool call. As at the wire, its time is the whole gap between the calls."""
    follower = link.follower
    attributes = {
        attr.OPERATION: attr.EXECUTE_TOOL,
        attr.INFERRED: True,
        attr.SESSION: follower.session_id,
        attr.TOOL_NAME: run.name,
        attr.TOOL_CALL_ID: run.call_id,
        attr.TOOL_ARGUMENTS: run.arguments,
        attr.TOOL_RESULT: run.result.content,
    }
    if link.text_step:  # the attribute is read as JSON, and a result such as 11 must stay text
        attributes[attr.TOOL_RESULT] = lenient_json.encode(run.result.content)
    if run.is_success_unknown:
        attributes[attr.SUCCESS_UNKNOWN] = True
    span = SpanData(
        name=run.name,
        trace_id=int(trace_id, 16),
        span_id=span_id,
        parent_id=int(follower.parent_span_id, 16) if follower.parent_span_id else None,
        attributes=attributes,
        start_time=min(follower.start_us, link.asker.end_us) * 1000,
        end_time=follower.start_us * 1000,
        resource={},
        library=follower.scope or "",
        # While a call is missing, a growing prompt makes the next one look like the answer. So the
        # earliest answer wins. Any revision also says that the tool has ended.
        revision=_END_OF_TIME_US - follower.start_us if link.text_step else 1,
    )
    error = error_in(run.name, run.arguments, run.result.content, run.result.failed)
    if error:
        span.error = error[:_MAX_ERROR_CHARACTERS]
    return span
