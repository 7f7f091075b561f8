"""Changing the store: spans become rows, sessions are imported, and old chats are pruned."""
