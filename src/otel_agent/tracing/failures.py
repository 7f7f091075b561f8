"""Which exceptions mean that a chat, a tool call or a phase has failed."""

from otel_agent.rules.tool_results import PAUSE_EXCEPTIONS

# A consumer that stops reading a generator, and LangGraph's jumps from one node to another
_CONTROL_FLOW = ("GeneratorExit", "GraphBubbleUp")


def is_pause(error: BaseException) -> bool:
    """Whether a framework raised this to wait for a person."""
    return not _class_names(error).isdisjoint(PAUSE_EXCEPTIONS)


def is_failure(error: BaseException) -> bool:
    """Whether this is a real failure, and not a pause, control flow or an exit with status 0."""
    if isinstance(error, SystemExit):
        return bool(error.code)
    return not is_pause(error) and _class_names(error).isdisjoint(_CONTROL_FLOW)


def _class_names(error: BaseException) -> set[str]:
    """Return the names of its class and base classes, which spares importing the frameworks."""
    return {kind.__name__ for kind in type(error).__mro__}
