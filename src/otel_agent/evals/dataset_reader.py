"""Turning the nodes of a file of scenarios into a `Dataset`."""

import functools
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, Literal

from yaml import MappingNode, Node, ScalarNode, SequenceNode

from otel_agent.analysis.findings import KINDS
from otel_agent.evals import yaml_mistakes
from otel_agent.evals.dataset import Dataset, Expectations, Scenario, ToolUse, Turn
from otel_agent.evals.yaml_nodes import MERGE_TAG, NULL_TAG, NodeReader, items
from otel_agent.settings import values

_KeyKind = Literal["field", "expectation", "part of a tool"]  # what messages call a mapping's keys

_MAX_ID_CHARACTERS = 200
_DATASET_FIELDS = ("dataset_id", "target", "scenarios")
_SCENARIO_FIELDS = (
    "id",
    "name",
    "categories",
    "enabled",
    "target",
    "input",
    "turns",
    "expectations",
)

# We look for a YAML mistake only where it could let a scenario pass. For example, a text that is
# cut short only makes `answer_not_contains` stricter.
_TEXT_MISTAKES = (yaml_mistakes.cut_short,)
_LIST_MISTAKES = (yaml_mistakes.several_in_one, yaml_mistakes.dash_without_space)
_UNWANTED_TOOL_MISTAKES = (*_LIST_MISTAKES, yaml_mistakes.several_tools)
_UNWANTED_ARGUMENT_MISTAKES = (yaml_mistakes.cut_short, yaml_mistakes.not_a_bool)
_MISTAKES_BY_KEY: dict[str, tuple[yaml_mistakes.Detector, ...]] = {
    "input": _TEXT_MISTAKES,
    "categories": _LIST_MISTAKES,
    "answer_contains": _TEXT_MISTAKES,
    "answer_not_contains": _LIST_MISTAKES,
    "answer_matches": _TEXT_MISTAKES,
    "judge": _TEXT_MISTAKES,
}


