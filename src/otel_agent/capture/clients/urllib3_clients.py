"""Hook into botocore and requests, which both hand out urllib3's responses."""

import io
import sys
from typing import Any

from otel_agent.base.guard import guard
from otel_agent.base.patching import Arguments, Function, patch
from otel_agent.capture import intercept
from otel_agent.capture.clients import replayed_failures
from otel_agent.capture.exchange import Exchange
from otel_agent.rules.replay import RecordedAnswer

LIBRARIES = {"requests": "requests", "botocore": "botocore"}


def install() -> None:
    patch("botocore.endpoint", "Endpoint._send", _wrap_send)
    patch("requests.adapters", "HTTPAdapter.send", _wrap_send)


def _wrap_send(original: Function) -> Function:
    from otel_agent.capture.clients.urllib3_body import Tee  # it needs wrapt, a slow import

    def send(*args: Any, **kwargs: Any) -> Any:
        arguments = Arguments(args, kwargs)
        exchange = _begin(arguments.get(1, "request"))
        if exchange is None:
            return original(*args, **kwargs)
        exchange.start()
        with exchange:
            response = _send(exchange, original, arguments)
        with guard:
            if isinstance(response._content, bytes):  # botocore has read all that is not a stream
                exchange.respond_in_full(response.status_code, response._content, response.headers)
            else:
                exchange.respond(response.status_code, headers=response.headers)
                response.raw = Tee(response.raw, exchange)
                exchange.end_when_collected(response.raw)
        return response

    return send


def _begin(request: Any) -> Exchange | None:
    with guard:
        if request.method == "POST":
            return intercept.begin_from_url(
                request.url, request.headers, get_body=lambda: request.body
            )
    return None


def _send(exchange: Exchange, original: Function, arguments: Arguments) -> Any:
    """Return the model's response, or under a replay the recorded one."""
    answer = exchange.recorded_answer()
    if answer:
        return _replayed_response(answer, arguments.self, arguments.get(1, "request"))
    return arguments.passed_to(original)


def _replayed_response(answer: RecordedAnswer, sender: Any, request: Any) -> Any:
    """Return the answer as a response of the library that `sender` belongs to."""
    is_requests = hasattr(sender, "build_response")
    if answer.failure:
        if is_requests:
            raise replayed_failures.error_of_requests(answer.failure)
        raise replayed_failures.error_of_botocore(answer.failure, request.url)
    body = io.BytesIO(answer.body or b"")
    urllib3 = sys.modules["urllib3"]
    raw = urllib3.HTTPResponse(body, answer.headers, answer.status, preload_content=False)
    if is_requests:
        return sender.build_response(request, raw)
    awsrequest = sys.modules["botocore.awsrequest"]
    return awsrequest.AWSResponse(request.url, answer.status, answer.headers, raw)
