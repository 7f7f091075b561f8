"""Following the body of a urllib3 response."""

from collections.abc import Iterator
from typing import Any

import wrapt

from otel_agent.base.guard import guard
from otel_agent.base.patching import Arguments
from otel_agent.capture.exchange import Exchange


class Tee(wrapt.ObjectProxy):  # type: ignore[type-arg]
    def __init__(self, raw: Any, started: Exchange) -> None:
        super().__init__(raw)
        self._self_exchange = started
        self._self_begun = False

    def stream(self, *args: Any, **kwargs: Any) -> Iterator[bytes]:
        self._self_begin(Arguments(args, kwargs).get(1, "decode_content"))
        yield from self._self_exchange.tee(self.__wrapped__.stream(*args, **kwargs))

    def read(self, *args: Any, **kwargs: Any) -> Any:
        given = Arguments(args, kwargs)
        self._self_begin(given.get(1, "decode_content"))
        self._self_exchange.await_chunk()
        try:
            data = self.__wrapped__.read(*args, **kwargs)
        except BaseException as error:
            self._self_exchange.fail(error)
            raise
        self._self_exchange.chunk(data)
        if (size := given.get(0, "amt")) is None or (size and not data):
            self._self_exchange.end()
        return data

    def __iter__(self) -> Any:
        return type(self.__wrapped__).__iter__(self)  # which reads through our `stream`

    def close(self, *args: Any, **kwargs: Any) -> Any:
        self._self_exchange.close()
        return self.__wrapped__.close(*args, **kwargs)

    def _self_begin(self, decode_content: bool | None) -> None:
        """Only the first read tells whether we get the bytes compressed."""
        with guard:
            raw, begun, self._self_begun = self.__wrapped__, self._self_begun, True
            if not begun and not (raw.decode_content if decode_content is None else decode_content):
                self._self_exchange.respond(raw.status, raw.headers.get("content-encoding", ""))
