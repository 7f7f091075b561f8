"""Authenticating clients by the keys that the proxy has issued."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

from starlette.exceptions import HTTPException
from starlette.requests import Request

from otel_agent.proxy import headers, keys
from otel_agent.web.access import CHALLENGE

_REFRESH_SECONDS = 1


class Keyring:
    """Keeps the active keys in memory, so that a client with one never waits for the store."""

    def __init__(self, read_keys: Callable[[], Awaitable[dict[str, str]]]) -> None:
        """`read_keys` returns the active keys' ids by their hashes, or raises HTTPException."""
        self._read_keys = read_keys
        self._ids_by_hash: dict[str, str] = {}
        self._refresher: asyncio.Task[None] | None = None
        self._revoked_ids: set[str] = set()

    async def authenticate(self, request: Request) -> str:
        """Return the id of the active key that an HTTP request has, or raise HTTPException."""
        secret = _find_secret(request)
        hashed = keys.digest(secret or "")
        if secret and hashed not in self._ids_by_hash:
            self._ids_by_hash = await self._read_keys()
            if self._refresher is None:
                self._refresher = asyncio.create_task(self._keep_refreshing())
        key_id = self._ids_by_hash.get(hashed)
        if key_id is None or key_id in self._revoked_ids:
            raise HTTPException(
                401, "This proxy needs a key that it has issued, and not revoked.", CHALLENGE
            )
        return key_id

    def revoke(self, key_id: str) -> None:
        """Refuse a key from now on, even if a refresh that is under way still lists it."""
        self._revoked_ids.add(key_id)

    async def _keep_refreshing(self) -> None:
        while True:
            await asyncio.sleep(_REFRESH_SECONDS)
            with contextlib.suppress(HTTPException):  # while the store is down, the last list holds
                self._ids_by_hash = await self._read_keys()


def _find_secret(request: Request) -> str | None:
    """Return the issued key in an HTTP request, wherever the client's SDK puts keys."""
    values = [value.decode("latin-1") for value in headers.key_values(request)]
    if request.scope["query_string"]:
        values += request.query_params.getlist("key")
    for value in values:
        for word in value.split():
            if word.startswith(keys.SECRET_PREFIX):
                return word
    return None
