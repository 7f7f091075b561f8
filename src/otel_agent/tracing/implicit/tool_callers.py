"""Finding the implicit chat in whose undecorated tool a new chat starts.

The new chat spends that caller's budget. But the traffic does not show when such a tool ends. A
program may also leave a tool request unanswered and go on to its next task, which must get a budget
of its own.
"""

import re

from otel_agent.protocols import lenient_json
from otel_agent.protocols.types import Request
from otel_agent.rules.actions import Action
from otel_agent.rules.sent import RequestView
from otel_agent.tracing.chat import Chat
from otel_agent.tracing.implicit.chats import ImplicitChats
from otel_agent.tracing.owners import Owner
from otel_agent.tracing.scope import latest_implicit_chat

_MAX_DEPTH = 16
# The group is the choice, or its start: `"auto"` or `{"type": "function", "function": `
_TOOL_CHOICE = re.compile(rb'"(?:tool_choice|toolChoice)": ?("\w+"|\{[^{}]*)')
_FREE_CHOICE = re.compile(rb'"(?:auto|none|allowed_tools)"')
_ANY_TOOL = re.compile(rb'"(?:required|any)"')


def hash_of_agent(sent: RequestView) -> int | None:
    """Return a hash that the tasks of one agent share: of its tools, or else of its instructions.

    Return None for a first call that forces one tool. That asks for structured output, and no tool
    will run.
    """
    request = sent.request
    if not sent.results and _forces_one_tool(request):
        return None
    return hash(bytes(request.tools) or request.system_text(sent.tail))


def _forces_one_tool(request: Request) -> bool:
    """Whether the request names the tool to use, or requires one and offers only one."""
    if not request.tools:
        return False
    choice = _TOOL_CHOICE.search(request.body)
    if choice is None or _FREE_CHOICE.search(choice[1]):
        return False
    if _ANY_TOOL.search(choice[1]):
        tools = lenient_json.objects(lenient_json.decode(request.tools))
        return len(tools) == 1
    return True


def find_caller(
    implicit: ImplicitChats, owner: Owner, first_call: RequestView | None
) -> Chat | None:
    """Return the limited chat in whose tool this code runs.

    `first_call` is that of the new chat, if it is known.
    """
    callers = _chats_running_a_tool(implicit, owner)
    if not callers:
        return None
    agent_hash = hash_of_agent(first_call) if first_call else None
    found = None
    for caller in reversed(callers):
        if caller.agent_hash == agent_hash:
            break  # the same agent starts its next task, so it has left that one
        found = caller
    return found


def _chats_running_a_tool(implicit: ImplicitChats, owner: Owner) -> list[Chat]:
    """Return the limited chats whose tools this code may be inside, the innermost first."""
    chats: list[Chat] = []
    chat = latest_implicit_chat.get()
    while chat and chat.budgets and len(chats) < _MAX_DEPTH:
        if _awaits_a_real_tool(implicit, chat, owner):
            chats.append(chat)
        chat = chat.caller
    return chats


def _awaits_a_real_tool(implicit: ImplicitChats, chat: Chat, owner: Owner) -> bool:
    """Whether the chat waits for a tool that runs, and not one that only gives the final answer."""
    if chat.agent_hash is None:
        return False
    tools = implicit.awaited_tools(chat, owner)
    return any(not Action(tool.name, None).is_final for tool in tools)
