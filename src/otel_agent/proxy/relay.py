"""Passing one request on, and its response back. The hook in our HTTP client records it, as it would in the client."""

import asyncio
import contextlib
import http.cookiejar
import re
from collections.abc import Awaitable, Callable, Iterable
from typing import Any
from urllib.parse import unquote

import httpx2
import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import Send

from otel_agent import bootstrap, protocols
from otel_agent.base import attributes as attr
from otel_agent.base import response_bodies
from otel_agent.base.guard import warn_once
from otel_agent.proxy import memory, octohub
from otel_agent.proxy.routing import Route, Router
from otel_agent.rules.limits import CannotEnforce, LimitExceeded
from otel_agent.rules.replay import ReplayError
from otel_agent.settings.values import Api
from otel_agent.tracing import call, propagation, scope, state
from otel_agent.web import inputs

SESSION_HEADER, USER_HEADER = "x-otel-agent-session", "x-otel-agent-user"
KEY_HEADERS = (b"authorization", b"x-api-key", b"x-goog-api-key", b"api-key")
MAX_BODY_BYTES = 64 << 20

_MAX_ERROR_BYTES = 1 << 20
_MAX_NAME_CHARACTERS = 200
_HOP_BY_HOP = {b"connection", b"keep-alive", b"te", b"trailer", b"transfer-encoding", b"upgrade"}
_HOP_BY_HOP |= {b"proxy-authenticate", b"proxy-authorization", b"proxy-connection"}
_NOT_PASSED_ON = {
    b"host",
    b"content-length",
    b"expect",
    b"accept-encoding",
    SESSION_HEADER.encode(),
    USER_HEADER.encode(),
}
_ON_THE_CLIENTS_ACCOUNT = {*KEY_HEADERS, b"cookie", b"openai-organization", b"openai-project"}
_CALL_HEADER, _JSON = attr.PROXY_CALL_HEADER.encode(), (b"content-type", b"application/json")
_READABLE = ("gzip", "deflate", "zstd")
_KEY_IN_QUERY = re.compile(rb"(^|&)key=[^&]*")

Headers = list[tuple[bytes, bytes]]


