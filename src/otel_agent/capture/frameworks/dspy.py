"""Record DSPy's agents and tools. Its HTTP client is hooked in `clients`."""

from otel_agent.base.patching import Arguments
from otel_agent.capture.frameworks.hooks import begin_task, hook
from otel_agent.tracing.state import Recorder
from otel_agent.tracing.tool import begin_tool
from otel_agent.tracing.wrappers import Operation

LIBRARIES = {"dspy": "dspy"}


def install() -> None:
    hook("dspy.predict.react", ["ReAct.forward", "ReAct.aforward"], begin_task)
    hook("dspy.adapters.types.tool", ["Tool.__call__", "Tool.acall"], _begin_tool)


def _begin_tool(recorder: Recorder, arguments: Arguments) -> Operation | None:
    name = arguments.self.name
    if name in ("submit", "finish"):  # with these the agent only gives its answer
        return None
    return begin_tool(recorder, name, arguments.keywords, "dspy")
