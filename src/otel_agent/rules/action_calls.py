"""Reads a tool's name and arguments from the text of an action: a call, JSON or XML."""

import re
from typing import Any, NamedTuple

from otel_agent.protocols import lenient_json
from otel_agent.protocols.lenient_json import Object
from otel_agent.rules import phrases

MAX_NAME_CHARACTERS = 64

# A Markdown code block. A stop sequence may have taken its closing fence.
CODE_BLOCK = re.compile(
    r"```[ \t]*(?P<language>[\w+#.-]{0,40}+)[^\n`]{0,200}+\n"
    r"(?P<code>.*?)(?:\n[ \t]*```|```(?!\w)|\Z)",
    re.S,
)
# An opening tag, such as `<read_file>`, `<function=search>` or `<invoke name="search">`
OPENING_TAG_PATTERN = r"""<(?P<tag>[\w:-]+)(?:(?:=| name=)["']?(?P<name>[\w.-]+))?[^<>\n]{0,200}>"""

_CHILD_ELEMENT = re.compile(rf"\s*{OPENING_TAG_PATTERN}(?P<body>.*?)</(?P=tag)>", re.S)
_IDENTIFIER = re.compile(r"[A-Za-z_][\w.-]{0,63}")
# `search[Oslo]`, `search("Oslo")` or `search: Oslo`
_CALL = re.compile(rf"({_IDENTIFIER.pattern})(?:\[(.*)\]|\((.*)\)|:\s+(.+))", re.S)

# The keys of a JSON action, each list in order of preference
_NAME_KEYS = ("tool_name", "tool", "function", "action", "command", "name")
_ARGUMENT_KEYS = (
    "args",
    "arguments",
    "parameters",
    "params",
    "input",
    "action_input",
    "tool_input",
    "tool_args",
)
# These may hold the whole call, as in {"command": {"name": "search", "args": {}}}.
_HOLDER_KEYS = (
    "tool",
    "function",
    "action",
    "command",
    "tool_call",
    "function_call",
    "use_tool",
    "tool_calls",
    "actions",
    "commands",
)


class Call(NamedTuple):
    """Holds the name of a tool and its arguments."""

    name: str | None  # None if the text does not name the tool
    arguments: Any


def is_tool_name(text: str) -> bool:
    """Return whether the text is only a name: an identifier, or words such as `Final Answer`."""
    return bool(_IDENTIFIER.fullmatch(text) or phrases.NAME_OF_NO_TOOL.regex.fullmatch(text))


def read_arguments(given: Any) -> Any:
    """Return arguments as an object. Anything that is not one becomes `{"input": ...}`."""
    if type(given) is dict:
        return given
    if type(given) is not str:
        return {"input": given}
    text = given.strip()
    block = CODE_BLOCK.fullmatch(text)
    if block:
        text = block["code"].strip()
    if text in ("", "{}"):
        return {}
    return lenient_json.obj(lenient_json.decode(text)) or {"input": text}


def from_text(text: str) -> Call | None:
    """Read a text that is wholly a call, such as `search[Oslo]` or `search("Oslo")`."""
    found = _CALL.fullmatch(text)
    if found is None:
        return None
    name, in_brackets, in_parentheses, after_colon = found.groups()
    return Call(name, read_arguments(in_brackets or in_parentheses or after_colon or ""))


def from_element(tag: str, name: str | None, body: str) -> Call:
    """Read an XML element. `name` is the one in its opening tag, as in `<function=search>`."""
    wraps_the_call = not name and phrases.WRAPPER_TAG.regex.fullmatch(tag) is not None
    children: Object = {}
    position = 0
    while child := _CHILD_ELEMENT.match(body, position):
        child_body = child["body"].strip()
        if wraps_the_call and child["name"] and child["tag"] != "parameter":
            return from_element(child["tag"], child["name"], child_body)
        children[child["name"] or child["tag"]] = child_body
        position = child.end()
    if wraps_the_call:
        call = from_json(children or lenient_json.decode(body)) or from_text(body)
        return call or Call(None, {"input": body})
    if tag == "code":  # it names no language, and the agents that ask for it run Python
        return Call("python", {"code": body})
    return Call(name or tag, children or read_arguments(body))


def from_json(value: Any) -> Call | None:
    """Read a decoded JSON object that names a tool, or that holds a call under a known key."""
    fields = lenient_json.obj(value)
    call = _named_call(fields, is_held=False)
    if call:
        return call
    for key in _HOLDER_KEYS:
        if type(fields.get(key)) in (dict, list):
            return _held_call(fields[key])
    return None


def marking_key(fields: Object) -> str | None:
    """Return the key that marks a JSON object as an action, such as "command"."""
    for key in (*_HOLDER_KEYS, *_NAME_KEYS):
        if key in fields:
            return key
    return None


def _held_call(value: Any) -> Call:
    """Read the value of a key such as "command", which is a call whatever its form."""
    fields = lenient_json.obj(value)
    if type(value) is list and len(value) == 1:
        fields = lenient_json.obj(value[0])
    call = _named_call(fields, is_held=True)
    if call:
        return call
    if len(fields) == 1:  # it may be keyed by the tool, as in {"click": {"index": 4}}
        [(name, arguments)] = fields.items()
        if type(arguments) is dict:
            return Call(name, arguments)
    return Call(None, {"input": value})


def _named_call(fields: Object, *, is_held: bool) -> Call | None:
    """Read an object in which one field is the tool's name.

    `is_held` says that the object is the value of a key such as "command".
    """
    arguments = lenient_json.first_present(fields, _ARGUMENT_KEYS)
    for key in _NAME_KEYS:
        name = lenient_json.name(fields.get(key))
        if not name:
            continue
        if arguments is not None:
            return Call(name[:MAX_NAME_CHARACTERS], read_arguments(arguments))
        if key != "name" or is_held:  # much JSON that is no action has a "name"
            return _call_with_flat_arguments(fields, name_key=key)
    return None


def _call_with_flat_arguments(fields: Object, name_key: str) -> Call:
    """Read an object whose arguments stand beside the name: {"action": "open", "path": "a.py"}."""
    name = fields[name_key]
    arguments = {
        key: value
        for key, value in fields.items()
        if key != name_key and not phrases.REASONING_KEY.regex.search(key)
    }
    if is_tool_name(name):
        return Call(name, arguments)
    return from_text(name) or Call(None, {name_key: name} | arguments)
