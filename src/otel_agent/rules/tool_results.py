"""Whether a tool call failed or was in vain, judged from its name and its result. In doubt it was neither."""

import functools
import re
from typing import Any, Literal, NamedTuple

from otel_agent.protocols import lenient_json

# "bare" is an empty answer from a tool that may not be a search at all, such as one that lists a ticket's comments.
NoResult = Literal["empty", "bare", "failed"]
Purpose = Literal["searches", "reads", "runs", "changes", "undoes", "checks", "thinks", "other"]

# The exceptions by which LangGraph, pydantic-ai and Strands stop to wait for a person
PAUSES = (
    "GraphInterrupt",
    "NodeInterrupt",
    "ApprovalRequired",
    "CallDeferred",
    "InterruptException",
)
_MAX_SHORT_CHARACTERS, _MAX_ERROR_CHARACTERS, _MAX_JSON_CHARACTERS = 300, 1000, 200_000
_MAX_COMMAND_CHARACTERS = 4000

# By the words in a tool's name; the first that fits wins. To one that runs, changes or checks, silence is success.
_PURPOSES: dict[Purpose, str] = {
    "undoes": "undo revert restore rollback",
    "thinks": "think reflect todo todos scratchpad",
    "changes": """write edit save set put update delete remove create add insert send append apply patch move copy
        rename replace mkdir click press scroll notify upload mark print emit publish close wait sleep fix modify change
        editor install""",
    "checks": "lint check validate verify scan audit diagnostics errors warnings problems mypy",
    "searches": "grep rg search find query lookup look glob retrieve locate",
    "runs": """run exec execute bash shell sh cmd command terminal python ipython sql test tests format commit post
        log store type record""",
    "reads": "list ls get fetch read view",
}
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
# By the command or code that a tool runs; the first that fits wins.
_COMMANDS: dict[Purpose, re.Pattern[str]] = {
    "undoes": re.compile(
        r"\bgit (checkout (--|\.|HEAD)|restore|reset --hard|revert|stash\s*($|[;&]))|\bpatch -R"
    ),
    "changes": re.compile(
        r"(^|&&|[;|\n])[ \t]*((sed|perl)\b.{0,20} -\w*i|(tee|patch|mv|cp|rm|touch|mkdir|chmod|edit|git apply) )"
        r"|\b(pip3?|npm|apt-get|apt|conda) install "
        r"|\b(cat|echo|printf|sed|awk)\b[^\n|]{0,200}[^2&=-]>>? ?(?!/dev/|&)[\w./~$\"']|\.write(_text|lines)?\("
    ),
    "searches": re.compile(
        r"(^|&&|[;|])\s*(git )?(grep|rg|ag|find|fd|locate) (?!.*(-delete|-exec|xargs|>[^&/]))"
    ),
    "reads": re.compile(
        r"^(cd \S+ *(&&|;))?\s*(cat|ls|nl|head|tail|less|sed -n|git (log|show|diff))\b[^;&\n]*$"
    ),
}
_WRITING_SQL = re.compile(r"\s*(insert|update|delete|create|drop|alter|mutation)\b", re.IGNORECASE)
_NO_RESULTS = re.compile(r"\b(no|0|zero) (\w+ ){0,2}(results?|match(es)?|hits?)\b", re.IGNORECASE)
_NOT_FOUND = re.compile(
    r"\bno (?!(\w+ )?(issues|errors|problems|warnings|vulnerabilities|conflicts))(\w+ ){0,3}found\b"
    r"|\b(nothing|not) found(\.?$|:| for| in)|\bfound (nothing|no|0)\b|\b(could ?n[o']t|did ?n[o']t) find\b",
    re.IGNORECASE,
)
_ERROR = re.compile(
    r"\W{0,4}(((execution|tool|fatal|runtime) )?error|[\w.]+Error|[\w.]*Exception|fatal|failure|an error occurred"
    r"|((command|execution|tool|action) )?failed)\b(:|>|\]| (while|executing|calling|running|\d{3,4})\b| in \w+:)",
    re.IGNORECASE,
)
_ERROR_HEADING = re.compile(r"^(Error|ERROR):\r?$", re.MULTILINE)
_TRACEBACK = "Traceback (most recent call last)"
_EXCEPTION_LINE = re.compile(r"^[\w.]*(Error|Exception|Interrupt|Exit)\b", re.MULTILINE)
_SHELL_ERROR = re.compile(
    r"[^\n:]{1,40}: [^\n]{0,200}?(command not found|No such file or directory|Permission denied|[Ss]yntax error"
    r"|unexpected EOF|(invalid|unrecognized|unknown) (option|argument|predicate)|missing (operand|argument))"
)
_EXIT_KEY = re.compile(r"(exit|return)_?(code|status)", re.IGNORECASE)
_EXIT_CODE = re.compile(
    r"[\[(<]?(\w+ ){0,4}((exit|return)[ _]?(code|status)|exited with( \w+)?)"
    r"\W{1,3}?(?P<code>-?\d{1,4})\b(?! (?-i:[a-z]))(</\w+>|[])\.])?",
    re.IGNORECASE,
)
_ELEMENT = re.compile(r"<(output|stdout|result|observation|tool_\w+)>(.*)</\1>", re.DOTALL)
_OF_AN_ERROR = re.compile(
    r"error|message|code|status|success|ok$|detail|type|reason|request_?id|retry|hint", re.I
)
_WRAPPERS = {"result", "output", "response", "content", "text"}
_RESULTS = {"results", "matches", "hits", "items", "rows", "data", "files", "documents"}
_NOT_RESULTS = ("errors", "warnings", "metadata", "filters")


