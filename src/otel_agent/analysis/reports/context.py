"""The messages of one call, with their sizes and how often they were sent again."""

from typing import Literal, get_args

from msgspec import Struct

from otel_agent.analysis.profile import division
from otel_agent.analysis.profile.division import SentMessage, Share
from otel_agent.analysis.profile.ledger import Ledger
from otel_agent.analysis.profile.prompts import Part
from otel_agent.analysis.session.histories import HistoryMessage, as_text
from otel_agent.analysis.session.tree import ChatNode, Session
from otel_agent.analysis.words import excerpt
from otel_agent.protocols.attachments import Attachment
from otel_agent.store.read.records import CallRecord

Filter = Literal["large", "tool", "assistant", "user", "system"]
FILTERS: tuple[Filter, ...] = get_args(Filter)
LARGE_CHARACTERS = 1000


class SeenAttachment(Struct):
    """Describes an image or a file in a message."""

    kind: str
    media_type: str | None
    name: str | None
    bytes: int | None  # None if it is not stored, as when the message only has its address
    id: str | None

    @staticmethod
    def of(attachment: Attachment) -> "SeenAttachment":
        name = excerpt(attachment.name, 200) or None
        seen = SeenAttachment(attachment.kind, attachment.media_type, name, bytes=None, id=None)
        if attachment.data:
            seen.bytes = len(attachment.data)
            seen.id = attachment.id
        return seen


class SeenMessage(Struct):
    """Holds one message that the model saw, or the definition of one tool."""

    position: int  # from 1; a definition has 0
    role: str
    name: str | None  # of the tool that it asks for, or that it comes from
    size: int  # in characters
    resent: int | None  # by later calls, in the whole session
    content: str
    attachments: list[SeenAttachment] = []
    tokens: int | None = None  # with its attachments; None if the call's usage is unknown
    cost_usd: float | None = None  # of all its sendings, in the whole session


class Seen(Struct):
    """Holds what the model saw at one call."""

    session_id: str
    # None if no call's messages are stored. These then come from the last chat's own rows.
    call: int | None
    span_id: str | None
    model: str | None
    input_tokens: int | None  # with cached ones
    total_messages: int
    total_size: int
    messages: list[SeenMessage]
    tool_definitions: list[SeenMessage]  # the largest first


def context(session: Session, call: CallRecord | None = None, only: Filter | None = None) -> Seen:
    """Return the messages of a call, by default the one that `last_call` chooses."""
    call = call or last_call(session)
    messages: list[SeenMessage] = []
    definitions: list[SeenMessage] = []
    if call is None:
        messages = from_rows(session.requests[-1])
        call = CallRecord()  # of which nothing is known
    elif call in session.histories.of:
        reader = _CallReader(session, call)
        messages = reader.messages()
        definitions = reader.definitions()
    return Seen(
        session_id=session.id,
        call=session.call_numbers.get(call),
        span_id=call.span_id,
        model=call.model,
        input_tokens=call.all_input,
        total_messages=len(messages),
        total_size=sum(message.size for message in messages),
        messages=_filtered(messages, only),
        tool_definitions=_filtered(definitions, only),
    )


class _CallReader:
    """Lists what one call sent, with the figures that the session's profile has for it."""

    def __init__(self, session: Session, call: CallRecord) -> None:
        ledger = Ledger.of(session)
        self._call = call
        self._histories = session.histories
        self._builder = ledger.builder
        self._sent: dict[HistoryMessage, SentMessage] = division.of_session(ledger).messages()

    def messages(self) -> list[SeenMessage]:
        call = self._call
        context = self._histories.of[call]
        messages = []
        for message in context.system:
            messages.append(self._seen(message, None, self._builder.parts_of(call, message)))
        for node in context.tip.history():
            messages.append(self._seen(node.message, node.name, self._builder.parts_at(call, node)))
        for position, seen in enumerate(messages, 1):
            seen.position = position
        from_the_end = self._histories.attachments(call)
        for seen, attachments in zip(reversed(messages), from_the_end, strict=False):
            seen.attachments = [SeenAttachment.of(attachment) for attachment in attachments]
        return messages

    def definitions(self) -> list[SeenMessage]:
        definitions = [
            self._seen(tool.message, tool.name, self._builder.parts_of(self._call, tool.message))
            for tool in self._builder.definitions(self._call)
        ]
        return sorted(definitions, key=lambda definition: -definition.size)

    def _seen(self, message: HistoryMessage, name: str | None, parts: list[Part]) -> SeenMessage:
        """Describe a message. A growing prompt has the parts of several."""
        origins = dict.fromkeys(part.origin.message for part in parts if part.origin)
        sent = [self._sent[origin] for origin in origins]
        seen = SeenMessage(
            position=0,
            role=message.role,
            name=name,
            size=message.size,
            resent=min(one.sendings for one in sent) - 1,
            content=message.content,
        )
        if self._call.all_input is not None:
            share = Share()
            for one in sent:
                share.add(one.share)
            seen.tokens = sum(part.tokens for part in parts)
            if share.cost_usd is not None:
                seen.cost_usd = round(share.cost_usd, 12)
        return seen


def _filtered(messages: list[SeenMessage], only: Filter | None) -> list[SeenMessage]:
    if only is None:
        return messages
    if only == "large":
        large = [message for message in messages if message.size > LARGE_CHARACTERS]
        return sorted(large, key=lambda message: -message.size)
    return [message for message in messages if message.role == only]


def from_rows(chat: ChatNode) -> list[SeenMessage]:
    """Return the messages that the rows of a chat and of its tool calls hold."""
    messages: list[SeenMessage] = []

    def add(role: str, text: str, name: str | None = None) -> None:
        position = len(messages) + 1
        messages.append(SeenMessage(position, role, name, len(text), resent=None, content=text))

    record = chat.record
    if record.system_message:
        add("system", record.system_message)
    if record.user_message:
        add("user", record.user_message)
    for tool in chat.tools:
        if tool.result_json is not None:
            add("tool", as_text(tool.result), name=tool.tool_name)
    if record.assistant_message:
        add("assistant", record.assistant_message)
    return messages


def last_call(session: Session) -> CallRecord | None:
    """Return the last call whose messages are stored.

    If that is from a sub-agent that has ended, prefer the last call that its request made itself.
    """
    calls = list(session.histories.of)
    if not calls:
        return None
    last_chat = session.chat_of.get(calls[-1])
    if last_chat is None or last_chat.record.latency_ms is None:
        return calls[-1]
    for call in reversed(calls):
        chat = session.chat_of.get(call)
        if chat and chat.parent is None:
            if chat.request == last_chat.request:
                return call
            break
    return calls[-1]
