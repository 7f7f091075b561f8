"""Findings about what every call pays for and need not: a cache that is off, and unused tools."""

from collections.abc import Iterator

from otel_agent.analysis.findings.finding import Finding, about, agent_of
from otel_agent.analysis.profile import changes, savings, tool_use
from otel_agent.analysis.profile.cache_rules import rules_for
from otel_agent.analysis.profile.changes import Change
from otel_agent.analysis.profile.ledger import Ledger
from otel_agent.analysis.profile.summary import ChangedBill
from otel_agent.analysis.profile.tool_use import ToolUse
from otel_agent.analysis.session.figures import grouped
from otel_agent.analysis.session.tree import Session
from otel_agent.analysis.words import count, listed
from otel_agent.store.read.records import CallRecord

_CACHE_ON = Change(changes.CACHE, "on")
_MANY_CHATS = 30
_MANY_CALLS = 20
_MANY_TOOLS = 10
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
    ledger = Ledger.of(session)
    enough = savings.MIN_SHARE * _cost_of(session)
    alone = ChangedBill(ledger, (_CACHE_ON,), with_other_sessions=False)
    for calls in candidates:
        finding = _about_the_cache(session, calls, alone)
        if (finding.cost_usd or 0) < enough:
            shared = ChangedBill(ledger, (_CACHE_ON,), with_other_sessions=True)
            if shared.saved_in(calls) >= enough:
                finding = _about_the_cache(session, calls, shared)
                finding.evidence.append("other sessions had just sent the same start of the prompt")
                finding.command = f"otel-agent profile --since {calls[0].ts[:13]}:00Z"
        if (finding.cost_usd or 0) > 0:
            finding.minor = (finding.cost_usd or 0) < enough
            yield finding


def _answered_calls(session: Session) -> list[CallRecord]:
    """Return the calls whose messages are stored, and that were paid for."""
    return [call for call in session.histories.of if call.all_input and call.estimated_cost_usd]


def _cost_of(session: Session) -> float:
    return sum(call.estimated_cost_usd or 0 for call in session.calls)


def _never_asks_for_the_cache(session: Session, calls: list[CallRecord]) -> bool:
    """Whether these calls to one model leave its opt-in cache unused, though they are long."""
    rules = rules_for(calls[0].model)
    if not rules.is_opt_in:
        return False
    if any(call.cache_read_tokens or call.cache_write_tokens for call in calls):
        return False
    longest = max(calls, key=lambda call: call.all_input or 0)
    if (longest.all_input or 0) < rules.minimum_tokens:
        return False
    # A gateway may use the cache, and leave that out of the usage.
    return not session.histories.has_cache_mark(longest)


def _about_the_cache(session: Session, calls: list[CallRecord], bill: ChangedBill) -> Finding:
    tokens = sum(call.all_input or 0 for call in calls)
    finding = about(
        session,
        calls,
        f"the prompt cache is off, so {count(len(calls), 'call')} to {calls[0].model} "
        f"paid in full for {tokens:,} tokens",
        evidence=[savings.advice_on_the_cache(_CACHE_ON, bill.outcome_of(calls))],
        command="profile",
        cause=[f"{agent_of(session, call)} does not use the prompt cache" for call in calls],
    )
    finding.cost_usd = bill.saved_in(calls)
    finding.estimated = True
    return finding


def unused_tools(session: Session) -> Iterator[Finding]:
    """Yield a finding for each agent that is offered tools which it never calls."""
    with_tools = [call for call in _answered_calls(session) if call.tools_id]
    if not with_tools:
        return
    called = tool_use.called_in(session)
    by_agent = grouped(with_tools, lambda call: agent_of(session, call))
    uses = {agent: tool_use.of_calls(session, calls, called) for agent, calls in by_agent.items()}
    uses = {agent: use for agent, use in uses.items() if use.calls >= tool_use.MIN_CALLS}
    unused = tuple(name for use in uses.values() for name in use.unused)
    if not unused:
        return

    drop = Change(changes.DROP_TOOLS, "unused", tools=unused)
    bill = ChangedBill(Ledger.of(session), (drop,), with_other_sessions=False)
    for agent, use in uses.items():
        saved = bill.saved_in(by_agent[agent])
        if use.unused and saved > 0:
            finding = _about_unused(session, by_agent[agent], agent, use)
            finding.cost_usd = saved
            finding.estimated = True
            is_small = saved < _UNUSED_SHARE_THAT_MATTERS * _cost_of(session)
            finding.minor = is_small or not _is_conclusive(use)
            yield finding


def _is_conclusive(use: ToolUse) -> bool:
    """Whether there is enough evidence that the unused tools are not needed."""
    used_once = sum(1 for requests in use.requests.values() if requests == 1)
    if used_once > _MAX_CHANCE_OF_A_NEW_TOOL * max(use.calls, use.requests.total()):
        return False
    if use.chats >= _MANY_CHATS:
        return True
    # One task may well leave a few tools unused, so a few chats count only against many tools.
    return use.calls >= _MANY_CALLS and len(use.unused) > _MANY_TOOLS


def _about_unused(session: Session, calls: list[CallRecord], agent: str, use: ToolUse) -> Finding:
    return about(
        session,
        calls,
        f"{count(len(calls), 'call')} paid for the definitions of "
        f"{count(len(use.unused), 'tool')} that the model never asked for",
        evidence=[
            f"unused: {listed(use.unused, _NAMES_SHOWN)}",
            f"these tools were offered in {count(use.calls, 'call')} of {count(use.chats, 'chat')}",
        ],
        command="profile",
        cause=f"{agent} is offered tools that it never uses",
    )
