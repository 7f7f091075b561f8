"""Choosing what a page shows of a chat with thousands of steps. The rest loads when it is asked for."""

from collections.abc import Sequence

from msgspec.structs import replace

from otel_agent.analysis.pages.chat_page import CallPoint
from otel_agent.analysis.pages.waterfall import Bar, fold_of

_MAX_SHOWN = 400
_MAX_SIDE_BY_SIDE = 100
_MAX_COLUMNS = 150


def shown(steps: list[Bar], chosen: str) -> list[Bar]:
    """Of a long chat, only the steps that lead to the chosen one are opened."""
    if sum(1 for step in steps for _ in step.walk()) <= _MAX_SHOWN:
        return steps
    return _opened(steps, chosen)


def _opened(steps: list[Bar], chosen: str) -> list[Bar]:
    size = 1
    while len(steps) > size * _MAX_SIDE_BY_SIDE:
        size *= _MAX_SIDE_BY_SIDE
    if size > 1:
        steps = [_part(steps[start : start + size]) for start in range(0, len(steps), size)]
    return [_open_or_closed(step, chosen) for step in steps]


def _open_or_closed(step: Bar, chosen: str) -> Bar:
    """A closed fold becomes a link to its first step."""
    if any(one.key == chosen for one in step.walk()):
        return replace(step, steps=_opened(step.steps, chosen))
    if step.kind == "fold":
        return replace(
            step, key=next(one.key for one in step.walk() if one.kind != "fold"), steps=[]
        )
    return replace(step, steps=[])


def _part(steps: list[Bar]) -> Bar:
    part = fold_of(steps, f"{len(steps):,} steps")
    calls = [step.note for step in part.walk() if step.kind == "call"]
    part.key, part.note = f"part-{len(steps)}-{steps[0].key}", f"from {calls[0]}" if calls else ""
    part.failed = any(step.failed for step in steps)
    return part


def columns(calls: Sequence[CallPoint], figure: str) -> list[CallPoint]:
    """For a chart. Of calls that would share a column, the one with the largest figure stands for them."""
    size = -(-len(calls) // _MAX_COLUMNS)
    parts = (calls[start : start + size] for start in range(0, len(calls), size or 1))
    return [max(part, key=lambda call: getattr(call, figure) or 0) for part in parts]
