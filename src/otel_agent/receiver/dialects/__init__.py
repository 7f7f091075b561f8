"""One module for each sender's way to spell its spans.

Each has `translate(span)`, which returns the span's attributes in the current GenAI conventions,
or None if it does not know the span. `mcp` is the shortest example. `message_forms` and
`attribute_maps` hold what several of them share.
"""

from . import adk, coding_agents, mcp, older_genai, openinference, traceloop, vercel

# The first that knows a span translates it.
DIALECTS = (openinference, vercel, adk, mcp, coding_agents, traceloop, older_genai)
