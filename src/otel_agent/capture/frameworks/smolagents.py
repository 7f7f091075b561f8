"""Record the runs and the tool calls of smolagents."""

from otel_agent.base.patching import Arguments
from otel_agent.capture.frameworks.hooks import begin_task, hook
from otel_agent.tracing.state import Recorder
from otel_agent.tracing.tool import begin_tool
from otel_agent.tracing.wrappers import Operation

LIBRARIES = {"smolagents": "smolagents"}


def install() -> None:
    hook("smolagents.agents", ["MultiStepAgent._run_stream"], begin_task)
    hook("smolagents.agents", ["ToolCallingAgent.execute_tool_call"], _begin_tool)


def _begin_tool(recorder: Recorder, arguments: Arguments) -> Operation | None:
    name = arguments.get(1, "tool_name")
    if name == "final_answer":  # with this the agent only gives its answer
        return None
    return begin_tool(recorder, name, arguments.get(2, "arguments"), "smolagents")
