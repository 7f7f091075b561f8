"""The keys by which a received call finds the one that it continues.

A call that asks for tools has an `asks_key`, and the call that brings their results has the same
`answers_key`. For an agent that acts in text there are two looser keys, which only narrow down the
calls that `call_steps` has to compare.
"""

from otel_agent.protocols import lenient_json
from otel_agent.protocols.types import Request, ToolRequest
from otel_agent.receiver import call_steps
from otel_agent.rules import actions, frames, recurrence, steps
from otel_agent.rules.sent import RequestView
from otel_agent.spans import CallContent, derived_id
from otel_agent.store.db.rows import Row, Rows

_COLUMNS = ("asks_key", "answers_key", "asks_text_key", "answers_text_key")

_MIN_UNIQUE_ID_LENGTH = 16  # some providers count their tool calls from 0 in each conversation
_OPENING_CHARACTERS = 40  # of a prompt, which stay the same as it grows


def columns(content: CallContent) -> Row:
    """Return the keys of a call."""
    sent = RequestView(content.request)
    response = content.response
    keys: Row = dict.fromkeys(_COLUMNS)
    if response.tool_requests:
        keys["asks_key"] = _tool_key(sent, response.tool_requests[0])
    # A program that sends results in the protocol's own way goes on doing so.
    if response.text or (response.tool_requests and not sent.results):
        keys["asks_text_key"] = _asks_text_key(sent)

    answered = call_steps.tool_results(sent)
    if answered:
        keys["answers_key"] = _tool_key(sent, answered[0].request)
    elif sent.may_follow_a_reply and _may_be_from_a_program(sent):
        keys["answers_text_key"] = _answers_text_key(sent)
    return keys


def of_rows(rows: Rows, *names: str) -> set[str]:
    """Return the keys that a batch's calls have in some columns."""
    return {call[name] for call in rows.calls.values() for name in names if call.get(name)}


def _tool_key(sent: RequestView, first: ToolRequest) -> str:
    """Return the key of a response that asks for tools, given the first of them."""
    if len(first.id or "") >= _MIN_UNIQUE_ID_LENGTH:
        return _hashed(first.id, first.name)
    return _hashed(None, first.name, lenient_json.structure(first.arguments), sent.first_message)


def _asks_text_key(sent: RequestView) -> str:
    """Return the key of the last message that the model did not write."""
    if sent.tail:
        return _message_key(sent.request, len(sent.request.messages) - 1)
    return _message_key(sent.request, sent.reply_start - 1)


def _answers_text_key(sent: RequestView) -> str:
    """Return the `_asks_text_key` of the request that would have come before this one."""
    request = sent.request
    last = len(request.messages) - 1
    if sent.ending.echo or not sent.tail:
        frame = frames.opening(sent.ending.before)
        if frame and sent.tail and frame == frames.opening(steps.text_of(sent.tail[0])):
            return _hashed(sent.ending.before)  # a result, though a short window may begin with it
        return _message_key(request, sent.reply_start - 1)
    if _is_first_message(request, last):  # one prompt that grows
        return _message_key(request, last)
    return _message_key(request, last - 1)  # the program has left the reply out


def _message_key(request: Request, index: int) -> str:
    """Hash a message. Only the start of a conversation's first one counts, since it may grow."""
    if index < 0:
        return _hashed("")
    text = steps.text_of(request.message(index))
    if _is_first_message(request, index):
        return _hashed(text[:_OPENING_CHARACTERS])
    return _hashed(text)


def _is_first_message(request: Request, index: int) -> bool:
    return all(request.message(earlier).role == "system" for earlier in reversed(range(index)))


def _may_be_from_a_program(sent: RequestView) -> bool:
    """Whether a request shows any of the evidence that `rules.steps` needs for a step.

    Most requests do not, which spares reading the calls that they might continue.
    """
    echo = sent.ending.echo
    if not sent.tail:
        return bool(echo)
    last = steps.text_of(sent.tail[-1])
    if sent.prompt().promises_results:
        return True
    if _is_first_message(sent.request, len(sent.request.messages) - 1):
        return _repeats_its_cue(last)
    if frames.cue(last):
        return True
    result = steps.text_of(sent.tail[0]) if echo else last
    if frames.has_label(result) or frames.is_unmistakable(result) or steps.is_complaint(result):
        return True
    return actions.read(echo) is not None or recurrence.may_be_evidence(echo, result)


def _repeats_its_cue(prompt: str) -> bool:
    """Whether a prompt has its last label before, as one that grows does and a template may not."""
    label = frames.cue(prompt).rstrip(" :0123456789")
    return bool(label) and f"\n{label}" in frames.without_cue(prompt)


def _hashed(*parts: object) -> str:
    return f"{derived_id(*parts, size=12):024x}"
