"""`chat`, `session`, `phase`, `annotate` and `event`: marking up a program from the inside."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from otel_agent import attributes as attr
from otel_agent.diagnostics import guard, warn_once
from otel_agent.protocols import loose
from otel_agent.tracing import recorder, scope
from otel_agent.tracing.chats import FIELDS, Chat, is_failure
from otel_agent.tracing.recorder import Recorder
from otel_agent.tracing.scope import Frame
from otel_agent.tracing.span import Span
from otel_agent.tracing.values import Snapshot, label

_RESERVED = ("gen_ai.", "otel_agent.", attr.SESSION, attr.COST, attr.ERROR_TYPE)


@contextlib.contextmanager
def _inside(frame: Frame) -> Iterator[None]:
    previous = frame.enter()
    try:
        yield
    finally:
        frame.leave(previous)


@contextlib.contextmanager
def chat(
    helper: str | None = None,
    *,
    prompt_version: str | None = None,
    mode: str | None = None,
    workflow_key: str | None = None,
    workflow_node_id: int | None = None,
    session_id: str | None = None,
) -> Iterator[None]:
    """Record a block as a chat, as `@traced_chat` does a function."""
    fields = {
        "helper": helper,
        "prompt_version": prompt_version,
        "mode": mode,
        "workflow_key": workflow_key,
        "workflow_node_id": workflow_node_id,
        "session_id": session_id,
    }
    frame = None
    with guard:
        if active := recorder.ready():
            started = Chat(active, fields)
            frame = started.open()
    if frame is None:
        yield
        return
    try:
        with _inside(frame):
            yield
    except BaseException as error:
        with guard:
            started.finish(error=error)
        raise
    with guard:
        started.finish()


@contextlib.contextmanager
def session(id: str) -> Iterator[None]:
    """Put the chats that start in this block into the named session."""
    here = Frame.here()
    with _inside(here._replace(scope=here.scope._replace(session=None if id is None else label(id)))):
        yield


@contextlib.contextmanager
def phase(name: str) -> Iterator[None]:
    """Time a step of the current chat.

    prompt_build, tools_build, model_resolve, message_assembly, stream_setup and tool_loop also add up in
    the chat's columns of those names.
    """
    frame = None
    with guard:
        if active := recorder.ready():
            here, name = scope.current(), label(name)
            span = _span(active, f"phase {name}", {attr.PHASE: name})
            frame = Frame.under(span.for_context(), here._replace())
    if frame is None:
        yield
        return
    try:
        with _inside(frame):
            yield
    except BaseException as error:
        if is_failure(error):
            with guard:
                span.fail_with(error)
        raise
    finally:
        with guard:
            span.end()
            if here.chat and span.end_ns:
                here.chat.add_phase(name, (span.end_ns - span.start_ns) / 1e6)


def annotate(**fields: object) -> None:
    """Set fields of the current chat. Any other name becomes an attribute of your own on its span.

    The fields are helper, prompt_version, mode, workflow_key, workflow_node_id, dataset_id, scenario_id,
    system_message, user_message and assistant_message.
    """
    with guard:
        if (active := recorder.active) is None:
            return
        if (current := scope.current().chat) is None:
            warn_once("annotate() was called outside a chat, so it had no effect")
            return
        if fields.pop("session_id", None) is not None:
            warn_once("annotate() cannot move a running chat; give session_id to the chat, or use session()")
        own = _own_attributes(active, {name: value for name, value in fields.items() if name not in FIELDS})
        current.annotate(fields, own)


def event(type: str, /, **fields: object) -> None:
    """Mark a moment in the current chat or session, such as `event("compression", messages_removed=40)`."""
    with guard:
        if active := recorder.ready():
            type = label(type)
            span = _span(active, f"event {type}", _own_attributes(active, fields) | {attr.EVENT: type})
            span.end(end_ns=span.start_ns)


def _span(active: Recorder, name: str, attributes: Mapping[str, object]) -> Span:
    here = scope.current()
    shared = scope.shared_attributes(here.session or active.session, here.chat)
    return Span(active, name, {**attributes, **shared}, scope.parent_in(here.chat))


def _own_attributes(active: Recorder, fields: Mapping[str, object]) -> dict[str, Any]:
    attributes = {}
    for name, given in fields.items():
        if name.startswith(_RESERVED):
            warn_once(f"the attribute {name} is one of otel-agent's own, so it was left out")
            continue
        value = active.redactor.value(Snapshot(given).value)
        if isinstance(value, bool | int | float) or (value is not None and active.settings.content):
            attributes[label(name)] = loose.encode(value) if isinstance(value, dict | list) else value
    return attributes
