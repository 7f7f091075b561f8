"""The evals exporter as our own queue uses it."""

from collections.abc import Sequence

from opentelemetry.sdk.trace import ReadableSpan

from otel_agent import settings
from otel_agent.base.errors import Away, Busy, StoreError
from otel_agent.base.guard import warn_once
from otel_agent.outputs.output import newest
from otel_agent.outputs.span_queue import Output
from otel_agent.tracing.state import Recorder
from otel_agent_exporters.evals import EvalsExporter

_LOCK_SECONDS = 3  # the queue tries again, but a program that is exiting should hear of it soon


class StoreOutput(EvalsExporter, Output):
    def __init__(self, active: Recorder) -> None:
        self._set_up(active.settings, active.redactor, active.session, _LOCK_SECONDS)

    def is_busy(self) -> bool:
        return self._trouble is Busy

    def set_aside(self, spans: Sequence[ReadableSpan]) -> bool:
        if self._ingest is None or not issubclass(self._trouble or Away, Away):
            return False
        try:
            folder = self._ingest.set_aside(newest(spans))
        except StoreError:
            return False
        store = settings.without_password(self._ingest.database.address)
        warn_once(f"the last spans wait in {folder}; the next run or command moves them into {store}")
        return True