class Relay:
    def __init__(
        self, router: Router, read_store: Callable[[Callable[[Any], Any]], Awaitable[Any]]
    ) -> None:
        self._read_store = read_store
        self._router, self._room = router, inputs.Room(memory.MAX_BYTES_IN_FLIGHT)
        self._responses = memory.ResponseRoom()
        self._chat_texts = memory.ChatTexts()
        self._client = httpx2.AsyncClient(
            limits=httpx2.Limits(
                max_connections=None, max_keepalive_connections=20, keepalive_expiry=4
            ),
            cookies=http.cookiejar.CookieJar(
                http.cookiejar.DefaultCookiePolicy(allowed_domains=[])
            ),
        )
        # A model may think for as long as its client cares to wait.
        self._extensions = {"timeout": httpx2.Timeout(None, connect=10).as_dict()}

    async def __call__(self, request: Request, send: Send, api: Api, key_id: str | None) -> None:
        """Raises HTTPException, before anything is sent."""
        with self._room.for_a_request() as reserve, self._responses.for_a_response():
            body, dropped = await _body(request, reserve)
            weight = await _make_room_to_record(request.scope["path"], body, reserve)
            labels, session = {attr.KEY_ID: key_id}, key_id
            if asked := octohub.read(request.scope["path"], body):
                earlier, labels[attr.COMPLETION_ID] = [], octohub.new_id()
                if previous := asked.previous_completion_id:
                    earlier, session = await self._read_store(
                        lambda store: octohub.conversation(store, previous, key_id)
                    )
                route, api = octohub.route(self._router, asked, earlier), "openai"
                weight = await _make_room_to_record(octohub.UPSTREAM_PATH, route.body, reserve)
            else:
                query = request.scope["query_string"]
                query = (
                    _KEY_IN_QUERY.sub(b"", query).lstrip(b"&") if self._router.holds_keys else query
                )
                route = self._router.route(
                    api, request.scope["raw_path"].decode("latin-1"), query, body
                )
            proxied = call.Proxied(labels | {attr.INPUT_MODEL: route.alias}, _credential(request))
            del body  # an alias has put a copy in the route
            try:
                await self._relay(
                    request,
                    send,
                    self._outgoing(request, api, route, dropped),
                    route,
                    proxied,
                    session,
                )
            finally:
                if proxied.call:
                    self._chat_texts.note(proxied.call)
                    proxied.call = None  # an idle connection keeps this context, and would keep the request with it
                if weight > memory.HEAVY_BYTES:
                    with contextlib.suppress(
                        asyncio.CancelledError
                    ):  # at shutdown, which writes what is left
                        await memory.wait_for_store()

    async def _relay(
        self,
        request: Request,
        send: Send,
        outgoing: httpx2.Request,
        route: Route,
        proxied: call.Proxied,
        session: str | None,
    ) -> None:
        context = propagation.adopted(propagation.read_headers(request.scope["headers"]))
        session = _named(request, SESSION_HEADER) or propagation.carried_session(context) or session
        if (user := _named(request, USER_HEADER)) and (active := state.active):
            context = propagation.with_labels({attr.USER: active.stored_id(user)}, context)
        scope.Ambient(scope.Scope(session, key=proxied.labels[attr.KEY_ID]), context).enter()
        call.proxied.set(proxied)

        task = asyncio.current_task()
        assert task
        leaving = asyncio.ensure_future(request.receive())

        def cancel(_: object) -> None:
            task.cancel()

        leaving.add_done_callback(cancel)
        try:
            is_whole = await self._exchange(outgoing, route.key, proxied, send)
        except asyncio.CancelledError:
            if not leaving.done() or task.uncancel():
                raise
            return
        finally:
            leaving.remove_done_callback(cancel)
            leaving.cancel()
        if is_whole:  # otherwise the connection is cut, as the upstream's was
            await send({"type": "http.response.body"})

    async def _exchange(
        self, outgoing: httpx2.Request, key: str | None, proxied: call.Proxied, send: Send
    ) -> bool:
        try:
            response = await self._client.send(outgoing, stream=True)
        except LimitExceeded as error:
            raise HTTPException(402, f"otel-agent {error}") from None
        except CannotEnforce as error:
            raise HTTPException(503, f"otel-agent: {error}") from None
        except ReplayError as error:
            raise HTTPException(400, f"otel-agent: {error}") from None
        except httpx2.HTTPError as error:
            reason = type(error).__name__ if isinstance(error, httpx2.LocalProtocolError) else error
            raise HTTPException(
                502, f"The upstream {outgoing.url.netloc.decode()} did not answer: {reason}"
            ) from None
        try:
            headers, body = _end_to_end(response.headers.raw), None
            if key and response.status_code in (
                400,
                401,
                403,
            ):  # it may quote the key, which is not the client's
                refusal = await response_bodies.aread(response, _MAX_ERROR_BYTES)
                body = refusal.data.replace(key.encode(), b"[REDACTED:credential]")
                headers = [
                    pair
                    for pair in headers
                    if pair[0] not in (b"content-length", b"content-encoding")
                ]
            elif response.status_code == 200 and (
                completion_id := proxied.labels.get(attr.COMPLETION_ID)
            ):
                body, headers = await _as_completion(response, completion_id, proxied), [_JSON]
            if (
                proxied.call
            ):  # so that a client that records the call too can say that it is the same
                headers = [pair for pair in headers if pair[0] != _CALL_HEADER]
                headers.append((_CALL_HEADER, proxied.call.span.recorded[attr.PROXY_CALL].encode()))
            await send(
                {"type": "http.response.start", "status": response.status_code, "headers": headers}
            )
            if body is None:
                async for chunk in response.aiter_raw():
                    await self._responses.wait()
                    await send({"type": "http.response.body", "body": chunk, "more_body": True})
            else:
                await send({"type": "http.response.body", "body": body, "more_body": True})
        except httpx2.HTTPError:
            warn_once(
                f"the upstream {outgoing.url.netloc.decode()} broke off a response, so we cut its client off too"
            )
            return False
        finally:
            await response.aclose()
        return True

    def _outgoing(
        self, request: Request, api: Api, route: Route, dropped: set[bytes]
    ) -> httpx2.Request:
        dropped = dropped | _ON_THE_CLIENTS_ACCOUNT if self._router.holds_keys else dropped
        headers = [pair for pair in _end_to_end(request.scope["headers"]) if pair[0] not in dropped]
        accepted = [one for one in _READABLE if one in request.headers.get("accept-encoding", "")]
        headers.append((b"accept-encoding", (", ".join(accepted) or "identity").encode()))
        if route.key:
            name = {"anthropic": b"x-api-key", "gemini": b"x-goog-api-key"}.get(api)
            headers.append(
                (name, route.key.encode())
                if name
                else (b"authorization", f"Bearer {route.key}".encode())
            )
        options = {"headers": headers, "content": route.body, "extensions": self._extensions}
        return httpx2.Request(request.method, route.url, **options)  # type: ignore[arg-type]


