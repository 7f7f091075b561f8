"""Frameworks' runs that may have stopped to wait for a person, so that one that is resumed stays one chat."""

from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from otel_agent.tracing.chat import Chat

_MOST_KEYS = 1000


class PausedChats:
    """A key is the id of a tool request that has no result yet, or that of a graph's thread."""

    def __init__(self) -> None:
        self._chats: dict[tuple[str, object], Chat] = {}

    def add(self, chat: "Chat", keys: Collection[object]) -> None:
        for key in keys:
            self._chats[chat.session, key] = chat
            if len(self._chats) > _MOST_KEYS:
                self._chats.pop(next(iter(self._chats.copy())), None)

    def take(self, session: str, keys: Iterable[object]) -> "Chat | None":
        found = [self._chats.pop((session, key), None) for key in keys]
        return next((chat for chat in found if chat and chat.ended), None)
