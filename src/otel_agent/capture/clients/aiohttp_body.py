"""Copy the body of an aiohttp response to its exchange, as the program reads it."""

import functools
from typing import Any

import wrapt

from otel_agent.capture.exchange import Exchange


class Tee(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """Stands in for a response's StreamReader.

    wrapt keeps a name that starts with `_self_` on the proxy, and passes others on to the reader.
    """

    def __init__(self, reader: Any, exchange: Exchange) -> None:
        super().__init__(reader)
        self._self_exchange = exchange

    async def _self_read(self, method: str, *args: Any, **kwargs: Any) -> Any:
        """Call one of the reader's methods, and copy what it returns."""
        self._self_exchange.note_reading()
        try:
            result = await getattr(self.__wrapped__, method)(*args, **kwargs)
            self._self_copy(result)
        except EOFError as error:  # `readexactly` raises it at the end, with the last bytes
            self._self_copy(getattr(error, "partial", b""))
            raise
        except BaseException as error:
            self._self_exchange.fail(error)
            raise
        return result

    def _self_copy(self, result: Any) -> None:
        if isinstance(result, tuple):  # `readchunk` returns the bytes and a flag
            result = result[0]
        self._self_exchange.chunk(result)
        if self.__wrapped__.at_eof():
            self._self_exchange.end()

    def _self_iterate(self, method: str, *args: Any, **kwargs: Any) -> Any:
        """Return one of the reader's own iterators, made to read through this proxy."""
        unbound_method = getattr(type(self.__wrapped__), method)
        return unbound_method(self, *args, **kwargs)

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
        result = self.__wrapped__.read_nowait(*args, **kwargs)
        self._self_copy(result)
        return result

    def set_exception(self, *args: Any, **kwargs: Any) -> None:
        """Close the exchange, since this is how a response tells its reader that it is closed."""
        self._self_exchange.close()
        self.__wrapped__.set_exception(*args, **kwargs)
