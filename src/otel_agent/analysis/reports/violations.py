"""Judging a recorded session by limits and findings."""

import contextlib
import math
from collections.abc import Collection, Iterator
from typing import NamedTuple

from msgspec import Struct, structs

from otel_agent.analysis.findings import KINDS, SURE_WHILE_RUNNING, diagnose, lacks_text_for
from otel_agent.analysis.findings.about_loops import loops_in, most_repeats
from otel_agent.analysis.findings.finding import Finding
from otel_agent.analysis.session import figures
from otel_agent.analysis.session.chat_in_session import requests_in_sessions
from otel_agent.analysis.session.tree import ChatNode, Session, load
from otel_agent.analysis.words import count
from otel_agent.base.errors import NoStore
from otel_agent.rules.limits import Limits, describe, maxima
from otel_agent.settings import shown_path
from otel_agent.store.db.rows import timestamp
from otel_agent.store.db.snapshots import Snapshot, snapshot
from otel_agent.store.read import lookup, sessions
from otel_agent.store.read.periods import Period
from otel_agent.store.write import losses, pending

STATUSES = ("error", "limited", "interrupted")
FAIL_ON = ("any", *KINDS, *STATUSES)
_SESSION_COST = "max_session_cost_usd"


class Violation(Struct):
    """Holds one reason why a check fails."""

    kind: str  # a limit, a kind of finding, a status, "empty" or "unknown"
    message: str
    request: int | None = None
    trace_id: str | None = None
    user_message: str | None = None
    session_id: str | None = None


class Gap(Violation):
    """Says only that something cannot be checked. Its JSON is that of any violation."""


class CheckResult(Struct):
    """Holds the verdict on a session or a period."""

    session_id: str | None
    passed: bool
    requests: int
    offences: list[Violation]  # the released JSON key
    sessions: int = 1


class Rules(NamedTuple):
    """Holds what to check: limits for each request and for a session, and the kinds that fail."""

    limits: Limits
    session_cost: float | None
    fail_on: Collection[str]


class Figure(Struct):
    """Holds a figure that a limit applies to."""

    value: float | None  # as far as it is known
    gap: str = ""  # what it leaves out


def measure(session: Session, chats: list[ChatNode]) -> dict[str, Figure]:
    """Return the figures of some chats, each under the name of the limit on it."""
    items = figures.billed(chats)
    totals = figures.add_up(items)
    tokens = Figure(
        figures.Tokens.of(totals).total or 0,
        gap=_lacking(totals.calls_without_usage or 0, "call", "no usage"),
    )
    calls = Figure(len(items))  # a chat without its calls made at least one
    if totals.exact_llm_calls is None:
        calls.gap = "its calls were not recorded"
    return {
        "max_cost_usd": _cost(chats),
        "max_tokens": tokens,
        "max_llm_calls": calls,
        "max_tool_calls": Figure(sum(chat.tool_count for chat in chats)),
        "max_repeats": _repeats(session, chats),
        "max_seconds": _seconds(session, chats),
    }


def _cost(chats: list[ChatNode]) -> Figure:
    bill = figures.bill_as_recorded(figures.billed(chats))
    if any(chat.has_calls and chat.record.latency_ms is None for chat in chats):
        return Figure(bill.cost_usd, gap="it is still running, or was killed")
    return Figure(bill.cost_usd, gap=_lacking(bill.unpriced_calls, "call", "no known cost"))


def _repeats(session: Session, chats: list[ChatNode]) -> Figure:
    repeats = max((most_repeats(session, chat) for chat in chats), default=0)
    tools = [tool for chat in chats for tool in chat.tools]
    without_text = [tool for tool in tools if tool.args_json is None and tool.result_json is None]
    return Figure(repeats, gap=_lacking(len(without_text), "tool call", "no stored text"))


def _seconds(session: Session, chats: list[ChatNode]) -> Figure:
    task_ms = figures.times(session, chats).task_ms
    if task_ms is None:
        return Figure(None, gap="its time was not recorded")
    return Figure(task_ms / 1000)


def _lacking(how_many: int, noun: str, lack: str) -> str:
    """Describe a gap, as in "2 calls have no usage". Return nothing if there is none."""
    if not how_many:
        return ""
    verb = "has" if how_many == 1 else "have"
    return f"{count(how_many, noun)} {verb} {lack}"


