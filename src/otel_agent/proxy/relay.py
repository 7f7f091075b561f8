"""Forwarding one HTTP request to its upstream, and the response back to the client.

The hook in our HTTP client records the call, as it would in the client's own process.
"""

import asyncio
import contextlib
import http.cookiejar
import re
from collections.abc import Awaitable, Callable
from typing import Any

import httpx2
import msgspec
from msgspec import Struct
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Send

from otel_agent import bootstrap, protocols
from otel_agent.base import attributes as attr
from otel_agent.base import response_bodies
from otel_agent.base.guard import warn_once
from otel_agent.proxy import coding_agents, headers, memory
from otel_agent.proxy.octohub import conversations
from otel_agent.proxy.octohub import requests as octohub_requests
from otel_agent.proxy.octohub import responses as octohub_responses
from otel_agent.proxy.routing import Route, Router
from otel_agent.rules.limits import CannotEnforce, LimitExceeded
from otel_agent.rules.replay import ReplayError
from otel_agent.settings.values import Api
from otel_agent.tracing import call, propagation, scope, state
from otel_agent.tracing.placement import NewChat
from otel_agent.web import inputs

MAX_BODY_BYTES = 64 << 20

_MAX_ERROR_BYTES = 1 << 20
_FLUSH_SECONDS = 2
_STATUSES_THAT_MAY_QUOTE_THE_KEY = (400, 401, 403)
_CALL_HEADER = attr.PROXY_CALL_HEADER.encode()
_KEY_IN_QUERY = re.compile(rb"(^|&)key=[^&]*")  # "&key=abc" in "alt=sse&key=abc"

ReadStore = Callable[[Callable[[Any], Any]], Awaitable[Any]]


class _Plan(Struct):
    """What to send to the upstream for one HTTP request, and how to record it."""

    route: Route
    api: Api
    session: str | None  # unless the client names one
    weight: int  # the memory that recording takes, in bytes
    completion_id: str | None = None  # only for a call in OctoHub's form
    caller: coding_agents.Caller | None = None


class _ClientResponse(Struct):
    """What the client gets in place of the upstream's headers and body."""

    headers: headers.Headers
    body: bytes | None = None  # None if the upstream's body passes through as it arrives