class _Result(NamedTuple):
    content: Any
    exit_code: int | None = None


@functools.lru_cache(maxsize=1024)
def _purpose_by_name(name: str) -> Purpose:
    words = {word.lower() for word in _WORD.findall(name)}
    return next(
        (kind for kind, signs in _PURPOSES.items() if not words.isdisjoint(signs.split())), "other"
    )


def purpose(name: str, arguments: Any = None) -> Purpose:
    """What a call is for. A shell's depends on its command, and an editor's on its subcommand."""
    kind, fields = _purpose_by_name(name), lenient_json.obj(arguments)
    if kind == "changes" and (
        inner := _purpose_by_name(lenient_json.text(fields.get("command"))[:20])
    ) in (
        "reads",
        "undoes",
    ):
        return inner
    if kind != "runs":
        return kind
    texts = [value[:_MAX_COMMAND_CHARACTERS] for value in fields.values() if type(value) is str]
    if any(map(_WRITING_SQL.match, texts)):
        return "changes"
    return next(
        (kind for kind, signs in _COMMANDS.items() if any(map(signs.search, texts))), "runs"
    )


def runs_code(name: str) -> bool:
    """Whether the model writes what this tool does, so that a failure is the model's and not the tool's."""
    return _purpose_by_name(name) == "runs"


def error_in(name: str, arguments: Any, result: Any, is_marked: bool = False) -> str | None:
    """What went wrong, if the result `is_marked` as a failure or reads as one."""
    # On its way to the model, a mapping has become JSON.
    may_say = type(result) is str and result[:1] == "{" and '"success"' in result
    fields = lenient_json.obj(lenient_json.decode(result) if may_say else result)
    if not (is_marked or fields.get("success") is False or has_failed(name, arguments, result)):
        return None
    return (
        lenient_json.arguments(fields.get("error") or fields.get("message") or result)
        or "the tool reported a failure"
    )


def has_failed(name: str, arguments: Any, result: Any) -> bool | None:
    """Most protocols cannot mark a result as a failure, so programs say it in words. None if it says neither."""
    content, exit_code = _unwrapped(result)
    # A job's record or a log tells of a failure that is not the tool's.
    if exit_code is not None and _purpose_by_name(name) not in ("reads", "searches"):
        return exit_code != 0
    if type(content) is dict:
        status = content.get("status", content.get("status_code"))
        says_so = (
            content.get("error")
            or status == "error"
            or (type(status) is int and 400 <= status < 600)
        )
        return True if says_so and all(map(_OF_AN_ERROR.match, content)) else None
    if type(content) is not str:
        return None
    head = content[:_MAX_SHORT_CHARACTERS].lstrip()
    if _ERROR_HEADING.match(head) or (runs_code(name) and _SHELL_ERROR.match(head)):
        return True
    opens_so = bool(_ERROR.match(head))
    if not (opens_so or _TRACEBACK in content or "Error:\n" in content):
        return None
    if purpose(name, arguments) in ("reads", "searches"):
        is_short = len(content) <= _MAX_ERROR_CHARACTERS and content.strip().count("\n") < 3
        return (
            True
            if (opens_so and is_short) or (head.startswith(_TRACEBACK) and not runs_code(name))
            else None
        )
    if opens_so or head.startswith(_TRACEBACK):
        return True
    ends_so = _TRACEBACK in content and _EXCEPTION_LINE.search(content[-_MAX_ERROR_CHARACTERS:])
    return True if runs_code(name) and (ends_so or _ERROR_HEADING.search(content)) else None


