"""MCP's clients and servers."""

from collections.abc import Mapping
from typing import Any

from otel_agent.base import attributes as attr
from otel_agent.spans import SpanData


def translate(span: SpanData) -> Mapping[str, Any] | None:
    if span.attributes.get("mcp.method.name") != "tools/call":
        return None
    tool = {attr.OPERATION: attr.EXECUTE_TOOL, attr.TOOL_NAME: span.name.rpartition(" ")[2]}
    return (
        tool
        | dict(span.attributes)
        | {attr.TOOL_SERVER: span.attributes.get(attr.SERVER_ADDRESS) or "mcp"}
    )
