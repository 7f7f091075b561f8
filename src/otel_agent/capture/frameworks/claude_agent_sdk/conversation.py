"""Following one subprocess of Claude Code: a chat for each prompt, and for each sub-agent."""

from types import SimpleNamespace

from otel_agent.base.guard import Refusal
from otel_agent.capture.frameworks.claude_agent_sdk.threads import Thread
from otel_agent.capture.frameworks.claude_agent_sdk.unstreamed import Unstreamed
from otel_agent.capture.frameworks.hooks import begin_agent
from otel_agent.protocols import lenient_json
from otel_agent.protocols.lenient_json import Object, joined_text, name, obj
from otel_agent.rules.replay import ReplayError
from otel_agent.tracing import admission, notices, state
from otel_agent.tracing.chat_runs import ChatRun
from otel_agent.tracing.scope import Ambient
from otel_agent.tracing.state import Recorder

_AGENT = SimpleNamespace(name="claude-agent")
_OF_THE_MODELS_WORK = ("stream_event", "assistant", "user")


class AgentError(Exception):
    """Says why a prompt or a sub-agent failed. It is recorded, and never raised."""


class Conversation:
    """Takes the prompts that go to the subprocess, and the messages that come back."""

    def __init__(self, recorder: Recorder, system_prompt: object) -> None:
        self.refusal: Refusal | None = None  # of the latest prompt
        self._recorder = recorder
        self._system_prompt = name(system_prompt)  # None for a preset, which we cannot see
        self._history: list[Object] = []
        self._unstreamed = Unstreamed(recorder)
        self._programs_ambient = Ambient.here()
        self._main: Thread | None = None  # while it works on a prompt
        self._sub_agents: dict[str, Thread] = {}  # by the id of the tool call that started each

    def take_prompt(self, message: Object) -> None:
        """Note a prompt that is about to be sent. Raise if a limit or a replay forbids that."""
        self.refusal = None
        self._programs_ambient = Ambient.here()
        try:
            self._refuse_if_replaying()
            admission.require_readable_limits(self._recorder)
            main = self._main_thread(joined_text(message.get("content"), "\n"))
            main.add_input(message)
            main.check_limits()
        except Refusal as refusal:
            self.refusal = refusal
            self._end_prompt(error=refusal)
            raise

    def take(self, message: Object) -> None:
        """Record a message from the subprocess. Raise if a limit forbids its next call."""
        kind = message.get("type")
        subtype = message.get("subtype")
        if kind == "result":
            self._take_result(message)
        elif kind in _OF_THE_MODELS_WORK and message.get("parent_tool_use_id"):
            self._sub_agents_thread(message).take(message)
        elif kind == "user" and (self._main is None or message.get("isReplay")):
            return  # an echo of a prompt, or the output of a local command
        elif kind in _OF_THE_MODELS_WORK or subtype == "api_retry":
            self._main_thread(prompt=None).take(message)
        elif subtype == "task_notification":
            self._end_sub_agent(message)
        elif subtype == "compact_boundary":
            self._history.clear()

    def works_under_limits(self) -> bool:
        """Whether the subprocess is at work on something that a limit may have to stop."""
        thread = self._main or next(iter(self._sub_agents.values()), None)
        if thread is None:
            return False
        with thread.ambient.entered():
            return admission.may_stop_calls(self._recorder, starting=None)

    def close(self, error: BaseException | None) -> None:
        """End whatever is open, since no more messages will come."""
        if error is None or isinstance(error, GeneratorExit):
            error = KeyboardInterrupt()  # which stands for any interruption
        if self._main and not isinstance(error, Refusal):
            self._unstreamed.is_expected = True  # it goes on for a while with nobody reading
        for thread in self._sub_agents.values():
            thread.end(error=error)
        self._sub_agents = {}
        with (self._main.ambient if self._main else self._programs_ambient).entered():
            self._unstreamed.record_as_unknown()
        self._end_prompt(error=error)

    def _refuse_if_replaying(self) -> None:
        if state.replay and not state.replay.mode.goes_live:
            reason = "the Claude Agent SDK calls its model from a subprocess; replay with the proxy"
            notices.note_call_refused(self._recorder, "replay", reason)
            raise ReplayError(reason)

    def _main_thread(self, prompt: str | None) -> Thread:
        """Return the main agent's thread. It also starts work by itself, as when a task ends."""
        if self._main is None:
            with self._programs_ambient.entered():
                run = begin_agent(self._recorder, _AGENT, task=prompt)
                self._main = Thread(
                    self._recorder, run, self._unstreamed, self._history, self._system_prompt
                )
        return self._main

    def _sub_agents_thread(self, message: Object) -> Thread:
        tool_call_id = message["parent_tool_use_id"]
        if tool_call_id not in self._sub_agents:
            fields = {"helper": name(message.get("subagent_type")) or "sub-agent"}
            with self._ambient_that_asked_for(tool_call_id).entered():
                run = ChatRun.begin(self._recorder, fields, declared=False)
                self._sub_agents[tool_call_id] = Thread(self._recorder, run, self._unstreamed, [])
            self._unstreamed.is_expected = True
        return self._sub_agents[tool_call_id]

    def _ambient_that_asked_for(self, tool_call_id: str) -> Ambient:
        for thread in self._sub_agents.values():
            if tool_call_id in thread.tool_call_ids:
                return thread.ambient
        return self._main.ambient if self._main else self._programs_ambient

    def _end_sub_agent(self, notification: Object) -> None:
        thread = self._sub_agents.pop(lenient_json.text(notification.get("tool_use_id")), None)
        if thread is None:  # the task was a command in the background
            return
        summary = name(notification.get("summary"))
        if notification.get("status") == "failed":
            thread.end(error=AgentError(summary or "the sub-agent failed"))
        else:
            thread.end(answer=summary)

    def _take_result(self, result: Object) -> None:
        main = self._main_thread(prompt=None)
        main.end_reply()
        reported = result.get("model_usage_since_last_result")
        with main.ambient.entered():
            if reported is None:  # an older version
                self._unstreamed.record_as_unknown()
            else:
                self._unstreamed.record(obj(reported))

        answer = name(result.get("result"))
        if lenient_json.text(result.get("terminal_reason")).startswith("aborted"):
            self._end_prompt(error=KeyboardInterrupt())
        elif result.get("is_error"):
            self._end_prompt(error=AgentError(answer or result.get("subtype")))
        elif result.get("structured_output") is not None:
            self._end_prompt(answer=lenient_json.encode(result["structured_output"]))
        else:
            self._end_prompt(answer=answer)

    def _end_prompt(self, answer: str | None = None, error: BaseException | None = None) -> None:
        main = self._main
        self._main = None
        if main:
            main.end(answer, error)
