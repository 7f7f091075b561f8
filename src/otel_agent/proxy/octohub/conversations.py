"""Reading the conversation that a client continues from the store."""

from typing import Any, NamedTuple

import msgspec
from starlette.exceptions import HTTPException

from otel_agent.protocols import lenient_json
from otel_agent.protocols.lenient_json import Object
from otel_agent.protocols.reader import read_response
from otel_agent.protocols.types import Response
from otel_agent.proxy import stored_calls
from otel_agent.proxy.octohub.responses import CHAT_COMPLETIONS, made_up_call_id
from otel_agent.rules.replay import redaction_rule_in
from otel_agent.store.db.snapshots import Snapshot
from otel_agent.store.read import contents


class Conversation(NamedTuple):
    """The messages that come before a client's new input, and the session that they are in."""

    messages: list[Any]
    session: str | None


def read(store: Snapshot, completion_id: str, key_id: str | None) -> Conversation:
    """Return the conversation up to and including a completion's answer, or raise HTTPException."""
    call = stored_calls.find_completion(store, completion_id, key_id)
    if call is None:
        raise _cannot_continue(f'there is no completion "{completion_id[:200]}"')
    if not call.history_id:
        raise _cannot_continue(f'the text of "{completion_id}" was not stored')

    response_body = contents.read_body(store, call.response_body_id) or b""
    response = read_response(CHAT_COMPLETIONS, response_body)
    history = contents.read_history(store, call.history_id)
    messages = [lenient_json.decode(message) for message in history]
    messages.append(_assistant_message(response, completion_id))

    rule = redaction_rule_in(msgspec.json.encode(messages))
    if rule:
        raise _cannot_continue(
            f'a secret was redacted from "{completion_id}" ({rule}), '
            "so send the conversation in input"
        )
    return Conversation(messages, call.session_id)


def _cannot_continue(reason: str) -> HTTPException:
    return HTTPException(400, f"previous_completion_id: {reason}.")


def _assistant_message(response: Response, completion_id: str) -> Object:
    """Write an earlier answer as a message of Chat Completions."""
    text = response.text or response.refusal
    if not response.tool_requests:
        return {"role": "assistant", "content": text or ""}
    tool_calls = []
    for number, tool in enumerate(response.tool_requests):
        call_id = tool.id or made_up_call_id(completion_id, number)
        function = {"name": tool.name, "arguments": tool.arguments}
        tool_calls.append({"id": call_id, "type": "function", "function": function})
    return {"role": "assistant", "content": text or None, "tool_calls": tool_calls}
