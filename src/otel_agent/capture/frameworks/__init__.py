"""Hook into agent frameworks, to learn what the HTTP traffic cannot show.

That is where a run starts and ends, how long a tool took, whether it failed, and which model calls
it made. Without a hook, as in a version that lacks its target, chats and tool calls are still
inferred from the traffic. Only the Claude Agent SDK has no traffic that we could see.
"""

from . import (
    anthropic_runner,
    claude_agent_sdk,
    dspy,
    langchain,
    langgraph,
    llama_index,
    mcp,
    mini_swe_agent,
    openai_agents,
    pydantic_ai,
    smolagents,
)

FRAMEWORKS = (
    langchain,
    langgraph,
    llama_index,
    pydantic_ai,
    openai_agents,
    anthropic_runner,
    mcp,
    smolagents,
    mini_swe_agent,
    dspy,
    claude_agent_sdk,
)
