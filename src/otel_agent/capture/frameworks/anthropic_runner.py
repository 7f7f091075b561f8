"""Record the tool calls of the tool runner in Anthropic's SDK."""

from otel_agent.base.patching import Arguments
from otel_agent.capture.frameworks.hooks import hook
from otel_agent.tracing.state import Recorder
from otel_agent.tracing.tool import begin_tool
from otel_agent.tracing.wrappers import Operation

LIBRARIES = {"anthropic": "anthropic"}


def install() -> None:
    hook(
        "anthropic.lib.tools._beta_functions",
        ["BetaFunctionTool.call", "BetaAsyncFunctionTool.call"],
        _begin_tool,
    )


def _begin_tool(recorder: Recorder, arguments: Arguments) -> Operation:
    return begin_tool(recorder, arguments.self.name, arguments.get(1, "input"), "anthropic")
