"""The hooks into botocore and requests, which both hand out urllib3's responses."""

import io
import sys
from typing import Any

from otel_agent.base.guard import guard
from otel_agent.base.patching import Arguments, Function, patch
from otel_agent.capture import exchange
from otel_agent.rules.replay import RecordedAnswer

LIBRARIES = {"requests": "requests", "botocore": "botocore"}


def install() -> None:
    patch("botocore.endpoint", "Endpoint._send", _wrap)
    patch("requests.adapters", "HTTPAdapter.send", _wrap)


def _wrap(original: Function) -> Function:
    from otel_agent.capture.clients.urllib3_body import Tee  # with wrapt, which is slow to import

    def send(*args: Any, **kwargs: Any) -> Any:
        started = None
        with guard:
            if (request := Arguments(args, kwargs).get(1, "request")).method == "POST":
                started = exchange.begin_at(request.url, request.headers, lambda: request.body)
        if started is None:
            return original(*args, **kwargs)
        started.start()
        with started:
            answer = started.recorded_answer()
            response = _replayed(answer, args[0], request) if answer else original(*args, **kwargs)
        with guard:
            if isinstance(response._content, bytes):  # botocore has read all that is not a stream
                started.whole(response.status_code, response._content, response.headers)
            else:
                started.respond(response.status_code, "", response.headers)
                response.raw = Tee(response.raw, started)
                started.watch(response.raw)
        return response

    return send


def _replayed(answer: RecordedAnswer, sender: Any, request: Any) -> Any:
    body = io.BytesIO(answer.body or b"")
    raw = sys.modules["urllib3"].HTTPResponse(
        body, answer.headers, answer.status, preload_content=False
    )
    if hasattr(sender, "build_response"):
        return sender.build_response(request, raw)
    return sys.modules["botocore.awsrequest"].AWSResponse(
        request.url, answer.status, answer.headers, raw
    )
