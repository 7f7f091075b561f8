"""Reading a request's body and query, with limits."""

import gzip
import io
import zlib
from typing import TypeVar

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from otel_agent.analysis.reports.usage_totals import moment
from otel_agent.store.db.rows import text, timestamp
from otel_agent.store.read.filters import Period

T = TypeVar("T")

_MOST_VALUE_CHARACTERS = 2000
_PIECE = 1 << 20


def _too_large(limit: int) -> HTTPException:
    size = f"{limit >> 20} MiB" if limit >> 20 else f"{limit >> 10} KiB"
    return HTTPException(413, f"The body is over the limit of {size}.", {"connection": "close"})


async def read_body(request: Request, limit: int) -> bytes:
    stated = request.headers.get("content-length", "")
    if stated.isdecimal() and (len(stated) > 18 or int(stated) > limit):
        raise _too_large(limit)
    body = io.BytesIO()
    try:
        async for chunk in request.stream():
            if body.tell() + body.write(chunk) > limit:
                raise _too_large(limit)
    except ClientDisconnect:
        raise HTTPException(400, "The body broke off.") from None
    return body.getvalue()


def gunzip(data: bytes, limit: int) -> bytes:
    body = io.BytesIO()
    try:
        with gzip.open(io.BytesIO(data)) as file:
            while piece := file.read(_PIECE):
                if body.tell() + body.write(piece) > limit:
                    raise _too_large(limit)
    except (OSError, EOFError, zlib.error) as error:
        raise HTTPException(400, f"The body is not gzip: {error}.") from None
    return body.getvalue()


def query(request: Request, kind: type[T]) -> T:
    """An empty value, as a form sends for "any", is none."""
    given = {name: text(value) or "" for name, value in request.query_params.items() if value}
    if long := [name for name, value in given.items() if len(value) > _MOST_VALUE_CHARACTERS]:
        raise HTTPException(400, f"{long[0][:40]} is over the limit of {_MOST_VALUE_CHARACTERS:,} characters.")
    try:
        return msgspec.convert(given, kind, strict=False)
    except msgspec.ValidationError as error:
        problem, _, name = str(error).partition(" - at `$.")
        raise HTTPException(400, f"{name.rstrip('`')}: {problem.replace('enum value', 'value')}.") from None


def period(request: Request) -> Period:
    ends: list[str | None] = []
    for name in ("since", "until"):
        try:
            given = request.query_params.get(name, "")
            if given.isascii() and given.isdecimal() and len(given) != 8 and len(given) <= 10:  # Unix seconds
                ends.append(timestamp(int(given) * 10**9))
            else:
                ends.append(moment(given, end=name == "until") if given else None)
        except ValueError as error:
            raise HTTPException(400, f"{name}: {error}.") from None
    return Period(*ends)
