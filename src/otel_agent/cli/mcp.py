"""The `mcp` command, which serves the store to a coding agent."""

import importlib.util

import click

from otel_agent.base.installation import how_to_install
from otel_agent.cli.common import BadInput, db_option, store_path


@click.command()
@db_option
def mcp(db: str | None) -> None:
    """Let a coding agent read the store, as an MCP server over stdio."""
    path = store_path(db)
    if not (importlib.util.find_spec("mcp") and importlib.util.find_spec("mcp.server.mcpserver")):
        raise BadInput(f"This needs version 2 of the mcp package. {how_to_install('mcp')}")
    from otel_agent.web.mcp_server import build  # it needs that optional package

    build(path).run()
