"""A prompt as a sequence of parts, each with its source and its size in tokens.

The prompts of a conversation begin alike. So they are chains that share their links, and a prompt
takes time and memory only for what it adds.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from msgspec import Struct

from otel_agent.analysis.session.histories import HistoryMessage
from otel_agent.store.read.records import CallRecord

FRAMING_TOKENS = 4  # that a provider puts around each message

SYSTEM = "system"
USER = "user"
TOOL_DEFINITIONS = "tool_definitions"
ASSISTANT = "assistant"
TOOL_RESULT = "tool_result"
ATTACHMENT = "attachment"
OUTPUT = "output"
REASONING = "reasoning"
FEE = "fee"
UNSEEN = "unseen"


class Source(NamedTuple):
    """Names something that money is spent on, such as the results of one tool."""

    kind: str
    name: str | None = None


class Origin(NamedTuple):
    """Says which message a part belongs to, and where that was first sent."""

    message: HistoryMessage
    call: CallRecord
    position: int  # among the messages of that call, from 1; 0 for a tool's definition


class Part(Struct, eq=False):
    """Holds the text of a message, one of its attachments, or the definition of a tool."""

    source: Source
    tokens: int = 0
    origin: Origin | None = None  # None for a part that no call really sent


class Link:
    """Holds the last part of a chain. A link without a part is the empty chain.

    Equal chains are the same object, if they were made from the same empty one.
    """

    __slots__ = ("_children", "_jump", "depth", "end", "parent", "part", "results")

    def __init__(self, parent: "Link | None" = None, part: Part | None = None) -> None:
        self.parent: Link = parent or self
        self.part = part or Part(Source(UNSEEN))
        self._children: dict[Part, Link] = {}
        self._jump: Link = self
        self.depth = 0  # the number of parts in the chain
        self.end = 0  # their tokens
        self.results = 0  # how many of them are results of tools
        if parent:
            self.depth = parent.depth + 1
            self.end = parent.end + self.part.tokens
            self.results = parent.results + (self.part.source.kind == TOOL_RESULT)
            self._jump = parent._jump_of_a_child()

    def then(self, part: Part) -> "Link":
        """Return the chain that has one more part."""
        child = self._children.get(part)
        if child is None:
            child = Link(self, part)
            self._children[part] = child
        return child

    def then_all(self, parts: Iterable[Part]) -> "Link":
        link = self
        for part in parts:
            link = link.then(part)
        return link

    def upwards(self) -> Iterator["Link"]:
        """Yield the links of the chain, the last first."""
        link = self
        while link.depth:
            yield link
            link = link.parent

    def parts(self) -> list[Part]:
        return [link.part for link in self.upwards()][::-1]

    def first(self, holds: Callable[["Link"], bool]) -> "Link":
        """Return the shortest start of the chain for which a condition holds.

        Once the condition holds, it must hold for every longer start too.
        """
        link = self
        while link.depth and holds(link.parent):
            if holds(link._jump):
                link = link._jump
            else:
                link = link.parent
        return link

    def shared_with(self, other: "Link") -> "Link":
        """Return the longest start that two chains have in common."""
        depth = min(self.depth, other.depth)
        one = self._start_of_depth(depth)
        other = other._start_of_depth(depth)
        while one is not other:
            if one._jump is other._jump:
                one, other = one.parent, other.parent
            else:
                one, other = one._jump, other._jump
        return one

    def starts_with(self, other: "Link") -> bool:
        return self._start_of_depth(other.depth) is other

    def _start_of_depth(self, depth: int) -> "Link":
        link = self
        while link.depth > depth:
            if link._jump.depth >= depth:
                link = link._jump
            else:
                link = link.parent
        return link

    def _jump_of_a_child(self) -> "Link":
        """Choose a shortcut, such that any link is reached in logarithmic time.

        These are the jump pointers of Myers's applicative random-access stack.
        """
        jump = self._jump
        if self.depth - jump.depth == jump.depth - jump._jump.depth:
            return jump._jump
        return self


class Hidden(NamedTuple):
    """Counts the tokens of a prompt that are in none of its recorded texts."""

    unseen: int = 0
    reasoning: int = 0  # of earlier replies, which the provider has put back

    @property
    def tokens(self) -> int:
        return self.unseen + self.reasoning

    def plus(self, other: "Hidden") -> "Hidden":
        return Hidden(self.unseen + other.unseen, self.reasoning + other.reasoning)


class Prompt(Struct, frozen=True):
    """Holds all the input of a call, in the order in which a cache would serve it."""

    carried: Hidden  # what was hidden in earlier calls too
    head: Link  # the definitions of the tools, and then the system prompt
    history: Link
    added: Hidden = Hidden()  # what is hidden for the first time
    scale: float = 1.0  # makes the sizes add up to the usage, where they are slightly off

    @property
    def size(self) -> int:
        """The tokens of all its parts, before they are scaled."""
        return self.carried.tokens + self.head.end + self.history.end + self.added.tokens

    @property
    def tokens(self) -> int:
        return round(self.size * self.scale)

    @property
    def head_tokens(self) -> int:
        """The tokens that come before the history."""
        return round((self.carried.tokens + self.head.end) * self.scale)

    @property
    def hidden(self) -> Hidden:
        return self.carried.plus(self.added)

    def starts_with(self, earlier: "Prompt") -> bool:
        return self.head is earlier.head and self.history.starts_with(earlier.history)

    def shared_tokens(self, earlier: "Prompt") -> int:
        """Count the tokens at its start that an earlier prompt had too."""
        if self.head is not earlier.head:
            return round(self.head.shared_with(earlier.head).end * self.scale)
        hidden = min(self.carried.tokens, earlier.hidden.tokens)
        history = self.history.shared_with(earlier.history)
        return round((hidden + self.head.end + history.end) * self.scale)


def tools_in(head: Link) -> Link:
    """Return the start of a prompt's head that defines the tools."""
    link = head
    while link.depth and link.part.source.kind != TOOL_DEFINITIONS:
        link = link.parent
    return link


class Rewriter:
    """Makes a changed copy of chains. Each link is changed once, however many chains have it."""

    def __init__(self, change: Callable[[Part], Part | None]) -> None:
        """`change` returns the part that takes another's place, or None to leave it out."""
        self._change = change
        self._parts: dict[Part, Part | None] = {}
        self._links: dict[Link, Link] = {}

    def start(self, old: Link, new: Link) -> None:
        """Let a new chain take the place of an old one, in every chain that starts with it."""
        self._links[old] = new

    def __call__(self, chain: Link) -> Link:
        waiting = []
        while chain.depth and chain not in self._links:
            waiting.append(chain)
            chain = chain.parent
        changed = self._links.get(chain, chain)
        for link in reversed(waiting):
            if link.part not in self._parts:
                self._parts[link.part] = self._change(link.part)
            part = self._parts[link.part]
            if part:
                changed = changed.then(part)
            self._links[link] = changed
        return changed
