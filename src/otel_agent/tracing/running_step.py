"""A node of a graph or a retrieval, as the code that runs inside it sees it."""

from typing import Any, Literal


class RunningStep:
    """One execution of a step that is neither a model call nor a tool call."""

    def __init__(self, kind: Literal["node", "retrieval"], name: str) -> None:
        self.kind = kind
        self.name = name
        # The documents that a search inside a retrieval has found, each with its score. A
        # retriever often returns them without.
        self.scored: list[tuple[Any, Any]] = []
