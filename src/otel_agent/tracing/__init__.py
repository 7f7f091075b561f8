"""Chats, calls and tool calls as spans, and the context that ties them together."""
