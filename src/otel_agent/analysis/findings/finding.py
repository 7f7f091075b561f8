"""One finding, and what the checks share."""

import functools
from collections.abc import Iterable, Sequence

from msgspec import Struct

from otel_agent.analysis.session import figures
from otel_agent.analysis.session.tree import Session
from otel_agent.store.read.records import CallRecord, Record, ToolRecord

MAX_EXAMPLES = 3


class Finding(Struct, dict=True):
    kind: str
    trace_id: str | None  # of its first span
    message: str
    span_ids: list[str]
    requests: list[int]
    evidence: list[str]
    command: str  # what to run next
    cost_usd: float | None = None  # at stake
    estimated: bool = False  # that cost is a part of some calls' cost, shared out by size
    ms: int | None = None
    share: float = 0.0  # of the session's money or time, whichever is more
    minor: bool = False  # true, but acting on it would change little

    @property
    def description(self) -> str:
        """Its message, without the numbers of the requests at its start."""
        return self.message.partition(": ")[2]

    @functools.cached_property
    def records(self) -> list[Record]:
        """What it is about. No field, since it is not for JSON."""
        return []

    @functools.cached_property
    def causes(self) -> list[str]:
        """For each record, what ties it to findings in other sessions: a title, and maybe a mark on a second line."""
        return []


def about(
    session: Session,
    records: Sequence[Record],
    what: str,
    evidence: Iterable[str],
    command: str,
    cause: str | Sequence[str],
) -> Finding:
    """`command` is a command's name and options. `cause` is for all the records or for each, and quotes no message."""
    requests = sorted({chat.request for record in records if (chat := session.chat_of.get(record))})
    wordings = {0: "outside any chat", 1: "request {}", 2: "requests {} and {}"}
    where = wordings.get(len(requests), "{1:,} requests from {0} on")
    where = (
        where.format(*requests) if len(requests) <= 2 else where.format(requests[0], len(requests))
    )
    name, _, options = command.partition(" ")
    command = f"otel-agent {name} {session.handle} {options}".strip()
    span_ids = [record.span_id for record in records if record.span_id]
    finding = Finding(
        "", records[0].trace_id, f"{where}: {what}", span_ids, requests, list(evidence), command
    )
    finding.records.extend(records)
    finding.causes.extend([cause] * len(records) if isinstance(cause, str) else cause)
    return finding


def agent_of(session: Session, record: Record) -> str:
    chat = session.chat_of.get(record)
    return (chat.record.helper_name if chat else None) or "an unnamed agent"


def see_tools(session: Session, call: CallRecord | None, result: Record) -> str:
    """The command that shows a result as this call sent it."""
    if call is None or call not in session.histories.of:
        return "events"
    is_text = not (isinstance(result, ToolRecord) and result.tool_call_id) and not call.tools_id
    return f"context --call {session.call_numbers[call]}" + " --filter tool" * (not is_text)


def cost_of(calls: Iterable[CallRecord]) -> float | None:
    return figures.known_sum(call.estimated_cost_usd for call in calls)


def time_of(session: Session, records: Iterable[Record]) -> int:
    return figures.milliseconds(
        figures.covered(figures.interval(session, record) for record in records)
    )
