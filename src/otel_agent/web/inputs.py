"""Reading a request's body and query, with limits."""

import contextlib
import gzip
import io
import threading
import zlib
from collections.abc import Callable, Iterator
from datetime import UTC, tzinfo
from typing import Annotated, TypeVar
from urllib.parse import parse_qs

import anyio
import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from otel_agent.analysis.times import moment, zone_named
from otel_agent.store.db.rows import as_text, timestamp
from otel_agent.store.read.filters import Condition
from otel_agent.store.read.periods import Period

T = TypeVar("T")
RowId = Annotated[int, msgspec.Meta(ge=1, le=1 << 62)]
Reserve = Callable[[int], None]  # makes room for a body of this size, or raises HTTPException

_MAX_POSTED_BYTES = 1 << 20
_MAX_VALUE_CHARACTERS = 2000
_MAX_CONDITIONS = 20
_PIECE = 1 << 20
_MAX_UPLOAD_SECONDS = 120  # a sender that stalls holds room that others need


class Room:
    """The bytes of request bodies that a server may hold at once."""

    def __init__(self, size: int) -> None:
        self._size, self._lock = size, threading.Lock()
        self._held: dict[object, int] = {}

    @contextlib.contextmanager
    def for_a_request(self) -> Iterator[Reserve]:
        def reserve(size: int) -> None:
            with self._lock:
                if size > self._held.get(reserve, 0):
                    if sum(self._held.values()) - self._held.get(reserve, 0) + size > self._size:
                        problem = f"The server is holding its limit of {self._size >> 20} MiB of requests. Try again."
                        raise HTTPException(503, problem, {"retry-after": "2"})
                    self._held[reserve] = size

        try:
            yield reserve
        finally:
            with self._lock:
                self._held.pop(reserve, None)


def _too_large(limit: int) -> HTTPException:
    size = f"{limit >> 20} MiB" if limit >> 20 else f"{limit >> 10} KiB"
    return HTTPException(413, f"The body is over the limit of {size}.", {"connection": "close"})


async def read_body(request: Request, limit: int, reserve: Reserve = lambda _: None) -> bytes:
    stated = request.headers.get("content-length", "")
    if stated.isdecimal() and (len(stated) > 18 or int(stated) > limit):
        raise _too_large(limit)
    reserve(int(stated) if stated.isdecimal() else 0)
    body = io.BytesIO()
    try:
        with anyio.fail_after(_MAX_UPLOAD_SECONDS):
            async for chunk in request.stream():
                if (size := body.tell() + body.write(chunk)) > limit:
                    raise _too_large(limit)
                reserve(size)
    except TimeoutError:
        raise HTTPException(
            408, f"The body took over {_MAX_UPLOAD_SECONDS} seconds to arrive."
        ) from None
    except ClientDisconnect:
        raise HTTPException(400, "The body broke off.") from None
    return body.getvalue()


def gunzip(data: bytes, limit: int, reserve: Reserve = lambda _: None) -> bytes:
    body = io.BytesIO()
    try:
        with gzip.open(io.BytesIO(data)) as file:
            while piece := file.read(_PIECE):
                if (size := body.tell() + body.write(piece)) > limit:
                    raise _too_large(limit)
                reserve(size)
    except (OSError, EOFError, zlib.error) as error:
        raise HTTPException(400, f"The body is not gzip: {error}.") from None
    return body.getvalue()


def query(request: Request, kind: type[T], **fixed: str) -> T:
    """An empty value, as a form sends for "any", is none."""
    given = {
        name: as_text(value) or "" for name, value in request.query_params.items() if value
    } | fixed
    if long := [name for name, value in given.items() if len(value) > _MAX_VALUE_CHARACTERS]:
        raise HTTPException(
            400, f"{long[0][:40]} is over the limit of {_MAX_VALUE_CHARACTERS:,} characters."
        )
    try:
        return msgspec.convert(given, kind, strict=False)
    except msgspec.ValidationError as error:
        problem, _, name = str(error).partition(" - at `$.")
        raise HTTPException(
            400, f"{name.rstrip('`')}: {problem.replace('enum value', 'value')}."
        ) from None


async def posted(request: Request, kind: type[T], what: str) -> T:
    """From a page's form, or as JSON."""
    body = await read_body(request, _MAX_POSTED_BYTES)
    try:
        if not wants_page(request):
            return msgspec.json.decode(body, type=kind)
        form = {
            name: values[0]
            for name, values in parse_qs(body.decode(), keep_blank_values=True).items()
        }
        return msgspec.convert(form, kind, strict=False)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise HTTPException(400, f"Expected {what}: {error}.") from None


def wants_page(request: Request) -> bool:
    return (
        not request.scope["path"]
        .removeprefix(request.scope.get("root_path", ""))
        .startswith(("/api/", "/v1/"))
    )


def public_host(request: Request) -> str:
    """As the browser has it, also behind a reverse proxy. It is the client's word, so it grants nothing."""
    return (
        (request.headers.get("x-forwarded-host") or request.headers.get("host", ""))
        .split(",")[0]
        .strip()
        .lower()
    )


def is_over_tls(request: Request) -> bool:
    told = (
        request.scope["scheme"],
        request.headers.get("x-forwarded-proto", ""),
        request.headers.get("origin", ""),
    )
    return any(one.lower().startswith("https") for one in told)


def zone(request: Request) -> tzinfo:
    """The one that was asked for. Otherwise a page has the browser's, which `app.js` puts in a cookie."""
    if asked := request.query_params.get("tz"):
        try:
            return zone_named(asked)
        except ValueError as error:
            raise HTTPException(400, f"tz: {error}.") from None
    with contextlib.suppress(ValueError):
        return (
            zone_named(request.cookies.get("otel_agent_tz", "UTC")) if wants_page(request) else UTC
        )
    return UTC


def period(request: Request) -> Period:
    ends: list[str | None] = []
    for name in ("since", "until"):
        try:
            given = request.query_params.get(name, "")
            if (
                given.isascii() and given.isdecimal() and len(given) != 8 and len(given) <= 10
            ):  # Unix seconds
                ends.append(timestamp(int(given) * 10**9))
            else:
                ends.append(moment(given, zone(request), end=name == "until") if given else None)
        except ValueError as error:
            raise HTTPException(400, f"{name}: {error}.") from None
    try:
        given_conditions = filter(
            str.strip, request.query_params.getlist("where")[: _MAX_CONDITIONS + 1]
        )
        where = tuple(Condition.parse(one) for one in given_conditions)
    except ValueError as error:
        raise HTTPException(400, f"where: {error}.") from None
    if len(where) > _MAX_CONDITIONS:
        raise HTTPException(400, f"where: the limit is {_MAX_CONDITIONS} conditions.")
    if wants_page(request) and ends[0] and ends[1] and ends[0] > ends[1]:
        raise HTTPException(400, "The period ends before it starts.")
    return Period(ends[0], ends[1], zone(request), where)


def row_id(request: Request) -> int:
    return min(int(request.path_params["id"]), 1 << 62)
