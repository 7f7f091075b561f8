"""Finding the chat that a model call belongs to, and recording the tool results that it brings."""

from typing import NamedTuple

from msgspec import Struct
from opentelemetry.trace import SpanContext

from otel_agent.base import attributes as attr
from otel_agent.protocols.types import ToolResult
from otel_agent.rules import loops, nudges, steps
from otel_agent.rules.sent import RequestView
from otel_agent.tracing import inferred_tools, late_joins, scope
from otel_agent.tracing.chat import Chat
from otel_agent.tracing.chat_runs import start_chat
from otel_agent.tracing.implicit import tool_callers
from otel_agent.tracing.implicit.chats import Resumed
from otel_agent.tracing.implicit.retries import Sender
from otel_agent.tracing.owners import Owner
from otel_agent.tracing.state import Recorder

_AFTER_A_RETRIEVAL = attr.CHAT_OPERATIONS | {"rerank"}
_MAX_MESSAGES_PER_RESULT = 3  # before a request's tail


class Placement(Struct):
    """The chat of a call, and the call's part in it."""

    chat: Chat
    is_implicit: bool = False  # the chat was found in the traffic, and ends by it
    is_auxiliary: bool = False  # a tool makes the call, or it is no turn of the conversation


class NewChat(NamedTuple):
    """What is known of the chat that a call starts, if it continues none."""

    parent: SpanContext | None = None  # the span above it
    agent: str | None = None
    outer: Chat | None = None  # whose sub-agent it is


def place(
    recorder: Recorder, sent: RequestView, sender: Sender, new_chat: NewChat, now_ns: int
) -> Placement:
    """Find or start the chat for a call."""
    here = scope.current()
    if here.chat:
        return _place_in(here.chat, sent, now_ns, is_in_a_tool=here.tool is not None)

    owner = recorder.owner_in(here)
    if _is_outside_the_conversation(sent):
        caller = recorder.implicit.running_tools_here(owner)
        if caller:
            return _place_in(caller, sent, now_ns, is_in_a_tool=True)

    chat = _implicit_chat(recorder, owner, sent, sender, new_chat, now_ns)
    if chat.budgets:
        chat.agent_hash = tool_callers.hash_of_agent(sent)
    is_auxiliary = _is_outside_the_conversation(sent)
    chat.note_request(sent, is_auxiliary=is_auxiliary, is_step=True)
    return Placement(chat, is_implicit=True, is_auxiliary=is_auxiliary)


def _is_outside_the_conversation(sent: RequestView) -> bool:
    """Whether a call is for an embedding, an image or the like."""
    return sent.request.protocol.operation in attr.NON_CHAT_OPERATIONS


def _place_in(chat: Chat, sent: RequestView, now_ns: int, *, is_in_a_tool: bool) -> Placement:
    """Put a call into the chat whose code or tool makes it."""
    if _is_outside_the_conversation(sent):
        chat.note_request(sent, is_auxiliary=True, is_step=False)
        return Placement(chat, is_auxiliary=True)
    if chat.predecessor:
        _record_results(chat.predecessor, sent, chat.span.start_ns)
        chat.predecessor = None
    _record_results(chat, sent, now_ns)
    reading = _record_text_step(chat, sent, now_ns)
    chat.note_request(sent, is_auxiliary=is_in_a_tool, is_step=_is_programs_step(reading))
    return Placement(chat, is_auxiliary=is_in_a_tool)


def _is_programs_step(reading: steps.StepReading | None) -> bool:
    """Whether what follows a reply is surely the program's, and not a new message of the user's."""
    if reading is None:
        return False
    return bool(reading.action or reading.is_rejection or not reading.result)


