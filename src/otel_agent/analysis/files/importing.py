"""Reading an exported file. All of it is checked before any of it is stored."""

import base64
import io
from collections.abc import Callable, Container
from typing import Any

import msgspec

from otel_agent.analysis.files.exporting import FORMAT, VERSION, Line
from otel_agent.base.compression import zstd
from otel_agent.protocols import lenient_json
from otel_agent.store.db.database import open_database
from otel_agent.store.db.rows import epoch_ms
from otel_agent.store.read.contents import content_id, link_id
from otel_agent.store.read.ra_h import NO_SESSION
from otel_agent.store.write.transfer import COLUMNS, REST, TABLES, Bundle, unpack, unpack_rest

MAX_LINE_BYTES = 256 << 20
MAX_BYTES = 2 << 30
_ZSTD_START = b"\x28\xb5\x2f\xfd"
_FOR_READERS = ("cost", "error", "event")  # the types of line that an import skips
_MAX_EXACT_NUMBER = 1 << 53
_TYPE_NAMES = {str: "text", int: "a whole number", float: "a number"}


class Damaged(Exception):
    """Raised for a file that cannot be imported. The message names the line and the cause."""


class Imported(msgspec.Struct):
    """Holds what a file had, and how much of that was new to the store."""

    sessions: list[str]
    chats: int
    new_chats: int
    new_runs: int
    new_keys: int


def into_store(path: str, bundles: list[Bundle]) -> Imported:
    """Store some bundles, in one transaction."""
    with open_database(path) as database:
        return database.write(lambda connection: _unpack_all(connection, bundles))


def _unpack_all(connection: Any, bundles: list[Bundle]) -> Imported:
    imported = Imported(sessions=[], chats=0, new_chats=0, new_runs=0, new_keys=0)
    for bundle in bundles:
        if bundle.session_id is not None:
            imported.sessions.append(bundle.session_id)
            imported.chats += len(bundle.rows["chat"])
            imported.new_chats += unpack(connection, bundle)
    for bundle in bundles:
        if bundle.session_id is None:
            new_runs, new_keys = unpack_rest(connection, bundle)
            imported.new_runs += new_runs
            imported.new_keys += new_keys
    return imported


def read(file: io.BufferedReader, progress: Callable[[int], None] = lambda _: None) -> list[Bundle]:
    """Read a file of one session or several, which may be compressed. Raises Damaged.

    `progress` is called with the number of each line.
    """
    source = zstd.ZstdFile(file) if file.peek(4).startswith(_ZSTD_START) else file
    reader = _FileReader()
    number = 0
    try:
        while True:
            number += 1
            data = source.readline(MAX_LINE_BYTES + 1)
            if not data:
                return reader.finish()
            progress(number)
            reader.add(data)
    except UnicodeDecodeError:
        cause = "it is not UTF-8"
    except (msgspec.DecodeError, RecursionError) as error:
        cause = f"it is not a JSON object ({error})"
    except (EOFError, zstd.ZstdError) as error:
        cause = f"the compressed data is cut off or damaged ({error})"
    except ValueError as error:
        cause = str(error)
    raise Damaged(f"line {number}: {cause}")


class _FileReader:
    """Collects the lines of a file into bundles. Its methods raise ValueError."""

    def __init__(self) -> None:
        self._bundles: list[Bundle] = []
        self._current: _BundleReader | None = None
        self._size = 0

    def add(self, data: bytes) -> None:
        self._size += len(data)
        if len(data) > MAX_LINE_BYTES or self._size > MAX_BYTES:
            raise ValueError(
                "it is over the limit of 256 MiB for a line, or 2 GiB for the file, uncompressed"
            )
        text = data.decode("utf-8-sig").strip()
        if not text:
            return
        line = msgspec.json.decode(text, type=dict[str, Any])
        if self._current is None:
            self._current = _BundleReader(line)
        elif line.get("type") == "end":
            self._bundles.append(self._current.finish(line))
            self._current = None
        else:
            self._current.add(line)

    def finish(self) -> list[Bundle]:
        if self._current is not None:
            raise ValueError("the file ends before its session does")
        if not self._bundles:
            raise ValueError("the file is empty")
        return self._bundles


