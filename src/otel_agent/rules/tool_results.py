"""Decides whether a tool call failed or found nothing, from the tool's name and its result.

When in doubt, it decides that the call did neither.
"""

from typing import Any, Literal, NamedTuple

from otel_agent.protocols import lenient_json
from otel_agent.protocols.lenient_json import Object
from otel_agent.rules import phrases, tool_purposes
from otel_agent.rules.tool_purposes import Purpose

# Why a call gave the model nothing to go on. "empty" is a search that found nothing. "bare" is an
# empty answer from a tool that may be no search at all, such as one that lists a ticket's comments.
NoResult = Literal["empty", "bare", "failed"]

# The exceptions by which LangGraph, pydantic-ai and Strands stop to wait for a person
PAUSE_EXCEPTIONS = (
    "GraphInterrupt",
    "NodeInterrupt",
    "ApprovalRequired",
    "CallDeferred",
    "InterruptException",
)

_MAX_SHORT_CHARACTERS = 300
_MAX_ERROR_CHARACTERS = 1000
_MAX_ERROR_LINES = 3
_MAX_JSON_CHARACTERS = 200_000
_MAX_SEARCH_RESULT_KEYS = 3

_TRACEBACK = "Traceback (most recent call last)"
_GREP_NO_MATCH = 1  # an exit code

_WRAPPER_KEYS = {"result", "output", "response", "content", "text"}
_QUERY_KEYS = {"q", "query", "pattern"}
_RESULT_LIST_KEYS = {"results", "matches", "hits", "items", "rows", "data", "files", "documents"}
_METADATA_KEYS = ("errors", "warnings", "metadata", "filters")


class _Unwrapped(NamedTuple):
    """Holds what a tool returned, without the wrapping that it got on its way to the model."""

    content: Any
    exit_code: int | None = None


def runs_code(name: str) -> bool:
    """Return whether the model writes what this tool does, so that a failure is the model's."""
    return tool_purposes.of_name(name) == "runs"


def error_in(name: str, arguments: Any, result: Any, is_marked: bool = False) -> str | None:
    """Return what went wrong, if the result `is_marked` as a failure or reads as one."""
    fields = lenient_json.obj(result)
    # On its way to the model, a mapping has become JSON.
    if type(result) is str and result.startswith("{") and '"success"' in result:
        fields = lenient_json.obj(lenient_json.decode(result))
    failed = is_marked or fields.get("success") is False or has_failed(name, arguments, result)
    if not failed:
        return None
    error = fields.get("error") or fields.get("message") or result
    return lenient_json.arguments(error) or "the tool reported a failure"


def has_failed(name: str, arguments: Any, result: Any) -> bool | None:
    """Return whether the result says that the call failed, or None if it does not say.

    Most protocols cannot mark a result as a failure, so programs say it in words.
    """
    content, exit_code = _unwrap(result)
    # A job's record or a log may hold the exit code of a failure that is not the tool's.
    if exit_code is not None and tool_purposes.of_name(name) not in ("reads", "searches"):
        return exit_code != 0
    if type(content) is dict and _is_error_object(content):
        return True
    if type(content) is str and _is_error_text(name, arguments, content):
        return True
    return None


def no_result_kind(name: str, arguments: Any, result: Any, *, failed: bool) -> NoResult | None:
    """Return why a call gave the model nothing to go on, or None if it gave something.

    `failed` says that the tool is known to have failed.
    """
    purpose = tool_purposes.of_call(name, arguments)
    content, exit_code = _unwrap(result)
    if purpose == "searches" and exit_code == _GREP_NO_MATCH and not content:
        return "empty"
    if failed or has_failed(name, arguments, result):
        return "failed"
    # For a tool that runs, changes or checks something, silence is success.
    if purpose not in ("searches", "reads", "other") or tool_purposes.has_writing_query(arguments):
        return None
    return _kind_of_emptiness(purpose, arguments, content)


def _is_error_object(fields: Object) -> bool:
    """Return whether an object reports an error, and holds nothing else."""
    status = fields.get("status", fields.get("status_code"))
    is_http_error = type(status) is int and 400 <= status < 600
    if not (fields.get("error") or status == "error" or is_http_error):
        return False
    return all(phrases.ERROR_OBJECT_KEY.regex.match(key) for key in fields)


def _is_error_text(name: str, arguments: Any, text: str) -> bool:
    """Return whether a text reports a failure of the tool itself."""
    head = text[:_MAX_SHORT_CHARACTERS].lstrip()
    if phrases.ERROR_HEADING.regex.match(head):
        return True
    if runs_code(name) and phrases.SHELL_ERROR.regex.match(head):
        return True
    opens_with_error = phrases.ERROR_OPENING.regex.match(head) is not None
    opens_with_traceback = head.startswith(_TRACEBACK)
    if not (opens_with_error or _TRACEBACK in text or "Error:\n" in text):
        return False  # as for most results, which spares working out the purpose
    if tool_purposes.of_call(name, arguments) in ("reads", "searches"):
        # The error may be in the file or the log that was read.
        if opens_with_traceback and not runs_code(name):
            return True
        return opens_with_error and _is_as_short_as_an_error(text)
    if opens_with_error or opens_with_traceback:
        return True
    return runs_code(name) and _has_error_after_output(text)


