"""Telling the retry of a failed request from a stranger's request with the same text.

A chat whose request failed is filed under `keys_after_failure`. A later request is its retry if one of its own
`keys_of_request` is among those.
"""

import re
from collections.abc import Hashable
from typing import NamedTuple

from otel_agent.protocols.types import Request

ANY_FAILURE = "any failure"
# The fields in which a program tells OpenAI or Anthropic whom a request is for
_USER_FIELD = re.compile(rb'"(?:user|user_id|safety_identifier)": ?"([^"]*)"')


class Sender(NamedTuple):
    """What shows, besides the user and the session, who sent a request."""

    worker: object  # the thread or the task
    trace_id: int  # the application's, or 0
    attempt: int  # as the SDK's header counts it, from 1
    credential: int  # a hash of the key that a client of the proxy passes through, or 0


def fingerprint(request: Request, length: int) -> int:
    """Hash the last of a request's first `length` messages."""
    if 0 < length <= len(request.messages):
        return hash(bytes(request.messages[length - 1]))
    return 0


def text_key(request: Request) -> Hashable:
    """Return what a request shares with its retries. It leaves out the model, as a program may fall back on another."""
    length = len(request.messages)
    last = fingerprint(request, length) or hash(request.body)
    return length, fingerprint(request, 2), last, hash(bytes(request.system)), request.continues


def _text_and_claimed_user(request: Request, sender: Sender) -> Hashable:
    return text_key(request), sender.credential, hash(tuple(_USER_FIELD.findall(request.body)))


def keys_after_failure(request: Request, sender: Sender, *, text_is_enough: bool) -> list[Hashable]:
    text = _text_and_claimed_user(request, sender)
    keys: list[Hashable] = [
        ANY_FAILURE,
        (text, sender.worker, sender.trace_id),
        (text, sender.attempt + 1),
    ]
    if text_is_enough:
        keys.append(text)
    return keys


def keys_of_request(request: Request, sender: Sender) -> list[Hashable]:
    """Return the keys of the failures that this request may repeat, the most telling first."""
    text = _text_and_claimed_user(request, sender)
    return [(text, sender.worker, sender.trace_id), (text, sender.attempt), text]
