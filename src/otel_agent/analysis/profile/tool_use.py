"""Which of the tools that an agent is offered it never calls, and on what evidence."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from otel_agent.analysis.profile import definitions
from otel_agent.analysis.session.figures import grouped
from otel_agent.analysis.session.tree import Session
from otel_agent.store.read import recent_calls
from otel_agent.store.read.records import CallRecord

MIN_CALLS = 10  # that offered a tool, before it is called unused unasked
_MAX_LISTS_LOOKED_UP = 5  # of an agent whose list of tools keeps changing


class ToolUse(NamedTuple):
    """Holds how some tools were used, in one session and by recent calls of others."""

    unused: list[str]
    calls: int
    chats: int
    requests: Counter[str]  # by tool


def requested_by(calls: Iterable[CallRecord]) -> list[str]:
    """Return the name of the tool in each request that these calls' replies made."""
    return [str(request.get("name")) for call in calls for request in call.tool_requests]


def called_in(session: Session) -> set[str]:
    """Return the tools that a session called, also before its recording began."""
    called = {*requested_by(session.calls), *(tool.tool_name for tool in session.tools)}
    return called | {node.name or "" for node in session.histories.nodes}


def of_calls(session: Session, calls: Sequence[CallRecord], called: set[str]) -> ToolUse:
    """Find out which of the tools that some calls offered are unused. `called` are not."""
    lists = grouped((call for call in calls if call.tools_id), lambda call: call.tools_id)
    offered: dict[str, None] = {}
    for its_calls in lists.values():
        for tool in definitions.read(session.histories.tools_json(its_calls[0])):
            if tool.is_function and tool.name not in called:
                offered[tool.name] = None
    if not offered:
        return ToolUse([], calls=0, chats=0, requests=Counter())

    evidence = {call.id: call for its_calls in lists.values() for call in its_calls}
    for its_calls in sorted(lists.values(), key=len, reverse=True)[:_MAX_LISTS_LOOKED_UP]:
        for call in recent_calls.with_the_same_tools(session.store, its_calls[-1]):
            evidence.setdefault(call.id, call)
    requests = Counter(requested_by(evidence.values()))
    return ToolUse(
        unused=[name for name in offered if name not in requests],
        calls=len(evidence),
        chats=len({call.chat_span_id for call in evidence.values()}),
        requests=requests,
    )
