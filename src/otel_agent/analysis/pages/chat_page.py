"""The page of one chat: its steps, its findings and the details of one step."""

import shlex

from msgspec import Struct

from otel_agent.analysis.findings import diagnose, ending_notes
from otel_agent.analysis.findings.finding import Finding
from otel_agent.analysis.pages.profiles import PicturedProfile, Pictures
from otel_agent.analysis.pages.step_details import ChatStep, Detail, MessageView, chat_step, detail
from otel_agent.analysis.pages.waterfall import Bar, Waterfall
from otel_agent.analysis.reports import call_list
from otel_agent.analysis.session import figures
from otel_agent.analysis.session.chat_in_session import load_chat
from otel_agent.analysis.session.tree import ChatNode, NotFound, Session
from otel_agent.store import comments, scores
from otel_agent.store.db.snapshots import Snapshot
from otel_agent.store.read import loading
from otel_agent.store.read.listing import Listing
from otel_agent.store.read.records import CallRecord, ChatRecord, step_key
from otel_agent.store.read.totals import Totals
from otel_agent.store.scores import Score

_CHECKED_ALONE = (
    "Its session is long, so this request was checked alone, and its calls are counted from 1."
)


class ChatFinding(Struct):
    kind: str
    message: str
    evidence: list[str]
    command: str | None
    requests: list[int]
    steps: list[str]  # those in this chat and its sub-agents


class CallPoint(Struct):
    step: str
    call: int
    input_tokens: int | None  # with cached ones
    cache_read_tokens: int | None
    cost_usd: float | None


class ChatPage(Struct):
    chat: ChatStep
    request: int | None  # its number in the session; None if that is too long to be read whole
    with_sub_agents: figures.Bill | None
    findings: list[ChatFinding]
    notes: list[str]
    steps: list[Bar]
    calls: list[CallPoint]
    money: PicturedProfile  # of this chat and its sub-agents
    step: str
    detail: Detail
    comment: str | None
    previous_chat: int | None
    next_chat: int | None
    scores: list[Score]
    can_be_a_scenario: bool
    jaeger_url: str | None = None
    rerun_command: str | None = None  # if the step is a call that can be sent again


def find_chat(store: Snapshot, chat_id: int) -> ChatRecord:
    """Read a chat by its row id. Raises NotFound."""
    for chat in loading.read_chats(store, [chat_id]):
        return chat
    raise NotFound(
        f"There is no chat {chat_id}. It may have been pruned, or have become part of another."
    )


def chat_page(
    store: Snapshot,
    chat_id: int,
    step: str | None,
    view: MessageView,
    listing: Listing,
    pictures: Pictures,
) -> ChatPage:
    """Gather the page of a chat, with the details of one step. Its neighbours are the listing's."""
    session, chat, is_whole = load_chat(store, find_chat(store, chat_id))
    outside = []
    if not chat.parent:
        outside = loading.spans_outside_chats(store, chat.record.trace_id)
    waterfall = Waterfall(session, chat, outside)
    step = step or step_key(chat.record)
    if step not in waterfall.records:
        raise NotFound(f'Chat {chat_id} has no step "{step}".')

    # A finding's wording quotes recorded text, which the cache of findings must not hold.
    diagnosis = diagnose(session, "session" if is_whole else "request")
    page = ChatPage(
        chat=chat_step(session, chat),
        request=None,
        with_sub_agents=None,
        findings=_findings_in(session, chat, diagnosis.findings, is_whole),
        notes=[note for note in diagnosis.notes if note not in ending_notes(session)],
        steps=waterfall.steps,
        calls=_call_points(session, chat),
        money=pictures.of_chats(session, chat.family()),
        step=step,
        detail=detail(session, waterfall.records[step], view),
        comment=comments.read(store, [chat.record.trace_id]).get(chat.record.trace_id),
        previous_chat=next(iter(listing.after(chat_id, 1, backwards=True)), None),
        next_chat=next(iter(listing.after(chat_id, 1)), None),
        scores=scores.of_chats(store, [chat_id]).get(chat_id, []),
        can_be_a_scenario=bool(chat.record.user_message) and not chat.only_prepares,
    )
    if is_whole:
        page.request = chat.request
    else:
        page.notes.append(_CHECKED_ALONE)
    record = waterfall.records[step]
    if isinstance(record, CallRecord):
        page.rerun_command = _rerun_command(session, record, is_whole=is_whole)
    if chat.sub_agents:
        page.with_sub_agents = figures.Bill.of(figures.totals_of(chat.family()))
    return page


def _rerun_command(session: Session, call: CallRecord, *, is_whole: bool) -> str | None:
    if call_list.why_it_cannot_be_rerun(call):
        return None
    name = str(session.call_numbers[call])
    if not is_whole:  # its number is not the one that it has in the whole session
        name = shlex.quote(call.span_id or "")
    return f"otel-agent rerun {session.handle} --call {name}"


def _findings_in(
    session: Session, chat: ChatNode, findings: list[Finding], is_whole: bool
) -> list[ChatFinding]:
    """Return the findings that are about a step of this chat or of its sub-agents."""
    family = set(chat.family())
    found = []
    for finding in findings:
        steps = [step_key(one) for one in finding.records if session.owner_of(one) in family]
        if not steps:
            continue
        shown = ChatFinding(finding.kind, finding.description, finding.evidence, None, [], steps)
        if is_whole:  # numbers count from the start of the session
            shown.command = finding.command
            shown.requests = finding.requests
            if len(finding.requests) > 1:
                shown.message = finding.message
        found.append(shown)
    return found


def _call_points(session: Session, chat: ChatNode) -> list[CallPoint]:
    calls = [call for member in chat.family() for call in member.calls]
    return [
        CallPoint(
            step=step_key(call),
            call=session.call_numbers[call],
            input_tokens=call.all_input,
            cache_read_tokens=call.cache_read_tokens,
            cost_usd=Totals.of_record(call).cost_usd,
        )
        for call in sorted(calls, key=session.call_numbers.__getitem__)
    ]
