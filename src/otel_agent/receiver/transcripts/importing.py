"""Writing transcripts into a store, one session at a time."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct

from otel_agent.base import attributes as attr
from otel_agent.base.errors import StoreError
from otel_agent.base.redaction import Redactor
from otel_agent.pricing.prices import Prices
from otel_agent.receiver.transcripts import files, seen_files
from otel_agent.receiver.transcripts.files import Transcript
from otel_agent.receiver.transcripts.lines import Lines
from otel_agent.receiver.transcripts.repeats import Repeats
from otel_agent.receiver.transcripts.seen_files import SeenFile, SeenFiles
from otel_agent.receiver.transcripts.threads import SessionSpans
from otel_agent.settings import Settings
from otel_agent.spans import SpanData
from otel_agent.store.write.ingest import Ingest

Progress = Callable[[int, int], None]  # gets the bytes that are done, and all that there are

_SPANS_AT_ONCE = 1000
_CHARACTERS_AT_ONCE = 8 << 20


class Skipped(Struct):
    """Names a file, or some lines of one, that could not be read."""

    file: str
    cause: str
    lines: list[int] = []


class Result(Struct):
    """Holds what an import has read."""

    files: int = 0  # that are transcripts
    unchanged_files: int = 0
    sessions: list[str] = []  # of the other files
    repeated_calls: int = 0  # that the store had from another source
    skipped: list[Skipped] = []


def into_store(address: str, chosen: Settings, paths: Sequence[Path], progress: Progress) -> Result:
    """Import those of some files that are transcripts and have changed. Raises StoreError."""
    ingest = Ingest(address, chosen, Redactor(chosen.redact).learn_environment(), session=None)
    with ingest.database, seen_files.opened(address) as seen:
        importer = _Importer(ingest, seen, progress)
        importer.run(paths)
    return importer.result


class _Sifter:
    """Takes the spans of a session as they are made, and keeps those that are new."""

    def __init__(self, ingest: Ingest, session: SessionSpans) -> None:
        self._ingest = ingest
        self._session = session
        self.repeats = Repeats(session.id)
        self.has_seen_a_chat = False
        self.chat: str | None = None  # the span id of one that it has kept

    @property
    def unsifted(self) -> int:
        return len(self._session.spans)

    def take(self, waiting: Sequence[SpanData]) -> list[SpanData]:
        """Return the new spans so far. Those that are `waiting` count as stored."""
        spans = self._session.spans
        self._session.spans = []
        kept = self._ingest.database.read(lambda store: self.repeats.sift(store, spans, waiting))
        self.has_seen_a_chat |= any(span.operation == attr.INVOKE_AGENT for span in spans)
        for span in kept:
            if span.operation == attr.INVOKE_AGENT:
                self.chat = f"{span.span_id:016x}"
        return kept


class _Importer:
    """Reads each session of which any file has changed."""

    def __init__(self, ingest: Ingest, seen: SeenFiles, progress: Progress) -> None:
        self._ingest = ingest
        self._seen = seen
        self._progress = progress
        self._prices = Prices(ingest.settings.prices)
        self._states: dict[Path, SeenFile] = {}
        self._bytes_done = 0
        self._all_bytes = 0
        self._waiting: list[SpanData] = []
        self._characters_waiting = 0
        self._files_waiting: list[SeenFile] = []
        self.result = Result()

    def run(self, paths: Sequence[Path]) -> None:
        sessions = self._changed_sessions(paths)
        read = [one for transcripts in sessions.values() for one in transcripts]
        self._all_bytes = sum(self._states[one.path].size for one in read)
        # The older session keeps the calls that a fork of it has copied.
        for session_id in sorted(sessions, key=lambda name: self._modified_ns(sessions[name])):
            self._import_session(session_id, sessions[session_id])
        self._write()

    def _modified_ns(self, transcripts: list[Transcript]) -> int:
        return min(self._states[one.path].modified_ns for one in transcripts)

    def _changed_sessions(self, paths: Sequence[Path]) -> dict[str, list[Transcript]]:
        """Return all the files of each session that has changed. They depend on each other."""
        known = self._ingest.database.read(self._seen.still_in)
        unchanged: dict[int, list[Path]] = defaultdict(list)
        sessions: dict[str, list[Transcript]] = defaultdict(list)
        for path in paths:
            with self._skipping_if_unreadable(path):
                state = self._states[path] = SeenFile.of(path, path.stat())
                before = known.get(state.path)
                if before and before.is_same_as(state):
                    unchanged[before.session].append(path)
                else:
                    self._identify(path, sessions)
        for session_id in list(sessions):
            for path in unchanged.pop(seen_files.hashed(session_id), []):
                with self._skipping_if_unreadable(path):
                    self._identify(path, sessions)
        self.result.unchanged_files = sum(map(len, unchanged.values()))
        self.result.files += self.result.unchanged_files
        return sessions

    def _identify(self, path: Path, sessions: dict[str, list[Transcript]]) -> None:
        transcript = files.identify(path)
        if transcript is None:
            if self._states[path].size:
                self.result.skipped.append(Skipped(str(path), "it is no transcript"))
            return
        self.result.files += 1
        if transcript.identity.session_id:
            sessions[transcript.identity.session_id].append(transcript)
        else:
            self._files_waiting.append(self._states[path])

    @contextlib.contextmanager
    def _skipping_if_unreadable(self, path: Path) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.result.skipped.append(Skipped(str(path), error.strerror or str(error)))

    def _import_session(self, session_id: str, transcripts: list[Transcript]) -> None:
        session = SessionSpans(self._ingest.maker.stored_id(session_id) or "", self._prices)
        sifter = _Sifter(self._ingest, session)
        reader = transcripts[0].format.Reader(session)
        read_whole = []
        for transcript in sorted(transcripts, key=lambda one: one.identity.is_sub_agent):
            with self._skipping_if_unreadable(transcript.path):
                self._read_file(transcript.path, reader, sifter)
                read_whole.append(self._states[transcript.path])
        self._waiting += sifter.take(self._waiting)

        # A session that only repeats others is read each time, since those may leave the store.
        if sifter.chat or not sifter.has_seen_a_chat:
            hashed = seen_files.hashed(session_id)
            self._files_waiting += [
                one._replace(session=hashed, chat=sifter.chat) for one in read_whole
            ]
        self.result.repeated_calls += sifter.repeats.calls_left_out
        if sifter.chat:
            self.result.sessions.append(session.id)

    def _read_file(self, path: Path, reader: Any, sifter: _Sifter) -> None:
        lines = Lines(path)
        counted = 0
        for _ in reader.read(lines):
            self._characters_waiting += lines.characters_read - counted
            counted = lines.characters_read
            spans = len(self._waiting) + sifter.unsifted
            if spans >= _SPANS_AT_ONCE or self._characters_waiting >= _CHARACTERS_AT_ONCE:
                self._waiting += sifter.take(self._waiting)
                self._write()
                self._progress(min(self._bytes_done + counted, self._all_bytes), self._all_bytes)
        self._bytes_done += self._states[path].size
        if lines.damaged:
            self.result.skipped.append(Skipped(str(path), "not JSON, or too long", lines.damaged))

    def _write(self) -> None:
        """Store the spans that wait, and only then note their files as seen."""
        if self._waiting:
            refused = self._ingest.write(self._waiting)
            if refused:
                raise StoreError(f"it refused {refused:,} spans")
        self._seen.add(self._files_waiting)
        self._waiting = []
        self._files_waiting = []
        self._characters_waiting = 0
