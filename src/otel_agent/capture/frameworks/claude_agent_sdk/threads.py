"""Recording the calls and tool calls of one agent, from the messages that Claude Code streams."""

import json
import time

from msgspec import Struct

from otel_agent.base.guard import Refusal
from otel_agent.capture.frameworks.claude_agent_sdk.unstreamed import PROTOCOL, Unstreamed
from otel_agent.protocols import lenient_json
from otel_agent.protocols.lenient_json import Object, count, joined_text, name, obj, objects
from otel_agent.protocols.reader import read_response
from otel_agent.protocols.types import Request, Response
from otel_agent.rules.claude_code import MAX_CHARACTERS_PER_TOKEN, NO_MODEL, STATUS_IN_AN_ERROR
from otel_agent.spans import CallContent
from otel_agent.tracing import inferred_tools, notices
from otel_agent.tracing.call import Call
from otel_agent.tracing.call_budgets import CallBudgets
from otel_agent.tracing.endings import Ending
from otel_agent.tracing.state import Recorder
from otel_agent.tracing.wrappers import Operation


class _Reply(Struct):
    """Holds a reply whose blocks are still coming, each in a message of its own."""

    call: Call
    document: Object  # in the form of Anthropic's API
    has_events: bool  # which tell when it ends, and the count of its output
    latest_ns: int
    later_messages: list[Object] = []  # since a tool may end before the reply does


