"""How much of a chat's time its nodes and retrievals took themselves."""

import heapq
from collections import Counter
from collections.abc import Sequence

from otel_agent.analysis.session import figures
from otel_agent.analysis.session.tree import ChatNode, Session

_MAX_STEPS = 4
_MODEL_OR_TOOL = ""


def slowest(session: Session, chats: Sequence[ChatNode]) -> dict[str, int]:
    """Return the milliseconds of the slowest steps by name, without their models and tools.

    Each moment counts once, for the step that started last.
    """
    steps = [span for chat in chats for span in chat.spans if span.kind in ("node", "retrieval")]
    if not steps:
        return {}
    # Each is a start, a rank by which the lowest gets a moment, an end and a name.
    stretches = [(step.start_us, -step.start_us, step.end_us, step.name) for step in steps]
    for chat in chats:
        for record in (*chat.calls, *chat.tools):
            start, end = figures.interval(session, record)
            stretches.append((start, -session.now_us * 2, end, _MODEL_OR_TOOL))

    own_us = _share_out(sorted(stretches, reverse=True))
    del own_us[_MODEL_OR_TOOL]
    ranked = [(name, us // 1000) for name, us in own_us.most_common(_MAX_STEPS)]
    return {name: ms for name, ms in ranked if ms}


def _share_out(upcoming: list[tuple[int, int, int, str]]) -> Counter[str]:
    """Give each moment to the running stretch with the lowest rank. The first to start is last."""
    shares: Counter[str] = Counter()
    running: list[tuple[int, int, str]] = []
    now = 0
    while upcoming or running:
        if not running or (upcoming and upcoming[-1][0] <= now):
            start, rank, end, name = upcoming.pop()
            now = max(now, start)
            heapq.heappush(running, (rank, end, name))
            continue
        _, end, name = running[0]
        if end <= now:
            heapq.heappop(running)
            continue
        until = min(end, upcoming[-1][0]) if upcoming else end
        shares[name] += until - now
        now = until
    return shares
