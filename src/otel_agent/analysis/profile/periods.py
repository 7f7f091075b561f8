"""The profile of a period. It is the sum of figures that are worked out once for each chat."""

import contextlib
import math
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace

from otel_agent.analysis.cache_files import Progress
from otel_agent.analysis.profile import cache_file, report
from otel_agent.analysis.profile.cache_file import CacheFile, Entry
from otel_agent.analysis.profile.changes import Changes
from otel_agent.analysis.profile.division import Division
from otel_agent.analysis.profile.ledger import Ledger
from otel_agent.analysis.profile.report import DearMessage, Profile
from otel_agent.analysis.profile.summary import ChangedBill, Outcome, Summary, summarize
from otel_agent.analysis.session import figures
from otel_agent.analysis.session.parts import CHATS_IN_A_PART, SessionPart, read_parts
from otel_agent.analysis.session.tree import ChatNode
from otel_agent.store.db.snapshots import Snapshot
from otel_agent.store.read import day_cache, lookup
from otel_agent.store.read.chat_states import ChatState, ChatStates
from otel_agent.store.read.day_cache import DayCache
from otel_agent.store.read.filters import Condition
from otel_agent.store.read.periods import Period

T = TypeVar("T")

_KEPT_AT_ONCE = 5000
_FEW_CHATS = 20  # are finished whatever the time, or a busy store would never be done
_SESSIONS_SEARCHED = 5  # for the dearest messages

_SUMMARY = msgspec.msgpack.Decoder(Summary)
_OUTCOME = msgspec.msgpack.Decoder(Outcome)


class OutOfTime(Exception):
    """Raised when a look has used its time. What it has worked out is kept for the next."""

    def __init__(self, reached: str) -> None:
        self.reached = reached  # the start of the chat or the day that it had come to


class _Question(NamedTuple):
    """Describes something that is worked out for each chat."""

    key: str
    prepare: Callable[[Ledger], Callable[[ChatNode], object]]  # for the chats of one session


def _summarizer(ledger: Ledger) -> Callable[[ChatNode], Summary]:
    return lambda chat: summarize(ledger, [chat], Division(ledger, figures.billed([chat])))


_SUMMARY_QUESTION = _Question("summary", _summarizer)


def _outcome_question(changes: Changes) -> _Question:
    def prepare(ledger: Ledger) -> Callable[[ChatNode], Outcome]:
        bill = ChangedBill(ledger, changes, with_other_sessions=True)
        return lambda chat: bill.outcome([chat])

    return _Question(ascii(changes), prepare)


def profile(
    store: Snapshot,
    address: str,
    period: Period,
    what_if: Changes = (),
    progress: Progress | None = None,
    seconds: float | None = None,
) -> Profile:
    """Return the profile of a period. With `seconds`, it may raise OutOfTime."""
    with opened(store, address, progress=progress, seconds=seconds) as reader:
        summaries = reader.summaries(period)
        summary = Summary.sum(summaries.values())
        found = report.from_summary(summary, lambda sets: reader.outcomes(period, sets), what_if)
        found.messages = reader.dear_messages(summaries)
    found.since = period.since
    found.until = period.until
    return found


@contextlib.contextmanager
def opened(
    store: Snapshot,
    address: str,
    *,
    days: DayCache | None = None,
    progress: Progress | None = None,
    seconds: float | None = None,
) -> Iterator["PeriodReader"]:
    """Yield a reader that may take so many seconds to read chats that it has not seen."""
    deadline = time.monotonic() + (seconds or math.inf)
    with cache_file.opened(address) as file:
        yield PeriodReader(store, file, days, progress, deadline)


