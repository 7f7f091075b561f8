"""Whether a call or a tool call may start."""

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING

from otel_agent.base import attributes as attr
from otel_agent.base import patching
from otel_agent.base.guard import logger
from otel_agent.rules.limits import CannotEnforce, LimitExceeded, Limits, maxima
from otel_agent.rules.replay import ReplayError
from otel_agent.tracing import notices, scope, state
from otel_agent.tracing.budgets import budget as budgets
from otel_agent.tracing.budgets.budget import Breach, Budget, Reservation
from otel_agent.tracing.span import Span
from otel_agent.tracing.state import Recorder

if TYPE_CHECKING:
    from otel_agent.tracing.chat import Chat

log = logger("limits")

_MAX_QUOTED = 50


def budgets_here(recorder: Recorder, chat: "Chat | None") -> tuple[Budget, ...]:
    here = scope.current()
    if chat is None:
        return recorder.ledger.around(recorder.session_in(here), here.budgets)
    return tuple(dict.fromkeys((*chat.budgets, *here.budgets))) if here.budgets else chat.budgets


def needs_usage(recorder: Recorder) -> bool:
    """Whether a call that starts here will count against a limit on cost or tokens."""
    chat = scope.current().chat
    named = [budget.maxima for budget in budgets_here(recorder, chat)]
    named += [] if chat else map(maxima, recorder.ledger.for_each_chat)
    return bool(recorder.ledger.periods) or not all(map(budgets.NEED_USAGE.isdisjoint, named))


def require_hooks(*starting: Limits | None) -> None:
    """Raise if calls could get past a replay or a limit, because we cannot hook a client. `starting` are new limits."""
    if not patching.missing or (recorder := state.active) is None:
        return
    module, target = next(iter(patching.missing.items()))
    reason = f"this version of {module} has no {target}, so its calls would go through; upgrade otel-agent"
    if state.replay:
        raise ReplayError(f"the replay cannot start: {reason}")
    running = [budget.limits for budget in budgets_here(recorder, scope.current().chat)]
    limits = (*starting, *running, *recorder.ledger.for_each_chat)
    can_stop = recorder.ledger.periods or any(
        one and maxima(one) and not one.warn_only for one in limits
    )
    if can_stop and not recorder.settings.warn_only:
        raise CannotEnforce(f"limits cannot be enforced: {reason}")


def require_readable_limits(recorder: Recorder) -> None:
    """Raise if the user has set a limit that we could not read, so that the program does not run without it."""
    if problem := recorder.settings.unreadable_limit:
        error = CannotEnforce(f"a limit cannot be kept, so no model call is allowed: {problem}")
        notices.refused(recorder, "limit", f"cannot be kept: {problem}")
        raise error


def admit(
    recorder: Recorder,
    chat: "Chat | None",
    shared: Sequence[Budget],
    step: str,
    call: Reservation | None = None,
) -> bool:
    """Count a step against these budgets. Return False if it must wait for calls in flight. Raises LimitExceeded."""
    if not shared:
        return True
    verdict = budgets.admit(shared, step, call, warn_only=recorder.ledger.warn_only)
    for warning in verdict.warnings:
        _warn(recorder, chat, warning)
    if breach := verdict.breach:
        trace_id = f"{chat.span.context.trace_id:032x}" if chat else None
        error = LimitExceeded(
            f"stopped {_name(chat)}: {breach}", breach.limit, breach.value, breach.maximum, trace_id
        )
        note_refusal(recorder, chat, str(error))
        raise error
    return not verdict.must_wait


def note_refusal(recorder: Recorder, chat: "Chat | None", message: str) -> None:
    notices.refused(recorder, "limit", message)
    if chat:
        chat.was_refused(message)


def _warn(recorder: Recorder, chat: "Chat | None", warning: Breach) -> None:
    is_first = warning.limit not in recorder.ledger.warned_of
    recorder.ledger.warned_of.add(warning.limit)
    level = logging.WARNING if is_first else logging.INFO  # the store has an event for each
    log.log(level, "otel-agent: a limit would have stopped %s: %s", _name(chat), warning)
    attributes = scope.shared_attributes(recorder.session_in(scope.current()), chat)
    attributes |= {name: value for name, value in warning._asdict().items() if value != ""}
    event = Span(recorder, "event limit", attributes | {attr.EVENT: "limit"}, scope.parent_in(chat))
    event.finish(end_ns=event.start_ns)


def _name(chat: "Chat | None") -> str:
    """It holds no recorded text, since exceptions end up in logs."""
    if chat is None:
        return "a tool outside any chat"
    helper = chat.span.recorded.get(attr.AGENT_NAME)
    named = f'chat "{helper[:_MAX_QUOTED]}"' if helper else "the chat"
    return f"{named} in trace {f'{chat.span.context.trace_id:032x}'[:12]}"
