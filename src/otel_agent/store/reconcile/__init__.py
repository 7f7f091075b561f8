"""Spans from other libraries and processes: translating their attributes, finding their chats, dropping repeats."""
