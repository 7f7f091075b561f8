"""What a loop is: tool calls in a row that bring nothing new, since each repeats a recent one or is in vain."""

import re
from collections import Counter, deque
from collections.abc import Hashable
from typing import Any

import msgspec
from msgspec import Struct

from otel_agent import results

_LONGEST_CYCLE = 8
_SAME_RUNS = 4
_CYCLE_ROUNDS = 3
_VAIN_RUNS = 5
_VAIN_RUNS_AT_ONCE = 10  # a model that asks for them together has not yet seen one fail

_NOT_THE_VALUE = re.compile(rb"<\d+ bytes>| at 0x[0-9a-f]+>")  # how we record what has no JSON form
_TIMING = re.compile(rb"\d+\.\d+ ?(s|ms|seconds)\b")
_TIMING_REACH = 200  # from the end, where a program says how long it took


class Run(Struct, frozen=True):
    """One tool call that has ended."""

    name: str
    signature: Hashable  # of its name, arguments and result; None if they are not known
    vain: results.Vain | None
    step: Hashable  # the same for those that one response asked for

    @staticmethod
    def of(name: str, arguments: Any, result: Any, failed: bool, step: Hashable) -> "Run":
        given, got = (msgspec.json.encode(value, order="deterministic") for value in (arguments, result))
        known = not (_NOT_THE_VALUE.search(given) or _NOT_THE_VALUE.search(got))
        signature = hash((name, given, _TIMING.sub(b"", got[-_TIMING_REACH:]).strip(), got[:-_TIMING_REACH]))
        return Run(
            name, signature if known else None, "failed" if failed else results.judge(name, arguments, result), step
        )

    @property
    def only_thinks(self) -> bool:
        return results.purpose(self.name) == "thinks"


class Streak:
    """Runs in a row that brought nothing new, with those that they repeat. `first` counts the runs before it."""

    def __init__(self, first: int) -> None:
        self.first, self.length = first, 0
        self.signatures: Counter[Hashable] = Counter()
        self._vain: Counter[str] = Counter()  # in halves
        self._vain_steps: set[Hashable] = set()

    def add(self, run: Run) -> None:
        self.length += 1
        if run.signature is not None:
            self.signatures[run.signature] += 1
        if run.vain:
            self._vain[run.name] += 1 if run.vain == "bare" else 2
            self._vain_steps.add(run.step)

    @property
    def repeats(self) -> int:
        """The most runs that were the same, or of one tool and in vain. Weaker signs count half, as in `is_loop`."""
        vain = max(self._vain.values(), default=0) // (2 if len(self._vain_steps) > 1 else 4)
        return max(vain, *self.signatures.values(), 0)

    @property
    def is_loop(self) -> bool:
        most, second, *_ = [count for _, count in self.signatures.most_common(2)] + [0, 0]
        enough = _VAIN_RUNS if len(self._vain_steps) > 1 else _VAIN_RUNS_AT_ONCE
        return most >= _SAME_RUNS or second >= _CYCLE_ROUNDS or max(self._vain.values(), default=0) >= 2 * enough


class Watch:
    """Follows the tool calls of one chat."""

    def __init__(self) -> None:
        self._recent: deque[Run] = deque(maxlen=_LONGEST_CYCLE)
        self._seen = 0
        self._streak: Streak | None = None

    def add(self, run: Run) -> Streak | None:
        """The streak that this run is part of."""
        recent = list(self._recent)
        same = (
            i
            for i in reversed(range(len(recent)))
            if run.signature is not None and recent[i].signature == run.signature
        )
        repeated = next(same, None)
        if repeated is None and not run.vain:
            self._streak = self._streak if run.only_thinks else None
        elif self._streak is None:
            earlier = [] if repeated is None else recent[repeated:]
            self._streak = Streak(self._seen - len(earlier))
            for one in earlier:
                self._streak.add(one)
        if self._streak:
            self._streak.add(run)
        self._recent.append(run)
        self._seen += 1
        return self._streak
