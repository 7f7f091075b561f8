"""Whether a tool call was in vain, judged from its name and its result. In doubt it was not."""

import functools
import re
from typing import Any, Literal

from otel_agent.protocols import loose

# "bare" is an empty answer from a tool that may not be a search at all, such as one that lists a ticket's comments.
Vain = Literal["empty", "bare", "failed"]
_Purpose = Literal["searches", "reads", "runs", "changes", "checks", "thinks", "other"]

_MOST_SHORT_CHARACTERS, _MOST_ERROR_CHARACTERS = 300, 1000

# By the words in a tool's name; the first that fits wins. To one that runs, changes or checks, silence is success.
_PURPOSES: dict[_Purpose, str] = {
    "thinks": "think reflect todo todos scratchpad",
    "changes": """write edit save set put update delete remove create add insert send append apply patch move copy
        rename replace mkdir click press scroll notify upload mark print emit publish close wait sleep""",
    "checks": "lint check validate verify scan audit diagnostics errors warnings problems mypy",
    "searches": "grep rg search find query lookup look glob retrieve locate",
    "runs": """run exec execute bash shell sh cmd command terminal python test tests format commit post log store
        type record""",
    "reads": "list ls get fetch read",
}
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_SEARCH_COMMAND = re.compile(r"(^|&&|[;|])\s*(git )?(grep|rg|ag|find|fd|locate) (?!.*(-delete|-exec|xargs|>[^&/]))")
_WRITING_SQL = re.compile(r"\s*(insert|update|delete|create|drop|alter|mutation)\b", re.IGNORECASE)
_NO_RESULTS = re.compile(r"\b(no|0|zero) (\w+ ){0,2}(results?|match(es)?|hits?)\b", re.IGNORECASE)
_NOT_FOUND = re.compile(
    r"\bno (?!(\w+ )?(issues|errors|problems|warnings|vulnerabilities|conflicts))(\w+ ){0,3}found\b"
    r"|\b(nothing|not) found(\.?$|:| for| in)|\bfound (nothing|no|0)\b|\b(could ?n[o']t|did ?n[o']t) find\b",
    re.IGNORECASE,
)
_ERROR = re.compile(r"\W*(error|\w+Error|\w*Exception|failed|an error occurred)\b(:| while| executing| calling)", re.I)
_OF_AN_ERROR = re.compile(r"error|message|code|status|success|ok$|detail|type|reason|request_?id|retry|hint", re.I)
_WRAPPERS = {"result", "output", "response", "content", "text"}
_RESULTS = {"results", "matches", "hits", "items", "rows", "data", "files", "documents"}
_NOT_RESULTS = ("errors", "warnings", "metadata", "filters")


@functools.lru_cache(maxsize=1024)
def purpose(name: str) -> _Purpose:
    words = {word.lower() for word in _WORD.findall(name)}
    return next((kind for kind, signs in _PURPOSES.items() if not words.isdisjoint(signs.split())), "other")


def judge(name: str, arguments: Any, result: Any) -> Vain | None:
    result = _unwrapped(result)
    if reads_as_an_error(result):
        return "failed"
    kind, texts = purpose(name), [value for value in loose.obj(arguments).values() if type(value) is str]
    if kind == "runs" and any(_SEARCH_COMMAND.search(text[:_MOST_ERROR_CHARACTERS]) for text in texts):
        kind = "searches"
    if kind not in ("searches", "reads", "other") or any(map(_WRITING_SQL.match, texts)):
        return None
    if type(result) is str and result.strip():
        short = len(result) <= _MOST_SHORT_CHARACTERS and "\n" not in result.strip()
        return "empty" if short and (_NO_RESULTS.search(result) or _NOT_FOUND.search(result)) else None
    searches = kind == "searches" or not {"q", "query", "pattern"}.isdisjoint(loose.obj(arguments))
    if not _holds_nothing(result, searches) or (result is None and kind == "other"):
        return None
    return "empty" if searches else "bare"


def reads_as_an_error(result: Any) -> bool:
    """Most protocols cannot mark a result as a failure, so programs say it in words."""
    if type(result) is dict:
        status = result.get("status", result.get("status_code"))
        says_so = result.get("error") or (type(status) is int and 400 <= status < 600)
        return bool(says_so) and all(map(_OF_AN_ERROR.match, result))  # not the record of something else that failed
    if type(result) is not str:
        return False
    return result.startswith("Traceback (") or (len(result) <= _MOST_ERROR_CHARACTERS and bool(_ERROR.match(result)))


def _unwrapped(result: Any) -> Any:
    """On its way to the model, a result has become text, or been put into an object."""
    if type(result) is str and len(result) <= _MOST_ERROR_CHARACTERS:
        decoded = loose.decode(result)
        result = None if result in ("null", "None") else result if decoded is None else decoded
    if type(result) is dict and "stdout" in result:
        return result["stdout"] or result.get("stderr") or ""
    if type(result) is dict and len(result) == 1 and result.keys() <= _WRAPPERS:
        return next(iter(result.values()))
    return result


def _holds_nothing(result: Any, searches: bool) -> bool:
    if type(result) is not dict or not result:
        return result is None or result in ([], {}) or type(result) is str
    held = [value for key, value in result.items() if type(value) in (list, dict) and key not in _NOT_RESULTS]
    long = any(type(value) is str and len(value) > _MOST_SHORT_CHARACTERS for value in result.values())
    lists_results = not _RESULTS.isdisjoint(result) or (searches and len(result) <= 3 and "id" not in result)
    return lists_results and bool(held) and not any(held) and not long
