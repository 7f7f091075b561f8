"""What the pages show of a profile: that of some chats with its picture, or one for each agent."""

from collections.abc import Hashable

from msgspec import Struct

from otel_agent.analysis.profile import lines, picture, report
from otel_agent.analysis.profile.periods import PeriodReader
from otel_agent.analysis.profile.picture import Column
from otel_agent.analysis.profile.report import Profile
from otel_agent.analysis.session.tree import ChatNode, Session
from otel_agent.store.read.chat_states import ChatStates
from otel_agent.store.read.filters import Condition
from otel_agent.store.read.periods import Period

_CALLS_OF_A_LONG_RUN = 200
_MAX_KEPT = 8


class PicturedProfile(Struct):
    """Holds the profile of some chats, and the context of their calls by source."""

    profile: Profile
    columns: list[Column]


class AgentProfile(Struct):
    """Holds the profile of one agent's chats in a period."""

    agent: str | None
    profile: Profile


class Pictures:
    """Keeps the profiles of the last few long runs, whose pages are loaded at every click."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, PicturedProfile] = {}

    def of_chats(self, session: Session, chats: list[ChatNode]) -> PicturedProfile:
        if len(session.calls) < _CALLS_OF_A_LONG_RUN:
            return _pictured(session, chats)
        states = ChatStates(session.store).of_chats([chat.record.id or 0 for chat in session.chats])
        key = (tuple(chat.record.id for chat in chats), frozenset(states))
        found = self._kept.get(key)
        if found is None:
            found = _pictured(session, chats)
            latest = list(self._kept.items())[1 - _MAX_KEPT :]
            self._kept = dict(latest) | {key: found}  # other threads may be reading the old one
        return found


def _pictured(session: Session, chats: list[ChatNode]) -> PicturedProfile:
    profile = report.of_chats(session, chats)
    overview = lines.overview(profile.sources)
    return PicturedProfile(profile, picture.columns(session, chats, overview))


def of_agent(reader: PeriodReader, period: Period, agent: str | None) -> AgentProfile:
    only = Condition("agent", agent or "")
    summary = reader.summary(period, only)
    profile = report.from_summary(summary, lambda sets: reader.outcomes(period, sets, only))
    profile.since = period.since
    profile.until = period.until
    return AgentProfile(agent, profile)
