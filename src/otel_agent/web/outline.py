"""Chooses what a page shows of a chat with thousands of steps. The rest loads on demand."""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from otel_agent.analysis.pages.chat_page import CallPoint
from otel_agent.analysis.pages.waterfall import Bar, fold_of

_MAX_SHOWN = 400
_MAX_SIDE_BY_SIDE = 100
_MAX_COLUMNS = 150


def shown(steps: list[Bar], chosen: str) -> list[Bar]:
    """Return the steps to show. In a long chat, only those that lead to the chosen one are open."""
    total = sum(1 for step in steps for _ in step.walk())
    if total <= _MAX_SHOWN:
        return steps
    return _opened(steps, chosen)


def _opened(steps: list[Bar], chosen: str) -> list[Bar]:
    """Return one level of the outline. If it has too many steps, runs of them are folded."""
    per_fold = 1
    while len(steps) > per_fold * _MAX_SIDE_BY_SIDE:
        per_fold *= _MAX_SIDE_BY_SIDE
    if per_fold > 1:
        starts = range(0, len(steps), per_fold)
        steps = [_fold(steps[start : start + per_fold]) for start in starts]
    return [_open_or_closed(step, chosen) for step in steps]


def _open_or_closed(step: Bar, chosen: str) -> Bar:
    """Open a step that holds the chosen one, and close any other.

    A closed fold becomes a link to its first step.
    """
    if any(inner.key == chosen for inner in step.walk()):
        return replace(step, steps=_opened(step.steps, chosen))
    if step.kind == "fold":
        first_step = next(inner for inner in step.walk() if inner.kind != "fold")
        return replace(step, key=first_step.key, steps=[])
    return replace(step, steps=[])


def _fold(steps: list[Bar]) -> Bar:
    """Return one bar that stands for a run of steps, with a note that names its first call."""
    fold = fold_of(steps, f"{len(steps):,} steps")
    calls = [step for step in fold.walk() if step.kind == "call"]
    fold.key = f"part-{len(steps)}-{steps[0].key}"
    fold.note = f"from {calls[0].note}" if calls else ""
    fold.failed = any(step.failed for step in steps)
    return fold


def columns(calls: Sequence[CallPoint], figure: str) -> list[CallPoint]:
    """Return the calls to chart. Of those that share a column, the largest by `figure` is shown."""
    if not calls:
        return []
    per_column = math.ceil(len(calls) / _MAX_COLUMNS)
    groups = [calls[start : start + per_column] for start in range(0, len(calls), per_column)]
    return [max(group, key=lambda call: getattr(call, figure) or 0) for group in groups]
