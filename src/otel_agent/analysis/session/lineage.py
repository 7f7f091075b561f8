"""Which earlier call each call continues, and what was dropped on the way.

A history that begins with an earlier one continues it. Any other link needs evidence, because a wrong one
would make a new conversation, or a side call, look like lost context.
"""

import itertools
import re
from collections import Counter

from msgspec import Struct

from otel_agent.analysis.session.histories import Histories, HistoryNode, Said
from otel_agent.store.read.records import CallRecord

_MAX_CANDIDATES = 16
# A summary itself, and not a request for one
_SUMMARY = re.compile(
    r"^(?!\W*(please |can you |could you )?(write|give|make|create|generate|provide|suggest|summari[sz]e)\b)"
    r"(\W*(\w+ )?summary *[]:>\n]"
    r"|.*\bsummary of (the |our |this )?(\w+ )?(conversation|chat|session|work|steps|messages)"
    r"|.*\b(conversation|work|progress) so far\b|.*\b(previous|earlier) (conversation|messages)\b)",
    re.IGNORECASE | re.DOTALL,
)


class Drop(Struct, eq=False):
    """Messages that one call had, and the next one lacked."""

    before: CallRecord
    after: CallRecord
    dropped: list[HistoryNode]
    shrank: bool  # as opposed to a window that slides


