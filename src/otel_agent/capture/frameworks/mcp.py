"""Record the tool calls that a program makes through the MCP client."""

from typing import Any

from otel_agent.base.patching import Arguments
from otel_agent.capture.frameworks.hooks import hook
from otel_agent.protocols import lenient_json
from otel_agent.tracing.state import Recorder
from otel_agent.tracing.tool import ToolOutcome, begin_tool
from otel_agent.tracing.wrappers import Operation

LIBRARIES = {"mcp": "mcp"}


def install() -> None:
    hook("mcp.client.session", ["ClientSession.call_tool"], _begin_tool)


def _begin_tool(recorder: Recorder, arguments: Arguments) -> Operation:
    name = arguments.get(1, "name")
    tool_arguments = arguments.get(2, "arguments") or {}
    server_info = getattr(arguments.self, "server_info", None)
    server = getattr(server_info, "name", None)
    return begin_tool(recorder, name, tool_arguments, "mcp", server=server, read=_read_result)


def _read_result(result: Any) -> ToolOutcome:
    fields = result.model_dump(mode="json", by_alias=True, exclude_none=True)
    content = lenient_json.text_if_plain(fields.get("content"))
    if not content:
        content = fields.get("structuredContent") or ""
    return ToolOutcome(content, failed=bool(fields.get("isError")))
