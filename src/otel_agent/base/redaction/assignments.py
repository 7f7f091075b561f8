"""Finding the value that follows a name: in assignments, YAML, XML, flags and directives."""

import re

from otel_agent.base.redaction import fields, names, quoted, unquoted, values
from otel_agent.base.redaction.matches import Span
from otel_agent.base.redaction.names import Kind, Name

# What stands between a name and its value: ` = `, `: `, `"] = `, `: str = ` or ` := `
_ASSIGNMENT = re.compile(
    r"""
    (?P<closing> ["']\]? | \*\* | \[[0-9]*\] )?
    (?P<type> :\ ?[\w.&'\[\]|\ ]{1,40}? (?=\ =\ ) | \ string (?=\ =) )?
    (?P<separator> [ \t]*+ (?: [:?]= | => | =(?![=~]) | :(?!:) (?:\*\*(?=\ ))? ) [ \t]*+ )
    """,
    re.VERBOSE,
)
# The `("ann", ` of `auth=("ann", "...")`
_LOGIN_PAIR = re.compile(r"""(?:\w{0,20}Auth)?\(["'][^"'\n]{1,80}["'], ?""")

_NEXT_LINE = rf"[ \t]*+ \r?\n {unquoted.LINE_PREFIX} [ \t]*+"
# The `value: ` on the line after `- name: DB_PASSWORD`
_YAML_VALUE = re.compile(rf"""["']? {_NEXT_LINE} value: [ \t]++""", re.VERBOSE)
# The `, value: ` of `{name: DB_PASSWORD, value: ...}`
_YAML_FLOW_VALUE = re.compile(r"""["']?,[ ]*value[ ]?[:=][ ]*""")
# An anchor or a tag before a value: `&db ` or `!!str `
_YAML_ANCHOR = re.compile(r"(?:&[\w-]+|!!\w+) +")
# The `|` or `>-` that opens a block
_YAML_BLOCK = re.compile(rf"[|>][+-]? (?={_NEXT_LINE})", re.VERBOSE)
# A line of a block that is a single word, and not the next key
_YAML_BLOCK_LINE = re.compile(
    rf"{_NEXT_LINE} (?P<line>[^\s\"'\\]++) (?<!:) (?=\r?\n|\Z)", re.VERBOSE
)

# The `" value=` of `<add key="Password" value="..."/>`
_XML_VALUE_ATTRIBUTE = re.compile(r"""["']\s++(?i:value)=""")
# The text after a name, in `<password>...</`, `<entry key="password">...</` or
# `<key>password</key><string>...</`
_XML_TEXT = re.compile(
    r"""
    (?: (?P<entry>["']) | (?P<pair> </(?:name|key)> \s*+ <(?:value|string) ) | [ ][^<>\n]{1,200}+ )?
    > \s*+
    (?: <!\[CDATA\[ (?P<cdata>[^\n]{1,256}?) \]\]> | (?P<text> [^<\s]++ (?:[ ][^<\s]++){0,9}+ ) )
    \s*+ </
    """,
    re.VERBOSE,
)
_XML_TAG_OPENING = re.compile(r"<(?:\w+:)?\Z")
_XML_NAME_ATTRIBUTE = re.compile(r"""\b(?:name|key)=["']\Z""")
_XML_LOOK_BACK = 20

_SPACES = re.compile(r"[ \t]++")
# A command that takes a name and then a value, such as `ENV ` or `aws configure set `
_DIRECTIVE = re.compile(r"(?:\b(?:ENV|setenv|setx|config(?:ure)? set)|\bset -[gx]+) +\Z")
_DIRECTIVE_LOOK_BACK = 20
# What comes before `password` in a .netrc file: `machine HOST `, and perhaps `login USER `
_NETRC_ENTRY = re.compile(
    rf"""(?: \bmachine [ ]+ \S+ | (?<![a-z][ ]) \bdefault ) (?: [ \t]+ | {_NEXT_LINE} )
    (?: (?P<login>login) [ \t]+ \S+ (?: [ \t]+ | {_NEXT_LINE} ) )? \Z
    """,
    re.VERBOSE,
)
# The keyword that follows a password in a .netrc file
_NETRC_KEYWORD = re.compile(
    rf"(?: [ \t]+ | {_NEXT_LINE} ) (?:login|machine|account) [ ]", re.VERBOSE
)
_REDIS_DIRECTIVES = ("requirepass", "masterauth")
# What follows a flag in a manual: `--password PASSWORD`, or "the --password flag"
_USAGE_WORD = re.compile(
    r"[A-Z_]+|flags?|options?|arguments?|parameters?|switch|instead|when|which|as|via|from"
)


def secret_after(text: str, name: Name) -> Span | None:
    """Return the value that belongs to a name, if it is a secret."""
    if text.startswith(('"', "'"), name.end):
        found = fields.secret_after(text, name)
        if found:
            return found
    assignment = _ASSIGNMENT.match(text, name.end)
    if assignment:
        return _assigned(text, name, assignment)
    return _in_name_value_entry(text, name) or _in_xml(text, name) or _after_a_space(text, name)


def _assigned(text: str, name: Name, assignment: re.Match[str]) -> Span | None:
    """Read the value after an operator such as `=` or `:`."""
    position = assignment.end()
    separator = assignment["separator"].replace("*", "")  # without Markdown's bold
    operator = separator.strip()
    if quoted.opens_at(text, position):
        is_field = assignment["closing"] in ('"', "'") and operator in (":", "=>")
        if is_field:  # `fields` has judged it already
            return None
        starts_line = not names.line_before(text, name.start).strip()
        return quoted.secret_at(text, position, name, surely_opens=starts_line)
    login = _LOGIN_PAIR.match(text, position)
    if login and name.text == "auth":
        return quoted.secret_at(text, login.end(), name.with_kind(Kind.PASSWORD))
    if operator not in ("=", ":", ":=", "?="):
        return None
    is_source_code = assignment["closing"] in ('"', "'", '"]', "']") or assignment["type"]
    if is_source_code:  # where a value without quotes is usually an expression
        name = name.with_kind(Kind.AMBIGUOUS)
    if operator == ":":
        return _after_a_colon(text, position, name, separator)
    return unquoted.secret_at(text, position, name, separator)


