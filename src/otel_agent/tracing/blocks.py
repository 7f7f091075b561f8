"""`chat`, `session`, `phase`, `annotate` and `event`: marking up a program from the inside."""

import functools
from collections.abc import Callable, Mapping

from otel_agent.base import attributes as attr
from otel_agent.base.guard import guard, warn_once
from otel_agent.base.patching import Arguments
from otel_agent.rules.limits import Limits, checked
from otel_agent.tracing import admission, chat_fields, propagation, scope, state, steps
from otel_agent.tracing.chat import inherited_labels
from otel_agent.tracing.chat_runs import ChatRun
from otel_agent.tracing.failures import is_failure
from otel_agent.tracing.own_attributes import own_attributes
from otel_agent.tracing.scope import Ambient, Scope
from otel_agent.tracing.span import Span
from otel_agent.tracing.state import Recorder
from otel_agent.tracing.values import label
from otel_agent.tracing.wrappers import Block, Execution, Operation, with_limits


def chat(
    helper: str | None = None,
    *,
    prompt_version: str | None = None,
    mode: str | None = None,
    workflow_key: str | None = None,
    workflow_node_id: int | None = None,
    session_id: str | None = None,
    limits: Limits | None = None,
) -> Block:
    """Record a `with` block as a chat. The arguments are those of `traced_chat`."""
    fields = {
        "helper": helper,
        "prompt_version": prompt_version,
        "mode": mode,
        "workflow_key": workflow_key,
        "workflow_node_id": workflow_node_id,
        "session_id": session_id,
    }

    def begin(recorder: Recorder, _: Arguments) -> ChatRun:
        return ChatRun.begin(recorder, fields, limits=limits)

    return Block(with_limits(begin, checked(limits)))


def session(
    id: str,
    limits: Limits | None = None,
    *,
    user: str | None = None,
    attributes: Mapping[str, object] | None = None,
) -> Block:
    """Put the chats that start in this `with` block into the named session.

    `limits` apply to all of those chats together. `user` and `attributes`, such as
    `{"customer": "acme"}`, say whom the work is for. The chats get them too.
    """
    name = None if id is None else label(id)
    return _AmbientBlock(
        functools.partial(_enter_session, name, checked(limits), user=user, attributes=attributes)
    )


def _enter_session(
    name: str | None, limits: Limits | None, *, user: object, attributes: object
) -> Ambient:
    """Return the ambient inside a `session` block."""
    here = Ambient.here()
    inside = here.scope._replace(session=name)
    if limits:
        inside = _with_session_budget(inside, limits)
    context = here.context
    recorder = state.active
    if recorder and name:
        context = propagation.with_session(recorder.session_in(inside), context)
    if user is not None or attributes is not None:
        with guard:
            context = propagation.with_labels(_session_labels(user, attributes), context)
    return Ambient(inside, context)


def _with_session_budget(inside: Scope, limits: Limits) -> Scope:
    """Return the scope with its session's budget added, unless it has that already."""
    recorder = state.ready_for_limits()
    if recorder is None:
        return inside
    admission.require_hooks(limits)
    budget = recorder.ledger.of_session(recorder.session_in(inside), limits)
    if budget in inside.budgets:
        return inside
    return inside._replace(budgets=(*inside.budgets, budget))


def _session_labels(user: object, attributes: object) -> dict[str, object]:
    """Return the labels that apply here, with those of a new `session` block on top."""
    given = {}
    if isinstance(attributes, Mapping):
        given = {label(name): value for name, value in attributes.items()}
    elif attributes is not None:
        warn_once("the attributes of session() must be a mapping, so they were left out")

    labels = dict(inherited_labels(scope.current().chat, propagation.block_labels()))
    recorder = state.ready()
    if recorder:
        labels |= own_attributes(recorder, given)
    if user is not None:
        user_id = label(user)
        if recorder:
            user_id = recorder.stored_id(user_id)
        labels[attr.USER] = user_id
    return labels


