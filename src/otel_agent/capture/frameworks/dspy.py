"""DSPy's agents and tools. Its HTTP client is hooked in `clients`."""

from otel_agent.base.patching import Arguments
from otel_agent.capture.frameworks.hooks import begin_task, hook
from otel_agent.tracing.state import Recorder
from otel_agent.tracing.tool import begin_tool
from otel_agent.tracing.wrappers import Operation

LIBRARIES = {"dspy": "dspy"}


def install() -> None:
    hook("dspy.predict.react", "ReAct.forward ReAct.aforward", begin_task)
    hook("dspy.adapters.types.tool", "Tool.__call__ Tool.acall", _tool)


def _tool(recorder: Recorder, given: Arguments) -> Operation | None:
    name = given.self.name
    return (
        None if name in ("submit", "finish") else begin_tool(recorder, name, given.keywords, "dspy")
    )