def judge(name: str, arguments: Any, result: Any, failed: bool) -> NoResult | None:
    """`failed` says that the tool is known to have failed."""
    kind, (content, exit_code) = purpose(name, arguments), _unwrapped(result)
    if kind == "searches" and exit_code == 1 and not content:  # how grep says that nothing matched
        return "empty"
    if failed or has_failed(name, arguments, result):
        return "failed"
    texts = [value for value in lenient_json.obj(arguments).values() if type(value) is str]
    if kind not in ("searches", "reads", "other") or any(map(_WRITING_SQL.match, texts)):
        return None
    return _emptiness(kind, arguments, content)


def _emptiness(kind: Purpose, arguments: Any, result: Any) -> NoResult | None:
    if type(result) is str and result.strip():
        short = len(result) <= _MAX_SHORT_CHARACTERS and "\n" not in result.strip()
        return (
            "empty" if short and (_NO_RESULTS.search(result) or _NOT_FOUND.search(result)) else None
        )
    searches = kind == "searches" or not {"q", "query", "pattern"}.isdisjoint(
        lenient_json.obj(arguments)
    )
    if not _holds_nothing(result, searches) or (result is None and kind == "other"):
        return None
    return "empty" if searches else "bare"


def _unwrapped(result: Any) -> _Result:
    """On its way to the model, a result has become text, or been put into an object."""
    if type(result) is str:
        is_record = result[:1] == "{" and len(result) <= _MAX_JSON_CHARACTERS
        decoded = (
            lenient_json.decode(result)
            if is_record or len(result) <= _MAX_ERROR_CHARACTERS
            else None
        )
        result = None if result in ("null", "None") else result if decoded is None else decoded
    if type(result) is str:
        return _unwrapped_text(result.strip())
    if type(result) is not dict:
        return _Result(result)
    fields = lenient_json.obj(result.get("metadata")) | result
    exit_code = next(
        (code for key, code in fields.items() if type(code) is int and _EXIT_KEY.fullmatch(key)),
        None,
    )
    if "stdout" in result or (exit_code is not None and "output" in result):
        return _Result(
            result.get("stdout") or result.get("output") or result.get("stderr") or "", exit_code
        )
    if "id" in result:  # the record of a job, which the tool has only fetched
        return _Result(result)
    is_wrapped = len(result) == 1 and result.keys() <= _WRAPPERS
    return _Result(next(iter(result.values())) if is_wrapped else result, exit_code)


def _unwrapped_text(text: str) -> _Result:
    """An exit code counts in the first line or the last. Anywhere else it is part of what was printed."""
    last_line = text.rfind("\n", -_MAX_SHORT_CHARACTERS) + 1
    said = _EXIT_CODE.match(text) or (_EXIT_CODE.fullmatch(text, last_line) if last_line else None)
    if said:
        text = (text[: said.start()] + text[said.end() :]).strip()
    element = _ELEMENT.fullmatch(text) if text.endswith(">") else None
    return _Result(element[2].strip() if element else text, int(said["code"]) if said else None)


def _holds_nothing(result: Any, searches: bool) -> bool:
    if type(result) is not dict or not result:
        return result is None or result in ([], {}) or type(result) is str
    held = [
        value
        for key, value in result.items()
        if type(value) in (list, dict) and key not in _NOT_RESULTS
    ]
    long = any(
        type(value) is str and len(value) > _MAX_SHORT_CHARACTERS for value in result.values()
    )
    lists_results = not _RESULTS.isdisjoint(result) or (
        searches and len(result) <= 3 and "id" not in result
    )
    return lists_results and bool(held) and not any(held) and not long
