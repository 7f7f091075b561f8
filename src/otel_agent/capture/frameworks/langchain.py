"""LangChain's tools and LangGraph's runs."""

from typing import Any

from otel_agent.base.patching import Arguments
from otel_agent.capture.frameworks.hooks import begin_chat, hook
from otel_agent.protocols import lenient_json
from otel_agent.tracing.state import Recorder
from otel_agent.tracing.tool import ToolOutcome, begin_tool
from otel_agent.tracing.wrappers import Operation

LIBRARIES = {"langchain-core": "langchain_core", "langgraph": "langgraph"}


def install() -> None:
    hook("langgraph.pregel.main", "Pregel.stream Pregel.astream", _graph)
    hook("langchain_core.tools.base", "BaseTool.run BaseTool.arun", _tool)


def _graph(recorder: Recorder, given: Arguments) -> Operation | None:
    thread = ((given.get(2, "config") or {}).get("configurable") or {}).get("thread_id")
    key = None if thread is None else f"thread {thread}"
    sent = given.get(1, "input")
    is_resumed = sent is None or getattr(sent, "resume", None) is not None  # a `Command` has that
    if chat := begin_chat(recorder, given.self, is_graph=True, resumes=[key] * is_resumed):
        chat.thread = key
    return chat


def _tool(recorder: Recorder, given: Arguments) -> Operation:
    def read(result: Any) -> ToolOutcome:
        if type(result).__name__ != "ToolMessage":
            return ToolOutcome(result)
        return ToolOutcome(
            lenient_json.text_if_plain(result.content), failed=result.status == "error"
        )

    tool, sent = given.self, given.get(1, "tool_input")
    if isinstance(sent, dict):
        # LangGraph adds its state and its runtime, which the model never saw.
        hidden = getattr(tool, "_injected_args_keys", ())
        sent = {key: value for key, value in sent.items() if key not in hidden}
    return begin_tool(
        recorder,
        tool.name,
        sent,
        "langchain",
        call_id=given.keywords.get("tool_call_id"),
        read=read,
    )
