"""A request that asks how a background response is doing. It is no call, but it may bring the end of one."""

import re
import time

from msgspec.structs import replace

from otel_agent.base import attributes as attr
from otel_agent.protocols.openai_responses import UNFINISHED
from otel_agent.protocols.types import Request
from otel_agent.spans import CallContent, SpanData
from otel_agent.tracing.call import Ending, response_attributes
from otel_agent.tracing.state import Recorder, ids


class Fetch:
    """It stands where an exchange has its `Call`."""

    reservation = None

    def __init__(
        self, recorder: Recorder, request: Request, response_id: str, host: str, port: int | None
    ) -> None:
        self.request, self.provider = request, ""
        self._recorder, self._id, self._server = recorder, response_id, (host, port)

    def try_start(self, *, blocks_thread: bool) -> bool:
        return True

    def finish(self, content: CallContent, ending: Ending) -> None:
        recorder, response = self._recorder, content.response
        if ending.http_status != 200 or response.finish_reason in (None, *UNFINISHED):
            return recorder.background.is_still_wanted(self._id)
        ending.outcome = "cancelled" if response.finish_reason == "cancelled" else ending.outcome
        if call := recorder.background.take(self._id):
            return call.end(replace(content, request=call.request), ending)
        return self._tell_the_store(content, ending)

    def _tell_the_store(self, content: CallContent, ending: Ending) -> None:
        """Another process may have started it. The store knows whether that call still lacks its answer."""
        recorder, response, now_ns = self._recorder, content.response, time.time_ns()
        provider = recorder.providers.identify(*self._server, "/", response.model)
        attributes = response_attributes(response, ending) | {
            attr.FETCHED: True,
            attr.PROVIDER: provider,
        }
        asked_for = response.model and re.sub(
            r"-\d{4}-\d\d-\d\d$", "", response.model
        )  # as a user's own price names it
        attributes |= recorder.prices.quote(provider, asked_for, response, now_ns).attributes
        span = SpanData(
            "fetch",
            ids.generate_trace_id(),
            ids.generate_span_id(),
            None,
            attributes,
            now_ns,
            now_ns,
        )
        span.error, span.content = response.error, content if recorder.settings.content else None
        recorder.store(span, 0)
