"""Each agent's part in each request, with its version and its cost.

Problems are set against these, to tell a fixed agent from an idle one, and to notice a rise.
"""

from collections.abc import Iterator
from typing import NamedTuple

from otel_agent.analysis.findings import versions
from otel_agent.analysis.session import figures
from otel_agent.analysis.session.tree import ChatNode, Session

_MAX_UNNAMED_AGENTS = 50  # that a new prompt is compared with


class AgentRun(NamedTuple):
    """An agent's work on one request that has ended. It quotes nothing, and so can be cached."""

    chat_id: int  # of the request
    ts: str
    own_chat_id: int  # the agent's first chat in it
    agent: str | None
    outline: str  # only for an agent without a name
    version: str  # as the program names it, or else a fingerprint of the prompt
    is_named_version: bool
    model: str | None
    cost_usd: float | None  # with its sub-agents; None unless it is known in full
    ended_well: bool
    is_a_test: bool
    session: int  # a hash of its name
    used_tools: str  # their names, one on each line


def of_session(session: Session, session_hash: int) -> Iterator[AgentRun]:
    for request in session.requests:
        if request.is_running:
            continue
        by_agent = figures.grouped(request.family(), lambda chat: chat.record.helper_name)
        for chats in by_agent.values():
            yield _run(session, request, chats, session_hash)


def _run(session: Session, request: ChatNode, chats: list[ChatNode], session_hash: int) -> AgentRun:
    first = chats[0]
    record = first.record
    prompt = versions.prompt_of(session, first)
    named_version = prompt_version_of(first)
    members = dict.fromkeys(member for chat in chats for member in chat.family())
    bill = figures.bill_as_recorded(figures.billed(list(members)))
    return AgentRun(
        chat_id=request.record.id or 0,
        ts=request.record.ts,
        own_chat_id=record.id or 0,
        agent=record.helper_name,
        outline="" if record.helper_name else prompt.outline,
        version=named_version or prompt.fingerprint,
        is_named_version=named_version is not None,
        model=record.model,
        cost_usd=None if bill.unpriced_calls else bill.cost_usd,
        ended_well=request.record.status in ("ok", "unknown"),
        is_a_test=request.record.is_a_test,
        session=session_hash,
        used_tools="\n".join(sorted({tool.tool_name for chat in chats for tool in chat.tools})),
    )


def prompt_version_of(chat: ChatNode) -> str | None:
    """Return the version that a chat names, or else the nearest chat above it."""
    named = (above.record.prompt_version for above in chat.ancestors())
    return next(filter(None, named), None)


class Timelines:
    """The runs of each agent, the oldest first. Unnamed agents are told apart by their prompts."""

    def __init__(self, runs: list[AgentRun]) -> None:
        self._kin: dict[str, str] = {}  # for each outline, the first outline of the same agent
        self._first_outlines: list[str] = []
        self._by_agent = figures.grouped(runs, self._agent_of)
        self._unnamed = {run.chat_id: run for run in runs if run.agent is None}

    def all(self) -> list[list[AgentRun]]:
        return list(self._by_agent.values())

    def key_of(self, chat_id: int, agent: str | None) -> tuple[str | None, str]:
        """Return the key of an agent that worked on a request."""
        if agent is None and chat_id in self._unnamed:
            return self._agent_of(self._unnamed[chat_id])
        return agent, "" if agent else "(still running)"

    def of(self, key: tuple[str | None, str]) -> list[AgentRun]:
        return self._by_agent.get(key, [])

    def _agent_of(self, run: AgentRun) -> tuple[str | None, str]:
        if run.agent:
            return run.agent, ""
        if run.outline not in self._kin:
            self._kin[run.outline] = self._first_outline_like(run.outline)
        return None, self._kin[run.outline]

    def _first_outline_like(self, outline: str) -> str:
        for first in reversed(self._first_outlines[-_MAX_UNNAMED_AGENTS:]):
            if versions.are_of_one_agent(outline, first):
                return first
        self._first_outlines.append(outline)
        return outline
