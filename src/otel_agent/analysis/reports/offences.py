"""Judging a recorded session by limits and findings."""

import contextlib
import math
from collections.abc import Collection, Iterator

from msgspec import Struct

from otel_agent.analysis.findings import KINDS, diagnose, lacks_text_for
from otel_agent.analysis.findings.about_loops import most_repeats
from otel_agent.analysis.session import figures
from otel_agent.analysis.session.tree import ChatNode, Session, load
from otel_agent.analysis.words import count
from otel_agent.base.errors import NoStore
from otel_agent.rules.limits import Limits, describe, maxima
from otel_agent.settings import shown_path
from otel_agent.store.db.snapshots import snapshot
from otel_agent.store.read import sessions
from otel_agent.store.write import pending

STATUSES = ("error", "limited", "interrupted")
FAIL_ON = ("any", *KINDS, *STATUSES)


class Offence(Struct):
    kind: str  # a limit, a kind of finding, a status, "empty" or "unknown"
    message: str
    request: int | None = None
    trace_id: str | None = None
    user_message: str | None = None


class Judgement(Struct):
    session_id: str | None
    passed: bool
    requests: int
    offences: list[Offence]


class Figure(Struct):
    value: float | None  # as far as it is known
    gap: str = ""  # what it leaves out


def measure(session: Session, chats: list[ChatNode]) -> dict[str, Figure]:
    """By the name of the limit on it."""
    items = figures.billed(chats)
    bill, task_ms = figures.bill_as_recorded(items), figures.times(session, chats).task_ms
    without_usage = sum(map(figures.lacks_usage, items))
    has_calls = all(chat.has_calls for chat in chats)
    unread = sum(tool.args_json is None and tool.result_json is None for chat in chats for tool in chat.tools)
    is_open = any(chat.has_calls and chat.record.latency_ms is None for chat in chats)
    cost_gap = "it is still running, or was killed" if is_open else _gap(bill.unpriced_calls, "call", "no known cost")
    repeats = max((most_repeats(session, chat) for chat in chats), default=0)
    return {
        "max_cost_usd": Figure(bill.cost_usd, cost_gap),
        "max_tokens": Figure(figures.tokens(items).total or 0, _gap(without_usage, "call", "no usage")),
        "max_llm_calls": Figure(len(items), "" if has_calls else "its calls were not recorded"),
        "max_tool_calls": Figure(sum(chat.tool_count for chat in chats)),
        "max_repeats": Figure(repeats, _gap(unread, "tool call", "no stored text")),
        "max_seconds": Figure(task_ms and task_ms / 1000, "its time was not recorded" * (task_ms is None)),
    }


def _gap(how_many: int, noun: str, lack: str) -> str:
    return f"{count(how_many, noun)} {'has' if how_many == 1 else 'have'} {lack}" if how_many else ""


def _over(name: str, figure: Figure, maximum: float, who: str) -> str | None:
    if figure.value is not None and figure.value > maximum:
        return f"{who} {describe(name, figure.value, maximum)}"
    return f"{name} cannot be checked, since {figure.gap}" if figure.gap else None


def check(session: Session, limits: Limits, session_cost: float | None, fail_on: Collection[str]) -> Judgement:
    offences = sorted(_offences(session, limits, session_cost, fail_on), key=lambda one: one.request or math.inf)
    return Judgement(session.id, not offences, len(session.requests), offences)


def check_stored(
    path: str, given: str | None, limits: Limits, session_cost: float | None, fail_on: Collection[str]
) -> Judgement:
    """A missing session fails, and so does a store that spans have yet to reach."""
    what = f'no session "{given}"' if given else "no chat"
    judged = Judgement(given, False, 0, [Offence("empty", f"{shown_path(path)} has {what}")])
    with contextlib.suppress(NoStore), snapshot(path) as store:
        if sessions.matching(store, given) if given else sessions.latest(store):
            judged = check(load(store, given), limits, session_cost, fail_on)
    if pending.waiting(pending.folder_of(path)):
        judged.passed = False
        judged.offences.append(Offence("unknown", "some spans have not reached the store yet"))
    return judged


def _offences(
    session: Session, limits: Limits, session_cost: float | None, fail_on: Collection[str]
) -> Iterator[Offence]:
    def of(request: ChatNode, kind: str, message: str) -> Offence:
        return Offence(kind, message, request.request, request.record.trace_id, request.record.user_message)

    statuses = {*fail_on, "limited"} if "any" in fail_on else fail_on
    if not session.tools and not figures.billed(session.chats):
        yield Offence("empty", "the session has no model call and no tool call")
    for request in session.requests:
        measured = measure(session, request.family()) if maxima(limits) else {}
        for name, maximum in maxima(limits).items():
            if message := _over(name, measured[name], maximum, "it"):
                yield of(request, name, message)
        ended = (chat.record for chat in request.family() if chat is request or chat.record.status == "limited")
        if record := next((one for one in ended if one.status in statuses), None):
            yield of(request, str(record.status), f"it ended as {record.status}: {record.error or 'no message'}")
    if lacks_text_for(session, KINDS if "any" in fail_on else fail_on):
        yield Offence("unknown", "findings cannot be checked in full, since the calls' text was not recorded")
    if session_cost is not None and (
        message := _over("max_cost_usd", measure(session, session.chats)["max_cost_usd"], session_cost, "the session")
    ):
        yield Offence("max_session_cost_usd", message.replace("max_cost_usd", "max_session_cost_usd"))
    for finding in diagnose(session, with_minor=fail_on).findings if {*fail_on} - {*STATUSES} else ():
        if "any" in fail_on or finding.kind in fail_on:
            first = session.requests[finding.requests[0] - 1] if finding.requests else None
            message = finding.message.partition(": ")[2] if len(finding.requests) == 1 else finding.message
            yield of(first, finding.kind, message) if first else Offence(finding.kind, message)
