"""Which issued keys are good. A request with a known one never waits for the store."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

from starlette.exceptions import HTTPException
from starlette.requests import Request

from otel_agent.proxy import keys
from otel_agent.proxy.relay import KEY_HEADERS
from otel_agent.web.access import CHALLENGE

_REFRESH_SECONDS = 1


class Keyring:
    def __init__(self, read: Callable[[], Awaitable[dict[str, str]]]) -> None:
        """`read` gives the ids of the good keys by their hashes, or raises HTTPException."""
        self._read = read
        self._good: dict[str, str] = {}
        self._follower: asyncio.Task[None] | None = None
        self.revoked: set[str] = set()  # here, which a reading that is under way may not know

    async def key_id(self, request: Request) -> str:
        """Of the issued key that the request has, wherever its SDK puts keys."""
        given = [
            value.decode("latin-1")
            for name, value in request.scope["headers"]
            if name in KEY_HEADERS
        ]
        given += request.query_params.getlist("key") if request.scope["query_string"] else []
        secret = next(
            (word for value in given for word in value.split() if word.startswith("oak_")), None
        )
        hashed = keys.digest(secret or "")
        if secret and hashed not in self._good:
            self._good = await self._read()
            self._follower = self._follower or asyncio.create_task(self._follow())
        if (key_id := self._good.get(hashed)) is None or key_id in self.revoked:
            raise HTTPException(
                401, "This proxy needs a key that it has issued, and not revoked.", CHALLENGE
            )
        return key_id

    async def _follow(self) -> None:
        while True:
            await asyncio.sleep(_REFRESH_SECONDS)
            with contextlib.suppress(HTTPException):  # while the store is down, the last list holds
                self._good = await self._read()
