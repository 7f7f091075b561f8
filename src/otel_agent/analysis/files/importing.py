"""Reading an exported file. All of it is checked before any of it is stored."""

import base64
import io
import itertools
from collections.abc import Callable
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
_FOR_READERS = ("cost", "error", "event")
_TYPE_NAMES = {str: "text", int: "a whole number", float: "a number"}


class Damaged(Exception):
    """The message names the line and the cause."""


class Imported(msgspec.Struct):
    sessions: list[str]
    chats: int
    new_chats: int
    new_runs: int
    new_keys: int


def into_store(path: str, parcels: list[Bundle]) -> Imported:
    sessions = [parcel for parcel in parcels if parcel.session_id is not None]

    def write(connection: Any) -> Imported:
        new = sum(unpack(connection, parcel) for parcel in sessions)
        rest = [unpack_rest(connection, parcel) for parcel in parcels if parcel.session_id is None]
        names, chats = (
            [str(one.session_id) for one in sessions],
            sum(len(one.rows["chat"]) for one in sessions),
        )
        return Imported(
            names, chats, new, sum(runs for runs, _ in rest), sum(keys for _, keys in rest)
        )

    with open_database(path) as database:
        return database.write(write)


def read(file: io.BufferedReader, progress: Callable[[int], None] = lambda _: None) -> list[Bundle]:
    """A file has one session or several, one after another."""
    source = zstd.ZstdFile(file) if file.peek(4).startswith(_ZSTD_START) else file
    parcels: list[Bundle] = []
    reader: _SessionReader | None = None
    size = 0
    for number in itertools.count(1):
        try:
            data = source.readline(MAX_LINE_BYTES + 1)
            size += len(data)
            if len(data) > MAX_LINE_BYTES or size > MAX_BYTES:
                raise ValueError(
                    "it is over the limit of 256 MiB for a line, or 2 GiB for the file, uncompressed"
                )
            if not data and (reader or not parcels):
                raise ValueError(
                    "the file ends before its session does" if reader else "the file is empty"
                )
            if not data:
                break
            progress(number)
            if not (text := data.decode("utf-8-sig").strip()):
                continue
            line = msgspec.json.decode(text, type=dict[str, Any])
            if reader is None:
                reader = _SessionReader(line)
            elif reader.add(line):
                parcels.append(reader.parcel)
                reader = None
        except UnicodeDecodeError:
            raise Damaged(f"line {number}: it is not UTF-8") from None
        except (msgspec.DecodeError, RecursionError) as error:
            raise Damaged(f"line {number}: it is not a JSON object ({error})") from None
        except (EOFError, zstd.ZstdError) as error:
            raise Damaged(
                f"line {number}: the compressed data is cut off or damaged ({error})"
            ) from None
        except ValueError as error:
            raise Damaged(f"line {number}: {error}") from None
    return parcels


class _SessionReader:
    """Its methods raise ValueError."""

    def __init__(self, header: Line) -> None:
        if header.get("type") not in ("session", "store") or header.get("format") != FORMAT:
            raise ValueError("it is not the start of a session that `otel-agent export` wrote")
        if (version := _field(header, "version", int)) > VERSION:
            raise ValueError(
                f"its format is version {version}, and this otel-agent reads up to {VERSION}; upgrade it"
            )
        session_id = _field(header, "session_id", str) if header["type"] == "session" else None
        self.parcel = Bundle(
            session_id, {kind: [] for kind in (REST if session_id is None else TABLES)}
        )
        self._lines = 1
        self._lengths: dict[str | None, int] = {None: 0}
        self._messages: set[str | None] = {None}
        self._bodies: set[str | None] = {None}

    def add(self, line: Line) -> bool:
        """True at the session's last line."""
        kind, parcel = lenient_json.name(line.get("type")), self.parcel
        if kind == "end":
            if (written := _field(line, "lines", int)) != self._lines:
                raise ValueError(
                    f"the session was written with {written} lines before this one, but has {self._lines}"
                )
            if parcel.rows.get("chat") == []:
                raise ValueError("the session has no chat")
            return True
        self._lines += 1
        if kind in parcel.rows:
            parcel.rows[kind].append(self._row(kind, lenient_json.obj(line.get("row"))))
        elif kind == "wire_message":
            text = _field(line, "json", str)
            self._messages.add(_checked(line, content_id(text.encode())))
            parcel.messages.append({"id": line["id"], "json": text})
        elif kind == "wire_history":
            parent, message_id = (
                lenient_json.name(line.get("parent_id")),
                _field(line, "message_id", str),
            )
            _need(parent in self._lengths and message_id in self._messages)
            length = self._lengths[_checked(line, link_id(parent, message_id))] = (
                self._lengths[parent] + 1
            )
            parcel.links.append(
                {"id": line["id"], "parent_id": parent, "message_id": message_id, "length": length}
            )
        elif kind == "wire_body":
            is_binary = "base64" in line
            body = (
                base64.b64decode(_field(line, "base64", str))
                if is_binary
                else _field(line, "text", str).encode()
            )
            self._bodies.add(_checked(line, content_id(body)))
            parcel.bodies.append({"id": line["id"], "zstd": zstd.compress(body, 1)})
        elif kind not in _FOR_READERS and "role" not in line:
            raise ValueError(
                f'it has neither a "role" nor a "type" that belongs here (its type is {kind})'
            )
        return False

    def _row(self, kind: str, given: Line) -> Line:
        columns = COLUMNS[kind]
        if unknown := given.keys() - columns.keys():
            raise ValueError(f'a {kind} has no field "{min(unknown)}"')
        wanted = {
            name: kind
            for name, (kind, required) in columns.items()
            if required or given.get(name) is not None
        }
        row = {name: _field(given, name, expected) for name, expected in wanted.items()}
        if kind == "call":
            for name in (
                "unpriced",
                *("cache_read_tokens", "cache_write_tokens") * ("input_tokens" in row),
            ):
                _field(row, name, int)
        if (
            kind in ("call", "span") or "llm_calls_count" in row or "revision" in row
        ):  # RA-H's rows may hold anything
            _field(row, "trace_id", str), _field(row, "span_id", str)
            if not epoch_ms(row["ts"]) and not row["ts"].startswith("1970-"):
                raise ValueError('"ts" should be a time')
        if "session_id" in columns and row.get("session_id", NO_SESSION) != self.parcel.session_id:
            raise ValueError(f"this {kind} belongs to another session")
        _need(
            row.get("history_id") in self._lengths
            and self._messages >= {row.get("system_id"), row.get("tools_id")}
        )
        _need(self._bodies >= {row.get("request_frame_id"), row.get("response_body_id")})
        return row


def _field(line: Line, name: str, expected: type) -> Any:
    value = line.get(name)
    fits = type(value) is expected or (type(value), expected) == (int, float)
    if not fits or (isinstance(value, int | float) and abs(value) >= 1 << 53):
        raise ValueError(f'"{name}" should be {_TYPE_NAMES[expected]}')
    return expected(value)


def _checked(line: Line, expected: str) -> str:
    if line.get("id") != expected:
        raise ValueError("its content has changed since it was exported")
    return expected


def _need(present: bool) -> None:
    if not present:
        raise ValueError("it refers to a message or a body that no earlier line holds")
