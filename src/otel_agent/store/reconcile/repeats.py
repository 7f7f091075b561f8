"""The rules for when a span only repeats another one of its trace.

Two libraries often record the same call, tool call or agent. Each rule yields the repeats that it
finds, and the caller demotes each one before it takes the next.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from otel_agent.base import attributes as attr
from otel_agent.store.db.rows import Origin
from otel_agent.store.reconcile.trace_tree import CALL, CHAT, OTHER, TOOL, Node, Trace

_CLOCK_SLACK_US = 1000


class Repeat(NamedTuple):
    span: Node
    kept: Node | None  # the copy that counts, if it is a single one


def usage_of_an_agent_with_calls(trace: Trace) -> Iterator[Repeat]:
    """An agent's own usage counts as a call only until one of its real calls arrives."""
    calls = trace.of(CALL)
    agents_usage = [call for call in calls if call.name == attr.INVOKE_AGENT]
    if not agents_usage:
        return
    has_calls: set[str | None] = set()
    for call in calls:
        ancestors = list(trace.above(call))
        if call.name == attr.INVOKE_AGENT:  # it does not count against its own agent
            ancestors = ancestors[1:]
        has_calls.update(node.span_id for node in ancestors)
    for usage in agents_usage:
        if usage.parent in has_calls:
            yield Repeat(usage, None)


def step_inside_the_same_step(trace: Trace) -> Iterator[Repeat]:
    """A call directly inside a call is the same call, and so is a tool inside its namesake."""
    nested = []
    for step in trace.of(CALL, TOOL):
        parent = trace.parent_of(step)
        if parent and parent.kind is not CHAT:
            nested.append(step)

    for inner in sorted(nested, key=lambda node: -node.start_us):
        outer = next((node for node in trace.above(inner) if node.kind is not OTHER), None)
        if outer is None or outer.kind is not inner.kind:
            continue
        if inner.kind is CALL and _is_the_same_call(outer, inner):
            # The inner one is nearer to the wire, unless it is only a log record.
            keeps_inner = outer.from_library and not inner.from_log
        elif inner.kind is TOOL and _is_the_same_tool(outer, inner):
            keeps_inner = not inner.from_library
        else:
            continue
        yield Repeat(outer, inner) if keeps_inner else Repeat(inner, outer)


def _is_the_same_call(outer: Node, inner: Node) -> bool:
    if not outer.from_library and not inner.from_library:
        return False
    return (outer.name in attr.NON_CHAT_OPERATIONS) == (inner.name in attr.NON_CHAT_OPERATIONS)


def _is_the_same_tool(outer: Node, inner: Node) -> bool:
    if inner.inferred:
        return False
    if inner.from_library and inner.server:
        # A framework may put the name of an MCP server before that of its tool.
        return (
            re.search(f"(^|[-_./: ]){re.escape(inner.name or '')}$", outer.name or "") is not None
        )
    return outer.name == inner.name and outer.scope != inner.scope


def inferred_tool_that_has_a_span(trace: Trace) -> Iterator[Repeat]:
    """A tool call that we inferred from another library's messages yields to its own span."""
    tools = trace.of(TOOL)
    measured = [tool for tool in tools if not tool.inferred]
    if not measured:
        return
    calls = trace.of(CALL)
    for inferred in tools:
        if inferred.inferred and inferred.from_library:
            kept = _measurement_of(inferred, measured, calls)
            if kept:
                measured.remove(kept)
                yield Repeat(inferred, kept)


def _measurement_of(inferred: Node, measured: list[Node], calls: list[Node]) -> Node | None:
    # A streaming SDK starts a tool before the call that asks for it has ended.
    earlier_calls = (
        call
        for call in calls
        if call.end_us <= inferred.start_us + _CLOCK_SLACK_US and call.start_us < inferred.end_us
    )
    since_us = max((call.start_us for call in earlier_calls), default=0)
    meanwhile = [tool for tool in measured if since_us <= tool.start_us <= inferred.end_us]
    for tool in reversed(meanwhile):
        if inferred.tool_call_id and tool.tool_call_id == inferred.tool_call_id:
            return tool
    for tool in meanwhile:
        if (inferred.name or "").endswith(tool.name or ""):
            return tool
    return None


def agent_inside_its_own_workflow(trace: Trace) -> Iterator[Repeat]:
    """A workflow that is named after its one agent is that agent."""
    for agent in trace.of(CHAT):
        workflow = trace.parent_of(agent)
        if workflow is None or workflow.kind is not CHAT or not agent.from_library:
            continue
        is_namesake = workflow.name == agent.name and workflow.scope == agent.scope
        if is_namesake and workflow.workflow_key == agent.name and agent.workflow_key != agent.name:
            yield Repeat(agent, workflow)


def tool_that_we_recorded_too(trace: Trace) -> Iterator[Repeat]:
    """A framework's span adds nothing to a tool call that otel-agent recorded."""
    tools = trace.of(TOOL)
    ours = [tool for tool in tools if tool.origin is Origin.OTEL_AGENT]
    for theirs in tools:
        if not theirs.from_library:
            continue
        for tool in ours:
            if tool.name == theirs.name and tool.overlaps(theirs):
                yield Repeat(theirs, tool)
                break


def agent_that_we_recorded_too(trace: Trace) -> Iterator[Repeat]:
    """A framework's agent adds nothing to a chat of ours, unless it has calls of its own."""
    ours = [chat for chat in trace.of(CHAT) if chat.origin is Origin.OTEL_AGENT]
    if not ours:
        return
    their_calls = [call for call in trace.of(CALL) if call.from_library]
    has_calls = {node for call in their_calls for node in trace.above(call)}
    for agent in trace.of(CHAT):
        is_empty = agent.from_library and agent not in has_calls
        if is_empty and any(chat.overlaps(agent) for chat in ours):
            yield Repeat(agent, None)


RULES = (
    usage_of_an_agent_with_calls,
    step_inside_the_same_step,
    inferred_tool_that_has_a_span,
    agent_inside_its_own_workflow,
    tool_that_we_recorded_too,
    agent_that_we_recorded_too,
)
