"""The sources of a profile in words, as the few lines that a person reads."""

from msgspec import Struct

from otel_agent.analysis import words
from otel_agent.analysis.profile import prompts
from otel_agent.analysis.profile.prompts import Source
from otel_agent.analysis.profile.report import SourceCost
from otel_agent.analysis.session.figures import grouped, known_sum

MAX_LINES = 10
COLOURS = 8  # so many lines have a colour of their own on a page

_LABELS = {
    prompts.SYSTEM: "system prompt",
    prompts.USER: "user messages",
    prompts.TOOL_DEFINITIONS: "tool definitions",
    prompts.ASSISTANT: "resent replies",
    prompts.TOOL_RESULT: "tool results",
    prompts.ATTACHMENT: "attachments",
    prompts.FEE: "fees",
}
_LABELS_WITH_A_NAME = {
    prompts.TOOL_DEFINITIONS: "definition of {}",
    prompts.TOOL_RESULT: "results of {}",
    prompts.ATTACHMENT: "attachments of {}",
    prompts.FEE: "fees for {}",
}


class Line(Struct):
    """Holds one source, or several that are shown as one."""

    source: Source | None  # None for the line of all the other sources
    label: str
    tokens: int
    cost_usd: float | None
    unpriced_tokens: int
    share: float  # of the cost, or of the tokens if nothing has a price


def label(source: Source) -> str:
    """Return a source in words, such as "results of run_tests"."""
    if source.name and source.kind in _LABELS_WITH_A_NAME:
        return _LABELS_WITH_A_NAME[source.kind].format(source.name)
    return _LABELS.get(source.kind, source.kind)


def shown_as(source: Source) -> Source:
    """Return the source that stands for this one in an overview. The definitions count as one."""
    if source.kind == prompts.TOOL_DEFINITIONS:
        return Source(source.kind)
    return source


def each(sources: list[SourceCost]) -> list[Line]:
    """Return a line for each source."""
    return [_line(Source(one.kind, one.name), [one], sources) for one in sources]


def overview(sources: list[SourceCost]) -> list[Line]:
    """Return the dearest sources, and one line for all the others."""
    groups = grouped(sources, lambda one: shown_as(Source(one.kind, one.name)))
    lines = [_line(source, group, sources) for source, group in groups.items()]
    for line in lines:
        if line.source == Source(prompts.TOOL_DEFINITIONS):
            line.label = f"definitions of {words.count(len(groups[line.source]), 'tool')}"
    lines.sort(key=lambda line: (-line.share, -line.tokens))
    if len(lines) <= MAX_LINES:
        return lines

    shown = lines[: MAX_LINES - 1]
    left_out = groups.keys() - {line.source for line in shown}
    others = _line(None, [one for source in left_out for one in groups[source]], sources)
    others.label = f"{len(left_out):,} other sources"
    return [*shown, others]


def _line(source: Source | None, members: list[SourceCost], sources: list[SourceCost]) -> Line:
    cost = known_sum(one.cost_usd for one in members)
    tokens = sum(one.tokens for one in members)
    whole_cost = sum(one.cost_usd or 0 for one in sources)
    if whole_cost:
        share = (cost or 0) / whole_cost
    else:
        share = tokens / max(1, sum(one.tokens for one in sources))
    return Line(
        source=source,
        label=label(source) if source else "",
        tokens=tokens,
        cost_usd=cost,
        unpriced_tokens=sum(one.unpriced_tokens for one in members),
        share=share,
    )
