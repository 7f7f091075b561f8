"""The tools that a chat's model has asked for, and which of them were seen to run.

A tool call is "measured" if a decorator or a hook saw its function run. Any other is inferred
from the result that the program sends back to the model.
"""

import functools
import itertools
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

from otel_agent.base import native
from otel_agent.base.indexed import Indexed
from otel_agent.protocols import lenient_json
from otel_agent.protocols.types import ToolRequest, ToolResult
from otel_agent.tracing.dropped_tools import DroppedTools

MAX_UNANSWERED = 100_000
_MAX_UNANSWERED_CHARACTERS = 128 << 20
_MAX_COMPARED = 1000

_ANY = "any"  # the key that every request has


class RequestedTool:
    """A model's request for a tool, from its reply until its result."""

    def __init__(self, request: ToolRequest, at_ns: int) -> None:
        self.request = request
        self.at_ns = at_ns
        self.is_measured = False
        self.is_answered = False

    @functools.cached_property
    def arguments(self) -> Any:
        return lenient_json.decode(self.request.arguments)

    def fits(self, arguments: Any) -> bool:
        """Whether a function got these arguments. It may take more, such as a context."""
        if type(self.arguments) is not dict or type(arguments) is not dict:
            return False
        return all(arguments.get(name) == value for name, value in self.arguments.items())


class AnsweredTool(NamedTuple):
    """A model's request for a tool, with the result that the program sent back."""

    requested: RequestedTool
    result: ToolResult


class _UnrequestedRun(NamedTuple):
    """A tool that was measured, under a name that no tool request has."""

    name: str
    result: Any


