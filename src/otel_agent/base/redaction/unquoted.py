"""Reading a value that has no quotes.

In a settings file such a value is a literal, but in source code it is an expression. Most of this
module tells the two apart.
"""

import re
from typing import NamedTuple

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
# All that may come before a name that starts its line: an indent, `# `, `- ` or `export `
_LINE_OPENING = re.compile(
    rf"""(?: .*\\n )? {LINE_PREFIX} (?P<indent>[ \t]*+) (?: [#;*-][ ]* )?
    (?: (?:export|set|ENV|ARG|declare\ -x) [ ]+ | //\S+: )? (?:\*\*)?
    """,
    re.VERBOSE,
)

# One character of a value
_CHARACTER = r"""
    (?: [^\s"'`\\<]
      | ["'`] (?=[\w!@\#$%^&*])     # a quote that does not close a string around the value
      | \\ [^\snrt"'u]              # a backslash that is no escape of such a string
      | < (?! / | br )
    )
"""
_WORD = re.compile(rf"{_CHARACTER}++", re.VERBOSE)
# What ends a value among others on its line: `;User Id=`, `&next=` or `&&`
_START_OF_NEXT_ITEM = r"; [A-Za-z_][\w ]{0,30}+ = | [&,] [A-Za-z_]\w{0,30}+ = | && | &amp;"
_ITEM = re.compile(rf"(?: (?! {_START_OF_NEXT_ITEM} ) {_CHARACTER} )++", re.VERBOSE)
# The `{a;b}` or the `two words` of a connection string
_UP_TO_SEMICOLON = re.compile(
    r"""\{(?P<braced>[^}\n"]{1,128})\}(?=[;"'\s]|\Z)|(?P<plain>\w+(?: \w+){1,5})(?=;)"""
)
# The further words of a passphrase, up to the end of the line
_MORE_WORDS = re.compile(r"(?: [\w!@$%^&*-]+){1,9}(?=[ \t]*(?:\r?\n|\Z))")
# The end of a line or of the string that holds it, or the start of a comment
_END_OF_LINE = re.compile(r"""["'`]|[ \t]*(?:[\r\n]|\\[nr]|\Z)|[ \t]+[#;]""")
# Another `name=` after the value, and another `=value` or a `?` before the name
_NEXT_SETTING = re.compile(r"[;& ][A-Za-z_][\w ]{0,30}=(?!=)")
_PREVIOUS_SETTING = re.compile(r"(?:=[^\s,;()]*[;& ]|\?)\Z")
# A `[section]`, and then only `name = value` lines up to the name
_INI_SECTION = re.compile(r"\[[\w .:-]+\]\r?\n(?:[^\n=(]*+=[^\n(]*+\n)*+[^\n]*+\Z")

# `name`, `a.b.c`, `a::b`, `$a->b` or `a?.b`
_PATH = r"[A-Za-z_$][\w$]*+(?:(?:\.|::|->|[?!]\.)[A-Za-z_$][\w$]*+)*+"
# The start of a call, a subscript, a generic type or a struct: `f(`, `a[`, `List<` or `T{`
_CALL = re.compile(rf"[!&*@(]*(?P<path>{_PATH})(?:!?\(|\[|<(?=[A-Za-z])|\{{)")
# A closing bracket, or a line that ends with its arguments still open
_CLOSED_CALL = re.compile(r"[)\]>}](?:[\s,;.:)\]\[?\"'`\\]|\Z)|[(\[{,]\s*\Z")
# A variable and an operator, as in `password+salt`
_OPERATION = re.compile(rf"(?P<path>{_PATH})(?:[,;+|%=)]|\?\?)[^0-9]++(?:[0-9]{{1,2}}[^\w].*)?")
# "user's" or "Explicitly-provided"
_COMPOUND_WORD = re.compile(r"[A-Za-z][a-z]*(?:[-'/][A-Za-z][a-z]*)+")
# A variable, perhaps with an operator as in `&key`, `**options` or `token!`
_VARIABLE = re.compile(rf"[!&*@:(+-]{{0,2}}(?P<path>{_PATH})[?!]?")
# Words of source code that hold digits, such as "base64" and "sha256"
_WORD_WITH_A_NUMBER = re.compile(
    r"(?i:(?<![a-z0-9])(?:b64|b32|md5)|(?:base|sha|utf|pbkdf|oauth|int)[0-9]{1,3})|[xX]509"
)
_SECRET_WORD = re.compile(r"[Pp]ass|[Ss]ecret|[Tt]oken|Key|[Cc]redential")
_TYPE_ENDINGS = ("Key", "Token", "Auth")  # as in Ed25519PrivateKey
# Words that are common in the names of variables
_CODE_WORDS = word_set("""
    password passwd pass pwd pw passphrase secret token tok key credential credentials creds auth
    hash hashed self this cls args arg argv kwargs params param options opts config conf cfg
    settings env environ request req form data value val input text raw user result res response
    line item entry field var local props state ctx context str string bytes type optional union
    callable annotated option char buffer array list dict schema column await new lambda function
    func async yield return typeof not get read prompt default compat files temp tmp encoded null
    none undefined true false
""")

