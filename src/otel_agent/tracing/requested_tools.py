"""The tools that a chat's model has asked for, and which of them were seen to run."""

import functools
import itertools
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from otel_agent.base import native
from otel_agent.base.indexed import Indexed
from otel_agent.protocols import lenient_json
from otel_agent.protocols.types import ToolRequest, ToolResult

MAX_UNANSWERED = 100_000
_MAX_UNANSWERED_CHARACTERS = 128 << 20
_MAX_COMPARED = 1000

_ANY = "any"


class Requested:
    """A request for a tool that has had no result yet."""

    def __init__(self, request: ToolRequest, at_ns: int) -> None:
        self.request = request
        self.at_ns = at_ns
        self.measured = False
        self.is_answered = False

    @functools.cached_property
    def arguments(self) -> Any:
        return lenient_json.decode(self.request.arguments)

    def fits(self, arguments: Any) -> bool:
        """Whether a function got these arguments. It may take more, such as defaults or a context."""
        if type(self.arguments) is not dict or type(arguments) is not dict:
            return False
        return all(arguments.get(name) == value for name, value in self.arguments.items())


class RequestedTools:
    """Matches one chat's tool requests with the functions that run, and with the results that are sent back."""

    def __init__(self, on_lost: Callable[[], None]) -> None:
        """`on_lost` is called for each result whose request there was no room to keep."""
        self.running = 0
        self._on_lost = on_lost
        self._unanswered = Indexed[Requested]()
        self._of_latest_response: list[Requested] = []
        self._dropped = 0
        self._unasked: deque[tuple[str, Any]] | None = None  # measured, but under no request's name
        self._lock = native.RLock()

    @property
    def characters(self) -> int:
        return self._unanswered.size

    def add(self, requests: list[ToolRequest], at_ns: int) -> None:
        with self._lock:
            self._of_latest_response = [Requested(request, at_ns) for request in requests]
            # The newest is found first, and that should be the first request of the latest response.
            for requested in reversed(self._of_latest_response):
                request = requested.request
                keys = [_ANY, ("id", request.id or None), *_keys_until_measured(request)]
                self._unanswered.add(requested, keys, len(request.arguments))
            self._dropped += self._unanswered.trim(MAX_UNANSWERED, _MAX_UNANSWERED_CHARACTERS)

    def find(self, name: str, arguments: Any, call_id: str | None) -> Requested | None:
        """Return the request that a run of this tool answers."""
        if call_id:
            for requested in self._under(("unmeasured id", call_id)):
                return requested
        first = None
        for requested in self._under(("unmeasured name", name)):
            if requested.fits(arguments):
                return requested
            first = first or requested
        if first:
            return first
        # The tools of several MCP servers go to the model with the server's name in front.
        for requested in self._under(_ANY):
            is_prefixed = requested.request.name.endswith(f"_{name}")
            if is_prefixed and not requested.measured and requested.fits(arguments):
                return requested
        return None

    def started(self, name: str, arguments: Any, call_id: str | None) -> Requested | None:
        with self._lock:
            self.running += 1
            return self._claim(name, arguments, call_id)

    def refused(self, name: str, arguments: Any, call_id: str | None) -> None:
        """Note that a tool never ran, whatever the program tells the model."""
        with self._lock:
            self._claim(name, arguments, call_id)

    def ended(self, name: str, requested: Requested | None, result: Any) -> None:
        with self._lock:
            self.running -= 1
            if requested is not None:
                return
            if self._unasked is None:
                self._unasked = deque(maxlen=MAX_UNANSWERED)
            # A result may be large, and is needed only to match the run with a request.
            self._unasked.append((name, result if self._unanswered else None))

    def answer(self, results: list[ToolResult]) -> list[tuple[Requested, ToolResult]]:
        """Take the requests that these results answer, and return those that nothing measured."""
        unmeasured = []
        has_answered = False
        with self._lock:
            for result in results:
                requested = self._request_for(result)
                if requested is None:
                    self._note_unknown_result()
                    continue
                self._unanswered.remove(requested)
                requested.is_answered = has_answered = True
                if not requested.measured and not self._ran_unasked(requested, result):
                    unmeasured.append((requested, result))
            if has_answered:
                self._unasked = None
        return unmeasured

    def take_unasked(self) -> list[str]:
        """Return the names of the tools that were measured since the last time, and that no tool request names."""
        unasked, self._unasked = self._unasked, None
        return [name for name, _ in unasked or ()]

    def missing_ids(self) -> set[str]:
        """Return the ids of the latest response's requests that have had no result."""
        return {
            one.request.id
            for one in self._of_latest_response
            if one.request.id and not one.is_answered
        }

    def _claim(self, name: str, arguments: Any, call_id: str | None) -> Requested | None:
        requested = self.find(name, arguments, call_id)
        if requested:
            requested.measured = True
            self._unanswered.remove_keys(requested, _keys_until_measured(requested.request))
        return requested

    def _under(self, key: Hashable) -> Iterator[Requested]:
        """Yield the requests under a key. The first is nearly always the right one, so the rest are fetched later."""
        yield from self._unanswered.newest(key, 1)
        yield from self._unanswered.newest(key, _MAX_COMPARED)[1:]

    def _request_for(self, result: ToolResult) -> Requested | None:
        for key in _keys_for(result):
            first = next(self._under(key), None)
            if first is None:
                continue
            if not result.name:
                return first
            named = (
                requested for requested in self._under(key) if requested.request.name == result.name
            )
            return next(named, first if result.id else None)
        return None

    def _note_unknown_result(self) -> None:
        if self._dropped:
            self._dropped -= 1
            self._on_lost()

    def _ran_unasked(self, requested: Requested, result: ToolResult) -> bool:
        """Whether a function with another name than the model's tool has run for it, as its result shows."""
        if not self._unasked:
            return False
        sent = [result.content]
        if type(result.content) is str:
            sent.append(lenient_json.decode(result.content))
        for place, (name, returned) in enumerate(itertools.islice(self._unasked, _MAX_COMPARED)):
            has_the_result = returned is not None and (returned in sent or str(returned) in sent)
            if name == requested.request.name or has_the_result:
                del self._unasked[place]
                return True
        return False


def _keys_until_measured(request: ToolRequest) -> list[Hashable]:
    return [("unmeasured id", request.id), ("unmeasured name", request.name)]


def _keys_for(result: ToolResult) -> Iterator[Hashable]:
    """Yield the keys under which a result's request may be filed, the most likely first."""
    if not result.id:
        yield _ANY
        return
    yield ("id", result.id)
    # Where the provider reuses its ids, the client may have put the response's id in front.
    rest = result.id
    while ":" in rest:
        rest = rest.partition(":")[2]
        yield ("id", rest)
    # Where the provider gave no ids, the client may have made some up.
    yield ("id", None)
