"""Frameworks' runs that may have stopped to wait for a person. One that resumes stays one chat."""

from collections.abc import Collection, Iterable

from otel_agent.base.indexed import Indexed
from otel_agent.tracing.chat import Chat
from otel_agent.tracing.owners import Owner

_MAX_CHATS = 10_000
_MAX_BYTES = 64 << 20


class PausedChats:
    """Finds a paused chat by a key.

    A key is the id of a tool request that has no result yet, or that of the graph's thread.
    """

    def __init__(self) -> None:
        self._chats = Indexed[Chat]()

    def add(self, chat: Chat, owner: Owner, keys: Collection[object]) -> None:
        """Keep a chat that has ended, in case a run with one of these keys resumes it."""
        if not keys:
            return
        self._chats.add(chat, [(owner, key) for key in keys], chat.bytes_held)
        self._chats.trim(_MAX_CHATS, _MAX_BYTES)

    def take(self, owner: Owner, keys: Iterable[object]) -> Chat | None:
        """Remove and return the chat that a run with one of these keys resumes."""
        for key in keys:
            for chat in self._chats.newest((owner, key), 1):
                if self._chats.remove(chat) and chat.ended:
                    return chat
        return None
