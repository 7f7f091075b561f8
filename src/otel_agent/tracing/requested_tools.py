"""The tools that a chat's model has asked for, and which of them were seen to run."""

from collections import deque
from typing import Any

from msgspec import Struct

from otel_agent.base import native
from otel_agent.protocols import lenient_json
from otel_agent.protocols.types import ToolRequest, ToolResult

_MOST_REMEMBERED = 1000


class Requested(Struct, eq=False):
    request: ToolRequest
    at_ns: int
    measured: bool = False

    def fits(self, arguments: Any) -> bool:
        """The function may take more than the model gave it, such as defaults or a context."""
        asked = lenient_json.decode(self.request.arguments)
        return type(asked) is dict and type(arguments) is dict and all(arguments.get(k) == v for k, v in asked.items())


class RequestedTools:
    __slots__ = ("_latest_ns", "_lock", "_requested", "_unasked", "running")

    def __init__(self) -> None:
        self.running = self._latest_ns = 0
        self._requested: list[Requested] = []
        self._unasked: deque[tuple[str, Any]] | None = None  # measured, but under no request's name
        self._lock = native.RLock()

    def add(self, requests: list[ToolRequest], at_ns: int) -> None:
        with self._lock:
            self._requested += [Requested(request, at_ns) for request in requests]
            self._latest_ns = at_ns
            del self._requested[:-_MOST_REMEMBERED]

    def find(self, name: str, arguments: Any, call_id: str | None) -> Requested | None:
        """The request that a run of this tool answers."""
        if call_id and (named := [r for r in self._requested if not r.measured and r.request.id == call_id]):
            return named[-1]
        named = [r for r in self._requested if not r.measured and r.request.name == name]
        # The tools of several MCP servers go to the model with the server's name in front.
        prefixed = (r for r in self._requested if not r.measured and r.request.name.endswith(f"_{name}"))
        named = named or [r for r in prefixed if r.fits(arguments)]
        # An older response's request that is still here was never answered.
        named.sort(key=lambda requested: -requested.at_ns)
        return next((r for r in named if len(named) > 1 and r.fits(arguments)), named[0] if named else None)

    def started(self, name: str, arguments: Any, call_id: str | None) -> Requested | None:
        with self._lock:
            self.running += 1
            if requested := self.find(name, arguments, call_id):
                requested.measured = True
            return requested

    def refused(self, name: str, arguments: Any, call_id: str | None) -> None:
        """It never ran, whatever the program tells the model."""
        with self._lock:
            if requested := self.find(name, arguments, call_id):
                requested.measured = True

    def ended(self, name: str, requested: Requested | None, result: Any) -> None:
        with self._lock:
            self.running -= 1
            if requested is None:
                self._unasked = self._unasked or deque(maxlen=64)
                self._unasked.append((name, result))

    def answer(self, results: list[ToolResult]) -> list[tuple[Requested, ToolResult]]:
        """Take the requests that these results answer, and return those that nothing measured."""
        with self._lock:
            answered = [(requested, result) for result in results if (requested := self._take(result))]
            unmeasured = [pair for pair in answered if not pair[0].measured and not self._ran_unasked(*pair)]
            if answered:
                self._unasked = None
            return unmeasured

    def take_unasked(self) -> list[str]:
        """The names of the tools that were measured since the last time, and that no tool request names."""
        unasked, self._unasked = self._unasked, None
        return [name for name, _ in unasked] if unasked else []

    def missing_ids(self) -> set[str]:
        """Of the latest response's requests, those that have had no result."""
        return {r.request.id for r in self._requested if r.request.id and r.at_ns == self._latest_ns}

    def _take(self, result: ToolResult) -> Requested | None:
        # Where the provider gave no ids, the client may have made some up.
        candidates = [r for r in self._requested if r.request.id == result.id] if result.id else []
        # Where it reuses them, the client may have put the response's id in front.
        candidates = candidates or [r for r in self._requested if (result.id or "").endswith(f":{r.request.id}")]
        candidates = candidates or [r for r in self._requested if not (r.request.id and result.id)]
        named = [r for r in candidates if r.request.name == result.name]
        candidates = named or (candidates if not result.name or result.id else [])
        if not candidates:
            return None
        requested = max(candidates, key=lambda r: r.at_ns)
        self._requested.remove(requested)
        return requested

    def _ran_unasked(self, requested: Requested, result: ToolResult) -> bool:
        """A function with another name than the model's tool shows by its result."""
        sent = (result.content, lenient_json.decode(result.content) if type(result.content) is str else result.content)
        for entry in self._unasked or ():
            if entry[0] == requested.request.name or (
                entry[1] is not None and (entry[1] in sent or str(entry[1]) in sent)
            ):
                assert self._unasked is not None
                self._unasked.remove(entry)
                return True
        return False