class PeriodReader:
    """Adds up the figures of a period's chats, and works out those that the cache lacks."""

    def __init__(
        self,
        store: Snapshot,
        file: CacheFile,
        days: DayCache | None,
        progress: Progress | None,
        deadline: float,
    ) -> None:
        self._store = store
        self._file = file
        self._days = days
        self._progress = progress
        self._deadline = deadline
        self._states = ChatStates(store)
        self._chats: dict[Period, list[ChatState]] = {}

    def summaries(self, period: Period) -> dict[ChatState, Summary]:
        """Return the summary of each chat of a period."""
        chats = self._chats_of(period)
        (answers,) = self._answers(chats, [_SUMMARY_QUESTION])
        return {chat: _SUMMARY.decode(answers[chat.id]) for chat in chats if chat.id in answers}

    def summary(self, period: Period, only: Condition | None = None) -> Summary:
        """Return the summary of a period's chats. `only` is one more condition on them."""

        def of_part(part: Period) -> list[Summary]:
            (answers,) = self._answers(self._chats_of(_narrowed(part, only)), [_SUMMARY_QUESTION])
            return [Summary.sum(map(_SUMMARY.decode, answers.values()))]

        return Summary.sum(self._by_day(("summary", only), of_part, period))

    def outcomes(
        self, period: Period, sets: Sequence[Changes], only: Condition | None = None
    ) -> list[Outcome]:
        """Return what a period's chats would cost under each of several sets of changes."""
        if not sets:
            return []
        questions = [_outcome_question(changes) for changes in sets]

        def of_part(part: Period) -> list[list[Outcome]]:
            answers = self._answers(self._chats_of(_narrowed(part, only)), questions)
            return [[Outcome.sum(map(_OUTCOME.decode, one.values())) for one in answers]]

        parts = self._by_day(("outcomes", only, tuple(sets)), of_part, period)
        return [Outcome.sum(of_one_set) for of_one_set in zip(*parts, strict=True)]

    def dear_messages(self, summaries: dict[ChatState, Summary]) -> list[DearMessage]:
        """Return the dearest messages of the few sessions whose chats have dear ones."""

        def at_most_usd(chats: list[ChatState]) -> float:
            return sum(summaries[chat].dearest_messages_usd for chat in chats)

        by_session = figures.grouped(summaries, lambda chat: chat.session_id)
        sessions = sorted(by_session.values(), key=at_most_usd, reverse=True)
        messages = []
        for chats in sessions[:_SESSIONS_SEARCHED]:
            dearest = sorted(chats, key=lambda chat: -summaries[chat].dearest_messages_usd)
            latest_first = sorted(dearest[:CHATS_IN_A_PART], key=lambda chat: chat.ts, reverse=True)
            part = next(read_parts(self._store, self._states, latest_first))
            messages += _dear_messages(part, {chat.id for chat in chats})
        messages.sort(key=lambda one: (-(one.cost_usd or 0), -one.tokens * one.sendings))
        return messages[: report.MAX_MESSAGES]

    def _by_day(
        self, name: Hashable, of_part: Callable[[Period], list[T]], period: Period
    ) -> list[T]:
        return day_cache.results_of(
            self._store, ("profile", name), of_part, period, self._days, self._stop_if_late
        )

    def _stop_if_late(self, reached: str) -> None:
        if time.monotonic() > self._deadline:
            raise OutOfTime(reached)

    def _chats_of(self, period: Period) -> list[ChatState]:
        if period not in self._chats:
            self._chats[period] = self._states.of_period(period)
        return self._chats[period]

    def _answers(
        self, chats: list[ChatState], questions: list[_Question]
    ) -> list[dict[int, bytes]]:
        """Return each question's answers for some chats, by their id."""
        answers = [self._file.answers(question.key, chats) for question in questions]
        waiting = {chat.id: chat for chat in chats if any(chat.id not in one for one in answers)}
        by_key = {question.key: one for question, one in zip(questions, answers, strict=True)}
        for entry in self._work_out(waiting, questions):
            if entry.chat.id in waiting:
                by_key[entry.question][entry.chat.id] = entry.answer
        return [by_key[question.key] for question in questions]

    def _work_out(
        self, waiting: dict[int, ChatState], questions: list[_Question]
    ) -> Iterator[Entry]:
        """Read some chats, and yield and keep the answers for them and for their sessions."""
        left = set(waiting)
        entries: list[Entry] = []
        try:
            for part in read_parts(self._store, self._states, list(waiting.values())):
                new_entries = _entries(part, questions)
                yield from new_entries
                entries += new_entries
                if len(entries) >= _KEPT_AT_ONCE:
                    self._keep(entries)
                left.difference_update(chat.id for chat in part.chats)
                if self._progress:
                    self._progress(len(waiting) - len(left), len(waiting))
                if len(left) > _FEW_CHATS:
                    self._stop_if_late(part.chats[0].ts)
        finally:
            self._keep(entries)

    def _keep(self, entries: list[Entry]) -> None:
        """Move some entries to the file."""
        if entries:
            self._file.keep(entries, first_chat_id=lookup.lowest_chat_id(self._store))
            entries.clear()


def _narrowed(period: Period, condition: Condition | None) -> Period:
    if condition is None:
        return period
    return replace(period, where=(*period.where, condition))


def _entries(part: SessionPart, questions: list[_Question]) -> list[Entry]:
    ledger = Ledger.of(part.session)
    nodes = {chat.record.id: chat for chat in part.session.chats}
    chats = [chat for chat in part.chats if chat.id in nodes]
    entries = []
    for question in questions:
        answer_for = question.prepare(ledger)
        for chat in chats:
            answer = msgspec.msgpack.encode(answer_for(nodes[chat.id]))
            entries.append(Entry(chat, question.key, answer))
    return entries


def _dear_messages(part: SessionPart, chat_ids: set[int]) -> list[DearMessage]:
    session = part.session
    chats = [chat for chat in session.chats if chat.record.id in chat_ids]
    messages = report.dear_messages(session, Division(Ledger.of(session), figures.billed(chats)))
    if not part.is_whole:  # its calls are not numbered as those of the session are
        for message in messages:
            message.call = None
    return messages
