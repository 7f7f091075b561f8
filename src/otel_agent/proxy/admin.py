"""`/v1/admin`, and the keys that it issues."""

from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from otel_agent import bootstrap
from otel_agent.analysis.times import localized
from otel_agent.base.errors import StoreError
from otel_agent.proxy import keys, usage_reports
from otel_agent.proxy.keyring import Keyring
from otel_agent.store.db.database import open_database
from otel_agent.store.db.snapshots import Snapshot, snapshot_or_empty
from otel_agent.web import inputs, rendering
from otel_agent.web.access import CHALLENGE, has_bearer

T = TypeVar("T")

_MAX_BODY_BYTES = 4096


class _Listing(Struct):
    limit: Annotated[int, Meta(ge=1, le=1000)] = 100
    offset: Annotated[int, Meta(ge=0, le=1 << 31)] = 0
    key_id: str | None = None
    bucket: usage_reports.Bucket | None = None


class _NewKey(Struct, forbid_unknown_fields=True):
    name: Annotated[str, Meta(max_length=200)] | None = None


class Admin:
    def __init__(self, db: str | None, token: str | None) -> None:
        self._db, self._token = db, token
        self.keyring = Keyring(lambda: self._read(keys.good))
        routes = [
            Route("/v1/admin/completions", self._completions),
            Route("/v1/admin/usage", self._usage),
            Route("/v1/admin/keys", self._keys, methods=["GET", "POST"]),
            Route("/v1/admin/keys/{id}", self._revoke, methods=["DELETE"]),
        ]
        self.app = Starlette(routes=routes, exception_handlers={HTTPException: _explain})

    def admit(self, request: Request) -> None:
        if not self._token:
            raise HTTPException(404, "The admin API is off; set OTEL_AGENT_ADMIN_TOKEN.")
        if not has_bearer(request, self._token):
            raise HTTPException(
                401, "Send the admin token, as `Authorization: Bearer TOKEN`.", CHALLENGE
            )

    async def _completions(self, request: Request) -> Response:
        asked, period = inputs.query(request, _Listing), inputs.period(request)
        return await self._data(
            lambda store: usage_reports.completions(
                store, asked.key_id, period, asked.limit, asked.offset
            )
        )

    async def _usage(self, request: Request) -> Response:
        asked, period = inputs.query(request, _Listing), inputs.period(request)
        return await self._data(
            lambda store: localized(
                usage_reports.usage(store, asked.key_id, period, asked.bucket), period.zone
            )
        )

    async def _keys(self, request: Request) -> Response:
        if request.method != "POST":
            return await self._data(keys.listed)
        try:
            name = msgspec.json.decode(
                await inputs.read_body(request, _MAX_BODY_BYTES) or b"{}", type=_NewKey
            ).name
        except (msgspec.DecodeError, ValueError) as error:
            raise HTTPException(400, f'Expected {{"name": "..."}}: {error}.') from None
        key, secret = await self._write(lambda store: keys.issue(store, name))
        return rendering.json(
            msgspec.structs.asdict(key) | {"key": secret}, 201, {"cache-control": "no-store"}
        )

    async def _revoke(self, request: Request) -> Response:
        if (
            key := await self._write(lambda store: keys.revoke(store, request.path_params["id"]))
        ) is None:
            raise HTTPException(404, "There is no such key.")
        self.keyring.revoked.add(key.id)
        return rendering.json(key)

    async def _data(self, read: Callable[[Snapshot], Any]) -> Response:
        return rendering.json(
            {"data": await self.read_latest(read)}, headers={"cache-control": "no-store"}
        )

    async def read_latest(self, work: Callable[[Snapshot], T]) -> T:
        """With the calls that have just ended."""
        await run_in_threadpool(bootstrap.flush, 2)
        return await self._read(work)

    async def _read(self, work: Callable[[Snapshot], T]) -> T:
        def read(db: str) -> T:
            with snapshot_or_empty(db) as store:
                return work(store)

        return await self._with_the_store(read)

    async def _write(self, work: Callable[[Snapshot], T]) -> T:
        def write(db: str) -> T:
            with open_database(db) as database:
                return database.write(work)

        return await self._with_the_store(write)

    async def _with_the_store(self, work: Callable[[str], T]) -> T:
        if self._db is None:
            raise HTTPException(404, "This proxy has no store.")
        try:
            return await run_in_threadpool(work, self._db)
        except StoreError:
            raise HTTPException(
                503, "The proxy cannot use its store; `otel-agent doctor` says why."
            ) from None


def _explain(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return rendering.json({"error": {"message": error.detail}}, error.status_code, error.headers)
