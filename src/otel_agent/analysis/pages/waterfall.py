"""A chat's steps as a tree, with what repeats folded."""

from collections.abc import Hashable, Iterator, Sequence

from msgspec import Struct

from otel_agent.analysis.findings.about_loops import loops_in, step_of
from otel_agent.analysis.findings.about_tools import failed
from otel_agent.analysis.session import figures
from otel_agent.analysis.session.histories import as_text
from otel_agent.analysis.session.tree import ChatNode, Session
from otel_agent.analysis.words import count, excerpt
from otel_agent.base.attributes import INFERRED, INVOKE_AGENT, REPEATS_CALL
from otel_agent.store.read.records import (
    CallRecord,
    ChatRecord,
    Record,
    SpanRecord,
    ToolRecord,
    step_key,
    step_kind,
)

_MIN_FOLDED = 4
_MAX_DEPTH = 24  # deeper steps stand beside their parent


class Bar(Struct, omit_defaults=True):
    key: str
    kind: str  # chat, call, tool, span, phase, event, or fold
    label: str
    start_ms: float  # from the chat's start
    ms: float | None
    note: str = ""
    cost_usd: float | None = None
    unpriced_calls: int = 0
    failed: bool = False
    inferred: bool = False
    steps: list["Bar"] = []

    def walk(self) -> Iterator["Bar"]:
        waiting = [self]
        while waiting:
            yield (step := waiting.pop())
            waiting += step.steps[::-1]


def _adds_nothing(span: SpanRecord) -> bool:
    return REPEATS_CALL in span.fields and (span.name == INVOKE_AGENT or INFERRED in span.fields)


