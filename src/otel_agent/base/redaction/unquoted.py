"""Reading a value without quotes. In a file of settings it is a literal, but in source code it is an expression."""

import re

from otel_agent.base.redaction import names, values
from otel_agent.base.redaction.matches import Span
from otel_agent.base.redaction.names import Kind, Name, word_set, words_of

# What grep, diff, `cat -n`, an editor or a container's log puts before a line
LINE_PREFIX = r"""
    (?> [\w./~-]{1,120}? (?: :[0-9]{1,7}: | -[0-9]{1,7}- )        # a file and a line number
      | [ ]{0,12}+ [0-9]{1,7}+ (?: [:\t→-] | [ ]?[|│] | [ ] )     # a line number
      | [\w~-]{0,60}+ [./] [\w./-]{1,120}+ :                      # a file
      | [\w-]{1,60}+ [ ]++ \| [ ]                                 # a container
    )?
    [+<>-]?
"""
_LINE_OPENING = re.compile(
    rf"""(?: .*\\n )? {LINE_PREFIX} (?P<indent>[ \t]*+) (?: [#;*-][ ]* )?
    (?: (?:export|set|ENV|ARG|declare\ -x) [ ]+ | //\S+: )? (?:\*\*)?
    """,
    re.VERBOSE,
)

_CHARACTER = r"""
    (?: [^\s"'`\\<]
      | ["'`] (?=[\w!@\#$%^&*])     # a quote that does not close a string around the value
      | \\ [^\snrt"'u]              # a backslash that is no escape of such a string
      | < (?! / | br )
    )
"""
_WORD = re.compile(rf"{_CHARACTER}++", re.VERBOSE)
_START_OF_NEXT_ITEM = r"; [A-Za-z_][\w ]{0,30}+ = | [&,] [A-Za-z_]\w{0,30}+ = | && | &amp;"
_ITEM = re.compile(rf"(?: (?! {_START_OF_NEXT_ITEM} ) {_CHARACTER} )++", re.VERBOSE)
_UP_TO_SEMICOLON = re.compile(
    r"""\{(?P<braced>[^}\n"]{1,128})\}(?=[;"'\s]|\Z)|(?P<plain>\w+(?: \w+){1,5})(?=;)"""
)
_MORE_WORDS = re.compile(r"(?: [\w!@$%^&*-]+){1,9}(?=[ \t]*(?:\r?\n|\Z))")
_END_OF_LINE = re.compile(r"""["'`]|[ \t]*(?:[\r\n]|\\[nr]|\Z)|[ \t]+[#;]""")
_NEXT_SETTING = re.compile(r"[;& ][A-Za-z_][\w ]{0,30}=(?!=)")
_PREVIOUS_SETTING = re.compile(r"(?:=[^\s,;()]*[;& ]|\?)\Z")
_INI_SECTION = re.compile(r"\[[\w .:-]+\]\r?\n(?:[^\n=(]*+=[^\n(]*+\n)*+[^\n]*+\Z")

_PATH = r"[A-Za-z_$][\w$]*+(?:(?:\.|::|->|[?!]\.)[A-Za-z_$][\w$]*+)*+"
_CALL = re.compile(rf"[!&*@(]*(?P<path>{_PATH})(?:!?\(|\[|<(?=[A-Za-z])|\{{)")
_CLOSED_CALL = re.compile(r"[)\]>}](?:[\s,;.:)\]\[?\"'`\\]|\Z)|[(\[{,]\s*\Z")
_OPERATION = re.compile(rf"(?P<path>{_PATH})(?:[,;+|%=)]|\?\?)[^0-9]++(?:[0-9]{{1,2}}[^\w].*)?")
_COMPOUND_WORD = re.compile(r"[A-Za-z][a-z]*(?:[-'/][A-Za-z][a-z]*)+")
_VARIABLE = re.compile(rf"[!&*@:(+-]{{0,2}}(?P<path>{_PATH})[?!]?")
_WORD_WITH_A_NUMBER = re.compile(
    r"(?i:(?<![a-z0-9])(?:b64|b32|md5)|(?:base|sha|utf|pbkdf|oauth|int)[0-9]{1,3})|[xX]509"
)
_SECRET_WORD = re.compile(r"[Pp]ass|[Ss]ecret|[Tt]oken|Key|[Cc]redential")
_TYPE_ENDINGS = ("Key", "Token", "Auth")  # as in Ed25519PrivateKey
_CODE_WORDS = word_set("""
    password passwd pass pwd pw passphrase secret token tok key credential credentials creds auth hash hashed
    self this cls args arg argv kwargs params param options opts config conf cfg settings env environ request req form
    data value val input text raw user result res response line item entry field var local props state ctx context
    str string bytes type optional union callable annotated option char buffer array list dict schema column
    await new lambda function func async yield return typeof not get read prompt default compat files temp tmp encoded
    null none undefined true false
""")


