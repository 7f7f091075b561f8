"""Finds the recorded answer to a request."""

import hashlib
import itertools
import os
import re
import threading
from collections import deque
from collections.abc import Callable

import msgspec
from msgspec import Struct

from otel_agent.base.guard import Refusal
from otel_agent.base.redaction.matches import MARKER_OPENING
from otel_agent.protocols import lenient_json
from otel_agent.protocols.lenient_json import Object
from otel_agent.protocols.types import Request
from otel_agent.rules import json_differences

_MAX_COMPARED = 50  # recorded requests, to find the one that is nearest to a mismatch
# The marker of any rule. It is wider than `matches.MARKER`, because the name of a user's rule may
# hold any character, as in `[REDACTED:employee id]`.
_MARKER_OF_ANY_RULE = re.compile(re.escape(MARKER_OPENING.encode()) + rb"(?P<rule>[^\]]{1,200})\]")

Redact = Callable[[bytes], bytes]


class ReplayError(Refusal):
    """The recording cannot be read, or has no answer to this call. Nothing was sent."""


class RecordedAnswer(Struct, eq=False):
    """Holds one recorded call."""

    number: int  # as `otel-agent calls` counts
    protocol: str
    model: str | None
    # It builds the request body on demand. All bodies together grow with the square of the run.
    request: Callable[[], bytes]
    status: int
    body: bytes | None  # None if it was not stored whole
    streamed: bool
    cost_usd: float | None

    @property
    def headers(self) -> dict[str, str]:
        """Return the HTTP headers to send with the body."""
        body = self.body or b""
        return {
            "content-type": _content_type(body, streamed=self.streamed),
            "content-length": str(len(body)),
            "retry-after-ms": "1",  # so that an SDK retries a recorded error at once
        }


def _content_type(body: bytes, *, streamed: bool) -> str:
    """Return the content type of a response, judged by its first byte."""
    if streamed and body.startswith(b"\0"):
        return "application/vnd.amazon.eventstream"
    if body.lstrip()[:1] in (b"{", b"[", b""):
        return "application/json"
    if streamed:
        return "text/event-stream"
    return "application/octet-stream"  # audio, or a transcript as plain text


