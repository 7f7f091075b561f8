"""An HTTP request that asks how a background response is doing.

It is no model call, but it may bring the end of one.
"""

import re
import time

from otel_agent.base import attributes as attr
from otel_agent.protocols.types import Request
from otel_agent.spans import CallContent, SpanData
from otel_agent.tracing.endings import Ending, is_unfinished, response_attributes
from otel_agent.tracing.state import Recorder, ids

# The date at the end of a served model's name, as in "gpt-5-2025-08-07"
_SNAPSHOT_DATE = re.compile(r"-\d{4}-\d\d-\d\d$")


class Fetch:
    """Takes the place of a `Call` in an exchange that gets, resumes or cancels a response."""

    reservation = None

    def __init__(
        self, recorder: Recorder, request: Request, response_id: str, host: str, port: int | None
    ) -> None:
        self.request = request
        self.provider = ""
        self._recorder = recorder
        self._response_id = response_id
        self._host = host
        self._port = port

    def try_start(self, *, blocks_thread: bool) -> bool:
        """Return True, as no limit applies to a fetch."""
        return True

    def finish(self, content: CallContent, ending: Ending) -> None:
        """End the background call, if this fetch has brought its answer."""
        background = self._recorder.background
        if ending.http_status != 200 or is_unfinished(content.response):
            background.keep_waiting(self._response_id)
            return
        if content.response.finish_reason == "cancelled":
            ending.outcome = "cancelled"
        call = background.take(self._response_id)
        if call:
            call.end_with_answer(content, ending)
        else:
            self._send_to_store(content, ending)

    def _send_to_store(self, content: CallContent, ending: Ending) -> None:
        """Store an answer that no call here waits for.

        Another process may have started it. The store knows whether that call lacks its answer.
        """
        recorder = self._recorder
        response = content.response
        now_ns = time.time_ns()
        provider = recorder.providers.identify(self._host, self._port, "/", response.model)
        requested_model = response.model
        if requested_model:  # a user's own price names it without its date
            requested_model = _SNAPSHOT_DATE.sub("", requested_model)

        attributes = response_attributes(response, ending)
        attributes[attr.FETCHED] = True
        attributes[attr.PROVIDER] = provider
        attributes |= recorder.prices.quote(provider, requested_model, response, now_ns).attributes
        span = SpanData(
            name="fetch",
            trace_id=ids.generate_trace_id(),
            span_id=ids.generate_span_id(),
            parent_id=None,
            attributes=attributes,
            start_time=now_ns,
            end_time=now_ns,
            error=response.error,
        )
        if recorder.settings.content:
            span.content = content
        recorder.sink.outputs.store(span, size=0)
