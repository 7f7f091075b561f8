"""The figures of a session that is too long to be read whole for a page, as a web server's is."""

from collections.abc import Sequence
from typing import Any

from msgspec import structs

from otel_agent.analysis.reports.info import Info, ModelUse, SubAgent, Use
from otel_agent.analysis.reports.report import Figures
from otel_agent.analysis.session.figures import (
    Bill,
    Times,
    Tokens,
    covered,
    grouped,
    known_sum,
    milliseconds,
)
from otel_agent.analysis.session.tree import Session
from otel_agent.store.db.snapshots import Snapshot
from otel_agent.store.read import session_sums, sessions
from otel_agent.store.read.session_sums import CallSums, ChatLine


class LongSession:
    def __init__(self, store: Snapshot, session_id: str) -> None:
        self._store, self._id = store, session_id
        self.chats, self._sums = (
            session_sums.chat_lines(store, session_id),
            session_sums.call_sums(store, session_id),
        )
        ids = {chat.id for chat in self.chats}
        self._children = grouped(
            (chat for chat in self.chats if chat.parent_id in ids), lambda chat: chat.parent_id
        )
        self.requests = [chat for chat in self.chats if chat.parent_id not in ids]
        self.replayed_calls = sum(one.replayed for one in self._sums)

    @property
    def adds_up(self) -> bool:
        """It does not if some chats have no calls recorded, as RA-H's, or some calls have no chat."""
        counts = [chat.calls for chat in self.chats]
        return None not in counts and known_sum(counts) == sum(one.calls for one in self._sums)

    def part(self, requests: slice) -> Session:
        """These requests with their sub-agents, under their numbers in the whole session."""
        family = self.requests[requests]
        for chat in family:
            family += self._children.get(chat.id, ())
        part = Session(
            self._store,
            self._id,
            sessions.read_with_steps(self._store, [chat.id for chat in family]),
        )
        for node in part.chats:
            node.request += requests.start
        return part

    def info(self) -> Info:
        sub_agents, sums = [], grouped(self._sums, lambda one: one.sub_agent)
        nested = sorted(
            (chat for chats in self._children.values() for chat in chats),
            key=lambda chat: chat.start_us,
        )
        for helper, chats in grouped(nested, lambda chat: chat.helper).items():
            own = [one for chat in chats for one in sums.get(chat.span_id, ())]
            sub_agents.append(SubAgent(helper, **structs.asdict(_use(chats, own))))
        whole = structs.asdict(_use(self.chats, self._sums))
        return Info(self._id, self.chats[0].ts, len(self.requests), sub_agents, None, **whole)

    def total(self, info: Info, now_us: int) -> tuple[Figures, int]:
        """The receipt's total, and the number of tool calls outside any chat."""
        ends = {chat.span_id: now_us if chat.is_running else chat.end_us for chat in self.chats}
        running = {chat.span_id for chat in self.chats if chat.is_running}
        calls, tools, spans = (
            session_sums.intervals(self._store, self._id, kind) for kind in ("call", "tool", "span")
        )
        for chat, _, end, _ in (*calls, *tools, *spans):
            if end > ends.get(chat, end):
                ends[chat] = end
        inside = [tool for tool in tools if tool[0] in ends]
        timed = [
            (start, now_us if how == "open" and chat in running else end)
            for chat, start, end, how in inside
            if how
        ]
        waits = [call[1:3] for call in calls]
        task, ai = (
            covered((chat.start_us, ends[chat.span_id]) for chat in self.chats),
            covered(waits),
        )
        tool_ms = (
            milliseconds(covered([*waits, *timed]) - ai) if timed or not info.tool_calls else None
        )
        same = ("cost_usd", "unpriced_calls", "total_tokens", "llm_calls", "tool_calls")
        return Figures(
            **{name: getattr(info, name) for name in same},
            **structs.asdict(Times(milliseconds(task), milliseconds(ai), tool_ms)),
            inferred_tools=any(tool[3] == "inferred" for tool in inside),
        ), len(tools) - len(inside)


def _use(chats: Sequence[ChatLine], sums: Sequence[CallSums]) -> Use:
    models = [
        ModelUse(
            model,
            sum(one.calls for one in some),
            _tokens(some).total,
            *structs.astuple(_bill(some)),
        )
        for model, some in grouped(sums, lambda one: one.model).items()
    ]
    tokens, timed_us = _tokens(sums), sum(one.timed_us or 0 for one in sums)
    is_saving_known = tokens.cache_read is not None and not any(one.unknown_savings for one in sums)
    return Use(
        chats=len(chats),
        llm_calls=sum(one.calls for one in sums),
        tool_calls=sum(chat.tool_calls or 0 for chat in chats),
        models=sorted(models, key=lambda use: -(use.total_tokens or 0)),
        total_tokens=tokens.total,
        tokens=tokens,
        calls_without_usage=sum(one.without_usage for one in sums),
        cache_saved_usd=known_sum(one.cache_saved_usd for one in sums) or 0.0
        if is_saving_known
        else None,
        tokens_per_second=round(sum(one.timed_output or 0 for one in sums) / (timed_us / 1e6), 1)
        if timed_us
        else None,
        **structs.asdict(_bill(sums)),
    )


def _tokens(sums: Sequence[CallSums]) -> Tokens:
    names = ("input", "output", "cache_read", "cache_write", "reasoning")
    parts: dict[str, Any] = {name: known_sum(getattr(one, name) for one in sums) for name in names}
    return Tokens(known_sum(parts.values()), **parts)


def _bill(sums: Sequence[CallSums]) -> Bill:
    cost, unpriced = known_sum(one.cost_usd for one in sums), sum(one.unpriced for one in sums)
    return Bill(0.0 if cost is None and not unpriced else cost, unpriced)