class Waterfall:
    def __init__(self, session: Session, chat: ChatNode, outside: Sequence[SpanRecord]) -> None:
        """`outside` are the spans of its trace that belong to no chat."""
        self._session, self._zero_us = session, chat.record.start_us
        self._chats = {member.record: member for member in chat.family()}
        loops = (loop for member in self._chats.values() for loop in loops_in(session, [member]))
        self._loop_of = {taken.record: loop[0].record for loop in loops for taken in loop}
        owners: dict[Record, Record | None] = dict.fromkeys(outside)
        for member in self._chats.values():
            owners[member.record] = (
                member.parent.record if member.parent and member is not chat else None
            )
            spans = [span for span in member.spans if not _adds_nothing(span)]
            owners |= dict.fromkeys([*member.calls, *member.tools, *spans], member.record)
        self.records = {step_key(record): record for record in owners}
        self._below: dict[Record | None, list[Record]] = {}
        # RA-H's ids repeat, so only its chats can be parents, and only as owners.
        by_id = {
            r.span_id: r
            for r in owners
            if r.span_id and (isinstance(r, SpanRecord) or r.session_id)
        }
        self._parents: dict[Record, Record | None] = {}
        for record, owner in owners.items():
            parent_id = (
                record.direct_parent_span_id
                if isinstance(record, ToolRecord)
                else record.parent_span_id
            )
            parent = by_id.get(parent_id or "")
            self._parents[record] = (
                parent if parent and record not in self._above(parent) else owner
            )
        if chat.record.parent_span_id is None:  # a stand-in, or a trace with several roots
            self._parents |= {span: chat.record for span in outside if self._parents[span] is None}
        for record in sorted(owners, key=lambda record: record.start_us):
            line = list(self._above(record))[1:]
            self._below.setdefault(line[-_MAX_DEPTH:][0] if line else None, []).append(record)
        self.steps = self._steps(None)

    def _above(self, record: Record | None) -> Iterator[Record]:
        for _ in range(len(self.records)):
            if record is None:
                return
            yield record
            record = self._parents.get(record)

    def _steps(self, parent: Record | None) -> list[Bar]:
        steps = [self._step(record) for record in self._below.get(parent, ())]
        tools = [self._tools_in(step) for step in steps]
        folded, start = [], 0
        while start < len(steps):
            end = self._end_of_run(steps, tools, start)
            inside = [tool for some in tools[start:end] for tool in some]
            rounds = sum(map(bool, tools[start:end])) or end - start
            folded += (
                [self._fold(steps[start:end], inside)]
                if rounds >= _MIN_FOLDED
                else steps[start:end]
            )
            start = end
        return folded

    def _tools_in(self, step: Bar) -> list[ToolRecord]:
        """A framework may wrap each tool in a span. What a tool or a sub-agent does inside is its own."""
        if isinstance(record := self.records.get(step.key), ToolRecord):
            return [record]
        return (
            []
            if step.kind == "chat"
            else [tool for inner in step.steps for tool in self._tools_in(inner)]
        )

    def _end_of_run(self, steps: list[Bar], tools: list[list[ToolRecord]], start: int) -> int:
        """A run is one tool or one loop again and again, with the calls that ask for it; or one plain step."""
        same = start + 1
        while (
            same < len(steps)
            and not tools[start]
            and not tools[same]
            and steps[same].label == steps[start].label
        ):
            same += 1
        if same > start + 1:
            return same - (
                same < len(steps) and bool(tools[same])
            )  # the last of them asked for what follows
        end, kind = start + 1, None
        for index in range(start, len(steps)):
            if steps[index].kind == "chat" or index - end >= _MIN_FOLDED:
                break
            kinds: set[Hashable] = {
                self._loop_of.get(tool, tool.tool_name) for tool in tools[index]
            }
            if kinds and kinds != (kind := kind or kinds):
                break
            end = index + 1 if kinds else end
        return end

    def _fold(self, steps: list[Bar], tools: list[ToolRecord]) -> Bar:
        names = list(dict.fromkeys(tool.tool_name for tool in tools)) or [steps[0].label]
        label = f"{excerpt(', '.join(names))} x{len(tools or steps)}"
        vain = [step_of(tool, None).no_result for tool in tools]
        failures = vain.count("failed") if tools else sum(step.failed for step in steps)
        if failures:
            label += f", {'all' if failures == len(tools or steps) else failures} failed"
        elif tools and None not in vain:
            label += ", all empty"
        elif (
            tools
            and len({(tool.args_json, tool.result_json) for tool in tools}) == 1
            and tools[0].result_json
        ):
            label += ", all the same"
        fold = fold_of(steps, label)
        calls = sum(step.kind == "call" for step in fold.walk())
        fold.note, fold.failed = (
            f"with {count(calls, 'call')}" if calls and tools else "",
            bool(failures),
        )
        return fold

    def _step(self, record: Record) -> Bar:
        span: figures.Interval | None = figures.interval(self._session, record)
        if isinstance(record, ChatRecord):
            span = figures.lifetime(self._session, self._chats[record])
        elif record.latency_ms is None and span and span[0] == span[1]:
            span = None
        start, ms = (record.start_us - self._zero_us) / 1000, span and (span[1] - span[0]) / 1000
        steps = self._steps(record)
        step = Bar(
            step_key(record),
            step_kind(record),
            "",
            start,
            ms,
            failed=bool(record.error),
            steps=steps,
        )
        if isinstance(record, ChatRecord | CallRecord):
            calls = (
                [record]
                if isinstance(record, CallRecord)
                else figures.billed(self._chats[record].family())
            )
            bill = figures.bill(calls)
            step.cost_usd, step.unpriced_calls = bill.cost_usd, bill.unpriced_calls
        if isinstance(record, ChatRecord):
            step.label, step.note = record.helper_name or "chat", excerpt(record.user_message)
        elif isinstance(record, CallRecord):
            step.label = record.model or record.request_model or "model"
            step.note = f"call {self._session.call_numbers[record]}"
            step.note += f", attempt {record.attempt}" * ((record.attempt or 1) > 1)
        elif isinstance(record, ToolRecord):
            step.label, step.note = record.tool_name, excerpt(_arguments(record))
            step.failed, step.inferred = failed(record), bool(record.inferred)
        elif isinstance(record, SpanRecord):
            step.label, step.kind = record.name, "span" if record.kind == "other" else record.kind
        return step


def fold_of(steps: list[Bar], label: str) -> Bar:
    start, end = steps[0].start_ms, max(step.start_ms + (step.ms or 0) for step in steps)
    fold = Bar(f"fold-{steps[0].key}", "fold", label, start, round(end - start, 3), steps=steps)
    calls = [step for step in fold.walk() if step.kind == "call"]
    fold.cost_usd = figures.known_sum(step.cost_usd for step in calls)
    fold.unpriced_calls = sum(step.unpriced_calls for step in calls)
    return fold


def _arguments(tool: ToolRecord) -> str:
    given = tool.arguments
    return ", ".join(map(as_text, given.values())) if type(given) is dict else as_text(given)
