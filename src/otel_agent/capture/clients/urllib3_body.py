"""Copy the body of a urllib3 response to its exchange, as the program reads it."""

from collections.abc import Iterator
from typing import Any

import wrapt

from otel_agent.base.guard import guard
from otel_agent.base.patching import Arguments
from otel_agent.capture.exchange import Exchange


class Tee(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """Stands in for a urllib3 response.

    wrapt keeps a name that starts with `_self_` on the proxy, and passes others on to the response.
    """

    def __init__(self, response: Any, exchange: Exchange) -> None:
        super().__init__(response)
        self._self_exchange = exchange
        self._self_has_read = False

    def stream(self, *args: Any, **kwargs: Any) -> Iterator[bytes]:
        self._self_note_encoding(Arguments(args, kwargs).get(1, "decode_content"))
        yield from self._self_exchange.tee(self.__wrapped__.stream(*args, **kwargs))

    def read(self, *args: Any, **kwargs: Any) -> Any:
        arguments = Arguments(args, kwargs)
        self._self_note_encoding(arguments.get(1, "decode_content"))
        self._self_exchange.note_reading()
        try:
            data = self.__wrapped__.read(*args, **kwargs)
        except BaseException as error:
            self._self_exchange.fail(error)
            raise
        self._self_exchange.chunk(data)
        if _is_end_of_body(data, size_asked_for=arguments.get(0, "amt")):
            self._self_exchange.end()
        return data

    def __iter__(self) -> Any:
        return type(self.__wrapped__).__iter__(self)  # which reads through our `stream`

    def close(self, *args: Any, **kwargs: Any) -> Any:
        self._self_exchange.close()
        return self.__wrapped__.close(*args, **kwargs)

    def _self_note_encoding(self, decode_content: bool | None) -> None:
        """Tell the exchange if the bytes stay compressed, which only the first read shows."""
        if self._self_has_read:
            return
        self._self_has_read = True
        with guard:
            response = self.__wrapped__
            if decode_content is None:
                decode_content = response.decode_content
            if not decode_content:
                encoding = response.headers.get("content-encoding", "")
                self._self_exchange.respond(response.status, encoding)


def _is_end_of_body(data: bytes, *, size_asked_for: int | None) -> bool:
    if size_asked_for is None:  # which reads all the rest
        return True
    return size_asked_for != 0 and not data