def _credential(request: Request) -> int:
    """Hash the key that a client sends, which tells its retries from other clients' requests."""
    in_headers = tuple(value for name, value in request.scope["headers"] if name in KEY_HEADERS)
    return hash((in_headers, request.query_params.get("key")))


def _named(request: Request, header: str) -> str:
    """A header is bytes, and clients put UTF-8 there."""
    return unquote(request.headers.get(header, "").encode("latin-1").decode(errors="replace"))[
        :_MAX_NAME_CHARACTERS
    ]


async def _body(request: Request, reserve: inputs.Reserve) -> tuple[bytes, set[bytes]]:
    """With the headers that are not to be passed on."""
    body, dropped = await inputs.read_body(request, MAX_BODY_BYTES, reserve), _NOT_PASSED_ON
    encoding = request.headers.get("content-encoding")
    if encoding and protocols.for_path(request.scope["path"]):
        if encoding.lower() != "gzip":
            raise HTTPException(415, "Send the request plain, or with gzip.")
        body = await asyncio.to_thread(inputs.gunzip, body, MAX_BODY_BYTES, reserve)
        dropped = dropped | {b"content-encoding"}
    return body, dropped


async def _as_completion(
    response: httpx2.Response, completion_id: str, proxied: call.Proxied
) -> bytes:
    try:
        body = await response_bodies.aread(response, octohub.MAX_ANSWER_BYTES)
    except httpx2.HTTPError as error:
        raise HTTPException(
            502, f"The upstream broke off its answer: {type(error).__name__}"
        ) from None
    if body.is_cut:
        raise HTTPException(
            502, f"The upstream's answer is over the limit of {octohub.MAX_ANSWER_BYTES >> 20} MiB."
        )
    await asyncio.to_thread(
        bootstrap.flush, 2
    )  # so that it can be continued, even if the proxy is killed now
    return msgspec.json.encode(octohub.answer(completion_id, body.data, proxied.call))


async def _make_room_to_record(path: str, body: bytes, reserve: inputs.Reserve) -> int:
    """Reserve the memory that recording a request takes, and return it."""
    protocol = protocols.for_path(path)
    if protocol is None:
        return 0
    weight = memory.weigh_request(protocol, path, body)
    reserve(weight)
    if weight > 2 * memory.HEAVY_BYTES:  # so that it is not read while the store works on another
        await memory.wait_for_store()
    return weight


def _end_to_end(pairs: Iterable[tuple[bytes, bytes]]) -> Headers:
    headers = [(name.lower(), value) for name, value in pairs]
    named = {
        one.strip().lower()
        for name, value in headers
        if name == b"connection"
        for one in value.split(b",")
    }
    return [pair for pair in headers if pair[0] not in _HOP_BY_HOP and pair[0] not in named]