def check(
    session: Session, limits: Limits, session_cost: float | None, fail_on: Collection[str]
) -> CheckResult:
    """Judge a whole session."""
    found = sorted(_violations(session, Rules(limits, session_cost, fail_on)), key=_by_request)
    return CheckResult(session.id, passed=not found, requests=len(session.requests), offences=found)


def check_stored(path: str, given: str | None, rules: Rules) -> CheckResult:
    """Judge a stored session, by default the latest.

    A missing session fails, and so does a store that spans have yet to reach.
    """
    missing = f'no session "{given}"' if given else "no chat"
    empty = Violation("empty", f"{shown_path(path)} has {missing}")
    result = CheckResult(given, passed=False, requests=0, offences=[empty])
    with contextlib.suppress(NoStore), snapshot(path) as store:
        if _has_session(store, given):
            session = load(store, given)
            result = check(session, rules.limits, rules.session_cost, rules.fail_on)
            # Without a name, the run that is meant may be a later one that never reached the store.
            end = None
            if given:
                end = timestamp(1000 * max(chat.record.end_us for chat in session.chats))
            _fail_for_losses(result, losses.between(path, store, session.chats[0].record.ts, end))
    _fail_for_waiting_spans(result, path)
    return result


def _has_session(store: Snapshot, given: str | None) -> bool:
    if given:
        return bool(sessions.matching(store, given))
    return bool(sessions.latest(store))


def check_period(path: str, period: Period, rules: Rules) -> CheckResult:
    """Judge the requests that ran in a period.

    A quiet period passes. A running request is judged as far as it has come.
    """
    result = CheckResult(session_id=None, passed=True, requests=0, offences=[], sessions=0)
    with snapshot(path) as store:
        chat_ids = [*lookup.lasting_into(store, period), *lookup.matching_requests(store, period)]
        for session, requests in requests_in_sessions(store, chat_ids):
            # A long session comes in parts, and each may repeat a violation of the whole session.
            result.offences += [
                violation
                for violation in so_far(session, requests, rules)
                if violation.request or violation not in result.offences
            ]
            result.requests += len(requests)
        result.passed = not result.offences
        result.sessions = len(sessions.names(store, None, period))
        _fail_for_losses(result, losses.between(path, store, period.since, period.until))
    _fail_for_waiting_spans(result, path)
    return result


def so_far(session: Session, requests: list[ChatNode], rules: Rules) -> list[Violation]:
    """Return the violations of some requests and of their session.

    Those that a running request may yet undo are left out.
    """
    chosen = {chat.request: chat for chat in requests}
    found = []
    for violation in _violations(session, rules._replace(session_cost=None), only=chosen):
        if violation.request is None:
            if violation.kind != "empty":
                found.append(violation)
        elif violation.request in chosen:
            has_ended = not chosen[violation.request].is_running
            if has_ended or _is_final(violation, rules.limits):
                found.append(violation)
    if rules.session_cost is not None:
        # The store is asked, since only a part of the session may have been read.
        bill = sessions.bill(session.store, session.id)
        gap = _lacking(bill.unpriced_calls, "call", "no known cost")
        found += _of_session_cost(Figure(bill.known_cost_usd, gap), rules.session_cost)
    found.sort(key=_by_request)
    return [structs.replace(violation, session_id=session.id) for violation in found]


def _by_request(violation: Violation) -> float:
    """Sort by request, with the violations of the whole session last."""
    return violation.request or math.inf


def _is_final(violation: Violation, limits: Limits) -> bool:
    """Whether a violation will stand, whatever its request does next."""
    if violation.kind in SURE_WHILE_RUNNING or violation.kind in STATUSES:
        return True
    return violation.kind in maxima(limits) and not isinstance(violation, Gap)


def _fail_for_losses(result: CheckResult, lost: list[losses.Loss]) -> None:
    for loss in lost:
        message = f"the record lacks {count(loss.spans, 'span')}, since {loss.cause}"
        result.offences.append(Gap("unknown", message))
        result.passed = False


def _fail_for_waiting_spans(result: CheckResult, path: str) -> None:
    if pending.waiting(pending.folder_of(path)):
        result.offences.append(Gap("unknown", "some spans have not reached the store yet"))
        result.passed = False


