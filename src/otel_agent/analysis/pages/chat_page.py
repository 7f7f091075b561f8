"""All that there is to say about one chat."""

from msgspec import Struct

from otel_agent.analysis.pages.finding_cache import ChatFinding, FindingCache
from otel_agent.analysis.pages.step_details import ChatStep, Detail, MessageView, chat_step, detail
from otel_agent.analysis.pages.waterfall import Bar, Waterfall
from otel_agent.analysis.session import figures
from otel_agent.analysis.session.chat_in_session import ChatInSession
from otel_agent.analysis.session.tree import NotFound
from otel_agent.store import comments, scores
from otel_agent.store.db.snapshots import Snapshot
from otel_agent.store.read import sessions
from otel_agent.store.read.listing import Listing
from otel_agent.store.read.records import ChatRecord, step_key
from otel_agent.store.scores import Score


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
    step: str
    detail: Detail
    comment: str | None
    previous_chat: int | None
    next_chat: int | None
    scores: list[Score]
    jaeger_url: str | None = None


def find_chat(store: Snapshot, chat_id: int) -> ChatRecord:
    for chat in sessions.read_chats(store, [chat_id]):
        return chat
    raise NotFound(
        f"There is no chat {chat_id}. It may have been pruned, or have become part of another."
    )


def chat_page(
    store: Snapshot,
    chat_id: int,
    step: str | None,
    view: MessageView,
    cache: FindingCache,
    among: Listing,
) -> ChatPage:
    around = ChatInSession(store, find_chat(store, chat_id))
    session, chat = around.load()
    outside = [] if chat.parent else sessions.spans_outside_chats(store, chat.record.trace_id)
    waterfall, diagnosed = Waterfall(session, chat, outside), cache.of(around, session)
    if (step := step or step_key(chat.record)) not in waterfall.records:
        raise NotFound(f'Chat {chat_id} has no step "{step}".')
    calls = sorted(
        (call for member in chat.family() for call in member.calls),
        key=session.call_numbers.__getitem__,
    )
    notes = [note for note in diagnosed.notes if "; the last: " not in note]
    if not around.is_whole:
        notes.append(
            "Its session is long, so this request was checked alone, and its calls are counted from 1."
        )
    points = [
        CallPoint(
            step_key(c),
            session.call_numbers[c],
            c.all_input,
            c.cache_read_tokens,
            figures.bill([c]).cost_usd,
        )
        for c in calls
    ]
    return ChatPage(
        chat_step(session, chat),
        chat.request if around.is_whole else None,
        figures.bill(figures.billed(chat.family())) if chat.sub_agents else None,
        *(diagnosed.by_chat.get(chat_id, []), notes, waterfall.steps, points),
        *(step, detail(session, waterfall.records[step], view)),
        comments.read(store, [chat.record.trace_id]).get(chat.record.trace_id),
        next(iter(among.after(chat_id, 1, backwards=True)), None),
        next(iter(among.after(chat_id, 1)), None),
        scores.of_chats(store, [chat_id]).get(chat_id, []),
    )
