"""Finding the chat that a model call belongs to, and recording the tool results that its request brings."""

import re
from typing import NamedTuple

from opentelemetry.trace import SpanContext

from otel_agent.protocols.types import ToolResult
from otel_agent.rules import frames, steps
from otel_agent.rules.sent import Sent
from otel_agent.tracing import scope, tool_callers
from otel_agent.tracing.chat import Chat
from otel_agent.tracing.retries import Sender
from otel_agent.tracing.state import Recorder
from otel_agent.tracing.tool import record_inferred, record_step

_ATTACHMENT = re.compile(
    rb'"(?:image_url|images?|file|file_id|file_data|fileData|inline_data|inlineData|source)": ?[\[{"]'
)


class Placement(NamedTuple):
    chat: Chat
    is_implicit: bool  # the chat was found in the traffic, and ends by it
    is_aside: bool  # a tool makes the call, or it is for an embedding


def place(
    recorder: Recorder, sent: Sent, sender: Sender, parent: SpanContext | None, now_ns: int
) -> Placement:
    """Find or start the chat for a request."""
    here = scope.current()
    is_embedding = sent.request.protocol.operation == "embeddings"
    chat = here.chat
    if chat is None and is_embedding:
        chat = recorder.implicit.in_a_tool(recorder.owner_in(here))
    if chat is None:
        return Placement(
            _implicit_chat(recorder, sent, sender, parent, now_ns), is_implicit=True, is_aside=False
        )

    is_aside = is_embedding or here.tool is not None
    is_step = False
    if not is_embedding:
        _record_results(chat, sent, now_ns)
        reading = _record_text_step(chat, sent, now_ns)
        is_step = reading is not None and bool(
            reading.action or reading.is_rejection or not reading.result
        )
    chat.note_request(sent.request, sent.tail, is_aside, is_step)
    return Placement(chat, is_implicit=False, is_aside=is_aside)


def _implicit_chat(
    recorder: Recorder, sent: Sent, sender: Sender, parent: SpanContext | None, now_ns: int
) -> Chat:
    owner, implicit = recorder.owner_in(scope.current()), recorder.implicit
    is_embedding = sent.request.protocol.operation == "embeddings"
    chat = interrupted = None
    if resumed := implicit.resume(owner, sent, sender):
        chat = resumed.chat
        has_results = _record_results(chat, sent, now_ns)
        is_a_text_step = (
            not (has_results and sent.asks_anew)
            and _record_text_step(chat, sent, now_ns) is not None
        )
        if (
            has_results
            and not (resumed.is_retry or is_a_text_step)
            and _person_has_cut_in(chat, sent)
        ):
            # The results only close the books on the request before.
            implicit.end(chat, now_ns)
            chat, interrupted = None, chat
    elif not is_embedding and (found := implicit.resume_by_text(owner, sent, sender)):
        chat = found[0]
        record_step(*found, now_ns)
    if chat is None:
        chat = Chat(recorder, {}, parent, now_ns, declared=False, first_request=sent)
        implicit.add(chat, sender)
    if interrupted:
        chat.cuts_in_on(interrupted, sent.tail[-1].text)
    if chat.budgets:
        chat.agent = tool_callers.agent_of(sent)
    chat.note_request(sent.request, sent.tail, aside=False, is_step=True)
    return chat


def _record_results(chat: Chat, sent: Sent, now_ns: int) -> bool:
    """Record the unmeasured tools whose results the request brings in the protocol's own way. Say if it brings any."""
    answered = chat.tools.answer(sent.results)
    earlier = _results_before_the_tail(chat, sent)
    answered[:0] = chat.tools.answer(earlier)
    for requested, result in answered:
        record_inferred(chat, requested, result, now_ns)
    return bool(sent.results or earlier)


def _results_before_the_tail(chat: Chat, sent: Sent) -> list[ToolResult]:
    """Return the awaited results that the program has followed with a message in the model's name."""
    missing, reply = chat.tools.missing_ids(), chat.text_steps.latest
    if not missing:
        return []
    messages = 3 * len(missing)
    if sent.asks_anew:  # an older turn may have used the same ids
        added = len(sent.request.messages) - len(sent.tail) - reply.reply.length if reply else 0
        messages = max(0, min(messages, added))
    return [
        result
        for result in sent.request.results_before(sent.tail, messages)
        if result.id in missing
    ]


def _record_text_step(chat: Chat, sent: Sent, now_ns: int) -> steps.Reading | None:
    """Record what the request sends back as text, and return it. None says that it answers no reply in that way."""
    match = chat.text_steps.match(sent)
    reading = chat.text_steps.read(match, sent, is_declared=True) if match else None
    if match and reading:
        record_step(chat, match, reading, now_ns)
    return reading


def _person_has_cut_in(chat: Chat, sent: Sent) -> bool:
    """Whether a person's message follows the tool results, and not a nudge of the program's."""
    if not sent.tail or not _ends_in_a_users_words(sent):
        return False
    if not chat.interjections.is_nudge(sent.tail[-1].text):
        return True
    chat.was_nudged()
    return False


def _ends_in_a_users_words(sent: Sent) -> bool:
    last = sent.tail[-1]
    if last.role != "user" or not last.text or frames.is_unmistakable(last.text):
        return False
    # Few protocols let a tool's result hold an image or a file, so programs send it in the user's name.
    return not _ATTACHMENT.search(bytes(sent.request.messages[-1]))
