"""Reading an action out of a reply, for agents that do not use the provider's tool calls."""

import itertools
import re
from typing import Any

from msgspec import Struct

from otel_agent.protocols import lenient_json

GENERIC = "action"  # the name of a tool that the reply does not name

_MAX_CHARACTERS = 200_000  # from the end of a reply
_MAX_TAGS = 200
_MAX_AFTERWORD = 20  # characters after an action that still ends its reply, such as a stop word

_FENCE = re.compile(
    r"```[ \t]*([\w+#.-]{0,40}+)[^\n`]{0,200}+\n(.*?)(?:\n[ \t]*```|```(?!\w)|\Z)", re.S
)
_LABEL = re.compile(r"^[ \t*#>]*(action|tool|command)(?: ?\d+)?\**:\**[ \t]*", re.I | re.M)
_INPUT = re.compile(
    r"\s*\**(?:(?:action|tool)[ _]?\d* ?)?(?:input|arguments|args|parameters)(?: \d+)?\**:\**", re.I
)
_NEXT_LABEL = re.compile(r"^(?:observation|thought|pause)\b", re.I | re.M)
_CALL = re.compile(r"([A-Za-z_][\w.-]{0,63})(?:\[(.*)\]|\((.*)\)|:\s+(.+))", re.S)
_NAME = re.compile(r"[A-Za-z_][\w.-]{0,63}")
_OPENING_TAG = re.compile(
    r"""^[ \t]*<([\w:-]+)(?:(?:=| name=)["']?([\w.-]+))?[^<>\n]{0,200}>""", re.M
)
_CLOSING_TAG = re.compile(r"</([\w:-]+)>")
_CHILD = re.compile(
    r"""\s*<([\w:-]+)(?:(?:=| name=)["']?([\w.-]+))?[^<>\n]{0,200}>(.*?)</\1>""", re.S
)
_TAG_OF_AN_ACTION = re.compile(
    r"tool|function|invoke|exec|action|command|code|bash|shell|python|sql|search", re.I
)
_TAG_THAT_WRAPS = re.compile(r"(\w+:)?(use_)?(tool|function|action)s?(_(calls?|use|code))?", re.I)
_JSON_START = re.compile(r"^[ \t]*\{", re.M)
# What the model says to the person, or to itself
_NO_TOOL = re.compile(
    r"final([ _]?(answer|response))?|finish(ed)?|answer|respon(d|se)|reply|say|speak|talk|done|none|n/a|stop"
    r"|(ask|message|tell)([ _]\w+)?[ _](user|human|question)|ask|(attempt|task)_complet\w+|think(ing)?|thoughts?",
    re.I,
)

_LANGUAGES = {
    "bash": ("command", re.compile(r"(\w+_)?(bash|shell)(_\w+)?|z?sh|console|terminal")),
    "python": ("code", re.compile(r"i?py(thon)?3?|tool_code")),
    "sql": ("query", re.compile(r"(my|postgre|pg|t)?sql(ite)?")),
}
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
_HOLDER_KEYS = (
    *_NAME_KEYS[1:-1],
    "tool_call",
    "function_call",
    "use_tool",
    "tool_calls",
    "actions",
    "commands",
)
_MUSING_KEY = re.compile(r"thought|think|reason|plan|analysis|explanation|rationale", re.I)


class Action(Struct, frozen=True):
    name: str
    arguments: Any
    text: str = ""  # as the reply has it
    form: str = (
        ""  # what marks it as an action, and a prompt would show: "```bash", "<code", "action:"
    )
    is_code: bool = False  # people are shown code too, so it need not be meant for a program
    ends_reply: bool = True

    @property
    def is_final(self) -> bool:
        """It ends the work or speaks to the user, so no tool runs."""
        return _NO_TOOL.fullmatch(self.name) is not None


def read(reply: str) -> Action | None:
    text = reply[-_MAX_CHARACTERS:].rpartition("</think>")[2].strip()
    if not (
        ":" in text or "<" in text or "```" in text or text.endswith((")", "]"))
    ):  # as most answers
        return None
    return _labelled(text) or _tagged(text) or _fenced(text) or _json(text) or _last_line(text)


def unnamed(reply: str) -> Action:
    """For a reply that a program acted on, in a form that we cannot read."""
    return Action(GENERIC, {"input": reply.strip()})


def _labelled(text: str) -> Action | None:
    """`Action: search[x]`, or `Action: search` with its input on the next line. Programs take the first."""
    label = _LABEL.search(text)
    if label is None or text.count("```", 0, label.start()) % 2:
        return None
    rest = _NEXT_LABEL.split(text[label.end() :], maxsplit=1)[0].strip()
    form, (line, _, more) = f"{label[1].lower()}:", rest.partition("\n")
    if inner := (_fenced(rest) or _json(rest) if rest.startswith(("```", "{")) else None):
        return Action(inner.name, inner.arguments, inner.text, form)
    name = line.strip(" `*\"'")
    if given := _INPUT.match(more):
        return Action(name[:64] or GENERIC, _arguments(more[given.end() :]), rest, form)
    if call := _call(rest.strip("`")) or _call(name):
        return Action(*call, rest, form)
    if "```" in more or not name:
        return None
    if _NAME.fullmatch(name) or _NO_TOOL.fullmatch(name):
        return Action(
            name, _arguments(more), rest, form, ends_reply=not more or more.startswith("{")
        )
    return Action(
        GENERIC, {"input": name}, line, form, is_code=True, ends_reply=len(more) <= _MAX_AFTERWORD
    )


