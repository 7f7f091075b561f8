"""The admin API at `/v1/admin`, which issues keys and reports on the proxy's calls."""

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
_FLUSH_SECONDS = 2
_NOT_CACHED = {"cache-control": "no-store"}


class _ReportQuery(Struct):
    limit: Annotated[int, Meta(ge=1, le=1000)] = 100
    offset: Annotated[int, Meta(ge=0, le=1 << 31)] = 0
    key_id: str | None = None
    bucket: usage_reports.Bucket | None = None


class _NewKey(Struct, forbid_unknown_fields=True):
    name: Annotated[str, Meta(max_length=200)] | None = None


class Admin:
    """Serves the admin API, and is the proxy's way to read and write the store."""

    def __init__(self, db: str | None, token: str | None) -> None:
        self._db = db
        self._token = token
        self.keyring = Keyring(lambda: self._read(keys.active_ids_by_hash))
        routes = [
            Route("/v1/admin/completions", self._completions),
            Route("/v1/admin/usage", self._usage),
            Route("/v1/admin/keys", self._keys, methods=["GET", "POST"]),
            Route("/v1/admin/keys/{id}", self._revoke_key, methods=["DELETE"]),
        ]
        self.app = Starlette(routes=routes, exception_handlers={HTTPException: _error_response})

    def check_token(self, request: Request) -> None:
        """Raise HTTPException unless an HTTP request has the admin token."""
        if not self._token:
            raise HTTPException(404, "The admin API is off; set OTEL_AGENT_ADMIN_TOKEN.")
        if not has_bearer(request, self._token):
            raise HTTPException(
                401, "Send the admin token, as `Authorization: Bearer TOKEN`.", CHALLENGE
            )

    async def read_latest(self, work: Callable[[Snapshot], T]) -> T:
        """Read the store, once the calls that have just ended are in it."""
        await run_in_threadpool(bootstrap.flush, _FLUSH_SECONDS)
        return await self._read(work)

    async def _completions(self, request: Request) -> Response:
        query = inputs.query(request, _ReportQuery)
        period = inputs.period(request)

        def read(store: Snapshot) -> Any:
            return usage_reports.completions(
                store, query.key_id, period, limit=query.limit, offset=query.offset
            )

        return await self._data_response(read)

    async def _usage(self, request: Request) -> Response:
        query = inputs.query(request, _ReportQuery)
        period = inputs.period(request)

        def read(store: Snapshot) -> Any:
            totals = usage_reports.usage(store, query.key_id, period, query.bucket)
            return localized(totals, period.zone)

        return await self._data_response(read)

    async def _keys(self, request: Request) -> Response:
        if request.method == "POST":
            return await self._issue_key(request)
        return await self._data_response(keys.read_all)

    async def _issue_key(self, request: Request) -> Response:
        try:
            body = await inputs.read_body(request, _MAX_BODY_BYTES)
            new_key = msgspec.json.decode(body or b"{}", type=_NewKey)
        except (msgspec.DecodeError, ValueError) as error:
            raise HTTPException(400, f'Expected {{"name": "..."}}: {error}.') from None
        issued = await self._write(lambda store: keys.issue(store, new_key.name))
        fields = msgspec.structs.asdict(issued.key) | {"key": issued.secret}
        return rendering.json(fields, 201, headers=_NOT_CACHED)

    async def _revoke_key(self, request: Request) -> Response:
        key = await self._write(lambda store: keys.revoke(store, request.path_params["id"]))
        if key is None:
            raise HTTPException(404, "There is no such key.")
        self.keyring.revoke(key.id)
        return rendering.json(key)

    async def _data_response(self, read: Callable[[Snapshot], Any]) -> Response:
        data = await self.read_latest(read)
        return rendering.json({"data": data}, headers=_NOT_CACHED)

    async def _read(self, work: Callable[[Snapshot], T]) -> T:
        def read(db: str) -> T:
            with snapshot_or_empty(db) as store:
                return work(store)

        return await self._use_store(read)

    async def _write(self, work: Callable[[Snapshot], T]) -> T:
        def write(db: str) -> T:
            with open_database(db) as database:
                return database.write(work)

        return await self._use_store(write)

    async def _use_store(self, work: Callable[[str], T]) -> T:
        """Call `work` on a thread, with the store's path. A failure becomes an HTTPException."""
        if self._db is None:
            raise HTTPException(404, "This proxy has no store.")
        try:
            return await run_in_threadpool(work, self._db)
        except StoreError:
            raise HTTPException(
                503, "The proxy cannot use its store; `otel-agent doctor` says why."
            ) from None


def _error_response(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return rendering.json({"error": {"message": error.detail}}, error.status_code, error.headers)
