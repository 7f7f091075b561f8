"""The figures of a session that is too long to be read whole for a page, as a web server's is."""

from collections.abc import Sequence

from msgspec import structs

from otel_agent.analysis.reports.info import Info, SubAgent, Use, use_of
from otel_agent.analysis.reports.report import Figures, Report, report
from otel_agent.analysis.session.figures import (
    Interval,
    covered,
    grouped,
    milliseconds,
    without_waits,
)
from otel_agent.analysis.session.tree import Session
from otel_agent.store.db.snapshots import Snapshot
from otel_agent.store.read import loading, long_sessions
from otel_agent.store.read.long_sessions import CallGroup, ChatOutline, StepTime
from otel_agent.store.read.totals import Totals


class LongSession:
    """Gives the same figures as `info` and `report`, from sums that the database makes."""

    def __init__(self, store: Snapshot, session_id: str) -> None:
        self._store = store
        self._id = session_id
        self.chats = long_sessions.chat_outlines(store, session_id)
        self._groups = long_sessions.call_groups(store, session_id)
        self._totals = Totals.sum(group.totals for group in self._groups)
        ids = {chat.id for chat in self.chats}
        self._sub_agents = [chat for chat in self.chats if chat.parent_id in ids]
        self.requests = [chat for chat in self.chats if chat.parent_id not in ids]

    @property
    def adds_up(self) -> bool:
        """Whether the stored calls are just those that the chats count, as the sums need."""
        counts = [chat.calls for chat in self.chats if chat.calls is not None]
        if not counts or len(counts) < len(self.chats):
            return False
        return sum(counts) == self._totals.exact_llm_calls

    def part(self, requests: slice) -> Session:
        """Read some requests with their sub-agents, under their numbers in the whole session."""
        children = grouped(self._sub_agents, lambda chat: chat.parent_id)
        family = self.requests[requests]
        for chat in family:  # the list grows as we go
            family += children.get(chat.id, ())
        records = loading.read_with_steps(self._store, [chat.id for chat in family])
        part = Session(self._store, self._id, records)
        for node in part.chats:
            node.request += requests.start
        return part

    def info(self) -> Info:
        sub_agents = []
        for agent, chats in grouped(self._sub_agents, lambda chat: chat.agent).items():
            groups = [one for one in self._groups if one.is_of_sub_agents and one.agent == agent]
            sub_agents.append(SubAgent(agent, **structs.asdict(_use(chats, groups))))
        return Info(
            session_id=self._id,
            ts=self.chats[0].ts,
            requests=len(self.requests),
            sub_agents=sub_agents,
            compression=None,
            **structs.asdict(_use(self.chats, self._groups)),
        )

    def report(self, part: Session, info: Info) -> Report:
        """Return the receipt, with the rows of one part and the total of the whole session."""
        calls = long_sessions.call_times(self._store, self._id)
        all_tools = long_sessions.tool_times(self._store, self._id)
        spans = long_sessions.span_times(self._store, self._id)
        lifetimes = self._lifetimes([*calls, *all_tools, *spans], part.now_us)
        tools = [tool for tool in all_tools if tool.chat_span_id in lifetimes]

        in_models = [(call.start_us, call.end_us) for call in calls]
        model_us = covered(in_models)
        in_tools = self._tool_intervals(tools, part.now_us)
        tool_ms = None
        if in_tools or not info.tool_calls:
            tool_ms = milliseconds(covered([*in_models, *in_tools]) - model_us)
        total = Figures(
            cost_usd=info.cost_usd,
            unpriced_calls=info.unpriced_calls,
            total_tokens=info.total_tokens,
            llm_calls=info.llm_calls,
            tool_calls=info.tool_calls,
            task_ms=milliseconds(covered(self._stretches_of_work(lifetimes, spans))),
            ai_ms=milliseconds(model_us) if all(call.timing for call in calls) else None,
            tool_ms=tool_ms,
            inferred_tools=any(tool.timing == "inferred" for tool in tools),
        )
        return Report(
            session_id=self._id,
            chats=report(part).chats,
            total=total,
            tool_calls_outside_chats=len(all_tools) - len(tools),
            replayed_calls=self._totals.replayed_calls or 0,
        )

    def _lifetimes(self, steps: list[StepTime], now_us: int) -> dict[str, Interval]:
        """Return the time of each chat, which lasts at least as long as its steps."""
        ends = {chat.span_id: chat.end_us for chat in self.chats}
        ends |= {chat.span_id: now_us for chat in self.chats if chat.is_running}
        for step in steps:
            if step.end_us > ends.get(step.chat_span_id, step.end_us):
                ends[step.chat_span_id] = step.end_us
        return {chat.span_id: (chat.start_us, ends[chat.span_id]) for chat in self.chats}

    def _stretches_of_work(
        self, lifetimes: dict[str, Interval], spans: list[StepTime]
    ) -> list[Interval]:
        waits = grouped((span for span in spans if span.timing), lambda span: span.chat_span_id)
        stretches = []
        for chat in self.chats:
            life = lifetimes[chat.span_id]
            own = [(wait.start_us, wait.end_us) for wait in waits.get(chat.span_id, ())]
            # Another library's chat does not say when it waited.
            stretches += without_waits(life, own or [(life[1] - chat.waited_us, life[1])])
        return stretches

    def _tool_intervals(self, tools: list[StepTime], now_us: int) -> list[Interval]:
        running = {chat.span_id for chat in self.chats if chat.is_running}
        intervals = []
        for tool in tools:
            if tool.timing == "open" and tool.chat_span_id in running:
                intervals.append((tool.start_us, now_us))
            elif tool.timing:
                intervals.append((tool.start_us, tool.end_us))
        return intervals


def _use(chats: Sequence[ChatOutline], groups: Sequence[CallGroup]) -> Use:
    by_model = {
        model: Totals.sum(group.totals for group in some)
        for model, some in grouped(groups, lambda group: group.model).items()
    }
    tool_calls = sum(chat.tool_calls or 0 for chat in chats)
    return use_of(by_model, chats=len(chats), tool_calls=tool_calls)
