"""Record the runs and the tool calls of smolagents."""

from otel_agent.base.patching import Arguments
from otel_agent.capture.frameworks.hooks import begin_task, hook
from otel_agent.tracing.scope import Ambient
from otel_agent.tracing.state import Recorder
from otel_agent.tracing.tool import begin_tool
from otel_agent.tracing.wrappers import Operation

LIBRARIES = {"smolagents": "smolagents"}


def install() -> None:
    hook("smolagents.agents", ["MultiStepAgent._run_stream"], _begin_run)
    hook("smolagents.agents", ["ToolCallingAgent.execute_tool_call"], _begin_tool)


def _begin_run(recorder: Recorder, arguments: Arguments) -> Operation:
    return _Run(begin_task(recorder, arguments))


class _Run(Operation):
    """Wraps a run, which yields its answer as its last step."""

    def __init__(self, run: Operation) -> None:
        self._run = run
        self._final_step: object = None

    def open(self) -> Ambient:
        return self._run.open()

    def yielded(self, item: object) -> None:
        if type(item).__name__ == "FinalAnswerStep":
            self._final_step = item

    def finish(self, result: object = None, error: BaseException | None = None) -> None:
        self._run.finish(self._final_step, error)


def _begin_tool(recorder: Recorder, arguments: Arguments) -> Operation | None:
    name = arguments.get(1, "tool_name")
    if name == "final_answer":  # with this the agent only gives its answer
        return None
    return begin_tool(recorder, name, arguments.get(2, "arguments"), "smolagents")
