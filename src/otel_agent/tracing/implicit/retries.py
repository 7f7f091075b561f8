"""Telling the retry of a failed call from somebody else's call with the same text.

A chat whose call failed is filed under `keys_after_failure`. A later call is its retry if one of
its own `keys_of_request` is among those.
"""

import re
from collections.abc import Hashable
from typing import NamedTuple

from otel_agent.protocols.types import Request
from otel_agent.rules.sent import RequestView

ANY_FAILURE = "any failure"  # the key that every failed chat has
# The fields in which a program tells OpenAI or Anthropic whom a call is for: `"user": "ada"`
_USER_FIELD = re.compile(rb'"(?:user|user_id|safety_identifier)": ?"([^"]*)"')


class Sender(NamedTuple):
    """What shows, besides the user and the session, who made a call."""

    worker: object  # the token of the thread or the task
    trace_id: int  # the application's, or 0
    attempt: int  # as the SDK's header counts it, from 1
    credential: int  # a hash of the key that a client of the proxy passes through, or 0


def fingerprint(request: Request, length: int) -> int:
    """Hash the last of a request's first `length` messages. Return 0 if there is none."""
    if 0 < length <= len(request.messages):
        return hash(bytes(request.messages[length - 1]))
    return 0


def keys_after_failure(request: Request, sender: Sender, *, text_is_enough: bool) -> list[Hashable]:
    """Return the keys by which a retry finds this failed call.

    A retry has the same text, and either comes from the same worker or is the SDK's next attempt.
    With `text_is_enough`, it need be neither.
    """
    text = _text_key(request, sender)
    keys: list[Hashable] = [
        ANY_FAILURE,
        (text, sender.worker, sender.trace_id),
        (text, sender.attempt + 1),
    ]
    if text_is_enough:
        keys.append(text)
    return keys


def keys_of_request(request: Request, sender: Sender) -> list[Hashable]:
    """Return the keys of the failures that this call may repeat, the surest first."""
    text = _text_key(request, sender)
    return [(text, sender.worker, sender.trace_id), (text, sender.attempt), text]


def _text_key(request: Request, sender: Sender) -> Hashable:
    """Return what a call shares with its retries: its words, and whom it claims to be for.

    It leaves out the model and the protocol's form, as a program may fall back on another provider.
    """
    sent = RequestView(request)
    tail = sent.tail
    said = tuple(message.text for message in tail if message.role == "user" and message.text)
    results = tuple(str(result.content) for message in tail for result in message.tool_results)
    before_tail = len(request.messages) - len(tail)
    words = hash((said, results, *sent.attachments_in_tail()))
    if not said and not results:
        words = hash(request.body)
    # Strangers' conversations may both end in "yes".
    latest_reply = hash(request.message(before_tail - 1).text) if before_tail else 0
    opening = hash(sent.first_message)
    system = hash(request.system_text(tail))
    users = hash(tuple(_USER_FIELD.findall(request.body)))
    return words, latest_reply, opening, system, request.continues, sender.credential, users
