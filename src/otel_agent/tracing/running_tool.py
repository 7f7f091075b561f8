"""A measured tool call, as the code that runs inside it sees it."""

from typing import Any

from otel_agent.tracing.span import Span
from otel_agent.tracing.values import PlainCopy

DECORATOR = "decorator"  # the source that is `traced_tool`; the others are hooks into frameworks


class RunningTool:
    """One execution of a tool. Several sources may see it, one inside the other."""

    def __init__(self, name: str, arguments: PlainCopy, span: Span) -> None:
        self.name = name
        self.arguments = arguments
        self.span = span
        self.sources: set[str] = set()
        self.inner_error: str | None = None  # in the result that a source further in saw
        self.has_ended = False

    def is_seen_again(self, name: str, arguments: Any, source: str) -> bool:
        """Whether the tool call that another source now reports is this same execution."""
        if self.has_ended or source in self.sources:
            return False
        if name == self.name:
            return True
        if DECORATOR in self.sources:
            return False
        # A framework may put a prefix before an MCP tool's name, and give a function any name.
        if self.name.endswith(f"_{name}"):
            return True
        return source == DECORATOR and self._has_passed_on(arguments)

    def _has_passed_on(self, arguments: Any) -> bool:
        """Whether this tool has arguments, and all of them are among these."""
        own = self.arguments.value
        if type(own) is not dict or type(arguments) is not dict:
            return False
        return bool(own) and own.items() <= arguments.items()
