"""Hook into aiohttp, which asynchronous google-genai uses whenever it is installed."""

import socket
import sys
from typing import Any

from otel_agent.base.guard import guard
from otel_agent.base.patching import Arguments, Function, patch
from otel_agent.capture import intercept
from otel_agent.capture.clients import replayed_failures
from otel_agent.capture.exchange import Exchange
from otel_agent.rules.replay import RecordedAnswer

LIBRARIES = {"aiohttp": "aiohttp"}


def install() -> None:
    patch("aiohttp.client", "ClientSession._request", _wrap_request)


def _wrap_request(original: Function) -> Function:
    from otel_agent.capture.clients.aiohttp_body import Tee  # it needs wrapt, a slow import

    async def request(*args: Any, **options: Any) -> Any:
        arguments = Arguments(args, options)
        exchange = None
        with guard:
            exchange = _begin(arguments)
        if exchange is None:
            return await original(*args, **options)
        await exchange.start_async()
        with exchange:
            response = await _send(exchange, original, arguments)
        with guard:
            encoding = _encoding_of_body(response, arguments)
            exchange.respond(response.status, encoding, response.headers)
            response.content = Tee(response.content, exchange)
            exchange.end_when_collected(response.content)
        return response

    return request


def _begin(arguments: Arguments) -> Exchange | None:
    if str(arguments.get(1, "method")).upper() != "POST":
        return None
    session = arguments.self
    options = arguments.keywords

    def get_body() -> object:
        if options.get("json") is None:
            return options.get("data")
        return session.json_serialize(options["json"])

    url = arguments.get(2, "str_or_url")
    if getattr(session, "_base_url", None) and "://" not in str(url):
        url = session._build_url(url)
    headers = dict(session.headers)
    more_headers: Any = options.get("headers")
    # Headers in an iterator can be read only once, and aiohttp must do that.
    if isinstance(more_headers, list | tuple) or hasattr(more_headers, "keys"):
        headers.update(more_headers)
    return intercept.begin_from_url(str(url), headers, get_body, params=options.get("params"))


async def _send(exchange: Exchange, original: Function, arguments: Arguments) -> Any:
    """Return the model's response, or under a replay the recorded one."""
    try:
        answer = exchange.recorded_answer()
        if answer is None:
            return await arguments.passed_to(original)
        if answer.failure:
            await replayed_failures.wait_to_be_cancelled(answer.failure)
            raise replayed_failures.error_of_aiohttp(answer.failure)
        raise_for_status = arguments.keywords.get("raise_for_status")
        if raise_for_status is None:
            raise_for_status = arguments.self._raise_for_status
        return await _replayed_response(answer, original, raise_for_status)
    except Exception as error:
        status = getattr(error, "status", None)  # with `raise_for_status`, there is no response
        if isinstance(status, int) and status >= 400:
            exchange.respond_in_full(status, b"")
        raise


def _encoding_of_body(response: Any, arguments: Arguments) -> str:
    """Return how the bytes that the program reads are compressed, if aiohttp leaves them so."""
    is_decompressed = arguments.keywords.get("auto_decompress")
    if is_decompressed is None:
        is_decompressed = arguments.self.auto_decompress
    if is_decompressed:
        return ""
    return str(response.headers.get("content-encoding", ""))


async def _replayed_response(
    answer: RecordedAnswer, original: Function, raise_for_status: object
) -> Any:
    """Return the answer as an aiohttp response.

    One is hard to make by hand, so aiohttp reads it from a pair of sockets.
    """
    import asyncio

    aiohttp = sys.modules["aiohttp"]
    loop = asyncio.get_running_loop()
    server_socket, client_socket = socket.socketpair()
    reply = _as_http_message(answer)

    class Server(asyncio.Protocol):
        def connection_made(self, transport: Any) -> None:
            self.transport = transport

        def data_received(self, data: bytes) -> None:
            self.transport.write(reply)
            self.transport.close()

    async def connect(*_: object) -> Any:
        await loop.connect_accepted_socket(Server, server_socket)
        _transport, protocol = await loop.create_connection(connector._factory, sock=client_socket)
        return protocol

    connector = aiohttp.BaseConnector(force_close=True)
    connector._create_connection = connect
    session = aiohttp.ClientSession(connector=connector, raise_for_status=raise_for_status)
    try:
        return await original(session, "GET", "http://replay.invalid/", allow_redirects=False)
    finally:
        session.detach()


def _as_http_message(answer: RecordedAnswer) -> bytes:
    headers = "".join(f"{name}: {value}\r\n" for name, value in answer.headers.items())
    head = f"HTTP/1.1 {answer.status} \r\n{headers}\r\n"
    return head.encode() + (answer.body or b"")