class Lineage:
    def __init__(self, histories: Histories) -> None:
        self._histories, self._of = histories, histories.of
        self._answers: dict[CallRecord, Said] = {}
        self.previous: dict[CallRecord, CallRecord] = {}
        self.drops: list[Drop] = []
        tips: dict[HistoryNode, CallRecord] = {}
        continued: set[CallRecord] = set()
        doubtful = set()
        for call, context in self._of.items():
            earlier = next((tips[node] for node in context.tip.upwards() if node in tips), None)
            if earlier:
                self.previous[call] = earlier
            # A compaction that keeps the first question also begins like the first call.
            if earlier is None or earlier in continued:
                doubtful.add(call)
            if earlier and self._of[earlier].tip is not context.tip:
                continued.add(earlier)
            tips[context.tip] = call
        went_on_until = {call: call.start_us for call in self._of}
        for call in reversed(self._of):
            if call in self.previous and call not in doubtful:
                earlier = self.previous[call]
                went_on_until[earlier] = max(went_on_until[earlier], went_on_until[call])
        ends: dict[CallRecord, None] = {}  # the last calls of the conversations so far
        for call in self._of:
            if call in doubtful:
                recent = itertools.islice(reversed(ends), _MAX_CANDIDATES)
                self._link(
                    call,
                    [end for end in recent if end.end_us <= call.start_us >= went_on_until[end]],
                )
            ends.pop(self.previous.get(call, call), None)
            ends[call] = None

    def new_since_previous(self, call: CallRecord) -> list[HistoryNode]:
        tip = self._of[call].tip
        if (previous := self.previous.get(call)) is None:
            return tip.history()
        old = self._of[previous].tip
        added = list(itertools.takewhile(lambda node: node.length > old.length, tip.upwards()))[
            ::-1
        ]
        return (
            added
            if (added[0].parent if added else tip) is old
            else _missing(tip.history(), old.history())
        )

    def _link(self, call: CallRecord, candidates: list[CallRecord]) -> None:
        history = self._of[call].tip.history()
        candidates = [end for end in candidates if self._same_agent(end, call)]
        found = next((end for end in candidates if self._overlaps(end, call, history)), None)
        found = found or next(
            (end for end in candidates if self._is_summarized(end, call, history)), None
        )
        if found is None:
            return
        self.previous[call] = found
        old = self._of[found].tip.history()
        dropped = [node for node in _missing(old, history) if node.said.role != "system"]
        # Many programs end each request with a reminder that they never keep.
        if (
            dropped
            and dropped[-1] is old[-1]
            and old[-1].said.role == "user"
            and len(history) >= len(old)
        ):
            dropped.pop()
        added = _missing(history, old)
        from_the_end = zip(added[::-1], history[::-1], strict=False)
        new = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] is pair[1], from_the_end))
        stand_ins = added[: len(added) - new] if len(history) > len(old) else []
        edited = len(stand_ins) >= len(dropped) and 2 * _size(stand_ins) >= _size(dropped)
        if dropped and not edited:
            self.drops.append(
                Drop(
                    found,
                    call,
                    dropped,
                    len(history) < len(old) or _size(history) < 0.8 * _size(old),
                )
            )

    def _same_agent(self, earlier: CallRecord, call: CallRecord) -> bool:
        old, new = ("".join(said.text for said in self._of[one].system) for one in (earlier, call))
        same_tools = call.tools_id is not None and call.tools_id == earlier.tools_id
        return (
            old == new
            or same_tools
            or (bool(old and new) and (old[:200] in new or new[:200] in old))
        )

    def _overlaps(self, earlier: CallRecord, call: CallRecord, history: list[HistoryNode]) -> bool:
        """Whether the history has the end of the earlier one, and goes on from there."""
        old = [node.said for node in itertools.islice(self._of[earlier].tip.upwards(), 3)][::-1]
        said = [node.said for node in history]
        same_chat = earlier.chat_span_id == call.chat_span_id
        if (
            len(said) < self._of[earlier].tip.length and old[-1:] == said[-1:]
        ):  # asked again, with less
            return earlier.outcome == "error" or (same_chat and len(said) > 1) or old == said[-3:]
        if not any(one.role == "assistant" for one in said):
            return False
        answer = self._answer(earlier)
        for index in reversed(range(len(said))):
            follows = index > 0 and [said[index - 1]] == old[-1:]
            is_newer = (
                history[index].first_call.start_us > earlier.start_us
            )  # unlike an example in the prompt
            is_telling = follows or same_chat or answer.size > 40 or answer.requests
            if is_newer and is_telling and _echoes(said[index], answer):
                # The latest thing that the model said, or this is not the latest call.
                return ("tool", "assistant") not in itertools.pairwise(
                    one.role for one in said[index:]
                )
            if follows and index > 1 and said[index - 2 : index] == old[-2:]:
                return True
        return False

    def _is_summarized(
        self, earlier: CallRecord, call: CallRecord, history: list[HistoryNode]
    ) -> bool:
        old = self._of[earlier].tip
        if (call.request_model, call.tools_id) != (earlier.request_model, earlier.tools_id):
            return False
        if len(history) >= old.length or self._of[call].tip.first_call is not call:
            return False
        if any(
            _SUMMARY.search(node.said.text[:300])
            for node in history[:3]
            if node.first_call is call and node.said.role != "tool"
        ):
            return True
        # Within one chat: the work was left in the middle, or the history starts in the middle.
        in_the_middle = (
            bool(earlier.tool_requests) or sum(node.first_call is call for node in history) > 1
        )
        return earlier.chat_span_id == call.chat_span_id and old.length >= 4 and in_the_middle

    def _answer(self, call: CallRecord) -> Said:
        if call not in self._answers:
            self._answers[call] = self._histories.answer(call)
        return self._answers[call]


def _echoes(said: Said, answer: Said) -> bool:
    """Some protocols resend an answer as several items."""
    if said.role != "assistant" or not answer.size:
        return False
    return (
        bool(set(said.requests) & set(answer.requests))
        if answer.requests
        else said.text == answer.text
    )


def _missing(nodes: list[HistoryNode], others: list[HistoryNode]) -> list[HistoryNode]:
    """Of equal messages, the oldest counts as the missing one."""
    left, missing = Counter(node.said for node in others), []
    for node in reversed(nodes):
        left[node.said] -= 1
        if left[node.said] < 0:
            missing.append(node)
    return missing[::-1]


def _size(nodes: list[HistoryNode]) -> int:
    return sum(node.said.size for node in nodes)
