"""What the pages show of a profile: that of some chats with its picture, or one for each agent."""

from msgspec import Struct

from otel_agent.analysis.profile import lines, picture, report
from otel_agent.analysis.profile.periods import PeriodReader
from otel_agent.analysis.profile.picture import Column
from otel_agent.analysis.profile.report import Profile
from otel_agent.analysis.session.tree import ChatNode, Session
from otel_agent.store.read.filters import Condition
from otel_agent.store.read.periods import Period


class PicturedProfile(Struct):
    """Holds the profile of some chats, and the context of their calls by source."""

    profile: Profile
    columns: list[Column]


class AgentProfile(Struct):
    """Holds the profile of one agent's chats in a period."""

    agent: str | None
    profile: Profile


def of_chats(session: Session, chats: list[ChatNode]) -> PicturedProfile:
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
