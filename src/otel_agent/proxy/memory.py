"""Bounding the memory that recording takes: for request bodies, responses and ongoing chats."""

import asyncio
import contextlib
import sys
import weakref
from collections.abc import Iterator

from starlette.exceptions import HTTPException

from otel_agent import bootstrap, protocols
from otel_agent.base import json_text
from otel_agent.protocols import excerpts, lenient_json
from otel_agent.protocols.endpoints import forms
from otel_agent.protocols.types import Request
from otel_agent.tracing.call import Call
from otel_agent.tracing.chat import Chat

# Request bodies
MAX_BYTES_IN_FLIGHT = 96 << 20
# The heaviest body leaves room for ordinary ones. If it needed all the room, it would never get it
# on a busy proxy.
_MAX_WEIGHT = MAX_BYTES_IN_FLIGHT - (4 << 20)
HEAVY_BYTES = 4 << 20  # a body of this weight keeps its room until the store has it
_SMALL_BODY_BYTES = 128 << 10
_LARGE_BODY_BYTES = 16 << 20
_MAX_VALUES = 1_000_000
_MAX_VALUES_OF_A_LARGE_BODY = 250_000
_MAX_MESSAGES = 100_000
_BYTES_PER_VALUE = 64

# Responses
_SMALL_RESPONSE_BYTES = 2 << 20  # a stream of 100,000 tokens holds less
_MAX_RESPONSE_BYTES = 32 << 20
_MAX_UNSTORED_BYTES = 16 << 20
_POLL_SECONDS = 0.02

# Chats
_SMALL_CHAT_BYTES = 8 << 10
_MAX_CHAT_TEXT_BYTES = 64 << 20
_SHORT_TEXT_CHARACTERS = 2000

_FLUSH_SECONDS = 20


def weigh_request(path: str, body: bytes) -> int:
    """Return the memory that a request body takes while it is recorded.

    Raise HTTPException if it is over a limit.
    """
    if len(body) <= _SMALL_BODY_BYTES or forms.is_form(body):  # an upload is not kept
        return len(body)
    values = _count_values(body)
    request = protocols.read_request(path, body)
    if request is None:
        return len(body)
    if len(request.messages) > _MAX_MESSAGES:
        raise HTTPException(413, f"The body is over the limit of {_MAX_MESSAGES:,} messages.")
    weight = max(len(body), values * _BYTES_PER_VALUE) + _decoded_bytes(request)
    return min(weight, _MAX_WEIGHT)


def _count_values(body: bytes) -> int:
    """Count the JSON values in a body. Raise HTTPException if there are too many."""
    limit = _MAX_VALUES
    unit = "JSON values"
    if len(body) > _LARGE_BODY_BYTES:
        limit = _MAX_VALUES_OF_A_LARGE_BODY
        unit = f"JSON values in a body of over {_LARGE_BODY_BYTES >> 20} MiB"
    values = json_text.count_values_up_to(body, limit)
    if values > limit:
        raise HTTPException(413, f"The body is over the limit of {limit:,} {unit}.")
    return values


def _decoded_bytes(request: Request) -> int:
    """Measure the texts that stay decoded during a call: the system prompt and the new messages."""
    tail = request.tail()
    texts = [request.system_text(tail)]
    for message in tail:
        texts.append(message.text)
        texts.extend(lenient_json.arguments(result.content) for result in message.tool_results)
    return sum(map(sys.getsizeof, texts))


async def wait_for_store() -> None:
    """Wait until the store has what was recorded so far, which frees its memory."""
    await asyncio.to_thread(bootstrap.flush, _FLUSH_SECONDS)


class ResponseRoom:
    """Slows large responses down, so that they pile up neither in transit nor in the queue."""

    def __init__(self) -> None:
        # The meters of the large responses under way, in the order in which they became large
        self._large: dict[excerpts.Meter, None] = {}
        # Both count only large responses, since the proxy started.
        self._recorded_bytes = 0
        self._stored_bytes = 0

    @contextlib.contextmanager
    def for_a_response(self) -> Iterator[None]:
        """Meter the response that is recorded in this context, and read long texts in excerpts."""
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
        if meter.held_bytes <= _SMALL_RESPONSE_BYTES:
            return
        self._large.setdefault(meter)
        # The oldest large response never waits, so that room is always freed.
        while not self._is_oldest(meter) and self._is_full():
            await asyncio.sleep(_POLL_SECONDS)

    def _is_oldest(self, meter: excerpts.Meter) -> bool:
        return meter is next(iter(self._large))

    def _is_full(self) -> bool:
        held_bytes = sum(meter.held_bytes - _SMALL_RESPONSE_BYTES for meter in self._large)
        return held_bytes > _MAX_RESPONSE_BYTES

    def _must_store_first(self, body_bytes: int) -> bool:
        """Whether the store's queue must be emptied before a response of this size joins it."""
        unstored_bytes = self._recorded_bytes - self._stored_bytes
        if body_bytes <= _SMALL_RESPONSE_BYTES or not unstored_bytes:
            return False
        return unstored_bytes + body_bytes > _MAX_UNSTORED_BYTES

    def _before_recording(self, body_bytes: int) -> None:
        """Make room in the store's queue for a response that has ended, and count it.

        This blocks the event loop, but only if large responses end together: `wait` has seen to
        the others. It cannot be awaited, since the client has its answer by now, and its next
        call must find this one ended.
        """
        if self._must_store_first(body_bytes):
            bootstrap.flush(_FLUSH_SECONDS)
            self._stored_bytes = self._recorded_bytes
        if body_bytes > _SMALL_RESPONSE_BYTES:
            self._recorded_bytes += body_bytes


class ChatTexts:
    """Bounds the text of the chats that wait in memory for a tool's result, a retry or a step."""

    def __init__(self) -> None:
        self._sizes: weakref.WeakKeyDictionary[Chat, int] = weakref.WeakKeyDictionary()
        # Only a bound on the sum of the sizes, since that drops whenever a chat is freed
        self._upper_bound = 0

    def count(self, call: Call) -> None:
        """Count the texts of a call's chat, and shorten some chats if all have too much."""
        size = _text_bytes(call)
        if size <= _SMALL_CHAT_BYTES:
            return
        self._sizes[call.chat] = size
        self._upper_bound += size
        if self._upper_bound > _MAX_CHAT_TEXT_BYTES:
            self._shorten_to_limit()

    def _shorten_to_limit(self) -> None:
        """Shorten the texts of ended chats first, and then those of the largest."""
        self._upper_bound = sum(self._sizes.values())
        chats = sorted(self._sizes, key=lambda chat: (chat.ended, self._sizes[chat]), reverse=True)
        for chat in chats:
            if self._upper_bound <= _MAX_CHAT_TEXT_BYTES:
                break
            chat.shorten_texts(_SHORT_TEXT_CHARACTERS)
            self._upper_bound -= self._sizes.pop(chat)


def _text_bytes(call: Call) -> int:
    """Measure the texts that a call's chat keeps. A string that it holds twice counts once."""
    seen = call.chat.seen
    texts = [seen.system, seen.user, seen.answer]
    tracked = call.tracked_reply
    if tracked:
        texts += [tracked.reply.asked, tracked.reply.text]
    sizes = {id(text): sys.getsizeof(text) for text in texts}
    return sum(sizes.values())
