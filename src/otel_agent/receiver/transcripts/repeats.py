"""Leaving out what the store has from another source, or from another copy of a transcript.

A call is the same as a stored one if it has the same response id and input. Otherwise it is the
same as a call of its session that was recorded live and has the same input tokens.

A request that was recorded live is taken to have its sub-agents' calls too. From the Claude Agent
SDK, some of those are stored only as a sum.
"""

from collections import Counter
from collections.abc import Sequence

import sqlalchemy as sa

from otel_agent.base import attributes as attr
from otel_agent.spans import CallContent, SpanData
from otel_agent.store.db.schema import llm_calls
from otel_agent.store.db.statements import execute_for_values
from otel_agent.store.write.call_rows import stated_usage

# The trace and the span that hold each response, by its id and its uncached input
Owners = dict[tuple[object, int | None], tuple[str, str]]

_calls = llm_calls.c
_BY_RESPONSE = sa.select(
    _calls.response_id, _calls.input_tokens, _calls.trace_id, _calls.span_id, _calls.scope
)
_OF_A_SESSION = sa.select(
    _calls.scope, _calls.input_tokens, _calls.cache_read_tokens, _calls.cache_write_tokens
)


class Repeats:
    """Sifts the spans of one session, batch after batch."""

    def __init__(self, session_id: str) -> None:
        self._session_id = session_id
        self._live_calls: Counter[tuple[int | None, ...]] | None = None
        self._was_recorded_live = False
        self._live_responses: set[object] = set()
        self._live_requests: dict[int, int | None] = {}  # the top-level chat of each such trace
        self._tool_calls_left_out: set[str | None] = set()
        self._chats_with_repeats: set[int | None] = set()
        self._chats_with_new_calls: set[int | None] = set()
        self._last_call_was_left_out = False
        self.calls_left_out = 0

    def sift(
        self, connection: sa.Connection, spans: Sequence[SpanData], waiting: Sequence[SpanData]
    ) -> list[SpanData]:
        """Return the spans that are to be stored, beside those that are `waiting` to be.

        A call must come before its tools and its chat.
        """
        if self._live_calls is None:
            self._live_calls = self._read_live_calls(connection)
            self._was_recorded_live = bool(self._live_calls)
        response_ids = [span.attributes.get(attr.RESPONSE_ID) for span in spans]
        rows = execute_for_values(
            connection, _BY_RESPONSE, _calls.response_id, [one for one in response_ids if one]
        )
        owners: Owners = {}
        for response, tokens, trace, span_id, scope in rows:
            owners[response, tokens] = (trace, span_id)
            if not scope:
                self._live_responses.add(response)
        for span in waiting:
            if attr.RESPONSE_ID in span.attributes:
                owners[_response_of(span)] = _key_of(span)
        return [span for span in spans if self._is_new(span, owners)]

    def _read_live_calls(self, connection: sa.Connection) -> Counter[tuple[int | None, ...]]:
        rows = execute_for_values(connection, _OF_A_SESSION, _calls.session_id, [self._session_id])
        return Counter(
            tuple(tokens)
            for scope, *tokens in rows
            if not (scope or "").startswith(attr.TRANSCRIPT_SCOPE)
        )

    def _is_new(self, span: SpanData, owners: Owners) -> bool:
        if isinstance(span.content, CallContent):
            return self._take_call(span, span.content, owners)
        if span.operation == attr.INVOKE_AGENT:
            return self._has_news(span.span_id)
        if span.attributes.get(attr.TOOL_TYPE) == attr.PROVIDER_TOOL:
            return not self._last_call_was_left_out
        if span.operation == attr.EXECUTE_TOOL:
            return span.attributes.get(attr.TOOL_CALL_ID) not in self._tool_calls_left_out
        return self._has_news(span.parent_id)

    def _has_news(self, chat_id: int | None) -> bool:
        if chat_id in self._chats_with_new_calls:
            return True
        return chat_id not in self._chats_with_repeats and not self._was_recorded_live

    def _take_call(self, span: SpanData, content: CallContent, owners: Owners) -> bool:
        """Note a call, and return whether it is new."""
        key = _key_of(span)
        is_repeat = self._take_live_call(span)
        if content.response.id and owners.setdefault(_response_of(span), key) != key:
            is_repeat = True
            if content.response.id in self._live_responses:
                self._live_requests.setdefault(span.trace_id, span.parent_id)
        if self._live_requests.get(span.trace_id, span.parent_id) != span.parent_id:
            is_repeat = True  # it is a sub-agent's
        self._last_call_was_left_out = is_repeat
        if not is_repeat:
            self._chats_with_new_calls.add(span.parent_id)
            return True
        self.calls_left_out += 1
        self._chats_with_repeats.add(span.parent_id)
        self._tool_calls_left_out.update(tool.id for tool in content.response.tool_requests)
        return False

    def _take_live_call(self, span: SpanData) -> bool:
        """Pair a call with one that was recorded live. Return whether there was one."""
        assert self._live_calls is not None
        usage = stated_usage(span)
        if usage is None:  # such as a failed one, which has nothing to go by
            return self._was_recorded_live
        tokens = (usage.uncached_input, usage.cache_read, usage.cache_write)
        if self._live_calls[tokens] <= 0:
            return False
        self._live_calls[tokens] -= 1
        return True


def _key_of(span: SpanData) -> tuple[str, str]:
    return f"{span.trace_id:032x}", f"{span.span_id:016x}"


def _response_of(call: SpanData) -> tuple[object, int | None]:
    usage = stated_usage(call)
    return call.attributes.get(attr.RESPONSE_ID), usage.uncached_input if usage else None
