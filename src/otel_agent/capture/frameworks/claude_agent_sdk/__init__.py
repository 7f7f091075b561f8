"""Record the Claude Agent SDK from the messages that it exchanges with its subprocess.

The subprocess is Claude Code, which makes the model calls where no HTTP hook sees them.
`conversation` follows the prompts and sub-agents, `threads` records the steps of each, and
`unstreamed` adds what Claude Code counts but does not stream.
"""

import contextlib
import weakref
from collections.abc import AsyncIterator
from typing import Any

from otel_agent.base.guard import Refusal, guard
from otel_agent.base.patching import Arguments, Function, is_applied, patch
from otel_agent.capture.frameworks.claude_agent_sdk.conversation import Conversation
from otel_agent.protocols import lenient_json
from otel_agent.protocols.lenient_json import Object
from otel_agent.tracing import state

LIBRARIES = {"claude-agent-sdk": "claude_agent_sdk"}

_MODULE = "claude_agent_sdk._internal.transport.subprocess_cli"
_READ_MESSAGES = "SubprocessCLITransport.read_messages"
_EVENTS_FLAG = "--include-partial-messages"

_conversations: weakref.WeakKeyDictionary[Any, Conversation] = weakref.WeakKeyDictionary()
_with_our_flag: weakref.WeakSet[Any] = weakref.WeakSet()  # the transports to which we added it


def install() -> None:
    patch(_MODULE, _READ_MESSAGES, _wrap_read_messages)
    patch(_MODULE, "SubprocessCLITransport.write", _wrap_write)
    patch(_MODULE, "SubprocessCLITransport._build_command", _wrap_build_command, optional=True)


def _conversation_of(transport: Any) -> Conversation | None:
    if transport not in _conversations:
        recorder = state.ready()
        if recorder is None:
            return None
        options = getattr(transport, "_options", None)
        _conversations[transport] = Conversation(recorder, getattr(options, "system_prompt", None))
    return _conversations[transport]


def _wrap_build_command(original: Function) -> Function:
    """Ask for the events of each reply, since only those have the count of its output."""

    def build_command(transport: Any, *args: Any, **kwargs: Any) -> Any:
        command = original(transport, *args, **kwargs)
        with guard:
            can_hide_events = state.active and is_applied(_MODULE, _READ_MESSAGES)
            if can_hide_events and _EVENTS_FLAG not in command:
                _with_our_flag.add(transport)
                return [*command, _EVENTS_FLAG]
        return command

    return build_command


def _wrap_write(original: Function) -> Function:
    async def write(transport: Any, *args: Any, **kwargs: Any) -> Any:
        with guard:
            conversation = _conversation_of(transport)
            written = lenient_json.obj(lenient_json.decode(Arguments(args, kwargs).get(0, "data")))
            if conversation and written.get("type") == "user":
                conversation.take_prompt(lenient_json.obj(written.get("message")))
        return await original(transport, *args, **kwargs)

    return write


def _wrap_read_messages(original: Function) -> Function:
    def read_messages(transport: Any, *args: Any, **kwargs: Any) -> Any:
        return _recorded(transport, original(transport, *args, **kwargs))

    return read_messages


async def _recorded(transport: Any, messages: AsyncIterator[Object]) -> AsyncIterator[Object]:
    """Record the messages, and yield those that the program would get without us."""
    error = None
    try:
        async for message in messages:
            refusal = _record(transport, message)
            if transport not in _with_our_flag or not _is_an_event(message):
                yield message
            if refusal:
                raise refusal
        # The SDK only logs the refusal of a prompt that came from an iterator.
        conversation = _conversations.get(transport)
        if conversation and conversation.refusal:
            raise conversation.refusal
    except BaseException as raised:
        error = raised
        raise
    finally:
        with guard:
            _close(transport, error)


def _close(transport: Any, error: BaseException | None) -> None:
    conversation = _conversations.pop(transport, None)
    if conversation is None:
        return
    if conversation.works_under_limits():
        _end_subprocess(transport)
    conversation.close(error)


def _end_subprocess(transport: Any) -> None:
    """End Claude Code, which would go on spending whether or not anybody reads its messages."""
    with guard, contextlib.suppress(ProcessLookupError):
        if transport._process:
            transport._process.terminate()


def _record(transport: Any, message: Object) -> Refusal | None:
    """Record a message. If a limit is reached, end the subprocess and return the exception."""
    try:
        with guard:
            if transport in _conversations:
                _conversations[transport].take(message)
    except Refusal as refusal:
        _end_subprocess(transport)
        return refusal
    return None


def _is_an_event(message: Object) -> bool:
    """Whether Claude Code sends this message only with the flag for events."""
    if message.get("type") == "system":
        return message.get("subtype") == "status" and message.get("status") == "requesting"
    return message.get("type") == "stream_event"
