"""How a run that went live in the middle of a replay differs from its recording."""

import itertools

from msgspec import Struct

from otel_agent.analysis.files import recorded_answers, recordings
from otel_agent.analysis.session import figures
from otel_agent.analysis.session.tree import ChatNode, Session


class RunFigures(Struct):
    """What a run took. A replayed call counts for what it cost when it was recorded."""

    cost_usd: float | None
    unpriced_calls: int
    llm_calls: int
    tool_calls: int
    endings: list[str]  # of each request: its answer, or else what went wrong


class ChangedEnding(Struct):
    request: int
    recorded: str | None
    now: str | None


def figures_of_recording(source: str, db: str | None, live_from: int) -> RunFigures:
    """Return the figures of the run that made a recorded call. Raises ReplayError."""
    with recordings.opened(source, db) as sessions:
        return figures_of(recorded_answers.up_to_call(sessions, live_from).run)


def figures_of(run: Session) -> RunFigures:
    bill = figures.bill_as_recorded(figures.billed(run.chats))
    return RunFigures(
        cost_usd=bill.cost_usd,
        unpriced_calls=bill.unpriced_calls,
        llm_calls=len(run.calls),
        tool_calls=sum(chat.tool_count for chat in run.chats),
        endings=[_ending(request) for request in run.requests],
    )


def changed_endings(recorded: RunFigures, now: RunFigures) -> list[ChangedEnding]:
    """Pair the requests of two runs in order, and return those that ended differently."""
    pairs = itertools.zip_longest(recorded.endings, now.endings)
    return [
        ChangedEnding(number, old, new) for number, (old, new) in enumerate(pairs, 1) if old != new
    ]


def _ending(request: ChatNode) -> str:
    record = request.record
    if record.status in ("ok", "unknown"):
        return record.assistant_message or ""
    return f"[{record.status}] {record.error or ''}".strip()