def _tagged(text: str) -> Action | None:
    """An element that ends the reply. A stop sequence may have taken its closing tag."""
    if "<" not in text:
        return None
    closing = _CLOSING_TAG.fullmatch(text, max(0, text.rfind("</")))
    for opening in itertools.islice(_OPENING_TAG.finditer(text), _MAX_TAGS):
        tag, is_telling = opening[1], _TAG_OF_AN_ACTION.search(opening[1])
        if closing and closing[1] == tag:
            body = text[opening.end() : closing.start()].partition(f"</{tag}>")[0]
        elif is_telling and text.rfind(f"</{tag}>") < opening.end():
            body = text[opening.end() :]
        else:
            continue
        if text.count("```", 0, opening.start()) % 2:
            return None
        name, arguments = _element(tag, opening[2], body.strip())
        is_code = tag == "code" or not (is_telling or "_" in tag)
        return Action(name, arguments, body.strip(), f"<{tag.lower()}", is_code)
    return None


def _element(tag: str, name: str | None, body: str) -> tuple[str, Any]:
    children: dict[str, Any] = {}
    at = 0
    while child := _CHILD.match(body, at):
        if child[2] and child[1] != "parameter" and not name and _TAG_THAT_WRAPS.fullmatch(tag):
            return _element(child[1], child[2], child[3].strip())
        children[child[2] or child[1]], at = child[3].strip(), child.end()
    if name or not _TAG_THAT_WRAPS.fullmatch(tag):
        if tag == "code":  # it names no language, and the agents that ask for it run Python
            return "python", {"code": body}
        return name or tag, children or _arguments(body)
    return (
        _named_in(children or lenient_json.decode(body))
        or _call(body)
        or (GENERIC, {"input": body})
    )


def _fenced(text: str) -> Action | None:
    """The last block, with the others of its language."""
    blocks = list(_FENCE.finditer(text)) if "```" in text else []
    blocks = [block for block in blocks if block[2].strip()]
    if not blocks:
        return None
    last = blocks[-1]
    language, ends = last[1].lower(), len(text) - last.end() <= _MAX_AFTERWORD
    if language in ("json", "") and (inner := _json(last[2].strip())):
        return Action(inner.name, inner.arguments, inner.text, inner.form, ends_reply=ends)
    known = (
        (name, key)
        for name, (key, spellings) in _LANGUAGES.items()
        if spellings.fullmatch(language)
    )
    name, key = next(known, (language or GENERIC, "input"))
    code = "\n".join(block[2].strip("\r\n") for block in blocks if block[1].lower() == language)
    return Action(name, {key: code}, last[2].strip(), f"```{name}", is_code=True, ends_reply=ends)


def _json(text: str) -> Action | None:
    start = _JSON_START.search(text) if text.endswith("}") else None
    document = lenient_json.obj(lenient_json.decode(text[start.start() :])) if start else {}
    if start is None or (found := _named_in(document)) is None:
        return None
    key = next(key for key in (*_HOLDER_KEYS, *_NAME_KEYS) if key in document)
    return Action(*found, text[start.start() :].strip(), f'"{key}"')


def _named_in(value: Any, *, is_held: bool = False) -> tuple[str, Any] | None:
    """The tool and the arguments in a JSON object. `is_held` says that a key such as "command" led to it."""
    fields = lenient_json.obj(
        value[0] if is_held and type(value) is list and len(value) == 1 else value
    )
    arguments = next((fields[key] for key in _ARGUMENT_KEYS if key in fields), None)
    for key in _NAME_KEYS:
        if (name := lenient_json.name(fields.get(key))) and (
            key != "name" or is_held or arguments is not None
        ):
            if arguments is not None:
                return name[:64], _arguments(arguments)
            rest = {
                other: item
                for other, item in fields.items()
                if other != key and not _MUSING_KEY.search(other)
            }
            is_name = _NAME.fullmatch(name) or _NO_TOOL.fullmatch(name)
            return (name, rest) if is_name else _call(name) or (GENERIC, {key: name} | rest)
    if is_held:
        is_keyed_by_name = len(fields) == 1 and type(next(iter(fields.values()))) is dict
        return next(iter(fields.items())) if is_keyed_by_name else (GENERIC, {"input": value})
    held = (fields[key] for key in _HOLDER_KEYS if type(fields.get(key)) in (dict, list))
    return next((_named_in(inner, is_held=True) for inner in held), None)


def _last_line(text: str) -> Action | None:
    """`click[Buy now]`, or `search("x")`."""
    line = text.rpartition("\n")[2].strip("` ")
    call = (
        _call(line)
        if line.endswith((")", "]")) and ":" not in line.partition(" ")[0][-1:]
        else None
    )
    return Action(*call, line, call[0].lower(), is_code=True) if call else None


def _call(text: str) -> tuple[str, Any] | None:
    found = _CALL.fullmatch(text)
    return (found[1], _arguments(found[2] or found[3] or found[4] or "")) if found else None


def _arguments(given: Any) -> Any:
    if type(given) is not str:
        return given if type(given) is dict else {"input": given}
    text = block[2].strip() if (block := _FENCE.fullmatch(given.strip())) else given.strip()
    return (
        (lenient_json.obj(lenient_json.decode(text)) or {"input": text})
        if text not in ("", "{}")
        else {}
    )
