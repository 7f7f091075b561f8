"""Finding the implicit chat in whose undecorated tool a new chat starts. The new one spends that chat's budget.

The traffic does not show when such a tool ends. A program may also leave a tool request unanswered and go on to its
next task, which must get a budget of its own.
"""

import re
from typing import TYPE_CHECKING

from otel_agent.protocols import lenient_json
from otel_agent.protocols.types import Request
from otel_agent.rules.actions import Action
from otel_agent.rules.sent import Sent
from otel_agent.tracing.scope import Owner, latest_implicit_chat
from otel_agent.tracing.state import Recorder

if TYPE_CHECKING:
    from otel_agent.tracing.chat import Chat

_MAX_DEPTH = 16
_TOOL_CHOICE = re.compile(rb'"(?:tool_choice|toolChoice)": ?("\w+"|\{[^{}]*)')
_FREE_CHOICE = re.compile(rb'"(?:auto|none|allowed_tools)"')
_ANY_TOOL = re.compile(rb'"(?:required|any)"')


def agent_of(sent: Sent) -> int | None:
    """Return a hash that the tasks of one agent share: of its tools, or else of its instructions.

    It is None for a first request that forces one tool. That asks for structured output, and no tool will run.
    """
    request = sent.request
    if not sent.results and _forces_one_tool(request):
        return None
    return hash(bytes(request.tools) or request.system_text(sent.tail))


def _forces_one_tool(request: Request) -> bool:
    choice = _TOOL_CHOICE.search(request.body) if request.tools else None
    if choice is None or _FREE_CHOICE.search(choice[1]):
        return False
    if _ANY_TOOL.search(choice[1]):
        return len(lenient_json.objects(lenient_json.decode(request.tools))) == 1
    return True


def find(recorder: Recorder, owner: Owner, sent: Sent | None) -> "Chat | None":
    """Return the chat in whose tool this code runs. `sent` is the first request of the new chat, if that is known."""
    callers: list[Chat] = []
    chat = latest_implicit_chat.get()
    while chat and chat.budgets and len(callers) < _MAX_DEPTH:
        if _is_in_a_tool(recorder, chat, owner):
            callers.append(chat)
        chat = chat.asked_by
    agent = agent_of(sent) if sent and callers else None
    found = None
    for caller in reversed(callers):  # the outermost first
        if caller.agent == agent:
            break  # the same agent starts its next task, so it has left that one
        found = caller
    return found


def _is_in_a_tool(recorder: Recorder, chat: "Chat", owner: Owner) -> bool:
    if chat.agent is None:
        return False
    tools = recorder.implicit.awaited_tools(chat, owner)
    return any(not Action(tool.name, None).is_final for tool in tools)
