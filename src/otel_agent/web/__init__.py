"""The core pages of /evals and their JSON, the MCP server, and what every server shares."""
