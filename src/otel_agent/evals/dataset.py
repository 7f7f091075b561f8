"""The types that a file of scenarios is read into."""

from typing import Any

from msgspec import Struct

# In the input of a turn, these stand for the conversation's id and for its earlier turns.
SESSION_PLACEHOLDER = "$session"
HISTORY_PLACEHOLDER = "$history"


class ToolUse(Struct):
    """A tool call that an expectation names."""

    name: str
    arguments: dict[str, Any] = {}  # the real call may have more


class Expectations(Struct):
    """What a scenario or a turn should do, by the name of each expectation."""

    hard: dict[str, Any] = {}  # one that is not met fails the scenario
    soft: dict[str, Any] = {}  # one that is not met only gives a warning


class Turn(Struct):
    """One input to the agent, and what the agent should do with it."""

    input: Any
    expectations: Expectations


class Scenario(Struct):
    """One test of an agent. A scenario that was written with `input` has a single turn."""

    id: str
    name: str | None
    categories: list[str]
    enabled: bool
    target: str | None  # the agent to test: a function as module:name, or an application's URL
    turns: list[Turn]
    is_conversation: bool  # it was written with `turns`
    expectations: Expectations  # of the whole trace, and of the last answer

    def expected_items(self, name: str) -> list[Any]:
        """Return every item of one expectation, hard or soft, in the scenario and its turns."""
        everywhere = [self.expectations] + [turn.expectations for turn in self.turns]
        items = []
        for expectations in everywhere:
            items += expectations.hard.get(name, [])
            items += expectations.soft.get(name, [])
        return items


class Dataset(Struct):
    """A file of scenarios."""

    id: str
    target: str | None  # the agent to test: a function as module:name, or an application's URL
    scenarios: list[Scenario]
