"""Reads the body, query and headers of an HTTP request, within limits."""

import contextlib
import gzip
import io
import re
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
from starlette.types import Scope

from otel_agent.analysis.times import moment, zone_named
from otel_agent.store.db.rows import as_text, timestamp
from otel_agent.store.read.filters import Condition
from otel_agent.store.read.periods import Period

_MAX_ROW_ID = 1 << 62

T = TypeVar("T")
RowId = Annotated[int, msgspec.Meta(ge=1, le=_MAX_ROW_ID)]
Reserve = Callable[[int], None]  # makes room for a body of this size, or raises HTTPException

_KIB = 1 << 10
_MIB = 1 << 20
_MAX_POSTED_BYTES = _MIB
_MAX_LENGTH_DIGITS = 18  # int() refuses a number that has thousands
_MAX_VALUE_CHARACTERS = 2000
_MAX_CONDITIONS = 20
_MAX_ROWS = 500
_MAX_UPLOAD_SECONDS = 120  # a sender that stalls holds room that others need
# Up to ten digits, such as 1769850000. Exactly eight are a date, such as 20260131.
_UNIX_SECONDS = re.compile(r"[0-9]{1,7}|[0-9]{9,10}")


class BadParameter(HTTPException):
    """A mistake in one parameter of a URL, which a page shows at that parameter's field."""

    def __init__(self, name: str, problem: str, value: str | None = None) -> None:
        super().__init__(400, f"{name}: {problem}.")
        self.name = name
        self.problem = problem
        self.value = value  # tells which field it is, if several have the name


class BodyAllowance:
    """Limits the bytes of request bodies that a server holds at once."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._lock = threading.Lock()
        self._held: dict[object, int] = {}

    @contextlib.contextmanager
    def for_a_request(self) -> Iterator[Reserve]:
        """Yield a function that reserves room for one body. The room is freed at the end."""
        holder = object()

        def reserve(size: int) -> None:
            with self._lock:
                extra = size - self._held.get(holder, 0)
                if extra <= 0:
                    return
                if sum(self._held.values()) + extra > self._size:
                    # Its room is freed at once. Otherwise two requests could refuse each other.
                    self._held.pop(holder, None)
                    raise self._full()
                self._held[holder] = size

        try:
            yield reserve
        finally:
            with self._lock:
                self._held.pop(holder, None)

    def _full(self) -> HTTPException:
        limit = f"{self._size // _MIB} MiB"
        problem = f"The server is holding its limit of {limit} of request bodies. Try again."
        return HTTPException(503, problem, {"retry-after": "2"})


def _reserve_nothing(size: int) -> None:
    """Stand in for a `BodyAllowance`, where bodies are too small to count."""


def _too_large(limit: int) -> HTTPException:
    size = f"{limit // _MIB} MiB" if limit >= _MIB else f"{limit // _KIB} KiB"
    return HTTPException(413, f"The body is over the limit of {size}.", {"connection": "close"})


def _stated_length(request: Request, limit: int) -> int:
    """Return the Content-Length, or 0 if there is none. Refuse a length over the limit."""
    stated = request.headers.get("content-length", "")
    if not stated.isdecimal():
        return 0
    if len(stated) > _MAX_LENGTH_DIGITS or int(stated) > limit:
        raise _too_large(limit)
    return int(stated)


async def read_body(request: Request, limit: int, reserve: Reserve = _reserve_nothing) -> bytes:
    """Read a request body of at most `limit` bytes, and reserve room for it as it grows."""
    reserve(_stated_length(request, limit))
    body = io.BytesIO()
    try:
        with anyio.fail_after(_MAX_UPLOAD_SECONDS):
            async for chunk in request.stream():
                body.write(chunk)
                if body.tell() > limit:
                    raise _too_large(limit)
                reserve(body.tell())
    except TimeoutError:
        problem = f"The body took over {_MAX_UPLOAD_SECONDS} seconds to arrive."
        raise HTTPException(408, problem) from None
    except ClientDisconnect:
        raise HTTPException(400, "The body broke off.") from None
    return body.getvalue()


def gunzip(data: bytes, limit: int, reserve: Reserve = _reserve_nothing) -> bytes:
    """Decompress a body to at most `limit` bytes, and reserve room for it as it grows."""
    body = io.BytesIO()
    try:
        with gzip.open(io.BytesIO(data)) as file:
            while piece := file.read(_MIB):
                body.write(piece)
                if body.tell() > limit:
                    raise _too_large(limit)
                reserve(body.tell())
    except (OSError, EOFError, zlib.error) as error:
        raise HTTPException(400, f"The body is not gzip: {error}.") from None
    return body.getvalue()


def query(request: Request, kind: type[T], **fixed: str) -> T:
    """Convert the URL's parameters to a struct. `fixed` values override them.

    An empty value, which a form sends for "any", counts as absent.
    """
    given = {name: as_text(value) or "" for name, value in request.query_params.items() if value}
    given.update(fixed)
    for name, value in given.items():
        if len(value) > _MAX_VALUE_CHARACTERS:
            problem = f"{name[:40]} is over the limit of {_MAX_VALUE_CHARACTERS:,} characters."
            raise HTTPException(400, problem)
    try:
        return msgspec.convert(given, kind, strict=False)
    except msgspec.ValidationError as error:
        # As in "Invalid enum value 'x' - at `$.sort`"
        problem, _, name = str(error).partition(" - at `$.")
        raise BadParameter(name.rstrip("`"), problem.replace("enum value", "value")) from None


def rows_wanted(request: Request, usual: int) -> int:
    """Return how many rows to list. `live.js` asks for more, to keep the row that is being read."""
    asked = request.headers.get("x-rows", "")[:_MAX_LENGTH_DIGITS]
    if not asked.isdecimal():
        return usual
    return max(usual, min(int(asked), _MAX_ROWS))


async def posted(request: Request, kind: type[T], what: str) -> T:
    """Read a page's form, or a program's JSON, into a struct. An error calls it `what`."""
    body = await read_body(request, _MAX_POSTED_BYTES)
    try:
        if not wants_page(request):
            return msgspec.json.decode(body, type=kind)
        fields = parse_qs(body.decode(), keep_blank_values=True)
        form = {name: values[0] for name, values in fields.items()}
        return msgspec.convert(form, kind, strict=False)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise HTTPException(400, f"Expected {what}: {error}.") from None


def route_path(scope: Scope) -> str:
    """Return the path without the prefix at which the application is mounted."""
    return str(scope["path"].removeprefix(scope.get("root_path", "")))


def wants_page(request: Request) -> bool:
    """Whether the path is a page's, and not one of those for programs."""
    return not route_path(request.scope).startswith(("/api/", "/v1/"))


