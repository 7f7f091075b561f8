"""`chat`, `session`, `phase`, `annotate` and `event`: marking up a program from the inside."""

from collections.abc import Callable, Mapping
from typing import Any

from otel_agent.base import attributes as attr
from otel_agent.base.guard import guard, warn_once
from otel_agent.protocols import lenient_json
from otel_agent.rules.limits import Limits, checked
from otel_agent.spans import Json
from otel_agent.tracing import admission, propagation, scope, state
from otel_agent.tracing.chat import FIELDS, Chat, is_failure
from otel_agent.tracing.scope import Ambient
from otel_agent.tracing.span import Span
from otel_agent.tracing.state import Recorder
from otel_agent.tracing.values import PlainCopy, label
from otel_agent.tracing.wrappers import Block, Execution, Operation, with_limits

_RESERVED = ("gen_ai.", "otel_agent.", attr.SESSION, attr.COST, attr.ERROR_TYPE)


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
    fields = dict(locals())  # the arguments
    own = checked(limits)
    return Block(with_limits(lambda active, *_: Chat(active, fields, limits=own), own))


def session(
    id: str,
    limits: Limits | None = None,
    *,
    user: str | None = None,
    attributes: Mapping[str, object] | None = None,
) -> Block:
    """Put the chats that start in this `with` block into the named session. `limits` apply to all of them together.

    `user` and `attributes`, such as {"customer": "acme"}, say whom the work is for. Those chats get them too.
    """
    name, own = None if id is None else label(id), checked(limits)

    def ambient() -> Ambient:
        here = Ambient.here()
        inside = here.scope._replace(session=name)
        if own and (active := state.ready_for_limits()):
            admission.require_hooks(own)
            budget = active.ledger.of_session(active.session_in(inside), own)
            inside = inside._replace(budgets=tuple(dict.fromkeys((*inside.budgets, budget))))
        carried = state.active.session_in(inside) if state.active and name else None
        around = propagation.with_session(carried, here.context) if carried else here.context
        with guard:
            if user is not None or attributes is not None:
                around = propagation.with_labels(_labels(user, attributes), around)
        return Ambient(inside, around)

    return _Within(ambient)


def _labels(user: object, attributes: object) -> dict[str, object]:
    if not isinstance(attributes, Mapping | None):
        warn_once("the attributes of session() must be a mapping, so they were left out")
    given = (
        {label(name): value for name, value in attributes.items()}
        if isinstance(attributes, Mapping)
        else {}
    )
    active = state.ready()
    own = _own_attributes(active, given) if active else {}
    if user is not None:
        own[attr.USER] = active.stored_id(label(user)) if active else label(user)
    return {**scope.labels(scope.current().chat), **own}


def continue_trace(headers: propagation.Headers) -> Block:
    """Put what happens in this `with` block into the trace that a request's headers name.

    The headers are read by the propagators of OTEL_PROPAGATORS, which are W3C's by default. The chats take their
    session, dataset and scenario from the request's baggage.
    """
    pairs = propagation.read_headers(headers)

    def ambient() -> Ambient:
        here = Ambient.here()
        with guard:
            return Ambient(here.scope._replace(continues=True), propagation.adopted(pairs))
        return here

    return _Within(ambient)


class _Within(Block, Operation):
    """It works while recording is off too, since `init` may be called inside it."""

    def __init__(self, ambient: Callable[[], Ambient]) -> None:
        super().__init__(lambda *_: self)
        self._ambient = ambient

    def __enter__(self) -> None:
        self._executions.append(run := Execution(self))
        run.last_stretch()

    def open(self) -> Ambient:
        return self._ambient()


def phase(name: str) -> Block:
    """Time a `with` block as a step of the current chat.

    The phases prompt_build, tools_build, model_resolve, message_assembly, stream_setup and tool_loop also add up in
    columns of the chat, such as `tool_loop_ms`.
    """
    return Block(lambda active, *_: _Phase(active, label(name)))


class _Phase(Operation):
    def __init__(self, active: Recorder, name: str) -> None:
        self._name, self._scope = name, scope.current()._replace()
        self._span = _span(active, f"phase {name}", {attr.PHASE: name})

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

    The fields are helper, user, prompt_version, mode, workflow_key, workflow_node_id, dataset_id, scenario_id,
    system_message, user_message and assistant_message. Sub-agents inherit the user and your attributes.
    """
    with guard:
        if (active := state.active) is None:
            return
        if (current := scope.current().chat) is None:
            warn_once("annotate() was called outside a chat, so it had no effect")
            return
        if fields.pop("session_id", None) is not None:
            warn_once(
                "annotate() cannot move a running chat; give session_id to the chat, or use session()"
            )
        own = _own_attributes(
            active, {name: value for name, value in fields.items() if name not in FIELDS}
        )
        current.annotate(fields, own)


def event(type: str, /, **fields: object) -> None:
    """Mark a moment in the current chat or session, such as `event("compression", messages_removed=40)`.

    The usual types are compression, checkpoint, knowledge, command, plan, schedule, injected and skill.
    Any other name works too.
    """
    with guard:
        if active := state.ready():
            type = label(type)
            span = _span(
                active, f"event {type}", _own_attributes(active, fields) | {attr.EVENT: type}
            )
            span.finish(end_ns=span.start_ns)


def _span(active: Recorder, name: str, attributes: Mapping[str, object]) -> Span:
    here = scope.current()
    if here.chat:
        here.chat.show()
    shared = scope.shared_attributes(active.session_in(here), here.chat)
    span = Span(active, name, {**attributes, **shared}, scope.parent_in(here.chat))
    span.annotate(attributes)
    return span


def _own_attributes(active: Recorder, fields: Mapping[str, object]) -> dict[str, Any]:
    attributes = {}
    for name, given in fields.items():
        if name.startswith(_RESERVED):
            warn_once(f"the attribute {name} is one of otel-agent's own, so it was left out")
            continue
        value, has_a_budget = PlainCopy(given).value, name in active.settings.budget_attributes
        if has_a_budget and isinstance(value, str):
            value = active.stored_id(value)
        else:
            (value,) = active.redactor.value(
                {name: value}
            ).values()  # its name may say that it is a secret
        keeps_text = active.settings.content or has_a_budget
        if isinstance(value, bool | int | float) or (value is not None and keeps_text):
            attributes[label(name)] = (
                Json(lenient_json.encode(value)) if isinstance(value, dict | list) else value
            )
    return attributes
