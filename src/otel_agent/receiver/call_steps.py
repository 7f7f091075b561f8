"""Reading what happened between two received calls, by the same rules as at the wire."""

from typing import NamedTuple

from otel_agent.protocols.types import Request, Response, ToolRequest, ToolResult
from otel_agent.rules import nudges, steps
from otel_agent.rules.sent import RequestView
from otel_agent.rules.text_steps import TextStepTracker, ToolRun, reply_to, tool_runs


class AnsweredTool(NamedTuple):
    request: ToolRequest
    result: ToolResult | None


class TextStep(NamedTuple):
    """A program has answered a reply in text. It may have run no tool, as after a bad format."""

    runs: list[ToolRun]
    earlier_steps: int = 0  # right before it, which it proves to be a program's too


class Likeness(NamedTuple):
    """The signs that a request goes on from an earlier call, the surest first."""

    has_exact_reply: bool  # it resends the reply word for word
    has_same_task: bool  # a sliding window may have dropped the first message
    has_same_system_prompt: bool  # some programs put the time into it
    has_reply: bool  # it resends the reply, or its action, perhaps with additions
    is_in_place: bool  # it has the message that the reply answered
    grown_from: int  # characters; a growing prompt holds every earlier one, and answers the last

    @property
    def is_beyond_doubt(self) -> bool:
        """Whether the texts alone tell the two calls from those of another conversation."""
        if self.has_exact_reply:
            return self.has_same_task or (self.has_same_system_prompt and self.is_in_place)
        return self.has_reply and self.has_same_task and self.has_same_system_prompt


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


class EarlierCall:
    """A call whose reply in text a later request may answer."""

    def __init__(self, request: Request, response: Response) -> None:
        self._sent = RequestView(request)
        self._response = response
        self._reply = reply_to(self._sent, response)

    def likeness(self, sent: RequestView) -> Likeness | None:
        """Compare a later request with this call. Return None if it does not go on from it."""
        follow = steps.follow_up(self._reply, sent.ending)
        if follow is None:
            return None
        system_prompt = self._sent.request.system_text(self._sent.tail)
        has_same_task = self._sent.first_message == sent.first_message
        echo = sent.ending.echo.strip()
        is_growing_prompt = not echo and not follow.is_rewritten
        return Likeness(
            has_exact_reply=is_growing_prompt or echo == self._reply.text.strip(),
            has_same_task=is_growing_prompt or has_same_task,
            has_same_system_prompt=system_prompt == sent.request.system_text(sent.tail),
            has_reply=self._is_resent_in(echo),
            is_in_place=follow.is_in_place,
            grown_from=len(self._reply.asked) if is_growing_prompt else 0,
        )

    def _is_resent_in(self, echo: str) -> bool:
        """Whether a message has this call's reply, or a part of it, or its action.

        An empty message passes, since a program may leave the reply out.
        """
        reply_text = self._reply.text.strip()
        if echo in reply_text or (reply_text and reply_text in echo):
            return True
        action = self._reply.action
        return action is not None and action.text in echo

    def step_to(self, sent: RequestView, proof: RequestView | None = None) -> TextStep | None:
        """Return the step from this call to a later request, or None if a person wrote that.

        `proof` is a still later request, whose history has shown that a program did.
        """
        tracker = TextStepTracker()
        tracker.learn_style(self._sent)
        tracker.keep(self._sent, self._response, at_ns=0)
        match = tracker.match(sent)
        if match is None:
            return None
        reading = tracker.read(match, sent, is_declared=False)
        if reading is None and proof:
            tracker.learn_style(proof)
            reading = tracker.read_in_hindsight(match)
        if reading is None:
            return None
        return TextStep(tool_runs(match, reading), reading.earlier_steps)