class DatasetReader:
    """Reads one file's nodes, and raises SetupError at the first mistake."""

    def __init__(self, path: Path) -> None:
        self._nodes = NodeReader(path)
        self._expectation_readers: dict[str, Callable[[Node], Any]] = {
            "tools_called": self._tools,
            "tools_called_in_order": self._tools,
            "tools_not_called": self._tools,
            "answer_contains": self._nodes.texts,
            "answer_not_contains": self._nodes.texts,
            "answer_matches": self._patterns,
            "max_tool_calls": functools.partial(self._limit, "max_tool_calls"),
            "max_llm_calls": functools.partial(self._limit, "max_llm_calls"),
            "max_tokens": functools.partial(self._limit, "max_tokens"),
            "max_cost_usd": functools.partial(self._limit, "max_cost_usd"),
            # No limit has this name, so it is read like another whole number.
            "max_latency_ms": functools.partial(self._limit, "max_tokens"),
            "no_findings": self._finding_kinds,
            "judge": self._nodes.texts,
            "check": self._nodes.texts,
        }

    def read(self, root: Node) -> Dataset:
        """Read the whole file."""
        fields = self._mapping(root, "field", _DATASET_FIELDS, required=("dataset_id", "scenarios"))
        return Dataset(
            id=self._id(fields["dataset_id"]),
            target=self._optional_text(fields, "target"),
            scenarios=self._scenarios(fields["scenarios"]),
        )

    def _scenarios(self, node: Node) -> list[Scenario]:
        """Read the list of scenarios, whose ids must differ."""
        if not isinstance(node, SequenceNode) or not node.value:
            problem = 'expected a list of scenarios, each starting with "- id:"'
            raise self._nodes.error(node, problem)
        scenarios: dict[str, Scenario] = {}
        for number, item in enumerate(node.value, 1):
            self._nodes.scenario = _name_in_messages(item, number)
            scenario = self._scenario(item)
            if scenario.id in scenarios:
                raise self._nodes.error(item, "an earlier scenario has the same id")
            scenarios[scenario.id] = scenario
        return list(scenarios.values())

    def _scenario(self, node: Node) -> Scenario:
        """Read one scenario, which has either an input or turns."""
        fields = self._mapping(node, "field", _SCENARIO_FIELDS, required=("id",))
        if "input" in fields and "turns" in fields:
            raise self._nodes.error(node, 'give "input" or "turns", not both')
        if "input" in fields:
            turns = [Turn(self._input(fields["input"]), Expectations())]
        elif "turns" in fields:
            turns = self._turns(fields["turns"])
        else:
            raise self._nodes.error(node, '"input" is missing')
        return Scenario(
            id=self._id(fields["id"]),
            name=self._optional_text(fields, "name"),
            categories=self._categories(fields.get("categories")),
            enabled=self._enabled(fields.get("enabled")),
            target=self._optional_text(fields, "target"),
            turns=turns,
            is_conversation="turns" in fields,
            expectations=self._expectations(fields.get("expectations")),
        )

    def _id(self, node: Node) -> str:
        text = self._nodes.text(node).strip()
        if len(text) > _MAX_ID_CHARACTERS or not text.isprintable():
            problem = f"an id is one line of at most {_MAX_ID_CHARACTERS} characters"
            raise self._nodes.error(node, problem)
        return text

    def _optional_text(self, fields: dict[str, Node], name: str) -> str | None:
        if name not in fields:
            return None
        return self._nodes.text(fields[name]).strip()

    def _categories(self, node: Node | None) -> list[str]:
        if node is None:
            return []
        return [name.strip() for name in self._nodes.texts(node)]

    def _enabled(self, node: Node | None) -> bool:
        if node is None:
            return True
        return self._nodes.parsed(node, values.read_boolean)

    def _turns(self, node: Node) -> list[Turn]:
        if not isinstance(node, SequenceNode) or not node.value:
            problem = 'expected a list of turns, each a text or starting with "- input:"'
            raise self._nodes.error(node, problem)
        self._nodes.reject_mistakes(node, _TEXT_MISTAKES)
        return [self._turn(item) for item in node.value]

    def _turn(self, node: Node) -> Turn:
        """Read one turn, which is a text or a mapping."""
        if isinstance(node, ScalarNode):
            self._nodes.reject_mistakes(node, _TEXT_MISTAKES)
            return Turn(self._nodes.text(node), Expectations())
        fields = self._mapping(node, "field", ("input", "expectations"), required=("input",))
        return Turn(self._input(fields["input"]), self._expectations(fields.get("expectations")))

    def _input(self, node: Node) -> Any:
        """Read an input. A single value is always text, even if it looks like a number."""
        if isinstance(node, ScalarNode):
            return node.value
        return self._nodes.json_value(node)

    def _expectations(self, node: Node | None) -> Expectations:
        """Read a mapping of expectations, and those under its `soft`."""
        readers = self._expectation_readers
        hard = self._mapping(node, "expectation", (*readers, "soft"))
        soft = self._mapping(hard.pop("soft", None), "expectation", readers)
        expectations = Expectations(
            hard={name: readers[name](value) for name, value in hard.items()},
            soft={name: readers[name](value) for name, value in soft.items()},
        )
        for name, value in hard.items():
            self._reject_mistakes_under(name, value)
        return expectations

    def _reject_mistakes_under(self, key: str, value: Node) -> None:
        """Refuse YAML that could let a scenario pass by accident, in a field or an expectation."""
        if key in _MISTAKES_BY_KEY:
            self._nodes.reject_mistakes_within(value, _MISTAKES_BY_KEY[key])
        elif key == "tools_not_called":
            for tool in items(value):
                self._nodes.reject_mistakes(tool, _UNWANTED_TOOL_MISTAKES)
                if isinstance(tool, MappingNode):
                    self._nodes.reject_mistakes_within(tool, _UNWANTED_ARGUMENT_MISTAKES)
        elif key in ("tools_called", "tools_called_in_order"):
            for tool in items(value):
                if isinstance(tool, MappingNode):
                    self._nodes.reject_mistakes_within(tool, _TEXT_MISTAKES)

    def _tools(self, node: Node) -> list[ToolUse]:
        return [self._tool(item) for item in items(node)]

    def _tool(self, node: Node) -> ToolUse:
        """Read a tool's name, or a mapping with its name and arguments."""
        if not isinstance(node, MappingNode):
            return ToolUse(self._bare_tool_name(node))
        fields = self._mapping(node, "part of a tool", ("name", "arguments"), required=("name",))
        arguments = {}
        if "arguments" in fields:
            arguments = self._nodes.json_value(fields["arguments"])
            if type(arguments) is not dict:
                problem = 'expected arguments, each as "name: value"'
                raise self._nodes.error(fields["arguments"], problem)
        return ToolUse(self._nodes.text(fields["name"]).strip(), arguments)

    def _bare_tool_name(self, node: Node) -> str:
        """Read a tool's name. Only YAML's quotes show that a comma in it is meant."""
        name = self._nodes.text(node).strip()
        is_from_json = not node.start_mark
        if "," in name and (is_from_json or yaml_mistakes.is_unquoted(node)):
            problem = f'for several tools, write a list: [{name}]; for one, write "{name}"'
            raise self._nodes.error(node, problem)
        return name

    def _patterns(self, node: Node) -> list[re.Pattern[str]]:
        patterns = []
        for item in items(node):
            if "\b" in self._nodes.text(item):
                raise self._nodes.error(item, r"in double quotes \b is a backspace; write \\b")
            patterns.append(self._nodes.parsed(item, re.compile))
        return patterns

    def _limit(self, limit_name: str, node: Node) -> Any:
        """Read a number by the rules of the limit that has this name."""
        return self._nodes.parsed(node, functools.partial(values.read_limit, limit_name))

    def _finding_kinds(self, node: Node) -> list[str]:
        """Read a list of kinds of finding. `true` stands for all kinds, and `false` for none."""
        names = self._nodes.texts(node)
        if len(names) == 1 and names[0].lower() in values.YES + values.NO:
            if values.read_boolean(names[0]):
                return list(KINDS)
            return []
        for name in names:
            if name not in KINDS:
                problem = values.unknown_name_message("kind of finding", name, KINDS)
                raise self._nodes.error(node, problem)
        return names

    def _mapping(
        self,
        node: Node | None,
        kind: _KeyKind,
        known: Collection[str],
        required: Collection[str] = (),
    ) -> dict[str, Node]:
        """Return the values of a mapping by their keys, with those that `<<` merges into it."""
        if node is None:
            return {}
        if not isinstance(node, MappingNode):
            problem = f'expected {kind}s, each as "name: value" with no dash before it'
            raise self._nodes.error(node, problem)

        own: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        for key, value in node.value:
            if key.tag == MERGE_TAG:
                for other in items(value):
                    merged = self._mapping(other, kind, known) | merged
            else:
                self._add_entry(own, key, value, kind, known)

        entries = merged | own
        for name in required:
            if name not in entries:
                raise self._nodes.error(node, f'"{name}" is missing')
        return entries

    def _add_entry(
        self,
        entries: dict[str, Node],
        key: Node,
        value: Node,
        kind: _KeyKind,
        known: Collection[str],
    ) -> None:
        """Check one key and value of a mapping, and add them to `entries`.

        A null counts as absent, except in an expectation, which must not vanish unnoticed.
        """
        name = self._nodes.text(key)
        if name not in known:
            raise self._nodes.error(key, self._describe_unknown_key(name, kind, known))
        if name in entries:
            raise self._nodes.error(key, f'"{name}" stands twice; put its values in one list')

        is_null = value.tag == NULL_TAG
        if kind == "expectation" and is_null and not value.value:
            problem = f'"{name}" has no value; text that starts with # needs quotes'
            raise self._nodes.error(key, problem)
        if kind == "expectation" or not is_null:
            entries[name] = value
        if kind == "field":
            self._reject_mistakes_under(name, value)

    def _describe_unknown_key(self, name: str, kind: _KeyKind, known: Collection[str]) -> str:
        if kind == "field" and name in self._expectation_readers:
            return f'"{name}" belongs under "expectations"'
        return values.unknown_name_message(kind, name, known)


def _name_in_messages(scenario: Node, number: int) -> str:
    """Return the id of a scenario that is yet to be checked, in quotes, or else its number."""
    if isinstance(scenario, MappingNode):
        for key, value in scenario.value:
            if key.value == "id" and isinstance(value, ScalarNode):
                return f'"{value.value}"'
    return str(number)
