"""Finds the action in a reply, for agents that do not use the provider's tool calls."""

import itertools
import re
from typing import Any

from msgspec import Struct

from otel_agent.protocols import lenient_json
from otel_agent.rules import action_calls, phrases
from otel_agent.rules.action_calls import Call

GENERIC = "action"  # the name of a tool that the reply does not name

_MAX_CHARACTERS = 200_000  # from the end of a reply
_MAX_TAGS = 200
_MAX_TRAILING_CHARACTERS = 20  # after an action that still ends its reply, such as a stop word

_TAG_THAT_STARTS_A_LINE = re.compile(rf"^[ \t]*{action_calls.OPENING_TAG_PATTERN}", re.M)
_CLOSING_TAG = re.compile(r"</(?P<tag>[\w:-]+)>")
_BRACE_THAT_STARTS_A_LINE = re.compile(r"^[ \t]*\{", re.M)

# How code blocks spell the languages that agents run
_SHELL = re.compile(r"(\w+_)?(bash|shell)(_\w+)?|z?sh|console|terminal")
_PYTHON = re.compile(r"i?py(thon)?3?|tool_code")
_SQL = re.compile(r"(my|postgre|pg|t)?sql(ite)?")


class Action(Struct, frozen=True):
    """Describes what a reply asks the program to do."""

    name: str
    arguments: Any
    text: str = ""  # as the reply has it
    # What marks it as an action, and what a prompt would show: "```bash", "<code" or "action:"
    form: str = ""
    is_code: bool = False  # people are shown code too, so it need not be meant for a program
    ends_reply: bool = True

    @property
    def is_final(self) -> bool:
        """Return whether it ends the work or speaks to the user, so that no tool runs."""
        return phrases.NAME_OF_NO_TOOL.regex.fullmatch(self.name) is not None


def read(reply: str) -> Action | None:
    """Return the action in a reply, after any `<think>` block. Return None if it has none."""
    text = reply[-_MAX_CHARACTERS:].rpartition("</think>")[2].strip()
    if not _may_hold_an_action(text):
        return None
    return (
        _read_labelled(text)
        or _read_element(text)
        or _read_code_blocks(text)
        or _read_json(text)
        or _read_last_line(text)
    )


def unnamed(reply: str) -> Action:
    """Return an action for a reply that a program acted on, in a form that we cannot read."""
    return Action(GENERIC, {"input": reply.strip()})


def _may_hold_an_action(text: str) -> bool:
    """Return whether the text has the punctuation of any action. Most answers do not."""
    return ":" in text or "<" in text or "```" in text or text.endswith((")", "]"))


def _is_in_a_code_block(text: str, position: int) -> bool:
    return text.count("```", 0, position) % 2 == 1


def _action_for(call: Call, text: str, form: str, *, is_code: bool = False) -> Action:
    """Return the action that makes this call."""
    name = GENERIC if call.name is None else call.name
    return Action(name, call.arguments, text, form, is_code=is_code)


def _read_labelled(text: str) -> Action | None:
    """Read `Action: search[x]`, or `Action: search` with its input on the next line.

    Of several labels it reads the first, as programs do.
    """
    label = phrases.ACTION_LABEL.regex.search(text)
    if label is None or _is_in_a_code_block(text, label.start()):
        return None
    form = f"{label['word'].lower()}:"
    body = phrases.LABEL_AFTER_AN_ACTION.regex.split(text[label.end() :], maxsplit=1)[0].strip()
    if body.startswith(("```", "{")):
        inner = _read_code_blocks(body) or _read_json(body)
        if inner:
            return Action(inner.name, inner.arguments, inner.text, form)
    return _read_lines_after_label(body, form)