class Relay:
    """Forwards HTTP requests, within the bounds on memory that all of them share."""

    def __init__(self, router: Router, read_store: ReadStore) -> None:
        self._router = router
        self._read_store = read_store
        self._request_room = inputs.BodyAllowance(memory.MAX_BYTES_IN_FLIGHT)
        self._response_room = memory.ResponseRoom()
        self._chat_texts = memory.ChatTexts()
        self._threads = coding_agents.Threads()
        no_cookies = http.cookiejar.DefaultCookiePolicy(allowed_domains=[])
        self._client = httpx2.AsyncClient(
            limits=httpx2.Limits(
                max_connections=None, max_keepalive_connections=20, keepalive_expiry=4
            ),
            cookies=http.cookiejar.CookieJar(no_cookies),
        )
        # A model may think for as long as its client cares to wait.
        self._extensions = {"timeout": httpx2.Timeout(None, connect=10).as_dict()}

    async def handle(self, request: Request, send: Send, api: Api, key_id: str | None) -> None:
        """Forward an HTTP request, and send its response.

        An HTTPException is raised only before anything is sent to the client.
        """
        with self._request_room.for_a_request() as reserve, self._response_room.for_a_response():
            plan = await self._plan(request, api, key_id, reserve)
            if plan is None:
                body = msgspec.json.encode(octohub_responses.NOT_PREWARMED)
                response = Response(body, media_type="application/json")
                await response(request.scope, request.receive, send)
                return
            proxied = call.Proxied(_labels(plan, key_id), _credential_hash(request))
            if plan.caller:
                parent = self._threads.parent_of(plan.caller)
                agent = coding_agents.agent_name(plan.caller, parent)
                proxied.new_chat = NewChat(agent=agent, outer=parent)
            try:
                outgoing = self._upstream_request(request, plan)
                _enter_clients_context(request, plan.session, key_id)
                call.proxied.set(proxied)
                await self._exchange_while_connected(request, send, outgoing, plan, proxied)
            finally:
                await self._free_memory(proxied, plan.weight)

    async def _plan(
        self, request: Request, api: Api, key_id: str | None, reserve: inputs.Reserve
    ) -> _Plan | None:
        """Read the request body, and work out what to send and where. None is to send nothing.

        If the plan holds a changed copy of the body, the original is freed on return.
        """
        path = request.scope["path"]
        body = await _read_body(request, reserve)
        weight = await _make_room_to_record(path, body, reserve)
        completion = octohub_requests.read(path, body)
        if completion and completion.cache_prewarm:
            return None
        if completion:
            return await self._plan_for_octohub(completion, key_id, reserve)

        query = request.scope["query_string"]
        if self._router.holds_keys:
            query = _KEY_IN_QUERY.sub(b"", query).lstrip(b"&")
        raw_path = request.scope["raw_path"].decode("latin-1")
        route = self._router.route(api, raw_path, query, body)
        caller = coding_agents.caller_of(request, key_id)
        session = caller.session if caller else key_id
        return _Plan(route, api, session, weight, caller=caller)

    async def _plan_for_octohub(
        self,
        completion: octohub_requests.CompletionRequest,
        key_id: str | None,
        reserve: inputs.Reserve,
    ) -> _Plan:
        conversation = conversations.Conversation(messages=[], session=key_id)
        previous_id = completion.previous_completion_id
        if previous_id:
            conversation = await self._read_store(
                lambda store: conversations.read(store, previous_id, key_id)
            )
        route = octohub_requests.route(self._router, completion, conversation.messages)
        return _Plan(
            route,
            api="openai",
            session=conversation.session,
            weight=await _make_room_to_record(octohub_requests.UPSTREAM_PATH, route.body, reserve),
            completion_id=octohub_responses.new_completion_id(),
        )

    def _upstream_request(self, request: Request, plan: _Plan) -> httpx2.Request:
        destination = plan.route.destination
        forwarded = headers.for_upstream(
            request,
            holds_keys=self._router.holds_keys,
            is_decompressed=_must_be_decompressed(request),
        )
        if destination.key:
            forwarded.append(headers.with_key(plan.api, destination.key))
        return httpx2.Request(
            request.method,
            destination.url,
            headers=forwarded,
            content=plan.route.body,
            extensions=self._extensions,
        )

    async def _exchange_while_connected(
        self,
        request: Request,
        send: Send,
        outgoing: httpx2.Request,
        plan: _Plan,
        proxied: call.Proxied,
    ) -> None:
        """Run the exchange with the upstream, and cancel it if the client disconnects."""
        task = asyncio.current_task()
        assert task
        # The body has been read, so the only message left to receive is the disconnect.
        disconnect = asyncio.ensure_future(request.receive())

        def cancel(_: object) -> None:
            task.cancel()

        disconnect.add_done_callback(cancel)
        try:
            is_whole = await self._exchange(send, outgoing, plan, proxied)
        except asyncio.CancelledError:
            if not disconnect.done():
                raise
            other_cancellations = task.uncancel()
            if other_cancellations:
                raise
            return
        finally:
            disconnect.remove_done_callback(cancel)
            disconnect.cancel()
        if is_whole:  # otherwise the connection is cut, as the upstream's was
            await send({"type": "http.response.body"})

    async def _exchange(
        self, send: Send, outgoing: httpx2.Request, plan: _Plan, proxied: call.Proxied
    ) -> bool:
        """Call the upstream and pass its response on. Return whether all of that arrived."""
        response = await self._call_upstream(outgoing)
        try:
            if plan.caller and proxied.call:
                self._threads.note(plan.caller, proxied.call)
            for_client = await _client_response(response, plan, proxied)
            start = {
                "type": "http.response.start",
                "status": response.status_code,
                "headers": _with_call_header(for_client.headers, proxied),
            }
            await send(start)
            if for_client.body is None:
                async for chunk in response.aiter_raw():
                    await self._response_room.wait()
                    await send({"type": "http.response.body", "body": chunk, "more_body": True})
            else:
                body = for_client.body
                await send({"type": "http.response.body", "body": body, "more_body": True})
        except httpx2.HTTPError:
            host = outgoing.url.netloc.decode()
            warn_once(f"the upstream {host} broke off a response, so we cut its client off too")
            return False
        finally:
            await response.aclose()
        return True

    async def _call_upstream(self, outgoing: httpx2.Request) -> httpx2.Response:
        """Return the upstream's response, with its body unread, or raise HTTPException."""
        try:
            return await self._client.send(outgoing, stream=True)
        except LimitExceeded as error:
            raise HTTPException(402, f"otel-agent {error}") from None
        except CannotEnforce as error:
            raise HTTPException(503, f"otel-agent: {error}") from None
        except ReplayError as error:
            raise HTTPException(400, f"otel-agent: {error}") from None
        except httpx2.HTTPError as error:
            reason = str(error)
            if isinstance(error, httpx2.LocalProtocolError):
                reason = type(error).__name__  # its message may quote a header that we sent
            host = outgoing.url.netloc.decode()
            raise HTTPException(502, f"The upstream {host} did not answer: {reason}") from None

    async def _free_memory(self, proxied: call.Proxied, weight: int) -> None:
        """Let go of a call that has ended, and wait until the store has it if it is heavy."""
        if proxied.call:
            self._chat_texts.count(proxied.call)
            # An idle connection keeps this context, and would keep the request body with it.
            proxied.call = None
        proxied.new_chat = NewChat()
        if weight > memory.HEAVY_BYTES:
            # The wait is cancelled at shutdown, which writes what is left.
            with contextlib.suppress(asyncio.CancelledError):
                await memory.wait_for_store()


