"""`POST /v1/traces` and `POST /v1/logs`."""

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
    from otel_agent.receiver.otlp.splitting import Signal

PATHS = ("/v1/traces", "/v1/logs")
MAX_BODY_BYTES = 64 << 20
_MAX_BYTES_IN_FLIGHT = 64 << 20
_EXPORT_DELAY_NS = 60 * 10**9  # by which a sender may be late with a span


def error_response(request: Request, error: HTTPException) -> Response:
    """Answer an export with an error, in the form that OTLP prescribes."""
    from otel_agent.receiver.otlp import messages

    body, media_type = messages.failure(request.headers.get("content-type", ""), error.detail)
    return Response(body, error.status_code, error.headers, media_type)


class Receiver:
    def __init__(self, chosen: Settings, path: str) -> None:
        self._settings, self._path = chosen, path
        self._ingest: ReceivedIngest | None = None
        # The store has one writer anyway, and senders that wait must not take the threads that pages need.
        self._one_at_a_time = anyio.CapacityLimiter(1)
        self._lock = threading.Lock()  # against the threads of gRPC
        self._losses: losses.Marker | None = None
        self._lost_spans = 0
        self.room = inputs.Room(_MAX_BYTES_IN_FLIGHT)

    def routes(self) -> list[Route]:
        return [Route(path, self.post, methods=["POST"]) for path in PATHS]

    async def post(self, request: Request) -> Response:
        with self.room.for_a_request() as reserve:
            body = await inputs.read_body(request, MAX_BODY_BYTES, reserve)
            return await anyio.to_thread.run_sync(
                self._answer, request, body, limiter=self._one_at_a_time
            )

    def _answer(self, request: Request, body: bytes) -> Response:
        # This loads protobuf, which a server that only shows pages does without.
        from otel_agent.receiver.otlp import messages

        form = messages.media_type(request.headers.get("content-type", ""))
        encoding = request.headers.get("content-encoding", "").strip().lower()
        if form not in (messages.PROTOBUF, messages.JSON) or encoding not in (
            "",
            "identity",
            "gzip",
        ):
            raise HTTPException(
                415, f"Send {messages.PROTOBUF} or {messages.JSON}, plain or with gzip."
            )
        signal: Signal = "logs" if request.scope["path"].endswith("/logs") else "traces"
        body = inputs.gunzip(body, MAX_BODY_BYTES) if encoding == "gzip" else body
        return Response(self.store(signal, form, body), media_type=form)

    def store(self, signal: "Signal", form: str, body: bytes) -> bytes:
        """Return the body of the answer. Raises HTTPException."""
        from otel_agent.receiver.ingest import ReceivedIngest
        from otel_agent.receiver.otlp import messages, splitting

        export = messages.Export(form, signal)
        try:
            with self._lock, excerpts.enabled():
                if self._ingest is None:
                    redactor = Redactor(self._settings.redact).learn_environment()
                    self._ingest = ReceivedIngest(self._path, self._settings, redactor, None)
                for batch in export.batches(body):
                    export.rejected += (
                        self._ingest.write if signal == "traces" else self._ingest.write_logs
                    )(batch)
                self._note_lost(
                    export.dropped_events + (export.rejected if signal == "traces" else 0)
                )
        except splitting.TooMuch as error:
            raise HTTPException(413, str(error)) from None
        except ValueError as error:
            raise HTTPException(
                400, f"The body is not an OTLP export of {signal}: {str(error)[:300]}"
            ) from None
        except StoreError as error:
            raise HTTPException(
                503, f"Cannot write the store: {error}.", {"retry-after": "2"}
            ) from None
        return export.success()

    def _note_lost(self, spans: int) -> None:
        """Tell `doctor` and `check`, since most senders ignore a warning in the answer."""
        if not spans:
            return
        self._losses = self._losses or losses.Marker(self._path, time.time_ns() - _EXPORT_DELAY_NS)
        self._lost_spans += spans
        self._losses.note(self._lost_spans, "the receiver could not take them")
