"""Implicit chats: those that nobody declared, pieced together from the traffic.

A chat waits after a response that asks for tools, or after a failure that may be retried. The call
that carries the results, or repeats the failed one, continues it. Any other call starts a new chat.

A reply in text may be an action or an answer. Its chat waits if it is surely an action. Otherwise
the chat ends, and is opened again if the next call shows that a program acted on the reply.

A call only ever joins a chat of the same owner.

- `retries` tells a retry from another call with the same text.
- `waiting_chats` and `ended_chats` are the two indexes in which a call looks for its chat.
- `chats` moves each chat between those, and ends it.
- `tool_callers` finds the chat in whose undecorated tool another one starts.
"""
