"""Record LangChain's tool calls and LangGraph's runs."""

from typing import Any

from otel_agent.base.patching import Arguments
from otel_agent.capture.frameworks.hooks import begin_chat, hook
from otel_agent.protocols import lenient_json
from otel_agent.tracing.state import Recorder
from otel_agent.tracing.tool import ToolOutcome, begin_tool
from otel_agent.tracing.wrappers import Operation

LIBRARIES = {"langchain-core": "langchain_core", "langgraph": "langgraph"}


def install() -> None:
    hook("langgraph.pregel.main", ["Pregel.stream", "Pregel.astream"], _begin_graph)
    hook("langchain_core.tools.base", ["BaseTool.run", "BaseTool.arun"], _begin_tool)


def _begin_graph(recorder: Recorder, arguments: Arguments) -> Operation | None:
    """Begin a chat for a graph's run, or resume the one that was paused in the same thread."""
    thread = _thread_key(arguments.get(2, "config"))
    resume_keys = []
    if _is_resuming(arguments.get(1, "input")):
        resume_keys.append(thread)
    chat = begin_chat(recorder, arguments.self, is_graph=True, resume_keys=resume_keys)
    if chat:
        chat.thread = thread
    return chat


def _thread_key(config: Any) -> str | None:
    """Return a key for the LangGraph thread that the run's configuration names, if any."""
    if not config:
        return None
    configurable = config.get("configurable") or {}
    thread_id = configurable.get("thread_id")
    if thread_id is None:
        return None
    return f"thread {thread_id}"


def _is_resuming(graph_input: object) -> bool:
    """Whether a graph is given no input or a `Command(resume=...)`, either of which resumes it."""
    return graph_input is None or getattr(graph_input, "resume", None) is not None


def _begin_tool(recorder: Recorder, arguments: Arguments) -> Operation:
    tool = arguments.self
    tool_input = arguments.get(1, "tool_input")
    if isinstance(tool_input, dict):
        # LangGraph adds its state and its runtime, which the model never saw.
        injected = getattr(tool, "_injected_args_keys", ())
        tool_input = {key: value for key, value in tool_input.items() if key not in injected}
    call_id = arguments.keywords.get("tool_call_id")
    return begin_tool(
        recorder, tool.name, tool_input, "langchain", call_id=call_id, read=_read_result
    )


def _read_result(result: Any) -> ToolOutcome:
    if type(result).__name__ != "ToolMessage":
        return ToolOutcome(result)
    return ToolOutcome(lenient_json.text_if_plain(result.content), failed=result.status == "error")
