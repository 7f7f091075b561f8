"""smolagents."""

from otel_agent.base.patching import Arguments
from otel_agent.capture.frameworks.hooks import begin_task, hook
from otel_agent.tracing.state import Recorder
from otel_agent.tracing.tool import begin_tool
from otel_agent.tracing.wrappers import Operation

LIBRARIES = {"smolagents": "smolagents"}


def install() -> None:
    hook("smolagents.agents", "MultiStepAgent._run_stream", begin_task)
    hook("smolagents.agents", "ToolCallingAgent.execute_tool_call", _tool)


def _tool(recorder: Recorder, given: Arguments) -> Operation | None:
    name, arguments = given.get(1, "tool_name"), given.get(2, "arguments")
    return None if name == "final_answer" else begin_tool(recorder, name, arguments, "smolagents")
