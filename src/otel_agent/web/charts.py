"""Geometry for the SVG in the templates, in percent of the width or height."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from otel_agent.analysis.pages.waterfall import Bar

_MIN_BARS = 16  # so that a lone bar does not fill the chart
# A line stays between 3% and 97% of the height, so that its dots are not cut off.
_LINE_BOTTOM = 97
_LINE_SCALE = 0.94
_STACK_SCALE = 0.92


class Box(NamedTuple):
    """A stretch along one axis."""

    start: float
    size: float


class Dot(NamedTuple):
    """A point of a line chart."""

    x: float
    y: float
    joins: "Dot | None"  # the dot before it, unless there is a gap


def share(value: float | None, whole: float | None) -> float:
    """Return a value in percent of the whole, from 0 to 100. It is 0 if either is unknown."""
    if not value or not whole:
        return 0
    fraction = min(1, max(0, value / whole))
    return round(100 * fraction, 2)


def top(values: Iterable[float | None]) -> float | None:
    """Return the largest of the known values."""
    return max((value for value in values if value is not None), default=None)


def stacked(values: Sequence[float | None]) -> list[Box]:
    """Divide one bar among the values, side by side."""
    whole = sum(value for value in values if value)
    boxes = []
    end: float = 0
    for value in values:
        size = share(value, whole)
        end += size
        boxes.append(Box(round(end - size, 2), size))
    return boxes


def bands(values: Sequence[float], whole: float | None) -> list[Box]:
    """Stack values from the bottom of a chart, where `whole` would leave room for a mark above."""
    boxes = []
    below: float = 0
    for value in values:
        size = share(value, whole) * _STACK_SCALE
        below += size
        boxes.append(Box(round(100 - below, 2), round(size, 2)))
    return boxes


def slot(index: int, count: int, least: int = _MIN_BARS) -> Box:
    """Return the place of one of `count` columns, in a chart with room for at least `least`."""
    width = 100 / max(count, least)
    return Box(round(index * width, 3), round(width, 3))


def extent_ms(steps: Sequence[Bar]) -> float:
    """Return when the first chat and all its steps have ended. A span around it may last longer."""
    for outermost in steps:
        for step in outermost.walk():
            if step.kind == "chat":
                return max(_end_ms(inner) for inner in step.walk())
    return 0


def _end_ms(step: Bar) -> float:
    return step.start_ms + (step.ms or 0)


def bar(step: Bar, whole_ms: float) -> Box:
    """Return a step's place in the waterfall. Even the shortest step gets 1%, to be seen."""
    start = share(step.start_ms, whole_ms)
    end = share(_end_ms(step), whole_ms)
    return Box(min(start, 99), round(max(1, end - start), 2))


def dots(values: Sequence[float | None], whole: float | None) -> list[Dot]:
    """Return the points of a line chart. An unknown value leaves a gap in the line."""
    points = []
    previous = None
    for index, value in enumerate(values):
        if value is None:
            previous = None
            continue
        column = slot(index, len(values), least=1)
        x = round(column.start + column.size / 2, 2)
        y = round(_LINE_BOTTOM - _LINE_SCALE * share(value, whole), 2)
        points.append(Dot(x, y, joins=previous))
        previous = Dot(x, y, joins=None)
    return points


def layers(
    total: float | None, parts: Sequence[float | None], whole: float | None
) -> list[tuple[str, float]]:
    """Return the colours and heights of a stacked bar.

    Each layer is drawn over the one before, so the highest comes first.
    """
    heights = itertools.accumulate(part or 0 for part in parts)
    stack = [(f"series-{number}", share(height, whole)) for number, height in enumerate(heights, 1)]
    colour_of_the_rest = "other" if parts else "input"
    return [(colour_of_the_rest, share(total, whole)), *reversed(stack)]