def _implicit_chat(
    recorder: Recorder,
    owner: Owner,
    sent: RequestView,
    sender: Sender,
    new_chat: NewChat,
    now_ns: int,
) -> Chat:
    """Return the implicit chat that a call continues, or else start one."""
    implicit = recorder.implicit
    by_text = None
    resumed = implicit.resume(owner, sent, sender)
    if resumed:
        if _take_results(resumed, sent, now_ns):
            return resumed.chat
        implicit.end(resumed.chat, now_ns)
    elif not _is_outside_the_conversation(sent):
        by_text = implicit.resume_by_text(owner, sent, sender)
        if by_text and by_text.reading:
            chat = by_text.chat
            if by_text.reading.earlier_steps:
                chat = late_joins.join(chat, by_text.reading.earlier_steps)
                implicit.note_joined(by_text.chat, chat)
            _note_sent_along(chat, sent)
            inferred_tools.record_text_step(chat, by_text.match, by_text.reading, now_ns)
            return chat

    if not resumed and sent.request.protocol.operation in _AFTER_A_RETRIEVAL:
        retrieving = implicit.resume_after_retrieval(owner, sent, sender)
        if retrieving:
            return retrieving

    chat = start_chat(
        recorder,
        owner,
        {"helper": new_chat.agent} if new_chat.agent else {},
        declared=False,
        first_call=sent,
        parent=new_chat.parent,
        start_ns=now_ns,
        outer=new_chat.outer,
    )
    implicit.note_calling(chat, sender)
    if resumed:
        chat.note_interjection(resumed.chat, sent.tail[-1].text)
    elif by_text:
        late_joins.note_beginning(chat, by_text.chat, by_text.match)
    return chat


def _take_results(resumed: Resumed, sent: RequestView, now_ns: int) -> bool:
    """Record what a call brings to a waiting chat. Return whether the chat goes on with the call.

    It does not if a person's message follows the tool results. They then only complete the old
    chat, and the message starts a new one.
    """
    chat = resumed.chat
    has_results = _record_results(chat, sent, now_ns)
    reading = None
    if not (has_results and sent.ends_in_user_message):
        reading = _record_text_step(chat, sent, now_ns)
    if not has_results or resumed.is_retry or reading is not None:
        return True
    if not nudges.ends_in_a_users_words(sent):
        return True
    if chat.interjections.is_nudge(sent.tail[-1].text):
        chat.note_nudge()
        return True
    return False


def _record_results(chat: Chat, sent: RequestView, now_ns: int) -> bool:
    """Record the unmeasured tools whose results a call brings in the protocol's own way.

    Return whether it brings any results.
    """
    _note_sent_along(chat, sent)
    answered_in_tail = chat.tools.answer(sent.results)
    earlier_results = _results_before_the_tail(chat, sent)
    answered_earlier = chat.tools.answer(earlier_results)
    inferred_tools.record_answered(chat, answered_earlier + answered_in_tail, now_ns)
    return bool(sent.results or earlier_results)


def _note_sent_along(chat: Chat, sent: RequestView) -> None:
    if chat.limits.watches_loops and len(sent.tail) < len(sent.request.messages):
        texts = [message.text for message in sent.tail] if sent.results else []
        chat.limits.note_sent_along(loops.sent_along(texts, sent.attachments_in_tail()))


def _results_before_the_tail(chat: Chat, sent: RequestView) -> list[ToolResult]:
    """Return the awaited results that the program has followed with words in the model's name."""
    missing_ids = chat.tools.missing_ids()
    if not missing_ids:
        return []
    max_messages = _MAX_MESSAGES_PER_RESULT * len(missing_ids)
    if sent.ends_in_user_message:  # an older turn may have used the same ids
        max_messages = min(max_messages, _messages_added_before_the_tail(chat, sent))
    results = sent.request.results_before(sent.tail, max_messages)
    return [result for result in results if result.id in missing_ids]


def _messages_added_before_the_tail(chat: Chat, sent: RequestView) -> int:
    """Count the messages between the end of the chat's previous request and this one's tail."""
    latest = chat.text_steps.latest
    if latest is None:
        return 0
    tail_start = len(sent.request.messages) - len(sent.tail)
    return max(0, tail_start - latest.reply.length)


def _record_text_step(chat: Chat, sent: RequestView, now_ns: int) -> steps.StepReading | None:
    """Record what a call sends back as text, and return it. Return None if it answers no reply."""
    match = chat.text_steps.match(sent)
    if match is None:
        return None
    reading = chat.text_steps.read(match, sent, is_declared=True)
    if reading:
        inferred_tools.record_text_step(chat, match, reading, now_ns)
    return reading
