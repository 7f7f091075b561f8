"""Decide whether an HTTP request is a model call, and if so begin an `Exchange` for it.

Each function returns None for an HTTP request that is not to be recorded.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple
from urllib.parse import unquote, urlencode, urlsplit

from otel_agent import protocols
from otel_agent.base.guard import Refusal, logger
from otel_agent.capture import credentials, other_tracers, stream_usage
from otel_agent.capture.exchange import Exchange, UsageEdit, is_being_passed_on
from otel_agent.protocols.types import Request
from otel_agent.rules.replay import ReplayError
from otel_agent.tracing import admission, state
from otel_agent.tracing.call import Call
from otel_agent.tracing.fetches import Fetch
from otel_agent.tracing.state import Recorder

log = logger("capture")

# Such as /v1/responses/resp_123 and /v1/responses/resp_123/cancel
_BACKGROUND_RESPONSE_PATH = re.compile(r"/responses/(?P<id>resp_[^/]+)(/cancel)?$")


class HttpRequest(NamedTuple):
    """An HTTP request, whichever client is about to send it."""

    scheme: str
    host: str
    port: int | None
    path: str
    query: bytes
    headers: Sequence[tuple[bytes, bytes]]
    body: bytes

    @property
    def port_or_default(self) -> int:
        if self.port:
            return self.port
        return 80 if self.scheme == "http" else 443


def begin_from_url(
    url: str, headers: Mapping[str, Any], get_body: Callable[[], object], params: object = None
) -> Exchange | None:
    """Begin an exchange for a client that keeps its URL and its headers as text.

    `get_body` is called only if the path is a model's. `params` may be a dict of more of the query.
    """
    without_query = url.partition("?")[0].partition("#")[0]
    if not protocols.may_be_billed(without_query):
        return None
    parts = urlsplit(url)
    query = parts.query
    if isinstance(params, dict):
        query += "&" + urlencode(params)
    http_request = HttpRequest(
        scheme=parts.scheme,
        host=parts.hostname or "",
        port=parts.port,
        path=unquote(parts.path),
        query=_as_bytes(query),
        headers=[(_as_bytes(name), _as_bytes(value)) for name, value in headers.items()],
        body=_as_bytes(get_body()),
    )
    return begin(http_request)


def _as_bytes(value: object) -> bytes:
    """Return text or bytes as bytes.

    A file or an iterator gives none. It can be read only once, and the client must do that.
    """
    if isinstance(value, str):
        return value.encode(errors="replace")
    if isinstance(value, bytes | bytearray):
        return bytes(value)
    return b""


def begin(http_request: HttpRequest, *, can_edit: bool = False) -> Exchange | None:
    """Begin an exchange for a POST whose path may be billed.

    With `can_edit`, the caller promises to send the exchange's `edited_body` if there is one.
    """
    recorder = state.active
    if recorder is None or is_being_passed_on():
        return None
    request = protocols.read_request(http_request.path, http_request.body)
    if request is None:
        log.debug("skipped a POST to %s: it is not a model call", http_request.host)
        return None
    admission.require_readable_limits(recorder)
    try:
        return _begin_call(state.ready() or recorder, request, http_request, can_edit=can_edit)
    except Refusal:
        raise
    except Exception as error:
        # The guard would hide this error, and the call would then reach the real model.
        if state.replay and not state.replay.mode.goes_live:
            raise ReplayError(
                f"the request body could not be read ({type(error).__name__}), and was not sent"
            ) from error
        raise


def begin_fetch(host: str, port: int | None, path: str) -> Exchange | None:
    """Begin an exchange for an HTTP request that gets, resumes or cancels a background response."""
    match = _BACKGROUND_RESPONSE_PATH.search(path)
    if match is None or is_being_passed_on():
        return None
    recorder = state.ready()
    if recorder is None:
        return None
    request = Request(protocols.BY_NAME["openai-responses"], b"")
    return Exchange(recorder, Fetch(recorder, request, match["id"], host, port))


def _begin_call(
    recorder: Recorder, request: Request, http_request: HttpRequest, *, can_edit: bool
) -> Exchange:
    credentials.learn(recorder.redactor, http_request.headers, http_request.query)
    provider = recorder.providers.identify(
        http_request.host, http_request.port, http_request.path, request.model
    )
    edit = None
    if can_edit and stream_usage.lacks_usage(request, provider):
        edit = _usage_edit(recorder, request, http_request)
    if edit:
        request = request.protocol.read_request(http_request.path, edit.body) or request
    other_tracer = other_tracers.take_over(recorder)
    call = Call(
        recorder,
        request,
        provider,
        server=(http_request.host, http_request.port_or_default),
        is_regional=recorder.providers.is_regional(http_request.host, http_request.path),
        attempt=_attempt_number(http_request),
        parent=other_tracer.parent,
        has_metrics=other_tracer.has_metrics,
    )
    return Exchange(recorder, call, edit)


def _usage_edit(
    recorder: Recorder, request: Request, http_request: HttpRequest
) -> UsageEdit | None:
    """Return the edit that makes a stream report its usage, if that is wanted and possible."""
    server = (http_request.host, http_request.port)
    if server in recorder.servers_refusing_usage_option:
        return None
    if not _wants_usage(recorder):
        return None
    if _has_signed_body(http_request):
        return None
    body = stream_usage.asking_for_usage(request.body)
    if body is None:
        return None
    return UsageEdit(body=body, original=request, server=server)


def _wants_usage(recorder: Recorder) -> bool:
    """Whether to ask streams for usage. The setting decides, and without it the limits do."""
    if "stream_usage" in recorder.settings.sources:
        return recorder.settings.stream_usage
    return admission.needs_usage(recorder)


def _has_signed_body(http_request: HttpRequest) -> bool:
    return any(value.startswith(b"AWS4-") for _, value in http_request.headers)


def _attempt_number(http_request: HttpRequest) -> int:
    """Return 1 for a first try. SDKs made with Stainless count their retries in a header."""
    headers = dict(http_request.headers)
    retries = headers.get(b"x-stainless-retry-count") or headers.get(b"X-Stainless-Retry-Count")
    if retries and retries.isdigit():
        return int(retries) + 1
    return 1