def secret_at(text: str, position: int, name: Name, separator: str) -> Span | None:
    """Return the value that starts at the position, after `=` or `:`, if it is a secret."""
    before = names.line_before(text, name.start)
    opening = _LINE_OPENING.fullmatch(before)
    if separator == ":" and not opening:  # an ARN, a scope or the user in a URL
        return None
    if separator == "=" and before.rstrip().endswith(";"):
        found = _in_connection_string(text, position, name)
        if found:
            return found
    is_variable = separator == "=" and name.text.isupper()
    fills_the_line = is_variable and opening is not None
    span = _extent(text, position, fills_the_line=fills_the_line)
    if span is None:
        return None
    if before.endswith(("?", "&")) and "&" in text[position : span[1]]:  # the query of a URL
        span = position, text.index("&", position)
    value = text[position : span[1]]
    if _is_expression(text, span, fills_the_line=fills_the_line):
        return None
    if opening:
        phrase = _passphrase(text, span, name, is_variable=is_variable)
        if phrase:
            return phrase
    if not values.is_secret(name, value):
        return None
    is_ambiguous = _could_be_a_variable(value) or _COMPOUND_WORD.fullmatch(value)
    if is_ambiguous and not _is_a_setting(text, span, name, separator, opening):
        return None
    return _whole(text, span)


def word_at(text: str, position: int, name: Name) -> Span | None:
    """Return the word at the position if it is a secret. It is for places where no source code can stand."""
    word = _WORD.match(text, position, position + values.MAX_JUDGED_LENGTH)
    if word is None:
        return None
    value = word[0].rstrip(";")
    if not values.is_secret(name, value):
        return None
    return _whole(text, (position, position + len(value)))


def ends_line(text: str, position: int) -> bool:
    return _END_OF_LINE.match(text, position) is not None


def _extent(text: str, start: int, *, fills_the_line: bool) -> Span | None:
    pattern = _WORD if fills_the_line else _ITEM
    found = pattern.match(text, start, start + values.MAX_JUDGED_LENGTH)
    if found is None:
        return None
    value = found[0].rstrip(",;")
    if not fills_the_line and not any(bracket in value for bracket in "([{"):
        value = value.rstrip(",;:.)]}")
    return start, start + len(value)


def _whole(text: str, span: Span) -> Span:
    """Extend a value that was judged by its start to its end."""
    start, end = span
    if end - start < values.MAX_JUDGED_LENGTH - 8:  # some punctuation may have been taken off
        return span
    rest = _ITEM.match(text, end)
    if rest is None:
        return span
    return start, rest.end()


def _in_connection_string(text: str, position: int, name: Name) -> Span | None:
    """Read the values that only a connection string allows: `Pwd={a;b}` and `Password=two words;`."""
    found = _UP_TO_SEMICOLON.match(text, position)
    if found is None:
        return None
    part = found.lastgroup or 0
    if part == "braced" and _could_be_a_variable(found[part]):  # a format string
        return None
    if not values.is_secret(name, found[part]):
        return None
    return found.span(part)


def _passphrase(text: str, first_word: Span, name: Name, *, is_variable: bool) -> Span | None:
    """Read several words up to the end of the line, if they are neither a description nor a command."""
    rest = _MORE_WORDS.match(text, first_word[1], first_word[1] + values.MAX_JUDGED_LENGTH)
    if rest is None or name.kind is not Kind.PASSWORD:
        return None
    phrase = text[first_word[0] : rest.end()]
    if not all(word.isalnum() for word in phrase.split()):
        return None
    if not is_variable and phrase.count(" ") < 3:
        return None
    if values.has_prose_words(phrase) or _has_code_words(phrase):
        return None
    if values.looks_generated(phrase.split()[0]):
        return None
    return first_word[0], rest.end()