class Replay:
    """Answers requests from a recording, and uses each recorded answer once."""

    def __init__(
        self,
        name: str,
        load: Callable[[], list[RecordedAnswer]],
        *,
        by_order: bool,
        goes_live: bool = False,
    ) -> None:
        """Set up a replay, without loading the recording yet.

        With `by_order`, the answers are given in turn, whatever is asked. With `goes_live`, the
        first request that has no answer is sent to the provider, and so are all after it.
        """
        self.goes_live = goes_live
        self.went_live: str | None = None  # the reason, once it has
        self._name = name
        self._load = load
        self._by_order = by_order
        self._unused: dict[RecordedAnswer, None] | None = None  # an ordered set
        self._by_key: dict[bytes, deque[RecordedAnswer]] | None = None
        self._lock = threading.Lock()

    def prepare(self) -> dict[RecordedAnswer, None]:
        """Load the recording if need be, and return its unused answers. Raises ReplayError."""
        if self._unused is None:
            self._unused = dict.fromkeys(self._load())
        return self._unused

    def answer(self, request: Request, redact: Redact) -> RecordedAnswer | None:
        """Return the answer to a request, or None if the request is to be sent to the provider.

        Raises ReplayError if there is no answer and the replay may not go live.
        """
        if self.went_live:
            return None
        try:
            answer = self._take(request, redact)
            self._check_usable(answer, request)
        except ReplayError as error:
            if not self.goes_live:
                raise
            self.went_live = str(error)
            return None
        return answer

    def _take(self, request: Request, redact: Redact) -> RecordedAnswer:
        """Find the answer to a request, and mark it as used."""
        sent = _compared_fields(request.protocol.name, request.model, redact(request.body))
        with self._lock:
            answer = self._next_answer(sent, redact)
            if answer is None:
                raise ReplayError(self._describe_mismatch(sent, redact))
            del self.prepare()[answer]
        return answer

    def _next_answer(self, sent: Object, redact: Redact) -> RecordedAnswer | None:
        """Return the next answer in order or to an equal request, or None if there is none."""
        if self._by_order:
            return next(iter(self.prepare()), None)
        answers = self._answers_by_key(redact).get(_key(sent))
        if answers is None:
            return None
        if not answers:
            raise ReplayError(f"this call comes more often than it did in {self._name}")
        return answers.popleft()

    def _answers_by_key(self, redact: Redact) -> dict[bytes, deque[RecordedAnswer]]:
        """Return the answers by the key of their request, and index them on the first call."""
        if self._by_key is None:
            by_key: dict[bytes, deque[RecordedAnswer]] = {}
            for answer in self.prepare():
                key = _key(_recorded_fields(answer, redact))
                by_key.setdefault(key, deque()).append(answer)
            self._by_key = by_key
        return self._by_key

    def _check_usable(self, answer: RecordedAnswer, request: Request) -> None:
        """Raise ReplayError unless the answer fits the request and was stored as it came."""
        call = f"call {answer.number} of {self._name}"
        # An error is never streamed, so it fits either kind of request.
        differs_in_streaming = answer.status < 300 and answer.streamed != request.stream
        if answer.protocol != request.protocol.name or differs_in_streaming:
            form = "a streamed" if answer.streamed else "a whole"
            raise ReplayError(
                f"{call} has {form} {answer.protocol} response, which does not fit this call"
            )
        if answer.body is None:
            raise ReplayError(f"the response to {call} was not stored whole")
        if answer.status >= 400:
            return
        rule = redaction_rule_in(answer.body)
        if rule:
            raise ReplayError(
                f"the reply to {call} held a secret, which was redacted ({rule}), "
                "so the recording does not have the model's words"
            )

    def _describe_mismatch(self, sent: Object, redact: Redact) -> str:
        """Say how a request differs from the unused recorded one that starts most like it."""
        candidates = itertools.islice(self.prepare(), _MAX_COMPARED)
        recorded = {answer: _recorded_fields(answer, redact) for answer in candidates}
        if not recorded:
            return f"{self._name} has no more calls"
        sent_json = _canonical_json(sent)

        def shared_bytes(answer: RecordedAnswer) -> int:
            return len(os.path.commonprefix([sent_json, _canonical_json(recorded[answer])]))

        nearest = max(recorded, key=shared_bytes)
        difference = json_differences.describe_first(before=recorded[nearest], now=sent)
        return f"this call differs from call {nearest.number} of {self._name} at {difference}"


def redaction_rule_in(stored: bytes) -> str | None:
    """Return the name of a rule that has taken a secret out of this stored text, if any has."""
    marker = _MARKER_OF_ANY_RULE.search(stored)
    if marker is None:
        return None
    return marker["rule"].decode(errors="replace")


def _recorded_fields(answer: RecordedAnswer, redact: Redact) -> Object:
    """Return the fields of a recorded request, redacted again.

    Today's rules may find more secrets than those that it was stored with.
    """
    return _compared_fields(answer.protocol, answer.model, redact(answer.request()))


def _compared_fields(protocol: str, model: str | None, body: bytes) -> Object:
    """Return the fields by which requests are compared."""
    fields: Object = {"(protocol)": protocol, "model": model}  # the model may be only in the path
    fields |= lenient_json.obj(lenient_json.decode(body))
    fields.pop("stream_options", None)  # we may have added it ourselves, to get a stream's usage
    return fields


def _canonical_json(fields: Object) -> bytes:
    return msgspec.json.encode(fields, order="deterministic")


def _key(fields: Object) -> bytes:
    return hashlib.sha256(_canonical_json(fields)).digest()
