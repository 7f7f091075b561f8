"""Sending a request again. The calls are recorded for the bill, without their text."""

import contextlib
from collections.abc import Callable

import httpx2

from otel_agent import bootstrap
from otel_agent.analysis.words import excerpt
from otel_agent.base import attributes as attr
from otel_agent.base import response_bodies
from otel_agent.base.errors import StoreError
from otel_agent.base.guard import Refusal
from otel_agent.base.redaction import Redactor
from otel_agent.protocols import BY_NAME
from otel_agent.protocols.reader import read_response
from otel_agent.rerun.destinations import Destination
from otel_agent.rerun.recorded_call import RecordedCall
from otel_agent.rerun.replies import Reply
from otel_agent.settings import Settings, new_session_id
from otel_agent.store.db.snapshots import snapshot
from otel_agent.store.read import loading
from otel_agent.tracing import blocks, scope

_TIMEOUT = httpx2.Timeout(600, connect=10)
_MAX_REPLY_BYTES = 16 << 20
_MAX_ERROR_CHARACTERS = 500
_PASSING_ERRORS = (408, 409, 429, 500, 502, 503, 504, 529)


class Sender:
    """Sends one request body to one destination, as often as it is asked to."""

    def __init__(
        self, call: RecordedCall, body: bytes, destination: Destination, settings: Settings
    ) -> None:
        self._call = call
        self._body = body
        self._destination = destination
        self._db = settings.db or ""
        self._redactor = Redactor(settings.redact).learn_environment()
        self._redactor.learn(destination.key)

    def send(self, times: int, progress: Callable[[int, int], None]) -> list[Reply]:
        """Return the replies. It stops early at Ctrl-C, or at an error that would only recur."""
        session = f"rerun-{new_session_id()[:6]}"
        replies: dict[str, Reply] = {}  # by the span id of the chat
        # Without text, the store gets no second copy of a user's words for `forget` to miss.
        bootstrap.init(db=self._db, session=session, content=False)
        try:
            with contextlib.suppress(KeyboardInterrupt), httpx2.Client(timeout=_TIMEOUT) as client:
                for number in range(1, times + 1):
                    chat_id, reply = self._send_in_a_chat(client)
                    replies[chat_id] = reply
                    progress(number, times)
                    if reply.error and reply.http_status not in _PASSING_ERRORS:
                        break
        finally:
            bootstrap.flush()
            bootstrap.shutdown()
        self._add_figures(session, replies)
        return list(replies.values())

    def _send_in_a_chat(self, client: httpx2.Client) -> tuple[str, Reply]:
        with blocks.chat(self._call.agent):
            chat = scope.current().chat
            assert chat
            chat.span.recorded[attr.TRIAL] = "rerun"
            chat.publish()
            try:
                reply = self._post(client)
            except httpx2.HTTPError as error:
                host = self._destination.host
                reply = Reply(error=f"{host} did not answer ({type(error).__name__})")
            except Refusal as refusal:  # of a limit or a budget
                reply = Reply(error=str(refusal))
        return chat.span.id, reply

    def _post(self, client: httpx2.Client) -> Reply:
        url, headers, _ = self._destination
        with client.stream("POST", url, content=self._body, headers=headers) as http_response:
            body = response_bodies.read(http_response, _MAX_REPLY_BYTES)
        status = http_response.status_code
        # It is redacted as the recorded reply was, so that the two can be compared.
        redacted = self._redactor.body(body.data)
        reply = Reply.of(read_response(BY_NAME[self._call.protocol], redacted, status))
        reply.http_status = status
        if not http_response.is_success:
            detail = reply.error or redacted.decode(errors="replace")
            detail = excerpt(detail, _MAX_ERROR_CHARACTERS)
            reply.error = f"{self._destination.host} answered {status}: {detail}"
        elif body.is_cut:
            reply.error = f"the reply is over the limit of {_MAX_REPLY_BYTES >> 20} MiB"
        return reply

    def _add_figures(self, session: str, replies: dict[str, Reply]) -> None:
        """Give each reply the figures of its row. They stay unknown if the store lacks it."""
        with contextlib.suppress(StoreError), snapshot(self._db) as store:
            for call in loading.read_session(store, session).calls:
                if call.chat_span_id in replies:
                    replies[call.chat_span_id].take_figures(call)