def _is_expression(text: str, span: Span, *, fills_the_line: bool) -> bool:
    """Whether the value is a call, a subscript, a generic type, an operation or a container."""
    start, end = span
    call = _CALL.match(text, start, end)
    if call:
        return _is_really_a_call(text, call, end)
    operation = _OPERATION.fullmatch(text, start, end)
    if operation and not fills_the_line:
        return _has_code_words(operation["path"])
    if text[start] not in "([{":
        return False
    if fills_the_line:
        return False
    return text[start] in "[{" or not values.looks_generated(text[start:end])


def _is_really_a_call(text: str, call: re.Match[str], end: int) -> bool:
    """Tell `read(path)` from a password with a bracket in it, such as `xK(9z`."""
    if text.endswith("()", 0, end) or text.startswith(('"', "'"), call.end()):
        return True
    if not _is_made_of_words(call["path"]):
        return False
    if "." in call["path"] or _has_code_words(call["path"]):
        return True
    rest_of_line = text[call.end() - 1 : call.end() + values.MAX_JUDGED_LENGTH].partition("\n")[0]
    return _CLOSED_CALL.search(rest_of_line) is not None


def _could_be_a_variable(value: str) -> bool:
    variable = _VARIABLE.fullmatch(value)
    if variable is None:
        return False
    path = variable["path"]
    digits = sum(character.isdigit() for character in path)
    if digits == 0:
        return _is_made_of_words(path)
    if not _is_made_of_words(path):
        return False
    if "." in path or path.endswith(_TYPE_ENDINGS):
        return True
    return digits <= 2 and _has_code_words(path)


def _is_made_of_words(path: str) -> bool:
    parts = re.split(r"[\W_]+", _WORD_WITH_A_NUMBER.sub("", path))
    return all(_is_a_word(part) for part in parts)


def _is_a_word(part: str) -> bool:
    if not values.looks_generated(part) or part.endswith(_TYPE_ENDINGS):
        return True
    if not part.isalpha():
        return False
    if _SECRET_WORD.search(part):
        return True
    return values.share_of_vowels(part) >= values.MIN_VOWELS_IN_WORDS


def _has_code_words(value: str) -> bool:
    return not _CODE_WORDS.isdisjoint(words_of(value))


def _is_a_setting(
    text: str, span: Span, name: Name, separator: str, opening: re.Match[str] | None
) -> bool:
    """Whether a word that could be a variable stands where only a file of settings or a command would put it."""
    start, end = span
    value = text[start:end]
    if text.startswith((",", ")"), end):
        return False
    if separator == "=" and _is_in_a_command(text, name, end):
        return "." not in value or not _has_code_words(value)
    if opening is None or not ends_line(text, end):
        return False
    if not value[0].isalpha() or name.text.startswith(("self.", "this.")):
        return False
    if "-" in value:  # no identifier has one
        return True
    is_yaml = separator.strip() == ":"
    # Types are not in snake_case, and no type follows the name of a container's variable in lower case.
    if is_yaml and value.islower() and (name.text.isupper() or "_" in value):
        return "." not in value
    if _has_code_words(value) or "." in value:
        return False
    if is_yaml:
        return True
    if _INI_SECTION.search(text, max(name.start - 2 * names.MAX_LOOK_BACK, 0), name.start):
        return True
    return len(opening["indent"]) <= 1 and "_" not in value


def _is_in_a_command(text: str, name: Name, end: int) -> bool:
    """Whether `name=value` is a variable of the shell, a flag, or a part of a connection string or of a log line."""
    if name.text.isupper() or name.text.startswith("-"):
        return True
    if _NEXT_SETTING.match(text, end):
        return True
    before = names.line_before(text, name.start)
    if _PREVIOUS_SETTING.search(before):
        return True
    follows_a_word = before.endswith(" ") and before[-2:-1].isalpha()
    return follows_a_word and not _has_code_words(text[name.end : end])
