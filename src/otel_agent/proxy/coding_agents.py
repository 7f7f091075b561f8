"""What the headers of Claude Code and Codex say: the session, the agent, and whom it works for."""

import weakref
from typing import NamedTuple

from starlette.requests import Request

from otel_agent.protocols import lenient_json
from otel_agent.proxy.headers import read_name
from otel_agent.tracing import state
from otel_agent.tracing.call import Call
from otel_agent.tracing.chat import Chat

_MAIN_THREAD = "main"  # Claude Code names only the threads of its sub-agents
_UNNAMED_SUB_AGENT = "sub-agent"


class Caller(NamedTuple):
    """Describes the conversation from which a coding agent makes a call."""

    key_id: str | None  # of the key that the proxy issued
    session: str
    thread: str
    parent_thread: str | None  # that of the agent that started this one
    agent: str | None  # None if the headers do not name it


def caller_of(request: Request, key_id: str | None) -> Caller | None:
    """Return who makes a call, or None if that is neither of the two."""
    session = read_name(request, "x-claude-code-session-id")
    if session:
        thread = read_name(request, "x-claude-code-agent-id")
        if not thread:
            return Caller(key_id, session, _MAIN_THREAD, None, "claude-code")
        parent = read_name(request, "x-claude-code-parent-agent-id") or _MAIN_THREAD
        return Caller(key_id, session, thread, parent, None)

    session = read_name(request, "session-id") or read_name(request, "session_id")
    if not session or "codex" not in request.headers.get("user-agent", "").lower():
        return None
    thread = read_name(request, "thread-id") or session
    parent = read_name(request, "x-codex-parent-thread-id")
    if not parent:
        return Caller(key_id, session, thread, None, "codex")
    turn = lenient_json.obj(lenient_json.decode(request.headers.get("x-codex-turn-metadata", "")))
    path = lenient_json.text(turn.get("agent_name"))  # such as "/root/reviewer"
    return Caller(key_id, session, thread, parent, path.rpartition("/")[2] or None)


class Threads:
    """Knows the latest chat of each thread, for as long as the recorder holds that chat."""

    def __init__(self) -> None:
        self._chats: weakref.WeakValueDictionary[tuple[str | None, ...], Chat] = (
            weakref.WeakValueDictionary()
        )

    def note(self, caller: Caller, call: Call) -> None:
        """Note a call that has started. One without tools is on the side, such as for a title."""
        if bytes(call.request.tools) not in (b"", b"[]"):
            self._chats[caller.key_id, caller.session, caller.thread] = call.chat

    def parent_of(self, caller: Caller) -> Chat | None:
        return self._chats.get((caller.key_id, caller.session, caller.parent_thread))


def agent_name(caller: Caller, parent: Chat | None) -> str:
    """Return an agent's name. Claude Code names a sub-agent in the tool call that starts it."""
    if caller.agent:
        return caller.agent
    if parent is None or state.active is None:
        return _UNNAMED_SUB_AGENT
    kinds = set()
    for tool in state.active.implicit.awaited_tools(parent, parent.owner):
        arguments = lenient_json.obj(lenient_json.structure(tool.arguments))
        kinds.add(lenient_json.text(arguments.get("subagent_type")))
    kinds.discard("")
    return kinds.pop() if len(kinds) == 1 else _UNNAMED_SUB_AGENT
