"""The one cache of findings, which spares every command and page from checking a chat twice.

What was found in a chat holds for as long as its revision stays, and no chat leaves its session.
Ask which chats are unchecked, check those, and then read the results from the file.
"""

import contextlib
import math
import time
from collections.abc import Collection, Iterable, Iterator

from otel_agent import rules, settings
from otel_agent.analysis import cache_files, findings, profile
from otel_agent.analysis.cache_files import Progress
from otel_agent.analysis.findings import cache_file, occurrences
from otel_agent.analysis.findings.agent_runs import AgentRun
from otel_agent.analysis.findings.cache_file import CacheFile, CheckedChat
from otel_agent.analysis.findings.occurrences import ChatBadge, Found, Occurrence, session_hash
from otel_agent.analysis.session.parts import SessionPart, read_parts
from otel_agent.store.db.snapshots import Snapshot
from otel_agent.store.read import revisions
from otel_agent.store.read.chat_states import ChatState, ChatStates

_KEPT_AT_ONCE = 1000


@contextlib.contextmanager
def opened(store: Snapshot, address: str) -> Iterator["FindingCache"]:
    """Open the cache of a store. Other code or other settings get another one."""
    chosen = settings.load()
    code_version = cache_files.code_version(findings, profile, rules)
    with cache_file.opened(address, (code_version, chosen.ignored_in_loops, chosen.prices)) as file:
        yield FindingCache(store, file)


class FindingCache:
    """Compares the file with one snapshot of the store, and brings it up to date."""

    def __init__(self, store: Snapshot, file: CacheFile) -> None:
        self._store = store
        self.file = file
        self.states = ChatStates(store)

    def unchecked_in_store(self) -> list[ChatState]:
        """Return all the chats that are new or have changed, the latest first."""
        day_revisions = revisions.of_days(self._store)
        states: dict[str, list[ChatState]] = {}
        # Dropping a chat also drops results of its session, which may be on other days.
        while days := self._incomplete_days(day_revisions) - states.keys():
            for day in days:
                states[day] = self.states.of_day(day)
                self._drop_departed(self.file.checked("day", [day]), states[day])

        unchecked = []
        for day, chats in states.items():
            checked = self.file.checked("day", [day])
            of_this_day = _unchecked(chats, checked)
            unchecked += of_this_day
            is_quiet = not any(chat.is_running for chat in chats)
            if day in day_revisions and is_quiet and not of_this_day:
                self.file.mark_complete(day, day_revisions[day], checked)
        return _latest_first(unchecked)

    def _incomplete_days(self, day_revisions: dict[str, str]) -> set[str]:
        complete = self.file.complete_days()
        changed = {day for day, revision in day_revisions.items() if complete.get(day) != revision}
        return changed | (self.file.checked_days() - day_revisions.keys())

    def unchecked_in_session(self, session_id: str, chats: list[ChatState]) -> list[ChatState]:
        """Return those of a session's chats that need a check. `chats` are all that it has."""
        session = [session_hash(session_id)]
        self._drop_departed(self.file.checked("session", session), chats)
        return _latest_first(_unchecked(chats, self.file.checked("session", session)))

    def unchecked_among(self, chat_ids: Collection[int]) -> list[ChatState]:
        """Return those of a few chats that need a check, without looking at their whole session."""
        checked = self.file.checked("id", chat_ids)
        return _latest_first(_unchecked(self.states.of_chats(chat_ids), checked))

    def _drop_departed(self, checked: list[CheckedChat], chats: list[ChatState]) -> None:
        """Drop the chats that were deleted, or that have moved to another day or session."""
        places = {(chat.id, chat.ts[:10], session_hash(chat.session_id)) for chat in chats}
        self.file.drop([one for one in checked if (one.id, one.day, one.session) not in places])

    def check(
        self,
        unchecked: list[ChatState],
        deadline: float = math.inf,
        progress: Progress | None = None,
    ) -> list[ChatState]:
        """Check chats in their order until a moment of `time.monotonic`, and return the rest."""
        done: set[int] = set()
        results = _Results()
        for part in read_parts(self._store, self.states, unchecked):
            results.add(part)
            done.update(chat.id for chat in part.chats)
            if time.monotonic() > deadline:
                break
            if len(results.chats) >= _KEPT_AT_ONCE:
                results.keep_in(self.file)
                results = _Results()
            if progress:
                progress(min(len(done), len(unchecked)), len(unchecked))
        results.keep_in(self.file)
        return [chat for chat in unchecked if chat.id not in done]


class _Results:
    """What was found in some chats, until it is written to the file."""

    def __init__(self) -> None:
        self.chats: dict[int, CheckedChat] = {}
        self._occurrences: list[Occurrence] = []
        self._badges: list[ChatBadge] = []
        self._runs: list[AgentRun] = []

    def add(self, part: SessionPart) -> None:
        # The parts of a long session may overlap.
        new = {chat.id: chat for chat in part.chats if chat.id not in self.chats}
        found = occurrences.find(part.session)
        self._occurrences += [one for one in found.occurrences if one.chat_id in new]
        self._badges += [one for one in found.badges if one.chat_id in new]
        self._runs += [one for one in found.runs if one.chat_id in new]
        for chat in new.values():
            self.chats[chat.id] = CheckedChat(
                id=chat.id,
                day=chat.ts[:10],
                session=session_hash(chat.session_id),
                revision=chat.revision,
                was_running=bool(chat.is_running),
                with_whole_session=part.is_whole,
            )

    def keep_in(self, file: CacheFile) -> None:
        if self.chats:
            found = Found(list(dict.fromkeys(self._occurrences)), self._badges, self._runs)
            file.keep(self.chats.values(), found)


def _unchecked(chats: list[ChatState], checked: list[CheckedChat]) -> list[ChatState]:
    seen = {(one.id, one.revision, one.was_running) for one in checked}
    return [chat for chat in chats if (chat.id, chat.revision, chat.is_running) not in seen]


def _latest_first(chats: Iterable[ChatState]) -> list[ChatState]:
    return sorted(chats, key=lambda chat: chat.ts, reverse=True)
