"""Reading many chats, each with its whole session, or with a part of it if that is long."""

from collections.abc import Iterator
from typing import NamedTuple

from otel_agent.analysis.session.chat_in_session import can_be_read_whole, size_of
from otel_agent.analysis.session.figures import grouped
from otel_agent.analysis.session.tree import Session
from otel_agent.store.db.snapshots import Snapshot
from otel_agent.store.read import loading, lookup
from otel_agent.store.read.chat_states import ChatState, ChatStates

CHATS_IN_A_PART = 100
_CHATS_FOR_CONTEXT = 10  # before those; a broken prompt cache shows only beside an earlier request


class SessionPart(NamedTuple):
    """A session or a part of a long one, with the chats that it was read for."""

    session: Session
    chats: list[ChatState]
    is_whole: bool


def read_parts(
    store: Snapshot, states: ChatStates, chats: list[ChatState]
) -> Iterator[SessionPart]:
    """Yield parts that hold these chats, which come the latest first. Parts may overlap."""
    for name, its_chats in grouped(chats, lambda chat: chat.session_id).items():
        if can_be_read_whole(size_of(store, name)):
            session = Session(store, name, loading.read_session(store, name))
            yield SessionPart(session, states.of_session(name), is_whole=True)
        else:
            yield from _parts_of_long_session(store, states, name, its_chats)


def _parts_of_long_session(
    store: Snapshot, states: ChatStates, name: str, chats: list[ChatState]
) -> Iterator[SessionPart]:
    done: set[int] = set()
    for start in range(0, len(chats), CHATS_IN_A_PART):
        some = [chat for chat in chats[start : start + CHATS_IN_A_PART] if chat.id not in done]
        if not some:
            continue
        ids = lookup.with_their_traces(store, [chat.id for chat in some])
        done.update(ids)
        before = lookup.chats_before(store, name, some[-1].ts, _CHATS_FOR_CONTEXT)
        context = lookup.with_their_traces(store, before)
        session = Session(store, name, loading.read_with_steps(store, [*ids, *context]))
        yield SessionPart(session, states.of_chats(ids), is_whole=False)
