"""Reading a file of scenarios. All of it is checked before any of it runs."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec
import yaml
from msgspec import Struct
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from otel_agent.analysis.findings import KINDS
from otel_agent.evals import yaml_mistakes
from otel_agent.settings import values

MAX_BYTES = 8 << 20
_MAX_VALUES = 1_000_000  # with aliases spelled out
_MAX_ID_CHARACTERS = 200
# Where a slip could let a scenario pass. A shorter text only makes `answer_not_contains` stricter, for example.
_SLIPS: dict[str, tuple[Callable[[Node], str | None], ...]] = {
    **dict.fromkeys(
        ("input", "answer_contains", "answer_matches", "judge", "arguments"),
        (yaml_mistakes.cut_short,),
    ),
    **dict.fromkeys(
        ("categories", "answer_not_contains"),
        (yaml_mistakes.several_in_one, yaml_mistakes.dash_without_space),
    ),
    "unwanted tool": (
        yaml_mistakes.several_in_one,
        yaml_mistakes.dash_without_space,
        yaml_mistakes.several_tools,
    ),
    "unwanted arguments": (yaml_mistakes.cut_short, yaml_mistakes.not_a_bool),
}
_NULL, _MERGE = "tag:yaml.org,2002:null", "tag:yaml.org,2002:merge"


class Mistake(Exception):
    """The message says where it is, and what to do."""


class ToolUse(Struct):
    name: str
    arguments: dict[str, Any] = {}  # the call may have more


class Turn(Struct):
    input: Any
    expectations: dict[str, Any] = {}
    soft: dict[str, Any] = {}


class Scenario(Struct):
    id: str
    name: str | None
    categories: list[str]
    enabled: bool
    target: str | None
    turns: list[Turn]
    is_conversation: bool  # it was written with `turns`
    expectations: dict[str, Any]  # of the whole trace, and the last answer
    soft: dict[str, Any]

    def expects(self, name: str) -> list[Any]:
        """Every item of this expectation, in any turn."""
        parts: list[Scenario | Turn] = [self, *self.turns]
        everywhere = (some for part in parts for some in (part.expectations, part.soft))
        return [item for some in everywhere for item in some.get(name, ())]


class Dataset(Struct):
    id: str
    target: str | None
    scenarios: list[Scenario]


def load(path: Path) -> Dataset:
    """Raises Mistake."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise Mistake(f"{path}: it is over the limit of {MAX_BYTES >> 20} MiB")
        if path.suffix.lower() == ".json":
            document = json.loads(data, object_pairs_hook=_without_repeats)
            root: Node | None = yaml.representer.SafeRepresenter(sort_keys=False).represent_data(
                document
            )
        else:
            root = yaml.compose(data, yaml.SafeLoader)
        if root is None:
            raise Mistake(f"{path}: it is empty")
        return _Reader(path).dataset(root)
    except OSError as error:
        raise Mistake(f"{path}: {error.strerror}") from None
    except (yaml.reader.ReaderError, UnicodeError):
        raise Mistake(f"{path}: it is not UTF-8 text; save it as UTF-8") from None
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        place = f", line {mark.line + 1}" if mark else ""
        advice = (
            "indent with spaces"
            if "'\\t'" in str(error.problem)
            else "check the indentation and the quotes"
        )
        raise Mistake(f"{path}{place}: {error.problem}; {advice}") from None
    except json.JSONDecodeError as error:
        raise Mistake(
            f"{path}, line {error.lineno}: it is not JSON ({error.msg.lower()})"
        ) from None
    except RecursionError:
        raise Mistake(f"{path}: it is nested too deeply, or contains itself") from None
    except ValueError as error:
        raise Mistake(f"{path}: {error}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in pairs:
        if name in found:
            raise ValueError(f'"{name}" stands twice in one object; put its values in one list')
        found[name] = value
    return found


class _Reader:
    """It works on nodes, so that `no` and `007` stay the text that was typed, and a mistake has its line."""

    def __init__(self, path: Path) -> None:
        self._path, self._scenario, self._values = path, "", 0
        self._expectations: dict[str, Callable[[Node], Any]] = {
            "tools_called": self._each(self._tool),
            "tools_called_in_order": self._each(self._tool),
            "tools_not_called": self._each(self._tool),
            "answer_contains": self._each(self._text),
            "answer_not_contains": self._each(self._text),
            "answer_matches": self._each(self._pattern),
            "max_tool_calls": self._amount("max_tool_calls"),
            "max_llm_calls": self._amount("max_llm_calls"),
            "max_tokens": self._amount("max_tokens"),
            "max_cost_usd": self._amount("max_cost_usd"),
            "max_latency_ms": self._amount("max_tokens"),
            "no_findings": self._kinds,
            "judge": self._each(self._text),
            "check": self._each(self._text),
        }

    def dataset(self, root: Node) -> Dataset:
        self._count(root)
        fields = self._fields(
            root, "field", ("dataset_id", "target", "scenarios"), ("dataset_id", "scenarios")
        )
        dataset = Dataset(self._id(fields["dataset_id"]), self._optional(fields, "target"), [])
        if not isinstance(listed := fields["scenarios"], SequenceNode) or not listed.value:
            raise self._mistake(listed, 'expected a list of scenarios, each starting with "- id:"')
        taken = set()
        for number, node in enumerate(listed.value, 1):
            pairs = node.value if isinstance(node, MappingNode) else ()
            named = (
                f'"{value.value}"'
                for key, value in pairs
                if key.value == "id" and isinstance(value, ScalarNode)
            )
            self._scenario = f", scenario {next(named, number)}"
            dataset.scenarios.append(scenario := self._one(node))
            if scenario.id in taken:
                raise self._mistake(node, "an earlier scenario has the same id")
            taken.add(scenario.id)
        return dataset

    def _one(self, node: Node) -> Scenario:
        names = ("id", "name", "categories", "enabled", "target", "input", "turns", "expectations")
        fields = self._fields(node, "field", names, ("id",))
        if ("input" in fields) == ("turns" in fields):
            raise self._mistake(
                node,
                'give "input" or "turns", not both' if "input" in fields else '"input" is missing',
            )
        turns = (
            [Turn(self._input(fields["input"]))]
            if "input" in fields
            else self._turns(fields["turns"])
        )
        return Scenario(
            self._id(fields["id"]),
            self._optional(fields, "name"),
            [name.strip() for name in self._each(self._text)(fields["categories"])]
            if "categories" in fields
            else [],
            self._read(values.read_boolean, fields["enabled"]) if "enabled" in fields else True,
            *(self._optional(fields, "target"), turns, "turns" in fields),
            *self._hard_and_soft(fields.get("expectations")),
        )

    def _turns(self, listed: Node) -> list[Turn]:
        if not isinstance(listed, SequenceNode) or not listed.value:
            raise self._mistake(
                listed, 'expected a list of turns, each a text or starting with "- input:"'
            )
        self._question("input", listed, deep=False)
        turns = []
        for node in listed.value:
            if isinstance(node, ScalarNode):
                self._question("input", node)
                turns.append(Turn(self._text(node)))
            else:
                fields = self._fields(node, "field", ("input", "expectations"), ("input",))
                turns.append(
                    Turn(
                        self._input(fields["input"]),
                        *self._hard_and_soft(fields.get("expectations")),
                    )
                )
        return turns

    def _input(self, node: Node) -> Any:
        return node.value if isinstance(node, ScalarNode) else self._data(node)

    def _hard_and_soft(self, node: Node | None) -> tuple[dict[str, Any], dict[str, Any]]:
        hard = self._fields(node, "expectation", (*self._expectations, "soft"))
        soft = self._fields(hard.pop("soft", None), "expectation", self._expectations)
        read = [
            {name: self._expectations[name](value) for name, value in some.items()}
            for some in (hard, soft)
        ]
        for name, value in hard.items():
            self._question(name, value)
            for tool in self._items(value) if name.startswith("tools_") else ():
                if name == "tools_not_called":
                    self._question("unwanted tool", tool, deep=False)
                if isinstance(tool, MappingNode):
                    self._question(
                        "unwanted arguments" if name == "tools_not_called" else "arguments", tool
                    )
        return read[0], read[1]

    def _question(self, name: str, node: Node, *, deep: bool = True) -> None:
        for slip in _SLIPS.get(name, ()):
            if problem := slip(node):
                raise self._mistake(node, problem)
        for inner in _children(node) if deep and name in _SLIPS else ():
            self._question(name, inner)

    def _fields(
        self, node: Node | None, kind: str, known: Iterable[str], needed: Iterable[str] = ()
    ) -> dict[str, Node]:
        if node is None:
            return {}
        if not isinstance(node, MappingNode):
            raise self._mistake(
                node, f'expected {kind}s, each as "name: value" with no dash before it'
            )
        fields: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        for key, value in node.value:
            if key.tag == _MERGE:
                for other in self._items(value):
                    merged = self._fields(other, kind, known) | merged
            elif (name := self._text(key)) not in known:
                misplaced = kind == "field" and name in self._expectations
                problem = (
                    f'"{name}" belongs under "expectations"'
                    if misplaced
                    else values.unknown_name_message(kind, name, known)
                )
                raise self._mistake(key, problem)
            elif name in fields:
                raise self._mistake(key, f'"{name}" stands twice; put its values in one list')
            elif value.tag == _NULL and not value.value and kind == "expectation":
                raise self._mistake(
                    key, f'"{name}" has no value; text that starts with # needs quotes'
                )
            elif value.tag != _NULL or kind == "expectation":
                fields[name] = value
            if kind == "field":
                self._question(key.value if key.tag != _MERGE else "", value)
        fields = merged | fields
        for name in needed:
            if name not in fields:
                raise self._mistake(node, f'"{name}" is missing')
        return fields

    def _items(self, node: Node) -> list[Node]:
        """One value stands for a list of it."""
        return list(node.value) if isinstance(node, SequenceNode) else [node]

    def _each(self, read: Callable[[Node], Any]) -> Callable[[Node], list[Any]]:
        return lambda node: list(map(read, self._items(node)))

    def _text(self, node: Node) -> str:
        if not isinstance(node, ScalarNode) or not node.value.strip():
            raise self._mistake(
                node, "expected some text; put it in quotes if it has a colon, a # or brackets"
            )
        return str(node.value)

    def _optional(self, fields: dict[str, Node], name: str) -> str | None:
        return self._text(fields[name]).strip() if name in fields else None

    def _id(self, node: Node) -> str:
        if len(text := self._text(node).strip()) > _MAX_ID_CHARACTERS or not text.isprintable():
            raise self._mistake(
                node, f"an id is one line of at most {_MAX_ID_CHARACTERS} characters"
            )
        return text

    def _read(self, read: Callable[[str], Any], node: Node) -> Any:
        try:
            return read(self._text(node))
        except ValueError as error:
            raise self._mistake(node, str(error)) from None
        except re.error as error:
            raise self._mistake(node, f"not a regular expression: {error}") from None

    def _pattern(self, node: Node) -> Any:
        if "\b" in self._text(node):
            raise self._mistake(node, r"in double quotes \b is a backspace; write \\b")
        return self._read(re.compile, node)

    def _amount(self, like: str) -> Callable[[Node], Any]:
        return lambda node: self._read(lambda text: values.read_limit(like, text), node)

    def _kinds(self, node: Node) -> list[str]:
        names = self._each(self._text)(node)
        if len(names) == 1 and names[0].lower() in values.YES + values.NO:
            return list(KINDS) if values.read_boolean(names[0]) else []
        for name in {*names} - {*KINDS}:
            raise self._mistake(node, values.unknown_name_message("kind of finding", name, KINDS))
        return names

    def _tool(self, node: Node) -> ToolUse:
        if not isinstance(node, MappingNode):
            if "," in (name := self._text(node).strip()) and (
                yaml_mistakes.is_unquoted(node) or not node.start_mark
            ):
                raise self._mistake(
                    node, f'for several tools, write a list: [{name}]; for one, write "{name}"'
                )
            return ToolUse(name)
        fields = self._fields(node, "part of a tool", ("name", "arguments"), ("name",))
        if (
            type(arguments := self._data(fields["arguments"]) if "arguments" in fields else {})
            is not dict
        ):
            raise self._mistake(fields["arguments"], 'expected arguments, each as "name: value"')
        return ToolUse(self._text(fields["name"]).strip(), arguments)

    def _data(self, node: Node) -> Any:
        """As JSON would have it: of YAML's other types, such as dates and `no`, the text."""
        if isinstance(node, SequenceNode):
            return list(map(self._data, node.value))
        if isinstance(node, MappingNode):
            merged = [
                self._data(one)
                for key, value in node.value
                if key.tag == _MERGE
                for one in self._items(value)
            ]
            own = {
                self._text(key): self._data(value) for key, value in node.value if key.tag != _MERGE
            }
            return {
                name: value for one in reversed(merged) for name, value in dict(one).items()
            } | own
        try:
            return (
                node.value
                if node.tag.endswith(":str")
                else msgspec.json.decode(node.value.lower() or "null")
            )
        except msgspec.DecodeError:
            return None if node.tag == _NULL else node.value

    def _count(self, node: Node) -> None:
        self._values += 1
        if self._values > _MAX_VALUES:
            raise Mistake(f"{self._path}: it is over the limit of {_MAX_VALUES:,} values")
        for inner in _children(node):
            self._count(inner)

    def _mistake(self, node: Node, problem: str) -> Mistake:
        line = f", line {node.start_mark.line + 1}" if node.start_mark else ""
        return Mistake(f"{self._path}{line}{self._scenario}: {problem}")


def _children(node: Node) -> Iterator[Node]:
    for item in () if isinstance(node, ScalarNode) else node.value:
        yield from item if isinstance(item, tuple) else (item,)
