"""A chat with the rest of its session, as far as that can be read quickly."""

from collections.abc import Hashable, Iterator

from otel_agent.analysis.session.tree import ChatNode, Session
from otel_agent.store.db.snapshots import Snapshot
from otel_agent.store.read import sessions
from otel_agent.store.read.records import NO_SESSION, ChatRecord

# In a longer session, such as a web server's, each request is looked at alone.
MAX_CHATS, MAX_SPANS = 500, 4000
_AT_ONCE = 2000


def can_be_read_whole(extent: sessions.Extent) -> bool:
    return extent.chats <= MAX_CHATS and extent.spans <= MAX_SPANS


class ChatInSession:
    def __init__(
        self, store: Snapshot, chat: ChatRecord, extents: dict[str, sessions.Extent] | None = None
    ) -> None:
        self._store, self._chat_id, self._session_id = (
            store,
            chat.id or 0,
            chat.session_id or NO_SESSION,
        )
        extents = {} if extents is None else extents
        if self._session_id not in extents:
            extents[self._session_id] = sessions.extent(store, self._session_id, MAX_CHATS + 1)
        extent = extents[self._session_id]
        self.is_whole = can_be_read_whole(extent)
        own = (chat.id, chat.ts, chat.status, chat.llm_calls_count or 0, chat.tool_calls_count or 0)
        self.key: Hashable = (self._session_id, extent) if self.is_whole else own
        self.spans = extent.spans if self.is_whole else 10 + own[3] + own[4]
        self.is_settled = not extent.running if self.is_whole else chat.status != "running"

    def load(self) -> tuple[Session, ChatNode]:
        store, chat_id = self._store, self._chat_id
        found = (
            sessions.read_session(store, self._session_id)
            if self.is_whole
            else sessions.read_request(store, chat_id)
        )
        session = Session(store, self._session_id, found)
        return session, next(chat for chat in session.chats if chat.record.id == chat_id)


def requests_in_sessions(
    store: Snapshot, chat_ids: list[int]
) -> Iterator[tuple[Session, list[ChatNode]]]:
    """The requests that these chats belong to."""
    extents: dict[str, sessions.Extent] = {}
    alike: dict[Hashable, tuple[ChatInSession, set[int | None]]] = {}
    for start in range(0, len(chat_ids), _AT_ONCE):
        for chat in sessions.read_chats(store, chat_ids[start : start + _AT_ONCE]):
            around = ChatInSession(store, chat, extents)
            alike.setdefault(around.key, (around, set()))[1].add(chat.id)
    for around, ids in alike.values():
        session = around.load()[0]
        yield (
            session,
            [
                chat
                for chat in session.requests
                if any(one.record.id in ids for one in chat.family())
            ],
        )
