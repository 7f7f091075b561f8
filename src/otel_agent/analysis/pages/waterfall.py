"""A chat's steps as a tree, with what repeats folded."""

from collections.abc import Hashable, Iterator, Sequence

from msgspec import Struct

from otel_agent.analysis.findings.about_loops import loops_in, step_of
from otel_agent.analysis.findings.about_tools import failed
from otel_agent.analysis.session import figures
from otel_agent.analysis.session.histories import as_text
from otel_agent.analysis.session.tree import ChatNode, Session
from otel_agent.analysis.words import count, excerpt
from otel_agent.base.attributes import (
    DROPPED_DOCUMENTS,
    INFERRED,
    INVOKE_AGENT,
    REPEATS_CALL,
    RETRIEVAL_DOCUMENTS,
)
from otel_agent.store.read.records import (
    CallRecord,
    ChatRecord,
    Record,
    SpanRecord,
    ToolRecord,
    step_key,
    step_kind,
)
from otel_agent.store.read.totals import Totals

_MIN_FOLDED = 4
_MAX_DEPTH = 24  # deeper steps stand beside their parent


class Bar(Struct, omit_defaults=True):
    """Holds one step of the waterfall, and the steps inside it."""

    key: str
    kind: str  # chat, call, tool, node, retrieval, wait, span, phase, event, or fold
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
        """Yield this bar and all those inside it, in the order in which they are shown."""
        stack = [self]
        while stack:
            bar = stack.pop()
            yield bar
            stack += reversed(bar.steps)


