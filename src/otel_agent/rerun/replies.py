"""A model's reply to a call, and how it differs from the recorded one."""

from typing import Any, Literal

from msgspec import Struct

from otel_agent.protocols import lenient_json
from otel_agent.protocols.types import Response
from otel_agent.store.read.records import CallRecord
from otel_agent.store.read.totals import Totals

# The action is the list of tools that a reply asks for, which is empty for an answer.
Change = Literal["action", "arguments", "text"]


class ToolCall(Struct):
    name: str
    arguments: Any


class Reply(Struct):
    """What came of one call, recorded or sent again."""

    model: str | None = None
    text: str = ""
    tool_calls: list[ToolCall] = []
    error: str | None = None
    http_status: int | None = None
    cost_usd: float | None = None
    total_tokens: int | None = None
    latency_ms: int | None = None
    change: Change | None = None  # against the recorded reply

    @staticmethod
    def of(response: Response) -> "Reply":
        tool_calls = [
            ToolCall(tool.name, lenient_json.structure(tool.arguments))
            for tool in response.tool_requests
        ]
        text = response.text or response.refusal
        return Reply(response.model, text, tool_calls, error=response.error)

    def take_figures(self, call: CallRecord) -> None:
        """Take the model, the cost, the tokens and the time from the call's row."""
        totals = Totals.of_record(call)
        self.model = call.model
        self.cost_usd = call.replayed_cost_usd if call.replayed else totals.cost_usd
        self.total_tokens = totals.total_tokens
        if not call.replayed:
            self.latency_ms = call.latency_ms


def change_between(old: Reply, new: Reply) -> Change | None:
    """Return the largest difference between two replies. Remarks beside tool calls do not count."""
    old_tools = sorted(old.tool_calls, key=_as_key)
    new_tools = sorted(new.tool_calls, key=_as_key)
    if [tool.name for tool in old_tools] != [tool.name for tool in new_tools]:
        return "action"
    if old_tools != new_tools:
        return "arguments"
    if not old_tools and _meaning_of(old.text) != _meaning_of(new.text):
        return "text"
    return None


def _meaning_of(text: str) -> object:
    """Return a text without its spacing, or JSON without the order of its keys."""
    return lenient_json.obj(lenient_json.decode(text)) or text.split()


def _as_key(tool: ToolCall) -> tuple[str, str]:
    arguments = tool.arguments
    if type(arguments) is dict:
        arguments = dict(sorted(arguments.items()))
    return tool.name, lenient_json.encode(arguments)
