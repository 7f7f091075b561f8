"""Whether a call or a tool call may start."""

from typing import TYPE_CHECKING

from otel_agent.base import attributes as attr
from otel_agent.rules.limits import LimitExceeded, maxima
from otel_agent.tracing import budgets, notices, scope
from otel_agent.tracing.span import Span
from otel_agent.tracing.state import Recorder

if TYPE_CHECKING:
    from otel_agent.tracing.chat import Chat

_MOST_QUOTED = 50


def budgets_here(recorder: Recorder, chat: "Chat | None") -> tuple[budgets.Budget, ...]:
    here = scope.current()
    if chat is None:
        return recorder.ledger.around(recorder.session_in(here), here.budgets)
    return tuple(dict.fromkeys((*chat.budgets, *here.budgets))) if here.budgets else chat.budgets


def needs_usage(recorder: Recorder) -> bool:
    """Whether a call that starts here will count against a limit on cost or tokens."""
    chat = scope.current().chat
    named = [budget.maxima for budget in budgets_here(recorder, chat)]
    named += [] if chat else map(maxima, recorder.ledger.for_each_chat)
    return not all(map(budgets.NEED_USAGE.isdisjoint, named))


def admit(recorder: Recorder, chat: "Chat | None", step: str) -> None:
    """Raises LimitExceeded."""
    here, shared = scope.current(), budgets_here(recorder, chat)
    if not shared:
        return
    breach, warnings = recorder.ledger.admit(shared, step)
    for warning in warnings:
        budgets.log.warning("otel-agent: a limit would have stopped %s: %s", _name(chat), warning)
        attributes = scope.shared_attributes(recorder.session_in(here), chat) | warning._asdict()
        event = Span(recorder, "event limit", attributes | {attr.EVENT: "limit"}, scope.parent_in(chat))
        event.finish(end_ns=event.start_ns)
    if breach:
        trace_id = f"{chat.span.context.trace_id:032x}" if chat else None
        error = LimitExceeded(f"stopped {_name(chat)}: {breach}", *breach[:3], trace_id)
        notices.refused(recorder, "limit", str(error))
        if chat:
            chat.was_refused(str(error))
        raise error


def _name(chat: "Chat | None") -> str:
    """It holds no recorded text, since exceptions end up in logs."""
    if chat is None:
        return "a tool outside any chat"
    helper = chat.span.recorded.get(attr.AGENT_NAME)
    named = f'chat "{helper[:_MOST_QUOTED]}"' if helper else "the chat"
    return f"{named} in trace {f'{chat.span.context.trace_id:032x}'[:12]}"
