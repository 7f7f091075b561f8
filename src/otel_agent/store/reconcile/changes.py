"""What a plan may change in the store."""

from typing import NamedTuple

from msgspec import Struct

from otel_agent.store.db.rows import Key, Row
from otel_agent.store.reconcile.trace_tree import Kind, Node


class Demotion(NamedTuple):
    """A chat, call or tool call only repeats another. It becomes a plain span."""

    span: Node
    was: Kind
    row_id: int | None
    # The row of the copy that counts, if that is to take over what only the repeat has
    heir_id: int | None


class Placement(NamedTuple):
    """Where a call, a tool call or a plain span belongs."""

    chat_span_id: str | None
    session_id: str | None


class AnswerSource(NamedTuple):
    """The chat that resumed another one, whose answer becomes that of the two."""

    key: Key
    row_id: int | None


class Borrowing(NamedTuple):
    """A chat takes the messages that it lacks from its calls."""

    chat: Key
    roles: str
    first_call: Node
    last_calls: list[Node]  # the last first


class Plan(Struct):
    """All the changes that some traces need."""

    demotions: list[Demotion] = []  # in order, since an heir may be demoted in turn
    placements: dict[Node, Placement] = {}
    chats: dict[Key, Row] = {}  # the columns to set
    answers: dict[Key, AnswerSource] = {}
    borrowings: list[Borrowing] = []
    renamed_stand_ins: dict[int, str] = {}  # the span id of the real chat that takes each row
    emptied_stand_ins: list[int] = []

    def change_chat(self, key: Key, columns: Row) -> None:
        self.chats.setdefault(key, {}).update(columns)

    def add_up_again(self, trace_id: str, chat_span_id: str | None) -> None:
        """Note that a chat has gained or lost a step."""
        if chat_span_id:
            self.chats.setdefault((trace_id, chat_span_id), {})
