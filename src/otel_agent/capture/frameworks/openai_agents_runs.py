"""A run of OpenAI's Agents SDK, in which each agent that is handed the task is a sub-agent."""

import sys
from collections.abc import Mapping
from typing import Any

from opentelemetry import context

from otel_agent.base.patching import Arguments
from otel_agent.capture.frameworks.hooks import begin_agent
from otel_agent.capture.frameworks.runs import Conversation, FrameworkRun
from otel_agent.tracing.scope import Ambient
from otel_agent.tracing.state import Recorder
from otel_agent.tracing.wrappers import Operation

_CURRENT_RUN = context.create_key("otel_agent.agents_run")


def begin_run(recorder: Recorder, arguments: Arguments) -> Operation:
    """Begin a run, or resume the one whose tool calls were waiting for approval."""
    run_input = arguments.get(2, "input")
    waiting_call_ids = []
    if hasattr(run_input, "get_interruptions"):  # it is the `RunState` of a paused run
        waiting_call_ids = [item.call_id for item in run_input.get_interruptions()]
    agent = arguments.get(1, "starting_agent")
    conversation = _conversation_in(arguments.keywords)
    run = begin_agent(recorder, agent, conversation=conversation, resume_keys=waiting_call_ids)
    return _Run(run, agent.name)


def _conversation_in(options: dict[str, Any]) -> Conversation:
    config = options.get("run_config")
    trace = sys.modules["agents"].get_current_trace()
    session = (
        getattr(options.get("session"), "session_id", None)
        or options.get("conversation_id")
        or _field(config, "group_id")
        or _field(trace, "group_id")
    )
    user = _field(options.get("context"), "user_id")
    metadata = _field(config, "trace_metadata") or _field(trace, "metadata")
    return Conversation.of(metadata, session=session, user=user)


def _field(holder: Any, name: str) -> Any:
    if isinstance(holder, Mapping):
        return holder.get(name)
    return getattr(holder, name, None)


def begin_turn(recorder: Recorder, arguments: Arguments) -> Operation | None:
    """Put a turn into the chat of the agent that has it."""
    run = context.get_value(_CURRENT_RUN)
    if not isinstance(run, _Run):
        return None
    inside = run.take_turn(arguments.get(1, "bindings").public_agent.name)
    return _Turn(inside) if inside else None


class _Run(Operation):
    """Wraps the run of the first agent, and keeps the sub-agent that has taken over from it."""

    def __init__(self, run: FrameworkRun, first_agent: str) -> None:
        self._run = run
        self._first_agent = first_agent
        self._agent = first_agent
        self._successor: FrameworkRun | None = None
        self._inside_successor: Ambient | None = None

    def open(self) -> Ambient:
        inside = self._run.open()
        return Ambient(inside.scope, context.set_value(_CURRENT_RUN, self, inside.context))

    def take_turn(self, agent: str) -> Ambient | None:
        """Return the ambient for an agent's turn, or None if it is the first agent's."""
        if agent == self._agent:
            return self._inside_successor
        self._agent = agent
        predecessor = (self._successor or self._run).chat
        self._end_successor()
        if agent != self._first_agent:
            self._successor = FrameworkRun(self._run.recorder)
            self._successor.begin_chat(agent, called_by="handoff")
            self._inside_successor = self._successor.open()
        chat = (self._successor or self._run).chat
        if chat:
            chat.predecessor = predecessor
        return self._inside_successor

    def _end_successor(self, result: object = None, error: BaseException | None = None) -> None:
        if self._successor:
            self._successor.finish(result, error)
        self._successor = None
        self._inside_successor = None

    def finish(self, result: object = None, error: BaseException | None = None) -> None:
        interruptions = getattr(result, "interruptions", None) or ()
        self._run.is_paused = bool(interruptions)
        self._run.resume_keys |= {item.call_id for item in interruptions}
        self._end_successor(result, error)
        self._run.finish(result, error)


class _Turn(Operation):
    """One turn of a sub-agent, whose chat outlasts it."""

    def __init__(self, inside: Ambient) -> None:
        self._inside = inside

    def open(self) -> Ambient:
        return self._inside
