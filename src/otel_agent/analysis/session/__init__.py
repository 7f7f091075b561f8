"""One session in memory: its tree of chats, the history of each call, and its figures."""
