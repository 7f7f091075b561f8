"""Finding the recorded answer to a request."""

import hashlib
import os
import re
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
from msgspec import Struct

from otel_agent.base.guard import Refusal
from otel_agent.protocols import lenient_json
from otel_agent.protocols.types import Request

_MAX_COMPARED = 50
_SHOWN = 40  # characters, on each side of a difference
_NOTHING = object()
_REDACTED = re.compile(rb"\[REDACTED:([^\]]{1,200})\]")

Redact = Callable[[bytes], bytes]


class ReplayError(Refusal):
    """The recording cannot be read, or has no answer to this request. Nothing was sent."""


class RecordedAnswer(Struct, eq=False):
    """One recorded call."""

    number: int  # as `otel-agent calls` counts
    protocol: str
    model: str | None
    request: Callable[
        [], bytes
    ]  # put together on demand, as all of them would grow with the square of the run
    status: int
    body: bytes | None  # None: it was not stored whole
    streamed: bool
    cost_usd: float | None

    @property
    def headers(self) -> dict[str, str]:
        body = self.body or b""
        kind = (
            "text/event-stream"
            if self.streamed and body.lstrip()[:1] not in b"{["
            else "application/json"
        )
        kind = "application/vnd.amazon.eventstream" if body[:1] == b"\0" else kind
        return {"content-type": kind, "content-length": str(len(body)), "retry-after-ms": "1"}


class Replay:
    def __init__(
        self,
        name: str,
        load: Callable[[], list[RecordedAnswer]],
        *,
        by_order: bool,
        goes_live: bool = False,
    ) -> None:
        """With `goes_live`, the first request that has no answer is sent, and so are all after it."""
        self._name, self._load, self._by_order, self.goes_live = name, load, by_order, goes_live
        self.went_live: str | None = None  # why
        self._left: dict[RecordedAnswer, None] | None = None
        self._by_key: dict[bytes, deque[RecordedAnswer]] | None = None
        self._lock = threading.Lock()

    def prepare(self) -> dict[RecordedAnswer, None]:
        """Raises ReplayError."""
        if self._left is None:
            self._left = dict.fromkeys(self._load())
        return self._left

    def _answers_by_key(self, redact: Redact) -> dict[bytes, deque[RecordedAnswer]]:
        if self._by_key is None:
            by_key: dict[bytes, deque[RecordedAnswer]] = {}
            for one in () if self._by_order else self.prepare():
                by_key.setdefault(_key(_recorded(one, redact)), deque()).append(one)
            self._by_key = by_key
        return self._by_key

    def answer(self, request: Request, redact: Redact) -> RecordedAnswer | None:
        """Each is given once. None says to send the request. Raises ReplayError."""
        try:
            return None if self.went_live else self._find(request, redact)
        except ReplayError as error:
            if not self.goes_live:
                raise
            self.went_live = str(error)
            return None

    def _find(self, request: Request, redact: Redact) -> RecordedAnswer:
        sent = _fields(request.protocol.name, request.model, redact(request.body))
        with self._lock:
            left = self.prepare()
            same = self._answers_by_key(redact).get(_key(sent))
            found = same.popleft() if same else next(iter(left), None) if self._by_order else None
            if found is None and same is not None:
                raise ReplayError(f"this request comes more often than it did in {self._name}")
            if found is None:
                raise ReplayError(self._mismatch(sent, list(left)[:_MAX_COMPARED], redact))
            del left[found]
        if found.protocol != request.protocol.name or (
            found.status < 300 and found.streamed != request.stream
        ):
            form = f"{'a streamed' if found.streamed else 'a whole'} {found.protocol} response"
            raise ReplayError(
                f"call {found.number} of {self._name} has {form}, which does not fit this request"
            )
        if (
            found.body is not None
            and found.status < 400
            and (rule := redaction_rule_in(found.body))
        ):
            raise ReplayError(
                f"the reply to call {found.number} of {self._name} held a secret, which was redacted ({rule}), "
                "so the recording does not have the model's words"
            )
        if found.body is None:
            raise ReplayError(
                f"the response to call {found.number} of {self._name} was not stored whole"
            )
        return found

    def _mismatch(
        self, sent: lenient_json.Object, candidates: list[RecordedAnswer], redact: Redact
    ) -> str:
        if not candidates:
            return f"{self._name} has no more calls to answer this request with"
        whole = _canonical(sent)
        recorded = {one: _recorded(one, redact) for one in candidates}
        nearest = max(
            recorded, key=lambda one: len(os.path.commonprefix([whole, _canonical(recorded[one])]))
        )
        place, before, now = next(
            _differences("", recorded[nearest], sent), ("a number's form", "", "")
        )
        start = len(os.path.commonprefix([before, now])) if type(before) is type(now) is str else 0
        change = f"it was {_shown(before, start)}, and now is {_shown(now, start)}"
        return (
            f"this request differs from call {nearest.number} of {self._name} at {place}: {change}"
        )


def redaction_rule_in(stored: bytes) -> str | None:
    """Return the name of a rule that has taken a secret out of this stored text, if any has."""
    found = _REDACTED.search(stored)
    return found[1].decode(errors="replace") if found else None


def _recorded(answer: RecordedAnswer, redact: Redact) -> lenient_json.Object:
    """Return a recorded request, redacted again. Today's rules may find more than those that it was stored with."""
    return _fields(answer.protocol, answer.model, redact(answer.request()))


def _fields(protocol: str, model: str | None, body: bytes) -> lenient_json.Object:
    """Some protocols have the model in the path. Whether a stream asks for its usage may be our own doing."""
    fields = {"(protocol)": protocol, "model": model} | lenient_json.obj(lenient_json.decode(body))
    fields.pop("stream_options", None)
    return fields


def _canonical(fields: lenient_json.Object) -> bytes:
    return msgspec.json.encode(fields, order="deterministic")


def _key(fields: lenient_json.Object) -> bytes:
    return hashlib.sha256(_canonical(fields)).digest()


def _differences(place: str, before: Any, now: Any) -> Iterator[tuple[str, Any, Any]]:
    if type(before) is type(now) is dict:
        for name in before | now:
            yield from _differences(
                f"{place}.{name}".lstrip("."), before.get(name, _NOTHING), now.get(name, _NOTHING)
            )
    elif type(before) is type(now) is list:
        for index in range(max(len(before), len(now))):
            pair = (items[index] if index < len(items) else _NOTHING for items in (before, now))
            yield from _differences(f"{place}[{index}]", *pair)
    elif type(before) is not type(now) or before != now:
        yield place, before, now


def _shown(value: Any, at: int) -> str:
    if value is _NOTHING:
        return "missing"
    text, start = value if type(value) is str else lenient_json.encode(value), max(0, at - _SHOWN)
    part = (
        "..." * bool(start)
        + text[start : start + 2 * _SHOWN]
        + "..." * (len(text) > start + 2 * _SHOWN)
    )
    return lenient_json.encode(part) if type(value) is str else part