class Waterfall:
    """Builds the bars of a chat. `outside` are the spans of its trace that belong to no chat."""

    def __init__(self, session: Session, chat: ChatNode, outside: Sequence[SpanRecord]) -> None:
        self._session = session
        self._zero_us = chat.record.start_us
        self._chats = {member.record: member for member in chat.family()}
        self._loop_of = _first_records_of_loops(session, chat)
        owners = _owners(chat, outside)
        self.records = {step_key(record): record for record in owners}

        self._parents: dict[Record, Record | None] = {}
        self._find_parents(owners)
        if chat.record.parent_span_id is None:  # a stand-in, or a trace with several roots
            for span in outside:
                if self._parents[span] is None:
                    self._parents[span] = chat.record

        self._children: dict[Record | None, list[Record]] = {}
        for record in sorted(owners, key=lambda record: record.start_us):
            self._children.setdefault(self._shown_under(record), []).append(record)
        self.steps = self._bars_under(None)

    def _find_parents(self, owners: dict[Record, Record | None]) -> None:
        """Put each record under its parent span, or else under the chat that owns it."""
        by_span_id = {
            record.span_id: record for record in owners if self._has_unique_span_id(record)
        }
        for record, owner in owners.items():
            parent_id = record.parent_span_id
            if isinstance(record, ToolRecord):
                parent_id = record.direct_parent_span_id
            parent = by_span_id.get(parent_id or "")
            if parent is None or record in self._path_to_root(parent):
                parent = owner
            self._parents[record] = parent

    def _has_unique_span_id(self, record: Record) -> bool:
        """Whether a record can be found by its id. Ids may repeat where calls were not recorded."""
        if not record.span_id:
            return False
        if isinstance(record, SpanRecord):
            return True
        chat = self._session.owner_of(record)
        return chat is None or chat.has_calls

    def _path_to_root(self, record: Record | None) -> Iterator[Record]:
        """Yield a record, its parent, and so on. It ends even if the parents form a cycle."""
        for _ in range(len(self.records)):
            if record is None:
                return
            yield record
            record = self._parents.get(record)

    def _shown_under(self, record: Record) -> Record | None:
        """Return a record's parent, or its deepest ancestor that is not nested too deeply."""
        ancestors = list(self._path_to_root(record))[1:]
        if not ancestors:
            return None
        if len(ancestors) > _MAX_DEPTH:
            return ancestors[-_MAX_DEPTH]
        return ancestors[0]

    def _bars_under(self, parent: Record | None) -> list[Bar]:
        """Return the bars of a record's children, with each long run of them folded into one."""
        bars = [self._bar(record) for record in self._children.get(parent, ())]
        tools_by_bar = [self._tools_in(bar) for bar in bars]
        shown = []
        start = 0
        while start < len(bars):
            end = _end_of_plain_run(bars, tools_by_bar, start)
            if end is None:
                end = self._end_of_tool_run(bars, tools_by_bar, start)
            run = bars[start:end]
            rounds = [tools for tools in tools_by_bar[start:end] if tools]
            if len(rounds or run) >= _MIN_FOLDED:
                shown.append(_fold_run(run, [tool for tools in rounds for tool in tools]))
            else:
                shown += run
            start = end
        return shown

    def _tools_in(self, bar: Bar) -> list[ToolRecord]:
        """Return the tool calls that a bar stands for. A framework may wrap each one in a span.

        What a tool or a sub-agent does inside is its own.
        """
        record = self.records.get(bar.key)
        if isinstance(record, ToolRecord):
            return [record]
        if bar.kind == "chat":
            return []
        return [tool for inner in bar.steps for tool in self._tools_in(inner)]

    def _end_of_tool_run(
        self, bars: list[Bar], tools_by_bar: list[list[ToolRecord]], start: int
    ) -> int:
        """Return the index after a run of one tool or one loop, with the calls that ask for it."""
        end = start + 1
        repeated: set[Hashable] = set()
        for index in range(start, len(bars)):
            if bars[index].kind == "chat" or index - end >= _MIN_FOLDED:
                break
            current: set[Hashable] = {
                self._loop_of.get(tool, tool.tool_name) for tool in tools_by_bar[index]
            }
            if not current:
                continue
            if repeated and current != repeated:
                break
            repeated = current
            end = index + 1
        return end

    def _bar(self, record: Record) -> Bar:
        bar = Bar(
            key=step_key(record),
            kind=step_kind(record),
            label="",
            start_ms=(record.start_us - self._zero_us) / 1000,
            ms=self._duration_ms(record),
            failed=bool(record.error),
            steps=self._bars_under(record),
        )
        if isinstance(record, ChatRecord):
            bar.label = record.helper_name or "chat"
            bar.note = excerpt(record.user_message)
            _set_cost(bar, figures.totals_of(self._chats[record].family()))
        elif isinstance(record, CallRecord):
            bar.label = record.model or "model"
            bar.note = f"call {self._session.call_numbers[record]}"
            if (record.attempt or 1) > 1:
                bar.note += f", attempt {record.attempt}"
            _set_cost(bar, Totals.of_record(record))
        elif isinstance(record, ToolRecord):
            bar.label = record.tool_name
            bar.note = excerpt(_arguments(record))
            bar.failed = failed(record)
            bar.inferred = bool(record.inferred)
        elif isinstance(record, SpanRecord):
            _describe_span(bar, record)
        return bar

    def _duration_ms(self, record: Record) -> float | None:
        """Return how long a step took or has taken so far, or None if that is unknown."""
        if isinstance(record, ChatRecord):
            lifetime = figures.lifetime(self._session, self._chats[record])
            if lifetime is None:
                return None
            start_us, end_us = lifetime
        else:
            start_us, end_us = figures.interval(self._session, record)
            if record.latency_ms is None and start_us == end_us:
                return None
        return (end_us - start_us) / 1000


def _first_records_of_loops(session: Session, chat: ChatNode) -> dict[Record, Record]:
    """Return, for each record in a loop, the first record of that loop."""
    first_records: dict[Record, Record] = {}
    for member in chat.family():
        for loop in loops_in(session, [member]):
            for taken in loop:
                first_records[taken.record] = loop[0].record
    return first_records


def _owners(chat: ChatNode, outside: Sequence[SpanRecord]) -> dict[Record, Record | None]:
    """Return each record to show, with the chat that it belongs to."""
    owners: dict[Record, Record | None] = dict.fromkeys(outside)
    for member in chat.family():
        owners[member.record] = None
        if member.parent and member is not chat:
            owners[member.record] = member.parent.record
        spans = [span for span in member.spans if not _adds_nothing(span)]
        for record in [*member.calls, *member.tools, *spans]:
            owners[record] = member.record
    return owners


