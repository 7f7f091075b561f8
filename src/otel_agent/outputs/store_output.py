"""The store as an output."""

from collections.abc import Mapping, Sequence

from otel_agent.base.errors import Busy, Damaged, Foreign, Full, Newer, StoreError
from otel_agent.base.guard import logger, warn_once
from otel_agent.base.redaction import Redactor
from otel_agent.outputs.output import Output, newest
from otel_agent.settings import Settings, without_password
from otel_agent.spans import SpanData
from otel_agent.store.write import losses
from otel_agent.store.write.ingest import Ingest

log = logger("store")


class StoreOutput(Output):
    """Writes spans to the store. If that cannot work, it leaves them in a folder beside it."""

    def __init__(
        self,
        db: str,
        chosen: Settings,
        redactor: Redactor,
        session: str,
        patience: float = 10,
        ingest: type[Ingest] = Ingest,
    ) -> None:
        self._db = db
        self._name = without_password(db)
        self._ingest = ingest(db, chosen, redactor, session, patience)
        self._marker = losses.Marker(db)
        self._markers_by_cause: dict[str, losses.Marker] = {}
        self._last_error: type[StoreError] | None = None

    def write(self, spans: Sequence[SpanData]) -> bool:
        spans = newest(spans)
        try:
            self.refused += self._ingest.write(spans)
        except StoreError as error:
            self._last_error = type(error)
            warn_once(f"cannot write to {self._name}: {error}")
            self.is_diverting = False
            if spans and self._last_error in (Damaged, Newer):  # trying again would not help
                self.is_diverting = self._put_aside(spans, "new")
            return self.is_diverting
        self._last_error = None
        self.is_diverting = False
        log.debug("committed %d spans", len(spans))
        return True

    def is_busy(self) -> bool:
        return self._last_error is Busy

    def set_aside(self, spans: Sequence[SpanData]) -> bool:
        if self._last_error is Foreign:  # nothing will ever move them into that database
            return False
        return self._put_aside(newest(spans), "the last")

    def _put_aside(self, spans: Sequence[SpanData], which: str) -> bool:
        try:
            folder = self._ingest.set_aside(spans)
        except StoreError:
            return False
        warn_once(
            f"{which} spans wait in {folder}; the next run or command moves them into {self._name}"
        )
        return True

    def note_lost(self, count: int, cause: str | None) -> None:
        if self._last_error is Full:
            cause = "the disk was full"
        elif self._last_error:
            cause = "the store could not be written"
        self._marker.note(count, cause or "the store refused them")

    def note_left_out(self, counts: Mapping[str, int]) -> None:
        for cause, count in counts.items():
            if cause not in self._markers_by_cause:
                self._markers_by_cause[cause] = losses.Marker(self._db, self._marker.since_ns)
            self._markers_by_cause[cause].note(count, cause)

    def close(self) -> None:
        self._ingest.database.close()