def _read_lines_after_label(body: str, form: str) -> Action | None:
    """Read an action whose first line is a tool's name, a call, or a command in free text."""
    first_line, _, later_lines = body.partition("\n")
    name = first_line.strip(" `*\"'")
    arguments_label = phrases.ARGUMENTS_LABEL.regex.match(later_lines)
    if arguments_label:
        arguments = action_calls.read_arguments(later_lines[arguments_label.end() :])
        return Action(name[: action_calls.MAX_NAME_CHARACTERS] or GENERIC, arguments, body, form)
    call = action_calls.from_text(body.strip("`")) or action_calls.from_text(name)
    if call:
        return _action_for(call, body, form)
    if "```" in later_lines or not name:
        return None
    if action_calls.is_tool_name(name):
        arguments = action_calls.read_arguments(later_lines)
        ends_reply = not later_lines or later_lines.startswith("{")
        return Action(name, arguments, body, form, ends_reply=ends_reply)
    ends_reply = len(later_lines) <= _MAX_TRAILING_CHARACTERS
    return Action(GENERIC, {"input": name}, first_line, form, is_code=True, ends_reply=ends_reply)


def _read_element(text: str) -> Action | None:
    """Read an XML element that ends the reply. A stop sequence may have taken its closing tag."""
    if "<" not in text:
        return None
    closing = _CLOSING_TAG.fullmatch(text, max(0, text.rfind("</")))
    for opening in itertools.islice(_TAG_THAT_STARTS_A_LINE.finditer(text), _MAX_TAGS):
        tag = opening["tag"]
        is_action_tag = phrases.ACTION_TAG_WORD.regex.search(tag) is not None
        if closing and closing["tag"] == tag:
            body = text[opening.end() : closing.start()].partition(f"</{tag}>")[0].strip()
        elif is_action_tag and text.rfind(f"</{tag}>") < opening.end():  # it is never closed
            body = text[opening.end() :].strip()
        else:
            continue
        if _is_in_a_code_block(text, opening.start()):
            return None
        call = action_calls.from_element(tag, opening["name"], body)
        names_a_tool = is_action_tag or "_" in tag  # as <read_file> does, and <poem> does not
        is_code = tag == "code" or not names_a_tool
        return _action_for(call, body, form=f"<{tag.lower()}", is_code=is_code)
    return None


def _read_code_blocks(text: str) -> Action | None:
    """Read the last code block, together with the earlier blocks in its language."""
    if "```" not in text:
        return None
    blocks = [block for block in action_calls.CODE_BLOCK.finditer(text) if block["code"].strip()]
    if not blocks:
        return None
    last = blocks[-1]
    last_code = last["code"].strip()
    language = last["language"].lower()
    ends_reply = len(text) - last.end() <= _MAX_TRAILING_CHARACTERS
    if language in ("json", ""):
        inner = _read_json(last_code)
        if inner:
            return Action(
                inner.name, inner.arguments, inner.text, inner.form, ends_reply=ends_reply
            )
    code = "\n".join(
        block["code"].strip("\r\n") for block in blocks if block["language"].lower() == language
    )
    call = _call_that_runs(code, language)
    name = call.name or GENERIC
    return Action(
        name, call.arguments, last_code, f"```{name}", is_code=True, ends_reply=ends_reply
    )


def _call_that_runs(code: str, language: str) -> Call:
    """Return the tool call that a code block stands for."""
    if _SHELL.fullmatch(language):
        return Call("bash", {"command": code})
    if _PYTHON.fullmatch(language):
        return Call("python", {"code": code})
    if _SQL.fullmatch(language):
        return Call("sql", {"query": code})
    return Call(language or None, {"input": code})


def _read_json(text: str) -> Action | None:
    """Read a JSON object that starts a line and ends the text."""
    if not text.endswith("}"):
        return None
    brace = _BRACE_THAT_STARTS_A_LINE.search(text)
    if brace is None:
        return None
    json_text = text[brace.start() :]
    fields = lenient_json.obj(lenient_json.decode(json_text))
    call = action_calls.from_json(fields)
    if call is None:
        return None
    return _action_for(call, json_text.strip(), form=f'"{action_calls.marking_key(fields)}"')


def _read_last_line(text: str) -> Action | None:
    """Read a last line that is only a call, such as `click[Buy now]` or `search("x")`."""
    line = text.rpartition("\n")[2].strip("` ")
    first_word = line.partition(" ")[0]
    if not line.endswith((")", "]")) or first_word.endswith(":"):  # as in "Note: see (a)"
        return None
    call = action_calls.from_text(line)
    if call is None or call.name is None:
        return None
    return _action_for(call, line, form=call.name.lower(), is_code=True)
