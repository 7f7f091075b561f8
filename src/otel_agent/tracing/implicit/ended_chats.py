"""The latest implicit chats that ended on a reply in text, which a program may yet act on."""

from collections.abc import Hashable, Iterable

from otel_agent.base import native
from otel_agent.base.indexed import Indexed
from otel_agent.tracing.chat import Chat
from otel_agent.tracing.implicit.waiting_chats import keys_of_latest_reply
from otel_agent.tracing.owners import Owner

_MIN_CAPACITY = 256
_MAX_BYTES = 64 << 20
_MAX_COMPARED = 64  # of the chats under one key


class EndedChats:
    """Keeps ended chats for a while, so that the call that answers a reply can reopen its chat.

    A chat gets its keys only when somebody searches. A program that asks only single questions
    never does, and so never pays for them.
    """

    def __init__(self) -> None:
        self._capacity = _MIN_CAPACITY
        self._index = Indexed[Chat]()
        self._without_keys: dict[Chat, None] = {}  # the oldest first
        self._lock = native.RLock()

    def __contains__(self, chat: Chat) -> bool:
        return chat in self._index

    def make_room_for(self, concurrent_calls: int) -> None:
        """Keep more chats from now on, if so many calls run side by side."""
        self._capacity = max(self._capacity, 2 * concurrent_calls)

    def add(self, chat: Chat) -> None:
        """Keep a chat, and forget the oldest ones if there is no room."""
        with self._lock:
            self._index.add(chat, size=chat.bytes_held)
            self._without_keys[chat] = None
            while oldest := self._index.oldest_beyond(self._capacity, _MAX_BYTES):
                self.remove(oldest)

    def remove(self, chat: Chat) -> bool:
        """Remove a chat, and return whether it was there."""
        with self._lock:
            self._without_keys.pop(chat, None)
            return self._index.remove(chat)

    def under(self, owner: Owner, keys: Iterable[Hashable]) -> list[Chat]:
        """Return the owner's newest chats under each key in turn."""
        self._add_missing_keys()
        found = []
        for key in keys:
            found += self._index.newest((owner, key), _MAX_COMPARED)
        return found

    def _add_missing_keys(self) -> None:
        with self._lock:
            for chat in list(self._without_keys):
                if self.remove(chat):
                    keys = [(chat.owner, key) for key in keys_of_latest_reply(chat)]
                    self._index.add(chat, keys, chat.bytes_held)
