"""A recorded request as a draft takes it: how it was made, and what to expect of it."""

import math
import re
from typing import Any

import msgspec
from msgspec import Struct

from otel_agent.analysis.findings import versions
from otel_agent.analysis.findings.about_loops import loops_in
from otel_agent.analysis.reports.violations import measure
from otel_agent.analysis.session.tree import ChatNode, Session
from otel_agent.analysis.words import excerpt, shortened
from otel_agent.protocols import lenient_json
from otel_agent.spans import Invocation
from otel_agent.store import comments, scores
from otel_agent.store.read import lookup

_HEADROOM = 1.5  # over what a chat used, since a model does not do the same each time
_MAX_QUOTED_CHARACTERS = 200
_MAX_COMMENT_CHARACTERS = 4000
_TO_DO = "TODO: replace this with what a good answer says"  # which fails until somebody does

_INVOCATION_DECODER = msgspec.json.Decoder(Invocation)
_REDACTION = re.compile(r"\[REDACTED:[^]]*]")  # "[REDACTED:openai]"


class DraftRequest(Struct):
    """A recorded request, and what a scenario should expect of it."""

    chat: ChatNode
    invocation: Invocation
    expectations: dict[str, Any]
    is_bad: bool
    remarks: list[str]  # the lines of what its user and its reviewer said of it
    outline: str  # of its prompt, if its agent has no name

    @property
    def agent(self) -> str | None:
        return self.chat.record.helper_name

    def has_the_agent_of(self, other: "DraftRequest") -> bool:
        return self.agent == other.agent and versions.are_of_one_agent(self.outline, other.outline)


def read(session: Session, chat: ChatNode, is_bad: bool | None) -> DraftRequest:
    """Work out how a request was made, and what to expect of it.

    If `is_bad` is None, its thumbs decide that, or else all its scores.
    """
    record = chat.record
    all_scores = own_scores(session, chat)
    ratings = [score for score in all_scores if score.name == "thumbs"] or all_scores
    if is_bad is None:
        is_bad = any(score.value == 0 for score in ratings)

    invocation = lenient_json.decode_as(_INVOCATION_DECODER, record.invocation_json or "null")
    invocation = invocation or Invocation(message="")
    remarks = []
    if is_bad:
        # A scenario judges what the function returns, which the model's text may not be.
        answer = None if invocation.returned_another_value else record.assistant_message
        expectations = _expect_another_answer(answer or "")
        remarks += _complaint(ratings)
    else:
        expectations = _expect_the_same_work(session, chat)
    expectations["no_findings"] = True
    comment = comments.read(session.store, [record.trace_id]).get(record.trace_id)
    if comment:
        remarks += f"comment: {shortened(comment, _MAX_COMMENT_CHARACTERS)}".splitlines()

    outline = "" if record.helper_name else versions.prompt_of(session, chat).outline
    return DraftRequest(chat, invocation, expectations, is_bad, remarks, outline)


def own_scores(session: Session, chat: ChatNode) -> list[scores.Score]:
    """Return the scores that were given to one request.

    The turns of a conversation may share a trace. A score that names none of them is about the
    turn that it followed.
    """
    *_, request = chat.ancestors()
    record = request.record
    own = []
    for score in scores.of_chats(session.store, [record.id]).get(record.id, []):
        followed = lookup.request_at(session.store, score.trace_id, score.ts)
        if score.chat_span_id or followed in (None, record.id):
            own.append(score)
    return own


def _complaint(ratings: list[scores.Score]) -> list[str]:
    for score in ratings:
        if score.comment:
            return [f"{score.name}: {excerpt(score.comment, _MAX_QUOTED_CHARACTERS)}"]
    return []


def _expect_the_same_work(session: Session, chat: ChatNode) -> dict[str, Any]:
    """Expect a good chat's tools, and about its number of tool calls and its cost.

    A chat with a loop sets no bounds, since they would allow the loop.
    """
    family = chat.family()
    expectations: dict[str, Any] = {}
    tool_names = []
    for member in family:
        tool_names += [tool.tool_name for tool in member.tools]
    if tool_names:
        expectations["tools_called"] = list(dict.fromkeys(tool_names))
    if any(loops_in(session, [member]) for member in family):
        return expectations

    measured = measure(session, family)
    tool_calls = measured["max_tool_calls"].value or 0
    expectations["max_tool_calls"] = math.ceil(tool_calls * _HEADROOM)
    cost = measured["max_cost_usd"]
    if cost.value and not cost.gap:
        expectations["max_cost_usd"] = float(f"{cost.value * _HEADROOM:.2g}")
    return expectations


def _expect_another_answer(bad_answer: str) -> dict[str, Any]:
    """Expect only that a bad answer is not repeated. What its chat did is no model to follow.

    A live answer is never redacted, so we quote the longest part that has no redaction in it.
    """
    longest_part = max(_REDACTION.split(bad_answer), key=len)
    quote = longest_part.strip()[:_MAX_QUOTED_CHARACTERS]
    if quote:
        return {"answer_not_contains": [quote]}
    return {"answer_contains": [_TO_DO]}
