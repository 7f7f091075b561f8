"""Following the body of an aiohttp response."""

import functools
from typing import Any

import wrapt

from otel_agent.capture.exchange import Exchange


class Tee(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """In place of a response's StreamReader."""

    def __init__(self, reader: Any, started: Exchange) -> None:
        super().__init__(reader)
        self._self_exchange = started

    async def _self_read(self, method: str, *args: Any, **kwargs: Any) -> Any:
        self._self_exchange.await_chunk()
        try:
            return self._self_seen(await getattr(self.__wrapped__, method)(*args, **kwargs))
        except EOFError as error:  # readexactly, at the end
            self._self_seen(getattr(error, "partial", b""))
            raise
        except BaseException as error:
            self._self_exchange.fail(error)
            raise

    def _self_seen(self, result: Any) -> Any:
        self._self_exchange.chunk(result[0] if isinstance(result, tuple) else result)
        if self.__wrapped__.at_eof():
            self._self_exchange.end()
        return result

    def _self_iterate(self, method: str, *args: Any, **kwargs: Any) -> Any:
        """The reader's own iterators, reading through us."""
        return getattr(type(self.__wrapped__), method)(self, *args, **kwargs)

    read = functools.partialmethod(_self_read, "read")
    readany = functools.partialmethod(_self_read, "readany")
    readchunk = functools.partialmethod(_self_read, "readchunk")
    readexactly = functools.partialmethod(_self_read, "readexactly")
    readline = functools.partialmethod(_self_read, "readline")
    readuntil = functools.partialmethod(_self_read, "readuntil")
    iter_any = functools.partialmethod(_self_iterate, "iter_any")
    iter_chunked = functools.partialmethod(_self_iterate, "iter_chunked")
    iter_chunks = functools.partialmethod(_self_iterate, "iter_chunks")
    __aiter__ = functools.partialmethod(_self_iterate, "__aiter__")

    def read_nowait(self, *args: Any, **kwargs: Any) -> Any:
        return self._self_seen(self.__wrapped__.read_nowait(*args, **kwargs))

    def set_exception(self, *args: Any, **kwargs: Any) -> None:
        """How a response tells its reader that it is closed."""
        self._self_exchange.close()
        self.__wrapped__.set_exception(*args, **kwargs)
