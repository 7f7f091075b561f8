"""Reading a chat with the rest of its session, as far as that can be done quickly."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from otel_agent.analysis.session.tree import ChatNode, Session
from otel_agent.store.db.snapshots import Snapshot
from otel_agent.store.read import loading, sessions
from otel_agent.store.read.records import ChatRecord

# In a longer session, such as a web server's, each request is read alone.
MAX_CHATS = 500
MAX_SPANS = 4000
_READ_AT_ONCE = 2000


class ChatInSession(NamedTuple):
    session: Session
    chat: ChatNode
    is_whole: bool  # otherwise the session has only this chat's request


def size_of(store: Snapshot, session_id: str) -> sessions.Size:
    """Count a session's chats and spans, as far as `can_be_read_whole` needs them."""
    return sessions.size(store, session_id, MAX_CHATS + 1)


def can_be_read_whole(size: sessions.Size) -> bool:
    return size.chats <= MAX_CHATS and size.spans <= MAX_SPANS


def load_chat(store: Snapshot, record: ChatRecord) -> ChatInSession:
    """Read a chat with its session, or only with its request if the session is long."""
    is_whole = can_be_read_whole(size_of(store, record.session_id))
    session = _load(store, record.session_id, None if is_whole else record.id)
    chat = next(chat for chat in session.chats if chat.record.id == record.id)
    return ChatInSession(session, chat, is_whole)


def requests_in_sessions(
    store: Snapshot, chat_ids: list[int]
) -> Iterator[tuple[Session, list[ChatNode]]]:
    """Yield the requests that these chats belong to, each with as much of its session as fits."""
    is_whole: dict[str, bool] = {}
    parts: dict[tuple[str, int | None], set[int | None]] = defaultdict(set)
    for start in range(0, len(chat_ids), _READ_AT_ONCE):
        for chat in loading.read_chats(store, chat_ids[start : start + _READ_AT_ONCE]):
            name = chat.session_id
            if name not in is_whole:
                is_whole[name] = can_be_read_whole(size_of(store, name))
            parts[name, None if is_whole[name] else chat.id].add(chat.id)

    for (name, only_request_of), ids in parts.items():
        session = _load(store, name, only_request_of)
        wanted = {chat.request for chat in session.chats if chat.record.id in ids}
        yield session, [chat for chat in session.requests if chat.request in wanted]


def _load(store: Snapshot, session_id: str, only_request_of: int | None) -> Session:
    if only_request_of is None:
        return Session(store, session_id, loading.read_session(store, session_id))
    return Session(store, session_id, loading.read_request(store, only_request_of))
