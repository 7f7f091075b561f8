"""Geometry for the SVG in the templates, in hundredths of the width or height."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from otel_agent.analysis.pages.waterfall import Bar

_MIN_BARS = 16  # so that one bar is not a wall


class Box(NamedTuple):
    start: float
    size: float


def share(value: float | None, whole: float | None) -> float:
    return round(100 * min(1, max(0, value / whole)), 2) if value and whole else 0


def top(values: Iterable[float | None]) -> float | None:
    return max((value for value in values if value is not None), default=None)


def stacked(values: Sequence[float | None]) -> list[Box]:
    sizes = [share(value, sum(filter(None, values))) for value in values]
    return [
        Box(round(end - size, 2), size)
        for size, end in zip(sizes, itertools.accumulate(sizes), strict=True)
    ]


def slot(index: int, count: int, least: int = _MIN_BARS) -> Box:
    width = 100 / max(count, least)
    return Box(round(index * width, 3), round(width, 3))


def extent_ms(steps: Sequence[Bar]) -> float:
    """Of the chats. A span around them may be far longer."""
    chats = [step for outer in steps for step in outer.walk() if step.kind == "chat"]
    inside = [step for chat in chats[:1] for step in chat.walk()]
    return max((step.start_ms + (step.ms or 0) for step in inside), default=0)


def bar(step: Bar, whole_ms: float) -> Box:
    start, end = (share(ms, whole_ms) for ms in (step.start_ms, step.start_ms + (step.ms or 0)))
    return Box(min(start, 99), round(max(1, end - start), 2))


class Dot(NamedTuple):
    x: float
    y: float
    joins: "Dot | None"  # the one before, unless there is a gap


def dots(values: Sequence[float | None], whole: float | None) -> list[Dot]:
    found: list[Dot | None] = []
    for index, value in enumerate(values):
        box, before = slot(index, len(values), 1), found[-1] if found else None
        x, y = round(box.start + box.size / 2, 2), round(97 - 0.94 * share(value, whole), 2)
        found.append(None if value is None else Dot(x, y, before and before._replace(joins=None)))
    return [dot for dot in found if dot]


def layers(
    total: float | None, parts: Sequence[float | None], whole: float | None
) -> list[tuple[str, float]]:
    """The colours and heights of a stacked bar. Each is drawn over the one before, so the highest comes first."""
    heights = itertools.accumulate(part or 0 for part in parts)
    stack = [(f"series-{number}", share(height, whole)) for number, height in enumerate(heights, 1)]
    return [("other" if parts else "input", share(total, whole)), *reversed(stack)]
