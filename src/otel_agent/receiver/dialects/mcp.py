"""The spans of MCP's clients and servers."""

from otel_agent.base import attributes as attr
from otel_agent.receiver.dialects.attribute_maps import Attributes
from otel_agent.spans import SpanData


def translate(span: SpanData) -> Attributes | None:
    """Translate a call of a tool, whose span has a name such as "tools/call weather"."""
    if span.attributes.get("mcp.method.name") != "tools/call":
        return None
    attributes = {attr.OPERATION: attr.EXECUTE_TOOL, attr.TOOL_NAME: span.name.rpartition(" ")[2]}
    attributes.update(span.attributes)
    attributes[attr.TOOL_SERVER] = span.attributes.get(attr.SERVER_ADDRESS) or "mcp"
    return attributes