def _must_be_decompressed(request: Request) -> bool:
    """Whether the request body is compressed, and is one that recording has to read."""
    if not request.headers.get("content-encoding"):
        return False
    return protocols.may_be_billed(request.scope["path"])


async def _read_body(request: Request, reserve: inputs.Reserve) -> bytes:
    body = await inputs.read_body(request, MAX_BODY_BYTES, reserve)
    if not _must_be_decompressed(request):
        return body
    if request.headers["content-encoding"].lower() != "gzip":
        raise HTTPException(415, "Send the request body plain, or with gzip.")
    return await asyncio.to_thread(inputs.gunzip, body, MAX_BODY_BYTES, reserve)


async def _make_room_to_record(path: str, body: bytes, reserve: inputs.Reserve) -> int:
    """Reserve the memory that recording a request body takes, and return its size."""
    if not protocols.may_be_billed(path):
        return 0
    weight = memory.weigh_request(path, body)
    reserve(weight)
    if weight > 2 * memory.HEAVY_BYTES:  # so that it is not read while the store works on another
        await memory.wait_for_store()
    return weight


def _labels(plan: _Plan, key_id: str | None) -> dict[str, str | None]:
    """Return the attributes that the proxy adds to a call's span."""
    labels = {attr.KEY_ID: key_id}
    if plan.completion_id:
        labels[attr.COMPLETION_ID] = plan.completion_id
    labels[attr.INPUT_MODEL] = plan.route.alias
    return labels


def _credential_hash(request: Request) -> int:
    """Hash the key that a client sends, which tells its retries from other clients' calls."""
    in_headers = tuple(headers.key_values(request))
    return hash((in_headers, request.query_params.get("key")))


def _enter_clients_context(
    request: Request, default_session: str | None, key_id: str | None
) -> None:
    """Put this task's call in the trace, the session and under the user that the client names."""
    context = propagation.extract_context(propagation.read_headers(request.scope["headers"]))
    session = headers.read_name(request, headers.SESSION) or propagation.carried_session(context)
    user = headers.read_name(request, headers.USER)
    active = state.active
    if user and active:
        context = propagation.with_labels({attr.USER: active.stored_id(user)}, context)
    scope.Ambient(scope.Scope(session or default_session, key=key_id), context).enter()


async def _client_response(
    response: httpx2.Response, plan: _Plan, proxied: call.Proxied
) -> _ClientResponse:
    """Decide whether the upstream's response passes through, is redacted or is translated."""
    passed_on = headers.end_to_end(response.headers.raw)
    key = plan.route.destination.key
    if key and response.status_code in _STATUSES_THAT_MAY_QUOTE_THE_KEY:
        # The key is the proxy's, and the client must not see it.
        error = await response_bodies.aread(response, _MAX_ERROR_BYTES)
        return _ClientResponse(
            headers=headers.without(passed_on, {b"content-length", b"content-encoding"}),
            body=error.data.replace(key.encode(), b"[REDACTED:credential]"),
        )
    if plan.completion_id and response.status_code == 200:
        return _ClientResponse(
            headers=[(b"content-type", b"application/json")],
            body=await _read_as_octohub_completion(response, plan.completion_id, proxied),
        )
    return _ClientResponse(passed_on)


def _with_call_header(response_headers: headers.Headers, proxied: call.Proxied) -> headers.Headers:
    """Add the call's id, so that a client that records the call too can say it is the same."""
    if not proxied.call:
        return response_headers
    call_id = proxied.call.span.recorded[attr.PROXY_CALL]
    return [*headers.without(response_headers, {_CALL_HEADER}), (_CALL_HEADER, call_id.encode())]


async def _read_as_octohub_completion(
    response: httpx2.Response, completion_id: str, proxied: call.Proxied
) -> bytes:
    try:
        body = await response_bodies.aread(response, octohub_responses.MAX_BYTES)
    except httpx2.HTTPError as error:
        raise HTTPException(
            502, f"The upstream broke off its answer: {type(error).__name__}"
        ) from None
    if body.is_cut:
        limit = octohub_responses.MAX_BYTES >> 20
        raise HTTPException(502, f"The upstream's answer is over the limit of {limit} MiB.")
    # Store it first, so that the client can continue it even if the proxy is killed now.
    await asyncio.to_thread(bootstrap.flush, _FLUSH_SECONDS)
    return msgspec.json.encode(octohub_responses.translate(completion_id, body.data, proxied.call))
