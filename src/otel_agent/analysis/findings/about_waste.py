"""Findings about what every call pays for and need not: a cache that is off, and unused tools."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from otel_agent.analysis.findings.finding import Finding, about, agent_of
from otel_agent.analysis.profile import changes, definitions, savings
from otel_agent.analysis.profile.cache_rules import rules_for
from otel_agent.analysis.profile.changes import Change
from otel_agent.analysis.profile.ledger import Ledger, called_tools
from otel_agent.analysis.profile.summary import ChangedBill
from otel_agent.analysis.session.figures import grouped
from otel_agent.analysis.session.tree import Session
from otel_agent.analysis.words import count, listed
from otel_agent.store.read import recent_calls
from otel_agent.store.read.records import CallRecord

_MIN_CALLS = 10  # that offered a tool, before it is mentioned at all
# Any of these is enough evidence that a tool is not needed.
_MANY_CHATS = 30
_MANY_CALLS = 20
_TOOLS_AN_AGENT_MAY_HOLD_READY = 10
# While new tools keep turning up, the next chat may well need another. The share of the tool calls
# that went to a tool used only once estimates that chance (Good and Turing).
_MAX_CHANCE_OF_A_NEW_TOOL = 0.05
_UNUSED_SHARE_THAT_MATTERS = 0.1
_NAMES_SHOWN = 12


def caches_that_are_off(session: Session) -> Iterator[Finding]:
    """Yield a finding for each model whose cache must be asked for, and never was."""
    by_model = grouped(_answered_calls(session), lambda call: call.model)
    candidates = [calls for calls in by_model.values() if _never_asks_for_the_cache(session, calls)]
    if not candidates:
        return
    cache_on = (Change(changes.CACHE, "on"),)
    bill = ChangedBill(Ledger.of(session), cache_on, with_other_sessions=True)
    for calls in candidates:
        saved = _saved(bill, calls)
        if saved <= 0:
            continue
        first = calls[0]
        tokens = sum(call.all_input or 0 for call in calls)
        finding = about(
            session,
            calls,
            f"the prompt cache is off, so {count(len(calls), 'call')} to {first.model} "
            f"paid in full for {tokens:,} tokens",
            evidence=[rules_for(first.model, first.protocol).how_to_use or ""],
            command="profile",
            cause=[f"{agent_of(session, call)} does not use the prompt cache" for call in calls],
        )
        _set_saving(finding, session, saved, share_that_matters=savings.MIN_SHARE)
        yield finding


def _answered_calls(session: Session) -> list[CallRecord]:
    """Return the calls whose messages are stored, and that were paid for."""
    return [call for call in session.histories.of if call.all_input and call.estimated_cost_usd]


def _never_asks_for_the_cache(session: Session, calls: list[CallRecord]) -> bool:
    """Whether these calls to one model leave its opt-in cache unused, though they are long."""
    rules = rules_for(calls[0].model, calls[0].protocol)
    if not rules.is_opt_in:
        return False
    if any(call.cache_read_tokens or call.cache_write_tokens for call in calls):
        return False
    longest = max(calls, key=lambda call: call.all_input or 0)
    if (longest.all_input or 0) < rules.minimum_tokens:
        return False
    # A gateway may use the cache, and leave that out of the usage.
    return not session.histories.has_cache_mark(longest)


def _saved(bill: ChangedBill, calls: list[CallRecord]) -> float:
    saved = 0.0
    for call in calls:
        cost = bill.costs.get(call)
        if cost is not None:
            saved += (call.estimated_cost_usd or 0) - cost
    return round(saved, 12)


def _set_saving(
    finding: Finding, session: Session, saved: float, *, share_that_matters: float
) -> None:
    whole = sum(call.estimated_cost_usd or 0 for call in session.calls)
    finding.cost_usd = saved
    finding.estimated = True
    finding.minor = saved < share_that_matters * whole


class _ToolUse(NamedTuple):
    """Holds how one list of tools was used, in this session and by recent calls of others."""

    unused: list[str]
    calls: int
    chats: int
    requests: Counter[str]  # by tool

    @property
    def is_conclusive(self) -> bool:
        once = sum(1 for requests in self.requests.values() if requests == 1)
        if once > _MAX_CHANCE_OF_A_NEW_TOOL * max(self.calls, self.requests.total()):
            return False
        if self.chats >= _MANY_CHATS:
            return True
        # One task needs few of an agent's tools. But it is no chance if it leaves a crowd unused.
        return self.calls >= _MANY_CALLS and len(self.unused) > _TOOLS_AN_AGENT_MAY_HOLD_READY


def unused_tools(session: Session) -> Iterator[Finding]:
    """Yield a finding for each list of tools in which some are never called."""
    with_tools = [call for call in _answered_calls(session) if call.tools_id]
    called = {*called_tools(session.calls), *(tool.tool_name for tool in session.tools)}
    called.update(node.name or "" for node in session.histories.nodes)
    by_unused: dict[tuple[str, ...], list[tuple[list[CallRecord], _ToolUse]]] = {}
    for calls in grouped(with_tools, lambda call: call.tools_id).values():
        use = _tool_use(session, calls, called)
        if use.unused and use.calls >= _MIN_CALLS:
            by_unused.setdefault(tuple(use.unused), []).append((calls, use))

    for unused, groups in by_unused.items():
        calls = [call for its_calls, _ in groups for call in its_calls]
        use = max((use for _, use in groups), key=lambda use: use.calls)
        drop = (Change(changes.DROP_TOOLS, "unused", tools=unused),)
        saved = _saved(ChangedBill(Ledger.of(session), drop, with_other_sessions=False), calls)
        if saved > 0:
            yield _about_unused(session, calls, use, saved)


def _tool_use(session: Session, calls: list[CallRecord], called: set[str]) -> _ToolUse:
    """Find out which of the tools that these calls share are unused, and on what evidence."""
    offered = definitions.read(session.histories.tools_json(calls[0]))
    unused = [tool.name for tool in offered if tool.is_function and tool.name not in called]
    if not unused:
        return _ToolUse([], calls=0, chats=0, requests=Counter())

    own_ids = {call.id for call in calls}
    recent = recent_calls.with_the_same_tools(session.store, calls[-1])
    all_calls = calls + [call for call in recent if call.id not in own_ids]
    requests = Counter(called_tools(all_calls))
    return _ToolUse(
        unused=[name for name in unused if name not in requests],
        calls=len(all_calls),
        chats=len({call.chat_span_id for call in all_calls}),
        requests=requests,
    )


def _about_unused(
    session: Session, calls: list[CallRecord], use: _ToolUse, saved: float
) -> Finding:
    finding = about(
        session,
        calls,
        f"{count(len(calls), 'call')} paid for the definitions of "
        f"{count(len(use.unused), 'tool')} that the model never asked for",
        evidence=[
            f"unused: {listed(use.unused, _NAMES_SHOWN)}",
            f"these tools were offered in {count(use.calls, 'call')} of {count(use.chats, 'chat')}",
        ],
        command="profile",
        cause=[f"{agent_of(session, call)} is offered tools that it never uses" for call in calls],
    )
    _set_saving(finding, session, saved, share_that_matters=_UNUSED_SHARE_THAT_MATTERS)
    finding.minor = finding.minor or not use.is_conclusive
    return finding
