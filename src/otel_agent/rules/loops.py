"""Detects loops: steps that repeat recent ones, or one tool that keeps giving no result."""

import re
from collections import deque
from collections.abc import Hashable, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

import msgspec
from msgspec import Struct

from otel_agent.rules import tool_purposes, tool_results, volatile
from otel_agent.rules.tool_purposes import Purpose
from otel_agent.rules.tool_results import NoResult

# The names of steps in which no tool ran
REJECTED = "(rejected reply)"
REPEATED = "(repeated reply)"

_MAX_CYCLE_LENGTH = 8
_MIN_SAME_STEPS = 3  # that make a loop
_MAX_NEW_STEPS_BETWEEN = 4  # the first and the last of those
_MIN_NO_RESULT_STEPS = 5  # that make a loop
_WEAK_WEIGHT = 0.5  # of a step that is only a weak sign of a loop

# How we record a value that has no JSON form: `<12 bytes>` or `<Page object at 0x7f3a>`
_PLACEHOLDER = re.compile(rb"<\d+ bytes>| at 0x[0-9a-f]+>")
_NUMBER = re.compile(r"\d+")
_WORD = re.compile(rb"\w+")
_MAX_EDIT_BYTES = 20_000


class Step(Struct, frozen=True):
    """Holds an action and its result, reduced to the hashes by which steps are compared."""

    name: str
    turn: Hashable  # the same for all steps that one reply asked for
    action: int | None = None  # a hash, or None if the action is not known
    result: int | None = None  # likewise
    # For an edit, a hash of its words in any order. The edit that takes it back has the same.
    words: int | None = None
    no_result: NoResult | None = None  # why the step gave no result
    purpose: Purpose = "other"
    sent_along: int | None = None  # see the function of that name

    @staticmethod
    def of_tool(name: str, arguments: Any, result: Any, failed: bool, turn: Hashable) -> "Step":
        """Return the step for a tool call. `failed` says that the tool is known to have failed."""
        arguments_json = msgspec.json.encode(arguments, order="deterministic")
        result_json = msgspec.json.encode(result, order="deterministic")
        no_result = tool_results.no_result_kind(name, arguments, result, failed=failed)
        purpose = tool_purposes.of_call(name, arguments)
        if _PLACEHOLDER.search(arguments_json) or _PLACEHOLDER.search(result_json):
            return Step(name, turn, no_result=no_result, purpose=purpose)  # it cannot be compared
        stable_result = volatile.stable_result(name, result)
        words = None
        if purpose == "changes" and len(arguments_json) <= _MAX_EDIT_BYTES:
            words = hash((name, *sorted(_WORD.findall(arguments_json))))
        return Step(
            name,
            turn,
            action=hash((name, arguments_json)),
            result=hash(msgspec.json.encode(stable_result, order="deterministic")),
            words=words,
            no_result=no_result,
            purpose=purpose,
        )

    @staticmethod
    def of_reply(reply: str, follow_up: str, is_rejection: bool, turn: Hashable) -> "Step":
        """Return the step for a reply after which no tool is known to have run.

        All rejected replies count as the same, however they differ.
        """
        if is_rejection:
            return Step(
                REJECTED, turn, action=hash(REJECTED), result=hash(REJECTED), no_result="failed"
            )
        return Step(
            REPEATED,
            turn,
            action=hash(reply.strip()),
            result=hash(str(volatile.stable_part(follow_up))),
        )

    @property
    def signature(self) -> Hashable:
        """Return a value that equal steps share, or None if the action is not known."""
        if self.action is None:
            return None
        return (self.action, self.result)


def sent_along(texts: Iterable[str], attachments: Iterable[Hashable]) -> int | None:
    """Hash what a program has sent beside a result, such as a screenshot. Return None if nothing.

    The numbers in its words are left out, as it may count its steps there.
    """
    parts = [*(_NUMBER.sub("", text) for text in texts if text), *attachments]
    if not parts:
        return None
    return hash(tuple(parts))


class Series:
    """Collects steps that are the same. `places` has their indexes among all the steps."""

    def __init__(self) -> None:
        self.places: list[int] = []

    @property
    def repeats(self) -> int:
        """Return how many steps count towards a loop."""
        return len(self.places)

    @property
    def is_loop(self) -> bool:
        return self.repeats >= _MIN_SAME_STEPS


class _NoResultSeries(Series):
    """Collects the steps in which one tool failed or found nothing, whatever its arguments."""

    def __init__(self) -> None:
        super().__init__()
        self._weight = 0.0
        self._turns: set[Hashable] = set()
        self._results: set[int | None] = set()

    def add(self, step: Step, place: int) -> None:
        if step.no_result == "bare" or self._is_debugging(step):
            self._weight += _WEAK_WEIGHT
        else:
            self._weight += 1
        self.places.append(place)
        self._turns.add(step.turn)
        self._results.add(step.result)

    @property
    def repeats(self) -> int:
        if len(self._turns) > 1:
            return int(self._weight)
        # A model that asks for all the steps in one reply has not yet seen one fail.
        return int(self._weight * _WEAK_WEIGHT)

    @property
    def is_loop(self) -> bool:
        return self.repeats >= _MIN_NO_RESULT_STEPS

    def _is_debugging(self, step: Step) -> bool:
        """Return whether the model's code has failed again, but in a new way."""
        if not self.places or step.no_result != "failed":
            return False
        return tool_results.runs_code(step.name) and step.result not in self._results


