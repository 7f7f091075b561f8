"""Finds the recorded answer to a request."""

import itertools
import os
import re
import threading
from collections import deque
from collections.abc import Callable

from msgspec import Struct

from otel_agent.base.guard import Refusal
from otel_agent.base.redaction.matches import MARKER_OPENING
from otel_agent.protocols.lenient_json import Object
from otel_agent.protocols.types import Request
from otel_agent.rules import json_differences
from otel_agent.rules.compared_requests import (
    canonical_json,
    compared_fields,
    exact_key,
    key_without_ids,
)

_MAX_COMPARED = 50  # recorded requests, to find the one that is nearest to a mismatch
# The marker of any rule. It is wider than `matches.MARKER`, because the name of a user's rule may
# hold any character, as in `[REDACTED:employee id]`.
_MARKER_OF_ANY_RULE = re.compile(re.escape(MARKER_OPENING.encode()) + rb"(?P<rule>[^\]]{1,200})\]")

Redact = Callable[[bytes], bytes]


class ReplayError(Refusal):
    """The recording cannot be read, or has no answer to this call. Nothing was sent."""


class Failure(Struct):
    """How a recorded call broke off, before its response or in the middle of it."""

    error_name: str  # of the exception's class; empty if the program cancelled the call
    seconds: float  # that the call had taken by then

    @property
    def is_timeout(self) -> bool:
        return not self.error_name or "Timeout" in self.error_name

    @property
    def message(self) -> str:
        return f"the recorded call failed here ({self.error_name or 'cancelled'})"


class RecordedAnswer(Struct, eq=False):
    """Holds one recorded call."""

    number: int  # as `otel-agent calls` counts
    protocol: str
    model: str | None
    # It builds the request body on demand. All bodies together grow with the square of the run.
    request: Callable[[], bytes]
    status: int  # 0 if no response came
    body: bytes | None  # None if it was not stored whole
    streamed: bool
    cost_usd: float | None
    failure: Failure | None = None
    other_session: str | None = None  # if it is from another session of the same run

    @property
    def headers(self) -> dict[str, str]:
        """Return the HTTP headers to send with the body."""
        body = self.body or b""
        length = len(body)
        if self.failure:  # a client that gets too few bytes fails as it did then
            length += 1
        return {
            "content-type": _content_type(body, streamed=self.streamed),
            "content-length": str(length),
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


class ReplayMode(Struct, frozen=True):
    """How a recording is used. By default, it answers equal requests and refuses all others."""

    by_order: bool = False  # the answers are given in turn, whatever is asked
    resumes: bool = False  # the recording's session goes on live, from the first call that differs
    live_from: int | None = None  # the number of the first call to send
    new_session: str | None = None  # of all chats, so that none is added to the recording

    @property
    def goes_live(self) -> bool:
        """Whether the first request without an answer is sent, and so are all after it."""
        return self.resumes or self.live_from is not None


_KeyOf = Callable[[Object], bytes]
_Index = dict[bytes, deque[RecordedAnswer]]


class Replay:
    """Answers requests from a recording, and uses each recorded answer once."""

    def __init__(
        self, name: str, load: Callable[[], list[RecordedAnswer]], mode: ReplayMode
    ) -> None:
        """Set up a replay, without loading the recording yet."""
        self.mode = mode
        self.went_live: str | None = None  # the reason, once it has
        self._name = name
        self._load = load
        self._unused: dict[RecordedAnswer, None] | None = None  # an ordered set
        self._indexes: dict[_KeyOf, _Index] = {}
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
        if self.went_live or (self.mode.live_from and not self.prepare()):
            return None
        try:
            answer = self._take(request, redact)
            self._check_usable(answer, request)
        except ReplayError as error:
            if not self.mode.goes_live:
                raise
            self.went_live = str(error)
            return None
        return answer

    def _take(self, request: Request, redact: Redact) -> RecordedAnswer:
        """Find the answer to a request, and mark it as used."""
        sent = compared_fields(request.protocol.name, request.model, redact(request.body))
        with self._lock:
            answer = self._next_answer(sent, redact, has_a_body=bool(request.body))
            if answer is None:
                raise ReplayError(self._describe_mismatch(sent, redact))
            del self.prepare()[answer]
        return answer

    def _next_answer(
        self, sent: Object, redact: Redact, *, has_a_body: bool
    ) -> RecordedAnswer | None:
        """Return the next answer in order or to an equal request, or None if there is none."""
        unused = self.prepare()
        if self.mode.by_order:
            return next(iter(unused), None)
        if not has_a_body:
            raise ReplayError("this upload cannot be read, so it can be replayed only by order")
        was_recorded = False
        for key_of in (exact_key, key_without_ids):
            answers = self._index(key_of, redact).get(key_of(sent))
            was_recorded = was_recorded or answers is not None
            while answers:
                answer = answers.popleft()
                if answer in unused:  # the other index may have given it
                    return answer
        if was_recorded:
            raise ReplayError(f"this call comes more often than it did in {self._name}")
        return None

    def _index(self, key_of: _KeyOf, redact: Redact) -> _Index:
        """Return the answers by a key of their request, and index them on the first call."""
        if key_of not in self._indexes:
            index: _Index = {}
            for answer in self.prepare():
                key = key_of(_recorded_fields(answer, redact))
                index.setdefault(key, deque()).append(answer)
            self._indexes[key_of] = index
        return self._indexes[key_of]

    def _check_usable(self, answer: RecordedAnswer, request: Request) -> None:
        """Raise ReplayError unless the answer fits the request and was stored as it came."""
        call = self._name_of(answer)
        # An error is never streamed, so it fits either kind of request.
        differs_in_streaming = 200 <= answer.status < 300 and answer.streamed != request.stream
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
        sent_json = canonical_json(sent)

        def shared_bytes(answer: RecordedAnswer) -> int:
            return len(os.path.commonprefix([sent_json, canonical_json(recorded[answer])]))

        nearest = max(recorded, key=shared_bytes)
        difference = json_differences.describe_first(before=recorded[nearest], now=sent)
        return f"this call differs from {self._name_of(nearest)} at {difference}"

    def _name_of(self, answer: RecordedAnswer) -> str:
        if answer.other_session:
            return f"call {answer.number} of session {answer.other_session}"
        return f"call {answer.number} of {self._name}"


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
    return compared_fields(answer.protocol, answer.model, redact(answer.request()))