def _adds_nothing(span: SpanRecord) -> bool:
    """Whether a span only repeats a call that is shown anyway."""
    return REPEATS_CALL in span.fields and (span.name == INVOKE_AGENT or INFERRED in span.fields)


def _describe_span(bar: Bar, span: SpanRecord) -> None:
    bar.label = span.name
    bar.kind = "span" if span.kind == "other" else span.kind
    if span.kind in ("node", "retrieval"):
        _set_cost_of_calls(bar)
    documents = span.fields.get(RETRIEVAL_DOCUMENTS) if span.kind == "retrieval" else None
    if type(documents) is list:
        bar.note = count(len(documents), "document")
        dropped = span.fields.get(DROPPED_DOCUMENTS)
        if dropped and type(dropped) is list:
            bar.note += f", {len(dropped)} dropped"


def _set_cost_of_calls(bar: Bar) -> None:
    """Give a bar the cost of all the calls inside it, if there are any."""
    calls = [step for step in bar.walk() if step.kind == "call"]
    if calls:
        known_cost_usd = figures.known_sum(step.cost_usd or None for step in calls)
        unpriced_calls = sum(step.unpriced_calls for step in calls)
        _set_cost(bar, Totals(known_cost_usd=known_cost_usd, unpriced_calls=unpriced_calls))


def _set_cost(bar: Bar, totals: Totals) -> None:
    bar.cost_usd = totals.cost_usd
    bar.unpriced_calls = totals.unpriced_calls


def _end_of_plain_run(
    bars: list[Bar], tools_by_bar: list[list[ToolRecord]], start: int
) -> int | None:
    """Return the index after several bars with one label and no tools, if they start here."""
    end = start
    while end < len(bars) and not tools_by_bar[end] and bars[end].label == bars[start].label:
        end += 1
    if end - start < 2:
        return None
    if end < len(bars) and tools_by_bar[end]:
        return end - 1  # the last of them asked for the tool that follows
    return end


def _fold_run(bars: list[Bar], tools: list[ToolRecord]) -> Bar:
    """Fold a run into one bar, with a label such as "search x12, all failed"."""
    if tools:
        names = ", ".join(dict.fromkeys(tool.tool_name for tool in tools))
        repeats = len(tools)
        outcomes = [step_of(tool, turn=None).no_result for tool in tools]
        failures = outcomes.count("failed")
        are_all_empty = None not in outcomes
    else:
        names = bars[0].label
        repeats = len(bars)
        failures = sum(1 for bar in bars if bar.failed)
        are_all_empty = False

    label = f"{excerpt(names)} x{repeats}"
    if failures == repeats:
        label += ", all failed"
    elif failures:
        label += f", {failures} failed"
    elif are_all_empty:
        label += ", all empty"
    elif len({(tool.args_json, tool.result_json) for tool in tools}) == 1 and tools[0].result_json:
        label += ", all the same"

    fold = fold_of(bars, label)
    fold.failed = failures > 0
    calls = sum(1 for bar in fold.walk() if bar.kind == "call")
    if calls and tools:
        fold.note = f"with {count(calls, 'call')}"
    return fold


def fold_of(steps: list[Bar], label: str) -> Bar:
    """Return a bar that holds some steps, with their time and the cost of their calls."""
    start_ms = steps[0].start_ms
    end_ms = max(step.start_ms + (step.ms or 0) for step in steps)
    fold = Bar(
        key=f"fold-{steps[0].key}",
        kind="fold",
        label=label,
        start_ms=start_ms,
        ms=round(end_ms - start_ms, 3),
        steps=steps,
    )
    _set_cost_of_calls(fold)
    return fold


def _arguments(tool: ToolRecord) -> str:
    """Return the values of a tool call's arguments, without their names."""
    arguments = tool.arguments
    if type(arguments) is dict:
        return ", ".join(as_text(value) for value in arguments.values())
    return as_text(arguments)
