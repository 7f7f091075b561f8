"""What a loop is: tool calls in a row that bring nothing new, since each repeats a recent one or is in vain."""

import re
from collections import Counter, deque
from collections.abc import Hashable
from typing import Any, Literal

import msgspec
from msgspec import Struct

from otel_agent.protocols import loose

Vain = Literal["empty", "failed"]

_LONGEST_CYCLE = 8
_SAME_RUNS = 4
_CYCLE_ROUNDS = 3
_VAIN_RUNS = 5
_VAIN_RUNS_AT_ONCE = 10  # a model that asks for them together has not yet seen one fail
_MOST_SHORT_CHARACTERS = 300

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_LOOKS_UP = frozenset(
    _WORD.findall("grep rg search find query lookup look glob list ls get fetch read retrieve locate")
)
# To these, silence is success.
_ACTS = frozenset(
    _WORD.findall(
        """write edit save set put update delete remove create add insert send post log append apply patch move copy
        rename replace mkdir click type press scroll notify store record upload mark print emit publish commit close
        wait sleep lint check validate verify test tests format run exec execute bash shell sh cmd command terminal
        python"""
    )
)
_SEARCH_COMMAND = re.compile(r"\s*(git )?(grep|rg|ag|find|fd|locate) ")
_NOTHING_FOUND = re.compile(
    r"\b(no|0|zero) (\w+ ){0,2}(results?|match(es)?|hits?)\b|\bno (\w+ ){0,3}found\b|\b(nothing|not) found\b"
    r"|\bfound (nothing|no|0)\b|\b(could ?n[o']t|did ?n[o']t) find\b",
    re.IGNORECASE,
)
_ERROR = re.compile(
    r"\W*(error|\w+Error|\w*Exception|failed|an error occurred)\b(:| while| executing| calling)|Traceback \(",
    re.IGNORECASE,
)
_NOT_FINDINGS = ("errors", "warnings", "metadata", "filters")


class Run(Struct, frozen=True):
    """One tool call that has ended."""

    name: str
    signature: Hashable  # of its name, arguments and result; None if they are not known
    vain: Vain | None
    step: Hashable  # the same for those that one response asked for

    @staticmethod
    def of(name: str, arguments: Any, result: Any, failed: bool, step: Hashable) -> "Run":
        signature = hash(msgspec.json.encode((name, arguments, result), order="deterministic"))
        # On its way to the model, a result has become text.
        if type(result) is str and len(result) <= _MOST_SHORT_CHARACTERS:
            decoded = loose.decode(result)
            result = None if result in ("null", "None") else result if decoded is None else decoded
        if failed or reads_as_an_error(result):
            return Run(name, signature, "failed", step)
        return Run(name, signature, "empty" if _is_empty(name, arguments, result) else None, step)


def reads_as_an_error(result: Any) -> bool:
    """Most protocols cannot mark a result as a failure, so programs say it in words."""
    if type(result) is dict:
        return bool(result.get("error"))
    return type(result) is str and _ERROR.match(result[:_MOST_SHORT_CHARACTERS]) is not None


def _is_empty(name: str, arguments: Any, result: Any) -> bool:
    words = {word.lower() for word in _WORD.findall(name)}
    commands = (value for value in loose.obj(arguments).values() if type(value) is str)
    acts = not words.isdisjoint(_ACTS)
    looks_up = any(map(_SEARCH_COMMAND.match, commands)) if acts else not words.isdisjoint(_LOOKS_UP)
    if (acts and not looks_up) or result is None:
        return looks_up
    if type(result) is str:
        short = len(result) <= _MOST_SHORT_CHARACTERS and "\n" not in result.strip()
        return not result.strip() or (short and _NOTHING_FOUND.search(result) is not None)
    if type(result) is dict and result:
        held = [value for key, value in result.items() if type(value) in (list, dict) and key not in _NOT_FINDINGS]
        long = any(type(value) is str and len(value) > _MOST_SHORT_CHARACTERS for value in result.values())
        names_results = not {"results", "matches", "hits", "items", "rows", "data", "files", "documents"}.isdisjoint(
            result
        )
        return names_results and bool(held) and not any(held) and not long
    return result in ([], {})


class Streak:
    """Runs in a row that brought nothing new, with those that they repeat. `first` counts the runs before it."""

    def __init__(self, first: int) -> None:
        self.first, self.length = first, 0
        self.signatures: Counter[Hashable] = Counter()
        self._vain: Counter[str] = Counter()
        self._vain_steps: set[Hashable] = set()

    def add(self, run: Run) -> None:
        self.length += 1
        if run.signature is not None:
            self.signatures[run.signature] += 1
        if run.vain:
            self._vain[run.name] += 1
            self._vain_steps.add(run.step)

    @property
    def is_loop(self) -> bool:
        most, second, *_ = [count for _, count in self.signatures.most_common(2)] + [0, 0]
        enough = _VAIN_RUNS if len(self._vain_steps) > 1 else _VAIN_RUNS_AT_ONCE
        return most >= _SAME_RUNS or second >= _CYCLE_ROUNDS or max(self._vain.values(), default=0) >= enough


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
            self._streak = None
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