def _violations(session: Session, rules: Rules, only: Collection[int] = ()) -> Iterator[Violation]:
    """Yield a session's violations. `only` has the numbers of the requests to judge, if not all."""
    if not session.tools and not figures.billed(session.chats):
        yield Violation("empty", "the session has no model call and no tool call")
    for request in session.requests:
        if not only or request.request in only:
            yield from _of_limits(session, request, rules.limits)
            yield from _of_status(request, rules.fail_on)
    kinds = KINDS if "any" in rules.fail_on else rules.fail_on
    if lacks_text_for(session, kinds):
        yield Gap(
            "unknown", "findings cannot be checked in full, since the calls' text was not recorded"
        )
    if rules.session_cost is not None:
        yield from _of_session_cost(_cost(session.chats), rules.session_cost)
    yield from _of_findings(session, rules.fail_on, only)


def _in_request(request: ChatNode, violation: Violation) -> Violation:
    """Return a copy of a violation that names its request."""
    return structs.replace(
        violation,
        request=request.request,
        trace_id=request.record.trace_id,
        user_message=request.record.user_message,
    )


def _of_limits(session: Session, request: ChatNode, limits: Limits) -> Iterator[Violation]:
    """Yield a violation for each limit that a request is over, or that cannot be checked."""
    if not maxima(limits):
        return
    measured = measure(session, request.family())
    for name, maximum in maxima(limits).items():
        figure = measured[name]
        if figure.value is not None and figure.value > maximum:
            message = f"it {describe(name, figure.value, maximum)}"
            yield _in_request(request, Violation(name, message))
        elif figure.gap:
            yield _in_request(request, _unchecked(name, figure))


def _of_session_cost(cost: Figure, maximum: float) -> Iterator[Violation]:
    """Yield a violation if a session's cost is over its limit, or cannot be checked."""
    if cost.value is not None and cost.value > maximum:
        # The words are those for the limit on a request's cost.
        excess = describe("max_cost_usd", cost.value, maximum)
        excess = excess.replace("max_cost_usd", _SESSION_COST)
        yield Violation(_SESSION_COST, f"the session {excess}")
    elif cost.gap:
        yield _unchecked(_SESSION_COST, cost)


def _unchecked(limit: str, figure: Figure) -> Gap:
    return Gap(limit, f"{limit} cannot be checked, since {figure.gap}")


def _of_status(request: ChatNode, fail_on: Collection[str]) -> Iterator[Violation]:
    """Yield a violation if a request ended badly. Of its sub-agents, only a limit counts."""
    failing = set(fail_on)
    if "any" in failing:
        failing.add("limited")
    for chat in request.family():
        status = chat.record.status
        if status in failing and (chat is request or status == "limited"):
            message = f"it ended as {status}: {chat.record.error or 'no message'}"
            yield _in_request(request, Violation(status, message))
            return


def _of_findings(
    session: Session, fail_on: Collection[str], only: Collection[int]
) -> Iterator[Violation]:
    """Yield the violations for the findings of the kinds that fail."""
    if all(kind in STATUSES for kind in fail_on):
        return
    for finding in diagnose(session, with_minor=fail_on).findings:
        if "any" not in fail_on and finding.kind not in fail_on:
            continue
        violation = Violation(finding.kind, finding.message)
        if len(finding.requests) == 1:  # the violation names that request itself
            violation.message = finding.description
        requests = _responsible_requests(session, finding, only)
        for request in requests:
            yield _in_request(request, violation)
        if not requests:
            yield violation


def _responsible_requests(
    session: Session, finding: Finding, only: Collection[int]
) -> list[ChatNode]:
    """Return the requests that a finding counts against, preferring those in `only`.

    That is the first of each user, and any other request that has a whole loop of its own.
    """
    numbers = [number for number in finding.requests if number in only] or finding.requests
    responsible = []
    seen_users = set()
    for number in numbers:
        request = session.requests[number - 1]
        is_first_of_user = request.record.user_id not in seen_users
        if is_first_of_user or (finding.kind == "loop" and _has_own_loop(session, request)):
            responsible.append(request)
        seen_users.add(request.record.user_id)
    return responsible


def _has_own_loop(session: Session, request: ChatNode) -> bool:
    return any(loops_in(session, [chat]) for chat in request.family())