class RequestedTools:
    """Matches one chat's tool requests with the functions that run, and with their results."""

    def __init__(self, note_loss: Callable[[str], None]) -> None:
        self.running = 0  # how many measured tools are running now
        self._unanswered = Indexed[RequestedTool]()
        self._of_latest_response: list[RequestedTool] = []
        self._dropped = DroppedTools(note_loss)
        self._unrequested: deque[_UnrequestedRun] | None = None
        self._lock = native.RLock()

    @property
    def characters(self) -> int:
        """The length of the arguments that are held."""
        return self._unanswered.size

    def add(self, requests: list[ToolRequest], at_ns: int) -> None:
        """Note the tools that a response asks for."""
        with self._lock:
            self._of_latest_response = [RequestedTool(request, at_ns) for request in requests]
            # The newest is found first, and that should be the response's first request.
            for requested in reversed(self._of_latest_response):
                request = requested.request
                keys = [_ANY, ("id", request.id or None), *_keys_until_measured(request)]
                self._unanswered.add(requested, keys, len(request.arguments))
            self._dropped.add(self._unanswered.trim(MAX_UNANSWERED, _MAX_UNANSWERED_CHARACTERS))

    def find(self, name: str, arguments: Any, call_id: str | None) -> RequestedTool | None:
        """Return the unmeasured request that a run of this tool answers."""
        if call_id:
            with_id = self._newest_under(("unmeasured id", call_id))
            if with_id:
                return with_id
        return self._find_by_name(name, arguments) or self._find_with_prefix(name, arguments)

    def _find_by_name(self, name: str, arguments: Any) -> RequestedTool | None:
        """Return a request for this tool, if possible one with these arguments."""
        key = ("unmeasured name", name)
        for requested in self._all_under(key):
            if requested.fits(arguments):
                return requested
        return self._newest_under(key)

    def _find_with_prefix(self, name: str, arguments: Any) -> RequestedTool | None:
        """Return a request for `<prefix>_<name>` with these arguments.

        The tools of several MCP servers go to the model with the server's name in front.
        """
        for requested in self._all_under(_ANY):
            is_prefixed = requested.request.name.endswith(f"_{name}")
            if is_prefixed and not requested.is_measured and requested.fits(arguments):
                return requested
        return None

    def note_started(self, name: str, arguments: Any, call_id: str | None) -> RequestedTool | None:
        """Note that a measured tool starts, and return the request that it answers."""
        with self._lock:
            self.running += 1
            return self._mark_measured(name, arguments, call_id)

    def note_refused(self, name: str, arguments: Any, call_id: str | None) -> None:
        """Note that a tool never ran, whatever the program tells the model."""
        with self._lock:
            self._mark_measured(name, arguments, call_id)

    def note_ended(self, name: str, requested: RequestedTool | None, result: Any) -> None:
        """Note that a measured tool has ended. `requested` is what `note_started` returned."""
        with self._lock:
            self.running -= 1
            if requested is not None:
                return
            if self._unrequested is None:
                self._unrequested = deque(maxlen=MAX_UNANSWERED)
            if not self._unanswered:
                result = None  # it may be large, and there is no request to match it with
            self._unrequested.append(_UnrequestedRun(name, result))

    def answer(self, results: list[ToolResult]) -> list[AnsweredTool]:
        """Remove the requests that these results answer. Return those that nothing measured."""
        unmeasured = []
        has_answered = False
        with self._lock:
            for result in results:
                requested = self._request_for(result)
                if requested is None:
                    self._dropped.note_unmatched_result()
                    continue
                self._unanswered.remove(requested)
                requested.is_answered = True
                has_answered = True
                if not requested.is_measured and not self._take_run_for(requested, result):
                    unmeasured.append(AnsweredTool(requested, result))
            if has_answered:
                self._unrequested = None
        return unmeasured

    def take_unrequested(self) -> list[str]:
        """Return and forget the names of the measured tools that no tool request names."""
        runs = self._unrequested or ()
        self._unrequested = None
        return [run.name for run in runs]

    def missing_ids(self) -> set[str]:
        """Return the ids of the latest response's requests that have had no result."""
        return {
            requested.request.id
            for requested in self._of_latest_response
            if requested.request.id and not requested.is_answered
        }

    def _mark_measured(
        self, name: str, arguments: Any, call_id: str | None
    ) -> RequestedTool | None:
        """Find the request for this run of a tool, and keep other runs from finding it."""
        requested = self.find(name, arguments, call_id)
        if requested:
            requested.is_measured = True
            self._unanswered.remove_keys(requested, _keys_until_measured(requested.request))
        return requested

    def _newest_under(self, key: Hashable) -> RequestedTool | None:
        return next(self._all_under(key), None)

    def _all_under(self, key: Hashable) -> Iterator[RequestedTool]:
        """Yield the requests under a key, the newest first.

        That one is nearly always the right one, so the rest are fetched only when needed.
        """
        yield from self._unanswered.newest(key, 1)
        yield from self._unanswered.newest(key, _MAX_COMPARED)[1:]

    def _request_for(self, result: ToolResult) -> RequestedTool | None:
        """Return the request that a result answers, going by its id and then by its name."""
        for key in _keys_for(result):
            newest = self._newest_under(key)
            if newest is None:
                continue
            if not result.name:
                return newest
            for requested in self._all_under(key):
                if requested.request.name == result.name:
                    return requested
            if result.id:
                return newest
        return None

    def _take_run_for(self, requested: RequestedTool, result: ToolResult) -> bool:
        """Remove the unrequested run that produced this result. Return whether there was one.

        A function may have another name than the model's tool. Then its result gives it away.
        """
        if not self._unrequested:
            return False
        sent_forms = [result.content]
        if type(result.content) is str:
            sent_forms.append(lenient_json.decode(result.content))
        for index, run in enumerate(itertools.islice(self._unrequested, _MAX_COMPARED)):
            if run.name == requested.request.name or _was_sent(run.result, sent_forms):
                del self._unrequested[index]
                return True
        return False


def _was_sent(returned: Any, sent_forms: list[Any]) -> bool:
    """Whether what a function returned went to the model, as it is or as text."""
    if returned is None:
        return False
    return returned in sent_forms or str(returned) in sent_forms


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
