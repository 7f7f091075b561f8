"""The messages of one call, with their sizes and what sending them again and again has cost."""

from collections.abc import Iterator
from typing import Literal, get_args

from msgspec import Struct

from otel_agent.analysis.session.histories import as_text
from otel_agent.analysis.session.sendings import sendings
from otel_agent.analysis.session.tree import ChatNode, Session
from otel_agent.analysis.words import excerpt
from otel_agent.store.read.records import CallRecord

Filter = Literal["large", "tool", "assistant", "user", "system"]
FILTERS: tuple[Filter, ...] = get_args(Filter)
LARGE_CHARACTERS = 1000


class SeenAttachment(Struct):
    kind: str
    media_type: str | None
    name: str | None
    bytes: int | None  # None if it is not stored, as when the message only has its address
    id: str | None


class SeenMessage(Struct):
    position: int
    role: str
    name: str | None  # of the tool that it asks for, or that it comes from
    size: int  # in characters
    resent: int | None  # by later calls, in the whole session
    content: str
    attachments: list[SeenAttachment] = []


class Seen(Struct):
    session_id: str
    call: (
        int | None
    )  # None: no call's messages are stored, and these come from the last chat's own row
    span_id: str | None
    model: str | None
    input_tokens: int | None  # with cached ones
    total_messages: int
    total_size: int
    messages: list[SeenMessage]


def context(session: Session, call: CallRecord | None = None, only: Filter | None = None) -> Seen:
    """By default at the last call that the user's request made itself, rather than through a sub-agent."""
    call = call or last_call(session)
    if call and (seen := session.histories.of.get(call)):
        sent = sendings(session)
        named = [
            *((said, None) for said in seen.system),
            *((node.said, node.name) for node in seen.tip.history()),
        ]
        messages = [
            SeenMessage(position, said.role, name, said.size, sent[said].times - 1, said.content)
            for position, (said, name) in enumerate(named, 1)
        ]
        for message, some in zip(
            reversed(messages), session.histories.attachments(call), strict=False
        ):
            for one in some:
                stored = (len(one.data), one.id) if one.data else (None, None)
                message.attachments.append(
                    SeenAttachment(
                        one.kind, one.media_type, excerpt(one.name, 200) or None, *stored
                    )
                )
    else:
        rows = () if call else from_rows(session.requests[-1])
        messages = [
            SeenMessage(n, role, name, len(text), None, text)
            for n, (role, name, text) in enumerate(rows, 1)
        ]
    chosen = [message for message in messages if only in (None, message.role)]
    if only == "large":
        chosen = sorted(
            (message for message in messages if message.size > LARGE_CHARACTERS),
            key=lambda m: -m.size,
        )
    size, at = sum(message.size for message in messages), call or CallRecord()
    number = session.call_numbers.get(at)
    return Seen(session.id, number, at.span_id, at.model, at.all_input, len(messages), size, chosen)


def from_rows(chat: ChatNode) -> Iterator[tuple[str, str | None, str]]:
    """The role, tool name and text of what a chat's own rows hold."""
    record = chat.record
    for role, text in (("system", record.system_message), ("user", record.user_message)):
        if text:
            yield role, None, text
    for tool in chat.tools:
        if tool.result_json is not None:
            yield "tool", tool.tool_name, as_text(tool.result)
    if record.assistant_message:
        yield "assistant", None, record.assistant_message


def last_call(session: Session) -> CallRecord | None:
    def is_own(call: CallRecord) -> bool:
        chat = session.chat_of.get(call)
        return chat is not None and chat.parent is None

    calls = list(session.histories.of)
    if not calls:
        return None
    last = session.chat_of.get(calls[-1])
    own = next(filter(is_own, reversed(calls)), None)
    finished = (
        last
        and last.record.latency_ms is not None
        and own
        and session.chat_of[own].request == last.request
    )
    return own if finished else calls[-1]
