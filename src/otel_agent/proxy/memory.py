"""Bounding the memory that recording takes in the proxy: for requests, for responses and for chats that go on."""

import asyncio
import contextlib
import sys
import weakref
from collections.abc import Iterator

from starlette.exceptions import HTTPException

from otel_agent import bootstrap
from otel_agent.base import json_text
from otel_agent.protocols import excerpts, lenient_json
from otel_agent.protocols.interface import Protocol
from otel_agent.protocols.types import Request
from otel_agent.tracing.call import Call
from otel_agent.tracing.chat import Chat

MAX_BYTES_IN_FLIGHT = 96 << 20
HEAVY_BYTES = 4 << 20  # a request of this weight keeps its room until the store has it

_MAX_VALUES = 1_000_000
_LARGE_BODY_BYTES = 16 << 20
_MAX_VALUES_OF_A_LARGE_BODY = 250_000
_MAX_MESSAGES = 100_000
_BYTES_A_VALUE = 64
_SMALL_BODY_BYTES = 128 << 10
_STORE_SECONDS = 20

_FREE_RESPONSE_BYTES = 2 << 20  # a stream of 100,000 tokens holds less
_MAX_RESPONSE_BYTES = 32 << 20
_MAX_UNSTORED_BYTES = 16 << 20
_POLL_SECONDS = 0.02

_MAX_CHAT_TEXT_BYTES = 64 << 20
_SHORT_TEXT_CHARACTERS = 2000
_SMALL_CHAT_BYTES = 8 << 10


def weigh_request(protocol: Protocol, path: str, body: bytes) -> int:
    """Return the memory that a request takes while it is recorded. Raises HTTPException if it is over a limit."""
    if len(body) <= _SMALL_BODY_BYTES:
        return len(body)
    values = _count_values(body)
    request = protocol.read_request(path, body)
    if request is None:
        return len(body)
    if len(request.messages) > _MAX_MESSAGES:
        raise HTTPException(413, f"The body is over the limit of {_MAX_MESSAGES:,} messages.")
    weight = max(len(body), values * _BYTES_A_VALUE) + _decoded_bytes(request)
    return min(weight, MAX_BYTES_IN_FLIGHT)


def _count_values(body: bytes) -> int:
    limit = _MAX_VALUES
    of_what = "JSON values"
    if len(body) > _LARGE_BODY_BYTES:
        limit = _MAX_VALUES_OF_A_LARGE_BODY
        of_what = f"JSON values in a request of over {_LARGE_BODY_BYTES >> 20} MiB"
    values = json_text.count_values_up_to(body, limit)
    if values > limit:
        raise HTTPException(413, f"The body is over the limit of {limit:,} {of_what}.")
    return values


def _decoded_bytes(request: Request) -> int:
    """Measure the texts that stay decoded during the call: the system prompt, and the messages that are new."""
    tail = request.tail()
    texts = [request.system_text(tail)]
    for message in tail:
        texts.append(message.text)
        texts.extend(lenient_json.arguments(result.content) for result in message.tool_results)
    return sum(map(sys.getsizeof, texts))


async def wait_for_store() -> None:
    await asyncio.to_thread(bootstrap.flush, _STORE_SECONDS)


class ResponseRoom:
    """Slows large responses down, so that they pile up neither while they arrive nor in the store's queue."""

    def __init__(self) -> None:
        self._large: dict[excerpts.Meter, None] = {}  # in the order in which they became large
        self._recorded_bytes = 0  # of all large responses so far
        self._stored_bytes = 0

    @contextlib.contextmanager
    def for_a_response(self) -> Iterator[None]:
        """Have what is recorded in this context read in excerpts, and its response metered."""
        with excerpts.enabled(self._before_recording) as meter:
            try:
                yield
            finally:
                self._large.pop(meter, None)

    async def wait(self) -> None:
        """Wait until there is room for more of this context's response."""
        meter = excerpts.meter.get()
        assert meter
        if self._must_store_first(meter.body_bytes):
            recorded_bytes = self._recorded_bytes
            await wait_for_store()
            self._stored_bytes = max(self._stored_bytes, recorded_bytes)
        if meter.held_bytes <= _FREE_RESPONSE_BYTES:
            return
        self._large.setdefault(meter)
        # The first one never waits, so that room is always freed.
        while meter is not next(iter(self._large)) and self._is_full():
            await asyncio.sleep(_POLL_SECONDS)

    def _is_full(self) -> bool:
        return (
            sum(meter.held_bytes - _FREE_RESPONSE_BYTES for meter in self._large)
            > _MAX_RESPONSE_BYTES
        )

    def _must_store_first(self, body_bytes: int) -> bool:
        unstored_bytes = self._recorded_bytes - self._stored_bytes
        if body_bytes <= _FREE_RESPONSE_BYTES or not unstored_bytes:
            return False
        return unstored_bytes + body_bytes > _MAX_UNSTORED_BYTES

    def _before_recording(self, body_bytes: int) -> None:
        # This blocks the event loop, but only if large responses end together: `wait` has seen to the others.
        # It cannot be awaited, since the client has its answer by now, and its next request must find this call ended.
        if self._must_store_first(body_bytes):
            bootstrap.flush(_STORE_SECONDS)
            self._stored_bytes = self._recorded_bytes
        if body_bytes > _FREE_RESPONSE_BYTES:
            self._recorded_bytes += body_bytes


class ChatTexts:
    """Bounds the text of the chats that stay in memory for a tool's result, a retry or a next step."""

    def __init__(self) -> None:
        self._sizes: weakref.WeakKeyDictionary[Chat, int] = weakref.WeakKeyDictionary()
        self._upper_bound = 0  # of their sum, which drops whenever a chat is freed

    def note(self, call: Call) -> None:
        """Count the texts of this call's chat. Over the limit, shorten those of ended chats, and then the largest."""
        seen = call.chat.seen
        texts = [seen.system, seen.user, seen.answer]
        if kept := call.tracked_reply:
            texts += [kept.reply.asked, kept.reply.text]
        size = sum({id(text): sys.getsizeof(text) for text in texts}.values())
        if size <= _SMALL_CHAT_BYTES:
            return
        self._sizes[call.chat] = size
        self._upper_bound += size
        if self._upper_bound <= _MAX_CHAT_TEXT_BYTES:
            return
        self._upper_bound = sum(self._sizes.values())
        for chat in sorted(
            self._sizes, key=lambda chat: (chat.ended, self._sizes[chat]), reverse=True
        ):
            if self._upper_bound <= _MAX_CHAT_TEXT_BYTES:
                break
            chat.shorten_texts(_SHORT_TEXT_CHARACTERS)
            self._upper_bound -= self._sizes.pop(chat)