_MIN_PASSPHRASE_WORDS = 4  # unless it is the value of an environment variable
_MAX_DIGITS_IN_VARIABLE = 2
_MAX_TRIMMED_PUNCTUATION = 8


class _Context(NamedTuple):
    """The name of a value, and what stands around that name on its line."""

    name: Name
    separator: str  # between the name and the value, with its spaces
    before: str  # the line up to the name
    opening: re.Match[str] | None  # None unless the name starts its line

    @property
    def is_variable(self) -> bool:
        """Whether it is written as an environment variable is: `NAME=value`."""
        return self.separator == "=" and self.name.text.isupper()

    @property
    def fills_the_line(self) -> bool:
        """Whether the value has the line to itself, as in a .env file."""
        return self.is_variable and self.opening is not None


def secret_at(text: str, position: int, name: Name, separator: str) -> Span | None:
    """Return the value that starts at the position, after `=` or `:`, if it is a secret."""
    before = names.line_before(text, name.start)
    context = _Context(name, separator, before, opening=_LINE_OPENING.fullmatch(before))
    if separator == ":" and not context.opening:  # an ARN, a scope or the user in a URL
        return None
    if separator == "=" and before.rstrip().endswith(";"):
        found = _in_connection_string(text, position, name)
        if found:
            return found
    span = _value_span(text, position, context)
    if span is None:
        return None
    if _is_expression(text, span, fills_the_line=context.fills_the_line):
        return None
    if context.opening:
        phrase = _passphrase(text, span, context)
        if phrase:
            return phrase
    if not _is_a_literal_secret(text, span, context):
        return None
    return _extended_to_end(text, span)


def word_at(text: str, position: int, name: Name) -> Span | None:
    """Return the word at the position, if it is a secret.

    This is for places where no source code can stand.
    """
    word = _WORD.match(text, position, position + values.MAX_JUDGED_LENGTH)
    if word is None:
        return None
    value = word[0].rstrip(";")
    if not values.is_secret(name, value):
        return None
    return _extended_to_end(text, Span(position, position + len(value)))


def ends_line(text: str, position: int) -> bool:
    """Return whether nothing but a comment or a closing quote follows the position on its line."""
    return _END_OF_LINE.match(text, position) is not None


def _value_span(text: str, start: int, context: _Context) -> Span | None:
    """Return the range of the value at `start`, without the punctuation that follows it."""
    pattern = _WORD if context.fills_the_line else _ITEM
    found = pattern.match(text, start, start + values.MAX_JUDGED_LENGTH)
    if found is None:
        return None
    value = found[0].rstrip(",;")
    opens_a_bracket = any(bracket in value for bracket in "([{")
    if not context.fills_the_line and not opens_a_bracket:
        value = value.rstrip(",;:.)]}")
    is_in_url_query = context.before.endswith(("?", "&"))
    if is_in_url_query:
        value = value.partition("&")[0]
    return Span(start, start + len(value))


def _is_a_literal_secret(text: str, span: Span, context: _Context) -> bool:
    """Return whether the value is a secret, and neither a variable nor a word of a sentence."""
    value = span.of(text)
    if not values.is_secret(context.name, value):
        return False
    if _could_be_a_variable(value) or _COMPOUND_WORD.fullmatch(value):
        return _is_a_setting(text, span, context)
    return True


def _extended_to_end(text: str, span: Span) -> Span:
    """Extend a long value, which was judged only by its start, to its real end."""
    start, end = span
    if end - start < values.MAX_JUDGED_LENGTH - _MAX_TRIMMED_PUNCTUATION:
        return span
    rest = _ITEM.match(text, end)
    if rest is None:
        return span
    return Span(start, rest.end())


def _in_connection_string(text: str, position: int, name: Name) -> Span | None:
    """Read a value that only a connection string allows: `Pwd={a;b}` or `Password=two words;`."""
    found = _UP_TO_SEMICOLON.match(text, position)
    if found is None:
        return None
    part = found.lastgroup or 0
    if part == "braced" and _could_be_a_variable(found[part]):  # a format string
        return None
    if not values.is_secret(name, found[part]):
        return None
    return Span.of_group(found, part)


def _passphrase(text: str, first_word: Span, context: _Context) -> Span | None:
    """Read several words up to the end of the line, unless they are a description or a command."""
    if context.name.kind is not Kind.PASSWORD:
        return None
    rest = _MORE_WORDS.match(text, first_word.end, first_word.end + values.MAX_JUDGED_LENGTH)
    if rest is None:
        return None
    span = Span(first_word.start, rest.end())
    phrase = span.of(text)
    words = phrase.split()
    if not all(word.isalnum() for word in words):
        return None
    if not context.is_variable and phrase.count(" ") + 1 < _MIN_PASSPHRASE_WORDS:
        return None
    if values.has_prose_words(phrase) or _has_code_words(phrase):
        return None
    if values.looks_generated(words[0]):  # then that word is the whole password
        return None
    return span