class Thread:
    """Records one agent's work on one task, in the chat of `run` or else in the current one."""

    def __init__(
        self,
        recorder: Recorder,
        run: Operation,
        unstreamed: Unstreamed,
        history: list[Object],
        system_prompt: str | None = None,
    ) -> None:
        self.ambient = run.open()
        self.tool_call_ids: set[str | None] = set()
        self._recorder = recorder
        self._run = run
        self._chat = self.ambient.scope.chat
        self._unstreamed = unstreamed
        self._history = history
        self._system_prompt = system_prompt
        self._model: str | None = None
        self._reply: _Reply | None = None
        self._ended_reply_id: object = None
        self._waiting_since_ns = time.time_ns()

    def take(self, message: Object) -> None:
        """Record a message. Raise if a limit forbids the call that is to follow."""
        with self.ambient.entered():
            if message["type"] == "stream_event":
                self._take_event(obj(message.get("event")))
            elif message["type"] == "assistant":
                self._take_blocks(
                    obj(message.get("message")), has_failed=bool(message.get("error"))
                )
            elif message["type"] == "user":
                self._take_input(obj(message.get("message")))
            else:
                self._add_failure(name(message.get("error")), count(message.get("error_status")))

    def add_input(self, message: Object) -> None:
        """Add a message to those that the next call sends, and record the results in it."""
        if self._reply:
            self._reply.later_messages.append(message)
            return
        self._history.append(message)
        self._waiting_since_ns = time.time_ns()
        if self._chat:
            answered = self._chat.tools.answer(PROTOCOL.read_message(message).tool_results)
            inferred_tools.record_answered(self._chat, answered, self._waiting_since_ns)

    def check_limits(self) -> None:
        """Raise if a limit would refuse the next call."""
        chat = self._chat
        with self.ambient.entered():
            if chat and CallBudgets.are_needed(self._recorder, chat):
                CallBudgets(self._recorder, chat, self._request(), self._provider()).check()
        notices.note_call_allowed(self._recorder)

    def end_reply(self) -> None:
        """End the open call, if there is one. With events, that means that it was cut off."""
        if self._reply:
            with self.ambient.entered():
                self._finish(self._reply, is_whole=not self._reply.has_events)

    def end(self, answer: str | None = None, error: BaseException | None = None) -> None:
        self.end_reply()
        self._run.finish(answer, error)

    def _take_event(self, event: Object) -> None:
        reply = self._reply
        if event.get("type") == "message_start":
            self._begin(obj(event.get("message")), has_events=True)
        elif reply and event.get("type") == "message_delta":
            counts = {key: n for key, n in obj(event.get("usage")).items() if n is not None}
            reply.document["usage"] = obj(reply.document.get("usage")) | counts
            reply.document["stop_reason"] = lenient_json.at(event, "delta", "stop_reason")
        elif reply and event.get("type") == "message_stop":
            reply.latest_ns = time.time_ns()
            # Once the results are back, the next call is on its way before we could stop it.
            if self._finish(reply, is_whole=True).tool_requests:
                self.check_limits()

    def _take_blocks(self, message: Object, *, has_failed: bool) -> None:
        blocks = objects(message.get("content"))
        self.tool_call_ids.update(name(block.get("id")) for block in blocks)
        if message.get("model") == NO_MODEL:
            if has_failed:
                error = joined_text(blocks, "\n")
                status = STATUS_IN_AN_ERROR.search(error)
                self._add_failure(error, int(status[1]) if status else None)
        elif self._reply is None and message.get("id") == self._ended_reply_id:
            self._add_late_blocks(message)
        else:
            reply = self._reply
            if reply is None or reply.document.get("id") != message.get("id"):
                reply = self._begin(message, has_events=False)
            reply.document["content"] += blocks
            reply.latest_ns = time.time_ns()

    def _add_late_blocks(self, message: Object) -> None:
        """Add the rest of a reply that seemed to have ended, as its first tool had returned."""
        self._history.append({"role": "assistant", "content": message.get("content")})
        if self._chat:
            requests = read_response(PROTOCOL, _encoded(message)).tool_requests
            self._chat.tools.add(requests, time.time_ns())

    def _take_input(self, message: Object) -> None:
        if self._reply and not self._reply.has_events:
            self._finish(self._reply, is_whole=True)
        self.add_input(message)
        if self._reply:
            return
        try:
            self.check_limits()
        except Refusal:
            self._unstreamed.is_expected = True  # the next call may be on its way
            raise

    def _begin(self, message: Object, *, has_events: bool) -> _Reply:
        self.end_reply()
        self._model = name(message.get("model"))
        document: Object = message | {"content": []}
        self._reply = _Reply(self._start_call(), document, has_events, time.time_ns())
        return self._reply

    def _start_call(self) -> Call:
        start_ns = self._waiting_since_ns
        call = Call(self._recorder, self._request(), self._provider(), start_ns=start_ns)
        call.start_in_the_past()
        return call

    def _finish(self, reply: _Reply, *, is_whole: bool) -> Response:
        self._reply = None
        self._ended_reply_id = reply.document.get("id")
        self._waiting_since_ns = reply.latest_ns
        # Until the last event, the count of the output is only that of its first token.
        usage = obj(reply.document.get("usage"))
        if not is_whole:
            reply.document["usage"] = usage | {"output_tokens": None}
        elif not reply.has_events:
            reply.document["usage"] = usage | {"output_tokens": _least_output(reply.document)}
        body = _encoded(reply.document)
        response = read_response(PROTOCOL, body)
        ending = Ending("completed" if is_whole else "closed", end_ns=reply.latest_ns)
        reply.call.finish(CallContent(reply.call.request, response, body), ending)
        self._unstreamed.note_recorded(reply.call, response)

        if reply.document["content"]:
            self._history.append({"role": "assistant", "content": reply.document["content"]})
        for message in reply.later_messages:
            self.add_input(message)
        return response

    def _add_failure(self, error: str | None, status: int | None) -> None:
        if self._reply and self._reply.has_events:  # its stream broke
            self.end_reply()
            return
        self.end_reply()
        call = self._start_call()
        content = CallContent(call.request, Response(error=error), b"")
        call.finish(content, Ending("error", http_status=status, rejected=True))
        self._waiting_since_ns = time.time_ns()

    def _request(self) -> Request:
        """Return the next call's request, as far as the stream shows it."""
        fields = {"model": self._model, "system": self._system_prompt, "messages": self._history}
        known = {key: value for key, value in fields.items() if value is not None}
        request = PROTOCOL.read_request("/v1/messages", _encoded(known))
        return request or Request(PROTOCOL, b"{}", self._model)

    def _provider(self) -> str:
        return self._recorder.providers.identify("", None, "", self._model) or "anthropic"


def _least_output(document: Object) -> int:
    """Return a lower bound for a reply's output, so that limits count at least that."""
    stated = count(lenient_json.at(document, "usage", "output_tokens")) or 0
    characters = 0
    for block in document["content"]:
        characters += len(str(block.get("text") or block.get("input") or ""))
    return max(stated, characters // MAX_CHARACTERS_PER_TOKEN)


def _encoded(document: Object) -> bytes:
    return json.dumps(document).encode()  # unlike msgspec, it takes half a surrogate pair
