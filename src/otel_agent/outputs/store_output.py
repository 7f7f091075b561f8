"""The store as an output."""

import logging
from collections.abc import Sequence

from otel_agent.base.errors import Away, Busy, StoreError
from otel_agent.base.guard import warn_once
from otel_agent.base.redaction import Redactor
from otel_agent.outputs.output import Output, newest
from otel_agent.settings import Settings, without_password
from otel_agent.spans import SpanData
from otel_agent.store.write.ingest import Ingest

log = logging.getLogger("otel_agent.store")


class StoreOutput(Output):
    def __init__(self, db: str, chosen: Settings, redactor: Redactor, session: str, patience: float = 10) -> None:
        self._ingest, self._name = Ingest(db, chosen, redactor, session, patience), without_password(db)
        self._refused = 0
        self._trouble: type[StoreError] | None = None

    def write(self, spans: Sequence[SpanData]) -> bool:
        try:
            self._refused += self._ingest.write(spans := newest(spans))
        except StoreError as error:
            self._trouble = type(error)
            warn_once(f"cannot write to {self._name}: {error}")
            return False
        self._trouble = None
        log.debug("committed %d spans", len(spans))
        return True

    def is_busy(self) -> bool:
        return self._trouble is Busy

    def set_aside(self, spans: Sequence[SpanData]) -> bool:
        if not issubclass(self._trouble or Away, Away):
            return False
        try:
            folder = self._ingest.set_aside(newest(spans))
        except StoreError:
            return False
        warn_once(f"the last spans wait in {folder}; the next run or command moves them into {self._name}")
        return True

    def close(self) -> None:
        if self._refused:
            warn_once(f"the store refused {self._refused} span{'s' * (self._refused > 1)}")
        self._ingest.database.close()
