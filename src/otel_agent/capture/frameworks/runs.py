"""One run of a framework's agent, graph or chain, and the chat that it is or belongs to."""

import time
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

from opentelemetry import context

from otel_agent.base import attributes as attr
from otel_agent.settings import is_generated_session_id
from otel_agent.tracing import propagation, scope
from otel_agent.tracing.chat import Chat, inherited_labels
from otel_agent.tracing.chat_runs import ChatRun
from otel_agent.tracing.failures import is_failure
from otel_agent.tracing.own_attributes import RESERVED_PREFIXES, own_attributes
from otel_agent.tracing.scope import Ambient
from otel_agent.tracing.state import Recorder
from otel_agent.tracing.values import label
from otel_agent.tracing.wrappers import Operation

_CURRENT_RUN = context.create_key("otel_agent.framework_run")
# The usual keys in a run's metadata
_SESSION_KEYS = ("thread_id", "session_id", "conversation_id")
_USER_KEYS = ("user_id", "user")


class Conversation(NamedTuple):
    """What a framework was told about a run: its session, its user and other attributes."""

    session: object = None
    user: object = None
    attributes: Mapping[str, object] = {}

    @staticmethod
    def of(metadata: object, *, session: object = None, user: object = None) -> "Conversation":
        """Read a run's metadata. It may name the session and the user, if nothing else does."""
        attributes = {}
        if isinstance(metadata, Mapping):
            attributes = {label(name): value for name, value in metadata.items()}
        for key in _SESSION_KEYS:
            if session is None and _is_id(attributes.get(key)):
                session = attributes.pop(key)
        for key in _USER_KEYS:
            if user is None and _is_id(attributes.get(key)):
                user = attributes.pop(key)
        return Conversation(session, user, attributes)


def _is_id(value: object) -> bool:
    return isinstance(value, str | int) or type(value).__name__ == "UUID"


class FrameworkRun(Operation):
    """The operation of a run. Until `begin_chat` gives it a chat, it is part of the current one."""

    def __init__(self, recorder: Recorder, conversation: Conversation | None = None) -> None:
        # The hooks inside the run may set these.
        self.result: object = None  # in place of what the hooked function returns
        self.is_paused = False
        self.resume_keys: set[object] = set()  # by which a later run would resume its chat
        self.chat: Chat | None = scope.current().chat

        self.recorder = recorder
        self._chat_run: ChatRun | None = None
        # A run that resumes this one need not tell the framework the same things.
        self._owner = recorder.owner_in(scope.current())
        self._ambient = Ambient(scope.current(), context.get_current())
        if conversation:
            self._ambient = _with_conversation(recorder, self._ambient, conversation)

    @staticmethod
    def current() -> "FrameworkRun | None":
        """Return the innermost run that the running code is inside."""
        run: Any = context.get_value(_CURRENT_RUN)
        return run if isinstance(run, FrameworkRun) else None

    def begin_chat(
        self,
        agent_name: object,
        task: object = None,
        called_by: Literal["node", "handoff"] | None = None,
    ) -> Chat:
        """Give the run a chat of its own, which is a sub-agent if there is a current one."""
        outer = self.chat
        fields = {"helper": agent_name, "user_message": task or None}
        with self._ambient.entered():
            self._chat_run = ChatRun.begin(self.recorder, fields, declared=False)
        self.chat = self._chat_run.chat
        if called_by and outer:
            self.chat.span.recorded[attr.CALLED_BY] = called_by
            self.chat.limits.share_loop_watch(outer.limits)
        return self.chat

    def resume_chat(self, keys: Iterable[object]) -> bool:
        """Go on with the paused chat that has one of these keys. Return whether there is one."""
        if self.chat:
            return False
        paused = self.recorder.paused.take(self._owner, keys)
        if paused is None:
            return False
        self._chat_run = ChatRun.resume(self.recorder, paused)
        self.chat = paused
        return True

    def go_on_with(self, key: object) -> bool:
        """Go on with the chat whose earlier stage had this key. Return whether there is one."""
        chat = self.recorder.paused.take(self._owner, [key])
        if chat is None:
            return False
        self._reopen(chat)
        return True

    def resume_retrieval(self, query: object) -> bool:
        """Go on with the chat that has just looked this query up. Return whether there is one."""
        chat = scope.latest_implicit_chat.get()
        if chat is None or not chat.ended or chat.texts.has_main_call:
            return False
        if chat.owner != self._owner or chat.texts.given.user != query:
            return False
        self._reopen(chat)
        return True

    def _reopen(self, chat: Chat) -> None:
        chat.texts.given.answer = None
        chat.reopen()
        self._chat_run = ChatRun(chat)
        self.chat = chat

    def join_waiting_chat(self) -> None:
        """Become a part of the implicit chat whose undecorated tool is running, if there is one."""
        if self.chat is None:
            self.chat = self.recorder.implicit.running_tools_here(self._owner)
            inside = self._ambient.scope._replace(chat=self.chat)
            self._ambient = self._ambient._replace(scope=inside)

    def open(self) -> Ambient:
        inside = self._ambient
        if self._chat_run:
            with inside.entered():
                inside = self._chat_run.open()
        # The scope is a copy, because `Ambient.leave` tells operations apart by its identity.
        return Ambient(
            inside.scope._replace(), context.set_value(_CURRENT_RUN, self, inside.context)
        )

    def yielded(self, item: object) -> None:
        if self._chat_run:
            self._chat_run.yielded(item)

    def finish(self, result: object = None, error: BaseException | None = None) -> None:
        chat = self.chat
        if chat is None:
            return
        if self._chat_run is None:
            if self.is_paused:
                chat.paused_at_ns = time.time_ns()
            return
        self._chat_run.finish(result if self.result is None else self.result, error)
        if chat.is_top_level and chat.ended and not (error and is_failure(error)):
            self.recorder.paused.add(chat, self._owner, self.resume_keys | chat.tools.missing_ids())
            if not chat.texts.has_main_call:  # the call that uses its documents may yet come
                scope.latest_implicit_chat.set(chat)


def _with_conversation(recorder: Recorder, here: Ambient, conversation: Conversation) -> Ambient:
    """Return the ambient with whatever the conversation names, and the program has not."""
    chat = here.scope.chat
    own_labels = inherited_labels(chat, propagation.block_labels())
    given = {
        name: value
        for name, value in conversation.attributes.items()
        if name not in own_labels and not name.startswith(RESERVED_PREFIXES)
    }
    labels = own_attributes(recorder, given)
    if _is_id(conversation.user) and attr.USER not in own_labels:
        labels[attr.USER] = recorder.stored_id(label(conversation.user))

    if chat:  # whose session cannot change any more
        if chat.declared and labels:
            _add_labels(chat, labels)
        return here
    inside, inner_context = here
    if labels:
        inner_context = propagation.with_labels({**own_labels, **labels}, inner_context)
    if _is_id(conversation.session) and is_generated_session_id(recorder.session_in(inside)):
        inside = inside._replace(session=label(conversation.session))
    return Ambient(inside, inner_context)


def _add_labels(chat: Chat, labels: dict[str, Any]) -> None:
    """Give a chat that the program declared those of the labels that it lacks."""
    missing = {name: value for name, value in labels.items() if chat.span.attribute(name) is None}
    user = missing.pop(attr.USER, None)
    if user or missing:
        chat.annotate({"user": user}, missing)
