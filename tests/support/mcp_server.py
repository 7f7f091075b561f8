"""A real MCP server, over stdio."""

from mcp.server.mcpserver import MCPServer

server = MCPServer("arithmetic")


@server.tool()
def divide(a: int, b: int) -> float:
    return a / b


server.run()
