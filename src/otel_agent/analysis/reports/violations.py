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
from otel_agent.store.db.snapshots import snapshot
from otel_agent.store.read import lookup, sessions
from otel_agent.store.read.periods import Period
from otel_agent.store.write import losses, pending

STATUSES = ("error", "limited", "interrupted")
FAIL_ON = ("any", *KINDS, *STATUSES)
_UNCHECKED = "cannot be checked"


class Violation(Struct):
    kind: str  # a limit, a kind of finding, a status, "empty" or "unknown"
    message: str
    request: int | None = None
    trace_id: str | None = None
    user_message: str | None = None
    session_id: str | None = None


class CheckResult(Struct):
    session_id: str | None
    passed: bool
    requests: int
    offences: list[Violation]
    sessions: int = 1


class Rules(NamedTuple):
    limits: Limits
    session_cost: float | None
    fail_on: Collection[str]


class Figure(Struct):
    value: float | None  # as far as it is known
    gap: str = ""  # what it leaves out


def measure(session: Session, chats: list[ChatNode]) -> dict[str, Figure]:
    """By the name of the limit on it."""
    items = figures.billed(chats)
    bill, task_ms = figures.bill_as_recorded(items), figures.times(session, chats).task_ms
    without_usage = sum(item.lacks_usage for item in items)
    has_calls = all(chat.has_calls for chat in chats)
    unread = sum(
        tool.args_json is None and tool.result_json is None for chat in chats for tool in chat.tools
    )
    is_open = any(chat.has_calls and chat.record.latency_ms is None for chat in chats)
    cost_gap = (
        "it is still running, or was killed"
        if is_open
        else _gap(bill.unpriced_calls, "call", "no known cost")
    )
    repeats = max((most_repeats(session, chat) for chat in chats), default=0)
    return {
        "max_cost_usd": Figure(bill.cost_usd, cost_gap),
        "max_tokens": Figure(
            figures.Tokens.of(figures.add_up(items)).total or 0,
            _gap(without_usage, "call", "no usage"),
        ),
        "max_llm_calls": Figure(len(items), "" if has_calls else "its calls were not recorded"),
        "max_tool_calls": Figure(sum(chat.tool_count for chat in chats)),
        "max_repeats": Figure(repeats, _gap(unread, "tool call", "no stored text")),
        "max_seconds": Figure(
            task_ms and task_ms / 1000, "its time was not recorded" * (task_ms is None)
        ),
    }


def _gap(how_many: int, noun: str, lack: str) -> str:
    return (
        f"{count(how_many, noun)} {'has' if how_many == 1 else 'have'} {lack}" if how_many else ""
    )


def _over(name: str, figure: Figure, maximum: float, who: str) -> str | None:
    if figure.value is not None and figure.value > maximum:
        return f"{who} {describe(name, figure.value, maximum)}"
    return f"{name} {_UNCHECKED}, since {figure.gap}" if figure.gap else None


def check(
    session: Session, limits: Limits, session_cost: float | None, fail_on: Collection[str]
) -> CheckResult:
    offences = sorted(_offences(session, limits, session_cost, fail_on), key=_by_request)
    return CheckResult(session.id, not offences, len(session.requests), offences)


def _by_request(offence: Violation) -> float:
    return offence.request or math.inf


def check_stored(path: str, given: str | None, rules: Rules) -> CheckResult:
    """A missing session fails, and so does a store that spans have yet to reach."""
    what = f'no session "{given}"' if given else "no chat"
    judged = CheckResult(given, False, 0, [Violation("empty", f"{shown_path(path)} has {what}")])
    with contextlib.suppress(NoStore), snapshot(path) as store:
        if sessions.matching(store, given) if given else sessions.latest(store):
            session = load(store, given)
            judged = check(session, *rules)
            # Without a name, the run that is meant may be a later one that never reached the store.
            end = (
                timestamp(1000 * max(chat.record.end_us for chat in session.chats))
                if given
                else None
            )
            _add_losses(judged, losses.between(path, store, session.chats[0].record.ts, end))
    return _with_waiting_spans(path, judged)


def check_period(path: str, period: Period, rules: Rules) -> CheckResult:
    """The requests that ran in it. A quiet period passes. A running request is judged as far as it has come."""
    judged = CheckResult(None, True, 0, [], 0)
    with snapshot(path) as store:
        wanted = lookup.matching_requests(store, period)
        for session, requests in requests_in_sessions(
            store, [*lookup.lasting_into(store, period), *wanted]
        ):
            found = so_far(session, requests, rules)
            judged.offences += [one for one in found if one.request or one not in judged.offences]
            judged.requests += len(requests)
        judged.sessions = len(sessions.names(store, None, period))
        _add_losses(judged, losses.between(path, store, period.since, period.until))
    judged.passed = not judged.offences
    return _with_waiting_spans(path, judged)


