"""The context of each call as a stack of bands, one for each of the dearest sources."""

import math
from collections import defaultdict
from collections.abc import Sequence

from msgspec import Struct

from otel_agent.analysis.profile import lines, prompts
from otel_agent.analysis.profile.ledger import Ledger
from otel_agent.analysis.profile.lines import Line
from otel_agent.analysis.profile.prompts import Part, Prompt, Source
from otel_agent.analysis.session.tree import ChatNode, Session
from otel_agent.store.read.records import CallRecord, step_key

_MAX_COLUMNS = 60
_MIN_LOST_TOKENS = 1024  # of the cache, for a break to be marked
# These stand at the bottom of a stack, as they do at the start of a prompt.
_FIRST_KINDS = (prompts.TOOL_DEFINITIONS, prompts.SYSTEM, prompts.UNSEEN)


class Band(Struct):
    """Holds the tokens of one source in one call, and where to read its largest message."""

    label: str
    rank: int | None  # of its line in the overview, from 1; None for all the other sources
    tokens: int
    chat_id: int | None
    step: str  # the call that first sent the message
    position: int | None  # of the message in that call; None if the tokens are in no message


class Column(Struct):
    """Holds the context of one call. In a long run, that is the largest of several neighbours."""

    call: int
    tokens: int
    bands: list[Band]  # from the bottom
    breaks_cache: bool  # this call or one of those neighbours
    is_compacted: bool


def columns(session: Session, chats: Sequence[ChatNode], overview: list[Line]) -> list[Column]:
    """Return the columns for the calls of some chats."""
    calls = [call for chat in chats for call in chat.calls if call.all_input]
    calls.sort(key=session.call_numbers.__getitem__)
    ledger = Ledger.of(session)
    ranks = {line.source: rank for rank, line in enumerate(overview[: lines.COLOURS], 1)}
    labels = {rank: line.label for rank, line in enumerate(overview, 1)}
    compacted = {drop.after for drop in session.lineage.drops if drop.shrank}

    per_column = max(1, math.ceil(len(calls) / _MAX_COLUMNS))
    found = []
    for start in range(0, len(calls), per_column):
        neighbours = calls[start : start + per_column]
        call = max(neighbours, key=lambda one: one.all_input or 0)
        column = Column(
            call=session.call_numbers[call],
            tokens=call.all_input or 0,
            bands=_bands(ledger, call, ranks, labels),
            breaks_cache=any(_breaks_cache(ledger, one) for one in set(neighbours) - compacted),
            is_compacted=not compacted.isdisjoint(neighbours),
        )
        found.append(column)
    return found


def _breaks_cache(ledger: Ledger, call: CallRecord) -> bool:
    """Whether a call read under half of what the call before it had in the cache."""
    previous = ledger.builder.previous.get(call)
    if previous is None:
        return False
    cached = (previous.cache_read_tokens or 0) + (previous.cache_write_tokens or 0)
    cached = min(cached, call.all_input or 0)
    read = call.cache_read_tokens or 0
    return 2 * read < cached and cached - read >= _MIN_LOST_TOKENS


def _bands(
    ledger: Ledger, call: CallRecord, ranks: dict[Source | None, int], labels: dict[int, str]
) -> list[Band]:
    prompt = ledger.prompt(call)
    by_rank: dict[int | None, list[Part]] = defaultdict(list)
    for source, parts in _parts_by_source(prompt).items():
        by_rank[ranks.get(lines.shown_as(source))] += parts

    def from_the_bottom(rank: int | None) -> tuple[int, float]:
        kind = by_rank[rank][0].source.kind
        if rank and kind in _FIRST_KINDS:
            return _FIRST_KINDS.index(kind), rank
        return len(_FIRST_KINDS), rank or math.inf

    bands = []
    for rank in sorted(by_rank, key=from_the_bottom):
        parts = by_rank[rank]
        origin = max(parts, key=lambda part: part.tokens).origin
        first_call = origin.call if origin else call
        chat = ledger.session.chat_of.get(first_call)
        band = Band(
            label=labels[rank] if rank else "other sources",
            rank=rank,
            tokens=round(sum(part.tokens for part in parts) * prompt.scale),
            chat_id=chat.record.id if chat else None,
            step=step_key(first_call),
            position=origin.position if origin else None,
        )
        bands.append(band)
    return [band for band in bands if band.tokens]


def _parts_by_source(prompt: Prompt) -> dict[Source, list[Part]]:
    hidden = prompt.hidden
    parts = [
        Part(Source(prompts.UNSEEN), hidden.unseen),
        Part(Source(prompts.ASSISTANT), hidden.reasoning),
        *prompt.head.parts(),
        *prompt.history.parts(),
    ]
    by_source = defaultdict(list)
    for part in parts:
        by_source[part.source].append(part)
    return by_source