def public_host(request: Request) -> str:
    """Return the host as the browser has it, also behind a reverse proxy.

    The client can claim any host, so this must grant nothing.
    """
    hosts = request.headers.get("x-forwarded-host") or request.headers.get("host", "")
    return hosts.split(",")[0].strip().lower()


def is_over_tls(request: Request) -> bool:
    """Whether the browser uses HTTPS, with us or with a reverse proxy."""
    hints = (
        request.scope["scheme"],
        request.headers.get("x-forwarded-proto", ""),
        request.headers.get("origin", ""),
    )
    return any(hint.lower().startswith("https") for hint in hints)


def zone(request: Request) -> tzinfo:
    """Return the time zone that `tz` names.

    Without it, JSON is in UTC. A page is in the browser's zone, which `app.js` puts in a cookie.
    """
    name = request.query_params.get("tz")
    if name:
        try:
            return zone_named(name)
        except ValueError as error:
            raise BadParameter("tz", str(error)) from None
    if not wants_page(request):
        return UTC
    try:
        return zone_named(request.cookies.get("otel_agent_tz", "UTC"))
    except ValueError:
        return UTC


def period(request: Request) -> Period:
    """Return the period that `since`, `until`, `where` and `tz` select."""
    since = _moment(request, "since")
    until = _moment(request, "until")
    where = _conditions(request)
    is_backwards = since and until and since > until
    if is_backwards and wants_page(request):
        raise BadParameter("until", "The period ends before it starts")
    return Period(since, until, zone(request), where)


def wants_tests(request: Request) -> bool:
    """Whether `tests` asks to count scenarios, replays and reruns as real traffic."""
    return query(request, _TestsQuery).tests


class _TestsQuery(msgspec.Struct):
    tests: bool = False


def _moment(request: Request, name: str) -> str | None:
    """Return the timestamp that a parameter means, if it is given."""
    given = request.query_params.get(name)
    if not given:
        return None
    try:
        if _UNIX_SECONDS.fullmatch(given):
            return timestamp(int(given) * 10**9)
        return moment(given, zone(request), end=name == "until")
    except ValueError as error:
        raise BadParameter(name, str(error)) from None


def _conditions(request: Request) -> tuple[Condition, ...]:
    """Parse the `where` parameters, and skip the blank one that a form sends."""
    given = [text for text in request.query_params.getlist("where") if text.strip()]
    if len(given) > _MAX_CONDITIONS:
        raise BadParameter("where", f"the limit is {_MAX_CONDITIONS} conditions")
    conditions = []
    for text in given:
        try:
            conditions.append(Condition.parse(text))
        except ValueError as error:
            raise BadParameter("where", str(error), text) from None
    return tuple(conditions)


def row_id(request: Request) -> int:
    """Return the id in the path, capped at a number that a database accepts."""
    return min(int(request.path_params["id"]), _MAX_ROW_ID)
