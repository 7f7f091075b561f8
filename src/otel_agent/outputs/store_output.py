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

_CAUSES: dict[object, str] = {None: "the store refused them", Full: "the disk was full"}


class StoreOutput(Output):
    def __init__(
        self, db: str, chosen: Settings, redactor: Redactor, session: str, patience: float = 10
    ) -> None:
        self._ingest, self._name = (
            Ingest(db, chosen, redactor, session, patience),
            without_password(db),
        )
        self._db = db
        self._marker = losses.Marker(db)
        self._markers_by_cause: dict[str, losses.Marker] = {}
        self._trouble: type[StoreError] | None = None

    def write(self, spans: Sequence[SpanData]) -> bool:
        try:
            self.refused += self._ingest.write(spans := newest(spans))
        except StoreError as error:
            self._trouble = type(error)
            warn_once(f"cannot write to {self._name}: {error}")
            self.is_diverting = (
                self._trouble in (Damaged, Newer) and bool(spans) and self._put_aside(spans, "new")
            )
            return self.is_diverting
        self._trouble, self.is_diverting = None, False
        log.debug("committed %d spans", len(spans))
        return True

    def is_busy(self) -> bool:
        return self._trouble is Busy

    def set_aside(self, spans: Sequence[SpanData]) -> bool:
        return self._trouble is not Foreign and self._put_aside(newest(spans), "the last")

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
        usual = _CAUSES.get(self._trouble, "the store could not be written")
        self._marker.note(count, usual if self._trouble else cause or usual)

    def note_left_out(self, counts: Mapping[str, int]) -> None:
        for cause, count in counts.items():
            marker = self._markers_by_cause.setdefault(
                cause, losses.Marker(self._db, self._marker.since_ns)
            )
            marker.note(count, cause)

    def close(self) -> None:
        self._ingest.database.close()
