"""The syntaxes in which a value follows its name: assignments, YAML, XML, flags and directives."""

import re

from otel_agent.base.redaction import fields, names, quoted, unquoted, values
from otel_agent.base.redaction.matches import Span
from otel_agent.base.redaction.names import Kind, Name

_ASSIGNMENT = re.compile(
    r"""
    (?P<closing> ["']\]? | \*\* | \[[0-9]*\] )?
    (?P<type> :\ ?[\w.&'\[\]|\ ]{1,40}? (?=\ =\ ) | \ string (?=\ =) )?
    (?P<separator> [ \t]*+ (?: [:?]= | => | =(?![=~]) | :(?!:) (?:\*\*(?=\ ))? ) [ \t]*+ )
    """,
    re.VERBOSE,
)
_LOGIN_PAIR = re.compile(r"""(?:\w{0,20}Auth)?\(["'][^"'\n]{1,80}["'], ?""")  # auth=("ann", "...")
_NEXT_LINE = rf"[ \t]*+ \r?\n {unquoted.LINE_PREFIX} [ \t]*+"
_YAML_VALUE = re.compile(rf"""["']? {_NEXT_LINE} value: [ \t]++""", re.VERBOSE)
_YAML_FLOW_VALUE = re.compile(r"""["']?,[ ]*value[ ]?[:=][ ]*""")
_YAML_ANCHOR = re.compile(r"(?:&[\w-]+|!!\w+) +")
_YAML_BLOCK = re.compile(rf"[|>][+-]? (?={_NEXT_LINE})", re.VERBOSE)
_YAML_BLOCK_LINE = re.compile(
    rf"{_NEXT_LINE} (?P<line>[^\s\"'\\]++) (?<!:) (?=\r?\n|\Z)", re.VERBOSE
)

_XML_VALUE_ATTRIBUTE = re.compile(r"""["']\s++(?i:value)=""")
_XML_TEXT = re.compile(
    r"""
    (?: (?P<entry>["']) | (?P<pair> </(?:name|key)> \s*+ <(?:value|string) ) | [ ][^<>\n]{1,200}+ )? > \s*+
    (?: <!\[CDATA\[ (?P<cdata>[^\n]{1,256}?) \]\]> | (?P<text> [^<\s]++ (?:[ ][^<\s]++){0,9}+ ) ) \s*+ </
    """,
    re.VERBOSE,
)
_XML_TAG_OPENING = re.compile(r"<(?:\w+:)?\Z")
_XML_NAME_ATTRIBUTE = re.compile(r"""\b(?:name|key)=["']\Z""")

_SPACES = re.compile(r"[ \t]++")
_DIRECTIVE = re.compile(r"(?:\b(?:ENV|setenv|setx|config(?:ure)? set)|\bset -[gx]+) +\Z")
_NETRC_ENTRY = re.compile(
    rf"""(?: \bmachine [ ]+ \S+ | (?<![a-z][ ]) \bdefault ) (?: [ \t]+ | {_NEXT_LINE} )
    (?: (?P<login>login) [ \t]+ \S+ (?: [ \t]+ | {_NEXT_LINE} ) )? \Z
    """,
    re.VERBOSE,
)
_NETRC_LOGIN = re.compile(rf"(?: [ \t]+ | {_NEXT_LINE} ) (?:login|machine|account) [ ]", re.VERBOSE)
_SERVER_DIRECTIVES = ("requirepass", "masterauth")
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
    return _paired(text, name) or _in_xml(text, name) or _after_a_space(text, name)


def _assigned(text: str, name: Name, assignment: re.Match[str]) -> Span | None:
    position = assignment.end()
    separator = assignment["separator"].replace("*", "")
    is_field = assignment["closing"] in ('"', "'") and separator.strip() in (":", "=>")
    if quoted.opens_at(text, position):
        if is_field:  # it has been judged as one
            return None
        opens_line = not names.line_before(text, name.start).strip()
        return quoted.secret_at(text, position, name, surely_opens=opens_line)
    login = _LOGIN_PAIR.match(text, position)
    if login and name.text == "auth":
        return quoted.secret_at(text, login.end(), name._replace(kind=Kind.PASSWORD))
    if separator.strip() not in ("=", ":", ":=", "?="):
        return None
    if (
        text.endswith("/", 0, name.start) and separator.strip() == ":"
    ):  # a file, as in "/etc/passwd: ..."
        return None
    if assignment["closing"] in ('"', "'", '"]', "']") or assignment["type"]:
        name = name._replace(kind=Kind.AMBIGUOUS)
    if separator.strip() == ":":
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
    return start, end


def _paired(text: str, name: Name) -> Span | None:
    """Read the value of an entry that has a `name` and a `value`, as a container's environment does."""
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
    before = text[max(name.start - 20, 0) : name.start]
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
    return element.span(part)


def _after_a_space(text: str, name: Name) -> Span | None:
    """Read the value of a flag, of a directive such as `ENV`, of a `.netrc` entry or of SQL's `PASSWORD`."""
    spaces = _SPACES.match(text, name.end)
    if spaces is None:
        return None
    position = spaces.end()
    if name.text.startswith("-"):
        return _flag_value(text, position, name)
    before = text[max(name.start - names.MAX_LOOK_BACK, 0) : name.start]
    if name.text in _SERVER_DIRECTIVES or _DIRECTIVE.search(before[-20:]):
        return _literal(text, position, name)
    if name.text.upper() == "PASSWORD" and _is_sql(text, position, name, before):
        return quoted.secret_at(text, position, name, surely_opens=False)
    if name.text == "password":
        return _netrc_password(text, position, name, before)
    if name.text.isupper() and before.endswith("#define "):
        return quoted.secret_at(text, position, name)
    return None


def _flag_value(text: str, position: int, name: Name) -> Span | None:
    if quoted.opens_at(text, position):
        return quoted.secret_at(text, position, name, surely_opens=False)
    found = unquoted.word_at(text, position, name)
    if (
        found is None or position > name.end + 1
    ):  # a wide gap comes before the description in a help text
        return None
    value = text[found[0] : found[1]].rstrip(".,")
    if value.startswith(("-", "[", "|")) or _USAGE_WORD.fullmatch(value):
        return None
    if values.has_prose_words(value):
        return None
    return found


def _is_sql(text: str, position: int, name: Name, before: str) -> bool:
    if not text.startswith("'", position):
        return False
    return name.text.isupper() or before.lower().endswith(("with ", "login ", "encrypted "))


def _netrc_password(text: str, position: int, name: Name, before: str) -> Span | None:
    if "machine" not in before and "login" not in before:
        return None
    entry = _NETRC_ENTRY.search(before)
    if entry is None:
        return None
    found = _literal(text, position, name)
    if found is None:
        return None
    is_followed_by_more = _NETRC_LOGIN.match(text, found[1]) is not None
    is_complete = entry["login"] is not None and unquoted.ends_line(text, found[1])
    if is_followed_by_more or is_complete:
        return found
    return None


def _literal(text: str, position: int, name: Name) -> Span | None:
    if quoted.opens_at(text, position):
        return quoted.secret_at(text, position, name)
    return unquoted.word_at(text, position, name)
