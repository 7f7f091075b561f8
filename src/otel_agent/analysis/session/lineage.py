"""Which earlier call each call continues, and what was dropped on the way.

A history that begins with an earlier one continues it. Any other link needs evidence, because a
wrong one would make a new conversation, or a side call, look like lost context.
"""

import itertools
import re
from collections import Counter

from msgspec import Struct

from otel_agent.analysis.session.histories import Histories, HistoryMessage, HistoryNode
from otel_agent.store.read.records import CallRecord

_MAX_CANDIDATES = 16
_SHRUNK_TO = 0.8  # a history under this share of its old size has shrunk
_SYSTEM_PROMPT_START = 200  # the characters by which a system prompt is recognized
_DISTINCTIVE_ANSWER = 40  # a shorter answer may recur by chance
_QUOTED_CHARACTERS = 80  # of an answer, by which it is recognized in a later message
_MAX_SUMMARY_WRITERS = 3  # the calls before a drop that may have written its summary
# Matches a summary, such as "Summary of the conversation: ...", but not "Write a summary of ...".
_SUMMARY = re.compile(
    r"^(?!\W*(please |can you |could you )?"
    r"(write|give|make|create|generate|provide|suggest|summari[sz]e)\b)"
    r"(\W*(\w+ )?summary *[]:>\n]"
    r"|.*\bsummary of (the |our |this )?(\w+ )?(conversation|chat|session|work|steps|messages)"
    r"|.*\b(produced|wrote|here is) (a|the) summary\b"
    r"|.*\b(conversation|work|progress) so far\b"
    r"|.*\b(previous|earlier) (conversation|messages)\b)",
    re.IGNORECASE | re.DOTALL,
)


class Drop(Struct, eq=False):
    """Holds the messages that one call had, and the next one lacked."""

    before: CallRecord
    after: CallRecord
    dropped: list[HistoryNode]
    shrank: bool  # as opposed to a window that slides
    is_summarized: bool  # a summary has taken their place


