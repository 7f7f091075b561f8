"""Geometry for the SVG in the templates, in hundredths of the width or height."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from otel_agent.analysis.pages.waterfall import Bar

_LEAST_BARS = 16  # so that one bar is not a wall


class Box(NamedTuple):
    start: float
    size: float


def share(value: float | None, whole: float | None) -> float:
    return round(100 * min(1, max(0, value / whole)), 2) if value and whole else 0


def top(values: Iterable[float | None]) -> float | None:
    return max((value for value in values if value is not None), default=None)


def stacked(values: Sequence[float | None]) -> list[Box]:
    sizes = [share(value, sum(filter(None, values))) for value in values]
    return [Box(round(end - size, 2), size) for size, end in zip(sizes, itertools.accumulate(sizes), strict=True)]


def slot(index: int, count: int) -> Box:
    width = 100 / max(count, _LEAST_BARS)
    return Box(round(index * width, 3), round(width, 3))


def extent_ms(steps: Sequence[Bar]) -> float:
    """Of the chats. A span around them may be far longer."""
    chats = [step for outer in steps for step in outer.walk() if step.kind == "chat"]
    inside = [step for chat in chats[:1] for step in chat.walk()]
    return max((step.start_ms + (step.ms or 0) for step in inside), default=0)


def bar(step: Bar, whole_ms: float) -> Box:
    start, end = (share(ms, whole_ms) for ms in (step.start_ms, step.start_ms + (step.ms or 0)))
    return Box(min(start, 99), round(max(1, end - start), 2))
