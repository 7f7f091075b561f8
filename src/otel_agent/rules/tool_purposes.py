"""Guesses what a tool call is for, from the tool's name and from the command that it runs.

The rules for loops need this. An empty result means that a search found nothing, but is the normal
result of a change. A call that "runs" something is judged by its command, where it has one.
"""

import functools
import re
from typing import Any, Literal

from otel_agent.protocols import lenient_json

Purpose = Literal["searches", "reads", "runs", "changes", "undoes", "checks", "thinks", "other"]

_MAX_COMMAND_CHARACTERS = 4000
_MAX_SUBCOMMAND_CHARACTERS = 20

# The words in a tool's name that show its purpose
_WORDS_BY_PURPOSE: dict[Purpose, str] = {
    "undoes": "undo revert restore rollback",
    "thinks": "think reflect todo todos scratchpad",
    "changes": """write edit save set put update delete remove create add insert send append apply
        patch move copy rename replace mkdir click press scroll notify upload mark print emit
        publish close wait sleep fix modify change editor install""",
    "checks": "lint check validate verify scan audit diagnostics errors warnings problems mypy",
    "searches": "grep rg search find query lookup look glob retrieve locate",
    "runs": """run exec execute bash shell sh cmd command terminal python ipython sql test tests
        format commit post log store type record""",
    "reads": "list ls get fetch read view",
}
_PURPOSE_BY_WORD = {
    word: purpose for purpose, words in _WORDS_BY_PURPOSE.items() for word in words.split()
}
# These count only if the name has no other verb, as they are often nouns or say little.
_WEAK_WORDS = """run exec execute bash shell sh cmd command terminal python ipython sql test tests
    format log store type record post commit editor patch change mark query"""
# These say what the tool is for, whether it gets them or writes them.
_DECIDING_NOUNS = {"todo", "todos", "scratchpad", "diagnostics", "errors", "warnings", "problems"}
# A word of a name such as `read_file`, `readFile` or `HTTPGet`
_WORD_OF_A_NAME = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")

# The commands and code that show a purpose. The first purpose that fits wins.
_COMMANDS_BY_PURPOSE: dict[Purpose, re.Pattern[str]] = {
    "undoes": re.compile(
        # git checkout -- a.py
        r"\bgit (checkout (--|\.|HEAD)|restore|reset --hard|revert|stash\s*($|[;&]))"
        r"|\bpatch -R"
    ),
    "changes": re.compile(
        # sed -i s/a/b/ a.py, or rm a.py
        r"(^|&&|[;|\n])[ \t]*"
        r"((sed|perl)\b.{0,20} -\w*i|(tee|patch|mv|cp|rm|touch|mkdir|chmod|edit|git apply) )"
        # pip install requests
        r"|\b(pip3?|npm|apt-get|apt|conda) install "
        # echo a > a.txt
        r"|\b(cat|echo|printf|sed|awk)\b[^\n|]{0,200}"
        r"[^2&=-]>>?"  # a redirection, and not 2>, &>, => or ->
        r" ?(?!/dev/|&)[\w./~$\"']"  # to a file
        # path.write_text("a")
        r"|\.write(_text|lines)?\("
    ),
    # grep -r a ., unless it acts on what it finds
    "searches": re.compile(
        r"(^|&&|[;|])\s*(git )?(grep|rg|ag|find|fd|locate) (?!.*(-delete|-exec|xargs|>[^&/]))"
    ),
    # cd src && cat a.py, with no further command
    "reads": re.compile(
        r"^(cd \S+ *(&&|;))?\s*(cat|ls|nl|head|tail|less|sed -n|git (log|show|diff))\b[^;&\n]*$"
    ),
}
# The start of SQL or GraphQL that writes
_WRITING_QUERY = re.compile(r"\s*(insert|update|delete|create|drop|alter|mutation)\b", re.I)


@functools.lru_cache(maxsize=1024)
def of_name(name: str) -> Purpose:
    """Return what a tool is for, judged by the first verb in its name."""
    words = [word.lower() for word in _WORD_OF_A_NAME.findall(name)]
    known = [word for word in words if word in _PURPOSE_BY_WORD]
    verbs = [word for word in known if word not in _WEAK_WORDS.split()]
    if not verbs:
        return _of_weak_words(known)
    purpose = _PURPOSE_BY_WORD[verbs[0]]
    for noun in sorted(_DECIDING_NOUNS.intersection(known)):
        if purpose == "reads" or (purpose == "changes" and _PURPOSE_BY_WORD[noun] == "thinks"):
            return _PURPOSE_BY_WORD[noun]
    return purpose


def _of_weak_words(words: list[str]) -> Purpose:
    """Return the first purpose among some words. To run something is to do what that does."""
    purposes = [_PURPOSE_BY_WORD[word] for word in words]
    for purpose in purposes:
        if purpose != "runs":
            return purpose
    return "runs" if purposes else "other"


def of_call(name: str, arguments: Any) -> Purpose:
    """Return what a call is for: a shell's by its command, and an editor's by its subcommand."""
    purpose = of_name(name)
    if purpose == "runs":
        return _of_commands([text[:_MAX_COMMAND_CHARACTERS] for text in _strings_in(arguments)])
    if purpose == "changes":
        subcommand = lenient_json.text(lenient_json.obj(arguments).get("command"))
        subcommand_purpose = of_name(subcommand[:_MAX_SUBCOMMAND_CHARACTERS])
        if subcommand_purpose in ("reads", "undoes"):
            return subcommand_purpose
    return purpose


def has_writing_query(arguments: Any) -> bool:
    """Return whether an argument is a query that writes, such as an INSERT."""
    return any(_WRITING_QUERY.match(text) for text in _strings_in(arguments))


def _of_commands(commands: list[str]) -> Purpose:
    if any(_WRITING_QUERY.match(command) for command in commands):
        return "changes"
    for purpose, pattern in _COMMANDS_BY_PURPOSE.items():
        if any(pattern.search(command) for command in commands):
            return purpose
    return "runs"


def _strings_in(arguments: Any) -> list[str]:
    return [value for value in lenient_json.obj(arguments).values() if type(value) is str]
