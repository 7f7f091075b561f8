"""The values that a program or its framework gives a chat or an event, as attributes."""

from collections.abc import Mapping
from typing import Any

from otel_agent.base import attributes as attr
from otel_agent.base.guard import warn_once
from otel_agent.protocols import lenient_json
from otel_agent.spans import Json
from otel_agent.tracing.state import Recorder
from otel_agent.tracing.values import PlainCopy, label

# A program's own attribute may not start with one of these.
RESERVED_PREFIXES = ("gen_ai.", "otel_agent.", attr.SESSION, attr.COST, attr.ERROR_TYPE)


def own_attributes(recorder: Recorder, fields: Mapping[str, object]) -> dict[str, Any]:
    """Return the program's own values as attributes, without those that may not be recorded."""
    attributes = {}
    for name, given in fields.items():
        if name.startswith(RESERVED_PREFIXES):
            warn_once(f"the attribute {name} is one of otel-agent's own, so it was left out")
            continue
        value = _attribute_value(recorder, name, given)
        if value is not None:
            attributes[label(name)] = value
    return attributes


def _attribute_value(recorder: Recorder, name: str, given: object) -> Any:
    """Return a value as it is recorded: copied and redacted. Return None to leave it out.

    While content is off, only numbers stay, and the values that have a budget.
    """
    value = PlainCopy(given).value
    has_a_budget = name in recorder.settings.budget_attributes
    if has_a_budget and isinstance(value, str):
        return recorder.stored_id(value)
    # The redactor gets the name too, which may say that the value is a secret.
    (value,) = recorder.redactor.value({name: value}).values()
    if isinstance(value, bool | int | float):
        return value
    if not recorder.settings.content and not has_a_budget:
        return None
    if isinstance(value, dict | list):
        return Json(lenient_json.encode(value))
    return value
