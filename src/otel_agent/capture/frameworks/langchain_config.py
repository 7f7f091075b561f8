"""Read the conversation and the question of a run of LangChain or LangGraph."""

from collections.abc import Mapping
from typing import Any

from otel_agent.capture.frameworks.runs import Conversation
from otel_agent.protocols.lenient_json import joined_text
from otel_agent.tracing.invocations import message_name

# The starts of the metadata and the tags that the libraries add themselves
_INTERNAL = ("ls_", "lc_", "langgraph_", "checkpoint_", "langsmith:", "seq:", "map:", "graph:")


def conversation_in(*configs: Any, run_context: Any = None) -> Conversation:
    """Return what these configs name. Of two values, the later wins."""
    metadata: dict[str, Any] = {}
    ids: dict[str, Any] = {}
    tags: list[str] = []
    for config in configs:
        if isinstance(config, Mapping):
            metadata |= config.get("metadata") or {}
            # The rest of `configurable` is the program's settings, with keys and clients.
            ids |= {**config, **(config.get("configurable") or {})}
            tags += config.get("tags") or ()

    metadata = {key: value for key, value in metadata.items() if not _is_internal(key)}
    own_tags = [tag for tag in dict.fromkeys(tags) if not _is_internal(tag)]
    if own_tags:
        metadata["tags"] = own_tags
    session = ids.get("thread_id", ids.get("session_id", ids.get("conversation_id")))
    user = ids.get("user_id", _user_in(run_context))
    return Conversation.of(metadata, session=session, user=user)


def _is_internal(name: object) -> bool:
    return str(name).startswith(_INTERNAL)


def _user_in(run_context: Any) -> Any:
    if isinstance(run_context, Mapping):
        return run_context.get("user_id")
    return getattr(run_context, "user_id", None)


def question_in(run_input: Any) -> str | None:
    """Return the user's message in the input of a chain or a graph, if it clearly has one."""
    if isinstance(run_input, str):
        return run_input
    if not isinstance(run_input, Mapping):
        return None
    messages = run_input.get("messages")
    if messages:
        return _text_of_user(messages[-1] if isinstance(messages, list) else messages)
    fields = {str(key): value for key, value in run_input.items()}
    question: str | None = fields.get(message_name(fields) or "")
    return question


def _text_of_user(message: Any) -> str | None:
    """Return the text of a user's message, in any of the forms that LangChain accepts."""
    if isinstance(message, str):
        return message
    if isinstance(message, tuple):
        role, content = message[0], message[-1]
    elif isinstance(message, Mapping):
        role, content = message.get("role", message.get("type")), message.get("content")
    else:
        role, content = getattr(message, "type", None), getattr(message, "content", None)
    if role not in ("user", "human"):
        return None
    return joined_text(content, "\n") or None