def _is_expression(text: str, span: Span, *, fills_the_line: bool) -> bool:
    """Return whether the value is a call, a subscript, a type, an operation or a container."""
    start, end = span
    call = _CALL.match(text, start, end)
    if call:
        return _is_really_a_call(text, call, end)
    if fills_the_line:
        return False
    operation = _OPERATION.fullmatch(text, start, end)
    if operation:
        return _has_code_words(operation["path"])
    if text[start] == "(":
        return not values.looks_generated(span.of(text))
    return text[start] in "[{"


def _is_really_a_call(text: str, call: re.Match[str], end: int) -> bool:
    """Return whether it is a call such as `read(path)`, and not a password such as `xK(9z`."""
    if text.endswith("()", 0, end) or text.startswith(('"', "'"), call.end()):
        return True
    if not _is_made_of_words(call["path"]):
        return False
    if "." in call["path"] or _has_code_words(call["path"]):
        return True
    rest_of_line = text[call.end() - 1 : call.end() + values.MAX_JUDGED_LENGTH].partition("\n")[0]
    return _CLOSED_CALL.search(rest_of_line) is not None


def _could_be_a_variable(value: str) -> bool:
    """Return whether the value reads like the name of a variable or a type."""
    variable = _VARIABLE.fullmatch(value)
    if variable is None:
        return False
    path = variable["path"]
    if not _is_made_of_words(path):
        return False
    digits = [character for character in path if character.isdigit()]
    if not digits or "." in path or path.endswith(_TYPE_ENDINGS):
        return True
    return len(digits) <= _MAX_DIGITS_IN_VARIABLE and _has_code_words(path)


def _is_made_of_words(path: str) -> bool:
    """Return whether each part of a name such as `self.db_password` reads like words."""
    parts = re.split(r"[\W_]+", _WORD_WITH_A_NUMBER.sub("", path))
    return all(_is_a_word(part) for part in parts)


def _is_a_word(part: str) -> bool:
    """Return whether one part of a name reads like words, and not like random characters."""
    if not values.looks_generated(part) or part.endswith(_TYPE_ENDINGS):
        return True
    if not part.isalpha():
        return False
    if _SECRET_WORD.search(part):
        return True
    return values.share_of_vowels(part) >= values.MIN_VOWELS_IN_WORDS


def _has_code_words(value: str) -> bool:
    return not _CODE_WORDS.isdisjoint(words_of(value))


def _is_a_setting(text: str, span: Span, context: _Context) -> bool:
    """Return whether a word that could be a variable is a literal, given where it stands.

    It is one in a place where only a settings file or a command would put it.
    """
    value = span.of(text)
    name = context.name
    if text.startswith((",", ")"), span.end):  # an argument of a call
        return False
    if context.separator == "=" and _is_in_a_command(text, span.end, context):
        is_attribute = "." in value and _has_code_words(value)
        return not is_attribute
    if context.opening is None or not ends_line(text, span.end):
        return False
    if not value[0].isalpha() or name.text.startswith(("self.", "this.")):
        return False
    if "-" in value:  # no identifier has one
        return True
    if "." in value:
        return False
    if context.separator.strip() == ":":
        return _is_a_yaml_value(value, name)
    return _is_an_ini_value(text, value, name, indent=context.opening["indent"])


def _is_a_yaml_value(value: str, name: Name) -> bool:
    """Return whether the line `name: value` is YAML, and not a type annotation."""
    # Types are not in snake_case, and no type in lower case follows a name in capitals.
    if value.islower() and (name.text.isupper() or "_" in value):
        return True
    return not _has_code_words(value)


def _is_an_ini_value(text: str, value: str, name: Name, *, indent: str) -> bool:
    """Return whether the line `name = value` is in a settings file, and not in source code."""
    if _has_code_words(value):
        return False
    if _INI_SECTION.search(text, max(name.start - 2 * names.MAX_LOOK_BACK, 0), name.start):
        return True
    return len(indent) <= 1 and "_" not in value


def _is_in_a_command(text: str, end: int, context: _Context) -> bool:
    """Return whether the `name=value` that ends at `end` is a part of a command or its like.

    That covers a variable of the shell, a flag, a connection string and a line of a log.
    """
    name = context.name
    before = context.before
    if name.text.isupper() or name.text.startswith("-"):
        return True
    if _NEXT_SETTING.match(text, end):
        return True
    if _PREVIOUS_SETTING.search(before):
        return True
    follows_a_word = before.endswith(" ") and before[-2:-1].isalpha()
    return follows_a_word and not _has_code_words(text[name.end : end])
