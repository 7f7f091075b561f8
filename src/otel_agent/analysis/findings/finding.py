"""One finding, and what the checks share."""

import bisect
import functools
from collections import Counter
from collections.abc import Iterable, Sequence

from msgspec import Struct

from otel_agent.analysis.session import figures
from otel_agent.analysis.session.tree import ChatNode, Session
from otel_agent.analysis.words import times
from otel_agent.store.read.records import CallRecord, Record, ToolRecord

MAX_EXAMPLES = 3


class Finding(Struct, dict=True):
    """Holds one thing that went wrong.

    The fields are its JSON. The cached properties are attributes that stay out of the JSON, and
    `about` fills them in.
    """

    kind: str
    trace_id: str | None  # of its first span
    message: str  # its place and its description
    span_ids: list[str]
    requests: list[int]
    evidence: list[str]
    command: str  # what to run next
    cost_usd: float | None = None  # at stake
    estimated: bool = False  # that cost is a part of some calls' cost, shared out by size
    ms: int | None = None
    share: float = 0.0  # of the session's money or time, whichever is more
    minor: bool = False  # true, but acting on it would change little

    @functools.cached_property
    def place(self) -> str:
        """Where it happened, such as "request 3"."""
        return ""

    @functools.cached_property
    def description(self) -> str:
        """What happened, and what is at stake. Change it with `describe`."""
        return ""

    @functools.cached_property
    def records(self) -> list[Record]:
        """The steps that it is about."""
        return []

    @functools.cached_property
    def causes(self) -> list[str]:
        """What ties each record to findings in other sessions.

        A cause is a title, and may have a fingerprint on a second line.
        """
        return []

    def describe(self, description: str) -> None:
        """Set the description, and with it the message."""
        self.description = description
        self.message = f"{self.place}: {description}"


def about(
    session: Session,
    records: Sequence[Record],
    description: str,
    *,
    evidence: Iterable[str],
    command: str,
    cause: str | Sequence[str],
) -> Finding:
    """Make a finding about some records. `diagnose` gives it its kind.

    `command` is a command's name and options. `cause` is one for all the records or one for each,
    and must quote no message.
    """
    requests = request_numbers(session, records)
    name, _, options = command.partition(" ")
    finding = Finding(
        kind="",
        trace_id=records[0].trace_id,
        message="",
        span_ids=[record.span_id for record in records if record.span_id],
        requests=requests,
        evidence=list(evidence),
        command=f"otel-agent {name} {session.handle} {options}".strip(),
    )
    finding.place = _place(requests)
    finding.describe(description)
    finding.records = list(records)
    if isinstance(cause, str):
        finding.causes = [cause] * len(records)
    else:
        finding.causes = list(cause)
    return finding


def _place(requests: list[int]) -> str:
    match requests:
        case []:
            return "outside any chat"
        case [only]:
            return f"request {only}"
        case [first, second]:
            return f"requests {first} and {second}"
        case _:
            return f"{len(requests):,} requests from {requests[0]} on"


def request_numbers(session: Session, records: Iterable[Record]) -> list[int]:
    """Return the numbers of the requests that these steps belong to, in order."""
    chats = [session.chat_of[record] for record in records if record in session.chat_of]
    return sorted({chat.request for chat in chats})


def calls_until(chat: ChatNode, step: Record) -> int:
    """Count the calls of a chat that had started when a step did."""
    return bisect.bisect(chat.calls, step.start_us, key=lambda call: call.start_us)


def commonest(errors: Counter[str]) -> list[str]:
    """Return a line of evidence for each of the most common errors."""
    return [f"{times(count)}: {error}" for error, count in errors.most_common(MAX_EXAMPLES)]


def agent_of(session: Session, record: Record) -> str:
    """Return the name of the agent that took a step."""
    chat = session.chat_of.get(record)
    if chat and chat.record.helper_name:
        return chat.record.helper_name
    return "an unnamed agent"


def command_to_show(session: Session, result: Record, *, sent_by: CallRecord | None) -> str:
    """Return the command that shows a result as a call sent it."""
    if sent_by is None or sent_by not in session.histories.of:
        return "events"
    command = f"context --call {session.call_numbers[sent_by]}"
    has_tool_call_id = isinstance(result, ToolRecord) and result.tool_call_id
    if has_tool_call_id or sent_by.tools_id:  # otherwise the result was sent as plain text
        command += " --filter tool"
    return command


def cost_of(calls: Iterable[CallRecord]) -> float | None:
    """Return the money at stake in some calls, or None if none of them has a cost."""
    return figures.known_sum(call.estimated_cost_usd for call in calls)


def time_of(session: Session, records: Iterable[Record]) -> int:
    """Return the milliseconds that some steps took. Overlapping time counts once."""
    intervals = [figures.interval(session, record) for record in records]
    return figures.milliseconds(figures.covered(intervals))
