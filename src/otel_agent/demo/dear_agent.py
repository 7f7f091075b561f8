"""A coding agent that never loops and yet is dear, and the scripted model that it talks to.

It leaves Claude's prompt cache off, offers a dozen tools that it does not need, and sends a whole
test log again with every call.
"""

import itertools
import json
from typing import Any, NamedTuple

import httpx2

from otel_agent.tracing.decorators import traced_chat

SESSION = "coder"
_MODEL = "claude-sonnet-4-5"
_TASK = "The checkout tests fail since the tax change. Find out why, and fix it."
_ANSWER = "Tax was rounded for each line. It is now rounded once for the order, and the tests pass."
_SYSTEM_PROMPT = (
    "You maintain the software of a bicycle shop. "
    "Read the code before you change it, keep each change small, and run the tests afterwards."
)
_BYTES_PER_TOKEN = 4
_MODULES = ("cart", "checkout", "tax", "prices", "discounts", "invoice", "orders", "money")

_OWN_TOOLS = {
    "run_tests": "Run the tests under a path, and return their whole output.",
    "read_file": "Return the text of the file at a path.",
    "edit_file": "Change the file at a path.",
}
_TRACKER_FIELDS = ("title", "text", "owner", "state", "due date", "priority", "colour", "parent")
_TRACKER_FIELD = (
    "The field {} is optional, and the {} keeps the value that it has if you leave it out."
)
# As an MCP server would add them, all at once
_TRACKER_TOOLS = {
    f"{verb}_{thing}": (
        f"Use this to {verb} a {thing} in the project tracker. "
        f"The path names the project and the {thing}, as the tracker shows them in its address. "
        + " ".join(_TRACKER_FIELD.format(field, thing) for field in _TRACKER_FIELDS)
    )
    for verb, thing in itertools.product(
        ("get", "add", "edit"), ("ticket", "label", "board", "team")
    )
}
_SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
_TOOLS = [
    {"name": name, "description": description, "input_schema": _SCHEMA}
    for name, description in (_OWN_TOOLS | _TRACKER_TOOLS).items()
]


class _Step(NamedTuple):
    """Holds a tool call that the model asks for, and what the tool then returns."""

    tool: str
    path: str
    result: str


def _test_log(cases: int, *, failures: int) -> str:
    lines = []
    for module, case in itertools.product(_MODULES, range(cases)):
        lines.append(f"tests/test_{module}.py::test_case_{case} PASSED")
    for case in range(failures):
        lines.append(f"tests/test_checkout.py::test_total_{case} FAILED: 59.01 is not 59.00")
    return "\n".join([*lines, f"{len(lines) - failures} passed, {failures} failed"])


def _source_of(module: str) -> str:
    functions = [
        f"def {module}_step_{number}(order):\n    return order.apply({module!r}, step={number})\n"
        for number in range(20)
    ]
    return "\n".join(functions)


def _script() -> list[_Step]:
    steps = [_Step("run_tests", "tests", _test_log(cases=60, failures=3))]
    for module in _MODULES:
        steps.append(_Step("read_file", f"shop/{module}.py", _source_of(module)))
    for module in ("tax", "checkout", "invoice"):
        steps.append(_Step("edit_file", f"shop/{module}.py", f"Changed shop/{module}.py."))
    steps.append(_Step("run_tests", "tests", _test_log(cases=61, failures=0)))
    for module in _MODULES:
        test_file = f"tests/test_{module}.py"
        steps.append(_Step("read_file", test_file, _source_of(f"test_{module}")))
    steps.append(_Step("edit_file", "CHANGES.md", "Changed CHANGES.md."))
    return steps


class _ScriptedModel:
    """Answers HTTP requests in Anthropic's Messages protocol, by following a script."""

    def __init__(self, steps: list[_Step]) -> None:
        self._steps = steps

    def __call__(self, request: httpx2.Request) -> httpx2.Response:
        done = len(json.loads(request.content)["messages"]) // 2
        block: dict[str, Any] = {"type": "text", "text": _ANSWER}
        stop_reason = "end_turn"
        if done < len(self._steps):
            step = self._steps[done]
            block = {"type": "tool_use", "id": f"toolu_{done}", "name": step.tool}
            block["input"] = {"path": step.path}
            stop_reason = "tool_use"
        reply = {
            "id": f"scripted-dear-{done}",
            "type": "message",
            "model": _MODEL,
            "content": [block],
            "stop_reason": stop_reason,
            "usage": {
                "input_tokens": len(request.content) // _BYTES_PER_TOKEN,
                "output_tokens": len(json.dumps(block)) // _BYTES_PER_TOKEN,
            },
        }
        return httpx2.Response(200, json=reply)


@traced_chat(helper="coder")
def _work(client: httpx2.Client, steps: list[_Step], message: str) -> str:
    """Call the model, and give it the result of each tool that it asks for, until it answers."""
    messages: list[dict[str, Any]] = [{"role": "user", "content": message}]
    request = {"model": _MODEL, "max_tokens": 1024, "system": _SYSTEM_PROMPT, "tools": _TOOLS}
    results = (step.result for step in steps)
    while True:
        response = client.post("/v1/messages", json=request | {"messages": messages})
        (block,) = response.json()["content"]
        if block["type"] == "text":
            return str(block["text"])
        result = {"type": "tool_result", "tool_use_id": block["id"], "content": next(results)}
        messages.append({"role": "assistant", "content": [block]})
        messages.append({"role": "user", "content": [result]})


def run() -> None:
    """Give the agent its one task."""
    steps = _script()
    transport = httpx2.MockTransport(_ScriptedModel(steps))
    with httpx2.Client(base_url="http://scripted.invalid", transport=transport) as client:
        _work(client, steps, message=_TASK)
