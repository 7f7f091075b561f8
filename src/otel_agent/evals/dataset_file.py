"""Loading a file of scenarios, in YAML or JSON. All of it is checked before any of it runs."""

import json
from pathlib import Path
from typing import Any

import yaml
from yaml import Node

from otel_agent.evals import yaml_nodes
from otel_agent.evals.dataset import Dataset
from otel_agent.evals.dataset_reader import DatasetReader
from otel_agent.evals.errors import SetupError

_MAX_BYTES = 8 << 20
_MAX_VALUES = 1_000_000  # an alias counts for all the values that it stands for


def load(path: Path) -> Dataset:
    """Read and check a file of scenarios. Raises SetupError."""
    try:
        root = _parse(path)
        _check_value_count(path, root)
        return DatasetReader(path).read(root)
    except OSError as error:
        raise SetupError(f"{path}: {error.strerror}") from None
    except (yaml.reader.ReaderError, UnicodeError):
        raise SetupError(f"{path}: it is not UTF-8 text; save it as UTF-8") from None
    except yaml.MarkedYAMLError as error:
        raise SetupError(_describe_yaml_error(path, error)) from None
    except json.JSONDecodeError as error:
        problem = f"it is not JSON ({error.msg.lower()})"
        raise SetupError(f"{path}, line {error.lineno}: {problem}") from None
    except RecursionError:
        raise SetupError(f"{path}: it is nested too deeply, or contains itself") from None
    except ValueError as error:
        raise SetupError(f"{path}: {error}") from None


def _parse(path: Path) -> Node:
    """Parse a file into YAML nodes. JSON becomes nodes too, so that one reader serves both."""
    with path.open("rb") as file:
        data = file.read(_MAX_BYTES + 1)
    if len(data) > _MAX_BYTES:
        raise SetupError(f"{path}: it is over the limit of {_MAX_BYTES >> 20} MiB")

    root: Node | None
    if path.suffix.lower() == ".json":
        document = json.loads(data, object_pairs_hook=_reject_repeated_keys)
        root = yaml.representer.SafeRepresenter(sort_keys=False).represent_data(document)
    else:
        root = yaml.compose(data, yaml.SafeLoader)
    if root is None:
        raise SetupError(f"{path}: it is empty")
    return root


def _reject_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a JSON object, and raise ValueError where a later key would hide an earlier one."""
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if name in fields:
            raise ValueError(f'"{name}" stands twice in one object; put its values in one list')
        fields[name] = value
    return fields


def _check_value_count(path: Path, root: Node) -> None:
    """Refuse a file that holds too many values, as aliases can make even a small one do.

    A node that contains itself raises RecursionError.
    """
    count = 0

    def visit(node: Node) -> None:
        nonlocal count
        count += 1
        if count > _MAX_VALUES:
            raise SetupError(f"{path}: it is over the limit of {_MAX_VALUES:,} values")
        for child in yaml_nodes.children(node):
            visit(child)

    visit(root)


def _describe_yaml_error(path: Path, error: yaml.MarkedYAMLError) -> str:
    """Say where a file's YAML is invalid, and what usually mends that."""
    place = str(path)
    mark = error.problem_mark or error.context_mark
    if mark:
        place += f", line {mark.line + 1}"
    advice = "check the indentation and the quotes"
    if "'\\t'" in str(error.problem):
        advice = "indent with spaces"
    return f"{place}: {error.problem}; {advice}"