class _RecentStep(Struct):
    """Holds a step that a later one may repeat. A "new" step is one that repeats none."""

    step: Step
    # None once something has changed, so that the same step again would be no repeat
    series: Series | None
    new_steps_so_far: int
    new_steps_in_gap: int  # between the previous step of its series and this one


class LoopDetector:
    """Follows the steps of one conversation, and sorts them into series that may be loops."""

    def __init__(self, ignored: Sequence[str] = ()) -> None:
        """Start with no steps. `ignored` has patterns for the names of tools that may repeat."""
        self._ignored = ignored
        self._recent: deque[_RecentStep] = deque(maxlen=_MAX_CYCLE_LENGTH)
        self._no_results_by_tool: dict[str, _NoResultSeries] = {}
        self._place = -1  # the index of the latest step
        self._new_steps = 0
        self._sent_along: deque[int] = deque(maxlen=_MAX_CYCLE_LENGTH)

    def note_sent_along(self, digest: int | None) -> None:
        """End all series if something new came with a result, which makes that a new result."""
        if digest is None:
            return
        if self._sent_along and digest not in self._sent_along:
            self._no_results_by_tool.clear()
            for recent in self._recent:
                recent.series = None
        self._sent_along.append(digest)

    def add(self, step: Step) -> list[Series]:
        """Add the next step, and return each series that it is part of."""
        self._place += 1
        self.note_sent_along(step.sent_along)
        if any(fnmatchcase(step.name, pattern) for pattern in self._ignored):
            return []
        if self._takes_back_the_last_edit(step):
            # All such edits count as one and the same step.
            undo = hash((step.name, "undo"))
            step = Step(step.name, step.turn, action=undo, result=step.result, purpose="undoes")
        same_actions = self._with_action_of(step)
        repeated = _latest_with_result(same_actions, step.result)
        if repeated is None and step.purpose != "thinks":
            self._note_new_step(step, has_new_result=bool(same_actions))
        found = [self._add_to_series(step, repeated)]
        if step.no_result:
            no_results = self._no_results_by_tool.setdefault(step.name, _NoResultSeries())
            no_results.add(step, self._place)
            found.append(no_results)
        return found

    def new_request(self) -> None:
        """End the series at a person's new request, apart from those of repeated failures.

        A person who asks again expects the same calls again, but not the same failures.
        """
        self._no_results_by_tool.clear()
        for recent in self._recent:
            if recent.step.no_result != "failed":
                recent.series = None

    def _with_action_of(self, step: Step) -> list[_RecentStep]:
        """Return the recent steps that are known to have the same action."""
        if step.action is None:
            return []
        return [recent for recent in self._recent if recent.step.action == step.action]

    def _takes_back_the_last_edit(self, step: Step) -> bool:
        """Return whether a step is a new edit with the words and the result of the last edit."""
        edits = [recent.step for recent in self._recent if recent.step.words is not None]
        if not edits or any(recent.step.action == step.action for recent in self._recent):
            return False
        return step.words == edits[-1].words and step.result == edits[-1].result

    def _note_new_step(self, step: Step, *, has_new_result: bool) -> None:
        """Count a step that repeats none, and end the series that its progress makes harmless.

        `has_new_result` says that a recent action now has another result, as in paging or polling.
        """
        self._new_steps += 1
        if step.no_result:
            return
        self._no_results_by_tool.clear()
        for recent in self._recent:
            purpose = recent.step.purpose
            if purpose == "undoes":
                continue
            # After a change, it makes sense to run a test again.
            is_worth_rerunning = step.purpose == "changes" and purpose not in ("reads", "searches")
            if is_worth_rerunning or has_new_result:
                recent.series = None

    def _add_to_series(self, step: Step, repeated: _RecentStep | None) -> Series:
        """Add a step to the series of the step that it repeats, or start a new series."""
        series = Series()
        gap = 0
        if repeated and repeated.series:
            new_steps_since = self._new_steps - repeated.new_steps_so_far
            if new_steps_since <= _MAX_NEW_STEPS_BETWEEN:
                gap = new_steps_since
                if gap + repeated.new_steps_in_gap <= _MAX_NEW_STEPS_BETWEEN:
                    series = repeated.series
                else:  # the earlier steps of that series are too far back
                    series.places.append(repeated.series.places[-1])
        series.places.append(self._place)
        self._recent.append(
            _RecentStep(step, series, new_steps_so_far=self._new_steps, new_steps_in_gap=gap)
        )
        return series


def _latest_with_result(steps: list[_RecentStep], result: int | None) -> _RecentStep | None:
    for recent in reversed(steps):
        if recent.step.result == result:
            return recent
    return None