def _after_a_colon(text: str, position: int, name: Name, separator: str) -> Span | None:
    """Read a value without quotes after a colon. It may use YAML's anchors and blocks."""
    is_file_name = text.endswith("/", 0, name.start)  # as in "/etc/passwd: ..."
    if is_file_name:
        return None
    anchor = _YAML_ANCHOR.match(text, position)
    if anchor:
        return _literal(text, anchor.end(), name)
    block = _YAML_BLOCK.match(text, position)
    if block:
        return _yaml_block(text, block.end(), name)
    return unquoted.secret_at(text, position, name, separator)


def _yaml_block(text: str, position: int, name: Name) -> Span | None:
    """Read the lines after `password: |`, as long as each is a single word."""
    line = _YAML_BLOCK_LINE.match(text, position)
    if line is None or not values.is_secret(name, line["line"]):
        return None
    start, end = line.span("line")
    while line:
        end = line.end()
        line = _YAML_BLOCK_LINE.match(text, end)
        if line and line["line"].startswith("---"):
            break
    return Span(start, end)


def _in_name_value_entry(text: str, name: Name) -> Span | None:
    """Read the value of an entry with a `name` and a `value`, as in a container's environment."""
    pair = _YAML_VALUE.match(text, name.end) or _XML_VALUE_ATTRIBUTE.match(text, name.end)
    if pair:
        return _literal(text, pair.end(), name)
    pair = _YAML_FLOW_VALUE.match(text, name.end)
    if pair is None:
        return None
    if quoted.opens_at(text, pair.end()):
        return quoted.secret_at(text, pair.end(), name)
    return unquoted.secret_at(text, pair.end(), name, ": ")


def _in_xml(text: str, name: Name) -> Span | None:
    """Read the text of an XML element that has the name as its tag or its key."""
    before = text[max(name.start - _XML_LOOK_BACK, 0) : name.start]
    is_tag = _XML_TAG_OPENING.search(before) is not None
    is_attribute = _XML_NAME_ATTRIBUTE.search(before) is not None
    if not (is_tag or is_attribute or before.endswith(">")):
        return None
    element = _XML_TEXT.match(text, name.end)
    if element is None:
        return None
    if not (is_tag or element["entry"] or element["pair"]):
        return None
    part = "cdata" if element["cdata"] else "text"
    if not values.is_secret(name, element[part]):
        return None
    return Span.of_group(element, part)


def _after_a_space(text: str, name: Name) -> Span | None:
    """Read a value after a space: of a flag, a directive, a .netrc entry or SQL's `PASSWORD`."""
    spaces = _SPACES.match(text, name.end)
    if spaces is None:
        return None
    position = spaces.end()
    if name.text.startswith("-"):
        return _flag_value(text, position, name)
    before = text[max(name.start - names.MAX_LOOK_BACK, 0) : name.start]
    if name.text in _REDIS_DIRECTIVES or _DIRECTIVE.search(before[-_DIRECTIVE_LOOK_BACK:]):
        return _literal(text, position, name)
    if name.text.upper() == "PASSWORD" and _is_sql(text, position, name, before):
        return quoted.secret_at(text, position, name, surely_opens=False)
    if name.text == "password":
        return _netrc_password(text, position, name, before)
    if name.text.isupper() and before.endswith("#define "):
        return quoted.secret_at(text, position, name)
    return None


def _flag_value(text: str, position: int, name: Name) -> Span | None:
    """Read the value of a flag such as `--password`, unless the text only describes the flag."""
    if quoted.opens_at(text, position):
        return quoted.secret_at(text, position, name, surely_opens=False)
    if position > name.end + 1:  # in a help text, a wide gap comes before the description
        return None
    found = unquoted.word_at(text, position, name)
    if found is None:
        return None
    value = found.of(text).rstrip(".,")
    if value.startswith(("-", "[", "|")) or _USAGE_WORD.fullmatch(value):
        return None
    if values.has_prose_words(value):
        return None
    return found


def _is_sql(text: str, position: int, name: Name, before: str) -> bool:
    """Return whether the word `password` is SQL's keyword, as in `WITH PASSWORD '...'`."""
    if not text.startswith("'", position):
        return False
    return name.text.isupper() or before.lower().endswith(("with ", "login ", "encrypted "))


def _netrc_password(text: str, position: int, name: Name, before: str) -> Span | None:
    """Read the value after the word `password`, if it stands in an entry of a .netrc file."""
    if "machine" not in before and "login" not in before:
        return None
    entry = _NETRC_ENTRY.search(before)
    if entry is None:
        return None
    found = _literal(text, position, name)
    if found is None:
        return None
    is_followed_by_more = _NETRC_KEYWORD.match(text, found.end) is not None
    is_complete = entry["login"] is not None and unquoted.ends_line(text, found.end)
    if is_followed_by_more or is_complete:
        return found
    return None


def _literal(text: str, position: int, name: Name) -> Span | None:
    """Read a string in quotes or a single word, in a place where no source code can stand."""
    if quoted.opens_at(text, position):
        return quoted.secret_at(text, position, name)
    return unquoted.word_at(text, position, name)
