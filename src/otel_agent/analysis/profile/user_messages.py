"""Taking apart what is sent in the user's name: results of tools, growing prompts and documents."""

import bisect
import itertools
from typing import NamedTuple

from otel_agent.analysis.profile.prompts import ASSISTANT, TOOL_RESULT, USER, Source
from otel_agent.analysis.session.histories import HistoryMessage, HistoryNode
from otel_agent.analysis.session.tree import Session
from otel_agent.rules import frames
from otel_agent.rules.steps import common_prefix_length
from otel_agent.store.read.records import CallRecord

_MAX_CUE_CHARACTERS = 200  # at the end of a growing prompt, which the next one may replace
_MAX_RESULTS_OF_A_REPLY = 32
_MIN_COMMON_CHARACTERS = 4000  # at the start of several questions, to be worth caching
_ECHO_CHARACTERS = 40  # by which a reply is recognized in a prompt


class Piece(NamedTuple):
    """Holds a stretch of a message."""

    source: Source
    message: HistoryMessage


class Growth(NamedTuple):
    """Holds what a call has added to the last message of an earlier call."""

    earlier: CallRecord
    pieces: list[Piece]


class UserMessages:
    """Tells the source of each user message in a session, in the order of the calls."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._contexts = session.histories.of
        self._earlier_in_chat: dict[CallRecord, CallRecord] = {}
        for chat in session.chats:
            calls = [call for call in chat.calls if call.outcome != "error"]
            for earlier, call in itertools.pairwise(calls):
                self._earlier_in_chat[call] = earlier
        # A program may shorten an old result later. It still follows the same reply.
        self._source_after: dict[HistoryMessage, Source] = {}
        self._common_starts: dict[HistoryNode, HistoryMessage | None] = {}  # by their parent

    def source_of(self, node: HistoryNode, call: CallRecord) -> Source:
        """Return the source of a user message that this call is the first to send."""
        assert node.parent
        before = node.parent.message
        if before in self._source_after:
            return self._source_after[before]
        source = self._find_source(node, call)
        if source.kind == TOOL_RESULT and before.role == "assistant":
            self._source_after[before] = source
        return source

    def growth(self, call: CallRecord, latest: CallRecord | None) -> Growth | None:
        """Return what a call has added, if its agent keeps the whole history in one message.

        `latest` is the last call before it that had the same system prompt and tools.
        """
        for earlier in dict.fromkeys([self._earlier_in_chat.get(call), latest]):
            if earlier is None or earlier not in self._contexts:
                continue
            added = _added_text(self._contexts[earlier].tip, self._contexts[call].tip)
            if not added:
                continue
            pieces = self._split(added, earlier, call)
            if pieces:
                return Growth(earlier, pieces)
        return None

    def pieces_of(self, node: HistoryNode) -> list[Piece]:
        """Split a question from a long start that its alternatives have too, such as a document.

        There are no pieces if it has no such start.
        """
        assert node.parent
        if node.parent not in self._common_starts:
            self._common_starts[node.parent] = _common_start(list(node.parent.children.values()))
        start = self._common_starts[node.parent]
        if start is None:
            return []
        rest = HistoryMessage("user", node.message.text[len(start.text) :])
        return [Piece(Source(USER), start), Piece(Source(USER), rest)]

    def _find_source(self, node: HistoryNode, call: CallRecord) -> Source:
        since_the_reply = _user_messages_up_to(node)
        reply = since_the_reply[-1].parent
        if reply is None or reply.message.role != "assistant" or reply.message.tool_requests:
            return Source(USER)
        tools = self._tools_before(call)
        index = len(since_the_reply) - 1
        if index < len(tools) and self._is_after_the_last_reply(node, call):
            return Source(TOOL_RESULT, tools[index])
        if frames.is_unmistakable(node.message.text):
            return Source(TOOL_RESULT)
        return Source(USER)

    def _is_after_the_last_reply(self, node: HistoryNode, call: CallRecord) -> bool:
        return node in _user_messages_up_to(self._contexts[call].tip)

    def _tools_before(self, call: CallRecord) -> list[str]:
        """Return the tools that ran between a call and the one before it in its chat."""
        earlier = self._earlier_in_chat.get(call)
        if earlier is None:
            return []
        tools = self._session.chat_of[call].tools
        start = bisect.bisect_left(tools, earlier.start_us, key=lambda tool: tool.start_us)
        end = bisect.bisect_right(tools, call.start_us, key=lambda tool: tool.start_us)
        return [tool.tool_name for tool in tools[start:end]]

    def _split(self, added: str, earlier: CallRecord, call: CallRecord) -> list[Piece]:
        """Split what was added into the model's reply and the rest.

        There are no pieces if nothing shows that the call goes on from the earlier one.
        """
        pieces = []
        reply = self._session.histories.answer(earlier).text.strip()
        echo_end = _end_of_echo(added, reply)
        if echo_end:
            pieces.append(Piece(Source(ASSISTANT), HistoryMessage("assistant", added[:echo_end])))

        rest = HistoryMessage("user", added[echo_end:])
        tools = self._tools_before(call)
        if tools and self._earlier_in_chat[call] is earlier:
            pieces.append(Piece(Source(TOOL_RESULT, tools[0]), rest))
        elif pieces:
            pieces.append(Piece(Source(USER), rest))
        return pieces


def _user_messages_up_to(node: HistoryNode) -> list[HistoryNode]:
    """Return the unbroken run of user messages that ends with this one, the latest first."""
    run = itertools.takewhile(lambda one: one.message.role == "user", node.upwards())
    return list(itertools.islice(run, _MAX_RESULTS_OF_A_REPLY))


def _common_start(nodes: list[HistoryNode]) -> HistoryMessage | None:
    """Return the long start of some questions, if each was asked once and they all have one."""
    if len(nodes) < 2:
        return None
    for node in nodes:
        if node.message.role != "user" or node.message.attachments or node.children:
            return None
    texts = [node.message.text for node in nodes]
    length = common_prefix_length(min(texts), max(texts))
    if length < _MIN_COMMON_CHARACTERS:
        return None
    return HistoryMessage("user", texts[0][:length])


def _added_text(old: HistoryNode, new: HistoryNode) -> str:
    """Return what the last message of a history has gained, or "" if it is another message."""
    if old.parent is not new.parent or new.message.role != "user":
        return ""
    old_text = old.message.text
    new_text = new.message.text
    if len(new_text) <= len(old_text):
        return ""
    start = common_prefix_length(old_text, new_text)
    # A template may go on after the place where the steps are put.
    end = common_prefix_length(old_text[start:][::-1], new_text[start:][::-1])
    replaced = len(old_text) - start - end
    if replaced > min(_MAX_CUE_CHARACTERS, len(old_text) // 2):
        return ""
    return new_text[start : len(new_text) - end]


def _end_of_echo(added: str, reply: str) -> int:
    """Return where a reply ends in some text, or 0 if it is not there."""
    if not reply:
        return 0
    start = added.find(reply[:_ECHO_CHARACTERS])
    if start >= 0:
        return start + common_prefix_length(added[start:], reply)
    ending = reply[-_ECHO_CHARACTERS:]  # the program may have kept only the action
    start = added.find(ending)
    if start >= 0:
        return start + len(ending)
    return 0
