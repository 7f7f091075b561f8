"""How each sender spells its spans."""

from . import adk, coding_agents, mcp, older_genai, openinference, vercel

# Each takes a span, and returns its attributes in the current GenAI conventions, or None if it does not know the span.
# The first that knows it wins.
DIALECTS = (openinference, vercel, adk, mcp, coding_agents, older_genai)