class _BundleReader:
    """Checks and collects the lines of one session, or of the rest of a store.

    Its methods raise ValueError.
    """

    def __init__(self, header: Line) -> None:
        if header.get("type") not in ("session", "store") or header.get("format") != FORMAT:
            raise ValueError(
                "it is not the start of a session that `otel-agent export` wrote, "
                "nor of a transcript of Claude Code or Codex"
            )
        version = _field(header, "version", int)
        if version > VERSION:
            raise ValueError(
                f"its format is version {version}, and this otel-agent reads up to {VERSION}; "
                "upgrade it"
            )
        if header["type"] == "session":
            self._bundle = Bundle(_field(header, "session_id", str), {kind: [] for kind in TABLES})
        else:
            self._bundle = Bundle(None, {kind: [] for kind in REST})
        self._lines = 1
        # These hold the ids read so far. None is among them, since a row may refer to nothing.
        self._history_lengths: dict[str | None, int] = {None: 0}
        self._message_ids: set[str | None] = {None}
        self._body_ids: set[str | None] = {None}

    def add(self, line: Line) -> None:
        """Take a line between the first and the last."""
        self._lines += 1
        kind = lenient_json.name(line.get("type"))
        if kind in self._bundle.rows:
            self._add_row(kind, lenient_json.obj(line.get("row")))
        elif kind == "wire_message":
            self._add_message(line)
        elif kind == "wire_history":
            self._add_link(line)
        elif kind == "wire_body":
            self._add_body(line)
        elif kind not in _FOR_READERS and "role" not in line:
            raise ValueError(
                f'it has neither a "role" nor a "type" that belongs here (its type is {kind})'
            )

    def finish(self, last_line: Line) -> Bundle:
        """Check that nothing is missing, and return the bundle."""
        written = _field(last_line, "lines", int)
        if written != self._lines:
            raise ValueError(
                f"the session was written with {written} lines before this one, "
                f"but has {self._lines}"
            )
        if self._bundle.rows.get("chat") == []:
            raise ValueError("the session has no chat")
        return self._bundle

    def _add_message(self, line: Line) -> None:
        text = _field(line, "json", str)
        _require_id(line, content_id(text.encode()))
        self._message_ids.add(line["id"])
        self._bundle.messages.append({"id": line["id"], "json": text})

    def _add_link(self, line: Line) -> None:
        parent_id = lenient_json.name(line.get("parent_id"))
        message_id = _field(line, "message_id", str)
        _require_known(self._history_lengths, parent_id)
        _require_known(self._message_ids, message_id)
        _require_id(line, link_id(parent_id, message_id))
        length = self._history_lengths[parent_id] + 1
        self._history_lengths[line["id"]] = length
        self._bundle.links.append(
            {"id": line["id"], "parent_id": parent_id, "message_id": message_id, "length": length}
        )

    def _add_body(self, line: Line) -> None:
        body = _body_of(line)
        _require_id(line, content_id(body))
        self._body_ids.add(line["id"])
        self._bundle.bodies.append({"id": line["id"], "zstd": zstd.compress(body, 1)})

    def _add_row(self, kind: str, given: Line) -> None:
        row = _typed_row(kind, given)
        _require_what_we_write(kind, row)
        has_session = "session_id" in COLUMNS[kind]
        if has_session and row.get("session_id", NO_SESSION) != self._bundle.session_id:
            raise ValueError(f"this {kind} belongs to another session")
        _require_known(self._history_lengths, row.get("history_id"))
        _require_known(self._message_ids, row.get("system_id"))
        _require_known(self._message_ids, row.get("tools_id"))
        _require_known(self._body_ids, row.get("request_frame_id"))
        _require_known(self._body_ids, row.get("response_body_id"))
        self._bundle.rows[kind].append(row)


def _body_of(line: Line) -> bytes:
    if "base64" in line:
        return base64.b64decode(_field(line, "base64", str))
    text: str = _field(line, "text", str)
    return text.encode()


def _typed_row(kind: str, given: Line) -> Line:
    """Check a row's fields against its table's columns, and return it without its nulls."""
    columns = COLUMNS[kind]
    unknown = given.keys() - columns.keys()
    if unknown:
        raise ValueError(f'a {kind} has no field "{min(unknown)}"')
    row = {}
    for name, (expected, is_required) in columns.items():
        if is_required or given.get(name) is not None:
            row[name] = _field(given, name, expected)
    return row


def _require_what_we_write(kind: str, row: Line) -> None:
    """Check the fields that our own rows always have. Those of other writers may hold anything."""
    if kind == "call":
        _field(row, "unpriced", int)
        if "input_tokens" in row:
            _field(row, "cache_read_tokens", int)
            _field(row, "cache_write_tokens", int)
    is_ours = kind in ("call", "span") or "llm_calls_count" in row or "revision" in row
    if is_ours:
        _field(row, "trace_id", str)
        _field(row, "span_id", str)
        if not epoch_ms(row["ts"]) and not row["ts"].startswith("1970-"):
            raise ValueError('"ts" should be a time')


def _field(line: Line, name: str, expected: type) -> Any:
    """Return a field, or raise ValueError if it is missing or does not fit its type."""
    value = line.get(name)
    has_type = type(value) is expected or (type(value) is int and expected is float)
    is_too_large = isinstance(value, int | float) and abs(value) >= _MAX_EXACT_NUMBER
    if not has_type or is_too_large:
        raise ValueError(f'"{name}" should be {_TYPE_NAMES[expected]}')
    return expected(value)


def _require_id(line: Line, hash_of_content: str) -> None:
    if line.get("id") != hash_of_content:
        raise ValueError("its content has changed since it was exported")


def _require_known(known_ids: Container[str | None], wanted_id: str | None) -> None:
    if wanted_id not in known_ids:
        raise ValueError("it refers to a message or a body that no earlier line holds")