class Lineage:
    """Links each call to the one that it continues, and collects the drops between them."""

    def __init__(self, histories: Histories) -> None:
        self._histories = histories
        self._contexts = histories.of
        self._calls = list(histories.of)
        self._numbers = {call: number for number, call in enumerate(self._calls)}
        self._answers: dict[CallRecord, HistoryMessage] = {}
        self.previous: dict[CallRecord, CallRecord] = {}
        self.drops: list[Drop] = []
        doubtful = self._link_by_prefix()
        self._link_by_evidence(doubtful)

    def new_since_previous(self, call: CallRecord) -> list[HistoryNode]:
        """Return the messages of a call that the call before it did not send."""
        tip = self._contexts[call].tip
        previous = self.previous.get(call)
        if previous is None:
            return tip.history()
        old_tip = self._contexts[previous].tip
        added = []
        node = tip
        while node.parent and node.length > old_tip.length:
            added.append(node)
            node = node.parent
        if node is old_tip:
            return added[::-1]
        return _missing(tip.history(), old_tip.history())

    def new_system_messages(self, call: CallRecord) -> list[HistoryMessage]:
        """Return the parts of a call's system prompt that the call before it did not send."""
        system = self._contexts[call].system
        if call not in self.previous:
            return list(system)
        known = self._contexts[self.previous[call]].system
        return [message for message in system if message not in known]

    def _link_by_prefix(self) -> set[CallRecord]:
        """Link each call to one whose history it begins with. Return the calls left in doubt."""
        call_at: dict[HistoryNode, CallRecord] = {}
        continued: set[CallRecord] = set()
        doubtful = set()
        for call, context in self._contexts.items():
            earlier = _nearest_call(context.tip, call_at)
            if earlier:
                self.previous[call] = earlier
            # A compaction that keeps the first question also begins like the first call.
            if earlier is None or earlier in continued:
                doubtful.add(call)
            if earlier and self._contexts[earlier].tip is not context.tip:
                continued.add(earlier)
            call_at[context.tip] = call
        return doubtful

    def _link_by_evidence(self, doubtful: set[CallRecord]) -> None:
        """Try to link each doubtful call to a conversation that had stopped before it began."""
        last_start_us = self._last_starts(doubtful)
        ends: dict[CallRecord, None] = {}  # the last calls of the conversations so far
        for call in self._contexts:
            if call in doubtful:
                recent = itertools.islice(reversed(ends), _MAX_CANDIDATES)
                stopped = [
                    end for end in recent if max(end.end_us, last_start_us[end]) <= call.start_us
                ]
                self._link(call, stopped)
            ends.pop(self.previous.get(call, call), None)
            ends[call] = None

    def _last_starts(self, doubtful: set[CallRecord]) -> dict[CallRecord, int]:
        """Return, for each call, the start of the last call that surely goes on from it."""
        last_start_us = {call: call.start_us for call in self._contexts}
        for call in reversed(self._contexts):
            if call in self.previous and call not in doubtful:
                earlier = self.previous[call]
                last_start_us[earlier] = max(last_start_us[earlier], last_start_us[call])
        return last_start_us

    def _link(self, call: CallRecord, candidates: list[CallRecord]) -> None:
        """Link a call to the candidate that it continues, if any, and note what was dropped."""
        history = self._contexts[call].tip.history()
        earlier = self._find_continued(call, history, candidates)
        if earlier is None:
            return
        self.previous[call] = earlier
        old = self._contexts[earlier].tip.history()
        dropped = _dropped(old, history)
        if dropped and not _were_edited(dropped, old, history):
            shrank = len(history) < len(old) or _size(history) < _SHRUNK_TO * _size(old)
            is_summarized = shrank and self._has_a_summary(earlier, call, history)
            self.drops.append(Drop(earlier, call, dropped, shrank, is_summarized))

    def _has_a_summary(
        self, earlier: CallRecord, call: CallRecord, history: list[HistoryNode]
    ) -> bool:
        """Whether a new message says that it is a summary, or holds what a model just wrote."""
        old = {node.message for node in self._contexts[earlier].tip.upwards()}
        new = [node.message for node in history if node.message not in old]
        new += [
            one for one in self._contexts[call].system if one not in self._contexts[earlier].system
        ]
        texts = [message.text for message in new if message.role != "tool"]
        if any(_reads_as_a_summary(text) for text in texts):
            return True
        # A reply that is merely sent back is no summary, but one that is passed on as input is.
        inputs = [message.text for message in new if message.role in ("system", "user")]
        for writer in self._calls_between(earlier, call):
            answer = self._answer(writer).text.strip()
            middle = answer[len(answer) // 2 :][:_QUOTED_CHARACTERS]
            if len(middle) == _QUOTED_CHARACTERS and any(middle in text for text in inputs):
                return True
        return False

    def _calls_between(self, earlier: CallRecord, call: CallRecord) -> list[CallRecord]:
        """Return the last few calls from an earlier one up to a later, which is left out."""
        start = self._numbers[earlier]
        end = self._numbers[call]
        return self._calls[max(start, end - _MAX_SUMMARY_WRITERS) : end]

    def _find_continued(
        self, call: CallRecord, history: list[HistoryNode], candidates: list[CallRecord]
    ) -> CallRecord | None:
        candidates = [earlier for earlier in candidates if self._is_same_agent(earlier, call)]
        for earlier in candidates:
            if self._overlaps(earlier, call, history):
                return earlier
        for earlier in candidates:
            if self._is_summarized(earlier, call, history):
                return earlier
        return None

    def _is_same_agent(self, earlier: CallRecord, call: CallRecord) -> bool:
        """Whether two calls have the same tools, or much the same system prompt."""
        if call.tools_id is not None and call.tools_id == earlier.tools_id:
            return True
        old = "".join(message.text for message in self._contexts[earlier].system)
        new = "".join(message.text for message in self._contexts[call].system)
        if not old or not new:
            return old == new
        return old[:_SYSTEM_PROMPT_START] in new or new[:_SYSTEM_PROMPT_START] in old

    def _overlaps(self, earlier: CallRecord, call: CallRecord, history: list[HistoryNode]) -> bool:
        """Whether the history has the end of the earlier one, and goes on from there."""
        old_tip = self._contexts[earlier].tip
        old_end = [node.message for node in itertools.islice(old_tip.upwards(), 3)][::-1]
        messages = [node.message for node in history]
        same_chat = earlier.chat_span_id == call.chat_span_id

        asks_again_with_less = len(messages) < old_tip.length and old_end[-1:] == messages[-1:]
        if asks_again_with_less:
            if earlier.outcome == "error":
                return True
            return (same_chat and len(messages) > 1) or old_end == messages[-3:]
        if not any(message.role == "assistant" for message in messages):
            return False

        answer = self._answer(earlier)
        is_distinctive = answer.size > _DISTINCTIVE_ANSWER or bool(answer.tool_requests)
        for index in reversed(range(len(messages))):
            follows_old_end = index > 0 and [messages[index - 1]] == old_end[-1:]
            # An example in the prompt was there before the earlier call.
            is_newer = history[index].first_call.start_us > earlier.start_us
            is_evidence = follows_old_end or same_chat or is_distinctive
            if is_newer and is_evidence and _echoes(messages[index], answer):
                # If the model has answered again since, the earlier call is not the latest.
                roles = [message.role for message in messages[index:]]
                return ("tool", "assistant") not in itertools.pairwise(roles)
            if follows_old_end and index > 1 and messages[index - 2 : index] == old_end[-2:]:
                return True
        return False

    def _is_summarized(
        self, earlier: CallRecord, call: CallRecord, history: list[HistoryNode]
    ) -> bool:
        """Whether the history is a shorter one that has replaced that of the earlier call."""
        old_length = self._contexts[earlier].tip.length
        if call.request_model != earlier.request_model or call.tools_id != earlier.tools_id:
            return False
        if len(history) >= old_length or self._contexts[call].tip.first_call is not call:
            return False
        for node in history[:3]:
            is_new_text = node.first_call is call and node.message.role != "tool"
            if is_new_text and _reads_as_a_summary(node.message.text):
                return True
        if earlier.chat_span_id != call.chat_span_id or old_length < 4:
            return False
        # Within one chat: the work was left in the middle, or the history starts in the middle.
        new_messages = [node for node in history if node.first_call is call]
        return bool(earlier.tool_requests) or len(new_messages) > 1

    def _answer(self, call: CallRecord) -> HistoryMessage:
        if call not in self._answers:
            self._answers[call] = self._histories.answer(call)
        return self._answers[call]


def _reads_as_a_summary(text: str) -> bool:
    return _SUMMARY.search(text[:300]) is not None


def _nearest_call(tip: HistoryNode, call_at: dict[HistoryNode, CallRecord]) -> CallRecord | None:
    """Return the call that sent the longest beginning of this history."""
    for node in tip.upwards():
        if node in call_at:
            return call_at[node]
    return None


def _dropped(old: list[HistoryNode], new: list[HistoryNode]) -> list[HistoryNode]:
    """Return the messages that the old history had and the new one has lost."""
    dropped = [node for node in _missing(old, new) if node.message.role != "system"]
    if not dropped or dropped[-1] is not old[-1]:
        return dropped
    # Many programs end each prompt with a reminder that they never keep.
    if old[-1].message.role == "user" and len(new) >= len(old):
        dropped.pop()
    return dropped


def _were_edited(
    dropped: list[HistoryNode], old: list[HistoryNode], new: list[HistoryNode]
) -> bool:
    """Whether as many messages, of at least half the size, have replaced the dropped ones."""
    if len(new) <= len(old):
        return False
    replacements = _missing(new, old)
    for node in reversed(new):  # what was appended replaces nothing
        if not replacements or replacements[-1] is not node:
            break
        replacements.pop()
    return len(replacements) >= len(dropped) and 2 * _size(replacements) >= _size(dropped)


def _echoes(message: HistoryMessage, answer: HistoryMessage) -> bool:
    """Whether a message resends an answer. Some protocols resend one as several items."""
    if message.role != "assistant" or not answer.size:
        return False
    if answer.tool_requests:
        return not set(message.tool_requests).isdisjoint(answer.tool_requests)
    return message.text == answer.text


def _missing(nodes: list[HistoryNode], others: list[HistoryNode]) -> list[HistoryNode]:
    """Return the nodes whose messages `others` lacks. Of equal ones, the oldest are missing."""
    unmatched = Counter(node.message for node in others)
    missing = []
    for node in reversed(nodes):
        unmatched[node.message] -= 1
        if unmatched[node.message] < 0:
            missing.append(node)
    return missing[::-1]


def _size(nodes: list[HistoryNode]) -> int:
    return sum(node.message.size for node in nodes)
