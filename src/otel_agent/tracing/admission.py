"""Whether a model call or a tool call may start."""

import logging
from collections.abc import Sequence

from otel_agent.base import attributes as attr
from otel_agent.base import patching
from otel_agent.base.guard import logger
from otel_agent.rules.limits import CannotEnforce, LimitExceeded, Limits, maxima
from otel_agent.rules.replay import ReplayError
from otel_agent.tracing import notices, scope, state
from otel_agent.tracing.budgets import accounting
from otel_agent.tracing.budgets.amounts import USAGE_LIMITS
from otel_agent.tracing.budgets.budget import Breach, Budget
from otel_agent.tracing.budgets.reservations import Reservation
from otel_agent.tracing.chat import Chat
from otel_agent.tracing.span import Span
from otel_agent.tracing.state import Recorder

log = logger("limits")

# How much of each a message quotes
_AGENT_NAME_CHARACTERS = 50
_TRACE_ID_CHARACTERS = 12


def budgets_in(chat: Chat) -> tuple[Budget, ...]:
    """Return the budgets of a step that starts now in this chat."""
    of_blocks = scope.current().budgets
    if not of_blocks:
        return chat.budgets
    # A `session` block inside the chat may add one.
    return tuple(dict.fromkeys((*chat.budgets, *of_blocks)))


def budgets_here(recorder: Recorder, chat: Chat | None) -> tuple[Budget, ...]:
    """Return the budgets of a step that starts now, in this chat or outside any."""
    if chat:
        return budgets_in(chat)
    here = scope.current()
    return recorder.ledger.shared_in(recorder.session_in(here), here.budgets)


def needs_usage(recorder: Recorder) -> bool:
    """Whether a call that starts here will count against a limit on cost or tokens."""
    if recorder.ledger.periods:  # the daily and monthly budgets
        return True
    chat = scope.current().chat
    if any(budget.needs_usage for budget in budgets_here(recorder, chat)):
        return True
    if chat:
        return False
    # The call may start a chat, which then gets these limits.
    return any(USAGE_LIMITS & maxima(limits).keys() for limits in recorder.ledger.for_each_chat)


def require_hooks(starting: Limits | None = None) -> None:
    """Raise if calls could get past a replay or a limit, because we cannot hook a client.

    `starting` are limits that are about to apply.
    """
    recorder = state.active
    if not patching.missing or recorder is None:
        return
    module, target = next(iter(patching.missing.items()))
    reason = (
        f"this version of {module} has no {target}, so its calls would go through; "
        "upgrade otel-agent"
    )
    if state.replay:
        raise ReplayError(f"the replay cannot start: {reason}")
    if may_stop_calls(recorder, starting):
        raise CannotEnforce(f"limits cannot be enforced: {reason}")


def may_stop_calls(recorder: Recorder, starting: Limits | None) -> bool:
    """Whether any limit that applies here does more than warn."""
    if recorder.settings.warn_only:
        return False
    if recorder.ledger.periods:
        return True
    in_force = [budget.limits for budget in budgets_here(recorder, scope.current().chat)]
    in_force += recorder.ledger.for_each_chat
    if starting:
        in_force.append(starting)
    return any(maxima(limits) and not limits.warn_only for limits in in_force)


def require_readable_limits(recorder: Recorder) -> None:
    """Raise if the user has set a limit that we could not read, rather than run without it."""
    problem = recorder.unreadable_limit
    if problem:
        notices.note_call_refused(recorder, "limit", f"cannot be kept: {problem}")
        raise CannotEnforce(f"a limit cannot be kept, so no model call is allowed: {problem}")


def admit(
    recorder: Recorder,
    chat: Chat | None,
    budgets: Sequence[Budget],
    step: str,
    call: Reservation | None = None,
) -> bool:
    """Decide whether a step may start. There are three outcomes.

    - It returns True, and the step is counted against the budgets.
    - It returns False, and the step must ask again when a call in flight has ended.
    - It raises LimitExceeded, because the step would break a limit.

    `step` names what it counts as, which is a model call or a tool call. `call` is the estimate
    that a model call reserves.
    """
    if not budgets:
        return True
    verdict = accounting.admit(budgets, step, call, warn_only=recorder.ledger.warn_only)
    for warning in verdict.warnings:
        _record_warning(recorder, chat, warning)
    breach = verdict.breach
    if breach is None:
        return not verdict.must_wait

    message = f"stopped {_describe(chat)}: {breach}"
    note_refusal(recorder, chat, message)
    trace_id = _trace_id(chat) if chat else None
    raise LimitExceeded(message, breach.limit, breach.value, breach.maximum, trace_id)


def note_refusal(recorder: Recorder, chat: Chat | None, message: str) -> None:
    """Tell `otel-agent run` and the chat that a limit has refused a step."""
    notices.note_call_refused(recorder, "limit", message)
    if chat:
        chat.note_refusal(message)


def _record_warning(recorder: Recorder, chat: Chat | None, warning: Breach) -> None:
    """Log that a limit that only warns has been reached, and store an event for it."""
    # Only the first time is a warning in the log. The store has an event for each.
    level = logging.WARNING
    if warning.limit in recorder.ledger.warned_limits:
        level = logging.INFO
    recorder.ledger.warned_limits.add(warning.limit)
    log.log(level, "otel-agent: a limit would have stopped %s: %s", _describe(chat), warning)

    attributes = recorder.shared_attributes(chat)
    attributes |= {name: value for name, value in warning._asdict().items() if value != ""}
    attributes[attr.EVENT] = "limit"
    event = Span(recorder.sink, "event limit", attributes, scope.parent_in(chat))
    event.finish(end_ns=event.start_ns)


def _describe(chat: Chat | None) -> str:
    """Name a chat in a message. This quotes no recorded text, since exceptions end up in logs."""
    if chat is None:
        return "a tool outside any chat"
    trace_id = _trace_id(chat)[:_TRACE_ID_CHARACTERS]
    agent = chat.span.recorded.get(attr.AGENT_NAME)
    if agent:
        return f'chat "{agent[:_AGENT_NAME_CHARACTERS]}" in trace {trace_id}'
    return f"the chat in trace {trace_id}"


def _trace_id(chat: Chat) -> str:
    return f"{chat.span.context.trace_id:032x}"
