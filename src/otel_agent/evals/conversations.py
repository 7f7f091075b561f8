"""How a turn of a scenario tells the agent which conversation it belongs to."""

import copy
from typing import Any

from otel_agent.evals.scenario_draft import HISTORY, SESSION
from otel_agent.protocols import lenient_json
from otel_agent.tracing.invocations import message_name


def filled(given: Any, session: str, history: list[dict[str, Any]]) -> Any:
    """In a list, the earlier turns take the place of `$history` one by one."""
    if type(given) is dict:
        return {name: filled(value, session, history) for name, value in given.items()}
    if type(given) is list:
        parts = (
            copy.deepcopy(history) if item == HISTORY else [filled(item, session, history)]
            for item in given
        )
        return [item for part in parts for item in part]
    return session if given == SESSION else copy.deepcopy(history) if given == HISTORY else given


def messages(given: Any, answer: str | None) -> list[dict[str, Any]]:
    """A turn, as a part of the history."""
    if type(given) is dict:
        texts = {name: value for name, value in given.items() if value not in (SESSION, HISTORY)}
        listed = [
            one
            for value in texts.values()
            for one in lenient_json.objects(value)
            if one.get("role") == "user"
        ]
        given = (
            texts[name]
            if (name := message_name(texts))
            else listed[-1].get("content")
            if listed
            else texts
        )
    asked = lenient_json.encode(given) if type(given) is dict else given
    return [{"role": "user", "content": asked}, {"role": "assistant", "content": answer or ""}]