def continue_trace(headers: propagation.Headers) -> Block:
    """Put what happens in this `with` block into the trace that an HTTP request's headers name.

    The headers are read by the propagators of OTEL_PROPAGATORS, which are W3C's by default. The
    chats take their session, dataset and scenario from the baggage in the headers.
    """
    by_name = propagation.read_headers(headers)

    def enter_trace() -> Ambient:
        here = Ambient.here()
        with guard:
            return Ambient(
                here.scope._replace(continues_trace=True), propagation.extract_context(by_name)
            )
        return here

    return _AmbientBlock(enter_trace)


class _AmbientBlock(Block, Operation):
    """A block that records nothing, and only changes the ambient. It is its own operation."""

    def __init__(self, make_ambient: Callable[[], Ambient]) -> None:
        super().__init__(lambda *_: self)
        self._make_ambient = make_ambient

    def _start(self) -> Execution:
        """Start even while recording is off, since `init` may be called inside the block."""
        return Execution(self)

    def open(self) -> Ambient:
        return self._make_ambient()


def phase(name: str) -> Block:
    """Time a `with` block as a step of the current chat.

    The phases prompt_build, tools_build, model_resolve, message_assembly, stream_setup and
    tool_loop also add up in columns of the chat, such as `tool_loop_ms`.
    """
    return Block(lambda recorder, _: _Phase(recorder, label(name)))


class _Phase(Operation):
    """The operation of a `phase` block."""

    def __init__(self, recorder: Recorder, name: str) -> None:
        self._name = name
        # This is a copy, because `Ambient.leave` tells blocks apart by the identity of their scope.
        self._scope = scope.current()._replace()
        self._span = _start_span(recorder, f"phase {name}", {attr.PHASE: name})

    def open(self) -> Ambient:
        return Ambient.under(self._span, self._scope)

    def finish(self, result: object = None, error: BaseException | None = None) -> None:
        span = self._span
        if error is not None and is_failure(error):
            span.fail_with(error)
        span.finish()
        if self._scope.chat and span.end_ns:
            self._scope.chat.add_phase(self._name, (span.end_ns - span.start_ns) / 1e6)


def annotate(**fields: object) -> None:
    """Set fields of the current chat. Any other name becomes an attribute of your own on its span.

    The fields are helper, user, prompt_version, mode, workflow_key, workflow_node_id, dataset_id,
    scenario_id, system_message, user_message and assistant_message. Sub-agents inherit the user and
    your attributes.
    """
    with guard:
        recorder = state.active
        if recorder is None:
            return
        current_chat = scope.current().chat
        if current_chat is None:
            warn_once("annotate() was called outside a chat, so it had no effect")
            return
        if fields.pop("session_id", None) is not None:
            warn_once(
                "annotate() cannot move a running chat; "
                "give session_id to the chat, or use session()"
            )
        others = {name: value for name, value in fields.items() if name not in chat_fields.KEYWORDS}
        current_chat.annotate(fields, own_attributes(recorder, others))


def event(type: str, /, **fields: object) -> None:
    """Mark a moment in the current chat or session: `event("compression", messages_removed=40)`.

    The usual types are compression, checkpoint, knowledge, command, plan, schedule, injected and
    skill. Any other name works too.
    """
    with guard:
        recorder = state.ready()
        if recorder is None:
            return
        event_type = label(type)
        attributes = own_attributes(recorder, fields)
        attributes[attr.EVENT] = event_type
        span = _start_span(recorder, f"event {event_type}", attributes)
        span.finish(end_ns=span.start_ns)


def _start_span(recorder: Recorder, name: str, attributes: Mapping[str, object]) -> Span:
    """Start the span of a phase or an event, in the current chat or session."""
    current_chat = scope.current().chat
    if current_chat:
        current_chat.ensure_row()
    span = steps.start_span(recorder, name, attributes)
    span.annotate(attributes)
    return span
