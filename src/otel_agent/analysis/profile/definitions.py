"""The tools that a call offers, each as a message of its own."""

from typing import NamedTuple

from otel_agent.analysis.session.histories import HistoryMessage
from otel_agent.protocols import genai, lenient_json

ROLE = "tool_definition"
_RUN_BY_THE_PROGRAM = ("function", "custom")


class Definition(NamedTuple):
    """Holds the definition of one tool."""

    name: str
    message: HistoryMessage
    is_function: bool  # otherwise the provider defines it, as it does a web search


def read(tools_json: str) -> list[Definition]:
    """Read the `tools` of a request in any protocol.

    A deferred tool is left out, because the model sees it only after it has searched for it.
    """
    tools = lenient_json.decode(tools_json)
    entries = lenient_json.objects(lenient_json.obj(tools).get("tools", tools))
    definitions = []
    for entry in entries:
        if entry.get("defer_loading"):
            continue
        for tool in genai.tool_definitions([entry]):
            definitions.append(_definition(tool, entry))
    return definitions


def _definition(tool: lenient_json.Object, entry: lenient_json.Object) -> Definition:
    if tool["name"] == "function" and "name" not in entry and "function" not in entry:
        # A provider's own tool may have parameters, and so look like a function without a name.
        tool = dict.fromkeys(("type", "name"), entry.get("type"))
    name = str(tool["name"])
    is_function = tool["type"] in _RUN_BY_THE_PROGRAM
    if tool["type"] != "function":  # it may have any fields, such as a grammar or more tools
        tool = {key: value for key, value in entry.items() if key != "cache_control"}
    message = HistoryMessage(ROLE, lenient_json.encode(tool), tool_name=name)
    return Definition(name, message, is_function)
