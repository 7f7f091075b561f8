"""Reads the items that make up the input and the output of OpenAI's Responses API."""

from typing import Any

from otel_agent.protocols import lenient_json
from otel_agent.protocols.lenient_json import Object, joined_text, name, objects, text
from otel_agent.protocols.types import Message, ProviderTool, ToolRequest, ToolResult

_FUNCTION_CALLS = ("function_call", "custom_tool_call")
# Tools that the provider defines and the program runs
_BUILT_IN_CALLS = ("computer_call", "local_shell_call", "shell_call", "apply_patch_call")
_ARGUMENT_KEYS = ("action", "actions", "operation", "arguments")
_SINGLE_ARGUMENT_KEYS = ("queries", "code", "revised_prompt")
_RESULT_KEYS = ("error", "output", "outputs", "results")


def read_input_item(item: Object) -> Message:
    """Read one item of a request's `input` as a message."""
    role = item.get("role")
    if role == "user":
        return Message("user", joined_text(item.get("content"), "\n"))
    if role in ("system", "developer"):
        return Message("system", joined_text(item.get("content"), "\n"))
    if text(item.get("type")).endswith(("_output", "_response")):
        result = ToolResult(
            id=name(item.get("call_id")),
            name=None,
            content=lenient_json.text_if_plain(item.get("output")),
            failed=item.get("status") == "failed",
        )
        return Message("tool", tool_results=[result])
    return read_reply([item])


def read_reply(items: list[Object]) -> Message:
    """Join the model's output items into one message."""
    message = Message("assistant")
    outputs = _outputs_by_call_id(items)
    for item in items:
        item_type = item.get("type", "message")
        if item_type == "message":
            message.text += joined_text(item.get("content")) or _transcript(item)
        elif item_type == "output_audio":
            message.text += text(item.get("transcript"))
        elif item_type == "reasoning":
            reasoning = joined_text(item.get("content")) or joined_text(item.get("summary"))
            message.reasoning += reasoning
        elif item_type in _FUNCTION_CALLS:
            message.tool_requests.append(_function_request(item))
        elif _is_built_in_request(item, outputs):
            message.tool_requests.append(_built_in_request(item))
    return message


def provider_tools(items: list[Object]) -> list[ProviderTool]:
    """Return the tool calls among the output items that the provider ran itself."""
    tools = []
    outputs = _outputs_by_call_id(items)
    for item in items:
        item_type = text(item.get("type"))
        if not item_type.endswith("_call"):
            continue
        if item_type in _FUNCTION_CALLS or _is_built_in_request(item, outputs):
            continue
        item_with_result = outputs.get(name(item.get("call_id")), item)
        tool = ProviderTool(
            id=name(item.get("id")),
            name=name(item.get("name")) or item_type.removesuffix("_call"),
            arguments=_arguments(item),
            result=lenient_json.first_filled(item_with_result, _RESULT_KEYS),
            failed=item.get("status") == "failed" or bool(item.get("error")),
            server=name(item.get("server_label")),
        )
        tools.append(tool)
    return tools


def refusal(items: list[Object]) -> str:
    """Join the text of all refusals in the output items."""
    refusals = []
    for item in items:
        refusals += [text(part.get("refusal")) for part in objects(item.get("content"))]
    return "".join(refusals)


def _transcript(item: Object) -> str:
    return "".join(text(part.get("transcript")) for part in objects(item.get("content")))


def _function_request(item: Object) -> ToolRequest:
    arguments = lenient_json.arguments(item.get("arguments", item.get("input")))
    return ToolRequest(name(item.get("call_id")), text(item.get("name")), arguments)


def _built_in_request(item: Object) -> ToolRequest:
    return ToolRequest(
        id=name(item.get("call_id")),
        name=text(item.get("type")).removesuffix("_call"),
        arguments=lenient_json.arguments(_arguments(item)),
        built_in=True,
    )


def _is_built_in_request(item: Object, outputs: dict[str | None, Object]) -> bool:
    """Return whether the item asks the program to run a tool that the provider defines.

    The provider runs a hosted shell itself, and then the output is in the same response.
    """
    if name(item.get("call_id")) in outputs:
        return False
    if item.get("type") in _BUILT_IN_CALLS:
        return True
    return item.get("execution") == "client" and "arguments" in item


def _arguments(item: Object) -> Any:
    """Return the arguments of a provider-defined tool. Each tool has its own keys for them."""
    arguments = lenient_json.structure(lenient_json.first_filled(item, _ARGUMENT_KEYS))
    if arguments:
        return arguments
    return {key: item[key] for key in _SINGLE_ARGUMENT_KEYS if key in item}


def _outputs_by_call_id(items: list[Object]) -> dict[str | None, Object]:
    """Return the items that hold the output of a tool."""
    outputs: dict[str | None, Object] = {}
    for item in items:
        call_id = name(item.get("call_id"))
        if call_id and text(item.get("type")).endswith("_output"):
            outputs[call_id] = item
    return outputs
