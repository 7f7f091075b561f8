"""`POST /v1/traces`, `POST /v1/logs` and `POST /v1/metrics`.

The modules that decode an export are imported on first use. They load protobuf, which a server
that only shows pages does without.
"""

import threading
import time
from typing import TYPE_CHECKING

import anyio
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from otel_agent.base.errors import StoreError
from otel_agent.base.redaction import Redactor
from otel_agent.protocols import excerpts
from otel_agent.settings import Settings
from otel_agent.store.write import losses
from otel_agent.web import inputs

if TYPE_CHECKING:
    from otel_agent.receiver.ingest import ReceivedIngest
    from otel_agent.receiver.otlp.messages import Export
    from otel_agent.receiver.otlp.splitting import Signal

PATHS = ("/v1/traces", "/v1/logs", "/v1/metrics")
MAX_BODY_BYTES = 64 << 20

_MAX_BYTES_IN_FLIGHT = 64 << 20
_ENCODINGS = ("", "identity", "gzip")
_EXPORT_DELAY_NS = 60 * 10**9  # by which a sender may be late with a span


def error_response(request: Request, error: HTTPException) -> Response:
    """Answer an export with an error, in the form that OTLP prescribes."""
    from otel_agent.receiver.otlp import messages

    media_type = messages.media_type_of(request.headers.get("content-type", ""))
    if media_type != messages.PROTOBUF:
        media_type = messages.JSON
    body = messages.error_body(media_type, error.detail)
    return Response(body, error.status_code, error.headers, media_type)


class Receiver:
    """Takes OTLP exports, and writes them to the store one at a time."""

    def __init__(self, chosen: Settings, path: str) -> None:
        self._settings = chosen
        self._path = path
        self._ingest: ReceivedIngest | None = None
        # The store has one writer anyway, and senders that wait must not take the threads that
        # pages need.
        self._one_at_a_time = anyio.CapacityLimiter(1)
        self._lock = threading.Lock()  # against the threads of gRPC
        self._losses: losses.Marker | None = None
        self._lost_spans = 0
        self.room = inputs.BodyAllowance(_MAX_BYTES_IN_FLIGHT)

    def routes(self) -> list[Route]:
        return [Route(path, self.post, methods=["POST"]) for path in PATHS]

    async def post(self, request: Request) -> Response:
        """Take an export that comes over HTTP."""
        with self.room.for_a_request() as reserve:
            body = await inputs.read_body(request, MAX_BODY_BYTES, reserve)
            return await anyio.to_thread.run_sync(
                self._respond, request, body, limiter=self._one_at_a_time
            )

    def _respond(self, request: Request, body: bytes) -> Response:
        from otel_agent.receiver.otlp.messages import JSON, PROTOBUF, media_type_of

        media_type = media_type_of(request.headers.get("content-type", ""))
        encoding = request.headers.get("content-encoding", "").strip().lower()
        if media_type not in (PROTOBUF, JSON) or encoding not in _ENCODINGS:
            raise HTTPException(415, f"Send {PROTOBUF} or {JSON}, plain or with gzip.")
        if request.scope["path"].endswith("/metrics"):
            # We have no use for them, but some senders print an error if they are refused.
            return Response(b"{}" if media_type == JSON else b"", media_type=media_type)
        if encoding == "gzip":
            body = inputs.gunzip(body, MAX_BODY_BYTES)
        signal: Signal = "logs" if request.scope["path"].endswith("/logs") else "traces"
        return Response(self.store(signal, media_type, body), media_type=media_type)

    def store(self, signal: "Signal", media_type: str, body: bytes) -> bytes:
        """Store an export, and return the body of the response. Raise HTTPException on failure."""
        from otel_agent.receiver.otlp import messages, splitting

        export = messages.Export(media_type, signal)
        try:
            with self._lock, excerpts.enabled():
                if signal == "traces":
                    self._write_spans(export, body)
                else:
                    self._write_log_records(export, body)
        except splitting.TooLarge as error:
            raise HTTPException(413, str(error)) from None
        except ValueError as error:
            raise HTTPException(
                400, f"The body is not an OTLP export of {signal}: {str(error)[:300]}"
            ) from None
        except StoreError as error:
            raise HTTPException(
                503, f"Cannot write the store: {error}.", {"retry-after": "2"}
            ) from None
        return export.response_body()

    def _write_spans(self, export: "Export", body: bytes) -> None:
        ingest = self._open_ingest()
        for batch in export.batches(body):
            export.rejected += ingest.write(batch)
        self._note_lost(export.rejected + export.dropped_events)

    def _write_log_records(self, export: "Export", body: bytes) -> None:
        ingest = self._open_ingest()
        for batch in export.batches(body):
            export.rejected += ingest.write_logs(batch)

    def _open_ingest(self) -> "ReceivedIngest":
        """Return the store's writer, which is opened for the first export."""
        from otel_agent.receiver.ingest import ReceivedIngest

        if self._ingest is None:
            redactor = Redactor(self._settings.redact).learn_environment()
            self._ingest = ReceivedIngest(self._path, self._settings, redactor, None)
        return self._ingest

    def _note_lost(self, spans: int) -> None:
        """Tell `doctor` and `check` of lost spans, since most senders ignore our warning."""
        if not spans:
            return
        if self._losses is None:
            self._losses = losses.Marker(self._path, time.time_ns() - _EXPORT_DELAY_NS)
        self._lost_spans += spans
        self._losses.note(self._lost_spans, "the receiver could not take them")