def _is_as_short_as_an_error(text: str) -> bool:
    return len(text) <= _MAX_ERROR_CHARACTERS and text.strip().count("\n") < _MAX_ERROR_LINES


def _has_error_after_output(text: str) -> bool:
    """Return whether code printed something, and then ended in a traceback or an error."""
    if _TRACEBACK in text and phrases.EXCEPTION_LINE.regex.search(text[-_MAX_ERROR_CHARACTERS:]):
        return True
    return phrases.ERROR_HEADING.regex.search(text) is not None


def _kind_of_emptiness(purpose: Purpose, arguments: Any, content: Any) -> NoResult | None:
    """Return in what way the result of a call that did not fail is empty, if it is."""
    if type(content) is str and content.strip():
        if _says_nothing_was_found(content):
            return "empty"
        return None
    if content is None and purpose == "other":  # many functions return nothing when they succeed
        return None
    is_search = purpose == "searches" or not _QUERY_KEYS.isdisjoint(lenient_json.obj(arguments))
    if not _holds_nothing(content, is_search=is_search):
        return None
    return "empty" if is_search else "bare"


def _says_nothing_was_found(text: str) -> bool:
    """Return whether a text is one short line, such as "No results found."."""
    if len(text) > _MAX_SHORT_CHARACTERS or "\n" in text.strip():
        return False
    return phrases.NOTHING_FOUND.regex.search(text) is not None


def _holds_nothing(content: Any, *, is_search: bool) -> bool:
    """Return whether a result is blank, or is an object whose lists of results are all empty."""
    if content is None or content in ([], {}):
        return True
    if type(content) is str:
        return not content.strip()
    if type(content) is not dict or not _is_list_of_results(content, is_search=is_search):
        return False
    for value in content.values():
        if type(value) is str and len(value) > _MAX_SHORT_CHARACTERS:
            return False
    collections = [
        value
        for key, value in content.items()
        if type(value) in (list, dict) and key not in _METADATA_KEYS
    ]
    return bool(collections) and not any(collections)


def _is_list_of_results(fields: Object, *, is_search: bool) -> bool:
    """Return whether an object is a list of results, as opposed to one record."""
    if not _RESULT_LIST_KEYS.isdisjoint(fields):
        return True
    return is_search and len(fields) <= _MAX_SEARCH_RESULT_KEYS and "id" not in fields


def _unwrap(result: Any) -> _Unwrapped:
    """Undo what happened to a result on its way to the model: it became text, or got a wrapper."""
    if type(result) is str:
        result = _decode_if_json(result)
    if type(result) is str:
        return _unwrap_text(result.strip())
    if type(result) is dict:
        return _unwrap_object(result)
    return _Unwrapped(result)


def _decode_if_json(text: str) -> Any:
    """Return the value that a text spells, or else the text. Of long texts only objects count."""
    if text in ("null", "None"):
        return None
    may_be_object = text.startswith("{") and len(text) <= _MAX_JSON_CHARACTERS
    if not may_be_object and len(text) > _MAX_ERROR_CHARACTERS:
        return text
    decoded = lenient_json.decode(text)
    if decoded is None:
        return text
    return decoded


def _unwrap_object(fields: Object) -> _Unwrapped:
    """Take the output and the exit code out of an object such as {"stdout": "", "exit_code": 0}."""
    exit_code = _exit_code_in(lenient_json.obj(fields.get("metadata")) | fields)
    if "stdout" in fields or (exit_code is not None and "output" in fields):
        output = fields.get("stdout") or fields.get("output") or fields.get("stderr") or ""
        return _Unwrapped(output, exit_code)
    if "id" in fields:  # the record of a job, which the tool has only fetched
        return _Unwrapped(fields)
    if len(fields) == 1 and fields.keys() <= _WRAPPER_KEYS:
        [content] = fields.values()
        return _Unwrapped(content, exit_code)
    return _Unwrapped(fields, exit_code)


def _exit_code_in(fields: Object) -> int | None:
    for key, value in fields.items():
        if type(value) is int and phrases.EXIT_CODE_KEY.regex.fullmatch(key):
            return value
    return None


def _unwrap_text(text: str) -> _Unwrapped:
    """Take the exit code out of a text, and the output out of an element such as `<output>`.

    An exit code counts in a header, the first line or the last. Anywhere else it is output.
    """
    header = phrases.COMMAND_HEADER.regex.match(text)
    if header:
        code = header["code"]
        return _Unwrapped(text[header.end() :], int(code) if code else None)
    exit_code = None
    statement = phrases.EXIT_CODE.regex.match(text)
    last_newline = text.rfind("\n", -_MAX_SHORT_CHARACTERS)
    if statement is None and last_newline >= 0:
        statement = phrases.EXIT_CODE.regex.fullmatch(text, last_newline + 1)
    if statement:
        exit_code = int(statement["code"])
        text = (text[: statement.start()] + text[statement.end() :]).strip()
    if text.endswith(">"):
        element = phrases.RESULT_ELEMENT.regex.fullmatch(text)
        if element:
            text = element["content"].strip()
    return _Unwrapped(text, exit_code)
