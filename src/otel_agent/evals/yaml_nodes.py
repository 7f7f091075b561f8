"""Reading values out of YAML nodes.

We work on nodes and not on loaded values, so that `no` and `007` stay the text that was typed, and
so that a mistake can name its line.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from otel_agent.evals.errors import SetupError
from otel_agent.evals.yaml_mistakes import Detector

T = TypeVar("T")

NULL_TAG = "tag:yaml.org,2002:null"
MERGE_TAG = "tag:yaml.org,2002:merge"  # of the key in `<<: *defaults`


def children(node: Node) -> Iterator[Node]:
    """Yield the items of a list, or the keys and values of a mapping."""
    if isinstance(node, SequenceNode):
        yield from node.value
    elif isinstance(node, MappingNode):
        for key, value in node.value:
            yield key
            yield value


def items(node: Node) -> list[Node]:
    """Return the items of a list. Any other value stands for a list that holds only that value."""
    if isinstance(node, SequenceNode):
        return list(node.value)
    return [node]


class NodeReader:
    """Reads the nodes of one file, and raises SetupError with the place of a mistake."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.scenario: str | None = None  # how messages name the scenario that is being read

    def error(self, node: Node, problem: str) -> SetupError:
        """Return an error that names the file, the line and the scenario."""
        place = str(self._path)
        if node.start_mark:  # nodes that came from JSON have no line
            place += f", line {node.start_mark.line + 1}"
        if self.scenario is not None:
            place += f", scenario {self.scenario}"
        return SetupError(f"{place}: {problem}")

    def text(self, node: Node) -> str:
        """Return a value as the text that was typed. It must not be blank."""
        if not isinstance(node, ScalarNode) or not node.value.strip():
            problem = "expected some text; put it in quotes if it has a colon, a # or brackets"
            raise self.error(node, problem)
        return str(node.value)

    def texts(self, node: Node) -> list[str]:
        """Return a list of texts, for which one text may stand."""
        return [self.text(item) for item in items(node)]

    def parsed(self, node: Node, parse: Callable[[str], T]) -> T:
        """Return what `parse` makes of a node's text."""
        try:
            return parse(self.text(node))
        except ValueError as error:
            raise self.error(node, str(error)) from None
        except re.error as error:
            raise self.error(node, f"not a regular expression: {error}") from None

    def json_value(self, node: Node) -> Any:
        """Return a node as a JSON value. YAML's other types, such as dates and `no`, stay text."""
        if isinstance(node, SequenceNode):
            return [self.json_value(item) for item in node.value]
        if isinstance(node, MappingNode):
            return self._json_object(node)
        if node.tag.endswith(":str"):
            return node.value
        try:
            return msgspec.json.decode(node.value.lower() or "null")
        except msgspec.DecodeError:
            if node.tag == NULL_TAG:
                return None
            return node.value

    def _json_object(self, node: MappingNode) -> dict[str, Any]:
        """Return a mapping as a dict. Its own keys win, and then those that were merged first."""
        merged = []
        for key, value in node.value:
            if key.tag == MERGE_TAG:
                merged += [self._merged_object(item) for item in items(value)]
        own = {
            self.text(key): self.json_value(value)
            for key, value in node.value
            if key.tag != MERGE_TAG
        }
        inherited: dict[str, Any] = {}
        for mapping in reversed(merged):
            inherited.update(mapping)
        return inherited | own

    def _merged_object(self, node: Node) -> dict[str, Any]:
        value = self.json_value(node)
        if not isinstance(value, dict):
            raise self.error(node, '"<<" can merge only mappings')
        return value

    def reject_mistakes(self, node: Node, detectors: Sequence[Detector]) -> None:
        """Raise the first mistake that a detector finds in this node."""
        for detect in detectors:
            problem = detect(node)
            if problem:
                raise self.error(node, problem)

    def reject_mistakes_within(self, node: Node, detectors: Sequence[Detector]) -> None:
        """Raise the first mistake that a detector finds in this node, or in any node inside it."""
        self.reject_mistakes(node, detectors)
        for child in children(node):
            self.reject_mistakes_within(child, detectors)
