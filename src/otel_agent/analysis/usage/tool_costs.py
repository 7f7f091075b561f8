"""Each tool's own share of a bill, which is that of its definition and its results."""

from collections import defaultdict
from typing import NamedTuple

from otel_agent.analysis.profile.division import Share
from otel_agent.analysis.profile.prompts import TOOL_DEFINITIONS, TOOL_RESULT, UNSEEN, Source
from otel_agent.analysis.profile.summary import Summary


class ToolCost(NamedTuple):
    tokens: int | None
    cost_usd: float | None
    unpriced_calls: int  # at most so many calls that sent it are left out


class ToolCosts:
    """Looks up the cost of each tool in the profile of some chats."""

    def __init__(self, profile: Summary) -> None:
        self._profile = profile
        self.shares: dict[str, Share] = defaultdict(Share)
        for source, share in profile.sources.items():
            if source.name and source.kind in (TOOL_DEFINITIONS, TOOL_RESULT):
                self.shares[source.name].add(share)

    def of(self, tool: str | None, *, its_unpriced_calls: int) -> ToolCost:
        """Return a tool's cost, given the unpriced calls of the chats that used it."""
        share = self.shares.get(tool or "")
        if share is None:
            # A tool that is in no recorded prompt may yet be in one that was not recorded.
            if Source(UNSEEN) in self._profile.sources:
                return ToolCost(None, None, its_unpriced_calls)
            return ToolCost(0, 0.0, 0)
        cost = share.cost_usd
        if cost is not None:
            cost = round(cost, 12)
        unpriced_calls = 0
        if share.unpriced_tokens:  # perhaps in chats that only offered it
            unpriced_calls = its_unpriced_calls or self._profile.unpriced_calls
        return ToolCost(round(share.tokens), cost, unpriced_calls)
