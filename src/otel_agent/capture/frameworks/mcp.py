"""The MCP client."""

from typing import Any

from otel_agent.base.patching import Arguments
from otel_agent.capture.frameworks.hooks import hook
from otel_agent.protocols import lenient_json
from otel_agent.tracing.state import Recorder
from otel_agent.tracing.tool import ToolOutcome, begin_tool
from otel_agent.tracing.wrappers import Operation

LIBRARIES = {"mcp": "mcp"}


def install() -> None:
    hook("mcp.client.session", "ClientSession.call_tool", _tool)


def _tool(recorder: Recorder, given: Arguments) -> Operation:
    def read(result: Any) -> ToolOutcome:
        fields = result.model_dump(mode="json", by_alias=True, exclude_none=True)
        content = (
            lenient_json.text_if_plain(fields.get("content"))
            or fields.get("structuredContent")
            or ""
        )
        return ToolOutcome(content, failed=bool(fields.get("isError")))

    name, arguments = given.get(1, "name"), given.get(2, "arguments") or {}
    server = getattr(getattr(given.self, "server_info", None), "name", None)
    return begin_tool(recorder, name, arguments, "mcp", server=server, read=read)