def so_far(session: Session, requests: list[ChatNode], rules: Rules) -> list[Violation]:
    """The offences of these requests and of their session, less those that a running request may yet undo."""
    chosen = {chat.request: chat for chat in requests}
    found = []
    for one in _offences(session, rules.limits, None, rules.fail_on, chosen):
        chat, is_sure = (
            chosen.get(one.request or 0),
            one.kind in SURE_WHILE_RUNNING or one.kind in STATUSES,
        )
        is_sure = is_sure or (one.kind in maxima(rules.limits) and not is_gap(one))
        if (chat and (is_sure or not chat.is_running)) or (
            one.request is None and one.kind != "empty"
        ):
            found.append(one)
    if rules.session_cost is not None:
        bill = sessions.bill(session.store, session.id)
        if message := _session_over(
            Figure(bill.known_cost_usd, _gap(bill.unpriced_calls, "call", "no known cost")),
            rules.session_cost,
        ):
            found.append(Violation("max_session_cost_usd", message))
    return [structs.replace(one, session_id=session.id) for one in sorted(found, key=_by_request)]


def is_gap(offence: Violation) -> bool:
    """Whether it only says that something cannot be checked."""
    return offence.kind == "unknown" or offence.message.startswith(f"{offence.kind} {_UNCHECKED}")


def _session_over(cost: Figure, maximum: float) -> str | None:
    message = _over("max_cost_usd", cost, maximum, "the session")
    return message and message.replace("max_cost_usd", "max_session_cost_usd")


def _add_losses(judged: CheckResult, lost: list[losses.Loss]) -> None:
    for loss in lost:
        judged.passed = False
        judged.offences.append(
            Violation(
                "unknown", f"the record lacks {count(loss.spans, 'span')}, since {loss.cause}"
            )
        )


def _with_waiting_spans(path: str, judged: CheckResult) -> CheckResult:
    if pending.waiting(pending.folder_of(path)):
        judged.passed = False
        judged.offences.append(Violation("unknown", "some spans have not reached the store yet"))
    return judged


def _offences(
    session: Session,
    limits: Limits,
    session_cost: float | None,
    fail_on: Collection[str],
    only: Collection[int] = (),
) -> Iterator[Violation]:
    def of(request: ChatNode, kind: str, message: str) -> Violation:
        return Violation(
            kind, message, request.request, request.record.trace_id, request.record.user_message
        )

    statuses = {*fail_on, "limited"} if "any" in fail_on else fail_on
    if not session.tools and not figures.billed(session.chats):
        yield Violation("empty", "the session has no model call and no tool call")
    for request in (chat for chat in session.requests if not only or chat.request in only):
        measured = measure(session, request.family()) if maxima(limits) else {}
        for name, maximum in maxima(limits).items():
            if message := _over(name, measured[name], maximum, "it"):
                yield of(request, name, message)
        ended = (
            chat.record
            for chat in request.family()
            if chat is request or chat.record.status == "limited"
        )
        if record := next((one for one in ended if one.status in statuses), None):
            yield of(
                request,
                str(record.status),
                f"it ended as {record.status}: {record.error or 'no message'}",
            )
    if lacks_text_for(session, KINDS if "any" in fail_on else fail_on):
        yield Violation(
            "unknown", "findings cannot be checked in full, since the calls' text was not recorded"
        )
    if session_cost is not None and (
        message := _session_over(measure(session, session.chats)["max_cost_usd"], session_cost)
    ):
        yield Violation("max_session_cost_usd", message)
    for finding in (
        diagnose(session, with_minor=fail_on).findings if {*fail_on} - {*STATUSES} else ()
    ):
        if "any" in fail_on or finding.kind in fail_on:
            message = (
                finding.message.partition(": ")[2]
                if len(finding.requests) == 1
                else finding.message
            )
            offenders = _offenders(session, finding, only)
            yield from (of(request, finding.kind, message) for request in offenders)
            if not offenders:
                yield Violation(finding.kind, message)


def _offenders(session: Session, finding: Finding, only: Collection[int]) -> list[ChatNode]:
    """Return the requests that a finding counts against, preferring those in `only`.

    That is the first of each user, and any other request that has a whole loop of its own.
    """
    numbers = sorted({*finding.requests} & {*only} or finding.requests)
    offenders, seen = [], set()
    for request in (session.requests[number - 1] for number in numbers):
        has_own_loop = finding.kind == "loop" and any(
            loops_in(session, [chat]) for chat in request.family()
        )
        if has_own_loop or request.record.user_id not in seen:
            offenders.append(request)
        seen.add(request.record.user_id)
    return offenders
