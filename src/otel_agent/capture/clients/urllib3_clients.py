"""The hooks into botocore and requests, which both hand out urllib3's responses."""

import io
import sys
from collections.abc import Iterator
from typing import Any

import wrapt

from otel_agent.base.guard import guard
from otel_agent.base.patching import Arguments, Function, patch
from otel_agent.capture import exchange
from otel_agent.capture.exchange import Exchange
from otel_agent.rules.replay import RecordedAnswer

LIBRARIES = {"requests": "requests", "botocore": "botocore"}


def install() -> None:
    patch("botocore.endpoint", "Endpoint._send", _wrap)
    patch("requests.adapters", "HTTPAdapter.send", _wrap)


def _wrap(original: Function) -> Function:
    def send(*args: Any, **kwargs: Any) -> Any:
        started = None
        with guard:
            if (request := Arguments(args, kwargs).get(1, "request")).method == "POST":
                started = exchange.begin_at(request.url, request.headers, lambda: request.body)
        if started is None:
            return original(*args, **kwargs)
        with started:
            answer = started.recorded_answer()
            response = _replayed(answer, args[0], request) if answer else original(*args, **kwargs)
        with guard:
            if isinstance(response._content, bytes):  # botocore has read all that is not a stream
                started.whole(response.status_code, response._content)
            else:
                started.respond(response.status_code)
                response.raw = _Tee(response.raw, started)
                started.watch(response.raw)
        return response

    return send


def _replayed(answer: RecordedAnswer, sender: Any, request: Any) -> Any:
    body = io.BytesIO(answer.body or b"")
    raw = sys.modules["urllib3"].HTTPResponse(body, answer.headers, answer.status, preload_content=False)
    if hasattr(sender, "build_response"):
        return sender.build_response(request, raw)
    return sys.modules["botocore.awsrequest"].AWSResponse(request.url, answer.status, answer.headers, raw)


class _Tee(wrapt.ObjectProxy):  # type: ignore[type-arg]
    def __init__(self, raw: Any, started: Exchange) -> None:
        super().__init__(raw)
        self._self_exchange = started
        self._self_begun = False

    def stream(self, *args: Any, **kwargs: Any) -> Iterator[bytes]:
        self._self_begin(Arguments(args, kwargs).get(1, "decode_content"))
        yield from self._self_exchange.tee(self.__wrapped__.stream(*args, **kwargs))

    def read(self, *args: Any, **kwargs: Any) -> Any:
        given = Arguments(args, kwargs)
        self._self_begin(given.get(1, "decode_content"))
        try:
            data = self.__wrapped__.read(*args, **kwargs)
        except BaseException as error:
            self._self_exchange.fail(error)
            raise
        self._self_exchange.chunk(data)
        if (size := given.get(0, "amt")) is None or (size and not data):
            self._self_exchange.end()
        return data

    def __iter__(self) -> Any:
        return type(self.__wrapped__).__iter__(self)  # which reads through our `stream`

    def close(self, *args: Any, **kwargs: Any) -> Any:
        self._self_exchange.close()
        return self.__wrapped__.close(*args, **kwargs)

    def _self_begin(self, decode_content: bool | None) -> None:
        """Only the first read tells whether we get the bytes compressed."""
        with guard:
            raw, begun, self._self_begun = self.__wrapped__, self._self_begun, True
            if not begun and not (raw.decode_content if decode_content is None else decode_content):
                self._self_exchange.respond(raw.status, raw.headers.get("content-encoding", ""))
