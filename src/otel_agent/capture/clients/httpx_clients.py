"""Hook into httpx2 and httpx, which nearly every provider's SDK sends through."""

import datetime
import os
import re
import sys
from typing import Any

from otel_agent import protocols
from otel_agent.base.guard import Refusal, guard
from otel_agent.base.patching import Arguments, Function, patch
from otel_agent.capture import intercept
from otel_agent.capture.clients import httpx_body, replayed_failures, stainless
from otel_agent.capture.clients.async_chunks import AsyncChunks
from otel_agent.capture.exchange import Exchange
from otel_agent.rules.replay import RecordedAnswer

LIBRARIES = {"httpx2": "httpx2", "httpx": "httpx"}

_IN_PROCESS_TRANSPORTS = ("ASGITransport", "WSGITransport", "_TestClientTransport")
# Applications give their own routes such names too.
_PATHS_OF_APPLICATIONS = ("/chat", "/generate", "/embed", "/rerank", "/ocr", "/classify")
_PLAIN_FILES = (
    "BytesIO",
    "BufferedReader",
    "BufferedRandom",
    "FileIO",
    "SpooledTemporaryFile",
    "_TemporaryFileWrapper",
)
# The place just after the empty line that ends a server-sent event
_END_OF_EVENT = re.compile(rb"(?<=\n\n)")


def install() -> None:
    # We leave `send` alone, because openai notices when that is wrapped, and retries differently.
    for module in ("httpx2", "httpx"):
        patch(module, "Client._send_single_request", _wrap_sync)
        patch(module, "AsyncClient._send_single_request", _wrap_async)


def _wrap_sync(original: Function) -> Function:
    def send(*args: Any, **kwargs: Any) -> Any:
        try:
            exchange = _begin(args, kwargs)
            if exchange is None:
                return original(*args, **kwargs)
            arguments = Arguments(args, kwargs)
            request = arguments.get(1, "request")
            exchange.start()
            with exchange:
                answer = exchange.recorded_answer()
                if answer:
                    response = _replayed(answer, request)
                else:
                    response = _with_edited_body(arguments, exchange).passed_to(original)
                if exchange.undo_edit_if_refused(response.status_code):
                    response.close()
                    response = original(*args, **kwargs)
        except Refusal as refusal:
            raise stainless.carried(refusal) from None
        with guard:
            httpx_body.follow(exchange, request, response, httpx_body.SyncTee)
        return response

    return send


def _wrap_async(original: Function) -> Function:
    async def send(*args: Any, **kwargs: Any) -> Any:
        try:
            exchange = _begin(args, kwargs)
            if exchange is None:
                return await original(*args, **kwargs)
            arguments = Arguments(args, kwargs)
            request = arguments.get(1, "request")
            await exchange.start_async()
            with exchange:
                answer = exchange.recorded_answer()
                if answer:
                    response = await _replayed_async(answer, request)
                else:
                    response = await _with_edited_body(arguments, exchange).passed_to(original)
                if exchange.undo_edit_if_refused(response.status_code):
                    await response.aclose()
                    response = await original(*args, **kwargs)
        except Refusal as refusal:
            raise stainless.carried(refusal) from None
        with guard:
            httpx_body.follow(exchange, request, response, httpx_body.AsyncTee)
        return response

    return send


def _begin(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Exchange | None:
    """Begin an exchange if the HTTP request is a model call, or fetches a background response.

    This runs for every HTTP request of the program's. So it does without `Arguments`, and enters
    the guard only after an error.
    """
    try:
        request = args[1] if len(args) > 1 else kwargs["request"]
        url = request.url
        path = url.path
        if request.method == "POST" and protocols.may_be_billed(path):
            return _begin_call(args[0], request, path)
        if "/responses/resp_" in path and request.method in ("GET", "POST"):
            return intercept.begin_fetch(url.host, url.port, path)
    except Exception:
        with guard:
            raise
    return None


def _begin_call(client: Any, request: Any, path: str) -> Exchange | None:
    url = request.url
    if path.endswith(_PATHS_OF_APPLICATIONS) and _is_in_process(client, url):
        return None  # this is the application's own route, under test
    http_request = intercept.HttpRequest(
        scheme=url.scheme,
        host=url.host,
        port=url.port,
        path=path,
        query=url.query,
        headers=request.headers.raw,
        body=_body_of(request),
    )
    return intercept.begin(http_request, can_edit=True)


def _is_in_process(client: Any, url: Any) -> bool:
    return type(client._transport_for_url(url)).__name__ in _IN_PROCESS_TRANSPORTS


def _body_of(request: Any) -> bytes:
    """Return the request body from its stream, which is the only place where a redirect has it.

    Most streams can be read only once, and the client must do that.
    """
    kind = type(request.stream).__name__
    if kind == "ByteStream":
        return b"".join(request.stream)
    if kind == "MultipartStream":
        return _form_of(request.stream)
    return b""


def _form_of(stream: Any) -> bytes:
    """Return a multipart body. Random bytes stand for a file that cannot be read twice.

    So a replay never takes one such file for another.
    """
    pieces = []
    for field in stream.fields:
        pieces += [b"--", stream.boundary, b"\r\n"]
        if _can_be_read_again(getattr(field, "file", b"")):
            pieces += field.render()
        else:
            pieces += [field.render_headers(), os.urandom(16)]
        pieces.append(b"\r\n")
    return b"".join([*pieces, b"--", stream.boundary, b"--"])


def _can_be_read_again(file: Any) -> bool:
    """Whether the client will rewind this upload before it sends it.

    The program's own wrapper of a file may count what is read, as for a progress bar.
    """
    if type(file) in (bytes, str):
        return True
    return type(file).__name__ in _PLAIN_FILES and bool(file.seekable())


def _with_edited_body(arguments: Arguments, exchange: Exchange) -> Arguments:
    """Return the arguments to send with, which hold a new HTTP request if we edited its body."""
    if exchange.edited_body is None:
        return arguments
    request = arguments.get(1, "request")
    headers = [
        (name, value) for name, value in request.headers.raw if name.lower() != b"content-length"
    ]
    edited = type(request)(
        "POST",
        request.url,
        headers=headers,
        content=exchange.edited_body,
        extensions=request.extensions,
    )
    return arguments.replacing(1, "request", edited)


def _replayed(answer: RecordedAnswer, request: Any) -> Any:
    """Return the answer as a response with one event in each chunk, or raise the recorded error."""
    events = _END_OF_EVENT.split(answer.body or b"")
    if answer.failure is None:
        return _response(answer, request, iter(events))
    error = replayed_failures.error_of_httpx(answer.failure, request)
    if not answer.status:
        raise error
    return _response(answer, request, replayed_failures.then_raising(events, error))


async def _replayed_async(answer: RecordedAnswer, request: Any) -> Any:
    events = _END_OF_EVENT.split(answer.body or b"")
    if answer.failure is None:
        return _response(answer, request, AsyncChunks(events))
    error = replayed_failures.error_of_httpx(answer.failure, request)
    if not answer.status:
        await replayed_failures.wait_to_be_cancelled(answer.failure)
        raise error
    chunks = replayed_failures.then_failing(events, answer.failure, error)
    return _response(answer, request, chunks)


def _response(answer: RecordedAnswer, request: Any, chunks: object) -> Any:
    """Return a response of the request's library."""
    library = sys.modules[type(request).__module__.partition(".")[0]]
    response = library.Response(answer.status, headers=answer.headers, content=chunks)
    response.request = request
    response.elapsed = datetime.timedelta()
    return response
