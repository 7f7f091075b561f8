"""What a loop is: steps that repeat recent ones, or that one tool takes in vain again and again."""

import re
from collections import deque
from collections.abc import Hashable, Sequence
from fnmatch import fnmatchcase
from typing import Any

import msgspec
from msgspec import Struct

from otel_agent.rules import tool_results
from otel_agent.rules.tool_results import NoResult, Purpose

REJECTED, REPEATED = (
    "(rejected reply)",
    "(repeated reply)",
)  # the names of steps in which no tool ran

_MAX_CYCLE_LENGTH = 8
_SAME_STEPS = 3
_MAX_NEWS = 4  # new steps between the first and the last of those
_VAIN_STEPS = 5

_NOT_THE_VALUE = re.compile(rb"<\d+ bytes>| at 0x[0-9a-f]+>")  # how we record what has no JSON form
_TIMING = re.compile(rb"\d+\.\d+ ?(s|ms|seconds)\b")
_TIMING_REACH = 200  # from the end, where a program says how long it took
_WORD = re.compile(rb"\w+")
_MAX_EDIT_BYTES = 20_000


class Step(Struct, frozen=True):
    """An action and its result, reduced to what is compared."""

    name: str
    turn: Hashable  # the same for the steps that one reply asked for
    action: int | None = None  # a hash, like the next two; None if it is not known
    result: int | None = None
    words: int | None = None  # of an edit, in any order: the edit that takes it back has the same
    vain: NoResult | None = None
    purpose: Purpose = "other"

    @staticmethod
    def of_tool(name: str, arguments: Any, result: Any, failed: bool, turn: Hashable) -> "Step":
        given, got = (
            msgspec.json.encode(value, order="deterministic") for value in (arguments, result)
        )
        vain, purpose = (
            tool_results.judge(name, arguments, result, failed),
            tool_results.purpose(name, arguments),
        )
        if _NOT_THE_VALUE.search(given) or _NOT_THE_VALUE.search(got):
            return Step(name, turn, vain=vain, purpose=purpose)
        is_edit = purpose == "changes" and len(given) <= _MAX_EDIT_BYTES
        words = hash((name, *sorted(_WORD.findall(given)))) if is_edit else None
        outcome = hash((_TIMING.sub(b"", got[-_TIMING_REACH:]).strip(), got[:-_TIMING_REACH]))
        return Step(name, turn, hash((name, given)), outcome, words, vain, purpose)

    @staticmethod
    def of_words(reply: str, follow_up: str, is_rejection: bool, turn: Hashable) -> "Step":
        """No tool is known to have run. Rejected replies count as the same, however they differ."""
        if is_rejection:
            return Step(REJECTED, turn, hash(REJECTED), hash(REJECTED), vain="failed")
        return Step(REPEATED, turn, hash(reply.strip()), hash(follow_up.strip()))

    @property
    def signature(self) -> Hashable:
        return None if self.action is None else (self.action, self.result)


class Series:
    """Steps that are the same, or that one tool took in vain. `places` counts them among all the steps, from 0."""

    def __init__(self) -> None:
        self.places: list[int] = []

    @property
    def repeats(self) -> int:
        return len(self.places)

    @property
    def is_loop(self) -> bool:
        return self.repeats >= _SAME_STEPS


class _VainSeries(Series):
    def __init__(self) -> None:
        super().__init__()
        self._halves = 0
        self._turns: set[Hashable] = set()
        self._results: set[int | None] = set()

    def add(self, step: Step, place: int) -> None:
        """Code that fails in a new way each time is being debugged, which is a weaker sign."""
        is_new_error = (
            step.vain == "failed"
            and tool_results.runs_code(step.name)
            and step.result not in self._results
        )
        self._halves += 1 if step.vain == "bare" or (is_new_error and self.places) else 2
        self.places.append(place)
        self._turns.add(step.turn)
        self._results.add(step.result)

    @property
    def repeats(self) -> int:
        # A model that asks for them together has not yet seen one fail.
        return self._halves // (2 if len(self._turns) > 1 else 4)

    @property
    def is_loop(self) -> bool:
        return self.repeats >= _VAIN_STEPS


class _Seen(Struct):
    step: Step
    series: (
        Series | None
    )  # None once something has changed, so that the same again would be no repeat
    news: int  # how many new steps there had been
    news_before: int  # between the one before it in its series, and it


class Watch:
    """Follows the steps of one conversation."""

    def __init__(self, ignored: Sequence[str] = ()) -> None:
        """`ignored` are patterns for the names of tools that are meant to repeat."""
        self._ignored = ignored
        self._recent: deque[_Seen] = deque(maxlen=_MAX_CYCLE_LENGTH)
        self._vain: dict[str, _VainSeries] = {}
        self._place, self._news = -1, 0

    def add(self, step: Step) -> list[Series]:
        """The series that this step is part of."""
        self._place += 1
        if any(fnmatchcase(step.name, pattern) for pattern in self._ignored):
            return []
        step = self._as_undo(step)
        same = [
            seen
            for seen in self._recent
            if step.action is not None and seen.step.action == step.action
        ]
        earlier = next((seen for seen in reversed(same) if seen.step.result == step.result), None)
        if earlier is None and step.purpose != "thinks":
            self._note_news(step, has_moved_on=bool(same))
        found = [self._repeat(step, earlier)]
        if step.vain:
            found.append(vain := self._vain.setdefault(step.name, _VainSeries()))
            vain.add(step, self._place)
        return found

    def new_request(self) -> None:
        """A person who asks again expects the same calls again, but not the same failures."""
        self._vain.clear()
        for seen in self._recent:
            seen.series = seen.series if seen.step.vain == "failed" else None

    def _as_undo(self, step: Step) -> Step:
        """Edits that each take back the edit before count as one and the same step."""
        last = next(
            (seen.step for seen in reversed(self._recent) if seen.step.words is not None), None
        )
        is_new = all(seen.step.action != step.action for seen in self._recent)
        if last and is_new and (step.words, step.result) == (last.words, last.result):
            return Step(
                step.name, step.turn, hash((step.name, "undo")), step.result, purpose="undoes"
            )
        return step

    def _note_news(self, step: Step, has_moved_on: bool) -> None:
        """`has_moved_on` says that the same action has had another result, as in paging or polling."""
        self._news += 1
        if step.vain:
            return
        self._vain.clear()
        for seen in self._recent:
            if seen.step.purpose == "undoes":
                continue
            is_rerun = step.purpose == "changes" and seen.step.purpose not in ("reads", "searches")
            if is_rerun or has_moved_on:
                seen.series = None

    def _repeat(self, step: Step, earlier: _Seen | None) -> Series:
        series, news = Series(), 0
        if earlier and earlier.series and (news := self._news - earlier.news) <= _MAX_NEWS:
            if news + earlier.news_before <= _MAX_NEWS:
                series = earlier.series
            else:
                series.places.append(earlier.series.places[-1])
        series.places.append(self._place)
        self._recent.append(_Seen(step, series, self._news, news if series.repeats > 1 else 0))
        return series
