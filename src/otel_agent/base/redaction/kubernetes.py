"""Finding the data of a Kubernetes Secret, where every value is a secret whatever its name."""

import re
from collections.abc import Iterator

from otel_agent.base.redaction import unquoted, values
from otel_agent.base.redaction.matches import Span

# In JSON or a dict: `"kind": "Secret"`, `"data": {`, and an entry such as `"dsn": "...",`
_KIND_FIELD = re.compile(r"""kind["']?: ?["']?(?P<kind>[A-Z]\w*)""")
_DATA_FIELD = re.compile(r"""(?P<quote>["'])(?:data|stringData)(?P=quote): ?\{""")
_ENTRY_FIELD = re.compile(
    r"""\s*+ (?P<quote>["']) [\w.-]++ (?P=quote) :[ ]?
    (?P=quote) (?P<value> (?: (?!(?P=quote)) [^\\\n] | \\. )*+ ) (?P=quote) ,?
    """,
    re.VERBOSE,
)
# In YAML: a line `key: value`, a value without its quotes and its comment, and the line `---`
_YAML_LINE = re.compile(
    rf"""{unquoted.LINE_PREFIX} (?P<indent> [ ]*+ (?:-[ ])? )
    (?P<key>[\w.-]++) : (?: [ ]++ (?P<value>.*) )?
    """,
    re.VERBOSE,
)
_YAML_SCALAR = re.compile(r"""(?P<quote>["']?)(?P<inside>.+?)(?P=quote)(?: #.*)?""")
_YAML_DOCUMENT_END = re.compile(rf"{unquoted.LINE_PREFIX} ---", re.VERBOSE)
_LINE = re.compile(r"[^\r\n]+")

_MAX_DISTANCE_TO_EARLIER_KIND = 2000
_MAX_DISTANCE_TO_LATER_KIND = 60


def in_fields(text: str) -> Iterator[Span]:
    """Yield the values of Secrets that are written as JSON or as Python's dicts."""
    if "Secret" not in text:
        return
    position = 0
    for data in _DATA_FIELD.finditer(text):
        if data.start() < position:
            continue
        position = data.end()
        spans = []
        entry = _ENTRY_FIELD.match(text, position)
        while entry:
            if _is_real_value(entry["value"]):
                spans.append(Span.of_group(entry, "value"))
            position = entry.end()
            entry = _ENTRY_FIELD.match(text, position)
        if spans and _kind_around(text, data.start(), position) == "Secret":
            yield from spans


def _kind_around(text: str, start: int, end: int) -> str | None:
    """Return the kind of the object whose data lies between `start` and `end`.

    kubectl sorts the kind right after the data, and people write it before the metadata.
    """
    following = _KIND_FIELD.search(text, end, end + _MAX_DISTANCE_TO_LATER_KIND)
    if following and "{" not in text[end : following.start()]:
        return following["kind"]
    earlier = _KIND_FIELD.findall(text, max(start - _MAX_DISTANCE_TO_EARLIER_KIND, 0), start)
    if not earlier:
        return None
    return str(earlier[-1])


def in_yaml(text: str) -> Iterator[Span]:
    """Yield the values of Secrets that are written as YAML."""
    if "kind: Secret" not in text:
        return
    manifest = _Manifest()
    for line in _LINE.finditer(text):
        field = _YAML_LINE.fullmatch(text, line.start(), line.end())
        is_next_manifest = field is not None and field["key"] == "apiVersion"
        if is_next_manifest or _YAML_DOCUMENT_END.fullmatch(line[0]):
            yield from manifest.secrets()
            manifest = _Manifest()
        if field:
            manifest.read(field)
    yield from manifest.secrets()


class _Manifest:
    """Collects the data of one object, since its kind may come before or after the data."""

    def __init__(self) -> None:
        self._is_secret = False
        self._data_indent: int | None = None  # of the `data` key, while we are below it
        self._spans: list[Span] = []

    def read(self, field: re.Match[str]) -> None:
        """Take in one line of the manifest."""
        indent = len(field["indent"])
        if self._data_indent is not None and indent > self._data_indent:
            self._read_entry(field)
            return
        self._data_indent = None
        if field["key"] in ("data", "stringData"):
            self._data_indent = indent
        elif field["key"] == "kind" and (field["value"] or "").strip() == "Secret":
            self._is_secret = True

    def _read_entry(self, field: re.Match[str]) -> None:
        if not field["value"]:
            return
        scalar = _YAML_SCALAR.fullmatch(field.string, *field.span("value"))
        if scalar and _is_real_value(scalar["inside"]):
            self._spans.append(Span.of_group(scalar, "inside"))

    def secrets(self) -> list[Span]:
        """Return the values of the data, if the object has turned out to be a Secret."""
        if not self._is_secret:
            return []
        return self._spans


def _is_real_value(value: str) -> bool:
    """Return whether an entry holds an actual value, and not a placeholder."""
    return not values.is_placeholder(value[: values.MAX_JUDGED_LENGTH])
