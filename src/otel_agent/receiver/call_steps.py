"""Reading what happened between two received calls, by the same rules as at the wire."""

from typing import NamedTuple

from otel_agent.protocols.types import Request, Response, ToolRequest, ToolResult
from otel_agent.rules import nudges
from otel_agent.rules.sent import RequestView
from otel_agent.rules.text_steps import TextStepTracker, ToolRun, tool_runs


class AnsweredTool(NamedTuple):
    request: ToolRequest
    result: ToolResult | None


class TextStep(NamedTuple):
    """A program has answered a reply in text. It may have run no tool, as after a bad format."""

    runs: list[ToolRun]
    is_in_place: bool  # the later request also has the message that the reply answered


def tool_results(sent: RequestView) -> list[AnsweredTool]:
    """Return the tools that the model last asked for in the protocol's own way, with their results.

    There are none if a person has cut in after the results.
    """
    request = sent.request
    if not sent.results or len(sent.tail) == len(request.messages):
        return []
    if nudges.ends_in_a_users_words(sent) and not nudges.is_nudge_by_history(sent):
        return []
    reply = range(sent.reply_start, len(request.messages) - len(sent.tail))
    asked = [tool for index in reply for tool in request.message(index).tool_requests]
    by_id = {result.id: result for result in sent.results if result.id}
    if len(by_id) == len(sent.results) and any(tool.id in by_id for tool in asked):
        return [AnsweredTool(tool, by_id.get(tool.id or "")) for tool in asked]
    return [AnsweredTool(*pair) for pair in zip(asked, sent.results, strict=False)]


def text_step(earlier: Request, reply: Response, sent: RequestView) -> TextStep | None:
    """Return the step by which a request goes on from an earlier call, or None if it does not."""
    tracker = TextStepTracker()
    tracker.learn_style(RequestView(earlier))
    tracker.keep(RequestView(earlier), reply, at_ns=0)
    match = tracker.match(sent)
    if match is None:
        return None
    reading = tracker.read(match, sent, is_declared=False)
    if reading is None:
        return None
    return TextStep(tool_runs(match, reading), match.follow.is_in_place)
